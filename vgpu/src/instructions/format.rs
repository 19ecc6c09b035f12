//! Floating-point formats, and rounding into them.
//!
//! [`Format`] handles any of them through f64, one value at a time. The free functions are the common cases,
//! written without branches so that they vectorise.

use crate::lanes::flag;
use crate::ptx::Type;

/// What a GPU gives for any NaN in f32.
pub(super) const NAN: f32 = f32::from_bits(0x7fff_ffff);
const SIGN: u32 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rounding {
    Nearest,
    /// Ties go away from zero.
    NearestAway,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn named(suffix: &str) -> Option<Rounding> {
        Some(match suffix {
            "rn" => Rounding::Nearest,
            "rz" => Rounding::Zero,
            "rm" => Rounding::Down,
            "rp" => Rounding::Up,
            _ => return None,
        })
    }

    #[inline(always)]
    pub fn to_whole(self, x: f64) -> f64 {
        match self {
            Rounding::Nearest => x.round_ties_even(),
            Rounding::NearestAway => x.round(),
            Rounding::Zero => x.trunc(),
            Rounding::Down => x.floor(),
            Rounding::Up => x.ceil(),
        }
    }

    /// Whether it always makes an inexact value of this sign larger in magnitude.
    #[inline(always)]
    pub fn grows(self, is_negative: bool) -> bool {
        self == if is_negative { Rounding::Down } else { Rounding::Up }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
    /// Low bits that are stored and ignored.
    padding: u32,
}

impl Format {
    pub const F16: Format = Format { exponent_bits: 5, fraction_bits: 10, padding: 0 };
    pub const BF16: Format = Format { exponent_bits: 8, fraction_bits: 7, padding: 0 };
    pub const TF32: Format = Format { exponent_bits: 8, fraction_bits: 10, padding: 13 };
    pub const F32: Format = Format { exponent_bits: 8, fraction_bits: 23, padding: 0 };
    pub const F64: Format = Format { exponent_bits: 11, fraction_bits: 52, padding: 0 };
    /// It has no infinity, and only one NaN of each sign.
    pub const E4M3: Format = Format { exponent_bits: 4, fraction_bits: 3, padding: 0 };
    pub const E5M2: Format = Format { exponent_bits: 5, fraction_bits: 2, padding: 0 };

    /// For a packed type, the format of each of its values.
    pub fn of(ty: Type) -> Option<Format> {
        Some(match ty {
            Type::F16 | Type::F16x2 => Format::F16,
            Type::Bf16 | Type::Bf16x2 => Format::BF16,
            Type::Tf32 => Format::TF32,
            Type::F32 => Format::F32,
            Type::F64 => Format::F64,
            Type::E4m3 | Type::E4m3x2 => Format::E4M3,
            Type::E5m2 | Type::E5m2x2 => Format::E5M2,
            Type::Pred | Type::Bits(_) | Type::Unsigned(_) | Type::Signed(_) => return None,
        })
    }

    pub fn bits(self) -> u32 {
        1 + self.exponent_bits + self.fraction_bits + self.padding
    }

    /// The exponent of the smallest normal number.
    #[inline(always)]
    pub(super) fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    fn nan(self) -> u64 {
        (1 << (self.exponent_bits + self.fraction_bits)) - 1
    }

    /// The first code that is not a finite number.
    fn overflow(self) -> u64 {
        if self == Format::E4M3 { self.nan() } else { self.nan() >> self.fraction_bits << self.fraction_bits }
    }

    /// Reads the low bits, and ignores the rest.
    pub fn decode(self, bits: u64) -> f64 {
        if self == Format::F64 {
            return f64::from_bits(bits);
        }
        let code = bits >> self.padding & self.nan();
        let magnitude = if code < self.overflow() {
            let binades = (code >> self.fraction_bits).saturating_sub(1);
            let significand = code - (binades << self.fraction_bits);
            significand as f64 * power_of_two(self.least_exponent() + binades as i32 - self.fraction_bits as i32)
        } else if code == self.overflow() && self != Format::E4M3 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits >> (self.bits() - 1) & 1 == 1 { -magnitude } else { magnitude }
    }

    pub(super) fn encode(self, x: f64, rounding: Rounding) -> u64 {
        if x.is_nan() {
            return self.nan() << self.padding;
        }
        if self == Format::F64 {
            return x.to_bits();
        }
        let exponent = exponent_of(x).clamp(self.least_exponent(), 1000);
        let significand = rounding.to_whole(x * power_of_two(self.fraction_bits as i32 - exponent)).abs() as u64;
        // A significand that has rounded up to the next power of two carries into the exponent.
        let code = significand.saturating_add(((exponent - self.least_exponent()) as u64) << self.fraction_bits);
        let is_to_nearest = matches!(rounding, Rounding::Nearest | Rounding::NearestAway);
        let may_overflow = is_to_nearest || x.is_infinite() || rounding.grows(x < 0.0);
        let code = code.min(self.overflow() - u64::from(!may_overflow));
        u64::from(x.is_sign_negative()) << (self.bits() - 1) | code << self.padding
    }

    pub(super) fn largest(self) -> f64 {
        self.decode((self.overflow() - 1) << self.padding)
    }

    /// A subnormal number becomes a zero of its sign.
    pub(super) fn flushed(self, x: f64) -> f64 {
        if x.abs() < power_of_two(self.least_exponent()) { 0f64.copysign(x) } else { x }
    }

    /// Applies a function to each value that a word of type `ty` packs.
    pub(super) fn map_packed(self, ty: Type, words: [u64; 4], function: impl Fn([f64; 4]) -> u64) -> u64 {
        let shifts = (0..ty.bits()).step_by(self.bits() as usize);
        shifts.fold(0, |packed, shift| packed | function(words.map(|word| self.decode(word >> shift))) << shift)
    }
}

/// For exponents of normal numbers.
pub(super) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

pub(super) fn exponent_of(x: f64) -> i32 {
    (x.to_bits() >> 52 & 0x7ff) as i32 - 1023
}

/// `a + b`, with its last bit set if it is inexact. Rounding that to a narrower format is then a single rounding.
#[inline(always)]
pub(super) fn sticky_sum(a: f64, b: f64, rounding: Rounding) -> f64 {
    let sum = a + b;
    let b_part = sum - a;
    let lost = (a - (sum - b_part)) + (b - b_part);
    let is_inexact = lost.abs() > 0.0;
    let has_grown = is_inexact && (lost < 0.0) != (sum < 0.0);
    let sticky = f64::from_bits((sum.to_bits() - u64::from(has_grown)) | u64::from(is_inexact));
    // Values that cancel give -0 when rounding down.
    if sum == 0.0 && rounding == Rounding::Down { -(-a - b) } else { sticky }
}

/// Rounds away from zero if `grows`, and otherwise towards it.
#[inline(always)]
pub(super) fn directed_f32(x: f64, grows: bool) -> f32 {
    let nearest = x as f32;
    let excess = f64::from(nearest).abs() - x.abs();
    let (up, down) = (grows && excess < 0.0, !grows && excess > 0.0);
    f32::from_bits(nearest.to_bits().wrapping_add(u32::from(up)).wrapping_sub(u32::from(down)))
}

#[inline(always)]
pub(super) fn canonical(x: f32) -> f32 {
    if x.is_nan() { NAN } else { x }
}

/// Whether an instruction has `.ftz`, in the form that is cheapest to apply: the bits that a subnormal number keeps.
#[derive(Clone, Copy)]
pub(super) struct Flush(u32);

impl Flush {
    pub fn new(flushes: bool) -> Flush {
        Flush(if flushes { SIGN } else { u32::MAX })
    }

    #[inline(always)]
    pub fn input(self, x: f32) -> f32 {
        f32::from_bits(x.to_bits() & !(flag(x.to_bits() & 0x7f80_0000 == 0) & !self.0))
    }

    #[inline(always)]
    pub fn result(self, x: f32) -> f32 {
        canonical(self.input(x))
    }
}

/// Reads the low 16 bits.
#[inline(always)]
pub(super) fn from_f16(bits: u32) -> f32 {
    let shifted = (bits & 0x7fff) << 13;
    // Masks, since a compiler makes slow vector code of a choice between three.
    let (is_small, is_special) = (flag(shifted < 1 << 23), flag(shifted >= 31 << 23));
    let biased = shifted + (112 << 23) + (is_small & 1 << 23) + (is_special & 112 << 23);
    let magnitude = (f32::from_bits(biased) - f32::from_bits(is_small & 113 << 23)).to_bits();
    f32::from_bits(magnitude | bits << 16 & SIGN)
}

#[inline(always)]
pub(super) fn from_bf16(bits: u32) -> f32 {
    f32::from_bits(bits << 16)
}

#[inline(always)]
pub(super) fn to_f16(x: f32) -> u32 {
    let bits = x.to_bits() & !SIGN;
    // Adding a half leaves a subnormal result in the low bits, rounded by the CPU.
    let subnormal = (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = (bits.wrapping_sub(112 << 23).wrapping_add(0xfff + (bits >> 13 & 1)) >> 13).min(0x7c00);
    let magnitude = if bits < 113 << 23 { subnormal } else { normal };
    if x.is_nan() { 0x7fff } else { magnitude | x.to_bits() >> 16 & 0x8000 }
}

#[inline(always)]
pub(super) fn to_bf16(x: f32) -> u32 {
    if x.is_nan() { 0x7fff } else { x.to_bits().wrapping_add(0x7fff + (x.to_bits() >> 16 & 1)) >> 16 }
}
