//! The workers of one back end, shared by the threads that draw and judge its cases.

use crate::backend::{Backend, Outcome};
use crate::case::Call;
use anyhow::Result;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

struct Queue<'a> {
    idle: Vec<&'a mut Box<dyn Backend>>,
    next_ticket: u64,
}

pub(super) struct Crew<'a> {
    queue: Mutex<Queue<'a>>,
    changed: Condvar,
}

impl<'a> Crew<'a> {
    pub fn new(workers: &'a mut [Box<dyn Backend>], first_ticket: u64) -> Crew<'a> {
        Crew {
            queue: Mutex::new(Queue { idle: workers.iter_mut().collect(), next_ticket: first_ticket }),
            changed: Condvar::new(),
        }
    }

    /// Calls start in the order of their tickets, so that a back end sees the same sequence on every run.
    /// Every ticket must be used, or later ones wait for ever.
    pub fn run(&self, ticket: u64, call: &Call) -> Result<(Outcome, Duration)> {
        let lock = || self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let waiting = |queue: &mut Queue| queue.next_ticket != ticket || queue.idle.is_empty();
        let mut queue = self.changed.wait_while(lock(), waiting).unwrap_or_else(PoisonError::into_inner);
        queue.next_ticket += 1;
        let worker = queue.idle.swap_remove(0);
        let more_are_idle = !queue.idle.is_empty();
        drop(queue);
        if more_are_idle {
            self.changed.notify_all();
        }
        let start = Instant::now();
        let outcome = worker.run(call);
        let time = start.elapsed();
        lock().idle.push(worker);
        self.changed.notify_all();
        Ok((outcome?, time))
    }
}
