//! Draws Q, K and V.
//!
//! Under random values one key in a thousand moves the output by less than
//! rounding does. So most cases get designed ones: exact scores, and a V that
//! reads the weights out or checks their sum.

use super::Dice;
use super::frame::Frame;
use crate::case::{Case, Dtype, Garbage, KvLayout, Limits, Pattern, Recipe, Tensor, Values};

/// Keeps exp finite in f32 even without subtracting the maximum.
const ORDINARY_REACH: f64 = 60.0;
const GARBAGE: f64 = 1000.0;

/// A plain case with these values and this scale, whose intermediates cannot overflow.
pub(super) fn draw(dice: &mut Dice, limits: &Limits, frame: &Frame, scale: Option<f64>) -> Case {
    let shape = frame.shape;
    let actual = scale.unwrap_or(1.0 / (shape.head_dim as f64).sqrt()) as f32;
    let (mut q, mut k) = scores(dice, frame, actual);
    let shift = match limits.values {
        Values::Any => dice.weighted(&[(84, 0.0), (5, 12.0), (5, 200.0), (6, 60_000.0)]),
        Values::Ordinary => 0.0,
    };
    if shift != 0.0 && actual != 0.0 {
        (q, k) = shifted(q, k, shift * dice.sign() / actual, frame);
    }
    let mut v = values(dice, frame, shift > 100.0);
    if matches!(frame.layout.kv, KvLayout::Paged(paging) if paging.share) {
        k.shared_rows = dice.between(0, shape.kv_len);
        v.shared_rows = k.shared_rows;
    }
    let tensor = |dims, recipe: &Recipe| Tensor::from_recipe(dims, frame.dtype, recipe.clone());
    let mut case = Case::plain(tensor(shape.q_dims(), &q), tensor(shape.k_dims(), &k), tensor(shape.v_dims(), &v));
    case.scale = scale;
    while case.overflow().is_some() || (limits.values == Values::Ordinary && case.reach().score > ORDINARY_REACH) {
        if f64::from(case.v.largest()) * shape.kv_len as f64 > 32_000.0 {
            // One-hot values have no magnitude to lower.
            v = if v.fill.times(0.5) == v.fill { Recipe::normal(0.25, v.seed) } else { v.times(0.25) };
            case.v = tensor(shape.v_dims(), &v);
        } else {
            q = q.times(0.5);
            case.q = tensor(shape.q_dims(), &q);
        }
    }
    case
}

fn scores(dice: &mut Dice, frame: &Frame, scale: f32) -> (Recipe, Recipe) {
    let shape = frame.shape;
    let seed = dice.seed() * 4;
    let noise = Recipe::normal(1.0, seed + 1);
    let divisor = if scale == 0.0 { 1.0 } else { scale.abs() };
    match dice.weighted(&[(18, 0), (34, 1), (16, 2), (20, 3), (6, 4), (6, 5)]) {
        0 => (Recipe::constant(0.0), noise),
        // One live coordinate, often the last, which a partial tile would lose.
        1 => {
            let live = if dice.chance(40) { shape.head_dim - 1 } else { dice.between(0, shape.head_dim - 1) };
            let gain = power_of_two(1.0 / divisor);
            let range = dice.pick(&[4.0, 2.0, 16.0, 64.0]);
            let step = power_of_two(range / shape.kv_len as f32);
            let keys = dice.weighted(&[
                (5, Pattern::Steps { step: range / 8.0, levels: 4 }),
                (3, Pattern::Ramp { start: -range / 2.0, step }),
                (2, Pattern::Ramp { start: range / 2.0, step: -step }),
            ]);
            let queries =
                dice.pick(&[Pattern::Constant { value: gain }, Pattern::Steps { step: gain / 2.0, levels: 3 }]);
            (
                Recipe::new(Pattern::Constant { value: 0.0 }, seed).with_column(live, queries),
                noise.with_column(live, keys),
            )
        }
        2 => (Recipe::normal(1.0, seed), noise),
        // Scores of a set spread, whatever the scale.
        3 => (Recipe::normal(dice.pick(&[1.0, 0.25, 3.0]) / divisor / (shape.head_dim as f32).sqrt(), seed), noise),
        4 => {
            let mean = dice.pick(&[1.0, 3.0, 8.0]) / (shape.head_dim as f32).sqrt().sqrt();
            let normal = |mean| Pattern::Normal { mean, spread: 0.5 };
            (Recipe::new(normal(mean), seed), Recipe::new(normal(mean * dice.sign()), seed + 1))
        }
        _ => (
            Recipe::new(Pattern::Outliers { spread: 0.5 }, seed),
            Recipe::new(Pattern::Outliers { spread: 0.5 }, seed + 1),
        ),
    }
}

/// The power of two at or below `x`, from its bits, so that no maths library is involved.
fn power_of_two(x: f32) -> f32 {
    f32::from_bits(x.to_bits() & 0x7f80_0000)
}

/// Adds `product` to every `q . k` through a coordinate of its own, which softmax should not notice.
fn shifted(q: Recipe, k: Recipe, product: f32, frame: &Frame) -> (Recipe, Recipe) {
    let size = if frame.dtype == Dtype::F16 { product.abs().min(60_000.0) } else { product.abs() };
    let live = q.columns.first().map_or(0, |(column, _)| column + 1);
    let column = live % frame.shape.head_dim;
    let constant = |value| Pattern::Constant { value };
    (q.with_column(column, constant(size.sqrt())), k.with_column(column, constant(size.sqrt().copysign(product))))
}

fn values(dice: &mut Dice, frame: &Frame, blurred_scores: bool) -> Recipe {
    // Where rounding the scores may reorder the weights, only a V of one sign still tests anything.
    let mixed = if blurred_scores && frame.dtype != Dtype::F32 { 1 } else { 8 };
    let one_hot = if frame.shape.value_dim > 1 { 4 * mixed } else { 0 };
    let between_one_and_two = 1.0 + dice.between(0, 127) as f32 / 128.0;
    let pattern = dice.weighted(&[
        (4 * mixed, Pattern::Normal { mean: 0.0, spread: 1.0 }),
        (one_hot, Pattern::OneHot { period: frame.shape.value_dim }),
        (mixed, Pattern::Outliers { spread: 1.0 }),
        (6, Pattern::Constant { value: 1.0 }),
        (8, Pattern::Constant { value: between_one_and_two }),
        (6, Pattern::Normal { mean: 100.0, spread: 10.0 }),
        (4, Pattern::Normal { mean: -8.0, spread: 1.0 }),
    ]);
    Recipe::new(pattern, dice.seed() * 4 + 2)
}

pub(super) fn garbage(dice: &mut Dice, limits: &Limits, case: &Case) -> Garbage {
    if limits.nan_padding && dice.chance(35) {
        return Garbage::Nan;
    }
    let ceiling = if limits.values == Values::Ordinary { ORDINARY_REACH } else { GARBAGE };
    let gain = case.reach().query_sum * case.effective_scale().abs().max(1.0);
    let key = power_of_two((ceiling / gain.max(1.0)) as f32) / dice.pick(&[1.0, 1024.0, 64.0]);
    Garbage::Finite { key: key * dice.sign(), value: GARBAGE as f32 * dice.sign() }
}
