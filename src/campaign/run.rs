//! The loop: back ends take turns on the cores until the budget is spent.

use super::lane::Lane;
use super::prepared::Cases;
use super::{Model, Narrowing, known, opening, replay};
use crate::backend::{Backend, Setup, Spec};
use crate::interrupt;
use crate::report::{Finding, Record, Shard, Status};
use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const TURN: Duration = Duration::from_millis(100);
/// A back end idles as a turn starts and ends, so its turns grow to this while no other waits for a core.
const LONGEST_TURN: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    /// Case numbers stop here, for each back end.
    pub cases: Option<u64>,
    /// Bounds the search. Start-up and the work on each new finding come on top.
    pub time: Option<Duration>,
    pub shard: Shard,
    pub fail_fast: bool,
    pub narrowing: Narrowing,
    /// Three cases in four stay near one of these, if the back end takes any.
    pub models: Vec<Model>,
    pub known: Vec<known::Entry>,
    /// Replay what the corpus holds for each back end before searching.
    pub replay_corpus: bool,
    /// Where reproducers are saved.
    pub corpus: PathBuf,
    /// For shrinking one finding, and as much again for diagnosing it.
    pub shrink_time: Duration,
    pub jobs: usize,
    pub setup: Setup,
}

impl Plan {
    pub const TIME: Duration = Duration::from_secs(10);
    pub const SHRINK_TIME: Duration = Duration::from_secs(45);

    pub fn new(corpus: impl Into<PathBuf>) -> Plan {
        Plan {
            seed: 0,
            cases: None,
            time: Some(Plan::TIME),
            shard: Shard::WHOLE,
            fail_fast: false,
            narrowing: Narrowing::default(),
            models: Vec::new(),
            known: Vec::new(),
            replay_corpus: false,
            corpus: corpus.into(),
            shrink_time: Plan::SHRINK_TIME,
            jobs: std::thread::available_parallelism().map_or(1, usize::from),
            setup: Setup::default(),
        }
    }

    /// The number of the case at a position in this shard.
    pub(super) fn case_number(&self, position: u64) -> u64 {
        self.shard.index + position * self.shard.count
    }

    pub(super) fn has_case_at(&self, position: u64) -> bool {
        self.cases.is_none_or(|cases| self.case_number(position) < cases)
    }
}

/// A back end that takes part in a run, or why it cannot.
pub struct Entrant {
    pub spec: Spec,
    pub workers: Result<Vec<Box<dyn Backend>>>,
}

impl Entrant {
    /// One of the caller's own, such as a [`crate::backend::RustFunction`].
    pub fn own(name: &str, backend: impl Backend + 'static) -> Entrant {
        Entrant { spec: Spec::in_process(name), workers: Ok(vec![Box::new(backend)]) }
    }

    /// Starts one worker for each spec, side by side. Specs with one name are workers of one back end.
    pub fn start_all(specs: &[Spec], setup: &Setup) -> Vec<Entrant> {
        // A kernel file's further workers wait for the first to fill the cache.
        let mut names = std::collections::HashSet::new();
        let (first, later): (Vec<_>, Vec<_>) =
            specs.iter().partition(|spec| names.insert(&spec.name) || spec.is_python());
        let started = [first, later].into_iter().flat_map(|specs| {
            specs.into_par_iter().with_max_len(1).map(|spec| (spec, spec.start(setup))).collect::<Vec<_>>()
        });
        let mut entrants: Vec<Entrant> = Vec::new();
        for (spec, worker) in started {
            match (entrants.iter_mut().find(|entrant| entrant.spec.name == spec.name), worker) {
                (Some(Entrant { workers: Ok(workers), .. }), Ok(worker)) => workers.push(worker),
                (Some(entrant), Err(error)) => entrant.workers = Err(error),
                (Some(_), Ok(_)) => {}
                (None, worker) => {
                    entrants.push(Entrant { spec: spec.clone(), workers: worker.map(|worker| vec![worker]) })
                }
            }
        }
        entrants
    }
}

/// Told of the record after every turn. An error ends the run.
pub type Observer<'a> = &'a (dyn Fn(&Record) -> Result<()> + Sync);

struct State {
    /// A lane is `None` while a thread has it.
    lanes: Vec<Option<Lane>>,
    record: Record,
    /// The time on new findings, which does not count against the budget.
    excused: Duration,
    stopped: bool,
    /// Something could not be saved, so the run is left to be resumed.
    lost_results: bool,
}

struct Turn {
    index: usize,
    lane: Lane,
    threads: usize,
    length: Duration,
}

struct Run<'a> {
    plan: &'a Plan,
    cases: Cases,
    observer: Observer<'a>,
    state: Mutex<State>,
    start: Instant,
    /// The seconds and search seconds of the record that is being resumed.
    earlier: (f64, f64),
    /// How many lanes run at once.
    width: usize,
}

