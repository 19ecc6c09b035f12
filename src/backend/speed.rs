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
    best_rates: [f64; 4],
    quickest: f64,
    /// It is kept apart from the sum of the others, since it may have been a pause.
    slowest: Calls,
    others: Calls,
}

#[derive(Clone, Copy, Debug, Default)]
struct Calls {
    count: f64,
    seconds: f64,
    work: f64,
    cells: f64,
}

impl Default for Speed {
    fn default() -> Speed {
        let none = Calls::default();
        Speed { best_rates: [f64::INFINITY; 4], quickest: f64::INFINITY, slowest: none, others: none }
    }
}

/// What plain code may loop over: multiply-adds, scores, rows, and each head's keys.
fn measures(shape: Shape) -> [f64; 4] {
    let heads = shape.batch * shape.q_heads;
    [shape.work(), shape.cells(), heads * shape.q_len, heads * shape.kv_len].map(|count| count.max(1) as f64)
}

fn duration(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds.clamp(0.0, 1e6))
}

impl Speed {
    pub fn note(&mut self, shape: Shape, seconds: f64) {
        let sizes @ [work, cells, ..] = measures(shape);
        self.best_rates.iter_mut().zip(sizes).for_each(|(rate, size)| *rate = rate.min(seconds / size));
        self.quickest = self.quickest.min(seconds);
        let mut call = Calls { count: 1.0, seconds, work, cells };
        if seconds > self.slowest.seconds {
            std::mem::swap(&mut call, &mut self.slowest);
        }
        let Calls { count, seconds, work, cells } = &mut self.others;
        (*count, *seconds) = (*count + call.count, *seconds + call.seconds);
        (*work, *cells) = (*work + call.work, *cells + call.cells);
    }

    /// Whether its time has been seen to depend on the case. Only then do the rates tell more than a fixed cost.
    pub fn grows(&self) -> bool {
        self.slowest.seconds > 2.0 * self.quickest + CLEAR_GROWTH
    }

    /// At the best rates so far. It is far too long while all calls have been much smaller.
    pub fn extrapolated(&self, shape: Shape) -> Duration {
        duration(self.best_rates.iter().zip(measures(shape)).map(|(rate, size)| rate * size).fold(0.0, f64::max))
    }

    /// At the mean rate. Code that passes over hidden keys has best rates that are far from its usual ones.
    fn at_mean_rate(&self, shape: Shape) -> Duration {
        let ([work, cells, ..], seen) = (measures(shape), self.others);
        let seconds = seen.seconds - 2.0 * self.quickest * seen.count;
        duration(if seconds > ENOUGH_SEEN / 2.0 { seconds * (work / seen.work).min(cells / seen.cells) } else { 0.0 })
    }

    /// What the case's size adds to a call's fixed cost. Zero until there is reason to expect more.
    pub fn foreseen(&self, shape: Shape) -> Duration {
        if !self.grows() || self.slowest.seconds + self.others.seconds < ENOUGH_SEEN {
            return Duration::ZERO;
        }
        self.extrapolated(shape).saturating_sub(duration(4.0 * self.quickest)).max(self.at_mean_rate(shape))
    }
}

#[test]
fn only_a_back_end_that_is_slow_at_every_size_is_expected_to_be() {
    let square = |n| Shape { batch: 1, q_heads: 1, kv_heads: 1, q_len: n, kv_len: n, head_dim: 8, value_dim: 8 };
    let foreseen = |seconds: fn(f64) -> f64| {
        let mut speed = Speed::default();
        [1, 10, 100, 300, 400].into_iter().for_each(|n| speed.note(square(n), seconds(n as f64)));
        speed.foreseen(square(4000)).as_secs_f64()
    };
    assert!((150.0..170.0).contains(&foreseen(|n| 1e-4 + 1e-5 * n * n)), "a loop over the scores");
    assert!(foreseen(|n| if n == 100.0 { 1e-4 } else { 1e-4 + 1e-5 * n * n }) > 100.0, "one call with nothing to do");
    assert_eq!(foreseen(|_| 0.5), 0.0, "a fixed cost");
    assert!(foreseen(|n| if n == 100.0 { 3.0 } else { 1e-4 + 1e-8 * n * n }) < 0.2, "one pause");
}
