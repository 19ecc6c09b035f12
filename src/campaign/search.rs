//! One turn of a lane's search: draws, runs and judges cases in batches, on several threads,
//! so that the oracle works while the back end does.

use super::Plan;
use super::lane::{Lane, Space};
use super::pool::{Batch, Pool};
use super::prepared::Cases;
use super::start::joined;
use super::steering::Steering;
use super::{slowness, tighter};
use crate::backend::{Speed, Target};
use crate::case::{Case, Shape};
use crate::interrupt;
use crate::judge::{Attempt, Trial};
use crate::limits::Route;
use crate::options::Feature;
use crate::oracle::Precision;
use crate::report::BackendRecord;
use anyhow::{Context, Result};
use itertools::Itertools;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// Waking a worker costs as much as a small case, so it is given about this much work at a time.
const BATCH_TIME: Duration = Duration::from_millis(20);
const LARGEST_BATCH: u64 = 64;

pub(super) struct Tried {
    pub position: u64,
    pub route: usize,
    /// Kept only for a failure.
    pub case: Option<Case>,
    pub features: Vec<Feature>,
    pub attempt: Attempt,
    pub shape: Shape,
    /// The tightest model that the case met, of those that every case before it met too.
    pub met: Option<Precision>,
    pub sampled: bool,
    /// The case of this number would have taken too long, and this is a small one.
    pub is_replacement: bool,
    pub backend_time: Duration,
}

struct Turn<'a> {
    plan: &'a Plan,
    cases: &'a Cases,
    spaces: &'a [Space],
    routes: Vec<Route>,
    record: &'a BackendRecord,
    steering: &'a Steering,
    speeds: (Speed, Option<Speed>),
    pool: Pool<'a>,
    batch_size: u64,
    next: AtomicU64,
    stop: AtomicBool,
}

impl Lane {
    /// Searches until `until` or a failure. The results are in order, but some may be missing after a batch that was cut short.
    pub(super) fn search(&mut self, plan: &Plan, cases: &Cases, threads: usize, until: Instant) -> Vec<Result<Tried>> {
        let batch_size = self.batch_size();
        let search = Turn {
            batch_size,
            plan,
            cases,
            spaces: &self.spaces,
            routes: self.workers[0].description().routes.clone(),
            record: &self.record,
            steering: &self.steering,
            speeds: (self.workers[0].speed(), self.speed_at_worst),
            pool: Pool::new(&mut self.workers, self.record.done, until),
            next: AtomicU64::new(self.record.done),
            stop: AtomicBool::new(false),
        };
        let batches = std::thread::scope(|scope| {
            let helpers = (1..threads).map(|_| scope.spawn(|| search.work(until))).collect_vec();
            let own = search.work(until);
            helpers.into_iter().flat_map(|helper| joined(helper.join())).chain(own).collect_vec()
        });
        let results =
            batches.into_iter().sorted_by_key(|(first, _)| *first).flat_map(|(_, results)| results).collect_vec();
        let times = results.iter().flatten().map(|judged| judged.backend_time).collect_vec();
        self.pace = times.iter().sum::<Duration>().checked_div(times.len() as u32);
        results
    }

    /// It grows no faster than the count of cases, since the first few may all be tiny.
    fn batch_size(&self) -> u64 {
        // The calling process cannot be replaced, so a failure must be shrunk before a later call can hang it.
        let pace = self.pace.filter(|_| !matches!(self.spec.target, Target::Caller(_)));
        let in_time = pace.map_or(1, |pace| BATCH_TIME.div_duration_f64(pace) as u64);
        in_time.min(self.record.cases() / 4).clamp(1, LARGEST_BATCH)
    }
}

impl Turn<'_> {
    fn has_case_at(&self, position: u64) -> bool {
        self.plan.has_case_at(position) && !self.steering.holds_back(self.plan.case_number(position))
    }

    fn would_take_too_long(&self, shape: Shape) -> bool {
        let at_worst = self.speeds.1.map(|speed| speed.extrapolated(shape)).unwrap_or_default();
        self.speeds.0.foreseen(shape).max(at_worst) > slowness::longest_case(self.plan.setup.timeout)
    }

    /// Each batch's first position and results.
    fn work(&self, until: Instant) -> Vec<(u64, Vec<Result<Tried>>)> {
        let mut batches = Vec::new();
        while !self.stop.load(Ordering::Relaxed) && !interrupt::requested() {
            let first = self.next.fetch_add(self.batch_size, Ordering::Relaxed);
            if !self.has_case_at(first) {
                break;
            }
            let results = self.batch(first);
            let is_clean = results.len() as u64 == self.batch_size
                && results
                    .iter()
                    .all(|result| result.as_ref().is_ok_and(|judged| judged.attempt.verdict.failure().is_none()));
            self.stop.fetch_or(!is_clean || Instant::now() >= until, Ordering::Relaxed);
            batches.push((first, results));
        }
        batches
    }

    fn batch(&self, first: u64) -> Vec<Result<Tried>> {
        let draw = |position: u64| {
            let number = self.plan.case_number(position);
            let steer = |space: &Space| self.steering.streams(space, self.plan.seed, number);
            let (route, prepared) = self.cases.steered(self.spaces, number, steer);
            let is_replaced = self.would_take_too_long(prepared.case.shape());
            let prepared = if is_replaced { self.cases.small(self.spaces, number) } else { prepared };
            ((route, is_replaced), Trial::new(&prepared.case, &self.routes[route], route), prepared)
        };
        let positions = (first..first + self.batch_size).take_while(|&position| self.has_case_at(position));
        let drawn = positions.map(draw).collect_vec();
        let counts = drawn.iter().map(|(_, trial, _)| trial.calls.len()).collect_vec();
        let calls = drawn.iter().flat_map(|(_, trial, _)| &trial.calls).collect_vec();
        let Batch { outcomes, error, time } = self.pool.run(first, &calls, &counts);
        let (call_time, mut outcomes) = (time / outcomes.len().max(1) as u32, outcomes.into_iter());
        let judged = (first..).zip(drawn).map_while(|(position, ((route, is_replacement), trial, prepared))| {
            let mut own = outcomes.by_ref().take(trial.calls.len()).collect_vec().into_iter();
            let (case, reference) = (&prepared.case, (own.len() == trial.calls.len()).then(|| prepared.reference())?);
            let (judged_case, mut attempt) = match trial.earlier_fault(own.as_slice(), &self.routes[route]) {
                Some((earlier, attempt)) => (Some(earlier), attempt),
                None => {
                    let run = |_: &_| own.next().context("a call was not run");
                    (None, trial.judge(case, &self.routes[route], Some(reference), run).ok()?)
                }
            };
            let has_failed = attempt.verdict.failure().is_some();
            let met = tighter::met(case, reference, &attempt, self.record.precision);
            attempt.results.retain(|_, _| has_failed);
            Some(Ok(Tried {
                position,
                route,
                shape: case.shape(),
                met,
                is_replacement,
                sampled: prepared.chosen_rows.is_some(),
                features: self.record.exercised.keys().copied().filter(|it| it.is_in(case)).collect(),
                case: has_failed.then(|| judged_case.unwrap_or_else(|| case.clone())),
                attempt,
                backend_time: call_time * trial.calls.len() as u32,
            }))
        });
        judged.chain(error.map(Err)).collect()
    }
}
