//! Candidates with plainer values.

use super::{Candidates, Failing};
use crate::case::{BATCH, COLUMN, HEAD, ROW, Recipe, Tensor, with_fraction_bits};
use crate::limits::Limits;
use crate::options::{Holds, Pass};
use itertools::Itertools;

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

fn plainer(tensor: &Tensor) -> impl Iterator<Item = Tensor> {
    let (dims, count) = (tensor.dims(), tensor.values().len());
    let constants = [0.0, 1.0].into_iter().map(move |value| tensor.refilled(dims, Recipe::constant(value)));
    let roundings: [fn(f32) -> f32; 5] = [
        |x| if x.is_finite() { x.signum() * f32::from(x != 0.0) } else { x },
        |x| with_fraction_bits(x, 0),
        |x| x.round() + 0.0,
        |x| with_fraction_bits(x, 2),
        |x| with_fraction_bits(x, 6),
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

pub(super) fn simpler<'a>(Failing { case, .. }: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    // An optional tensor's values matter less the later it is applied, so those go from the last back.
    let optional = case.tensors().rev().filter(|(input, _)| input.is_optional());
    let tensors =
        case.tensors().filter(|(input, _)| !input.is_optional()).chain(optional).flat_map(move |(input, own)| {
            let choices: Box<dyn Iterator<Item = Tensor>> = match input.definition().holds {
                Holds::Truths => {
                    Box::new(plainer(&inverted(own)).map(|hidden| inverted(&hidden)).collect_vec().into_iter())
                }
                _ => Box::new(plainer(own)),
            };
            choices.map(move |tensor| case.with(|case| case.set_tensor(input, tensor)))
        });
    Box::new(super::options::offered(Pass::Values, case, limits).chain(tensors))
}

fn inverted(mask: &Tensor) -> Tensor {
    mask.map(|shown| 1.0 - shown)
}
