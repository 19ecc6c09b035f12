//! From one failing case to a saved finding: confirm, shrink, diagnose, save.

use super::grouping;
use super::triage::{Accepted, Triage, triage};
use crate::backend::{Backend, Description, Kind, Setup, Site, Source, Spec};
use crate::diagnose::{self, Diagnosis, Lab, Seen};
use crate::judge::Subject;
use crate::report::{Finding, Trigger};
use crate::reproducer::{Reproducer, SavedBackend, SavedFinding};
use crate::shrink::{self, Failing};
use crate::text::shell_word;
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct Investigated {
    pub route: usize,
    /// The smallest failing case that was reached.
    pub seen: Seen,
    pub kind: Kind,
    pub intermittent: bool,
    pub diagnosis: Diagnosis,
    pub site: Site,
    /// What ended the work early. The finding stands all the same.
    pub stopped: Option<anyhow::Error>,
}

/// Shrinks and diagnoses a failure, each within `budget`.
pub fn investigate(backend: &mut dyn Backend, route: usize, first: &Seen, budget: Duration) -> Investigated {
    // If the back end cannot go on, the investigation will say so.
    let plainest = first.clone().plainest(&mut Subject::new(backend, route));
    investigate_beside(backend, route, plainest.as_ref().unwrap_or(first), &[], &mut [], budget)
}

/// Like [`investigate`], for a failure in its plainest form, which it keeps apart from the `earlier` findings and the `accepted` faults.
pub(super) fn investigate_beside(
    backend: &mut dyn Backend,
    route: usize,
    first: &Seen,
    earlier: &[Finding],
    accepted: &mut [Accepted],
    budget: Duration,
) -> Investigated {
    let diagnosis = Diagnosis {
        sentence: "It was stopped before the failure could be diagnosed.".to_string(),
        ..Diagnosis::default()
    };
    let mut found = Investigated {
        route,
        seen: first.clone(),
        kind: first.failure.symptom.kind,
        intermittent: false,
        diagnosis,
        site: Site::default(),
        stopped: None,
    };
    let work = || -> Result<()> {
        let subject = Subject::new(backend, route);
        let mut rules = grouping::rules(earlier, first);
        rules.extend(accepted.iter().filter_map(|fault| fault.rule_for(first)));
        let mut lab = Lab::confirm(subject, first, rules)?;
        // A failure that an earlier finding cannot account for must not shrink into one that it can.
        let apart: Vec<_> = earlier.iter().filter(|finding| finding.is_apart_from(first)).collect();
        (found.kind, found.intermittent) = (lab.kind(), lab.flaky.is_some());
        let limits = lab.subject.limits().clone();
        let shrunk =
            shrink::shrink(Failing { case: first.case.clone(), focus: first.focus() }, &limits, budget, |case| {
                let stays_apart = |seen: &Seen| apart.iter().all(|finding| finding.is_apart_from(seen));
                let Some(seen) = lab.fails_alike(case)?.filter(stays_apart) else { return Ok(None) };
                // Nor may it shrink into an accepted fault, or its reproducer would be excused on the next night.
                if let Triage::Accepted { .. } = triage(lab.subject.backend(), route, accepted, seen.clone())? {
                    return Ok(None);
                }
                found.seen = seen;
                Ok(Some(found.seen.focus()))
            })?;
        lab.is_minimal = shrunk.finished;
        lab.allow(if lab.is_costly() { budget / 3 } else { budget });
        found.diagnosis = diagnose::diagnose(&mut lab, &found.seen, first)?;
        let inside = lab.subject.look_inside(&found.seen.case, &found.seen.failure)?;
        found.site = inside.site;
        if inside.was_loaded {
            found.diagnosis.conditions += " The value is not computed but read, from padding or unwritten memory.";
        }
        if !shrunk.finished {
            found.diagnosis.conditions += " Shrinking ran out of time; `attnfuzz shrink` can take it further.";
        }
        Ok(())
    };
    let stopped = { work }().err();
    Investigated { stopped, ..found }
}

impl Investigated {
    /// Runs the case where a replay will: in a worker that has no earlier calls behind it.
    pub(super) fn try_in_fresh_worker(&mut self, backend: &mut dyn Backend) -> Result<()> {
        if !self.intermittent
            && self.seen.failure.symptom.is_numeric()
            && backend.forget()
            && Subject::new(backend, self.route).attempt(&self.seen.case)?.verdict.failure().is_none()
        {
            self.kind = Kind::Nondeterministic;
            self.diagnosis = Diagnosis {
                sentence: "The result depends on earlier calls, as with a cache whose key is incomplete.".to_string(),
                conditions: "This case passes in a fresh process, so repeat the run with its seed to see the failure."
                    .to_string(),
                needs_earlier_calls: true,
                ..Diagnosis::default()
            };
        }
        Ok(())
    }

    pub fn trigger(&self) -> Trigger {
        let symptom = crate::judge::Symptom { kind: self.kind, ..self.seen.failure.symptom.clone() };
        Trigger {
            symptom,
            needs: self.diagnosis.needs.clone(),
            extreme: self.diagnosis.extreme,
            smallest: self.seen.case.shape(),
            dtypes: self.diagnosis.dtypes.clone(),
            largest_error: self.diagnosis.largest_error,
        }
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
        let interpreter = self.spec.python.iter().map(|python| format!("@{}", python.display()));
        let backend = SavedBackend {
            name: std::iter::once(self.spec.target.clone()).chain(interpreter).collect(),
            route: Some(description.routes[found.route].name.clone()),
            device: Some(description.device.clone()),
            versions: description.versions.clone(),
        };
        let failure = &found.seen.failure;
        let finding = SavedFinding {
            kind: found.kind,
            message: failure.message.clone(),
            worst: failure.worst,
            source: found.site.source.clone(),
            configuration: found.site.configuration.clone(),
            intermittent: found.intermittent,
            // The picture is of another case, and would bury this one.
            diagnosis: Diagnosis { picture: None, ..found.diagnosis.clone() },
        };
        Reproducer { note: None, backend, finding: Some(finding), case: found.seen.case.clone() }
    }

    pub fn save(&self, found: &Investigated, corpus: &Path) -> Result<Finding> {
        Ok(self.finding(found, self.reproducer(found).save_in(corpus)?, false))
    }

    /// `name_backend` is for a file that names another back end than this one.
    pub fn finding(&self, found: &Investigated, reproducer: PathBuf, name_backend: bool) -> Finding {
        let mut arguments = shell_word(&reproducer.to_string_lossy());
        if name_backend || self.spec.source == Source::Caller {
            let name = if self.spec.source == Source::Caller { "FILE.py:FUNCTION" } else { &self.spec.name };
            arguments += &format!(" --backend {}", shell_word(name));
        }
        // A kernel file may have its NVRTC from there.
        if self.spec.python.is_none() && self.setup.python != Setup::default().python {
            arguments += &format!(" --python {}", shell_word(&self.setup.python.to_string_lossy()));
        }
        let verbs = ["replay", "explain"].into_iter().chain(self.spec.is_python().then_some("export"));
        let (seen, diagnosis) = (&found.seen, found.diagnosis.clone());
        Finding {
            triggers: vec![found.trigger()],
            site: found.site.clone(),
            tensor: seen.failure.worst.map(|worst| worst.part),
            intermittent: found.intermittent,
            unfinished: found.stopped.is_some(),
            commands: verbs.map(|verb| format!("attnfuzz {verb} {arguments}")).collect(),
            ..Finding::new(&self.spec.name, found.kind, &seen.case, seen.failure.message.clone(), diagnosis, reproducer)
        }
    }
}
