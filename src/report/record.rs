//! Everything that a run has learnt. `--json` prints it, a run's folder keeps it
//! as `run.json`, and every other report is made from it.

use super::{Finding, Fixed};
use crate::backend::{Absent, Code, Description, Device, Explored, Spec};
use crate::case::Shape;
use crate::judge::{Attempt, Verdict};
use crate::limits::Extent;
use crate::options::Feature;
use crate::oracle::Precision;
use crate::{files, interrupt, text};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::str::FromStr;

const VERSION: u64 = 1;
pub(super) const LONGEST_PAUSE: std::time::Duration = std::time::Duration::from_secs(12 * 3600);
/// Past this many different reasons, further skips are counted together.
const MOST_REASONS: usize = 32;

/// One of `count` parts of a run, which takes the case numbers that leave this remainder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shard {
    pub index: u64,
    pub count: u64,
}

impl Shard {
    pub const WHOLE: Shard = Shard { index: 0, count: 1 };
}

impl Default for Shard {
    fn default() -> Shard {
        Shard::WHOLE
    }
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Shard, String> {
        match text.split_once('/').map(|(index, count)| (index.parse(), count.parse())) {
            Some((Ok(index), Ok(count))) if index < count && count <= 1 << 20 => Ok(Shard { index, count }),
            _ => Err("write it as I/N, with I from 0 to N-1, as in 0/3".to_string()),
        }
    }
}

impl std::fmt::Display for Shard {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub version: u64,
    pub started: String,
    pub seed: Option<u64>,
    pub shards: Vec<Shard>,
    /// False while it runs, and if it was stopped early.
    pub finished: bool,
    /// Over all back ends, leaving out reruns and shrinking.
    pub cases: u64,
    pub seconds: f64,
    /// The part of `seconds` that counts against the time budget.
    pub search_seconds: f64,
    pub backends: Vec<BackendRecord>,
    pub findings: Vec<Finding>,
    pub fixed: Vec<Fixed>,
    /// Fixes that an earlier run has reported, kept so that they are not news again.
    pub long_fixed: Vec<Fixed>,
    pub version_changes: Vec<String>,
    /// Identifies the campaign file and arguments, for resuming.
    pub campaign: Option<String>,
    /// The same for the shards of one run, whose seeds agree too.
    pub work: Option<String>,
    /// The same from night to night, so that a run can be held to what the one before it tested.
    pub series: Option<String>,
    /// If it is a merge: the names of its shards' folders.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub merged: Vec<String>,
    /// The search ended at its first finding, as asked, so other back ends may have had no turn.
    pub failed_fast: bool,
    /// For `check` with several outputs: the size of each one's error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<serde_json::Value>,
    /// What a reader should know that belongs to no back end.
    pub notes: Vec<String>,
    /// What went wrong that belongs to no back end, such as a file that could not be read.
    pub errors: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BackendRecord {
    pub name: String,
    pub passed: u64,
    pub failed: u64,
    pub skipped: u64,
    pub inconclusive: u64,
    /// How many of the failures were put down to an accepted fault with no look at their values.
    pub excused: u64,
    /// How many cases were so large that only chosen rows were judged in full.
    pub sampled: u64,
    /// How many cases were small ones, run in place of those that it was too slow for.
    #[serde(skip_serializing_if = "crate::case::is_default")]
    pub replaced: u64,
    #[serde(skip_serializing_if = "crate::case::is_default")]
    pub reruns: Reruns,
    /// Why it could not start or go on.
    pub error: Option<String>,
    /// It was asked for by name, or is installed and broken, so such an error fails the run.
    pub required: bool,
    /// An earlier run of the series tested it, so its absence fails the run too.
    pub tested_before: bool,
    pub code: Option<Code>,
    pub device: Option<Device>,
    pub versions: BTreeMap<String, String>,
    pub notes: Vec<String>,
    pub skip_reasons: BTreeMap<String, u64>,
    /// What came out of empty rows that were not judged.
    pub empty_rows: BTreeSet<String>,
    /// The largest error over bound that was seen in a passing case.
    pub nearness: f64,
    /// The tightest model that its outputs have met and, from `check`, that model's bound as a fraction of the output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<Precision>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound_width: Option<f64>,
    /// The least and the largest of each size among the judged cases.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub reached: BTreeMap<Extent, [usize; 2]>,
    /// For each feature that its limits allow, the judged cases that had it.
    pub exercised: BTreeMap<Feature, u64>,
    #[serde(skip_serializing_if = "crate::case::is_default")]
    pub explored: Explored,
    /// The time of its turns, and how much of that the back end itself took.
    pub seconds: f64,
    pub backend_seconds: f64,
    /// How many of its shard's case numbers are done.
    pub done: u64,
}

/// How many passing cases were run twice though no bits are promised, and how many of them gave other bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reruns {
    pub made: u64,
    pub differed: u64,
}

