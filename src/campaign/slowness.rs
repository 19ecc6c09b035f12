//! Keeps a slow back end from being given cases that would take it too long, and from being said to hang on one.

use crate::backend::{Kind, Speed};
use crate::case::{Case, Shape};
use crate::dice::Dice;
use crate::generate;
use crate::judge::{Subject, Verdict};
use crate::limits::{Extent, Limits};
use anyhow::Result;
use itertools::Itertools;
use std::time::{Duration, Instant};

pub(super) const SKIPPED: &str = "it outlasted the timeout, as its speed on smaller cases foretells; raise --timeout";

/// A case that would take more than this share of the timeout is replaced by a small one.
pub(super) fn longest_case(timeout: Duration) -> Duration {
    timeout / 10
}

/// Ever smaller shapes, with the same head sizes.
fn halvings(shape: Shape, limits: &Limits) -> Vec<Shape> {
    let halved = |&shape: &Shape| {
        let others = Extent::ALL.into_iter().filter(|&extent| extent != Extent::HeadDim);
        let wish = others.fold(shape, |wish, extent| extent.set(wish, extent.of(shape).div_ceil(2)));
        Some(limits.fitted(wish, shape.q_len == shape.kv_len)).filter(|smaller| smaller.work() < shape.work())
    };
    std::iter::successors(Some(shape), halved).skip(1).collect()
}

/// For a case that has outlasted the timeout: the speed that accounts for that, if smaller copies of it show one.
pub(super) fn behind_hang(subject: &mut Subject, case: &Case, timeout: Duration) -> Result<Option<Speed>> {
    let (limits, mut speed) = (subject.limits().clone(), Speed::default());
    let copy = |shape| limits.admit_near(&generate::regrown(&mut Dice::new(&[]), case, shape));
    let copies = halvings(case.shape(), &limits).into_iter().rev().filter_map(copy).collect_vec();
    // The smallest runs twice, since its first call also starts a new worker.
    for (turn, smaller) in copies.first().into_iter().chain(&copies).enumerate() {
        let start = Instant::now();
        match subject.attempt(smaller)?.verdict {
            Verdict::Fail(failure) if failure.symptom.kind == Kind::Hang => break,
            Verdict::Skipped(_) => continue,
            _ if turn == 0 => continue,
            _ => speed.note(smaller.shape(), start.elapsed().as_secs_f64()),
        }
        if speed.extrapolated(case.shape()) < timeout / 2 {
            return Ok(None);
        } else if speed.grows() && start.elapsed() > longest_case(timeout) / 2 {
            break;
        }
    }
    Ok(speed.grows().then_some(speed))
}
