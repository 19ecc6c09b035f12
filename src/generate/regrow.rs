//! Draws cases that resemble a given one: its options, at another shape and with other numbers.

use crate::case::{COLUMN, Case, Garbage, HIDING, Pattern, Recipe, Shape};
use crate::dice::Dice;
use crate::options::{Input, OPTIONS};

/// An axis of size 1 may have been broadcast. This often, it stays so.
const PERCENT_STILL_BROADCAST: usize = 40;
/// The spread of ordinary scores, and the most that Q is spread to get it.
const SPREAD_OF_SCORES: f64 = 1.2;
const WIDEST_Q: f64 = 30.0;

/// Values like a real model's, under which every visible key gets a weight of its own.
pub fn ordinary_values(case: &Case, seed: u32) -> Case {
    let (shape, scale, seed) = (case.shape(), case.effective_scale().abs(), seed.wrapping_mul(4));
    let of_q =
        if scale == 0.0 { 1.0 } else { (SPREAD_OF_SCORES / scale / (shape.head_dim as f64).sqrt()).min(WIDEST_Q) };
    let mut ordinary = case.with_tensors(|input, own| match input {
        Input::Q => Some(own.refilled(own.dims(), Recipe::normal(of_q as f32, seed))),
        Input::K | Input::V => Some(own.refilled(own.dims(), Recipe::normal(1.0, seed + input as u32))),
        _ => {
            let pattern = Pattern::Normal { mean: input.definition().ordinary_mean?(shape), spread: 1.0 };
            let fresh = own.refilled(own.dims(), Recipe::new(pattern, seed + 3));
            let hides = |index| input.definition().is_addend && own.at(index) <= HIDING;
            Some(
                own.rebuilt(own.dims(), |at| if hides(at) { own.at(at) } else { case.out_dtype().round(fresh.at(at)) }),
            )
        }
    });
    if let Some(Garbage::Finite { .. }) = case.garbage {
        ordinary.garbage = Some(Garbage::ORDINARY);
    }
    ordinary.silence_empty_rows_like(case);
    ordinary
}

/// `like` at another shape. Its values repeat to fill it; each option stays on or off, and may get a new number.
pub fn regrown(dice: &mut Dice, like: &Case, shape: Shape) -> Case {
    let mut case = like.with_tensors(|input, own| {
        let mut dims = input.usual_dims(shape);
        let may_stay = |&&axis: &&usize| axis != COLUMN && own.dims()[axis] == 1 && input.definition().is_addend;
        for &axis in input.definition().broadcast.iter().filter(may_stay) {
            dims[axis] = if dice.chance(PERCENT_STILL_BROADCAST) { 1 } else { dims[axis] };
        }
        Some(own.rebuilt(dims, |index| own.at(std::array::from_fn(|axis| index[axis] % own.dims()[axis]))))
    });
    OPTIONS.iter().filter_map(|option| option.regrow).for_each(|regrow| regrow(dice, like, &mut case));
    case
}
