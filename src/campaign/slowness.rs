//! Keeps a slow back end from being given cases that would take it too long, and from being said to hang on one.

use crate::backend::{Kind, Speed};
use crate::case::{Case, Shape};
use crate::dice::Dice;
use crate::judge::{Subject, Verdict};
use crate::limits::{Extent, Limits};
use crate::{activity, generate};
use anyhow::Result;
use itertools::Itertools;
use std::cmp::Reverse;
use std::time::{Duration, Instant};

pub(super) const SKIPPED: &str = "it outlasted the timeout, as its speed on smaller cases foretells; raise --timeout";
/// A copy must take the timeout over this. The next is at most four times as large, so it cannot be stepped over.
const NEAR_THE_TIMEOUT: u32 = 8;

/// A case that would take more than this share of the timeout is replaced by a small one.
pub(super) fn longest_case(timeout: Duration) -> Duration {
    timeout / 10
}

/// Ever smaller shapes with the same head sizes, each with one size halved.
fn halvings(shape: Shape, limits: &Limits) -> Vec<Shape> {
    // Causality may be drawn only where the lengths are equal.
    let is_square = shape.q_len == shape.kv_len;
    let halved = |&shape: &Shape| {
        let others = Extent::ALL.into_iter().filter(|&extent| extent != Extent::HeadDim);
        others
            .sorted_by_key(|extent| Reverse(extent.of(shape)))
            .map(|extent| extent.set(shape, extent.of(shape).div_ceil(2)))
            .map(|wish| limits.fitted(wish, is_square))
            .find(|smaller| smaller.work() < shape.work())
    };
    std::iter::successors(Some(shape), halved).skip(1).collect()
}

/// For a case that has outlasted the timeout: the speed that accounts for that, if smaller copies of it show one.
/// A slow back end comes near the timeout step by step as the copies grow. One that hangs is quick until it does.
pub(super) fn behind_hang(subject: &mut Subject, case: &Case, timeout: Duration) -> Result<Option<Speed>> {
    let _timing = activity::begin("timing smaller copies of a case that got no answer".to_string());
    let (limits, mut speed) = (subject.limits().clone(), Speed::default());
    let copy = |shape| limits.admit_near(&generate::regrown(&mut Dice::new(&[]), case, shape));
    for smaller in halvings(case.shape(), &limits).into_iter().rev().filter_map(copy) {
        // Only the second call is timed, since the first may compile, or start a new worker.
        match subject.attempt(&smaller)?.verdict {
            Verdict::Fail(failure) if failure.symptom.kind == Kind::Hang => return Ok(None),
            Verdict::Skipped(_) => continue,
            _ => {}
        }
        let start = Instant::now();
        subject.attempt(&smaller)?;
        let time = start.elapsed();
        speed.note(smaller.shape(), time.as_secs_f64());
        if speed.extrapolated(case.shape()) < timeout / 2 {
            return Ok(None);
        } else if speed.grows() && time > timeout / NEAR_THE_TIMEOUT {
            return Ok(Some(speed));
        }
    }
    Ok(None)
}
