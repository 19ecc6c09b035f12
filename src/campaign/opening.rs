//! Before a campaign searches, each back end replays what is known about it.

use super::known::Entry;
use super::lane::Lane;
use super::replay::Saved;
use super::triage::{Accepted, Triage, triage};
use super::{Plan, condition, grouping};
use crate::judge::Verdict;
use crate::report::{Finding, Fixed, Status};
use crate::reproducer;
use anyhow::Result;

/// The known findings' reproducers, each with its entry, and then the rest of the corpus.
pub(super) fn saved_cases<'a>(plan: &'a Plan, errors: &mut Vec<String>) -> Vec<(Saved, Option<&'a Entry>)> {
    let mut paths: Vec<_> = plan.known.iter().map(|entry| (entry.reproducer.clone(), Some(entry))).collect();
    if plan.replay_corpus && plan.corpus.exists() {
        match reproducer::find(std::slice::from_ref(&plan.corpus)) {
            Ok(found) => paths.extend(found.into_iter().map(|path| (path, None))),
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    let loaded = paths.into_iter().map(|(path, entry)| Saved::load(&path).map(|saved| (saved, entry)));
    loaded.filter_map(|loaded| loaded.map_err(|error| errors.push(format!("{error:#}"))).ok()).collect()
}

impl Lane {
    /// Findings that still fail become the lane's own, so that the search takes later sights of them as duplicates.
    pub(super) fn replay(&mut self, cases: &[(Saved, Option<&Entry>)], plan: &Plan) -> Result<Vec<Fixed>> {
        let mut fixed = Vec::new();
        let mut done = Vec::new();
        for (saved, entry) in cases
            .iter()
            .filter(|(saved, entry)| entry.map_or(saved.is_for(&self.spec), |entry| entry.is_about(&self.spec)))
        {
            let path = saved.path.canonicalize()?;
            let entry = entry.filter(|entry| entry.covers(&self.record.versions));
            if entry.is_none() && done.contains(&path) {
                continue;
            }
            let (attempt, finding) = saved.replay(self.workers[0].as_mut(), &self.spec, &plan.setup)?;
            let Some(mut finding) = finding else {
                if let (Verdict::Pass { .. }, Some(old), false) =
                    (attempt.verdict, &saved.reproducer.finding, done.contains(&path))
                    && !old.diagnosis.needs_earlier_calls
                    // Hardware, or another architecture, may hide what the virtual GPU saw.
                    && saved.reproducer.backend.device.as_ref().is_none_or(|device| !device.is_virtual() || self.record.device.as_ref() == Some(device))
                {
                    let (backend, sentence) = (self.spec.name.clone(), old.diagnosis.sentence.clone());
                    fixed.push(Fixed { backend, reproducer: saved.path.clone(), sentence, was_known: entry.is_some() });
                }
                done.push(path);
                continue;
            };
            done.push(path);
            finding.hits = 0;
            // The file may now fail for another reason than the one that was accepted.
            let unchanged = saved
                .reproducer
                .finding
                .as_ref()
                .is_none_or(|old| old.kind == finding.kind && old.diagnosis.rule == finding.diagnosis.rule);
            let accepts = |entry: &&Entry| {
                entry.cause == finding.cause
                    && entry.when.as_ref().is_none_or(|when| condition::holds(when, &saved.reproducer.case))
            };
            let entry = entry.filter(accepts).filter(|_| unchanged && saved.has_message_like(&finding));
            if let Some(entry) = entry {
                (finding.status, finding.condition) = (Status::Known(entry.reason.clone()), entry.when.clone());
            }
            let is_same = |other: &Finding| match entry {
                Some(_) => {
                    // The entry may name a copy of a resumed finding's file.
                    let is_copy =
                        || Saved::load(&other.reproducer).is_ok_and(|own| own.reproducer.case == saved.reproducer.case);
                    other.reproducer.canonicalize().ok() == done.last().cloned()
                        || (other.status == Status::New && is_copy())
                }
                None => {
                    other.status == Status::New
                        && grouping::is_same_fault(other, &finding.diagnosis, &finding.triggers[0])
                }
            };
            let (backend, place) = (self.workers[0].as_mut(), self.findings.iter().position(is_same));
            let index = place.unwrap_or(self.findings.len());
            match (saved.attempt(backend)?.1, entry) {
                (Some((route, own)), Some(entry)) => {
                    self.accepted.push(Accepted::new(index, finding.clone(), route, own, entry.any_failure, backend))
                }
                (Some((route, own)), None)
                    if matches!(triage(backend, route, &mut self.accepted, own.clone())?, Triage::Accepted(_)) =>
                {
                    continue;
                }
                _ => {}
            }
            match place.map(|index| &mut self.findings[index]) {
                Some(resumed) if entry.is_some() => {
                    (resumed.status, resumed.condition) = (finding.status, finding.condition)
                }
                Some(_) => {}
                None => self.findings.push(finding),
            }
        }
        Ok(fixed)
    }
}
