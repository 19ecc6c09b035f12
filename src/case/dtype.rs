//! The floating-point formats that inputs come in.

use crate::simd::vectorised;
use clap::ValueEnum;
use half::f16;
use serde::{Deserialize, Serialize};
use strum::Display;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display, ValueEnum,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Dtype {
    #[default]
    F32,
    F16,
    Bf16,
}

/// Rounds to nearest even without a branch, which `half` would take for each value.
#[inline(always)]
pub fn bf16_bits(x: f32) -> u16 {
    let bits = x.to_bits();
    (if x.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) } >> 16) as u16
}

/// Rounds to the leading `bits` of the fraction.
pub fn with_fraction_bits(x: f32, bits: u32) -> f32 {
    let half = 1 << (22 - bits);
    f32::from_bits(x.to_bits().wrapping_add(half) & !(2 * half - 1))
}

/// The power of two at or below `x`, from its bits, so that no maths library is involved.
pub fn power_of_two(x: f32) -> f32 {
    f32::from_bits(x.to_bits() & 0x7f80_0000)
}

impl Dtype {
    pub const ALL: [Dtype; 3] = [Dtype::F32, Dtype::F16, Dtype::Bf16];

    /// What no intermediate may pass. f16 ends at 65,504; the rest is room for rounding on the way there.
    pub fn ceiling(self) -> f64 {
        if self == Dtype::F16 { 64_000.0 } else { 1e36 }
    }

    pub fn lowest(self) -> f32 {
        [f32::MIN, f16::MIN.to_f32(), half::bf16::MIN.to_f32()][self as usize]
    }

    /// The largest relative error of one rounding to nearest.
    pub fn unit_roundoff(self) -> f64 {
        match self {
            Dtype::F32 => 1.0 / 16_777_216.0,
            Dtype::F16 => 1.0 / 2048.0,
            Dtype::Bf16 => 1.0 / 256.0,
        }
    }

    /// The largest absolute error near zero. Hardware keeps f16 subnormals
    /// but may flush those of the two wide-range formats.
    pub fn underflow_step(self) -> f64 {
        match self {
            Dtype::F16 => 1.0 / 16_777_216.0,
            Dtype::F32 | Dtype::Bf16 => f64::from(f32::MIN_POSITIVE),
        }
    }

    /// Rounds each value to the nearest that this format holds.
    pub fn round_all(self, values: &mut [f32]) {
        use half::slice::HalfFloatSliceExt;
        match self {
            Dtype::F32 => {}
            Dtype::Bf16 => vectorised!({
                for x in values {
                    *x = f32::from_bits(u32::from(bf16_bits(*x)) << 16);
                }
            }),
            Dtype::F16 => {
                let mut halves = [f16::ZERO; 256];
                for chunk in values.chunks_mut(halves.len()) {
                    let halves = &mut halves[..chunk.len()];
                    halves.convert_from_f32_slice(chunk);
                    halves.convert_to_f32_slice(chunk);
                }
            }
        }
    }

    pub fn round(self, value: f32) -> f32 {
        let mut one = [value];
        self.round_all(&mut one);
        one[0]
    }
}
