//! A tensor that is added to the scores after the softcap.

use super::addend::{Addend, AddendRule};
use super::expanded;
use super::terms::*;
use crate::limits::Values;

const PERCENT_BIASED: usize = 30;
/// For each axis. One value for all keys changes only the log-sum-exp, so that is rare.
const PERCENT_BROADCAST: [usize; 4] = [35, 35, 25, 3];
const PERCENT_F32: usize = 50;
const PERCENT_FINITE_MASK: usize = 35;
const PERCENT_ONLY_MASK: usize = 50;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::Bias, Form::Tensor, &["attn_bias"])],
    draw: &[(Stage::Modifiers, choose), (Stage::Addends, fill)],
    regrow: Some(|_, _, case| show_a_key_to_each_row(case, true)),
    validate: None,
    refusal: Some(refusal),
    restore: Some(restore),
    lower: None,
    complexity: None,
    simpler: &[],
    shown: |case| Vec::from_iter(case.bias.as_ref().map(|bias| format!("{} bias {:?}", bias.dtype(), bias.dims()))),
    script: &[(Feature::Bias, |_| "visible &= bias > -np.inf\nscores += bias".into())],
    rules: || [Addend::Bias.rules(), Rank::OfAnAddend.of([AddendRule::BiasOfFirstSequence])].concat(),
};

pub const TENSOR: TensorDefinition = TensorDefinition {
    field: Field::Optional(|case| &case.bias, |case| &mut case.bias),
    axes: [Along::Batch, Along::QHeads, Along::Queries, Along::Keys],
    broadcast: &[BATCH, HEAD, ROW, COLUMN],
    holds: Holds::Scores,
    placement: Placement::Whole,
    is_addend: true,
    ordinary_mean: Some(|_| 0.0),
};

pub const BIAS: FeatureDefinition = FeatureDefinition {
    phrase: "a bias",
    is_in: |case| case.bias.is_some(),
    intake: Intake::Keyword(Keyword::Bias),
    remove: Some(|case| case.bias = None),
    roles: &[Counted, Essential, EMPTIES, Blames(Cause::Bias)],
};
pub const HIDING: FeatureDefinition = FeatureDefinition {
    phrase: "-inf in the bias",
    is_in: |case| case.bias.as_ref().is_some_and(|bias| bias.largest() == f32::INFINITY),
    intake: Intake::Declared(|limits| limits.bias.is_some_and(|bias| bias.infinite)),
    remove: Some(|case| case.bias = case.bias.as_ref().map(|bias| bias.map(|x| if x.is_finite() { x } else { 0.0 }))),
    roles: &[Counted, Refines(Feature::Bias), EMPTIES, RuledOutBy("finite_bias=True"), Blames(Cause::Bias)],
};
pub const FINITE_MASK: FeatureDefinition = FeatureDefinition {
    phrase: "a mask of large negative numbers in the bias",
    is_in: |case| case.bias.iter().flat_map(Tensor::values).any(|&x| is_finite_mask(x)),
    intake: Intake::Follows(|limits| limits.bias.is_some()),
    remove: Some(|case| case.bias = case.bias.as_ref().map(|it| it.map(|x| if is_finite_mask(x) { 0.0 } else { x }))),
    roles: &[Counted, Refines(Feature::Bias), Blames(Cause::Bias)],
};

fn is_finite_mask(x: f32) -> bool {
    x <= crate::case::HIDING && x.is_finite()
}

fn choose(draw: &mut Draw, case: &mut Case) {
    case.bias = draw.limits.bias.filter(|_| draw.chance(PERCENT_BIASED)).map(|taken| {
        let (dice, full) = (&mut *draw.dice, case.shape().score_dims());
        let dims = [0, 1, 2, 3].map(|i| if taken.broadcast && dice.chance(PERCENT_BROADCAST[i]) { 1 } else { full[i] });
        let is_f32 = taken.dtypes == BiasDtypes::F32 || (taken.dtypes == BiasDtypes::Any && dice.chance(PERCENT_F32));
        Tensor::outline(dims, if is_f32 { Dtype::F32 } else { case.out_dtype() }).stored_as(expanded::choose(draw))
    });
}

