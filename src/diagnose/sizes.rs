//! Which sizes a failure needs: some number or more, at most some number, or every so many. Each claim is tried first.

use super::Lab;
use crate::judge::FailedCase;
use crate::limits::Extent;
use crate::options::Feature;
use crate::text::list;
use anyhow::Result;
use itertools::Itertools;
use std::collections::BTreeMap;

/// How many cases are tried at one size before it counts as passing.
const CASES_OF_A_SIZE: usize = 8;
/// No size is tried whose case has more scores than this, unless it is within a few times the minimal one.
const CHEAP_CELLS: usize = 1 << 12;
const MOST_CELLS: usize = 1 << 17;
/// An error of this many bounds does not fade away within one more key.
const CLEAR: f64 = 6.0;
const FEWEST_SIZES: usize = 2;
const PERIODS: [usize; 9] = [2, 4, 8, 16, 32, 64, 128, 256, 512];

#[derive(Default)]
pub(super) struct SizeConditions {
    /// Each completes "it needs ...".
    pub needed: BTreeMap<Extent, String>,
    /// Sentences on what was seen where no pattern fits.
    pub unclear: Vec<String>,
}

impl SizeConditions {
    pub fn speaks_of(&self, extent: Extent) -> bool {
        self.needed.contains_key(&extent)
    }
}

/// The sizes that have been tried along one extent.
struct Sweep<'a, 'b> {
    lab: &'a mut Lab<'b>,
    shrunk: &'a FailedCase,
    needs: &'a [Feature],
    extent: Extent,
    own: usize,
    /// The error over its bound, or `None` for a pass.
    results: BTreeMap<usize, Option<f64>>,
}

fn ratio(seen: &FailedCase) -> f64 {
    seen.failure.worst.map_or(f64::INFINITY, |worst| worst.ratio())
}

impl Sweep<'_, '_> {
    fn try_sizes(&mut self, wishes: impl IntoIterator<Item = usize>) -> Result<()> {
        let (allowed, cells) = (self.extent.allowed(self.lab.subject.limits()), self.shrunk.case.shape().cells());
        for size in wishes.into_iter().filter_map(|wish| allowed.at_least(wish)) {
            let cells = if self.extent == Extent::HeadDim { cells * size.div_ceil(8) } else { cells / self.own * size };
            let is_near = self.own > Extent::SMALL && size <= 4 * self.own + 3;
            let is_cheap = cells <= if is_near { MOST_CELLS } else { CHEAP_CELLS };
            if size > self.own && is_cheap && !self.results.contains_key(&size) && self.lab.has_time() {
                let (subject, budget) = (&mut self.lab.subject, self.lab.budget);
                let seen =
                    self.extent.failure_among(subject, self.shrunk, self.needs, size, CASES_OF_A_SIZE, budget)?;
                self.results.extend(seen.map(|seen| (size, seen.as_ref().map(ratio))));
            }
        }
        Ok(())
    }

    fn sizes(&self, failing: bool) -> impl DoubleEndedIterator<Item = usize> {
        self.results.iter().filter(move |(_, ratio)| ratio.is_some() == failing).map(|(&size, _)| size)
    }

    /// Whether a test tells the sizes that fail from those that pass, with a few of each.
    fn is_told_by(&self, fails: impl Fn(usize) -> bool) -> bool {
        let has_both = self.sizes(true).nth(2).is_some() && self.sizes(false).nth(2).is_some();
        has_both && self.results.iter().all(|(&size, ratio)| fails(size) == ratio.is_some())
    }

    /// The last size that fails, if all before it do and none after it.
    fn upper_limit(&mut self) -> Result<Option<usize>> {
        loop {
            let (last, first_pass) = (self.sizes(true).next_back().unwrap_or(self.own), self.sizes(false).next());
            let Some(first_pass) = first_pass.filter(|&first_pass| first_pass > last) else { return Ok(None) };
            let tried = self.results.len();
            self.try_sizes([last.midpoint(first_pass).max(last + 1)])?;
            if self.results.len() == tried {
                return Ok(Some(last));
            }
        }
    }

