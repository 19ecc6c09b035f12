//! One turn of a lane's search: draws, runs and judges cases in batches, on several threads,
//! so that the oracle works while the back end does.

use super::Plan;
use super::crew::{Batch, Crew};
use super::lane::{Lane, Space};
use super::prepared::{Cases, Prepared};
use crate::case::{Call, Feature, Route};
use crate::judge::Attempt;
use crate::report::BackendRecord;
use crate::{generate, interrupt};
use anyhow::Result;
use itertools::Itertools;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// Waking a worker costs as much as a small case, so it is given about this much work at a time.
const BATCH_TIME: Duration = Duration::from_millis(20);
const LARGEST_BATCH: u64 = 64;

pub(super) struct Judged {
    pub position: u64,
    pub route: usize,
    /// Kept only for a failure.
    pub prepared: Option<Arc<Prepared>>,
    pub features: Vec<Feature>,
    pub attempt: Attempt,
    pub sampled: bool,
    pub backend_time: Duration,
}

struct Search<'a> {
    plan: &'a Plan,
    cases: &'a Cases,
    spaces: &'a [Space],
    routes: Vec<Route>,
    record: &'a BackendRecord,
    crew: Crew<'a>,
    next: AtomicU64,
    stop: AtomicBool,
}

impl Lane {
    /// Searches until `until` or a failure. The results are in order, with no case left out before an error.
    pub(super) fn search(&mut self, plan: &Plan, cases: &Cases, threads: usize, until: Instant) -> Vec<Result<Judged>> {
        let search = Search {
            plan,
            cases,
            spaces: &self.spaces,
            routes: self.workers[0].description().routes.clone(),
            record: &self.record,
            crew: Crew::new(&mut self.workers, self.record.done),
            next: AtomicU64::new(self.record.done),
            stop: AtomicBool::new(false),
        };
        let batches = std::thread::scope(|scope| {
            let helpers = (1..threads).map(|_| scope.spawn(|| search.work(until))).collect_vec();
            let own = search.work(until);
            helpers
                .into_iter()
                .flat_map(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .chain(own)
                .collect_vec()
        });
        batches.into_iter().sorted_by_key(|(first, _)| *first).flat_map(|(_, results)| results).collect()
    }
}

impl Search<'_> {
    /// From the pace so far. It grows no faster than the count of cases, since the first few may all be tiny.
    fn batch_size(&self) -> u64 {
        let cases = self.record.cases();
        let size = BATCH_TIME.as_secs_f64() * cases as f64 / self.record.backend_seconds.max(1e-9);
        (size as u64).min(cases / 4).clamp(1, LARGEST_BATCH)
    }

    /// Each batch's first position and results.
    fn work(&self, until: Instant) -> Vec<(u64, Vec<Result<Judged>>)> {
        let (size, mut batches) = (self.batch_size(), Vec::new());
        while !self.stop.load(Ordering::Relaxed) && !interrupt::requested() {
            let first = self.next.fetch_add(size, Ordering::Relaxed);
            if !self.plan.has_case_at(first) {
                break;
            }
            let results = self.batch(first, size);
            let is_clean = results.iter().all(|result| result.as_ref().is_ok_and(|judged| judged.prepared.is_none()));
            self.stop.fetch_or(!is_clean || Instant::now() >= until, Ordering::Relaxed);
            batches.push((first, results));
        }
        batches
    }

    fn batch(&self, first: u64, size: u64) -> Vec<Result<Judged>> {
        let draw = |position: u64| {
            let number = self.plan.case_number(position);
            let space = &self.spaces[generate::turn(self.spaces.iter().map(|space| &*space.limits), number)];
            let prepared = self.cases.get(&space.limits, number, space.shared);
            (Call::new(&prepared.case, &self.routes[space.route].limits, space.route), prepared)
        };
        let positions = (first..first + size).take_while(|&position| self.plan.has_case_at(position));
        let (calls, drawn): (Vec<_>, Vec<_>) = positions.map(draw).unzip();
        let Batch { outcomes, error, time } = self.crew.run(first, &calls);
        let backend_time = time / calls.len() as u32;
        let judged = itertools::izip!(first.., calls, drawn, outcomes).map(|(position, call, prepared, outcome)| {
            let route = &self.routes[call.route];
            let mut attempt = Attempt::judged(&prepared.case, &call, outcome, route, Some(prepared.reference()));
            let failed = attempt.verdict.failure().is_some();
            attempt.results.retain(|_, _| failed);
            Ok(Judged {
                position,
                route: call.route,
                sampled: prepared.chosen_rows.is_some(),
                features: self.record.features_of(&prepared.case),
                prepared: failed.then_some(prepared),
                attempt,
                backend_time,
            })
        });
        judged.chain(error.map(Err)).collect()
    }
}
