//! Gathers fresh, larger cases that fail as a shrunk one does.

use super::{Lab, Seen};
use crate::case::{Align, Case, Feature, Garbage, Limits, Shape, Specialty, Window, Windows};
use crate::generate::{self, Dice};
use anyhow::Result;

/// How many of the fresh cases may each make a back end compile.
const COMPILES: u64 = 6;

pub(super) struct Evidence {
    pub failing: Vec<Seen>,
    /// Failures that do not depend on the shrunk case's options.
    pub others: Vec<Seen>,
    pub passing: Vec<Case>,
    /// For each failing case, whether its values were ordinary ones.
    pub ordinary: Vec<bool>,
}

/// The options of a shrunk case. Shrinking would have dropped any that the failure could do without.
pub fn essentials(shrunk: &Case, limits: &Limits) -> Vec<Feature> {
    use Feature::*;
    let options = [
        NanPadding,
        FarOffsets,
        Strided,
        Bias,
        Alibi,
        Sinks,
        Gqa,
        Softcap,
        LeftWindow,
        RightWindow,
        LeftPadding,
        RightPadding,
        Mask,
        Causal,
        Scale,
    ];
    options.into_iter().filter(|feature| feature.is_in(shrunk) && limits.without(shrunk, *feature).is_some()).collect()
}

pub(super) fn gather(lab: &mut Lab, shrunk: &Seen) -> Result<Evidence> {
    let (wanted, tries) = if lab.is_costly() || Feature::ManyBlocks.is_in(&shrunk.case) { (2, 6) } else { (16, 120) };
    let limits = lab.subject.limits().clone();
    let essentials = essentials(&shrunk.case, &limits);
    let mut evidence = Evidence { failing: Vec::new(), others: Vec::new(), passing: Vec::new(), ordinary: Vec::new() };
    for attempt in 0..tries {
        if evidence.failing.len().max(evidence.others.len() / 2) >= wanted || !lab.has_time() {
            break;
        }
        let bytes = generate::stream(0, 4, attempt);
        let mut dice = Dice::new(&bytes);
        // While little fails, more is kept as it was, the values last of all.
        let caution = if evidence.failing.len() * 6 < attempt as usize { 55 } else { 15 };
        let ordinary = caution < 50 || attempt % 2 == 0;
        let is_held = !limits.compiles_for.is_empty() && attempt >= COMPILES;
        let Some(case) = variant(&mut dice, &shrunk.case, &limits, caution, ordinary, is_held) else { continue };
        let Some(seen) = lab.fails(&case)? else {
            evidence.passing.push(case);
            continue;
        };
        // If it fails even without what the shrunk case needs, it may show some other fault.
        let control = essentials.iter().fold(case, |case, &feature| limits.without(&case, feature).unwrap_or(case));
        if !essentials.is_empty() && lab.fails(&control)?.is_some() {
            evidence.others.push(seen);
            continue;
        }
        evidence.ordinary.push(ordinary);
        evidence.failing.push(seen);
    }
    Ok(evidence)
}

/// Failures of the shrunk case's kind that span several tiles. Within one tile, an edge that is
/// rounded to the tile cannot be told from one that is ignored.
pub(super) fn long_failures(lab: &mut Lab, shrunk: &Case) -> Result<Vec<Seen>> {
    let (limits, old, mut failures) = (lab.subject.limits().clone(), shrunk.shape(), Vec::new());
    let wish = Shape { q_len: old.q_len.max(40), kv_len: old.kv_len.max(300), ..old };
    let square = must_be_square(shrunk, shrunk, &limits);
    let shape = generate::fitted(wish, &limits, square);
    for attempt in 0..4 {
        let case = generate::regrown(&mut Dice::new(&generate::stream(0, 7, attempt)), shrunk, shape);
        if let Some(case) =
            limits.admit_near(&generate::ordinary_values(&case, attempt as u32)).filter(|_| lab.has_time())
        {
            failures.extend(lab.fails(&case)?);
        }
    }
    Ok(failures)
}

/// The shrunk case, larger and with options added. Each size stays as it is with a chance of `caution` percent.
/// If `is_held`, only its lengths, offsets and values change.
fn variant(
    dice: &mut Dice,
    shrunk: &Case,
    limits: &Limits,
    caution: usize,
    ordinary: bool,
    is_held: bool,
) -> Option<Case> {
    let (old, caution) = (shrunk.shape(), if Feature::ManyBlocks.is_in(shrunk) { 100 } else { caution });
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
    let square = must_be_square(&like, shrunk, limits);
    let mut case = generate::regrown(dice, &like, generate::fitted(wish, limits, square));
    if is_held && limits.compiles_for.contains(&Specialty::Window) {
        case.window = shrunk.window;
    }
    limits.admit_near(&if ordinary { generate::ordinary_values(&case, dice.seed()) } else { case })
}

fn must_be_square(like: &Case, shrunk: &Case, limits: &Limits) -> bool {
    like.is_positional() && limits.align == Align::Square && limits.folded(shrunk).is_empty()
}

/// Adds options that tell one fault from another: a window separates an offset from causality, for one.
fn enriched(dice: &mut Dice, shrunk: &Case, limits: &Limits) -> Case {
    let mut case = if dice.chance(30) { shrunk.cast(dice.pick(&limits.dtypes)) } else { shrunk.clone() };
    let mut add = |feature: Feature, percent: usize| {
        dice.chance(percent) && feature.is_offered_by(limits) && !feature.is_in(shrunk)
    };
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
    if pad_left {
        case.sequences[0].kv_start = 1;
    }
    if pad_right {
        case.sequences[0].kv_end -= 1;
    }
    case.garbage = case.garbage.or(Some(Garbage::Finite { key: 0.125, value: 8.0 }));
    if softcap || (case.softcap.is_some() && dice.chance(50)) {
        case.softcap = Some(dice.pick(&[1.5, 2.0, 5.0]));
    }
    if scale || (case.scale.is_some() && dice.chance(if case.scale == Some(0.0) { 30 } else { 70 })) {
        case.scale = Some(
            dice.pick(&[0.375, 0.0625, 0.75, 1.5, -0.375, 0.21875])
                * if case.effective_scale() <= 0.0 { -1.0 } else { 1.0 },
        );
        case.scale = case.scale.filter(|&scale| limits.scales.allow(scale)).or(shrunk.scale);
    }
    case
}
