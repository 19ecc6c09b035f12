//! Starts a run's back ends side by side, so that one which hangs as it loads holds up no other.

use crate::backend::{Backend, Description, Name, Setup, Spec, Target};
use anyhow::Result;
use itertools::Itertools;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// After this long, a back end that is still loading is left to join the run when it can.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) type Workers = Result<Vec<Box<dyn Backend>>>;

/// A back end that takes part in a run, or why it cannot.
pub struct Entrant {
    pub spec: Spec,
    progress: Progress,
}

enum Progress {
    Loading(JoinHandle<Workers>),
    Done(Workers),
}

impl Entrant {
    /// One of the caller's own, such as a [`crate::backend::RustFunction`].
    pub fn own(name: &str, backend: impl Backend + 'static) -> Entrant {
        let spec = Spec::unchecked(Name { target: Target::InProcess(name.to_string()), python: None });
        Entrant { spec, progress: Progress::Done(Ok(vec![Box::new(backend)])) }
    }

    /// Starts one worker for each spec. Specs with one name are workers of one back end.
    pub fn start_all(specs: &[Spec], setup: &Setup) -> Vec<Entrant> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let (tell, told) = mpsc::channel();
        let (mut loading, mut entrants) = (Loading { told, since: Vec::new() }, Vec::new());
        for (index, spec) in specs.iter().unique_by(|spec| &spec.name).enumerate() {
            loading.wait_until_fewer_than(cores);
            loading.since.push((index, Instant::now()));
            let workers = specs.iter().filter(|other| other.name == spec.name).cloned().collect_vec();
            let (setup, tell) = (setup.clone(), tell.clone());
            let thread = thread::spawn(move || {
                let workers = start_workers(&workers, &setup);
                // Nobody listens if it has taken too long.
                let _ = tell.send(index);
                workers
            });
            entrants.push(Entrant { spec: spec.clone(), progress: Progress::Loading(thread) });
        }
        let late = loading.wait_until_fewer_than(1);
        let is_all_late = late.len() == entrants.len();
        let is_left = |index: usize| late.contains(&index) && !is_all_late;
        (0..).zip(entrants).map(|(index, entrant)| if is_left(index) { entrant } else { entrant.loaded() }).collect()
    }

    pub fn is_loading(&self) -> bool {
        matches!(self.progress, Progress::Loading(_))
    }

    /// Waits until it has loaded or failed to.
    pub fn loaded(self) -> Entrant {
        let (spec, workers) = self.into_parts();
        Entrant { spec, progress: Progress::Done(workers) }
    }

    /// `None` unless it has loaded.
    pub fn description(&self) -> Option<&Description> {
        let Progress::Done(Ok(workers)) = &self.progress else { return None };
        workers.first().map(|worker| worker.description())
    }

    pub(super) fn into_parts(self) -> (Spec, Workers) {
        match self.progress {
            Progress::Loading(thread) => (self.spec, joined(thread.join())),
            Progress::Done(workers) => (self.spec, workers),
        }
    }
}

/// The back ends that have not finished loading, by their index, and when each began.
struct Loading {
    told: mpsc::Receiver<usize>,
    since: Vec<(usize, Instant)>,
}

impl Loading {
    /// Those that have outlasted our patience do not count. Gives all that are still loading.
    fn wait_until_fewer_than(&mut self, most: usize) -> Vec<usize> {
        loop {
            let time_left =
                self.since.iter().filter_map(|(_, since)| PATIENCE.checked_sub(since.elapsed())).collect_vec();
            let Some(&soonest) = time_left.first().filter(|_| time_left.len() >= most) else {
                return self.since.iter().map(|&(index, _)| index).collect();
            };
            if let Ok(done) = self.told.recv_timeout(soonest) {
                self.since.retain(|&(index, _)| index != done);
            }
        }
    }
}

pub(super) fn joined<T>(result: thread::Result<T>) -> T {
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn start_workers(specs: &[Spec], setup: &Setup) -> Workers {
    // A kernel file's further workers wait for the first to fill the cache.
    let (first, others) = specs.split_at(usize::from(!specs[0].is_python()));
    let mut workers: Vec<_> = first.iter().map(|spec| spec.start(setup)).try_collect()?;
    thread::scope(|scope| {
        for thread in others.iter().map(|spec| scope.spawn(|| spec.start(setup))).collect_vec() {
            workers.push(joined(thread.join())?);
        }
        Ok(workers)
    })
}