fn fill(draw: &mut Draw, case: &mut Case) {
    let (Some(outline), dice) = (&draw.outline.bias, &mut *draw.dice) else { return };
    let density = dice.pick(&[0.25, 0.05, 0.7]);
    let pattern = one_of!(dice,
        4 => Pattern::Normal { mean: 0.0, spread: 1.0 },
        2 => Pattern::Steps { step: 0.5, levels: 6 },
        1 => Pattern::Normal { mean: -20.0, spread: 4.0 },
        // Every score is then past the range of f32's exp, as is the log-sum-exp.
        if draw.limits.values == Values::Any { 1 } else { 0 } => Pattern::Normal { mean: -98.0, spread: 1.0 },
        if Feature::HidingBias.is_offered_by(draw.limits) { 4 } else { 0 } => Pattern::Holes { spread: 1.0, density },
    );
    case.bias = Some(outline.refilled(outline.dims(), Recipe::new(pattern, dice.seed())));
    if dice.chance(PERCENT_FINITE_MASK) {
        let stands_alone = !draw.search.compiles() && dice.chance(PERCENT_ONLY_MASK);
        add_finite_mask(dice, case);
        if stands_alone {
            hide_no_other_way(case, draw.limits);
        }
        show_a_key_to_each_row(case, draw.limits.is_fused);
    }
}

/// Models hide keys with a number in place of -inf: for left padding, for right padding, for causality, anywhere, or for
/// left padding and causality at once, which leaves a padded row nothing else.
fn add_finite_mask(dice: &mut Dice, case: &mut Case) {
    let (Some(bias), kv_len) = (&case.bias, case.shape().kv_len) else { return };
    let value = dice.pick(&[bias.dtype().lowest(), bias.dtype().lowest(), -1e9, -1e4]).max(bias.dtype().lowest());
    let (edge, seed) = (one_of!(dice, 1 => dice.between(1, kv_len - 1), 1 => kv_len - 1), u64::from(dice.seed()));
    let (form, is_mask_alone) = (one_of!(dice, 4 => 0, 2 => 1, 2 => 2, 2 => 3, 4 => 4), dice.chance(60));
    let hides = |[b, _, row, key]: Dims| match form {
        0 => key < edge / (1 + b % 2),
        1 => key >= edge,
        2 => key > row,
        3 => mix(mix(seed + row as u64) ^ key as u64).is_multiple_of(2),
        _ => key < edge || key > row,
    };
    let shown = |at| if is_mask_alone { 0.0 } else { bias.at(at) };
    case.bias = Some(bias.rebuilt(bias.dims(), |at| if hides(at) { value } else { shown(at) }));
}

/// A caller that builds such a mask passes no causal flag, window or lengths beside it.
fn hide_no_other_way(case: &mut Case, limits: &Limits) {
    for feature in [Feature::Mask, Feature::Window, Feature::Causal, Feature::LeftPadding, Feature::RightPadding] {
        let plainer = feature.is_in(case).then(|| limits.without(case, feature)).flatten();
        if let Some(plainer) = plainer.filter(|plainer| plainer.shape() == case.shape()) {
            *case = plainer;
        }
    }
}

/// A row that saw only such keys would have no right answer.
pub fn show_a_key_to_each_row(case: &mut Case, is_fused: bool) {
    let Some(bias) = &case.bias else { return };
    let own = |index: Dims| {
        std::array::from_fn(|axis| if bias.storage.expanded[axis] { 0 } else { index[axis].min(bias.dims()[axis] - 1) })
    };
    let spared: std::collections::HashSet<Dims> = case.rows_of_deep_keys(is_fused).map(own).collect();
    if !spared.is_empty() {
        case.bias = Some(bias.rebuilt(bias.dims(), |at| if spared.contains(&own(at)) { 0.0 } else { bias.at(at) }));
    }
}

fn refusal(case: &Case, limits: &Limits) -> Option<String> {
    let (bias, dtype) = (case.bias.as_ref()?, case.out_dtype());
    let must_convert = limits.bias?.dtypes == BiasDtypes::Input && bias.dtype() != dtype;
    (must_convert && bias.values().iter().any(|&x| dtype.round(x) != x))
        .then(|| format!("takes a bias only in {dtype}"))
}

fn restore(case: &mut Case, limits: &Limits) {
    let (Some(bias), Some(taken)) = (&case.bias, limits.bias) else { return };
    let dtype = match taken.dtypes {
        BiasDtypes::Input => case.out_dtype(),
        BiasDtypes::Any if bias.dtype() == case.out_dtype() => bias.dtype(),
        _ => Dtype::F32,
    };
    let bias = if taken.broadcast { bias.clone() } else { bias.broadcast_to(case.shape().score_dims()) };
    case.bias = Some(if dtype == bias.dtype() {
        bias
    } else {
        Tensor::new(bias.dims(), dtype, bias.values().to_vec()).stored_as(bias.storage)
    });
}
