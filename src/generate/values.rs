//! Draws Q, K and V.
//!
//! Under random values one key in a thousand moves the output by less than
//! rounding does. So most cases get designed ones: exact scores, and a V that
//! reads the weights out or checks their sum.

use crate::case::{Case, Dtype, Pattern, Recipe, Shape, Tensor, power_of_two};
use crate::dice::{Dice, one_of};
use crate::limits::{Limits, Values};
use crate::options::Feature;

const PERCENT_LAST_COORDINATE: usize = 40;
/// Past this shift, rounding a score to 16 bits may reorder the weights.
const BLURRING_SHIFT: f32 = 100.0;
/// Just past where f32's exp overflows, and so still sharp in 16 bits.
const PAST_EXP: f32 = 92.0;
/// Among more keys than this, one that is lost or misplaced hides in the mean of the others.
const LONG: usize = 300;
const PERCENT_PAST_F16: usize = 14;
/// Where a case could overflow and V's sum is past this, V gives way and not Q.
const LARGE_SUM: f64 = 32_000.0;

/// Fills Q, K and V so that no intermediate can overflow.
pub(super) fn draw(dice: &mut Dice, limits: &Limits, case: &mut Case) {
    let (shape, scale) = (case.shape(), case.effective_scale() as f32);
    let (mut q, mut k) = scores(dice, shape, scale);
    let shift = match limits.values {
        Values::Any => one_of!(dice, 81 => 0.0, 5 => 12.0, 4 => PAST_EXP, 4 => 200.0, 6 => 60_000.0),
        Values::Ordinary => 0.0,
    };
    if shift != 0.0 && scale != 0.0 {
        (q, k) = shifted(q, k, shift * dice.sign() / scale, case);
    }
    let mut v = values(dice, shape, shift > BLURRING_SHIFT && case.out_dtype() != Dtype::F32);
    if case.out_dtype() == Dtype::F16 && Feature::PastF16.is_offered_by(limits) && dice.chance(PERCENT_PAST_F16) {
        match dice.between(0, 2) {
            0 => v.fill = Pattern::Normal { mean: 24_000.0 * dice.sign(), spread: 2000.0 },
            1 => v.fill = Pattern::Normal { mean: 0.0, spread: 12_000.0 },
            _ => {
                (q, k) = with_shared_coordinate(q, k, dice.pick(&[90_000.0, 262_144.0]) * dice.sign(), shape);
                // Codes may be turned into f16 before they are multiplied.
                v = if limits.kv_dtypes.is_empty() { v } else { values(dice, shape, true) };
            }
        }
    }
    if case.layout.paging().is_some_and(|paging| paging.share) {
        k.shared_rows = dice.between(0, shape.kv_len);
        v.shared_rows = k.shared_rows;
    }
    let fill = |tensor: &mut Tensor, recipe: &Recipe| *tensor = tensor.refilled(tensor.dims(), recipe.clone());
    case.inputs_mut().into_iter().zip([&q, &k, &v]).for_each(|(tensor, recipe)| fill(tensor, recipe));
    while limits.overflow(case).is_some() || limits.values.is_exceeded_by(case) {
        if f64::from(case.v.largest()) * shape.kv_len as f64 > LARGE_SUM && !Feature::PastF16.is_offered_by(limits) {
            v = v.smaller();
            fill(&mut case.v, &v);
        } else {
            q = q.times(0.5);
            fill(&mut case.q, &q);
        }
    }
}

/// The recipes of Q and K.
fn scores(dice: &mut Dice, shape: Shape, scale: f32) -> (Recipe, Recipe) {
    let (seed, root) = (dice.seed() * 4, (shape.head_dim as f32).sqrt());
    let (noise, divisor) = (Recipe::normal(1.0, seed + 1), if scale == 0.0 { 1.0 } else { scale.abs() });
    let both = |q: Pattern, k: Pattern| (Recipe::new(q, seed), Recipe::new(k, seed + 1));
    one_of!(dice,
        18 => (Recipe::constant(0.0), noise),
        if shape.kv_len > LONG { (shape.kv_len / 16).clamp(30, 200) } else { 0 } => with_a_needle(dice, shape, power_of_two(1.0 / divisor).copysign(scale), seed),
        34 => with_one_live_coordinate(dice, shape, power_of_two(1.0 / divisor), seed),
        16 => (Recipe::normal(1.0, seed), noise),
        // Scores of a set spread, whatever the scale.
        20 => (Recipe::normal(dice.pick(&[1.0, 0.25, 3.0]) / divisor / root, seed), noise),
        6 => {
            let mean = dice.pick(&[1.0, 3.0, 8.0]) / root.sqrt();
            both(Pattern::Normal { mean, spread: 0.5 }, Pattern::Normal { mean: mean * dice.sign(), spread: 0.5 })
        },
        6 => both(Pattern::Outliers { spread: 0.5 }, Pattern::Outliers { spread: 0.5 }),
    )
}

