//! The loop: back ends take turns on the cores until the budget is spent.

use super::lane::{Lane, Space};
use super::opening::Opening;
use super::prepared::Cases;
use super::{Entrant, opening, tighter};
use crate::backend::Setup;
use crate::limits::{Model, Narrowing};
use crate::report::{BackendRecord, Finding, Record, Shard, Status};
use crate::triage::{SHRINK_TIME, known};
use crate::{interrupt, replay};
use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use std::iter::repeat;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const TURN: Duration = Duration::from_millis(100);
/// A back end idles as a turn starts and ends, so its turns grow to this while no other waits for a core.
const LONGEST_TURN: Duration = Duration::from_secs(1);
/// A back end gets this many cases, however short the time, before it is said to judge too little.
const FAIR_TRIAL: u64 = 32;

/// Start from [`Plan::new`].
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub seed: u64,
    /// Case numbers stop here, for each back end.
    pub cases: Option<u64>,
    /// Bounds the search. Start-up and the work on each new finding come on top.
    pub time: Option<Duration>,
    /// A back end with no finding and under [`Plan::ENOUGH_CASES`] may go on until this time.
    pub time_if_slow: Option<Duration>,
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
    /// The campaign's own folder. A saved case that names a file outside it may be from another checkout.
    pub home: PathBuf,
    /// For all the work on one finding.
    pub shrink_time: Duration,
    pub jobs: usize,
    pub setup: Setup,
}

impl Plan {
    pub const TIME: Duration = Duration::from_secs(10);
    pub const TIME_IF_SLOW: Duration = Duration::from_secs(45);
    /// The rarest of the faults that were rebuilt from public reports show once in a few thousand cases.
    pub const ENOUGH_CASES: u64 = 6000;

