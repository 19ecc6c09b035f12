//! The workers of one back end, shared by the threads that draw and judge its cases.

use crate::backend::{Backend, Outcome};
use crate::call::Call;
use crate::interrupt;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// After one that takes longer, those that wait for a worker do not outlast the turn.
const SLOW_BATCH: Duration = Duration::from_millis(100);

struct Queue<'a> {
    idle: Vec<&'a mut Box<dyn Backend>>,
    next_position: u64,
    halted: bool,
}

#[derive(Default)]
pub(super) struct Batch {
    pub outcomes: Vec<Outcome>,
    /// Why the call after the last outcome has none.
    pub error: Option<anyhow::Error>,
    pub time: Duration,
}

pub(super) struct Pool<'a> {
    queue: Mutex<Queue<'a>>,
    changed: Condvar,
    until: Instant,
}

impl<'a> Pool<'a> {
    pub fn new(workers: &'a mut [Box<dyn Backend>], first_position: u64, until: Instant) -> Pool<'a> {
        let queue = Queue { idle: workers.iter_mut().collect(), next_position: first_position, halted: false };
        Pool { queue: Mutex::new(queue), changed: Condvar::new(), until }
    }

    /// Runs the calls for the positions from `first` on, which each have as many as `counts` says.
    /// Batches start in the order of their positions, so that
    /// a back end sees the same sequence on every run. Every position must be used, or later ones wait for ever.
    /// Once a batch has been cut short, those that have not started run nothing.
    pub fn run(&self, first: u64, calls: &[&Call], counts: &[usize]) -> Batch {
        let lock = || self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let waiting = |queue: &mut Queue| !queue.halted && (queue.next_position != first || queue.idle.is_empty());
        let mut queue = self.changed.wait_while(lock(), waiting).unwrap_or_else(PoisonError::into_inner);
        if queue.halted {
            return Batch::default();
        }
        queue.next_position += counts.len() as u64;
        let worker = queue.idle.swap_remove(0);
        let more_are_idle = !queue.idle.is_empty();
        drop(queue);
        if more_are_idle {
            self.changed.notify_all();
        }
        let (start, mut outcomes) = (Instant::now(), Vec::with_capacity(calls.len()));
        let mut error = worker.run_some(calls, &mut outcomes).err();
        // A case is not left half run.
        let whole = counts.iter().fold(0, |end, count| if end < outcomes.len() { end + count } else { end });
        while error.is_none() && outcomes.len() < whole {
            error = worker.run_some(&calls[outcomes.len()..whole], &mut outcomes).err();
        }
        let time = start.elapsed();
        let mut queue = lock();
        queue.idle.push(worker);
        let is_overdue = time > SLOW_BATCH && Instant::now() >= self.until;
        queue.halted |= outcomes.len() < calls.len() || is_overdue || interrupt::requested();
        drop(queue);
        self.changed.notify_all();
        Batch { outcomes, error, time }
    }
}
