//! Draws the cases whose errors are pooled to show a bias: plain attention on random values, with many rows and keys.

use crate::case::{Case, Causal, Dtype, Recipe, Route, Scales, Tensor, mix};
use crate::dice::{Dice, Stream};
use crate::options::{Draw, Stage};
use itertools::Itertools;

/// A fault that a bound can prove is told better from a small case, so those come first.
const FIRST_CASE: u64 = 100;
/// One case in this many: in the early part of a run, and after it.
const EVERY: [u64; 2] = [40, 400];
const EARLY: u64 = 1000;

/// `None` unless case `index` is such a one.
pub(super) fn draw(Route { limits, search, .. }: &Route, seed: u64, index: u64) -> Option<Case> {
    let is_due = index >= FIRST_CASE && mix(index).is_multiple_of(EVERY[usize::from(index >= EARLY)]);
    let shape = (is_due && !search.large_indices && !search.quick).then(|| limits.pooled_shape()).flatten()?;
    let bytes = Stream::Pooled.bytes(seed, index);
    let (dice, halves) =
        (&mut Dice::new(&bytes), limits.dtypes.iter().copied().filter(|&it| it != Dtype::F32).collect_vec());
    let (dtype, seed) = (dice.pick(&halves), dice.seed() * 4);
    // A power of four is exact in every dtype, and so is its root. Whatever the scale, the scores have a spread of 1.
    let scale = (limits.scales != Scales::Default).then(|| dice.pick(&[0.25, 0.0625]));
    let of_q = scale.map_or(1.0, |scale| 1.0 / scale / (shape.head_dim as f64).sqrt()) as f32;
    let random = |dims, spread, part| Tensor::from_recipe(dims, dtype, Recipe::normal(spread, seed + part));
    let mut case =
        Case::plain(random(shape.q_dims(), of_q, 0), random(shape.k_dims(), 1.0, 1), random(shape.v_dims(), 1.0, 2));
    let outline = case.clone();
    Draw { dice, limits, search, outline: &outline, is_native: true }.stages(&[Stage::Numbers], &mut case);
    let case = Case { scale, softcap: None, causal: limits.causal == Causal::Always, pooled: true, ..case };
    limits.admit_near(&limits.restored(&case))
}
