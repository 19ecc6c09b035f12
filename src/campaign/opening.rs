//! Before a campaign searches, each back end replays what is known about it.
//!
//! No saved case is dropped without a word. One that should have run and did not is an error, and those for back ends
//! outside the campaign are counted in a note.

use super::Plan;
use super::lane::Lane;
use crate::backend::{Name, Spec};
use crate::judge::{Attempt, Subject, Verdict};
use crate::options::Feature;
use crate::replay::Replayed;
use crate::report::{Finding, Fixed, Record, Status};
use crate::reproducer::{self, Saved};
use crate::text::{count, list};
use crate::triage::known::Entry;
use crate::triage::{Accepted, Triage, grouping, triage};
use anyhow::Result;
use itertools::Itertools;
use std::path::{Path, PathBuf};

pub(super) struct SavedCase<'a> {
    saved: Saved,
    /// The same for every path to the file.
    place: PathBuf,
    entry: Option<&'a Entry>,
    /// The names of the back ends that replay it.
    backends: Vec<String>,
}

/// What came of one back end's replays.
#[derive(Default)]
pub(super) struct Opening {
    pub fixed: Vec<Fixed>,
    pub errors: Vec<String>,
}

/// The known findings' reproducers, each with its entry, and then the rest of the corpus.
pub(super) fn saved_cases<'a>(plan: &'a Plan, specs: &[&Spec], record: &mut Record) -> Vec<SavedCase<'a>> {
    let mut paths: Vec<_> = plan.known.iter().map(|entry| (entry.reproducer.clone(), Some(entry))).collect();
    if plan.replay_corpus && plan.corpus.exists() {
        match reproducer::find(std::slice::from_ref(&plan.corpus)) {
            Ok(found) => paths.extend(found.into_iter().map(|path| (path, None))),
            Err(error) => record.errors.push(format!("{error:#}")),
        }
    }
    let mut cases = Vec::new();
    for (path, entry) in paths {
        match SavedCase::load(&path, entry, specs, &plan.home) {
            Ok(case) => cases.push(case),
            Err(error) => record.errors.push(format!("{error:#}")),
        }
    }
    let strays = cases.iter().filter(|case| case.backends.is_empty() && !case.is_listed_in(&cases));
    let (lost, others): (Vec<_>, Vec<_>) = strays.partition(|case| case.saved.names_a_missing_file());
    for SavedCase { saved, .. } in lost {
        record.errors.push(saved.could_not_be_replayed(&format!("its back end `{}` is not there", saved.target())));
    }
    if !others.is_empty() {
        let names = list(others.iter().map(|case| case.saved.target()).unique());
        let number = count(others.len(), "saved case");
        record.notes.push(format!("not replayed: {number} of {names}, which this campaign lacks"));
    }
    cases
}

impl<'a> SavedCase<'a> {
    fn load(path: &Path, entry: Option<&'a Entry>, specs: &[&Spec], home: &Path) -> Result<SavedCase<'a>> {
        let mut saved = Saved::load(path)?;
        let follows_file = entry.is_none_or(|entry| entry.backend == saved.target().to_string());
        if let Some(moved) = saved.moved_to(specs, home) {
            saved.reproducer.backend.name = Name { target: moved.target.clone(), python: None };
        }
        let replays =
            |spec: &&&Spec| entry.is_some_and(|entry| entry.is_about(spec)) || (follows_file && saved.is_for(spec));
        let backends = specs.iter().filter(replays).map(|spec| spec.name.clone()).collect();
        Ok(SavedCase { place: path.canonicalize()?, saved, entry, backends })
    }

    fn is_listed_in(&self, cases: &[SavedCase]) -> bool {
        cases.iter().any(|other| other.entry.is_some() && other.place == self.place)
    }

    /// Whether a finding of a resumed run is this file, or one that it is a copy of.
    fn is_file_of(&self, finding: &Finding) -> bool {
        let is_copy =
            || Saved::load(&finding.reproducer).is_ok_and(|own| own.reproducer.case == self.saved.reproducer.case);
        finding.reproducer.canonicalize().is_ok_and(|place| place == self.place) || (finding.is_new() && is_copy())
    }
}

impl Lane {
    /// Findings that still fail become the lane's own, so that the search takes later sights of them as duplicates.
    pub(super) fn open(&mut self, cases: &[SavedCase], plan: &Plan) -> Opening {
        let (mut opening, mut done, name) = (Opening::default(), Vec::new(), self.spec.name.clone());
        for case in cases.iter().filter(|case| case.backends.contains(&name)) {
            if let Some(error) = &self.record.error {
                // An accepted fault of a library that is not installed costs nothing. An open finding would go unseen.
                let is_lost = !self.record.required && !case.is_listed_in(cases);
                opening.errors.extend(is_lost.then(|| case.saved.could_not_be_replayed(error)));
            } else if let Err(error) = self.replay(case, plan, !done.contains(&&case.place), &mut opening) {
                self.record.fail(&error);
                break;
            }
            done.push(&case.place);
        }
        opening
    }

