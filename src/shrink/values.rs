//! Candidates with plainer values.

use super::{Candidates, Failing};
use crate::case::{BATCH, COLUMN, Dims, HEAD, ROW, Recipe, Tensor, with_fraction_bits};
use crate::limits::Limits;
use crate::options::{Along, Holds, Input, Pass};
use itertools::{Either, Itertools};

/// The failing row's scores from a single coordinate, in the smallest head size allowed.
pub(super) fn one_coordinate<'a>(best: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    let (case, shape) = (&best.case, best.case.shape());
    let query = case.q.row(best.focus[BATCH], best.focus[HEAD], best.focus[ROW]);
    let head_dim = limits.head_dims.smallest();
    let value_dim = limits.value_dims.as_ref().map_or(head_dim, |dims| dims.smallest());
    let gain = if case.scale.is_none() { (head_dim as f32 / shape.head_dim as f32).sqrt() } else { 1.0 };
    let dot = |[b, h, key, _]: Dims| query.iter().zip(case.k.row(b, h, key)).map(|(q, k)| q * k).sum::<f32>();
    let dims = |tensor: &Tensor, width| [tensor.dims()[BATCH], tensor.dims()[HEAD], tensor.dims()[ROW], width];
    let from_focus = |[b, h, row, column]: Dims| [b, h, row, (column + best.focus[COLUMN]) % shape.value_dim];
    let projected = case.with_tensors(|input, own| match input {
        Input::Q => Some(own.rebuilt(dims(own, head_dim), |at| f32::from(at[COLUMN] == 0))),
        Input::K => Some(own.rebuilt(dims(own, head_dim), |at| if at[COLUMN] == 0 { gain * dot(at) } else { 0.0 })),
        _ if input.definition().axes[COLUMN] != Along::ValueDim => None,
        _ => Some(own.rebuilt(dims(own, value_dim), |at| own.at(from_focus(at)))),
    });
    Box::new(std::iter::once(projected))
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
    let parts = (1..if count > 1 << 10 { 3 } else { 6 })
        .map(|level| 1usize << level)
        .take_while(move |parts| parts / 2 < count);
    let runs =
        parts.flat_map(move |parts| (0..parts).map(move |part| count * part / parts..count * (part + 1) / parts));
    let zeroed = runs.map(move |zeros| {
        let mut is_zero = (0..count).map(|position| zeros.contains(&position));
        tensor.rebuilt(dims, |index| if is_zero.next() == Some(true) { 0.0 } else { tensor.at(index) })
    });
    constants.chain(roundings.into_iter().map(|round| tensor.map(round))).chain(zeroed)
}

pub(super) fn simpler<'a>(Failing { case, .. }: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    // An optional tensor's values matter less the later it is applied, so those go from the last back.
    let optional = case.tensors().rev().filter(|(input, _)| input.is_optional());
    let in_turn = case.tensors().filter(|(input, _)| !input.is_optional()).chain(optional);
    let choices = |input: Input, own| match input.definition().holds {
        Holds::Truths => Either::Left(plainer(&inverted(own)).map(|it| inverted(&it)).collect_vec().into_iter()),
        _ => Either::Right(plainer(own)),
    };
    let with = move |input, tensor| case.with(|case| case.set_tensor(input, tensor));
    let tensors = in_turn.flat_map(move |(input, own)| choices(input, own).map(move |tensor| with(input, tensor)));
    Box::new(super::options::offered(Pass::Values, case, limits).chain(tensors))
}

fn inverted(mask: &Tensor) -> Tensor {
    mask.map(|shown| 1.0 - shown)
}
