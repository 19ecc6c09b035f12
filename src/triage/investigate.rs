//! From one failing case to a saved finding: confirm, shrink, diagnose, save.

use super::{Accepted, Triage, grouping, triage};
use crate::backend::{Backend, Description, Kind, Setup, Site, Spec, Target};
use crate::budget::Budget;
use crate::case::{Case, Earlier, Shape};
use crate::diagnose::{Diagnosis, Lab};
use crate::judge::{FailedCase, Failure, Gist, Subject, Symptom};
use crate::report::{Finding, Trigger};
use crate::reproducer::{Reproducer, SavedBackend, SavedFinding};
use crate::shrink::Failing;
use crate::text::shell_word;
use crate::{activity, diagnose, generate, shrink};
use crate::{files, text};
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// For all the work on one finding.
pub const SHRINK_TIME: Duration = Duration::from_secs(90);
/// Each step ends when this share of that time has gone. The rest is for a try in a fresh worker.
const CONFIRMED: f64 = 0.15;
const RATED: f64 = 0.4;
const SHRUNK: f64 = 0.6;
const DIAGNOSED: f64 = 0.95;

pub struct Investigated {
    pub route: usize,
    /// The smallest failing case that was reached.
    pub seen: FailedCase,
    /// The one that it was shrunk from.
    pub first: Case,
    pub kind: Kind,
    pub intermittent: bool,
    pub diagnosis: Diagnosis,
    pub site: Site,
    /// Shrinking ran out of time, so the case's sizes say little.
    pub is_cut_short: bool,
    /// What ended the work early. The finding stands all the same.
    pub stopped: Option<anyhow::Error>,
}

/// Shrinks and diagnoses a failure, all within `time`.
pub fn investigate(backend: &mut dyn Backend, route: usize, first: &FailedCase, time: Duration) -> Investigated {
    let budget = Budget::from_now(time);
    // If the back end cannot go on, the investigation will say so.
    let mut subject = Subject::new(backend, route);
    let plainest = first.clone().plainest(&mut subject);
    investigate_beside(subject, plainest.as_ref().unwrap_or(first), (&[], &mut []), budget)
}

