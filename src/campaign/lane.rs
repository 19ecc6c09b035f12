//! One back end's share of a run: its workers, its stream of cases and its findings.

use super::prepared::Cases;
use super::steering::Steering;
use super::{Entrant, Plan, untested};
use crate::backend::{Absent, Backend, Outcome, Spec};
use crate::call::Call;
use crate::case::times_in_room;
use crate::generate;
use crate::judge::{FailedCase, Subject, Verdict};
use crate::limits::Route;
use crate::options::Feature;
use crate::report::{BackendRecord, Finding, Reruns};
use crate::triage::grouping::Group;
use crate::triage::{Accepted, Findings, History, Investigated, Triage, grouping, investigate_beside, triage};
use anyhow::{Context, Result, anyhow, ensure};
use itertools::{Either, Itertools};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A back end that skips a case this often in a row is not merely skipping at random.
const TRIES_OF_A_SKIP: usize = 16;
const CASES_ASKED_AGAIN: usize = 24;
/// How far back the calls go that a failure is tried after, if it does not show alone.
const CASES_OF_HISTORY: u64 = 128;
const SHARE_FOR_RERUNS: f64 = 0.05;

/// A route as this run has narrowed it.
#[derive(Clone)]
pub(super) struct Space {
    pub index: usize,
    pub route: Arc<Route>,
    /// Another back end draws the same cases.
    pub shared: bool,
}

#[derive(Default)]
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
    pub steering: Steering,
    /// The positions of the first cases that passed.
    first_passes: Vec<u64>,
    /// How many of its largest cases fit in memory at once.
    pub most_threads: usize,
    /// It was still loading when the search began.
    pub is_late: bool,
}

impl Lane {
    /// `record` and `findings` are empty unless a run is being resumed. A failure to start is put in the record.
    pub fn new(entrant: Entrant, plan: &Plan, record: BackendRecord, findings: Vec<Finding>) -> Lane {
        let (spec, workers) = entrant.into_parts();
        let record = BackendRecord { name: spec.name.clone(), required: spec.required, error: None, ..record };
        let mut lane = Lane { record, spec, findings, most_threads: usize::MAX, ..Lane::default() };
        if let Err(error) = workers.and_then(|workers| lane.equip(workers, plan)) {
            lane.record.fail(&error);
        }
        lane
    }

