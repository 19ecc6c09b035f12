//! From one failing case to a saved finding: confirm, shrink, diagnose, save.

use super::{Accepted, Triage, grouping, triage};
use crate::backend::{Backend, Description, Kind, Name, Setup, Site, Spec, Target};
use crate::diagnose::{Diagnosis, Lab};
use crate::judge::{FailedCase, Failure, Subject, Symptom};
use crate::report::{Finding, Trigger};
use crate::reproducer::{Reproducer, SavedBackend, SavedFinding};
use crate::shrink::Failing;
use crate::text::shell_word;
use crate::{diagnose, shrink};
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const SHRINK_TIME: Duration = Duration::from_secs(45);

pub struct Investigated {
    pub route: usize,
    /// The smallest failing case that was reached.
    pub seen: FailedCase,
    pub kind: Kind,
    pub intermittent: bool,
    pub diagnosis: Diagnosis,
    pub site: Site,
    /// What ended the work early. The finding stands all the same.
    pub stopped: Option<anyhow::Error>,
}

/// Shrinks and diagnoses a failure, each within `budget`.
pub fn investigate(backend: &mut dyn Backend, route: usize, first: &FailedCase, budget: Duration) -> Investigated {
    // If the back end cannot go on, the investigation will say so.
    let mut subject = Subject::new(backend, route);
    let plainest = first.clone().plainest(&mut subject);
    investigate_beside(subject, plainest.as_ref().unwrap_or(first), (&[], &mut []), budget)
}

/// Like [`investigate`], for a failure in its plainest form, which it keeps apart from the `others`.
pub fn investigate_beside(subject: Subject, first: &FailedCase, others: Others, budget: Duration) -> Investigated {
    let mut found = Investigated::new(subject.index(), first);
    found.stopped = found.work_out(subject, first, others, budget).err();
    found
}

/// The earlier findings and the accepted faults.
type Others<'a> = (&'a [Finding], &'a mut [Accepted]);

impl Investigated {
    pub fn new(route: usize, seen: &FailedCase) -> Investigated {
        let sentence = "It was stopped before the failure could be diagnosed.".to_string();
        let (diagnosis, kind) = (Diagnosis { sentence, ..Diagnosis::default() }, seen.failure.symptom.kind);
        let (seen, site) = (seen.clone(), Site::default());
        Investigated { route, seen, kind, intermittent: false, diagnosis, site, stopped: None }
    }

    fn work_out(&mut self, subject: Subject, first: &FailedCase, others: Others, budget: Duration) -> Result<()> {
        let (earlier, accepted) = others;
        let (route, mut rules) = (subject.route().clone(), grouping::rules(earlier, first));
        rules.extend(accepted.iter().filter_map(|fault| fault.rule_for(first)));
        let mut lab = Lab::confirm(subject, first, rules)?;
        (self.kind, self.intermittent) = (lab.kind(), lab.flaky.is_some());
        // A failure that an earlier finding cannot account for must not shrink into one that it can.
        let apart: Vec<_> = earlier.iter().filter(|finding| finding.is_apart_from(first)).collect();
        let stays_apart = |seen: &FailedCase| apart.iter().all(|finding| finding.is_apart_from(seen));
        let failing = Failing { case: first.case.clone(), focus: first.focus() };
        lab.is_minimal = shrink::shrink(failing, &route, budget, &mut |case| {
            let Some(seen) = lab.fails_alike(case)?.filter(stays_apart) else { return Ok(None) };
            // Nor may it shrink into an accepted fault, or its reproducer would be excused on the next night.
            if let Triage::Accepted { .. } = triage(&mut lab.subject, accepted, seen.clone())? {
                return Ok(None);
            }
            self.seen = seen;
            Ok(Some(self.seen.focus()))
        })?;
        lab.allow(if lab.is_costly() { budget / 3 } else { budget });
        self.diagnosis = diagnose::diagnose(&mut lab, &self.seen, first)?;
        let inside = lab.subject.look_inside(&self.seen.case, &self.seen.failure)?;
        self.site = inside.site;
        if inside.was_loaded {
            self.diagnosis.conditions += " The value is not computed but read, from padding or unwritten memory.";
        }
        if !lab.is_minimal {
            self.diagnosis.conditions += " Shrinking ran out of time; `attnfuzz shrink` can take it further.";
        }
        Ok(())
    }

