//! One back end's share of a run: its workers, its stream of cases and its findings.

use super::ahead::{self, Ahead};
use super::prepared::Cases;
use super::search::Tried;
use super::steering::Steering;
use super::{Entrant, Plan, slowness, untested};
use crate::backend::{Absent, Backend, Kind, Outcome, Spec, Speed, Target};
use crate::call::Call;
use crate::case::times_in_room;
use crate::generate;
use crate::judge::{Attempt, FailedCase, Subject, Verdict};
use crate::limits::Route;
use crate::options::Feature;
use crate::report::{BackendRecord, Finding, Reruns};
use crate::triage::Accepted;
use anyhow::{Context, Result, anyhow, ensure};
use itertools::{Either, Itertools};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A back end that skips a case this often in a row is not merely skipping at random.
const TRIES_OF_A_SKIP: usize = 16;
const CASES_ASKED_AGAIN: usize = 24;
/// How far back the calls go that a failure is tried after, if it does not show alone.
const CASES_OF_HISTORY: u64 = 128;
/// Of a lane's time, for each of the two checks after the search. A short run may take a little more.
const SHARE_FOR_CHECKS: f64 = 0.04;
const LEAST_TIME_FOR_CHECKS: Duration = Duration::from_millis(100);
/// After this many seconds of compiling, spare cores help with it.
const COMPILING_WORTH_HELP: f64 = 1.0;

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
    /// Of the search, as its latest turn began.
    pub time_left: Duration,
    pub longest_investigation: Duration,
    /// Measured on cases like one that outlasted the timeout. Other options may be far quicker.
    pub speed_at_worst: Option<Speed>,
    ahead: Option<Ahead>,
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

    fn time_for_checks(&self) -> Duration {
        Duration::from_secs_f64(SHARE_FOR_CHECKS * self.record.seconds).max(LEAST_TIME_FOR_CHECKS)
    }

    /// After the search. A back end whose state has gone bad may decline cases from then on, and skips are no findings.
    /// So each worker is asked again for cases that it took at the start.
    pub fn check_that_it_still_judges(&mut self, plan: &Plan, cases: &Cases) -> Result<()> {
        if self.record.skipped == 0 || self.record.error.is_some() {
            return Ok(());
        }
        let start = Instant::now();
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
            if plan.time.is_some() && start.elapsed() > self.time_for_checks() {
                break;
            }
        }
        Ok(())
    }

    /// After the search. Where no bits are promised, a user still wants to know whether they repeat.
    pub fn rerun_some(&mut self, plan: &Plan, cases: &Cases) -> Result<Reruns> {
        let (mut reruns, start) = (Reruns::default(), Instant::now());
        let usual = Duration::from_secs_f64(self.record.backend_seconds / self.record.cases().max(1) as f64);
        let allowed = self.time_for_checks();
        for &position in self.first_passes.iter().filter(|_| self.record.error.is_none()) {
            let (route, prepared) = cases.at(&self.spaces, plan.case_number(position));
            let mut subject = Subject::new(self.workers[0].as_mut(), route);
            if (reruns.made > 0 || plan.time.is_some()) && start.elapsed() + 2 * usual > allowed {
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
            let tried = self.unless_only_slow(tried?, plan)?;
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
                self.record.replaced += u64::from(tried.is_replacement);
                self.record.sampled += u64::from(tried.sampled);
                self.record.done = tried.position + 1;
                let is_repeatable = matches!(tried.attempt.verdict, Verdict::Pass { .. }) && !tried.is_replacement;
                if is_repeatable && self.first_passes.len() < CASES_ASKED_AGAIN {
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

    /// Makes a skip of a hang that the back end's speed accounts for.
    fn unless_only_slow(&mut self, tried: Tried, plan: &Plan) -> Result<Tried> {
        let has_hung = tried.attempt.verdict.failure().is_some_and(|failure| failure.symptom.kind == Kind::Hang);
        // The virtual GPU does not go by the clock, and the calling process is lost once it has hung.
        let can_tell = !self.record.device.as_ref().is_some_and(|device| device.is_virtual())
            && !matches!(self.spec.target, Target::Caller(_));
        let Some(case) = tried.case.as_ref().filter(|_| has_hung && can_tell) else { return Ok(tried) };
        let subject = &mut Subject::new(self.workers[0].as_mut(), tried.route);
        let Some(speed) = slowness::behind_hang(subject, case, plan.setup.timeout)? else { return Ok(tried) };
        self.speed_at_worst = Some(speed);
        let attempt = Attempt::without_results(Verdict::Skipped(slowness::SKIPPED.to_string()));
        Ok(Tried { case: None, attempt, ..tried })
    }

    /// Once a Triton back end has been seen compiling, up to `cores - 1` workers go ahead of its search.
    pub fn compile_ahead(&mut self, plan: &Plan, cores: usize) {
        let is_due = self.record.explored.compile_seconds > COMPILING_WORTH_HELP
            && self.record.versions.contains_key("triton")
            && self.spaces.iter().all(|space| !space.route.search.compiles_for.is_empty())
            && !matches!(self.spec.target, Target::Caller(_))
            // Helpers run whole cases, and must not take the memory that the search needs.
            && !plan.narrowing.large_indices
            && self.most_threads > self.workers.len();
        if !self.has_work(plan) {
            self.ahead = None;
        } else if self.ahead.is_none() && is_due && cores > 1 {
            // Workers of the search would all wait for the same kernel, so half of them are better used here.
            let lent = self.workers.split_off(self.workers.len().div_ceil(2));
            let spare = cores.min(self.most_threads).saturating_sub(self.workers.len());
            let wanted = spare.min(ahead::MOST_HELPERS).max(lent.len());
            let lent = lent.into_iter().map(|worker| Box::new(move || Ok(worker)) as ahead::Start);
            let (spec, setup) = (&self.spec, &plan.setup);
            let new = std::iter::repeat_n((spec.clone(), setup.clone()), wanted)
                .map(|(spec, setup)| Box::new(move || spec.start(&setup)) as ahead::Start);
            self.ahead =
                Some(Ahead::start(lent.chain(new).take(wanted).collect(), &self.spaces, plan, self.record.done));
        }
        self.ahead.iter().for_each(|ahead| ahead.follow(self.record.done));
    }
}