    fn equip(&mut self, workers: Vec<Box<dyn Backend>>, plan: &Plan) -> Result<()> {
        let description = workers.first().ok_or(anyhow!("it has no worker"))?.description();
        let space = |index, route| Space { index, route: Arc::new(route), shared: false };
        let narrowed = description.routes.iter().map(|route| plan.narrowing.apply(route));
        let (general, emptied): (Vec<_>, Vec<_>) = narrowed.enumerate().partition_map(|(index, route)| {
            route.limits.emptied().map_or_else(|| Either::Left(space(index, route)), Either::Right)
        });
        ensure!(!general.is_empty(), Absent(format!("it takes no {} that this run is narrowed to", emptied[0])));
        let pairs = plan.models.iter().cartesian_product(&general);
        let near = pairs.filter_map(|(model, it)| Some(space(it.index, model.within(&it.route).ok()?))).collect_vec();
        for Space { route, .. } in near.iter().chain(&general) {
            let largest_case = generate::check_sizes(route).context("narrow the run to smaller sizes")?;
            self.most_threads = self.most_threads.min(times_in_room(largest_case));
        }
        let repeated = near.iter().cycle().take(near.len() * (3 * general.len()).div_ceil(near.len().max(1)));
        self.spaces = repeated.chain(&general).cloned().collect();
        self.record.describe(description);
        self.record.notes.extend(untested::by_alignment(&description.routes));
        let is_users = self.spec.listed().is_none();
        self.record.notes.extend(untested::by_declaration(&description.routes).filter(|_| is_users));
        self.record.notes.extend(untested::of_models(&plan.models, &general));
        for feature in Feature::all().filter(|feature| self.spaces.iter().any(|it| feature.is_drawn_for(&it.route))) {
            self.record.exercised.entry(feature).or_default();
        }
        if description.device.is_virtual() && !self.spec.is_python() && !plan.narrowing.large_indices {
            self.steering = Steering::due();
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
                    let what = "it stopped judging partway, and now skips a case that it took before";
                    ensure!(tries < TRIES_OF_A_SKIP, "{what}: {reason}");
                }
            }
        }
        Ok(())
    }

    /// After the search. Where no bits are promised, a user still wants to know whether they repeat.
    pub fn rerun_some(&mut self, plan: &Plan, cases: &Cases) -> Result<Reruns> {
        let (mut reruns, start) = (Reruns::default(), Instant::now());
        let allowed = Duration::from_secs_f64(SHARE_FOR_RERUNS * self.record.seconds);
        for &position in self.first_passes.iter().filter(|_| self.record.error.is_none()) {
            let (route, prepared) = cases.at(&self.spaces, plan.case_number(position));
            let mut subject = Subject::new(self.workers[0].as_mut(), route);
            if reruns.made > 0 && start.elapsed() > allowed {
                break;
            } else if !subject.promises().are_bitwise()
                && let Some(is_same) = subject.repeats_its_bits(&prepared.case)?
            {
                reruns = Reruns { made: reruns.made + 1, differed: reruns.differed + u64::from(!is_same) };
            }
        }
        Ok(reruns)
    }

    pub fn has_work(&self, plan: &Plan) -> bool {
        self.record.error.is_none() && plan.has_case_at(self.record.done)
    }

    /// Searches until `until` or a failure, and deals with the failures. Returns the time spent on new findings.
    pub fn take_turn(&mut self, plan: &Plan, cases: &Cases, threads: usize, until: Instant) -> Result<Duration> {
        let (mut on_findings, spaces) = (Duration::ZERO, self.spaces.clone());
        if self.steering.holds_back(plan.case_number(self.record.done)) {
            self.steering = Steering::scout(self.workers[0].as_mut(), cases, &spaces)?;
        }
        for tried in self.search(plan, cases, threads, until) {
            let tried = tried?;
            let (start, found_before) = (Instant::now(), self.findings.len());
            let failure = tried.case.and_then(|case| FailedCase::new(&case, tried.attempt.clone()));
            let history = &|| {
                let positions = tried.position.saturating_sub(CASES_OF_HISTORY)..tried.position;
                let drawn = positions.map(|position| cases.at(&spaces, plan.case_number(position)));
                drawn.filter(|(route, _)| *route == tried.route).map(|(_, it)| it.case.clone()).collect()
            };
            let dealt_with = failure.map_or(Ok(()), |seen| self.deal_with(plan, tried.route, seen, history));
            // A case after a gap is counted when it is run again, in its turn.
            if tried.position == self.record.done && (dealt_with.is_ok() || self.findings.len() > found_before) {
                self.record.count(&tried.attempt, &tried.features);
                if matches!(tried.attempt.verdict, Verdict::Pass { .. } | Verdict::Fail(_)) {
                    self.record.reach(tried.shape);
                }
                self.record.precision =
                    tried.met.map(|met| met.looser(self.record.precision)).or(self.record.precision);
                self.record.backend_seconds += tried.backend_time.as_secs_f64();
                self.record.sampled += u64::from(tried.sampled);
                self.record.done = tried.position + 1;
                if matches!(tried.attempt.verdict, Verdict::Pass { .. }) && self.first_passes.len() < CASES_ASKED_AGAIN
                {
                    self.first_passes.push(tried.position);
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

    fn deal_with(&mut self, plan: &Plan, route: usize, seen: FailedCase, history: History) -> Result<()> {
        let subject = &mut Subject::new(self.workers[0].as_mut(), route);
        let seen = seen.plainest(subject)?;
        let drawn = seen.case.fingerprint();
        let group = match triage(subject, &mut self.accepted, seen)? {
            Triage::Accepted { index, is_by_rule } => {
                self.record.excused += u64::from(!is_by_rule);
                Group::Duplicate(index)
            }
            Triage::New(seen) => {
                let rules = self.accepted.iter().filter_map(|fault| fault.rule_for(&seen)).collect_vec();
                grouping::group(subject.on(route), &self.findings, &rules, *seen)?
            }
        };
        let (mut seen, suspect) = match group {
            Group::Duplicate(index) => return self.count_hit(index),
            Group::Investigate(seen) => (*seen, None),
            Group::Verify(index, seen) => (*seen, Some(index)),
        };
        // What is left of a failure once another fault is taken out of it starts over.
        if seen.case.fingerprint() != drawn {
            seen = seen.plainest(subject)?;
            if let Triage::Accepted { index, .. } = triage(subject, &mut self.accepted, seen.clone())? {
                return self.count_hit(index);
            }
        }
        let found =
            investigate_beside(subject.on(route), &seen, (&self.findings, &mut self.accepted), plan.shrink_time);
        // An accepted fault may show in a way that its rule cannot be checked on, as NaN, until it is shrunk and varied.
        for fault in self.accepted.iter_mut().filter(|_| found.diagnosis.rule.is_some()) {
            if fault.rule_for(&found.seen) == found.diagnosis.rule && fault.reaches(subject, &seen)? {
                fault.symptoms.push(seen.failure.symptom);
                let index = fault.index;
                return self.count_hit(index);
            }
        }
        self.file(plan, found, suspect, history)
    }

    fn count_hit(&mut self, finding: usize) -> Result<()> {
        self.findings[finding].hits += 1;
        Ok(())
    }

    /// Saves a new finding, or adds to the one that it turns out to be. `suspect` is the one that it looked like.
    fn file(&mut self, plan: &Plan, mut found: Investigated, suspect: Option<usize>, history: History) -> Result<()> {
        let backend = self.workers[0].as_mut();
        let same_fault = |found: &Investigated| {
            let earlier = grouping::same_fault(&self.findings, &found.diagnosis, &found.trigger());
            earlier.filter(|_| found.stopped.is_none())
        };
        if found.stopped.is_none() && same_fault(&found).is_none() {
            found.stopped = found.try_in_fresh_worker(backend, history, plan.shrink_time).err();
        }
        let earlier = same_fault(&found);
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
                let findings = Findings { spec: &self.spec, description: backend.description(), setup: &plan.setup };
                let (saved, case) = (findings.save(&found, &plan.corpus), &found.seen.case);
                self.could_not_save = saved.is_err();
                let lost = || format!("a finding could not be saved ({case}: {})", found.diagnosis.sentence);
                self.findings.push(saved.with_context(lost)?);
            }
        }
        found.stopped.take().map_or(Ok(()), Err)
    }
}
