//! Joins the records of a run's shards, and compares a run with the one before it.

use super::grouping::is_same_fault;
use crate::report::{BackendRecord, Finding, Fixed, Record, Shard, Status};
use crate::text::list;
use anyhow::{Result, ensure};
use itertools::Itertools;

fn is_same(a: &Finding, b: &Finding) -> bool {
    let shows =
        |a: &Finding, b: &Finding| b.triggers.first().is_some_and(|trigger| is_same_fault(a, &b.diagnosis, trigger));
    a.backend == b.backend && (a.reproducer == b.reproducer || shows(a, b) || shows(b, a))
}

impl BackendRecord {
    fn add(&mut self, other: BackendRecord) {
        if self.device.is_none() {
            (self.device, self.versions, self.notes) = (other.device, other.versions, other.notes);
        } else if let Some(device) =
            other.device.filter(|device| Some(device) != self.device.as_ref() || other.versions != self.versions)
        {
            let versions = other.versions.iter().map(|(name, version)| format!(", {name} {version}")).join("");
            self.notes.push(format!("{} of its cases ran elsewhere: {device}{versions}", other.passed + other.failed));
        }
        self.passed += other.passed;
        self.failed += other.failed;
        self.inconclusive += other.inconclusive;
        self.done += other.done;
        self.sampled += other.sampled;
        self.seconds += other.seconds;
        self.backend_seconds += other.backend_seconds;
        self.nearness = self.nearness.max(other.nearness);
        self.required |= other.required;
        self.error = self.error.take().or(other.error);
        self.empty_rows.extend(other.empty_rows);
        self.explored.merge(other.explored);
        other.skip_reasons.iter().for_each(|(reason, &times)| self.skip(reason, times));
        other.exercised.into_iter().for_each(|(feature, count)| *self.exercised.entry(feature).or_default() += count);
    }
}

/// A missing or unfinished shard is named in the result's errors.
pub fn merge(mut records: Vec<Record>) -> Result<Record> {
    records.sort_by_key(|record| record.shards.clone());
    let shards = records.iter().flat_map(|record| record.shards.clone()).sorted().collect_vec();
    let seeds = records.iter().filter_map(|record| record.seed).unique().collect_vec();
    ensure!(!shards.is_empty(), "these are not the records of a run");
    ensure!(seeds.len() == 1, "the runs have different seeds ({}), so they are not shards of one run", list(&seeds));
    ensure!(shards.iter().map(|shard| shard.count).all_equal(), "the shards ({}) are not of one split", list(&shards));
    let repeated = shards.iter().tuple_windows().filter(|(a, b)| a == b).map(|(shard, _)| shard).dedup().collect_vec();
    ensure!(repeated.is_empty(), "shard {} is given twice, which would count its cases twice", list(repeated));

    let count = shards[0].count;
    let missing = (0..count)
        .map(|index| Shard { index, count })
        .filter(|shard| shards.binary_search(shard).is_err())
        .take(64)
        .collect_vec();
    let mut merged = Record {
        seed: Some(seeds[0]),
        shards,
        finished: missing.is_empty(),
        campaign: records[0].campaign.as_ref().map(|_| "merged".to_string()),
        started: records[0].started.clone(),
        ..Record::new()
    };
    merged.errors.extend((!missing.is_empty()).then(|| format!("missing shard {}", list(missing))));
    for record in records {
        merged.errors.extend((!record.finished).then(|| format!("shard {} did not finish", list(&record.shards))));
        merged.errors.extend(record.errors);
        merged.finished &= record.finished;
        merged.cases += record.cases;
        (merged.seconds, merged.search_seconds) =
            (merged.seconds.max(record.seconds), merged.search_seconds.max(record.search_seconds));
        merged.fixed.extend(record.fixed);
        merged.version_changes.extend(record.version_changes);
        for backend in record.backends {
            match merged.backends.iter_mut().find(|known| known.name == backend.name) {
                Some(known) => known.add(backend),
                None => merged.backends.push(backend),
            }
        }
        // Findings that one shard has kept apart stay apart.
        let earlier = merged.findings.len();
        for finding in record.findings {
            let same_status = |known: &Finding| (known.status == Status::New) == (finding.status == Status::New);
            match merged.findings[..earlier].iter_mut().find(|known| same_status(known) && is_same(known, &finding)) {
                Some(known) => {
                    let hits = known.hits + finding.hits;
                    if (finding.unfinished, finding.shape.cells()) < (known.unfinished, known.shape.cells()) {
                        *known = finding;
                    }
                    known.hits = hits;
                }
                None => merged.findings.push(finding),
            }
        }
    }
    merged.fixed = merged.fixed.into_iter().unique().collect();
    merged.version_changes = merged.version_changes.into_iter().unique().collect();
    Ok(merged)
}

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
}
