//! Gathers fresh, larger cases that fail as a shrunk one does.

use super::Lab;
use crate::case::{Case, Garbage, Shape, Window};
use crate::dice::{Dice, Stream};
use crate::generate;
use crate::judge::FailedCase;
use crate::limits::{Align, Limits, Route, Specialty, Windows};
use crate::options::{Feature, Role};
use anyhow::Result;

/// How many of the fresh cases may each make a back end compile.
const COMPILES: u64 = 6;
/// How many fresh failures are enough, and how many cases are tried for them.
const WANTED_AND_TRIES: (usize, u64) = (16, 120);
const WANTED_AND_TRIES_IF_LARGE: (usize, u64) = (4, 12);
const WANTED_AND_TRIES_IF_COSTLY: (usize, u64) = (2, 6);
/// While much fails, and while little does.
const PERCENT_OF_SIZES_KEPT_IF_LARGE: usize = 70;
const PERCENT_OF_SIZES_KEPT: [usize; 2] = [15, 55];

#[derive(Default)]
pub(super) struct Evidence {
    pub failing: Vec<FailedCase>,
    /// Failures that do not depend on the shrunk case's options.
    pub others: Vec<FailedCase>,
    pub passing: Vec<Case>,
    /// For each failing case, whether its values were ordinary ones.
    pub ordinary: Vec<bool>,
}

impl Evidence {
    pub fn with_values(&self, ordinary: bool) -> impl Iterator<Item = &FailedCase> {
        self.failing.iter().zip(&self.ordinary).filter(move |(_, own)| **own == ordinary).map(|(seen, _)| seen)
    }
}

/// The options of a shrunk case, the most special first. Shrinking would have dropped any that it could do without.
pub fn essentials(shrunk: &Case, limits: &Limits) -> Vec<Feature> {
    let options = Feature::with_role(Role::Essential).rev();
    options.filter(|&feature| feature.is_in(shrunk) && limits.without(shrunk, feature).is_some()).collect()
}

pub(super) fn gather(lab: &mut Lab, shrunk: &FailedCase) -> Result<Evidence> {
    let is_costly = lab.is_costly() || Feature::ManyBlocks.is_in(&shrunk.case);
    let (wanted, tries) = match shrunk.case.shape().is_large() {
        _ if is_costly => WANTED_AND_TRIES_IF_COSTLY,
        true => WANTED_AND_TRIES_IF_LARGE,
        false => WANTED_AND_TRIES,
    };
    let route @ Route { limits, .. } = &lab.subject.route().clone();
    let (essentials, mut evidence) = (essentials(&shrunk.case, limits), Evidence::default());
    for attempt in 0..tries {
        if evidence.failing.len().max(evidence.others.len() / 2) >= wanted || !lab.has_time() {
            break;
        }
        // While little fails, more is kept as it was, the values last of all.
        let is_cautious = evidence.failing.len() * 6 < attempt as usize;
        let ordinary = !is_cautious || attempt % 2 == 0;
        let Some(case) = fresh_case(&shrunk.case, route, attempt, is_cautious, ordinary) else { continue };
        let Some(seen) = lab.fails(&case)? else {
            evidence.passing.extend(lab.has_time().then_some(case));
            continue;
        };
        // If it fails even without what the shrunk case needs, it may show some other fault.
        let control = essentials.iter().fold(case, |case, &feature| limits.without(&case, feature).unwrap_or(case));
        if !essentials.is_empty() && lab.fails(&control)?.is_some() {
            evidence.others.push(seen);
            continue;
        } else if !essentials.is_empty() && !lab.has_time() {
            break;
        }
        evidence.ordinary.push(ordinary);
        evidence.failing.push(seen);
    }
    Ok(evidence)
}

/// Failures of the shrunk case's kind that span several tiles. Within one tile, an edge that is
/// rounded to the tile cannot be told from one that is ignored.
pub(super) fn long_failures(lab: &mut Lab, shrunk: &Case) -> Result<Vec<FailedCase>> {
    let (limits, old, mut failures) = (lab.subject.limits().clone(), shrunk.shape(), Vec::new());
    let wish = Shape { q_len: old.q_len.max(40), kv_len: old.kv_len.max(300), ..old };
    let shape = limits.fitted(wish, must_be_square(shrunk, shrunk, &limits));
    for attempt in 0..4 {
        let case = generate::regrown(&mut Dice::new(&Stream::Variant.bytes(0, attempt)), shrunk, shape);
        if let Some(case) = limits.admit_near(&generate::ordinary_values(&case, attempt as u32)) {
            failures.extend(if lab.has_time_for(&case) { lab.fails(&case)? } else { None });
        }
    }
    Ok(failures)
}

/// A failing case at another shape, in `count` ways. The first keeps the numbers in its options.
fn regrown(case: &Case, wish: Shape, limits: &Limits, count: u64) -> impl Iterator<Item = Case> {
    let shape = limits.fitted(wish, must_be_square(case, case, limits));
    (0..count).map(move |attempt| {
        let bytes = Stream::Resizing.bytes(1, attempt);
        generate::regrown(&mut Dice::new(if attempt == 0 { &[] } else { &bytes }), case, shape)
    })
}

/// Those, with ordinary values.
pub(super) fn ordinary_like(case: &Case, wish: Shape, limits: &Limits, count: u64) -> Vec<Case> {
    let ordinary =
        regrown(case, wish, limits, count).zip(0..).map(|(case, seed)| generate::ordinary_values(&case, seed));
    ordinary.filter_map(|case| limits.admit_near(&case)).collect()
}