    pub fn new(corpus: impl Into<PathBuf>) -> Plan {
        Plan {
            time: Some(Plan::TIME),
            corpus: corpus.into(),
            home: std::env::current_dir().unwrap_or_default(),
            shrink_time: SHRINK_TIME,
            jobs: std::thread::available_parallelism().map_or(1, usize::from),
            ..Plan::default()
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

/// Told of the record after every turn. An error ends the run.
pub type Observer<'a> = &'a (dyn Fn(&Record) -> Result<()> + Sync);

#[derive(Default)]
struct State {
    /// A lane is `None` while a thread has it, and while its back end loads.
    lanes: Vec<Option<Lane>>,
    /// How many lanes are taking a turn.
    busy: usize,
    record: Record,
    /// The time on new findings, which does not count against the budget.
    excused: Duration,
    stopped: bool,
    /// Something could not be saved, so the run is left to be resumed.
    lost_results: bool,
}

struct Slot {
    index: usize,
    lane: Lane,
    /// Its share of them.
    cores: usize,
    threads: usize,
    length: Duration,
}

struct Run<'a> {
    plan: &'a Plan,
    cases: Cases,
    observer: Observer<'a>,
    state: Mutex<State>,
    start: Instant,
    /// The record that is being resumed.
    earlier: &'a Record,
    /// How many lanes run at once.
    width: usize,
}

/// The lane of an entrant, with what a stopped run had of it.
fn lane_of(entrant: Entrant, plan: &Plan, earlier: &Record) -> Lane {
    let record = earlier.backends.iter().find(|backend| backend.name == entrant.spec.name).cloned().unwrap_or_default();
    let findings = earlier.findings.iter().filter(|finding| finding.backend == entrant.spec.name);
    // What was cut short is found again from the corpus, and what is accepted is settled again.
    let finished = findings.filter(|finding| !finding.unfinished).cloned();
    let findings = finished.map(|finding| Finding { status: Status::New, condition: None, ..finding }).collect();
    Lane::new(entrant, plan, record, findings)
}

/// Fuzzes the entrants and returns the record. Given the record of a stopped run, it goes on from there.
pub fn run(entrants: Vec<Entrant>, plan: &Plan, earlier: Record, observer: Observer) -> Record {
    let backends = entrants.iter().map(|entrant| BackendRecord::of(&entrant.spec)).collect();
    let (seed, shards) = (Some(plan.seed), vec![plan.shard]);
    let mut record = Record { seed, shards, finished: false, backends, ..earlier.clone() };
    (record.findings, record.fixed, record.notes, record.errors) = Default::default();
    crate::files::sweep(&plan.corpus, Duration::from_secs(60));
    let saved = opening::saved_cases(plan, &entrants.iter().map(|entrant| &entrant.spec).collect_vec(), &mut record);
    let (late, ready): (Vec<_>, Vec<_>) =
        entrants.into_iter().enumerate().partition(|(_, entrant)| entrant.is_loading());
    let mut lanes = ready.into_iter().map(|(index, entrant)| (index, lane_of(entrant, plan, &earlier))).collect_vec();
    share_cases(lanes.iter_mut().flat_map(|(_, lane)| lane.spaces.iter_mut().zip(repeat(&lane.spec.name))).collect());
    let openings: Vec<_> = lanes.par_iter_mut().map(|(_, lane)| lane.open(&saved, plan)).collect();
    let width = (lanes.iter().filter(|(_, lane)| lane.has_work(plan)).count() + late.len()).clamp(1, plan.jobs.max(1));
    let mut state = State { lanes: record.backends.iter().map(|_| None).collect(), record, ..State::default() };
    for ((index, lane), opening) in lanes.into_iter().zip(openings) {
        state.admit(index, lane, opening);
    }
    let (cases, state) = (Cases::new(plan.seed), Mutex::new(state));
    let run = Run { plan, cases, observer, start: Instant::now(), earlier: &earlier, width, state };
    std::thread::scope(|scope| {
        let (run, saved, earlier) = (&run, &saved, &earlier);
        for _ in 0..width {
            scope.spawn(|| run.work());
        }
        for (index, entrant) in late {
            scope.spawn(move || {
                let mut lane = lane_of(entrant, plan, earlier);
                lane.is_late = true;
                let opening = lane.open(saved, plan);
                run.state().admit(index, lane, opening);
                run.work();
            });
        }
    });
    run.finish()
}

/// Marks the limits that several back ends have, given each with its back end's name.
fn share_cases(spaces: Vec<(&mut Space, &String)>) {
    let owners = spaces.iter().map(|(space, name)| (space.route.clone(), *name)).unique();
    let counts = owners.map(|(limits, _)| limits).counts();
    for (space, _) in spaces {
        space.shared = counts[&space.route] > 1;
    }
}

impl State {
    fn admit(&mut self, index: usize, lane: Lane, opening: Opening) {
        self.record.fixed.extend(opening.fixed);
        self.record.errors.extend(opening.errors);
        self.put_back(index, lane);
    }

    /// Brings the record up to date with a lane, which is then free for its next turn.
    fn put_back(&mut self, index: usize, lane: Lane) {
        let record = &mut self.record;
        record.backends[index] = lane.record.clone();
        record.findings.retain(|finding| finding.backend != lane.spec.name);
        record.findings.extend(lane.findings.iter().cloned());
        record.sort_findings();
        record.cases = record.backends.iter().map(BackendRecord::cases).sum();
        self.lost_results |= lane.could_not_save;
        self.lanes[index] = Some(lane);
    }
}

impl Run<'_> {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn searched(&self, state: &State) -> f64 {
        self.earlier.search_seconds + self.start.elapsed().saturating_sub(state.excused).as_secs_f64()
    }

    fn time_left(&self, lane: &Lane, state: &State) -> f64 {
        let is_slow = lane.record.cases() < Plan::ENOUGH_CASES && lane.findings.is_empty();
        let time = self.plan.time_if_slow.filter(|_| is_slow).or(self.plan.time);
        time.map_or(f64::INFINITY, |time| time.as_secs_f64() - self.searched(state))
    }

    /// Whether a lane gets a turn though the time is up.
    fn is_owed_a_turn(&self, lane: &Lane, lanes: usize) -> bool {
        let share = self.plan.time.map_or(0.0, |time| time.as_secs_f64() * self.width as f64 / lanes as f64);
        (lane.record.judges_too_little() && lane.record.cases() < FAIR_TRIAL)
            || (lane.is_late && lane.record.seconds < share)
    }

