//! The commands that `attnfuzz.watch` and `attnfuzz.compare` run. Each prints one JSON object, with its text in it.

use super::output;
use super::progress::Progress;
use crate::limits::{EmptyRows, Promises};
use crate::oracle::Precision;
use crate::report::{CLEAN, FINDINGS, Folder};
use crate::text::count;
use crate::watch::{self, Judge, Outcome, Sent};
use anyhow::Result;
use clap::ValueEnum;
use std::io::ErrorKind;
use std::path::PathBuf;

/// Judges the calls that come on standard input
#[derive(clap::Args)]
pub struct Watch {
    /// Gets the files of the first calls, and the record
    scratch: PathBuf,
    /// How many bytes those files may take
    #[arg(long)]
    keep: u64,
    #[arg(long, default_value = "default")]
    precision: Precision,
    #[arg(long, default_value = "finite")]
    empty_rows: EmptyRows,
    #[arg(long, default_value = Folder::USUAL)]
    reports: PathBuf,
}

/// As words of `check`, unless it is the default.
fn flag<T: ValueEnum + Default + PartialEq>(name: &str, value: T) -> Vec<String> {
    let written = value.to_possible_value().filter(|_| value != T::default());
    written.map_or(Vec::new(), |written| vec![format!("--{name}"), written.get_name().to_string()])
}

impl Watch {
    pub fn run(self) -> Result<u8> {
        // Python waits for this, so that a wrong option is refused before the model has run.
        output::say("ready");
        let Watch { precision, empty_rows, .. } = self;
        let flags = [flag("precision", precision), flag("empty-rows", empty_rows)].concat();
        let promises = Promises { precision, empty_rows, ..Promises::default() };
        let mut judge = Judge::new(promises, flags, self.scratch, self.keep, self.reports);
        let (progress, mut input, mut wrong) =
            (Progress::without_an_end("attnfuzz: watching"), std::io::stdin().lock(), 0);
        loop {
            let (sent, buffers) = match crate::backend::receive::<Sent>(&mut input) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                received => received?,
            };
            judge.take(sent, &buffers)?;
            if let calls @ [.., last] = &judge.watched.calls[..] {
                wrong += usize::from(last.outcome == Outcome::Wrong);
                let calls = count(calls.len(), "attention call");
                progress.tell(0.0, format!("attnfuzz: step {}, {calls}, {wrong} wrong", last.step));
            }
        }
        drop(progress);
        let watched = judge.finish()?;
        let told = serde_json::json!({
            "watched": watched,
            "headline": watched.headline(),
            "table": watched.table(),
            "is_incomplete": watched.is_incomplete(),
        });
        output::say(&output::json_with_text(&told, watched.summary())?);
        Ok(CLEAN)
    }
}

/// Compares the folders of two watched runs
#[derive(clap::Args)]
pub struct CompareRuns {
    first: PathBuf,
    second: PathBuf,
    #[arg(long, default_value = Folder::USUAL)]
    reports: PathBuf,
}

impl CompareRuns {
    pub fn run(self) -> Result<u8> {
        let mut parting = watch::parting([&self.first, &self.second])?;
        parting.report = Some(Folder::of_one_page(&self.reports, "-compare", &parting.page()?)?);
        output::say(&output::json_with_text(&parting, parting.summary())?);
        Ok(if parting.parted.is_some() { FINDINGS } else { CLEAN })
    }
}
