//! Results go to standard output, and everything else to standard error.

use crate::report::{Record, terminal};
use crate::text;
use anyhow::Result;
use std::io::Write;

/// A reader that has gone, as `head` does, is no reason to fail or to lose a result.
pub fn say(text: &str) {
    if !text.is_empty() {
        let _ = writeln!(std::io::stdout(), "{}", text.trim_end_matches('\n'));
    }
}

pub fn remark(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", text::printable(text));
}

pub fn complain(problem: &str) {
    remark(&format!("error: {problem}"));
}

/// For Python, which shows the text and hands the rest to its caller.
pub fn json_with_text(value: &impl serde::Serialize, text: String) -> Result<String> {
    let mut json = serde_json::to_value(value)?;
    json["text"] = text.into();
    Ok(serde_json::to_string_pretty(&json)?)
}

/// Prints a record and its problems, and gives the exit status.
pub fn conclude(record: &Record, json: bool) -> Result<u8> {
    say(&if json { record.to_json()? } else { terminal::summary(record) });
    if crate::interrupt::requested() {
        record.errors.iter().for_each(|error| complain(error));
        return Ok(record.exit_status_when_interrupted());
    }
    record.problems().iter().for_each(|problem| complain(problem));
    Ok(record.exit_status())
}
