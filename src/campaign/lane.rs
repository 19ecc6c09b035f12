//! One back end's share of a run: its workers, its stream of cases and its findings.

use super::grouping::{self, Group};
use super::investigate::investigate_beside;
use super::prepared::Cases;
use super::triage::{Accepted, Triage, triage};
use super::{Entrant, Findings, Investigated, Plan, untested};
use crate::backend::{Absent, Backend, Description, Outcome, Spec};
use crate::case::{Call, Feature, Limits, memory};
use crate::diagnose::Seen;
use crate::judge::{Subject, Verdict};
use crate::report::{BackendRecord, Finding, Status};
use crate::{generate, interrupt};
use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A back end that skips a case this often in a row is not merely skipping at random.
const TRIES_OF_A_SKIP: usize = 16;
const CASES_ASKED_AGAIN: usize = 24;

/// Limits that cases are drawn within, and the route that takes them.
pub(super) struct Space {
    pub route: usize,
    pub limits: Arc<Limits>,
    /// Another back end draws the same cases.
    pub shared: bool,
}

pub(super) struct Lane {
    pub spec: Spec,
    pub workers: Vec<Box<dyn Backend>>,
    pub spaces: Vec<Space>,
    pub record: BackendRecord,
    pub findings: Vec<Finding>,
    pub accepted: Vec<Accepted>,
    pub could_not_save: bool,
    /// The time that a call took in the last turn.
    pub pace: Option<Duration>,
    /// The positions of the first cases that passed.
    first_passes: Vec<u64>,
    /// How many of its largest cases fit in memory at once.
    pub most_threads: usize,
    /// It was still loading when the search began.
    pub is_late: bool,
}

impl BackendRecord {
    pub(super) fn of(spec: &Spec) -> BackendRecord {
        BackendRecord { name: spec.name.clone(), required: spec.required, ..BackendRecord::default() }
    }

    pub(super) fn describe(&mut self, description: &Description) {
        self.device = Some(description.device.clone());
        self.versions = description.versions.clone();
        self.code = Some(description.code.clone());
        self.notes = description.notes.clone();
    }

    /// Notes why the back end cannot start or go on, unless the whole run is being interrupted.
    pub(super) fn fail(&mut self, error: &anyhow::Error) {
        if !interrupt::requested() || self.device.is_none() {
            self.error = Some(format!("{error:#}"));
            self.required |= !error.is::<Absent>();
        }
    }
}

impl Lane {
    /// `record` and `findings` are empty unless a run is being resumed. A failure to start is put in the record.
    pub fn new(entrant: Entrant, plan: &Plan, record: BackendRecord, findings: Vec<Finding>) -> Lane {
        let (spec, workers) = entrant.into_parts();
        let mut lane = Lane {
            record: BackendRecord { name: spec.name.clone(), required: spec.required, error: None, ..record },
            spec,
            workers: Vec::new(),
            spaces: Vec::new(),
            findings,
            accepted: Vec::new(),
            could_not_save: false,
            pace: None,
            first_passes: Vec::new(),
            most_threads: usize::MAX,
            is_late: false,
        };
        if let Err(error) = workers.and_then(|workers| lane.equip(workers, plan)) {
            lane.record.fail(&error);
        }
        lane
    }

    fn equip(&mut self, workers: Vec<Box<dyn Backend>>, plan: &Plan) -> Result<()> {
        let description = workers.first().ok_or(anyhow!("it has no worker"))?.description();
        let narrowed = description.routes.iter().map(|route| plan.narrowing.apply(&route.limits)).collect_vec();
        let general =
            narrowed.iter().cloned().enumerate().filter(|(_, limits)| limits.emptied().is_none()).collect_vec();
        if let (true, Some(limit)) = (general.is_empty(), narrowed[0].emptied()) {
            bail!(Absent(format!("it takes no {limit} that this run is narrowed to")));
        }
        let near = plan
            .models
            .iter()
            .cartesian_product(&general)
            .filter_map(|(model, (route, limits))| Some((*route, model.within(limits).ok()?)))
            .collect_vec();
        for (_, limits) in near.iter().chain(&general) {
            let largest_case = generate::check_sizes(limits).context("narrow the run to smaller sizes")?;
            self.most_threads = self.most_threads.min(memory::times_in_room(largest_case));
        }
        let repeated = near.iter().cycle().take(near.len() * (3 * general.len()).div_ceil(near.len().max(1)));
        self.spaces = repeated
            .chain(&general)
            .map(|(route, limits)| Space { route: *route, limits: Arc::new(limits.clone()), shared: false })
            .collect();
        self.record.describe(description);
        self.record.notes.extend(untested::by_alignment(&description.routes));
        self.record.notes.extend(untested::by_declaration(&description.routes).filter(|_| self.spec.is_users()));
        self.record.notes.extend(untested::of_models(&plan.models, general.iter().map(|(_, limits)| limits)));
        for feature in
            Feature::all().filter(|feature| self.spaces.iter().any(|space| feature.is_offered_by(&space.limits)))
        {
            self.record.exercised.entry(feature).or_default();
        }
        self.workers = workers;
        Ok(())
    }

    /// After the search. A back end whose state has gone bad may decline cases from then on, and skips are no findings.
    /// So each worker is asked again for cases that it took at the start.
    pub fn check_that_it_still_judges(&mut self, plan: &Plan, cases: &Cases) -> Result<()> {
        if self.record.skipped == 0 || self.record.error.is_some() {
            return Ok(());
        }
        for &position in &self.first_passes {
            let (route, prepared) = cases.at(&self.spaces, plan.case_number(position));
            let call = Call::new(&prepared.case, &self.workers[0].description().routes[route].limits, route);
            for worker in &mut self.workers {
                let mut tries = 0;
                while let Outcome::Unsupported(reason) = worker.run(&call)? {
                    tries += 1;
                    ensure!(
                        tries < TRIES_OF_A_SKIP,
                        "it stopped judging partway, and now skips a case that it took before: {reason}"
                    );
                }
            }
        }
        Ok(())
    }