    fn replay(&mut self, case: &SavedCase, plan: &Plan, is_first: bool, opening: &mut Opening) -> Result<()> {
        let description = self.workers[0].description();
        let is_for_here = case.entry.is_none_or(|entry| entry.is_for_machine(&description.device));
        let entry = case.entry.filter(|entry| is_for_here && entry.covers(&description.versions));
        if entry.is_none() && !is_first {
            return Ok(());
        }
        match case.saved.replay(self.workers[0].as_mut(), &self.spec, &plan.setup)? {
            (_, Some(replayed)) => {
                let entry = entry.filter(|entry| case.saved.fails_as_accepted(entry, &replayed));
                return self.take_in(case, entry, replayed);
            }
            _ if !is_first || !is_for_here => {}
            (Attempt { verdict: Verdict::Pass { .. }, .. }, None) => opening.fixed.extend(self.fix(&case.saved, entry)),
            // An entry's glob may reach back ends that never took its case.
            (attempt, None) if case.saved.is_for(&self.spec) => {
                opening.errors.push(case.saved.could_not_be_replayed(&Saved::outcome_on(&self.spec, &attempt)))
            }
            _ => {}
        }
        Ok(())
    }

    /// What a pass of a saved finding says, if it says anything.
    fn fix(&self, saved: &Saved, entry: Option<&Entry>) -> Option<Fixed> {
        let holds_them = Feature::EarlierCall.is_in(&saved.reproducer.case);
        let old = saved.finding().filter(|old| !old.diagnosis.needs_earlier_calls || holds_them)?;
        // Hardware, or another architecture, may hide what the virtual GPU saw.
        let seen_on = saved.reproducer.backend.device.as_ref().filter(|device| device.is_virtual());
        seen_on.is_none_or(|device| self.record.device.as_ref() == Some(device)).then(|| Fixed {
            backend: self.spec.name.clone(),
            reproducer: saved.path.clone(),
            sentence: old.diagnosis.sentence.clone(),
            was_known: entry.is_some(),
        })
    }

    /// Makes a saved case that still fails one of the lane's findings, unless it has that fault already.
    fn take_in(&mut self, case: &SavedCase, entry: Option<&Entry>, replayed: Replayed) -> Result<()> {
        let Replayed { route, seen, mut finding } = replayed;
        let subject = &mut Subject::new(self.workers[0].as_mut(), route);
        finding.hits = 0;
        let Some(entry) = entry else {
            let is_accepted = matches!(triage(subject, &mut self.accepted, seen)?, Triage::Accepted { .. });
            if !is_accepted && grouping::same_fault(&self.findings, &finding.diagnosis, &finding.triggers[0]).is_none()
            {
                self.findings.push(finding);
            }
            return Ok(());
        };
        (finding.status, finding.condition) = (Status::Known(entry.reason.clone()), entry.when.clone());
        let index = self.findings.iter().position(|other| case.is_file_of(other)).unwrap_or(self.findings.len());
        self.accepted.push(Accepted::new(index, finding.clone(), subject, seen, entry.any_failure));
        match self.findings.get_mut(index) {
            Some(resumed) => (resumed.status, resumed.condition) = (finding.status, finding.condition),
            None => self.findings.push(finding),
        }
        Ok(())
    }
}
