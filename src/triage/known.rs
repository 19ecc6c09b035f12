//! The reviewed list of accepted faults.
//!
//! Each entry has a reproducer, which is replayed before the search. That is
//! what tells a fixed fault from one that was not hit, and what keeps an entry
//! from covering any fault but its own.

use super::condition;
use crate::backend::{Device, Name, Spec};
use crate::files;
use crate::options::Cause;
use crate::reproducer::Saved;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use wildmatch::WildMatch;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// A name or glob.
    pub backend: String,
    /// Left out where the cause is unknown.
    pub cause: Option<Cause>,
    pub when: Option<String>,
    /// It covers every failure that meets `when`, and not only the reproducer's fault.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub any_failure: bool,
    /// Where it is accepted: a glob for the device's name as reports give it, or for one word of that.
    pub device: Option<String>,
    /// The width of the CPU's widest vectors, for a fault in code that is compiled for them.
    pub vector_bits: Option<u32>,
    pub reason: String,
    pub reproducer: PathBuf,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub versions: BTreeMap<String, semver::VersionReq>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    known: Vec<Entry>,
}

/// The leading numbers of a version such as `2.16.0+cu130` or `1.2rc1`.
fn release(version: &str) -> semver::Version {
    let digits = version.split(|c: char| !c.is_ascii_digit() && c != '.').next().unwrap_or_default();
    let mut numbers = digits.split('.').map(|number| number.parse().unwrap_or(0)).chain(std::iter::repeat(0));
    let mut next = || numbers.next().unwrap_or(0);
    semver::Version::new(next(), next(), next())
}

impl Entry {
    pub fn is_about(&self, spec: &Spec) -> bool {
        let (glob, Name { target, python }) = (WildMatch::new(&self.backend), Name::from(&self.backend));
        glob.matches(&spec.name)
            || glob.matches(&spec.target.to_string())
            || (python.is_none() && target.is_same_as(&spec.target))
    }

    pub fn is_for_machine(&self, device: &Device) -> bool {
        let name = device.to_string();
        let mut forms = name.split([' ', '(', ')', '-']).chain([name.as_str()]);
        let is_named = |pattern: &String| forms.any(|form| WildMatch::new_case_insensitive(pattern).matches(form));
        self.device.as_ref().is_none_or(is_named)
            && self.vector_bits.is_none_or(|bits| bits == crate::simd::vector_bits())
    }

    pub fn covers(&self, versions: &BTreeMap<String, String>) -> bool {
        self.versions.iter().all(|(library, range)| versions.get(library).is_some_and(|it| range.matches(&release(it))))
    }
}

/// The entries, with their reproducers' paths taken from the file's own folder.
pub fn load(path: &Path) -> Result<Vec<Entry>> {
    let File { mut known } = files::parse_toml(path, &files::read_text(path, 4 << 20)?)?;
    for (number, entry) in (1..).zip(&mut known) {
        entry.reproducer = path.parent().unwrap_or(Path::new("")).join(&entry.reproducer);
        let check = || {
            ensure!(!entry.reason.trim().is_empty(), "its `reason` is empty");
            ensure!(entry.reproducer.is_file(), "its reproducer {} is not there", entry.reproducer.display());
            ensure!(!entry.any_failure || entry.when.is_some(), "`any_failure` needs a `when`");
            ensure!(matches!(entry.vector_bits, None | Some(128 | 256 | 512)), "`vector_bits` must be 128, 256 or 512");
            entry.when.as_deref().map_or(Ok(()), condition::check)
        };
        check().with_context(|| format!("{}, entry {number} ({})", path.display(), entry.backend))?;
    }
    Ok(known)
}

/// Adds an entry for a saved finding, and returns it. `None` if the file lists that reproducer already.
pub fn accept(path: &Path, saved: &Saved, backend: Option<&str>, reason: &str) -> Result<Option<String>> {
    let finding = saved.finding().with_context(|| format!("{} records no finding to accept", saved.path.display()))?;
    ensure!(!reason.trim().is_empty(), "give a reason, for whoever reviews the file");
    let backend = backend.map_or(saved.target().to_string(), String::from);
    let folder = std::path::absolute(path)?.parent().map_or(PathBuf::new(), Path::to_path_buf);
    std::fs::create_dir_all(&folder)?;
    // Two commands at once must not lose one's entry.
    let lock = std::fs::File::open(&folder)?;
    lock.lock()?;
    let (existing, mut text) =
        if path.exists() { (load(path)?, files::read_text(path, 4 << 20)?.into_bytes()) } else { Default::default() };
    let reproducer = saved.path.canonicalize()?;
    let lists_it = |entry: &Entry| entry.reproducer.canonicalize().is_ok_and(|listed| listed == reproducer);
    if existing.iter().any(|entry| entry.backend == backend && lists_it(entry)) {
        return Ok(None);
    }
    // From this release on: an upgrade that mends the fault is then reported as a fix.
    let from = |version: &str| format!(">={}", release(version)).parse().ok();
    let libraries = saved.reproducer.backend.versions.iter();
    let libraries = libraries.filter(|(name, _)| !["python", "numpy", "ml_dtypes"].contains(&name.as_str()));
    let needs = finding.diagnosis.needs.iter().map(|&feature| condition::variable(feature)).join(" and ");
    let entry = Entry {
        backend,
        cause: finding.diagnosis.cause,
        when: Some(needs).filter(|needs| !needs.is_empty()),
        reason: reason.to_string(),
        reproducer: pathdiff::diff_paths(&reproducer, folder.canonicalize()?).unwrap_or(reproducer),
        versions: libraries.filter_map(|(name, version)| Some((name.clone(), from(version)?))).collect(),
        ..Entry::default()
    };
    let added = toml::to_string(&File { known: vec![entry] })?;
    let sentence = crate::text::printable(&finding.diagnosis.sentence).replace('\n', " ");
    write!(text, "{}# {sentence}\n{added}", if text.is_empty() { "" } else { "\n" })?;
    files::write(path, &text).map(|()| Some(added))
}