impl BackendRecord {
    pub fn of(spec: &Spec) -> BackendRecord {
        BackendRecord { name: spec.name.clone(), required: spec.required, ..BackendRecord::default() }
    }

    pub fn describe(&mut self, description: &Description) {
        self.device = Some(description.device.clone());
        self.versions = description.versions.clone();
        self.code = Some(description.code.clone());
        self.notes = description.notes.clone();
    }

    /// Notes why the back end cannot start or go on, unless the whole run is being interrupted.
    pub fn fail(&mut self, error: &anyhow::Error) {
        if !interrupt::requested() || self.device.is_none() {
            self.error = Some(format!("{error:#}"));
            self.required |= !error.is::<Absent>();
        }
    }

    pub fn cases(&self) -> u64 {
        self.passed + self.failed + self.skipped + self.inconclusive
    }

    pub fn judged(&self) -> u64 {
        self.passed + self.failed
    }

    pub fn count(&mut self, attempt: &Attempt, features: &[Feature]) {
        match &attempt.verdict {
            &Verdict::Pass { nearness } => {
                (self.passed, self.nearness) = (self.passed + 1, nearness.max(self.nearness))
            }
            Verdict::Fail(_) => self.failed += 1,
            Verdict::Inconclusive => return self.inconclusive += 1,
            Verdict::Skipped(reason) => return self.skip(&text::printable(text::first_line(reason)), 1),
        }
        self.empty_rows.extend(attempt.empty_rows.map(String::from));
        features.iter().for_each(|feature| *self.exercised.entry(*feature).or_default() += 1);
    }

    pub fn reach(&mut self, shape: Shape) {
        Extent::ALL.into_iter().for_each(|extent| self.widen(extent, [extent.of(shape); 2]));
    }

    pub fn widen(&mut self, extent: Extent, [least, largest]: [usize; 2]) {
        let range = self.reached.entry(extent).or_insert([least, largest]);
        *range = [range[0].min(least), range[1].max(largest)];
    }

    pub fn skip(&mut self, reason: &str, times: u64) {
        let has_room = self.skip_reasons.len() < MOST_REASONS || self.skip_reasons.contains_key(reason);
        *self.skip_reasons.entry(if has_room { reason } else { "other reasons" }.to_string()).or_default() += times;
        self.skipped += times;
    }
}

impl Record {
    pub fn new() -> Record {
        let started = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
        Record { version: VERSION, started, ..Record::default() }
    }

    pub fn load(folder: &Path) -> Result<Record> {
        let path = folder.join("run.json");
        let (name, damaged) = (path.display(), || format!("{} is not the record of a run", path.display()));
        let json: serde_json::Value =
            serde_json::from_str(&files::read_text(&path, 256 << 20)?).with_context(damaged)?;
        let version = json["version"].as_u64().with_context(damaged)?;
        ensure!(version <= VERSION, "{name} has format version {version}, newer than {VERSION}; upgrade attnfuzz");
        serde_path_to_error::deserialize(json).with_context(damaged)
    }

    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        files::write(&folder.join("run.json"), self.to_json()?.as_bytes())
    }

    /// Whether it has ended or stood still for so long that a run which starts now is the next night's.
    pub fn is_of_an_earlier_night(&self) -> bool {
        let since_start = humantime::parse_rfc3339(&self.started).map(|start| start.elapsed().unwrap_or_default());
        since_start.map_or(true, |since| since.as_secs_f64() - self.seconds >= LONGEST_PAUSE.as_secs_f64())
    }

    /// The worst come first, and equally bad ones in the order of their back ends.
    pub fn sort_findings(&mut self) {
        let place = |finding: &Finding| self.backends.iter().position(|backend| backend.name == finding.backend);
        self.findings.sort_by_key(|finding| (std::cmp::Reverse(finding.diagnosis.severity()), place(finding)));
    }

    pub fn new_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.is_new())
    }
}
