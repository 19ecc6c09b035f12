//! Whether a failure survives a change to one size of its case.

use super::{Diagnosis, Lab};
use crate::budget::Budget;
use crate::case::{Case, HEAD, Shape};
use crate::dice::{Dice, Stream};
use crate::generate;
use crate::judge::{FailedCase, Subject};
use crate::limits::{Extent, Limits, Route};
use crate::options::Feature;
use anyhow::Result;
use itertools::Itertools;
use std::collections::BTreeMap;
use std::time::Duration;

/// A longer case has many ways to place its padding and windows, and a fault may show in only some.
const ATTEMPTS: u64 = 6;
/// The sizes that kernels most often have a path of their own for.
const USUAL: [usize; 8] = [2, 4, 8, 16, 32, 64, 128, 256];
/// The most heads and sequences to try.
const MOST_OF_A_COUNT: usize = 8;
/// Other sizes are tried only around a case with fewer scores than this.
const CHEAP_CELLS: usize = 1 << 14;

pub type PassingSizes = BTreeMap<Extent, Vec<usize>>;
type Resized = Result<Option<Option<FailedCase>>>;

impl Extent {
    /// The larger sizes at which a fault that is not about this one size would show again: the next, and multiples.
    pub fn neighbours(self, size: usize, limits: &Limits) -> Vec<usize> {
        let allowed = self.allowed(limits);
        let wishes = [size + 1, size + 2, 2 * size - 1, 2 * size, 3 * size];
        wishes.into_iter().filter_map(|wish| allowed.at_least(wish)).filter(|&other| other != size).unique().collect()
    }

    /// Shapes with this size changed. Some faults need the other length to keep step.
    fn shapes(self, old: Shape, size: usize) -> Vec<Shape> {
        let moved = |other: usize| (other + size).saturating_sub(self.of(old)).max(1);
        match self {
            Extent::HeadDim => vec![Shape { head_dim: size, value_dim: moved(old.value_dim), ..old }],
            Extent::KvLen => [old.q_len, moved(old.q_len)].map(|q_len| Shape { kv_len: size, q_len, ..old }).into(),
            Extent::QLen => vec![Shape { q_len: size, ..old }, Shape { q_len: size, kv_len: moved(old.kv_len), ..old }],
            _ => vec![self.set(old, size)],
        }
    }

    /// Cases like this one at another size, with its own values and with ordinary ones.
    pub fn resized(self, case: &Case, size: usize, Route { limits, search, .. }: &Route) -> Vec<Case> {
        let shapes = self.shapes(case.shape(), size).into_iter().map(|wish| limits.fitted(wish, false));
        let shapes = shapes.filter(|shape| shape.is_within_reach_of(case.shape()));
        // Other options would each cost a compile.
        let attempts = if search.compiles() { 1 } else { ATTEMPTS };
        let regrown = (0..attempts).cartesian_product(shapes.filter(|&shape| self.of(shape) == size).collect_vec());
        let cases = regrown.flat_map(|(attempt, shape)| {
            let bytes = Stream::Resizing.bytes(0, attempt);
            let mut grown = generate::regrown(&mut Dice::new(if attempt == 0 { &[] } else { &bytes }), case, shape);
            if let (0, Some(slopes)) = (attempt, &case.alibi_slopes) {
                let heads = (0..shape.q_heads).map(|head| head % case.shape().q_heads).collect_vec();
                grown.alibi_slopes = Some(slopes.select(HEAD, &heads));
            }
            let ordinary = generate::ordinary_values(&grown, attempt as u32);
            [grown, ordinary]
        });
        cases.filter_map(|case| limits.admit_near(&case)).collect()
    }

    /// A case like this one at the smallest size that the limits allow.
    pub fn least(self, case: &Case, route: &Route) -> Option<Case> {
        self.resized(case, self.allowed(&route.limits).smallest(), route).into_iter().next()
    }

    /// The failure at another size: `Some(None)` if it has gone, and `None` if no case with its `needs` could be made.
    pub fn failure_at(self, subject: &mut Subject, original: &FailedCase, needs: &[Feature], size: usize) -> Resized {
        self.failure_among(subject, original, needs, size, usize::MAX, Budget::from_now(Duration::MAX))
    }

    /// Likewise, from no more than `most` cases. It is `None` too if there is no time for them.
    pub(super) fn failure_among(
        self,
        subject: &mut Subject,
        original: &FailedCase,
        needs: &[Feature],
        size: usize,
        most: usize,
        budget: Budget,
    ) -> Resized {
        let mut cases = self.resized(&original.case, size, subject.route());
        cases.retain(|case| needs.iter().all(|need| need.is_in(case)));
        for case in cases.iter().take(most) {
            if subject.speed().foreseen(case.shape()) >= budget.left() {
                return Ok(None);
            } else if let Some(seen) =
                subject.failure(case)?.filter(|seen| seen.failure.symptom.resembles(&original.failure.symptom))
            {
                return Ok(Some(Some(seen)));
            }
        }
        Ok((!cases.is_empty()).then_some(None))
    }
}

/// The larger sizes at which a failure's case passes: the next, and those that kernels like.
/// Should it fail at one of them later on, the code has another fault.
pub(super) fn passing_sizes(lab: &mut Lab, shrunk: &FailedCase, found: &Diagnosis) -> Result<PassingSizes> {
    let is_cheap = !lab.is_costly()
        && !lab.subject.search().compiles()
        && shrunk.case.shape().cells() < CHEAP_CELLS
        && !shrunk.case.shape().is_large();
    // A rule tells its own failures from others at any length.
    let extents = Extent::ALL.into_iter().filter(|&extent| found.rule.is_none() || extent == Extent::HeadDim);
    let (needs, extents) = (&found.needs, extents.filter(|_| is_cheap && lab.flaky.is_none()).collect_vec());
    let (mut passing, budget) = (PassingSizes::new(), lab.budget);
    let mut passes_at = |extent: Extent, size| {
        let seen = extent.failure_among(&mut lab.subject, shrunk, needs, size, usize::MAX, budget)?;
        anyhow::Ok(matches!(seen, Some(None)))
    };
    for extent in extents {
        let own = extent.of(shrunk.case.shape());
        // Resizing redraws the padding. Where that alone loses the failure, a pass says nothing about a size.
        if passes_at(extent, own)? {
            continue;
        }
        let most = if extent.is_count() { MOST_OF_A_COUNT } else { usize::MAX };
        let sizes = USUAL.into_iter().chain([own + 1, own + 2, (own + 1).next_power_of_two()]);
        for size in sizes.filter(|&size| size > own && size <= most).sorted().dedup() {
            if passes_at(extent, size)? {
                passing.entry(extent).or_default().push(size);
            }
        }
    }
    Ok(passing)
}
