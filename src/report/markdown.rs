//! A run as Markdown, for a CI job's summary.

use super::{Record, terminal};
use crate::text::markdown;
use itertools::Itertools;

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows = rows.into_iter().map(|row| format!("| {} |", row.iter().map(|cell| markdown(cell)).join(" | ")));
    let heading = [format!("| {} |", header.join(" | ")), format!("|{}", "---|".repeat(header.len()))];
    heading.into_iter().chain(rows).join("\n")
}

pub fn summary(record: &Record) -> String {
    let mut parts = vec![format!("## attnfuzz: {}", terminal::headline(record))];
    let mut section = |title: &str, lines: Vec<String>| {
        let items = lines.iter().map(|line| format!("- {}", markdown(line))).join("\n");
        parts.extend((!lines.is_empty()).then(|| format!("### {title}\n\n{items}")));
    };
    section("Problems", record.problems());
    let line = |it: &super::Finding| format!("{}. {} ({})", terminal::title(it), it.detail, it.reproducer.display());
    section("New findings", record.new_findings().map(line).collect());
    section("Known findings", record.findings.iter().filter(|it| !it.is_new()).map(terminal::known).collect());
    section("Fixed", record.fixed.iter().map(ToString::to_string).collect());
    section("Changed since the previous run", record.version_changes.clone());
    section("What was not tested, and other remarks", terminal::all_remarks(record));
    parts.push(table(&terminal::OUTCOMES, record.backends.iter().map(terminal::outcomes)));
    parts.join("\n\n") + "\n"
}