    /// Completes "it needs ...". `None` if no pattern fits, and empty if the size does not matter.
    fn pattern(&mut self, is_large: bool) -> Result<Option<String>> {
        let (own, is_count) = (self.own, self.extent.is_count());
        let extent = self.extent;
        let or_more = if is_large { extent.phrase(own) + " or more" } else { String::new() };
        let far: &[usize] = if is_count { &[7, 8, 19] } else { &[21, 128, 131] };
        self.try_sizes(
            [own + 1, 2 * own, 2 * own + 1, 4 * own + 3, own.next_power_of_two() * 2]
                .into_iter()
                .chain(far.iter().copied()),
        )?;
        if self.sizes(false).next().is_none() {
            return Ok(Some(or_more));
        }
        let round: &[usize] = if is_count { &[4, 6, 12, 16, 24, 32] } else { &[8, 16, 24, 32, 48, 64, 96, 192, 256] };
        let steps = PERIODS.into_iter().filter(|&period| period <= (2 * own).max(if is_count { 8 } else { 64 }));
        self.try_sizes(steps.flat_map(|period| [own + period, own + 3 * period]).chain(round.iter().copied()))?;
        if let Some(last) = self.upper_limit()? {
            // An error that shrinks as the keys grow falls under its bound in the end, though the fault is still there.
            // And one that needs its rows to stand far out may pass at a larger size only because they do not.
            let is_placed = self
                .needs
                .iter()
                .any(|it| matches!(it, Feature::Offset | Feature::NegativeOffset | Feature::MoreQueriesThanKeys));
            let is_sharp = self.results[&last].is_some_and(|ratio| ratio > CLEAR) && (extent.is_count() || !is_placed);
            return Ok(Some(match is_large {
                _ if !is_sharp => or_more,
                _ if last == own && (is_large || own == 1) => extent.phrase(format!("exactly {own}")),
                true => extent.phrase(format!("{own} to {last}")),
                false => extent.phrase(format!("at most {last}")),
            }));
        }
        let period = self.sizes(false).map(|size| 1 << size.trailing_zeros()).min().unwrap_or(1);
        self.try_sizes((0..3).map(|step| own.next_multiple_of(period) + step * period))?;
        let from = format!(
            "a {}{} that is",
            extent.noun(),
            if is_large { format!(" of {own} or more") } else { String::new() }
        );
        for period in PERIODS {
            if self.is_told_by(|size| size % period == own % period) {
                let amount = if own.is_multiple_of(period) {
                    format!("a multiple of {period}")
                } else {
                    format!("{period}n + {}", own % period)
                };
                let is_counted = !matches!(extent, Extent::HeadDim | Extent::Group);
                return Ok(Some(if is_counted {
                    extent.phrase(amount)
                } else {
                    format!("a {} that is {amount}", extent.noun())
                }));
            } else if self.is_told_by(|size| !size.is_multiple_of(period)) {
                return Ok(Some(format!("{from} no multiple of {period}")));
            }
        }
        Ok(self.is_told_by(|size| !size.is_power_of_two()).then(|| format!("{from} no power of two")))
    }
}

pub(super) fn conditions(
    lab: &mut Lab,
    shrunk: &FailedCase,
    needs: &[Feature],
    fresh: &[FailedCase],
) -> Result<SizeConditions> {
    let (mut found, shape, limits) = (SizeConditions::default(), shrunk.case.shape(), lab.subject.limits().clone());
    let mut untried = Vec::new();
    // Where shrinking has not ended, a size may be only what the case was drawn with.
    for extent in Extent::ALL.into_iter().filter(|_| lab.is_minimal).collect_vec() {
        let (own, small) = (extent.of(shape), if extent.is_count() { 2 } else { Extent::SMALL });
        let is_large = own > extent.allowed(&limits).smallest().max(small);
        let would_compile = lab.subject.search().compiles()
            && !(matches!(extent, Extent::QLen | Extent::KvLen) && lab.subject.search().reuse_shape == 1);
        let is_swept = !lab.is_costly() && lab.flaky.is_none() && !would_compile;
        let seen = fresh.iter().chain([shrunk]).map(|seen| (extent.of(seen.case.shape()), Some(ratio(seen))));
        let results = seen.filter(|&(size, _)| size >= own).collect();
        let mut sweep = Sweep { lab, shrunk, needs, extent, own, results };
        let pattern = if is_swept { sweep.pattern(is_large)?.filter(|_| sweep.lab.has_time()) } else { None };
        match pattern.filter(|_| sweep.results.len() > FEWEST_SIZES) {
            Some(need) if need.is_empty() => {}
            Some(need) => drop(found.needed.insert(extent, need)),
            None if is_large && sweep.sizes(false).next().is_some() => {
                let [fails, passes] = [true, false].map(|failing| list(sweep.sizes(failing).take(5)));
                found.unclear.push(format!("It fails with {}, and passes with {passes}.", extent.phrase(fails)));
            }
            None if is_large => untried.push(extent.phrase(own)),
            None => {}
        }
    }
    if !untried.is_empty() {
        found.unclear.push(format!("It takes at least {}; which larger sizes show it was not tried.", list(untried)));
    }
    let least = limits.value_dims_beside(shape.head_dim).smallest().max(Extent::SMALL);
    if lab.is_minimal && shape.value_dim > least && shape.value_dim != shape.head_dim {
        found.unclear.push(format!("No V head size below {} showed it.", shape.value_dim));
    }
    Ok(found)
}
