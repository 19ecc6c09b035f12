//! Candidates with plainer values.

use super::{Candidates, Failing};
use crate::case::{BATCH, COLUMN, Case, Garbage, HEAD, Limits, ROW, Recipe, Tensor};

/// The failing row's scores from a single coordinate, in the smallest head size allowed.
pub(super) fn one_coordinate<'a>(best: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    let (case, shape) = (&best.case, best.case.shape());
    let query = case.q.row(best.focus[BATCH], best.focus[HEAD], best.focus[ROW]);
    let head_dim = limits.head_dims.smallest();
    let value_dim = limits.value_dims.as_ref().map_or(head_dim, |dims| dims.smallest());
    let gain = if case.scale.is_none() { (head_dim as f32 / shape.head_dim as f32).sqrt() } else { 1.0 };
    let projected = move || {
        case.with(|small| {
            let dot =
                |[b, h, key, _]: [usize; 4]| query.iter().zip(case.k.row(b, h, key)).map(|(q, k)| q * k).sum::<f32>();
            let dims = |tensor: &Tensor, width| [tensor.dims()[BATCH], tensor.dims()[HEAD], tensor.dims()[ROW], width];
            small.q = case.q.rebuilt(dims(&case.q, head_dim), |index| f32::from(index[COLUMN] == 0));
            small.k = case
                .k
                .rebuilt(dims(&case.k, head_dim), |index| if index[COLUMN] == 0 { gain * dot(index) } else { 0.0 });
            let from_focus = |tensor: &Tensor| {
                tensor.rebuilt(dims(tensor, value_dim), |[b, h, row, c]| {
                    tensor.at([b, h, row, (c + best.focus[COLUMN]) % shape.value_dim])
                })
            };
            (small.v, small.d_out) = (from_focus(&case.v), case.d_out.as_ref().map(from_focus));
        })
    };
    Box::new(std::iter::once_with(projected))
}

/// Keeps the leading `bits` of the fraction.
fn rounded(x: f32, bits: u32) -> f32 {
    let half = 1 << (22 - bits);
    f32::from_bits(x.to_bits().wrapping_add(half) & !(2 * half - 1))
}

fn plainer(tensor: &Tensor) -> impl Iterator<Item = Tensor> {
    let (dims, count) = (tensor.dims(), tensor.values().len());
    let constants = [0.0, 1.0].into_iter().map(move |value| tensor.refilled(dims, Recipe::constant(value)));
    let roundings: [fn(f32) -> f32; 5] = [
        |x| if x.is_finite() { x.signum() * f32::from(x != 0.0) } else { x },
        |x| rounded(x, 0),
        |x| x.round() + 0.0,
        |x| rounded(x, 2),
        |x| rounded(x, 6),
    ];
    // Halves, quarters and so on, down to single elements in a small tensor.
    let parts = (1..6).map(|level| 1usize << level).take_while(move |parts| parts / 2 < count);
    let zeroed = parts.flat_map(move |parts| {
        (0..parts).map(move |part| {
            let (zeros, mut position) = (count * part / parts..count * (part + 1) / parts, 0..);
            tensor.rebuilt(dims, |index| {
                if position.next().is_some_and(|at| zeros.contains(&at)) { 0.0 } else { tensor.at(index) }
            })
        })
    });
    constants.chain(roundings.into_iter().map(|round| tensor.map(round))).chain(zeroed)
}

pub(super) fn simpler<'a>(best: &'a Failing, _: &'a Limits) -> Candidates<'a> {
    let case = &best.case;
    let tensors = (0..3).flat_map(move |input| {
        plainer(case.inputs()[input]).map(move |tensor| case.with(|case| *case.inputs_mut()[input] = tensor))
    });
    let optional: [fn(&mut Case) -> &mut Option<Tensor>; 4] =
        [|case| &mut case.d_out, |case| &mut case.bias, |case| &mut case.alibi_slopes, |case| &mut case.sinks];
    let tensors = tensors.chain(optional.into_iter().flat_map(move |field| {
        let plain = field(&mut case.clone()).iter().flat_map(plainer).collect::<Vec<_>>();
        plain.into_iter().map(move |tensor| case.with(|case| *field(case) = Some(tensor)))
    }));
    let nicer = |x: Option<f64>| {
        x.into_iter().flat_map(|x| [1.0, 2.0, 0.5, -1.0, rounded(x as f32, 0).into(), rounded(x as f32, 3).into()])
    };
    let scales = nicer(case.scale).map(|scale| case.with(|case| case.scale = Some(scale)));
    let caps = nicer(case.softcap).filter(|&cap| cap > 0.0).map(|cap| case.with(|case| case.softcap = Some(cap)));
    let garbage = case.garbage.into_iter().flat_map(|_| {
        [None, Some(Garbage::Finite { key: 0.0, value: 1.0 }), Some(Garbage::Finite { key: 0.0, value: 1024.0 })]
    });
    let garbage = garbage.map(|garbage| case.with(|case| case.garbage = garbage));
    let shown = case
        .mask
        .iter()
        .flat_map(|mask| plainer(&mask.map(|x| 1.0 - x)).map(|hidden| hidden.map(|x| 1.0 - x)).collect::<Vec<_>>());
    let masks = shown.map(|mask| case.with(|case: &mut Case| case.mask = Some(mask)));
    Box::new(scales.chain(caps).chain(garbage).chain(tensors).chain(masks))
}
