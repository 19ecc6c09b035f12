//! An amount of time that several steps share.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    start: Instant,
    length: Duration,
}

impl Budget {
    pub fn from_now(length: Duration) -> Budget {
        Budget { start: Instant::now(), length }
    }

    /// What is left of its first `share`. So a step that ends early leaves its time to the next.
    pub fn left_of(self, share: f64) -> Duration {
        self.length.mul_f64(share).saturating_sub(self.start.elapsed())
    }

    pub fn left(self) -> Duration {
        self.length.saturating_sub(self.start.elapsed())
    }

    pub fn length(self) -> Duration {
        self.length
    }
}
