//! Holds a back end to its bitwise promises, through second calls that must give the bits of the first.
//!
//! Each second call follows from the case. So a reproducer needs to hold only that, and shrinking it shrinks both.

use super::{Failure, Results};
use crate::backend::Kind;
use crate::case::{Case, Garbage, Part, ROW, RowIndex, Tensor, indices, mix};
use crate::limits::{Limits, Route, Sizes};
use crate::options::Along;
use itertools::Itertools;

/// Of a larger batch, the first and last few are run alone.
const SEQUENCES_AT_EACH_END: usize = 2;

/// How a second call differs from the first.
#[derive(Clone, Copy, PartialEq)]
pub enum Second {
    Again,
    Alone(usize),
    OtherHiddenKeys,
}

impl Second {
    /// `None` where there is nothing to change.
    pub(super) fn case(self, first: &Case, route: &Route) -> Option<Case> {
        match self {
            // A GPU may run its warps and blocks in any order.
            Second::Again if route.search.scheduled => {
                Some(first.with(|case| case.execution.schedule = mix(u64::from(case.execution.schedule) + 1) as u32))
            }
            Second::Again => Some(first.clone()),
            Second::Alone(batch) => alone(first, batch, &route.limits),
            Second::OtherHiddenKeys => Some(with_hidden_keys_cleared(first)).filter(|second| second != first),
        }
    }

    /// Where its first sequence stands in the first call's batch.
    pub fn first_sequence(self) -> usize {
        if let Second::Alone(batch) = self { batch } else { 0 }
    }

    /// Its words have no number, so that they stay the same from one run to the next.
    pub fn failure(self, tensor: &str) -> Failure {
        let (kind, when) = match self {
            Second::Again => (Kind::Nondeterministic, "the same call is made again"),
            Second::Alone(_) => (Kind::BatchDependent, "a sequence is run alone, without the rest of its batch"),
            Second::OtherHiddenKeys => (Kind::BatchDependent, "the keys that no row sees hold other values"),
        };
        Failure::new(kind, format!("a bitwise promise is broken: {tensor} has other bits when {when}"))
    }
}

/// One sequence as an engine would pass it: no longer than it is, if the route is told its lengths.
fn alone(case: &Case, batch: usize, limits: &Limits) -> Option<Case> {
    let (mut alone, own) = (case.keep_sequences(&[batch]), case.sequences[batch]);
    let fitted =
        |allowed: &Sizes, size: usize, most| (0..allowed.at_least(size).unwrap_or(most).min(most)).collect_vec();
    if limits.kv_end && limits.folded(case).next().is_none() {
        alone = alone.select(Along::Keys, &fitted(&limits.kv_lens, own.kv_end.max(1), case.shape().kv_len));
    }
    if limits.packed_q {
        alone = alone.select(Along::Queries, &fitted(&limits.q_lens, own.q_len.max(1), case.shape().q_len));
    }
    // What reaches the back end through a mask in one call and through its options in the other is another problem.
    let is_told_alike = limits.folded(case).next().is_some() == limits.folded(&alone).next().is_some()
        && (!limits.mask || limits.native(case) == limits.native(&alone));
    (own.q_len > 0 && is_told_alike).then_some(alone)
}

/// With zeros in the padding, and in the keys before and after all that a sequence's rows see.
fn with_hidden_keys_cleared(case: &Case) -> Case {
    let reach = |batch: usize| {
        let spans = (0..case.sequences[batch].q_len).map(|row| case.span(batch, row)).filter(|span| !span.is_empty());
        spans.reduce(|all, span| all.start.min(span.start)..all.end.max(span.end)).unwrap_or_default()
    };
    let seen = (0..case.shape().batch).map(reach).collect_vec();
    let cleared =
        |it: &Tensor| it.rebuilt(it.dims(), |at| if seen[at[0]].contains(&at[ROW]) { it.at(at) } else { 0.0 });
    if seen.iter().all(|keys| keys.len() == case.shape().kv_len) && case.garbage.is_none() {
        return case.clone();
    }
    let garbage = case.garbage.and(Some(Garbage::Finite { key: 0.0, value: 0.0 }));
    Case { k: cleared(&case.k), v: cleared(&case.v), garbage, ..case.clone() }
}

/// The second calls that a route's promises allow, with their cases as the route admits them.
pub fn second_calls(case: &Case, route: &Route) -> Vec<(Second, Case)> {
    let batch = case.shape().batch;
    let is_at_an_end = |&b: &usize| batch > 1 && (b < SEQUENCES_AT_EACH_END || b + SEQUENCES_AT_EACH_END >= batch);
    let of_batches = (0..batch).filter(is_at_an_end).map(Second::Alone).chain([Second::OtherHiddenKeys]);
    // Either promise includes the first of these, which tells a call that is unsteady from one that needs a batch.
    let again = route.promises.are_bitwise().then_some(Second::Again);
    let seconds = again.into_iter().chain(of_batches.filter(|_| route.promises.batch_invariant));
    seconds.filter_map(|second| Some((second, route.limits.admit(&second.case(case, route)?).ok()?))).collect()
}

impl Second {
    /// The first tensor in which a second call, of the case `other`, has other bits than the first.
    pub(super) fn differing(self, first: &Results, other: &Case, second: &Results) -> Option<Part> {
        let differs = |&(part, again): &(&Part, &Tensor)| {
            let [batches, heads, rows, _] = again.dims();
            // A row that sees no key has no value to keep.
            let is_defined = |at @ [b, _, row]: RowIndex| {
                part.follows_keys() || (row < other.sequences[b].q_len && !other.is_empty_row(at))
            };
            indices([batches, heads, rows, 1]).any(|[b, h, row, _]| {
                let mut pairs =
                    std::iter::zip(first[part].row(self.first_sequence() + b, h, row), again.row(b, h, row));
                pairs.any(|(x, y)| x != y && !(x.is_nan() && y.is_nan())) && is_defined([b, h, row])
            })
        };
        second.iter().find(differs).map(|(&part, _)| part)
    }
}
