//! A model's attention calls, as `attnfuzz.watch` sends them, and two such runs side by side.
//!
//! Python says what each call means, in a file that `check` could read. Everything is judged here.

mod drift;
mod judging;
mod parting;
mod rotary;
mod view;

pub use judging::{Judge, Sent};
pub use parting::{Parting, parting};

use crate::capture::{self, Capture, Reading, Tensors};
use crate::report::Finding;
use anyhow::Result;
use clap::Parser;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const RECORD: &str = "watch.json";

/// A place in the model that calls attention, at most once in a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub name: String,
    pub layer: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Right,
    Inconclusive,
    NotJudged,
    Wrong,
}

/// All that stays in memory of one call.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Call {
    pub step: usize,
    pub site: usize,
    pub outcome: Outcome,
    /// The finding that it is put down to, if it is wrong and was diagnosed.
    pub finding: Option<usize>,
}

/// A call whose file is kept, for comparing two runs. These are a run's first calls, with no gap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kept {
    flags: Vec<String>,
    /// Stands for the tokens that the model was given in this step, where those are known.
    tokens: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Watched {
    pub started: String,
    pub sites: Vec<Site>,
    pub calls: Vec<Call>,
    /// One for each cause, from the first call that had it.
    pub findings: Vec<Finding>,
    /// Why calls were not judged or were inconclusive, and what they were judged against, each with a count of calls.
    pub remarks: BTreeMap<String, u64>,
    pub kept: Vec<Kept>,
    pub report: Option<PathBuf>,
}

impl Watched {
    fn place(&self, call: &Call) -> String {
        let Site { name, layer } = &self.sites[call.site];
        format!("layer {layer} ({name}), step {}", call.step)
    }

    fn count(&self, outcome: Outcome) -> usize {
        self.calls.iter().filter(|call| call.outcome == outcome).count()
    }
}

fn kept_file(folder: &Path, number: usize) -> PathBuf {
    folder.join(format!("{number}.safetensors"))
}

/// One call's file, read as `check` would with the same flags.
struct Loaded {
    reading: Reading,
    tensors: Tensors,
    capture: Capture,
}

impl Loaded {
    fn read(file: &Path, flags: &[String]) -> Result<Loaded> {
        #[derive(Parser)]
        #[command(no_binary_name = true)]
        struct Flags {
            #[command(flatten)]
            reading: Reading,
        }
        let reading = Reading { out: vec!["out".to_string()], ..Flags::try_parse_from(flags)?.reading };
        // The file's own name would mean nothing to the user.
        let tensors = capture::read_safetensors(std::fs::File::open(file)?, &reading)?;
        Ok(Loaded { capture: reading.build(&tensors)?, reading, tensors })
    }
}