/// It is often the last, which a partial tile would lose.
fn with_one_live_coordinate(dice: &mut Dice, shape: Shape, gain: f32, seed: u32) -> (Recipe, Recipe) {
    let last = shape.head_dim - 1;
    let live = if dice.chance(PERCENT_LAST_COORDINATE) { last } else { dice.between(0, last) };
    let range = dice.pick(&[4.0, 2.0, 16.0, 64.0]);
    let step = power_of_two(range / shape.kv_len as f32);
    let keys = one_of!(dice,
        5 => Pattern::Steps { step: range / 8.0, levels: 4 },
        3 => Pattern::Ramp { start: -range / 2.0, step },
        2 => Pattern::Ramp { start: range / 2.0, step: -step },
    );
    let queries = dice.pick(&[Pattern::Constant { value: gain }, Pattern::Steps { step: gain / 2.0, levels: 3 }]);
    let zeros = Recipe::new(Pattern::Constant { value: 0.0 }, seed);
    (zeros.with_column(live, queries), Recipe::normal(1.0, seed + 1).with_column(live, keys))
}

/// A few keys outweigh all the others: the last, those just past a power of two, or any.
fn with_a_needle(dice: &mut Dice, shape: Shape, gain: f32, seed: u32) -> (Recipe, Recipe) {
    let (rows, last) = (dice.pick(&[6, 1, 40, 12]), shape.kv_len - 1);
    let first = one_of!(dice, 4 => shape.kv_len - rows, 3 => 1 << last.ilog2(), 3 => dice.between(0, last));
    let needle = Pattern::Spike { first, rows, value: 2.0 * (shape.kv_len.ilog2() + 2) as f32 };
    let zeros = Recipe::new(Pattern::Constant { value: 0.0 }, seed);
    (zeros.with_column(0, Pattern::Constant { value: gain }), Recipe::normal(1.0, seed + 1).with_column(0, needle))
}

/// Adds `product` to every `q . k` through a coordinate of its own, which softmax should not notice.
fn shifted(q: Recipe, k: Recipe, product: f32, case: &Case) -> (Recipe, Recipe) {
    let size = if case.out_dtype() == Dtype::F16 { product.abs().min(60_000.0) } else { product.abs() };
    with_shared_coordinate(q, k, size.copysign(product), case.shape())
}

fn with_shared_coordinate(q: Recipe, k: Recipe, product: f32, shape: Shape) -> (Recipe, Recipe) {
    let (column, size) = (q.columns.first().map_or(0, |(live, _)| live + 1) % shape.head_dim, product.abs());
    let constant = |value| Pattern::Constant { value };
    (q.with_column(column, constant(size.sqrt())), k.with_column(column, constant(size.sqrt().copysign(product))))
}

fn values(dice: &mut Dice, shape: Shape, has_blurred_scores: bool) -> Recipe {
    // Where rounding the scores may reorder the weights, only a V of one sign still tests anything.
    let mixed = if has_blurred_scores { 1 } else { 8 };
    let between_one_and_two = 1.0 + dice.between(0, 127) as f32 / 128.0;
    let pattern = one_of!(dice,
        4 * mixed => Pattern::Normal { mean: 0.0, spread: 1.0 },
        if shape.value_dim > 1 { 4 * mixed } else { 0 } => Pattern::OneHot { period: shape.value_dim },
        mixed => Pattern::Outliers { spread: 1.0 },
        if shape.kv_len > LONG { 3 * mixed } else { 0 } => Pattern::Ramp { start: -1.0, step: 3.0 / shape.kv_len as f32 },
        6 => Pattern::Constant { value: 1.0 },
        8 => Pattern::Constant { value: between_one_and_two },
        6 => Pattern::Normal { mean: 100.0, spread: 10.0 },
        4 => Pattern::Normal { mean: -8.0, spread: 1.0 },
    );
    Recipe::new(pattern, dice.seed() * 4 + 2)
}