    pub fn has_work(&self, plan: &Plan) -> bool {
        self.record.error.is_none() && plan.has_case_at(self.record.done)
    }

    /// Searches until `until` or a failure, and deals with the failures. Returns the time spent on new findings.
    pub fn take_turn(&mut self, plan: &Plan, cases: &Cases, threads: usize, until: Instant) -> Result<Duration> {
        let mut on_findings = Duration::ZERO;
        for judged in self.search(plan, cases, threads, until) {
            let judged = judged?;
            let (start, found_before) = (Instant::now(), self.findings.len());
            let failure = judged.prepared.and_then(|prepared| Seen::new(&prepared.case, judged.attempt.clone()));
            let dealt_with = failure.map_or(Ok(()), |seen| self.deal_with(plan, judged.route, seen));
            // A case after a gap is counted when it is run again, in its turn.
            if judged.position == self.record.done && (dealt_with.is_ok() || self.findings.len() > found_before) {
                self.record.count(&judged.attempt, &judged.features);
                self.record.backend_seconds += judged.backend_time.as_secs_f64();
                self.record.sampled += u64::from(judged.sampled);
                self.record.done = judged.position + 1;
                if matches!(judged.attempt.verdict, Verdict::Pass { .. }) && self.first_passes.len() < CASES_ASKED_AGAIN
                {
                    self.first_passes.push(judged.position);
                }
            }
            dealt_with?;
            if self.findings.len() > found_before {
                on_findings += start.elapsed();
                if plan.fail_fast {
                    break;
                }
            }
        }
        for inside in self.workers.iter_mut().filter_map(|worker| worker.inside()) {
            self.record.explored.merge(std::mem::take(&mut inside.explored));
        }
        Ok(on_findings)
    }

    fn deal_with(&mut self, plan: &Plan, route: usize, seen: Seen) -> Result<()> {
        let backend = self.workers[0].as_mut();
        let seen = seen.plainest(&mut Subject::new(backend, route))?;
        let drawn = seen.case.fingerprint();
        let group = match triage(backend, route, &mut self.accepted, seen)? {
            Triage::Accepted { index, is_by_rule } => {
                self.record.excused += u64::from(!is_by_rule);
                Group::Duplicate(index)
            }
            Triage::New(seen) => {
                let rules = self.accepted.iter().filter_map(|fault| fault.rule_for(&seen)).collect_vec();
                grouping::group(backend, route, &self.findings, &rules, *seen)?
            }
        };
        let (seen, suspect) = match group {
            Group::Duplicate(index) => {
                self.findings[index].hits += 1;
                return Ok(());
            }
            Group::Investigate(seen) => (seen, None),
            Group::Verify(index, seen) => (seen, Some(index)),
        };
        // What is left of a failure once another fault is taken out of it starts over.
        let is_remainder = seen.case.fingerprint() != drawn;
        let seen = if is_remainder { seen.plainest(&mut Subject::new(backend, route))? } else { *seen };
        if is_remainder
            && let Triage::Accepted { index, .. } = triage(backend, route, &mut self.accepted, seen.clone())?
        {
            self.findings[index].hits += 1;
            return Ok(());
        }
        let mut found = investigate_beside(backend, route, &seen, &self.findings, &mut self.accepted, plan.shrink_time);
        // An accepted fault may show in a way that its rule cannot be checked on, as NaN, until it is shrunk and varied.
        let has_its_rule = |fault: &&mut Accepted| {
            found.diagnosis.rule.is_some() && fault.rule_for(&found.seen) == found.diagnosis.rule
        };
        for fault in self.accepted.iter_mut().filter(has_its_rule) {
            if fault.reaches(backend, route, &seen.case)? {
                fault.symptoms.push(seen.failure.symptom.clone());
                self.findings[fault.index].hits += 1;
                return Ok(());
            }
        }
        let same_fault = |found: &Investigated| {
            let trigger = found.trigger();
            let is_same = |finding: &Finding| {
                finding.status == Status::New && grouping::is_same_fault(finding, &found.diagnosis, &trigger)
            };
            self.findings.iter().position(is_same).filter(|_| found.stopped.is_none())
        };
        let mut earlier = same_fault(&found);
        if found.stopped.is_none() && earlier.is_none() {
            found.stopped = found.try_in_fresh_worker(backend).err();
            earlier = same_fault(&found);
        }
        if let Some(suspect) = suspect.filter(|&suspect| earlier.is_some_and(|owner| owner != suspect)) {
            self.findings[suspect].lookalikes += 1;
        }
        let trigger = found.trigger();
        match earlier.map(|index| &mut self.findings[index]) {
            Some(finding) => {
                finding.hits += 1;
                if !finding.weak_triggers().contains(&trigger) {
                    finding.triggers.push(trigger);
                }
            }
            // It is probably a duplicate, and a resumed run will come to it again.
            None if found.stopped.is_some() && suspect.is_some() => {}
            None => {
                let saved = Findings { spec: &self.spec, description: backend.description(), setup: &plan.setup }
                    .save(&found, &plan.corpus);
                self.could_not_save = saved.is_err();
                self.findings.push(saved.with_context(|| {
                    format!("a finding could not be saved ({}: {})", found.seen.case, found.diagnosis.sentence)
                })?);
            }
        }
        found.stopped.take().map_or(Ok(()), Err)
    }
}
