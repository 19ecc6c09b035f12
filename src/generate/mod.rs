//! Turns bytes and limits into a valid case.
//!
//! A seeded run feeds it ChaCha bytes and libFuzzer feeds it its own. Every
//! case lies within the limits by construction; none is drawn and discarded.

mod dice;
mod extras;
mod frame;
mod options;
mod regrow;
mod sequences;
mod values;
mod variant;

pub use dice::Dice;
pub use regrow::{fitted, ordinary_values, regrown};

use crate::case::{Case, Execution, Limits, Shape, check_size};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use variant::Variant;

/// More than any case reads from one source.
const BYTES: usize = 512;
/// How many variants of a kernel a fuzzer's bytes choose among. Each must be compiled.
const VARIANTS: usize = 32;
const SAMPLED_SHAPES: u64 = 256;

/// The bytes at position `index` of one of a seed's independent streams.
pub fn stream(seed: u64, stream: u8, index: u64) -> [u8; BYTES] {
    let mut key = [stream; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    let mut rng = ChaCha8Rng::from_seed(key);
    rng.set_stream(index);
    let mut bytes = [0; BYTES];
    rng.fill_bytes(&mut bytes);
    bytes
}

/// Which of a back end's sets of limits case `index` is drawn within.
pub fn turn<'a>(all: impl ExactSizeIterator<Item = &'a Limits>, index: u64) -> usize {
    // Each keeps its turn for as long as any keeps a shape or a variant.
    let count = all.len() as u64;
    let round = |limits: &Limits| {
        if limits.compiles_for.is_empty() { index / limits.reuse_shape } else { variant::epoch(index) }
    };
    (all.map(round).min().unwrap_or(index) % count) as usize
}

/// The shape of a seeded case, without the work of filling it. A back end that compiles gets one near to it.
pub fn seeded_shape(limits: &Limits, seed: u64, index: u64) -> Shape {
    frame::draw(&mut Dice::new(&stream(seed, 0, index / limits.reuse_shape)), limits).shape
}

/// The memory that the largest cases within some limits need, or why they cannot be run.
/// Limits that a user has narrowed, or a back end declared, may leave only sizes far past the usual ones.
pub fn check_sizes(limits: &Limits) -> anyhow::Result<f64> {
    let mut most: f64 = 0.0;
    for index in 0..SAMPLED_SHAPES {
        let shape = seeded_shape(limits, 0, index.saturating_mul(limits.reuse_shape));
        let per_score = [(limits.mask, shape.mask_dims()), (limits.bias.is_some(), shape.score_dims())];
        let per_score = per_score.into_iter().filter(|(is_taken, _)| *is_taken);
        let others = per_score.map(|(_, dims)| dims.map(|size| size as f64).into_iter().product::<f64>()).sum();
        shape.check_memory(others, limits.backward)?;
        check_size(shape, limits.mask)?;
        most = most.max(shape.bytes_needed(others, limits.backward));
    }
    Ok(most)
}

/// Case `index` of a seeded run. It depends on its three arguments alone.
pub fn seeded(limits: &Limits, seed: u64, index: u64) -> Case {
    let for_frame = stream(seed, 0, index / limits.reuse_shape);
    let (frame, options, tuning) = if limits.compiles_for.is_empty() {
        let frame = frame::draw(&mut Dice::new(&for_frame), limits);
        let options = options::draw(&mut Dice::new(&stream(seed, 1, index / limits.reuse_options)), limits, &frame);
        (frame, options, index as u32)
    } else {
        let variant = Variant::new(limits, seed, variant::epoch(index));
        let (frame, options) = variant.frame_and_options(&mut Dice::new(&for_frame), limits);
        (frame, options, variant::tuning(index))
    };
    let for_the_rest = stream(seed, 2, index);
    let dice = &mut Dice::new(&for_the_rest);
    let case = finish(dice, limits, &frame, options);
    Case { execution: execution(dice, limits, tuning), ..case }
}

pub fn from_bytes(dice: &mut Dice, limits: &Limits) -> Case {
    let (frame, options) = if limits.compiles_for.is_empty() {
        let frame = frame::draw(dice, limits);
        let options = options::draw(dice, limits, &frame);
        (frame, options)
    } else {
        Variant::new(limits, 0, dice.between(0, VARIANTS - 1) as u64).frame_and_options(dice, limits)
    };
    let case = finish(dice, limits, &frame, options);
    let tuning = dice.between(0, 255) as u32;
    Case { execution: execution(dice, limits, tuning), ..case }
}

/// It is drawn last, so that the rest of a case is the same on every device.
fn execution(dice: &mut Dice, limits: &Limits, tuning: u32) -> Execution {
    Execution {
        schedule: if limits.scheduled { dice.seed() } else { 0 },
        tuning: if limits.tuned { tuning } else { 0 },
    }
}

fn finish(dice: &mut Dice, limits: &Limits, frame: &frame::Frame, options: options::Options) -> Case {
    let mut case = values::draw(dice, limits, frame, options.scale);
    (case.softcap, case.causal, case.window, case.layout) =
        (options.softcap, options.causal, options.window, frame.layout);
    for (tensor, storage) in case.inputs_mut().into_iter().zip(frame.storage) {
        tensor.storage = storage;
    }
    case.alibi_slopes = options.extras.slopes(dice, &case);
    let mut case = sequences::draw(dice, limits, case, options.native);
    case.garbage = Some(values::garbage(dice, limits, &case));
    options.extras.fill(dice, limits, case).tidied()
}
