//! One file for each option. `shape` has what every case has, `addend` the rules that three options share, and
//! `descale_rules` those of `quantised`.
#![expect(clippy::enum_variant_names, reason = "a rule is stored under its variant's name alone")]

pub mod addend;
pub mod alibi;
pub mod bias;
pub mod causal;
pub mod chunk;
pub mod descale_rules;
pub mod earlier;
pub mod expanded;
pub mod garbage;
pub mod gradients;
pub mod heads;
pub mod indices;
pub mod latent;
pub mod layout;
pub mod lse;
pub mod mask;
pub mod offset;
pub mod padding;
pub mod parameters;
pub mod quantised;
pub mod scale;
pub mod shape;
pub mod sinks;
pub mod slack;
pub mod softcap;
pub mod spans;
pub mod window;

/// The words that a definition is written in.
mod terms {
    pub use crate::case::*;
    pub use crate::dice::Dice;
    pub(crate) use crate::dice::one_of;
    pub use crate::options::definition::*;
    pub use crate::options::feature::Role::*;
    pub use crate::options::feature::*;
    pub use crate::options::register::*;
    pub use crate::options::rule::*;
    pub use crate::options::tensors::*;
    pub use anyhow::{Result, ensure};
    pub use serde::{Deserialize, Serialize};

    pub const EMPTIES: Role = Brings(Feature::EmptyRows);
    /// Keeps every position, and every sum of two, within a kernel's 32-bit integers.
    pub const MAX_POSITION: i64 = 1 << 29;
    /// Cases with more keys than this are few, and are drawn so that most of their keys are read.
    pub const LONG: usize = 8000;
    pub const TILES: [usize; 5] = [16, 32, 64, 128, 256];

    /// Zero, and then the sizes on the way up to `current`.
    pub fn below(current: usize) -> impl Iterator<Item = usize> {
        [0].into_iter().chain(Sizes::any().worth_trying_below(current)).filter(move |&size| size < current)
    }

    pub fn round_numbers(x: f64) -> [f64; 6] {
        [1.0, 2.0, 0.5, -1.0, with_fraction_bits(x as f32, 0).into(), with_fraction_bits(x as f32, 3).into()]
    }
}
