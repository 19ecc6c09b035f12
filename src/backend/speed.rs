//! Foresees how long a back end will take over a case, from the calls that it has finished.

use crate::case::Shape;
use std::time::Duration;

/// Seconds. Until its calls have taken this long in all, one pause could pass for slowness.
const ENOUGH_SEEN: f64 = 1.0;
/// Likewise for the difference between its slowest call and its quickest.
const CLEAR_GROWTH: f64 = 0.05;

#[derive(Clone, Copy, Debug)]
pub struct Speed {
    /// For each of the [`measures`], the fewest seconds that one unit of it has taken.
    rates: [f64; 4],
    quickest: f64,
    slowest: f64,
    total: f64,
}

impl Default for Speed {
    fn default() -> Speed {
        Speed { rates: [f64::INFINITY; 4], quickest: f64::INFINITY, slowest: 0.0, total: 0.0 }
    }
}

/// What plain code may loop over: multiply-adds, scores, rows, and each head's keys.
fn measures(shape: Shape) -> [f64; 4] {
    let heads = shape.batch * shape.q_heads;
    [shape.work(), shape.cells(), heads * shape.q_len, heads * shape.kv_len].map(|count| count.max(1) as f64)
}

impl Speed {
    pub fn note(&mut self, shape: Shape, seconds: f64) {
        self.rates.iter_mut().zip(measures(shape)).for_each(|(rate, count)| *rate = rate.min(seconds / count));
        (self.quickest, self.slowest) = (self.quickest.min(seconds), self.slowest.max(seconds));
        self.total += seconds;
    }

    /// Whether its time has been seen to depend on the case. Only then do the rates tell more than a fixed cost.
    pub fn grows(&self) -> bool {
        self.slowest > 2.0 * self.quickest + CLEAR_GROWTH
    }

    /// At the best rates so far. It is far too long while all calls have been much smaller.
    pub fn extrapolated(&self, shape: Shape) -> Duration {
        let seconds = self.rates.iter().zip(measures(shape)).map(|(rate, count)| rate * count).fold(0.0, f64::max);
        Duration::from_secs_f64(seconds.min(1e6))
    }

    /// What the case's size adds to a call's fixed cost. Zero until there is reason to expect more.
    pub fn foreseen(&self, shape: Shape) -> Duration {
        let fixed = || Duration::from_secs_f64(4.0 * self.quickest.max(0.0));
        if self.grows() && self.total >= ENOUGH_SEEN {
            self.extrapolated(shape).saturating_sub(fixed())
        } else {
            Duration::ZERO
        }
    }
}

#[test]
fn only_a_back_end_that_is_slow_at_every_size_is_expected_to_be() {
    let square = |n| Shape { batch: 1, q_heads: 1, kv_heads: 1, q_len: n, kv_len: n, head_dim: 8, value_dim: 8 };
    let foreseen = |seconds: fn(f64) -> f64| {
        let mut speed = Speed::default();
        [1, 10, 100, 400].into_iter().for_each(|n| speed.note(square(n), seconds(n as f64)));
        speed.foreseen(square(4000)).as_secs_f64()
    };
    assert!((150.0..170.0).contains(&foreseen(|n| 1e-4 + 1e-5 * n * n)), "a loop over the scores");
    assert_eq!(foreseen(|_| 0.5), 0.0, "a fixed cost");
    assert!(foreseen(|n| if n == 100.0 { 3.0 } else { 1e-4 + 1e-8 * n * n }) < 0.2, "one pause");
}
