//! Turns bytes into a valid case for one route.
//!
//! A seeded run feeds it ChaCha bytes and libFuzzer feeds it its own. Every case lies within the limits by
//! construction; none is drawn and discarded. It is drawn in three steps: the *frame* (shape, dtype and storage), the
//! *outline* (which options it has), and the values. A back end that compiles keeps the first two for many cases.

mod earlier;
mod frame;
mod outline;
mod pooled;
mod regrow;
mod spread;
mod stretch;
mod values;
mod variant;

pub use earlier::{changes, earlier_calls};
pub use regrow::{ordinary_values, regrown};
pub use spread::Spread;
pub use variant::epoch;

use crate::case::{Case, Execution, Shape, check_size, count_elements, mix};
use crate::dice::{Dice, Stream};
use crate::limits::{Route, Search};
use outline::Outline;
use variant::Variant;

/// How many variants of a kernel a fuzzer's bytes choose among. Each must be compiled.
const VARIANTS: usize = 32;
const SAMPLED_SHAPES: u64 = 256;
/// The dice that a sequence's lengths, offset and spans take, and how many sequences get their own.
const BYTES_OF_A_SEQUENCE: usize = 32;
const MOST_VARIED_SEQUENCES: usize = 2048;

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
    seeded_frame(route, seed, index / route.search.reuse_shape).shape()
}

fn seeded_frame(Route { limits, search, .. }: &Route, seed: u64, stream: u64) -> Case {
    frame::draw(&mut dice_of(&Stream::Frame.bytes(seed, stream), search, stream), limits, search)
}

/// Half of the streams give crowded cases: cheap ones, with sizes at the edges of tiles and many options at once.
/// A back end that compiles has too few variants for that.
fn dice_of<'a>(bytes: &'a [u8], search: &Search, stream: u64) -> Dice<'a> {
    let is_its_turn = mix(u64::from(stream as u32)) >> 63 == 1;
    Dice::new(bytes).crowded_if(is_its_turn && !search.compiles() && !search.large_indices)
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

/// Which of a seed's streams of bytes a case is drawn from. Two cases that share one are alike in that part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Streams {
    pub frame: u64,
    pub options: u64,
    pub filling: u64,
}

impl Streams {
    /// Those that a case has by its number.
    pub fn of(search: &Search, index: u64) -> Streams {
        Streams { frame: index / search.reuse_shape, options: index / search.reuse_options, filling: index }
    }
}

/// Case `index` of a seeded run. It depends on its three arguments alone.
pub fn seeded(route: &Route, seed: u64, index: u64) -> Case {
    from_streams(route, seed, index, Streams::of(&route.search, index))
}

fn outline(route: &Route, seed: u64, index: u64, streams: Streams) -> Outline {
    if !route.search.compiles_for.is_empty() {
        let for_frame = Stream::Frame.bytes(seed, streams.frame);
        return Variant::new(route, seed, epoch(index)).outline(&mut Dice::new(&for_frame), route);
    }
    let (frame, for_options) = (seeded_frame(route, seed, streams.frame), Stream::Options.bytes(seed, streams.options));
    Outline::new(&mut dice_of(&for_options, &route.search, streams.options), route, frame)
}

/// Like [`seeded`], from streams that a search has chosen.
pub fn from_streams(route: &Route, seed: u64, index: u64, streams: Streams) -> Case {
    if let Some(pooled) = pooled::draw(route, seed, index) {
        return pooled;
    }
    let (outline, search) = (outline(route, seed, index, streams), &route.search);
    let tuning = if search.compiles_for.is_empty() { index as u32 } else { variant::tuning(index) };
    let sequences = outline.case.shape().batch.min(MOST_VARIED_SEQUENCES);
    let for_the_rest = Stream::Filling.more_bytes(seed, streams.filling, BYTES_OF_A_SEQUENCE * sequences);
    finished(&mut dice_of(&for_the_rest, search, streams.filling), &outline, route, |_| tuning)
}

fn finished(dice: &mut Dice, outline: &Outline, route: &Route, tuning: impl FnOnce(&mut Dice) -> u32) -> Case {
    let case = outline.filled(dice, route);
    let (earlier, tuning) = (earlier::draw(dice, route, &case), tuning(dice));
    Case { earlier, execution: execution(dice, &route.search, tuning), ..case }
}

pub fn from_bytes(dice: &mut Dice, route: &Route) -> Case {
    let outline = if route.search.compiles_for.is_empty() {
        let frame = frame::draw(dice, &route.limits, &route.search);
        Outline::new(dice, route, frame)
    } else {
        Variant::new(route, 0, dice.between(0, VARIANTS - 1) as u64).outline(dice, route)
    };
    finished(dice, &outline, route, |dice| dice.between(0, 255) as u32)
}

/// It is drawn last, so that the rest of a case is the same on every device.
fn execution(dice: &mut Dice, search: &Search, tuning: u32) -> Execution {
    let schedule = if search.scheduled { dice.seed() } else { 0 };
    Execution { schedule, tuning: if search.tuned { tuning } else { 0 } }
}