/// Fuzzes the entrants and returns the record. Given the record of a stopped run, it goes on from there.
pub fn run(entrants: Vec<Entrant>, plan: &Plan, mut record: Record, observer: Observer) -> Record {
    let mut lanes = Vec::new();
    for entrant in entrants {
        let earlier =
            record.backends.iter().find(|backend| backend.name == entrant.spec.name).cloned().unwrap_or_default();
        let findings = record.findings.iter().filter(|finding| finding.backend == entrant.spec.name);
        // What was cut short is found again from the corpus, and what is accepted is settled again.
        let findings = findings
            .filter(|finding| !finding.unfinished)
            .map(|finding| Finding { status: Status::New, condition: None, ..finding.clone() })
            .collect();
        lanes.push(Lane::new(entrant, plan, earlier, findings));
    }
    let counts = lanes.iter().flat_map(|lane| lane.spaces.iter().map(|space| space.limits.clone()).unique()).counts();
    lanes.iter_mut().flat_map(|lane| &mut lane.spaces).for_each(|space| space.shared = counts[&space.limits] > 1);

    (record.seed, record.shards, record.finished) = (Some(plan.seed), vec![plan.shard], false);
    record.errors.clear();
    crate::files::sweep(&plan.corpus, Duration::from_secs(60));
    let saved = opening::saved_cases(plan, &mut record.errors);
    let replay = |lane: &mut Lane| lane.replay(&saved, plan).map_err(|error| lane.stop(&error)).unwrap_or_default();
    record.fixed = lanes.par_iter_mut().filter(|lane| lane.record.error.is_none()).flat_map_iter(replay).collect();
    drop(saved);
    record.backends = lanes.iter().map(|lane| lane.record.clone()).collect();
    record.findings = lanes.iter().flat_map(|lane| lane.findings.clone()).collect();
    let run = Run {
        plan,
        cases: Cases::new(plan.seed),
        observer,
        start: Instant::now(),
        earlier: (record.seconds, record.search_seconds),
        width: lanes.iter().filter(|lane| lane.has_work(plan)).count().clamp(1, plan.jobs.max(1)),
        state: Mutex::new(State {
            lanes: lanes.into_iter().map(Some).collect(),
            record,
            excused: Duration::ZERO,
            stopped: false,
            lost_results: false,
        }),
    };
    std::thread::scope(|scope| (0..run.width).for_each(|_| drop(scope.spawn(|| run.work()))));

    let State { lanes, mut record, lost_results, .. } = run.state.into_inner().unwrap_or_else(PoisonError::into_inner);
    let mut lanes = lanes.into_iter().flatten().collect_vec();
    for finding in record.findings.iter_mut().filter(|finding| finding.status == Status::New) {
        let running = lanes.iter_mut().filter(|lane| lane.record.error.is_none());
        replay::try_on_others(finding, running.map(|lane| (&lane.spec, &mut lane.workers[0])).collect());
    }
    record.seconds = run.earlier.0 + run.start.elapsed().as_secs_f64();
    record.finished = !interrupt::requested() && !lost_results;
    record
}

impl Run<'_> {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn searched(&self, state: &State) -> f64 {
        self.earlier.1 + self.start.elapsed().saturating_sub(state.excused).as_secs_f64()
    }

    /// The idle lane that is furthest behind: in time, or in cases where only those are limited.
    /// Even when the time is up, each back end gets a first turn.
    fn next_turn(&self) -> Option<Turn> {
        let mut state = self.state();
        let time_left = self.plan.time.map_or(f64::INFINITY, |time| time.as_secs_f64() - self.searched(&state));
        let idle = state.lanes.iter().enumerate().filter_map(|(index, lane)| Some((index, lane.as_ref()?)));
        let idle = idle.filter(|(_, lane)| lane.has_work(self.plan) && (time_left > 0.0 || lane.record.done == 0));
        let progress =
            |lane: &Lane| if self.plan.time.is_some() { lane.record.seconds } else { lane.record.done as f64 };
        let (index, _) = idle
            .min_by(|a, b| progress(a.1).total_cmp(&progress(b.1)))
            .filter(|_| !state.stopped && !state.lost_results && !interrupt::requested())?;
        let active =
            state.lanes.iter().filter(|lane| lane.as_ref().is_none_or(|lane| lane.has_work(self.plan))).count();
        let lane = state.lanes[index].take()?;
        let (cores, workers) = (self.plan.jobs.div_ceil(active.min(self.width)), lane.workers.len());
        // A thread that waits for a worker uses no core. Beyond a few threads a worker, more would only wait.
        let threads = (cores + usize::from(cores > 1)).clamp(workers, 4 * workers);
        let wanted = if active <= self.width { (lane.record.seconds / 2.0).min(time_left) } else { 0.0 };
        let length = Duration::from_secs_f64(wanted.clamp(TURN.as_secs_f64(), LONGEST_TURN.as_secs_f64()));
        Some(Turn { index, lane, threads, length })
    }

    fn work(&self) {
        while let Some(Turn { index, mut lane, threads, length }) = self.next_turn() {
            let start = Instant::now();
            let mut on_findings = Duration::ZERO;
            match lane.take_turn(self.plan, &self.cases, threads, start + length) {
                Ok(time) => on_findings = time,
                Err(error) => lane.stop(&error),
            }
            lane.record.seconds += start.elapsed().saturating_sub(on_findings).as_secs_f64();

            let mut state = self.state();
            state.excused += on_findings / self.width as u32;
            state.stopped |= self.plan.fail_fast && !lane.findings.is_empty();
            let searched = self.searched(&state);
            let record = &mut state.record;
            record.backends[index] = lane.record.clone();
            record.findings.retain(|finding| finding.backend != lane.spec.name);
            record.findings.extend(lane.findings.iter().cloned());
            let backends = &record.backends;
            record.findings.sort_by_key(|finding| backends.iter().position(|backend| backend.name == finding.backend));
            record.cases = backends.iter().map(|backend| backend.cases()).sum();
            (record.seconds, record.search_seconds) = (self.earlier.0 + self.start.elapsed().as_secs_f64(), searched);
            if let Err(error) = (self.observer)(record) {
                record.errors.push(format!("{error:#}"));
                state.lost_results = true;
            }
            state.lost_results |= lane.could_not_save;
            state.lanes[index] = Some(lane);
        }
    }
}
