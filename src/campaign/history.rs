//! Compares a run with the one before it.

use super::merge::is_same;
use crate::backend::is_excepted;
use crate::report::{BackendRecord, Fixed, Record};
use itertools::Itertools;

/// Marks what was there before, keeps only the fixes that are news, and lists the versions that changed.
pub fn compare_with_previous(record: &mut Record, previous: &Record) {
    for finding in &mut record.findings {
        finding.seen_before = previous.findings.iter().any(|old| is_same(old, finding));
    }
    // An accepted fault stays on the list until its entry is taken out.
    let is_news = |fixed: &Fixed| fixed.was_known || !previous.fixed.iter().chain(&previous.long_fixed).contains(fixed);
    (record.fixed, record.long_fixed) = std::mem::take(&mut record.fixed).into_iter().partition(is_news);
    let pairs = record
        .backends
        .iter()
        .filter_map(|now| Some((previous.backends.iter().find(|old| old.name == now.name)?, now)));
    let changes = pairs.flat_map(|(old, now)| {
        now.versions.iter().filter_map(|(library, version)| {
            Some((library, old.versions.get(library).filter(|old| *old != version)?, version, &now.name))
        })
    });
    record.version_changes =
        changes.map(|(library, old, new, backend)| format!("{backend}: {library} {old} is now {new}")).collect();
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
