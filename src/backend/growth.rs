//! Tells a worker that leaks, or caches without end, from one that is settling in.

use std::time::{Duration, Instant};

const SETTLING: Duration = Duration::from_secs(120);
/// How much a worker may grow while it settles.
const ALLOWANCE: usize = 1 << 30;

/// The memory of one worker, in bytes, from its first call on.
#[derive(Default)]
pub(super) struct Growth {
    first: Option<(Instant, usize)>,
    settled: usize,
    checked: Option<Instant>,
}

impl Growth {
    /// Once settled, a worker may pass the most that it had by then by a tenth, and 32 MiB.
    pub fn is_a_leak(&mut self, measure: impl FnOnce() -> Option<usize>) -> bool {
        if self.checked.is_some_and(|checked| checked.elapsed() < Duration::from_millis(200)) {
            return false;
        }
        self.checked = Some(Instant::now());
        let Some(memory) = measure() else { return false };
        let (start, first) = *self.first.get_or_insert((Instant::now(), memory));
        if start.elapsed() < SETTLING {
            self.settled = self.settled.max(memory);
        }
        memory > (first + ALLOWANCE).min(self.settled + self.settled / 10 + (32 << 20))
    }
}
