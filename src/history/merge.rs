//! Joins the records of a run's shards.

use crate::report::{BackendRecord, Finding, INCOMPLETE, Record, Shard};
use crate::text::list;
use crate::triage::grouping::is_same_fault;
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::path::PathBuf;

pub(super) fn is_same(a: &Finding, b: &Finding) -> bool {
    let shows =
        |a: &Finding, b: &Finding| b.triggers.first().is_some_and(|trigger| is_same_fault(a, &b.diagnosis, trigger));
    a.backend == b.backend && (a.reproducer == b.reproducer || shows(a, b) || shows(b, a))
}

impl BackendRecord {
    fn add(&mut self, other: BackendRecord) {
        if self.device.is_none() {
            (self.device, self.versions, self.notes) = (other.device, other.versions, other.notes);
            self.code = other.code;
        } else if let Some(device) =
            other.device.filter(|device| Some(device) != self.device.as_ref() || other.versions != self.versions)
        {
            let versions = other.versions.iter().map(|(name, version)| format!(", {name} {version}")).join("");
            self.notes.push(format!("{} of its cases ran elsewhere: {device}{versions}", other.passed + other.failed));
        }
        self.passed += other.passed;
        self.failed += other.failed;
        self.inconclusive += other.inconclusive;
        self.excused += other.excused;
        self.done += other.done;
        self.precision = other.precision.map(|met| met.looser(self.precision)).or(self.precision);
        other.reached.into_iter().for_each(|(extent, range)| self.widen(extent, range));
        self.sampled += other.sampled;
        self.replaced += other.replaced;
        self.reruns.made += other.reruns.made;
        self.reruns.differed += other.reruns.differed;
        self.seconds += other.seconds;
        self.backend_seconds += other.backend_seconds;
        self.nearness = self.nearness.max(other.nearness);
        self.required |= other.required;
        self.tested_before |= other.tested_before;
        self.error = self.error.take().or(other.error);
        self.empty_rows.extend(other.empty_rows);
        self.explored.merge(other.explored);
        other.skip_reasons.iter().for_each(|(reason, &times)| self.skip(reason, times));
        other.exercised.into_iter().for_each(|(feature, count)| *self.exercised.entry(feature).or_default() += count);
    }
}

/// Of the runs found in a folder, oldest first, those to merge. A shard's folder of reports gains a run every night,
/// so only its latest is taken, and only from the split that ran there last. An earlier merge is no shard.
pub fn latest_shards(found: Vec<(PathBuf, Record)>) -> Vec<(PathBuf, Record)> {
    let is_alone = found.len() == 1;
    let mut latest: Vec<(PathBuf, Record)> = Vec::new();
    for (path, record) in found.into_iter().rev().filter(|(_, record)| is_alone || record.shards.len() == 1) {
        let replaces =
            |later: &Record| later.shards == record.shards || later.shards[0].count != record.shards[0].count;
        if !latest.iter().any(|(other, later)| other.parent() == path.parent() && replaces(later)) {
            latest.push((path, record));
        }
    }
    latest
}

/// With a fixed seed, a shard that did not run tonight looks like one that did, but for having been merged before.
pub fn stale_shards(record: &Record, previous: &Record) -> Option<String> {
    let stale = record.merged.iter().filter(|folder| previous.merged.contains(folder)).collect_vec();
    // It is usual to merge the same runs twice, and to run one shard again after a merge that was incomplete.
    let is_repeat = stale.len() == record.merged.len() || previous.exit_status() == INCOMPLETE;
    (!stale.is_empty() && (!is_repeat || previous.is_of_an_earlier_night()))
        .then(|| format!("{} went into an earlier merge, and has not run again since", list(stale)))
}

