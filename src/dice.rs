//! Choices read from bytes.
//!
//! Each takes as few bytes as it can, so that one mutation by libFuzzer changes
//! one thing. Zeros, and bytes that have run out, give the plainest choice.

use arbitrary::Unstructured;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// Evaluates one of its arms, each with a chance in proportion to the weight before it.
macro_rules! one_of {
    ($dice:expr, $($weight:expr => $choice:expr),+ $(,)?) => {{
        let mut arms_before = 0..$dice.index_by_weight(&[$($weight),+]);
        $(if arms_before.next().is_none() { $choice } else)+ { unreachable!("an index lies within its list") }
    }};
}
pub(crate) use one_of;

/// What a seed's bytes are used for. Each use has a stream of its own, so that none shifts the bytes of another.
#[derive(Clone, Copy)]
pub enum Stream {
    Frame,
    Options,
    Filling,
    Shrinking,
    Evidence,
    RoundSizes,
    FuzzerTail,
    /// Also for a diagnosis's long cases.
    Variant,
    HeldByVariant,
    Resizing,
    Pooled,
    Steering,
}

/// More than a case of a few sequences reads from one stream.
pub type Bytes = [u8; 512];

impl Stream {
    fn fill(self, seed: u64, index: u64, bytes: &mut [u8]) {
        let mut key = [self as u8; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        let mut rng = ChaCha8Rng::from_seed(key);
        rng.set_stream(index);
        rng.fill_bytes(bytes);
    }

    pub fn bytes(self, seed: u64, index: u64) -> Bytes {
        let mut bytes = [0; _];
        self.fill(seed, index, &mut bytes);
        bytes
    }

    /// The same, and this many more.
    pub fn more_bytes(self, seed: u64, index: u64, more: usize) -> Vec<u8> {
        let mut bytes = vec![0; size_of::<Bytes>() + more];
        self.fill(seed, index, &mut bytes);
        bytes
    }
}

/// A chance below this is of something costly, and stays as it is in a crowded case.
const LEAST_PERCENT_RAISED: usize = 10;

pub struct Dice<'a> {
    bytes: Unstructured<'a>,
    /// Every unlikely option is as likely as not, so that four or five rare conditions meet.
    pub is_crowded: bool,
}

impl<'a> Dice<'a> {
    pub fn new(bytes: &'a [u8]) -> Dice<'a> {
        Dice { bytes: Unstructured::new(bytes), is_crowded: false }
    }

    pub fn crowded_if(self, is_crowded: bool) -> Dice<'a> {
        Dice { is_crowded, ..self }
    }

    /// From `low` to `high`, inclusive; `low` if that range is empty.
    pub fn between(&mut self, low: usize, high: usize) -> usize {
        // Through u32, so that every platform reads the same number of bytes.
        self.bytes.int_in_range(low as u32..=high.max(low) as u32).map_or(low, |n| n as usize)
    }

    pub fn signed(&mut self, low: i64, high: i64) -> i64 {
        low + self.between(0, (high - low).max(0) as usize) as i64
    }

    /// Each of 256 outcomes is equally likely, which `between` only nears.
    fn byte(&mut self) -> usize {
        self.between(0, 255)
    }

    pub fn chance(&mut self, percent: usize) -> bool {
        let percent = if self.is_crowded && percent >= LEAST_PERCENT_RAISED { percent.max(50) } else { percent };
        (255 - self.byte()) * 100 < percent * 256
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.between(0, choices.len() - 1)]
    }

    /// For [`one_of`].
    pub fn index_by_weight(&mut self, weights: &[usize]) -> usize {
        let roll = self.byte() * weights.iter().sum::<usize>() / 256;
        (0..weights.len()).find(|&last| roll < weights[..=last].iter().sum()).unwrap_or(0)
    }

    /// `centre`, or one to either side.
    pub fn beside(&mut self, centre: usize) -> usize {
        (centre + self.pick(&[1, 2, 0])).saturating_sub(1)
    }

    pub fn beside_one_of(&mut self, centres: &[usize]) -> usize {
        let centre = self.pick(centres);
        self.beside(centre)
    }

    pub fn sign(&mut self) -> f32 {
        self.pick(&[1.0, -1.0])
    }

    pub fn seed(&mut self) -> u32 {
        self.between(0, 0xffff) as u32
    }
}
