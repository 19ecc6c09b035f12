//! What a run's exit status means. Nothing else decides it.
//!
//! | status | meaning |
//! |---|---|
//! | 0 | everything that was asked for was tested, and nothing new was found |
//! | 1 | the same, but something new was found |
//! | 2 | something was not tested, whatever was found elsewhere |
//!
//! A back end that has a new finding needs no other reason to be red, so its own problems leave the status at 1.

use super::{BackendRecord, Record};
use crate::text::count;

pub const CLEAN: u8 = 0;
pub const FINDINGS: u8 = 1;
pub const INCOMPLETE: u8 = 2;
const INTERRUPTED: u8 = 130;

/// Accepted faults may spoil this share of a back end's cases, once it has had enough of them to tell.
const MOST_EXCUSED: f64 = 0.98;
const FEWEST_TO_TELL: u64 = 50;

impl BackendRecord {
    pub fn judges_too_little(&self) -> bool {
        self.judged() == 0 || 2 * self.judged() < self.cases()
    }

    pub fn spoilt_by_accepted_faults(&self) -> Option<String> {
        let (excused, judged) = (self.excused, self.judged());
        let what = "judged cases fail on accepted faults, so next to nothing was tested";
        let is_spoilt = excused as f64 > MOST_EXCUSED * judged as f64 && judged >= FEWEST_TO_TELL;
        is_spoilt.then(|| format!("{excused} of its {judged} {what}"))
    }

    /// Where the cases that were not judged went.
    pub fn shortfall(&self) -> String {
        let judged = match self.judged() {
            0 => "no case was judged".to_string(),
            judged => format!("only {judged} of {} were judged", count(self.cases(), "case")),
        };
        let commonest = self.skip_reasons.iter().max_by_key(|(_, times)| **times);
        let mostly = if self.skip_reasons.len() > 1 { ", most often" } else { "" };
        let advice = "Declare its limits, so that it is sent only cases that it takes";
        let skipped =
            commonest.map(|(reason, _)| format!("It skipped {}{mostly} with: {reason}. {advice}", self.skipped));
        let inconclusive = (self.inconclusive > 0)
            .then(|| format!("In {}, no row saw a key or zeros would have passed too", self.inconclusive));
        [judged].into_iter().chain(skipped).chain(inconclusive).collect::<Vec<_>>().join(". ")
    }
}

impl Record {
    /// Why one back end has not been tested as it should have been.
    pub fn problem_of(&self, backend: &BackendRecord) -> Option<String> {
        match &backend.error {
            Some(error) if backend.required || backend.cases() > 0 => Some(error.clone()),
            Some(error) if backend.tested_before => Some(format!(
                "an earlier run tested it, and now: {error}\nTo go on without it, leave it out with `except`"
            )),
            // A glob matched it, and it has no place on this machine.
            Some(_) => None,
            None if !self.finished || self.failed_fast => None,
            None if backend.judges_too_little() => Some(backend.shortfall()),
            None => backend.spoilt_by_accepted_faults(),
        }
    }

    /// The problems that belong to no one back end.
    fn general_problems(&self) -> Vec<String> {
        let is_explained = !self.errors.is_empty();
        let has_a_reason = self.backends.iter().any(|backend| self.problem_of(backend).is_some());
        let mut problems = self.errors.clone();
        if !self.finished && !is_explained {
            problems.push("the run did not finish: it was stopped, or is still going".to_string());
        } else if self.backends.iter().all(|backend| backend.judged() == 0) && !is_explained && !has_a_reason {
            problems.extend(self.new_findings().next().is_none().then(|| "no case was judged".to_string()));
        }
        problems
    }

    /// Why the run cannot be called clean, though it may have found nothing.
    pub fn problems(&self) -> Vec<String> {
        let named =
            |backend: &BackendRecord| Some(format!("back end `{}`: {}", backend.name, self.problem_of(backend)?));
        self.general_problems().into_iter().chain(self.backends.iter().filter_map(named)).collect()
    }

    pub fn exit_status(&self) -> u8 {
        let is_untested = |backend: &BackendRecord| {
            self.problem_of(backend).is_some() && self.new_findings().all(|finding| finding.backend != backend.name)
        };
        if !self.general_problems().is_empty() || self.backends.iter().any(is_untested) {
            INCOMPLETE
        } else if self.new_findings().next().is_some() {
            FINDINGS
        } else {
            CLEAN
        }
    }

    /// Why some of a capture's tensors could not be judged.
    pub fn problems_of_capture(&self) -> Vec<String> {
        self.backends.iter().filter_map(|it| Some(format!("`{}`: {}", it.name, self.problem_of(it)?))).collect()
    }

    /// The tensors of a capture come from one call, so a wrong one settles it, even if another could not be judged.
    pub fn exit_status_of_capture(&self) -> u8 {
        if self.new_findings().next().is_some() { FINDINGS } else { self.exit_status() }
    }

    /// For the process that the user has stopped, who knows that it did not finish.
    pub fn exit_status_when_interrupted(&self) -> u8 {
        if self.new_findings().next().is_some() { FINDINGS } else { INTERRUPTED }
    }
}
