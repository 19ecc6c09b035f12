//! Turns bytes into a valid case for one route.
//!
//! A seeded run feeds it ChaCha bytes and libFuzzer feeds it its own. Every case lies within the limits by
//! construction; none is drawn and discarded. It is drawn in three steps: the *frame* (shape, dtype and storage), the
//! *outline* (which options it has), and the values. A back end that compiles keeps the first two for many cases.

mod frame;
mod outline;
mod regrow;
mod values;
mod variant;

pub use regrow::{ordinary_values, regrown};

use crate::case::{Case, Execution, Shape, check_size, count_elements};
use crate::dice::{Dice, Stream};
use crate::limits::{Route, Search};
use outline::Outline;
use variant::{Variant, epoch};

/// How many variants of a kernel a fuzzer's bytes choose among. Each must be compiled.
const VARIANTS: usize = 32;
const SAMPLED_SHAPES: u64 = 256;

/// Which of a back end's routes case `index` is drawn for.
pub fn turn<'a>(routes: impl ExactSizeIterator<Item = &'a Route>, index: u64) -> usize {
    // Each keeps its turn for as long as any keeps a shape or a variant.
    let count = routes.len() as u64;
    let round =
        |it: &Route| if it.search.compiles_for.is_empty() { index / it.search.reuse_shape } else { epoch(index) };
    (routes.map(round).min().unwrap_or(index) % count) as usize
}

/// The shape of a seeded case, without the work of filling it. A back end that compiles gets one near to it.
pub fn seeded_shape(route: &Route, seed: u64, index: u64) -> Shape {
    let bytes = Stream::Frame.bytes(seed, index / route.search.reuse_shape);
    frame::draw(&mut Dice::new(&bytes), &route.limits, &route.search).shape()
}

/// The memory that a route's largest cases need, or why they cannot be run.
/// Limits that a user has narrowed, or a back end declared, may leave only sizes far past the usual ones.
pub fn check_sizes(route: &Route) -> anyhow::Result<f64> {
    let (limits, mut most) = (&route.limits, 0f64);
    for index in 0..SAMPLED_SHAPES {
        let shape = seeded_shape(route, 0, index.saturating_mul(route.search.reuse_shape));
        let per_score = [limits.has_cells().then_some(shape.mask_dims()), limits.bias.map(|_| shape.score_dims())];
        let others = per_score.into_iter().flatten().map(count_elements).sum();
        shape.check_memory(others, limits.backward)?;
        check_size(shape, limits.has_cells())?;
        most = most.max(shape.bytes_needed(others, limits.backward));
    }
    Ok(most)
}

/// Case `index` of a seeded run. It depends on its three arguments alone.
pub fn seeded(route: &Route, seed: u64, index: u64) -> Case {
    let Route { limits, search, .. } = route;
    let for_frame = Stream::Frame.bytes(seed, index / search.reuse_shape);
    let (outline, tuning) = if search.compiles_for.is_empty() {
        let frame = frame::draw(&mut Dice::new(&for_frame), limits, search);
        let for_options = Stream::Options.bytes(seed, index / search.reuse_options);
        (Outline::new(&mut Dice::new(&for_options), route, frame), index as u32)
    } else {
        let variant = Variant::new(route, seed, epoch(index));
        (variant.outline(&mut Dice::new(&for_frame), route), variant::tuning(index))
    };
    let for_the_rest = Stream::Filling.bytes(seed, index);
    let dice = &mut Dice::new(&for_the_rest);
    let case = outline.filled(dice, route);
    Case { execution: execution(dice, search, tuning), ..case }
}

pub fn from_bytes(dice: &mut Dice, route: &Route) -> Case {
    let outline = if route.search.compiles_for.is_empty() {
        let frame = frame::draw(dice, &route.limits, &route.search);
        Outline::new(dice, route, frame)
    } else {
        Variant::new(route, 0, dice.between(0, VARIANTS - 1) as u64).outline(dice, route)
    };
    let (case, tuning) = (outline.filled(dice, route), dice.between(0, 255) as u32);
    Case { execution: execution(dice, &route.search, tuning), ..case }
}

/// It is drawn last, so that the rest of a case is the same on every device.
fn execution(dice: &mut Dice, search: &Search, tuning: u32) -> Execution {
    let schedule = if search.scheduled { dice.seed() } else { 0 };
    Execution { schedule, tuning: if search.tuned { tuning } else { 0 } }
}
