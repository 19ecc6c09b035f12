//! Draws cases that resemble a given one: its options, at another shape and with other numbers.

use super::Dice;
use crate::case::{Case, Dtype, Feature, Garbage, Lengths, Limits, Pattern, Recipe, Sequence, Shape, Sizes, Tensor};

/// The allowed shape that is nearest to `wish`.
pub fn fitted(wish: Shape, limits: &Limits, square: bool) -> Shape {
    let group = limits.feasible_groups().nearest(wish.group());
    let q_heads = limits.q_heads.intersect(&Sizes::multiples_of(group)).nearest(wish.kv_heads * group);
    let head_dim = limits.head_dims.nearest(wish.head_dim);
    let kv_len = limits.kv_lens.nearest(wish.kv_len);
    let q_len = match limits.lengths {
        _ if square => kv_len,
        Lengths::Equal => kv_len,
        Lengths::QAtMostKv => limits.q_lens.nearest(wish.q_len.min(kv_len)),
        Lengths::Any => limits.q_lens.nearest(wish.q_len),
    };
    let value_dim = limits.value_dims.as_ref().map_or(head_dim, |dims| dims.nearest(wish.value_dim));
    Shape {
        batch: limits.batches.nearest(wish.batch),
        q_heads,
        kv_heads: q_heads / group,
        q_len,
        kv_len,
        head_dim,
        value_dim,
    }
}

/// Values like a real model's, under which every visible key gets a weight of its own.
pub fn ordinary_values(case: &Case, seed: u32) -> Case {
    let (shape, scale, dtype) = (case.shape(), case.effective_scale().abs(), case.dtype());
    let spread = if scale == 0.0 { 1.0 } else { (1.2 / scale / (shape.head_dim as f64).sqrt()).min(30.0) };
    let ordinary = case.with(|case| {
        case.q = case.q.refilled(shape.q_dims(), Recipe::normal(spread as f32, seed.wrapping_mul(4)));
        case.k = case.k.refilled(shape.k_dims(), Recipe::normal(1.0, seed.wrapping_mul(4) + 1));
        case.v = case.v.refilled(shape.v_dims(), Recipe::normal(1.0, seed.wrapping_mul(4) + 2));
        let ordinary = |tensor: &mut Tensor, mean: f32| {
            let fresh = tensor
                .refilled(tensor.dims(), Recipe::new(Pattern::Normal { mean, spread: 1.0 }, seed.wrapping_mul(4) + 3));
            *tensor = tensor.rebuilt(tensor.dims(), |index| {
                if tensor.at(index).is_finite() { dtype.round(fresh.at(index)) } else { f32::NEG_INFINITY }
            });
        };
        [&mut case.bias, &mut case.d_out].into_iter().flatten().for_each(|tensor| ordinary(tensor, 0.0));
        case.sinks.iter_mut().for_each(|sinks| ordinary(sinks, (shape.kv_len as f32).ln()));
        if let Some(Garbage::Finite { .. }) = case.garbage {
            case.garbage = Some(Garbage::Finite { key: 0.125, value: 8.0 });
        }
    });
    if case.has_silent_empty_rows() { ordinary.with_silent_empty_rows() } else { ordinary }
}

/// `like` at another shape. Its values repeat to fill it; each option stays on or off, and may get a new number.
pub fn regrown(dice: &mut Dice, like: &Case, shape: Shape) -> Case {
    let repeated = |tensor: &Tensor, dims| {
        tensor.rebuilt(dims, |index| tensor.at(std::array::from_fn(|axis| index[axis] % tensor.dims()[axis])))
    };
    let (q_len, kv_len) = (shape.q_len, shape.kv_len);
    let has = |feature: Feature| feature.is_in(like);
    let mut case = like.with(|case| {
        (case.q, case.k, case.v) =
            (repeated(&like.q, shape.q_dims()), repeated(&like.k, shape.k_dims()), repeated(&like.v, shape.v_dims()));
    });
    let per_head = case.per_head_dims();
    // An axis along which the bias may have been broadcast stays so half the time.
    let bias_dims = |bias: &Tensor, dice: &mut Dice| {
        std::array::from_fn(|axis| {
            if axis < 3 && bias.dims()[axis] == 1 && dice.chance(40) { 1 } else { shape.score_dims()[axis] }
        })
    };
    case.bias = like.bias.as_ref().map(|bias| repeated(bias, bias_dims(bias, dice)));
    case.alibi_slopes =
        like.alibi_slopes.as_ref().map(|slopes| slopes.rebuilt(per_head, |[_, head, ..]| 0.5 / (1 + head % 7) as f32));
    case.sinks = like.sinks.as_ref().map(|sinks| repeated(sinks, per_head));
    case.d_out = like.d_out.as_ref().map(|d_out| repeated(d_out, shape.out_dims()));
    for side in [&mut case.window.left, &mut case.window.right].into_iter().flatten() {
        if dice.chance(60) {
            *side = dice.between(0, if kv_len > 3 { kv_len / 2 } else { 2 }) as i64;
        }
    }
    let old_kv_len = like.shape().kv_len;
    let draw = |b: usize| {
        let (old, mut new) = (like.sequences[b % like.sequences.len()], Sequence::whole(q_len, kv_len));
        if old.q_len == 0 {
            new.q_len = 0;
        } else if has(Feature::RaggedQueries) && b > 0 {
            new.q_len = dice.between(1, q_len);
        }
        if has(Feature::RightPadding) {
            new.kv_end -=
                if dice.chance(30) { old_kv_len - old.kv_end } else { dice.between(usize::from(b == 0), kv_len / 2) }
                    .min(kv_len);
        }
        if has(Feature::LeftPadding) {
            new.kv_start =
                if dice.chance(30) { old.kv_start } else { dice.between(usize::from(b == 0), new.kv_end / 2) }
                    .min(new.kv_end);
        }
        let bottom_right = new.kv_end as i64 - new.q_len as i64;
        new.q_offset = match dice.between(0, 5) {
            0 => old.q_offset,
            1 => bottom_right + old.q_offset - (old.kv_end as i64 - old.q_len as i64),
            _ if old.q_offset < 0 => dice.signed(-(q_len as i64 / 2).max(1), -1),
            2 => bottom_right,
            3 => dice.signed(-1, kv_len as i64 + 1),
            _ => dice.signed(0, kv_len as i64 - 1),
        };
        new
    };
    case.sequences = (0..shape.batch).map(draw).collect();
    let blocks = Recipe::new(Pattern::Blocks { size: 1, density: 0.6 }, dice.seed());
    case.mask = like.mask.as_ref().map(|_| Tensor::from_recipe(shape.mask_dims(), Dtype::F32, blocks));
    if like.has_silent_empty_rows() { case.with_silent_empty_rows() } else { case }
}