fn check_that_they_belong_together(records: &[Record], shards: &[Shard]) -> Result<()> {
    let seeds = records.iter().filter_map(|record| record.seed).unique().collect_vec();
    ensure!(!shards.is_empty() && !seeds.is_empty(), "these are not the records of a run");
    ensure!(seeds.len() == 1, "the runs have different seeds ({}), so they are not shards of one run", list(&seeds));
    let is_one_split = shards.iter().map(|shard| shard.count).all_equal();
    let all = list(shards);
    ensure!(is_one_split, "the shards ({all}) are not of one split; name only the folders of the one to merge");
    let repeated = shards.iter().tuple_windows().filter(|(a, b)| a == b).map(|(shard, _)| shard).dedup().collect_vec();
    ensure!(repeated.is_empty(), "shard {} is given twice, which would count its cases twice", list(repeated));
    // One that was killed as it started lists no back ends.
    let started = records.iter().filter(|record| !record.backends.is_empty());
    for (a, b) in started.clone().tuple_windows() {
        let names = |record: &Record| record.backends.iter().map(|backend| backend.name.clone()).sorted().collect_vec();
        let is_same_work = a.work.as_ref().zip(b.work.as_ref()).map_or_else(|| names(a) == names(b), |(a, b)| a == b);
        let [a, b] = [a, b].map(|record| list(&record.shards));
        ensure!(is_same_work, "shards {a} and {b} come from different campaigns: their back ends or settings differ");
    }
    let by_name = started.flat_map(|record| &record.backends).into_group_map_by(|backend| &backend.name);
    for (name, backends) in by_name {
        let mut codes = backends.iter().filter_map(|backend| backend.code.as_ref()).map(|code| &code.own);
        ensure!(codes.all_equal(), "the shards tested different code as `{name}`; run them all from one checkout");
    }
    Ok(())
}

/// A missing or unfinished shard is named in the result's errors.
pub fn merge(mut records: Vec<Record>) -> Result<Record> {
    records.sort_by_key(|record| record.shards.clone());
    let shards = records.iter().flat_map(|record| record.shards.clone()).sorted().collect_vec();
    check_that_they_belong_together(&records, &shards)?;
    let count = shards[0].count;
    let missing = (0..count).map(|index| Shard { index, count }).filter(|shard| shards.binary_search(shard).is_err());
    let missing = missing.take(64).collect_vec();
    let Record { work, series, campaign, started, .. } = records[0].clone();
    let (seed, campaign) = (records.iter().find_map(|record| record.seed), campaign.map(|_| "merged".to_string()));
    let mut merged =
        Record { seed, work, series, shards, campaign, started, finished: missing.is_empty(), ..Record::new() };
    merged.errors.extend((!missing.is_empty()).then(|| format!("missing shard {}", list(missing))));
    let started = records.iter().filter(|record| !record.backends.is_empty());
    let counts = started.clone().flat_map(|record| &record.backends).counts_by(|backend| &backend.name);
    let partial = counts.into_iter().filter(|(_, times)| *times < started.clone().count()).sorted();
    merged.errors.extend(partial.map(|(name, _)| format!("only some of the shards had `{name}`")));
    records.into_iter().for_each(|record| merged.add(record));
    for list in [&mut merged.errors, &mut merged.notes, &mut merged.version_changes] {
        *list = list.drain(..).unique().collect();
    }
    merged.fixed = merged.fixed.into_iter().unique().collect();
    Ok(merged)
}

impl Record {
    fn add(&mut self, shard: Record) {
        for mut backend in shard.backends.iter().cloned() {
            // The other shards' cases must not make up for those of one that tested too little.
            if let Some(problem) = shard.problem_of(&backend).filter(|_| backend.cases() > 0) {
                backend.error = Some(format!("in shard {}: {problem}", list(&shard.shards)));
            }
            match self.backends.iter_mut().find(|known| known.name == backend.name) {
                Some(known) => known.add(backend),
                None => self.backends.push(backend),
            }
        }
        self.errors.extend((!shard.finished).then(|| format!("shard {} did not finish", list(&shard.shards))));
        self.errors.extend(shard.errors);
        self.notes.extend(shard.notes);
        self.failed_fast |= shard.failed_fast;
        self.finished &= shard.finished;
        self.cases += shard.cases;
        self.seconds = self.seconds.max(shard.seconds);
        self.search_seconds = self.search_seconds.max(shard.search_seconds);
        self.fixed.extend(shard.fixed);
        self.version_changes.extend(shard.version_changes);
        // Findings that one shard has kept apart stay apart.
        let (earlier, size) = (self.findings.len(), |it: &Finding| (it.unfinished, it.shape.cells()));
        for found in shard.findings {
            match self.findings[..earlier].iter_mut().find(|old| old.is_new() == found.is_new() && is_same(old, &found))
            {
                Some(old) if size(&found) < size(old) => *old = Finding { hits: old.hits + found.hits, ..found },
                Some(old) => old.hits += found.hits,
                None => self.findings.push(found),
            }
        }
    }
}
