//! A saved case: one JSON file that a person can read and edit.
//!
//! It holds the case itself, never the fuzzer's bytes, so it outlives the generator.

mod compilable;
mod cuda_program;
mod export;
mod format;
mod saved;
mod script;

pub use compilable::at_sizes_that_compile;
pub use export::{Code, Export};
pub use saved::Saved;

use crate::backend::{Device, Kind, Name};
use crate::case::Case;
use crate::diagnose::Diagnosis;
use crate::files;
use crate::judge::Element;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub const VERSION: u64 = 1;
const MAX_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug)]
pub struct Reproducer {
    /// For people: where the case came from.
    pub note: Option<String>,
    pub backend: SavedBackend,
    /// How the case failed on that back end. A case that is meant to pass has none.
    pub finding: Option<SavedFinding>,
    pub case: Case,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedBackend {
    pub name: Name,
    #[serde(default)]
    pub route: Option<String>,
    #[serde(default)]
    pub device: Option<Device>,
    #[serde(default)]
    pub versions: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedFinding {
    pub kind: Kind,
    #[serde(default)]
    pub message: String,
    #[serde(default)]
    pub worst: Option<Element>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub configuration: Option<String>,
    /// It does not show on every run, so a replay tries many times.
    #[serde(default)]
    pub intermittent: bool,
    #[serde(default)]
    pub diagnosis: Diagnosis,
}

impl Reproducer {
    pub fn load(path: &Path) -> Result<Reproducer> {
        let text = files::read_text(path, MAX_BYTES)?;
        format::parse(&text).with_context(|| format!("{} is not a usable reproducer", path.display()))
    }

    pub fn to_json(&self) -> Result<String> {
        format::print(self)
    }

    /// Saves under a name made from the contents, and never replaces a file.
    pub fn save_in(&self, folder: &Path) -> Result<PathBuf> {
        let json = self.to_json()?;
        let label = self.finding.as_ref().map_or("case".to_string(), |found| {
            found.diagnosis.cause.map_or(found.kind.to_string(), |cause| cause.to_string())
        });
        let target = self.backend.name.target.to_string();
        let last_part = target.rsplit('/').next().unwrap_or_default().chars().take(60);
        let backend: String = last_part.map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        let digest =
            files::digest([self.backend.name.to_string().as_bytes(), format::print_case(&self.case)?.as_bytes()]);
        let stem = format!("{}-{label}-{}", backend.trim_start_matches('-'), &digest[..8]);
        for attempt in 1..1000 {
            let path =
                folder.join(if attempt == 1 { format!("{stem}.json") } else { format!("{stem}-{attempt}.json") });
            let is_there = || Reproducer::load(&path).is_ok_and(|there| there.identity() == self.identity());
            if files::write_new(&path, json.as_bytes())? || is_there() {
                return Ok(path);
            }
        }
        bail!("cannot find a free file name in {}", folder.display())
    }

    fn identity(&self) -> impl PartialEq {
        let fault = self.finding.as_ref().map(|found| (found.kind, found.diagnosis.rule));
        (self.backend.name.clone(), fault, self.case.fingerprint())
    }
}

/// The named files, and every `.json` file under the named folders, in order.
pub fn find(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for path in paths {
        ensure!(path.exists(), "there is no file or folder `{}`", path.display());
        let visible =
            |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
        for entry in walkdir::WalkDir::new(path).sort_by_file_name().into_iter().filter_entry(visible) {
            let entry = entry?;
            let is_json = entry.path().extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
            if !entry.path().is_dir() && (is_json || entry.depth() == 0) {
                found.push(entry.into_path());
            }
        }
    }
    Ok(found)
}
