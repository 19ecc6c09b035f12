//! Sets runs beside each other: a run and the one before it, and the shards of one run.

mod merge;

pub use merge::{latest_shards, merge, stale_shards};

use crate::backend::is_excepted;
use crate::report::{BackendRecord, Fixed, Record};
use itertools::Itertools;
use merge::is_same;

/// Marks what was there before, keeps only the fixes that are news, and lists the versions that changed.
pub fn compare_with_previous(record: &mut Record, previous: &Record) {
    for finding in &mut record.findings {
        finding.seen_before = previous.findings.iter().any(|old| is_same(old, finding));
    }
    // An accepted fault stays on the list until its entry is taken out.
    let is_news = |fixed: &Fixed| fixed.was_known || !previous.fixed.iter().chain(&previous.long_fixed).contains(fixed);
    (record.fixed, record.long_fixed) = std::mem::take(&mut record.fixed).into_iter().partition(is_news);
    record.version_changes.clear();
    for (old, now) in previous.backends.iter().cartesian_product(&record.backends).filter(|(a, b)| a.name == b.name) {
        for (library, new) in &now.versions {
            let change = old.versions.get(library).filter(|old| *old != new);
            record.version_changes.extend(change.map(|old| format!("{}: {library} {old} is now {new}", now.name)));
        }
    }
    mark_what_was_tested(record, previous);
}

/// The mark is handed on, so a library that has gone fails every later run, and not only the first.
fn tested(previous: &Record) -> impl Iterator<Item = &BackendRecord> {
    previous.backends.iter().filter(|backend| backend.judged() > 0 || backend.tested_before)
}

pub fn mark_what_was_tested(record: &mut Record, previous: &Record) {
    for backend in &mut record.backends {
        backend.tested_before |= tested(previous).any(|old| old.name == backend.name);
    }
}

/// For a run that takes whatever is installed, and so would not list a library that has gone.
pub fn names_tested<'a>(previous: &'a Record, except: &'a [String]) -> impl Iterator<Item = &'a str> {
    tested(previous).map(|backend| backend.name.as_str()).filter(|name| !is_excepted(name, except))
}