    /// Runs the case where a replay will: in a worker that has no earlier calls behind it.
    pub fn try_in_fresh_worker(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let is_steady = !self.intermittent && self.seen.failure.symptom.is_numeric();
        if is_steady && backend.forget() && !Subject::new(backend, self.route).fails(&self.seen.case)? {
            self.kind = Kind::Nondeterministic;
            let sentence = "The result depends on earlier calls, as with a cache whose key is incomplete.".into();
            let conditions =
                "This case passes in a fresh process, so repeat the run with its seed to see the failure.".into();
            self.diagnosis = Diagnosis { sentence, conditions, needs_earlier_calls: true, ..Diagnosis::default() };
        }
        Ok(())
    }

    pub fn trigger(&self) -> Trigger {
        let symptom = Symptom { kind: self.kind, ..self.seen.failure.symptom.clone() };
        let Diagnosis { needs, extreme, dtypes, largest_error, .. } = self.diagnosis.clone();
        Trigger { symptom, needs, extreme, smallest: self.seen.case.shape(), dtypes, largest_error }
    }
}

/// Turns one back end's investigations into files and findings.
pub struct Findings<'a> {
    pub spec: &'a Spec,
    pub description: &'a Description,
    pub setup: &'a Setup,
}

impl Findings<'_> {
    pub fn reproducer(&self, found: &Investigated) -> Reproducer {
        let description = self.description;
        let backend = SavedBackend {
            name: Name { target: self.spec.target.clone(), python: self.spec.python.clone() },
            route: Some(description.routes[found.route].name.clone()),
            device: Some(description.device.clone()),
            versions: description.versions.clone(),
        };
        let Failure { message, worst, .. } = found.seen.failure.clone();
        let (Site { source, configuration }, &Investigated { kind, intermittent, .. }) = (found.site.clone(), found);
        // The picture is of another case, and would bury this one.
        let diagnosis = Diagnosis { picture: None, ..found.diagnosis.clone() };
        let finding = SavedFinding { kind, message, worst, source, configuration, intermittent, diagnosis };
        Reproducer { note: None, backend, finding: Some(finding), case: found.seen.case.clone() }
    }

    pub fn save(&self, found: &Investigated, corpus: &Path) -> Result<Finding> {
        Ok(self.finding(found, self.reproducer(found).save_in(corpus)?, false))
    }

    /// `name_backend` is for a file that names another back end than this one.
    pub fn finding(&self, found: &Investigated, reproducer: PathBuf, name_backend: bool) -> Finding {
        let (mut arguments, is_callers) = (shell_word(&reproducer), matches!(self.spec.target, Target::Caller(_)));
        if name_backend || is_callers {
            let name = if is_callers { "FILE.py:FUNCTION" } else { &self.spec.name };
            arguments += &format!(" --backend {}", shell_word(name));
        }
        // A kernel file may have its NVRTC from there.
        if self.spec.python.is_none() {
            arguments += &self.setup.python_flag();
        }
        let verbs = ["replay", "explain"].into_iter().chain(self.spec.is_python().then_some("export"));
        let (FailedCase { case, failure, .. }, diagnosis) = (&found.seen, found.diagnosis.clone());
        Finding {
            triggers: vec![found.trigger()],
            site: found.site.clone(),
            tensor: failure.worst.map(|worst| worst.part),
            intermittent: found.intermittent,
            unfinished: found.stopped.is_some(),
            commands: verbs.map(|verb| format!("attnfuzz {verb} {arguments}")).collect(),
            message: failure.message.clone(),
            ..Finding::new(&self.spec.name, found.kind, case, diagnosis, reproducer)
        }
    }
}