/// Like [`investigate`], for a failure in its plainest form, which it keeps apart from the `others`.
pub fn investigate_beside(subject: Subject, first: &FailedCase, others: Others, budget: Budget) -> Investigated {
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
        Investigated {
            route,
            first: seen.case.clone(),
            seen,
            kind,
            intermittent: false,
            diagnosis,
            site,
            is_cut_short: false,
            stopped: None,
        }
    }

    fn work_out(&mut self, subject: Subject, first: &FailedCase, others: Others, budget: Budget) -> Result<()> {
        let (earlier, accepted) = others;
        let mut rules = grouping::rules(earlier, first);
        rules.extend(accepted.iter().filter_map(|fault| fault.rule_for(first)));
        if let Gist::Biased(direction) = first.failure.symptom.gist {
            // It takes many random values to show, so there is nothing to shrink.
            self.diagnosis = diagnose::of_bias(first, direction);
            return Ok(());
        }
        let shrinking = activity::begin(format!("shrinking a failure ({})", self.kind));
        let mut lab = Lab::confirm(subject, first, rules, budget.left_of(CONFIRMED))?;
        (self.kind, self.intermittent) = (lab.kind(), lab.flaky.is_some());
        if first.case.earlier != Earlier::None && !self.intermittent {
            return self.shrink_in_isolation(Lab::isolating(lab.subject, first), budget);
        }
        let first = &FailedCase { case: Case { earlier: Earlier::None, ..first.case.clone() }, ..first.clone() };
        let in_any_case = lab.measure_rate(first, budget.left_of(RATED))?;
        if self.intermittent && (in_any_case.is_some() || lab.one_in.is_none()) {
            self.seen = in_any_case.unwrap_or(first.clone());
            self.diagnosis = diagnose::of_rare_failure(&self.seen, lab.one_in);
            return Ok(());
        }
        self.seen = first.clone();
        // A failure that an earlier finding cannot account for must not shrink into one that it can.
        let apart: Vec<_> = earlier.iter().filter(|finding| finding.is_apart_from(first)).collect();
        let stays_apart = |seen: &FailedCase| apart.iter().all(|finding| finding.is_apart_from(seen));
        self.shrink(&mut lab, budget.left_of(SHRUNK), |lab, seen| {
            // Nor may it shrink into an accepted fault, or its reproducer would be excused on the next night.
            Ok(stays_apart(seen) && matches!(triage(&mut lab.subject, accepted, seen.clone())?, Triage::New(_)))
        })?;
        drop(shrinking);
        let _diagnosing = activity::begin(format!("looking for the cause of a failure ({})", self.kind));
        let most = if lab.is_costly() { budget.length() / 6 } else { budget.length() };
        lab.allow(budget.left_of(DIAGNOSED).min(most));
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

    /// Makes `seen` the smallest case that fails alike and `is_own`.
    pub(super) fn shrink(
        &mut self,
        lab: &mut Lab,
        time: Duration,
        mut is_own: impl FnMut(&mut Lab, &FailedCase) -> Result<bool>,
    ) -> Result<()> {
        let (route, failing) =
            (lab.subject.route().clone(), Failing { case: self.seen.case.clone(), focus: self.seen.focus() });
        lab.allow(time);
        let has_ended = shrink::shrink(failing, &route, time, &mut |case| match lab.fails_alike(case)? {
            Some(seen) if is_own(lab, &seen)? => {
                self.seen = seen;
                Ok(Some(self.seen.focus()))
            }
            _ => Ok(None),
        })?;
        lab.is_minimal = has_ended && lab.has_time();
        self.is_cut_short = !lab.is_minimal;
        Ok(())
    }

    pub fn trigger(&self) -> Trigger {
        let symptom = Symptom { kind: self.kind, ..self.seen.failure.symptom.clone() };
        let Diagnosis { needs, extreme, dtypes, largest_error, .. } = self.diagnosis.clone();
        let smallest = if self.is_cut_short { Shape::LEAST } else { self.seen.case.shape() };
        Trigger { symptom, needs, extreme, smallest, dtypes, largest_error }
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
            name: self.spec.saved_name(self.setup),
            route: Some(description.routes[found.route].name.clone()),
            device: Some(description.device.clone()),
            versions: description.versions.clone(),
        };
        let Failure { message, worst, .. } = found.seen.failure.clone();
        let (Site { source, configuration }, &Investigated { kind, intermittent, .. }) = (found.site.clone(), found);
        // The picture is of another case, and would bury this one.
        let diagnosis = Diagnosis { picture: None, ..found.diagnosis.clone() };
        let finding = SavedFinding { kind, message, worst, source, configuration, intermittent, diagnosis };
        let calls = generate::earlier_calls(&found.seen.case, &description.routes[found.route].limits);
        let earlier = if calls.is_empty() { Earlier::None } else { Earlier::These(calls) };
        Reproducer { note: None, backend, finding: Some(finding), case: Case { earlier, ..found.seen.case.clone() } }
    }

    pub fn save(&self, found: &Investigated, corpus: &Path) -> Result<Finding> {
        Spec::remember_caller_file(self.setup);
        Ok(self.finding(found, self.reproducer(found).save_in(corpus)?, false))
    }

    /// `name_backend` is for a file that names another back end than this one.
    pub fn finding(&self, found: &Investigated, reproducer: PathBuf, name_backend: bool) -> Finding {
        let (mut arguments, name) = (shell_word(files::whole_path(&reproducer)), self.spec.whole_name(self.setup));
        if let Target::Caller(_) = name.target {
            arguments += " --backend FILE.py:FUNCTION";
        } else if name_backend || name.target.file().is_some() || name.python.is_some() {
            arguments += &format!(" --backend {}", shell_word(name.to_string()));
        }
        // A kernel file may have its NVRTC from there.
        if self.spec.python.is_none() {
            arguments += &self.setup.python_flag();
        }
        let verbs = ["replay", "explain"]
            .into_iter()
            .chain((!matches!(self.spec.target, Target::InProcess(_))).then_some("export"));
        let (FailedCase { case, failure, .. }, diagnosis) = (&found.seen, found.diagnosis.clone());
        Finding {
            triggers: vec![found.trigger()],
            site: found.site.clone(),
            tensor: failure.worst.map(|worst| worst.part),
            intermittent: found.intermittent,
            unfinished: found.stopped.is_some(),
            commands: verbs.map(|verb| format!("{} {verb} {arguments}", text::program())).collect(),
            message: failure.message.clone(),
            ..Finding::new(&self.spec.name, found.kind, case, diagnosis, reproducer)
        }
    }
}