/// Those, and then the same with the failing case's own values.
pub(super) fn like(case: &Case, wish: Shape, limits: &Limits, count: u64) -> Vec<Case> {
    let with_own = regrown(case, wish, limits, count).filter_map(|case| limits.admit_near(&case));
    ordinary_like(case, wish, limits, count).into_iter().chain(with_own).collect()
}

/// The shrunk case's failure at a larger shape, if it shows there with the same numbers in its options.
pub(super) fn grown(lab: &mut Lab, shrunk: &FailedCase, wish: Shape) -> Result<Option<FailedCase>> {
    for case in like(&shrunk.case, wish, &lab.subject.limits().clone(), 1) {
        if let Some(seen) = lab.fails(&case)? {
            return Ok(Some(seen));
        }
    }
    Ok(None)
}

/// The shrunk case, larger and with options added.
fn fresh_case(shrunk: &Case, route: &Route, attempt: u64, is_cautious: bool, ordinary: bool) -> Option<Case> {
    let (bytes, Route { limits, search, .. }) = (Stream::Evidence.bytes(0, attempt), route);
    // Once enough has been compiled, only its lengths, offsets and values change.
    let (dice, old, is_held) =
        (&mut Dice::new(&bytes), shrunk.shape(), !search.compiles_for.is_empty() && attempt >= COMPILES);
    let caution = if Feature::ManyBlocks.is_in(shrunk) { 100 } else { PERCENT_OF_SIZES_KEPT[usize::from(is_cautious)] };
    // Each size multiplies the cost, so around a large case few of them grow.
    let caution = if old.is_large() { caution.max(PERCENT_OF_SIZES_KEPT_IF_LARGE) } else { caution };
    let mut grow = |size: usize, steps: &[usize]| if dice.chance(caution) { size } else { size + dice.pick(steps) };
    let (kv_heads, group) = (grow(old.kv_heads, &[0, 1, 2]), grow(old.group(), &[0, 0, 0, 1]));
    let head_dim = grow(old.head_dim, &[7, 15, 16, 3]);
    let wish = Shape {
        batch: grow(old.batch, &[0, 1, 2]),
        q_heads: kv_heads * group,
        kv_heads,
        q_len: grow(old.q_len, &[2, 3, 5, 8, 12]),
        kv_len: grow(old.kv_len, &[5, 8, 11, 16, 23, 64, old.kv_len / 2 + 6]),
        head_dim,
        value_dim: if old.value_dim == old.head_dim { head_dim } else { grow(old.value_dim, &[7, 16]) },
    };
    let wish = if is_held { Shape { batch: wish.batch, q_len: wish.q_len, kv_len: wish.kv_len, ..old } } else { wish };
    let like = if is_held { shrunk.clone() } else { enriched(dice, shrunk, limits) };
    let shape = limits.fitted(wish, must_be_square(&like, shrunk, limits));
    let mut case = generate::regrown(dice, &like, shape.is_within_reach_of(old).then_some(shape)?);
    if is_held && search.compiles_for.contains(&Specialty::Window) {
        case.hold_locality(shrunk);
    }
    limits.admit_near(&if ordinary { generate::ordinary_values(&case, dice.seed()) } else { case })
}

fn must_be_square(like: &Case, shrunk: &Case, limits: &Limits) -> bool {
    like.is_positional() && limits.align == Align::Square && limits.folded(shrunk).next().is_none()
}

/// Adds options that tell one fault from another: a window separates an offset from causality, for one.
fn enriched(dice: &mut Dice, shrunk: &Case, limits: &Limits) -> Case {
    let mut case = if dice.chance(30) { shrunk.cast(dice.pick(&limits.dtypes)) } else { shrunk.clone() };
    let mut add = |it: Feature, percent| dice.chance(percent) && it.is_offered_by(limits) && !it.is_in(shrunk);
    let own_window = limits.windows != Windows::None;
    case.causal |= add(Feature::Causal, 20);
    let more = if shrunk.window == Window::OPEN { 0 } else { 25 };
    let (left, right) =
        (add(Feature::LeftWindow, 25 + more) && own_window, add(Feature::RightWindow, 12 + more) && own_window);
    let both = limits.windows.needs_both_sides() && (left || right);
    case.window.left = case.window.left.or((left || both).then_some(3));
    case.window.right = case.window.right.or((right || both).then_some(2));
    let (softcap, scale) = (add(Feature::Softcap, 12), add(Feature::Scale, 30));
    let (pad_left, pad_right) =
        (add(Feature::LeftPadding, 15) && limits.kv_start, add(Feature::RightPadding, 20) && limits.kv_end);
    // `regrown` reads only whether there is padding.
    case.sequences[0].kv_start += usize::from(pad_left);
    case.sequences[0].kv_end -= usize::from(pad_right);
    case.garbage = case.garbage.or(Some(Garbage::ORDINARY));
    if softcap || (case.softcap.is_some() && dice.chance(50)) {
        case.softcap = Some(dice.pick(&[1.5, 2.0, 5.0]));
    }
    if scale || (case.scale.is_some() && dice.chance(if case.scale == Some(0.0) { 30 } else { 70 })) {
        let sign = if case.effective_scale() <= 0.0 { -1.0 } else { 1.0 };
        let scale = sign * dice.pick(&[0.375, 0.0625, 0.75, 1.5, -0.375, 0.21875]);
        case.scale = Some(scale).filter(|&scale| limits.scales.allow(scale)).or(shrunk.scale);
    }
    case
}