    /// The idle lane that is furthest behind: in time, or in cases where only those are limited.
    fn next_turn(&self) -> Option<Slot> {
        let mut state = self.state();
        let idle = state.lanes.iter().enumerate().filter_map(|(index, lane)| Some((index, lane.as_ref()?)));
        let has_time = |lane| self.time_left(lane, &state) > 0.0 || self.is_owed_a_turn(lane, state.lanes.len());
        let idle = idle.filter(|(_, lane)| lane.has_work(self.plan) && has_time(lane));
        let progress =
            |lane: &Lane| if self.plan.time.is_some() { lane.record.seconds } else { lane.record.done as f64 };
        let may_go = state.busy < self.width && !state.stopped && !state.lost_results && !interrupt::requested();
        let (index, _) = idle.min_by(|a, b| progress(a.1).total_cmp(&progress(b.1))).filter(|_| may_go)?;
        let active =
            state.lanes.iter().filter(|lane| lane.as_ref().is_none_or(|lane| lane.has_work(self.plan))).count();
        let mut lane = state.lanes[index].take()?;
        lane.time_left = Duration::try_from_secs_f64(self.time_left(&lane, &state).max(0.0)).unwrap_or(Duration::MAX);
        state.busy += 1;
        let (cores, workers) = (self.plan.jobs.div_ceil(active.min(self.width)), lane.workers.len());
        // A thread that waits for a worker uses no core. Beyond a few threads a worker, more would only wait.
        let threads = (cores + usize::from(cores > 1)).clamp(workers, 4 * workers).min(lane.most_threads);
        let wanted =
            if active <= self.width { (lane.record.seconds / 2.0).min(self.time_left(&lane, &state)) } else { 0.0 };
        let length = Duration::from_secs_f64(wanted.clamp(TURN.as_secs_f64(), LONGEST_TURN.as_secs_f64()));
        Some(Slot { index, lane, cores: self.plan.jobs / active, threads, length })
    }

    fn work(&self) {
        while let Some(Slot { index, mut lane, cores, threads, length }) = self.next_turn() {
            let start = Instant::now();
            let on_findings = lane.take_turn(self.plan, &self.cases, threads, start + length);
            let on_findings = on_findings.inspect_err(|error| lane.record.fail(error)).unwrap_or_default();
            lane.compile_ahead(self.plan, cores);
            lane.record.seconds += start.elapsed().saturating_sub(on_findings).as_secs_f64();

            let mut state = self.state();
            state.excused += on_findings / self.width as u32;
            state.stopped |= self.plan.fail_fast && lane.findings.iter().any(|finding| finding.is_new());
            state.busy -= 1;
            state.put_back(index, lane);
            state.record.search_seconds = self.searched(&state);
            state.record.seconds = self.earlier.seconds + self.start.elapsed().as_secs_f64();
            if let Err(error) = (self.observer)(&state.record) {
                state.record.errors.push(format!("{error:#}"));
                state.lost_results = true;
            }
        }
    }

    fn finish(self) -> Record {
        let State { lanes, mut record, lost_results, stopped, .. } =
            self.state.into_inner().unwrap_or_else(PoisonError::into_inner);
        let mut lanes = lanes.into_iter().flatten().collect_vec();
        for (lane, kept) in lanes.iter_mut().zip(&mut record.backends).filter(|_| !interrupt::requested()) {
            let is_users = lane.spec.listed().is_none();
            let routes = lane.workers.first().filter(|_| is_users).map(|worker| &worker.description().routes);
            kept.notes.extend(routes.and_then(|routes| tighter::remark(kept, routes)));
            let checked = lane.check_that_it_still_judges(self.plan, &self.cases);
            match checked.and_then(|()| if stopped { Ok(kept.reruns) } else { lane.rerun_some(self.plan, &self.cases) })
            {
                Ok(reruns) => kept.reruns = reruns,
                Err(error) => kept.fail(&error),
            }
        }
        for finding in record.findings.iter_mut().filter(|finding| finding.is_new()) {
            let running = lanes.iter_mut().filter(|lane| lane.record.error.is_none());
            replay::try_on_others(finding, running.map(|lane| (&lane.spec, &mut lane.workers[0])).collect());
        }
        record.seconds = self.earlier.seconds + self.start.elapsed().as_secs_f64();
        (record.finished, record.failed_fast) = (!interrupt::requested() && !lost_results, stopped);
        record
    }
}
