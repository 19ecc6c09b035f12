//! `mma`: a tensor core's product of a 16 x K and a K x 8 matrix, added to a third.
//!
//! The manual leaves the order and the rounding open. This follows the published measurements of Ampere and Ada cards
//! (Fasi, Higham, Mikaitis and Pranesh, 2021; Khattak and Mikaitis, 2025). K is cut into blocks, one for each register
//! of B. In a block the products are exact. They and the running sum are aligned to the largest of their exponents,
//! each loses its low bits, and their sum is truncated to f32.
//!
//! [`Block::add_exactly`] is that definition for one element. [`Block::add_to`] gives the same bits for a whole warp.

use super::format::{Format, NAN, Rounding, canonical, exponent_of, from_bf16, from_f16, power_of_two, to_f16};
use super::fragments::gather_warp;
use crate::compile::{Data, Decoder, Register};
use crate::lanes::{ALL, LANES, Row, each, lanes_where, row};
use crate::ptx::Type;
use crate::run::Handler;
use crate::vector::{Fold, fold_products, widen_halves};
use crate::{Result, Simd};

/// Stand-ins for the exponents of zero and of what is not finite. A product's shows either, whatever the other factor.
const ZERO_EXPONENT: i32 = -1000;
const NON_FINITE_EXPONENT: i32 = 4000;
/// While the largest exponent is in this range, f32 holds every product that matters exactly.
const USUAL_EXPONENTS: std::ops::RangeInclusive<i32> = -100..=120;

pub(super) fn decode(d: &mut Decoder) -> Result<()> {
    let is_complete = ["sync", "aligned", "row", "col"].map(|suffix| d.has(suffix));
    let depth: Option<u32> = d.take(|suffix| suffix.strip_prefix("m16n8k")?.parse().ok());
    let [to, a_type, b_type, c_type] = [d.ty()?, d.ty()?, d.ty()?, d.ty()?];
    d.require(is_complete == [true; 4] && to == c_type)?;
    let product = Product::new(d, depth, to, [a_type, b_type])?;
    let ([result, a, b, c], (sums, sum_type)) = (d.exactly()?, product.sums());
    let (a, b) = (d.inputs(a, 2 * product.blocks, Type::B32)?, d.inputs(b, product.blocks, Type::B32)?);
    let (c, outputs) = (d.inputs(c, sums, sum_type)?, d.outputs(result, sums, sum_type)?);
    product.emit(d, outputs, [a, b, c].concat());
    Ok(())
}

/// The types and the depth of one warp's product.
#[derive(Clone, Copy)]
pub(super) struct Product {
    factors: [Type; 2],
    sums_in_f16: bool,
    pub blocks: usize,
}

impl Product {
    pub fn new(d: &Decoder, depth: Option<u32>, to: Type, factors @ [a, b]: [Type; 2]) -> Result<Product> {
        let is_fp8 = |ty| matches!(ty, Type::E4m3 | Type::E5m2);
        d.require(a == b && matches!(a, Type::F16 | Type::Bf16 | Type::Tf32) || is_fp8(a) && is_fp8(b))?;
        d.require(to == Type::F32 || to == Type::F16 && a.bits() <= 16 && a != Type::Bf16)?;
        let blocks = match depth.map(|depth| depth.saturating_mul(a.bits())) {
            Some(128) => 1,
            Some(256) => 2,
            _ => return Err(d.lacking()),
        };
        Ok(Product { factors, sums_in_f16: to == Type::F16, blocks })
    }

    /// How many registers hold the sums, and their type.
    pub fn sums(self) -> (usize, Type) {
        if self.sums_in_f16 { (2, Type::F16x2) } else { (4, Type::F32) }
    }

    /// `inputs` are the registers of A, of B and of the sums so far.
    pub fn emit(self, d: &mut Decoder, outputs: Vec<Register>, inputs: Vec<Register>) {
        let (simd, Product { factors, sums_in_f16, blocks }) = (d.simd(), self);
        let fp8 = |ty| if ty == Type::E4m3 { Format::E4M3 } else { Format::E5M2 };
        let (handler, from) = match factors[0] {
            Type::F16 => (handler::<2>(simd, || [Format::F16; 2], blocks, sums_in_f16), Type::F16x2),
            Type::Bf16 => (handler::<2>(simd, || [Format::BF16; 2], blocks, sums_in_f16), Type::Bf16x2),
            Type::Tf32 => (handler::<1>(simd, || [Format::TF32; 2], blocks, sums_in_f16), Type::Tf32),
            a_type => {
                let from = if a_type == Type::E4m3 { Type::E4m3x2 } else { Type::E5m2x2 };
                (handler::<4>(simd, move || factors.map(fp8), blocks, sums_in_f16), from)
            }
        };
        let data = Data::Multiplies { from, to: self.sums().1, a_rows: 2 * blocks as u8, b_rows: blocks as u8 };
        d.run(handler, outputs, inputs, data);
    }
}

/// `PACKED` values share a word. `formats` gives A's and B's, as a function so that they are constants in the result.
fn handler<const PACKED: usize>(
    simd: Simd,
    formats: impl Fn() -> [Format; 2] + Send + Sync + 'static,
    blocks: usize,
    sums_in_f16: bool,
) -> Handler {
    simd.compile(
        #[inline(always)]
        move |simd, context, operands, on| {
            gather_warp(context, on)?;
            let (results, inputs) = operands.split_at(if sums_in_f16 { 2 } else { 4 });
            let (a, b, c) = (inputs, &inputs[2 * blocks..], &inputs[3 * blocks..]);
            let mut sums = [Row::ZERO; 4];
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = if sums_in_f16 {
                    let pairs = context.row(c[index / 2]);
                    row!(|lane| from_f16(pairs[lane] >> (index % 2 * 16)).to_bits())
                } else {
                    *context.row(c[index])
                };
            }
            for block in 0..blocks {
                let words = [context.row(a[2 * block]), context.row(a[2 * block + 1]), context.row(b[block])];
                Block::<PACKED> { words, formats: formats(), sums_in_f16 }.add_to(simd, &mut sums);
            }
            for (index, &result) in results.iter().enumerate() {
                let half = |part: usize, lane: usize| to_f16(f32::from_bits(sums[(2 * index + part) % 4][lane]));
                let row = if sums_in_f16 { row!(|lane| half(0, lane) | half(1, lane) << 16) } else { sums[index % 4] };
                context.set_row(simd, result, row, ALL);
            }
            Ok(())
        },
    )
}

/// One block of K.
///
/// Lane `4g + t` holds word `t` of line `g` of A's upper half, the same of its lower half, and word `t` of column `g`
/// of B. Its four sums are for those two lines, and columns `2t` and `2t + 1`.
struct Block<'a, const PACKED: usize> {
    words: [&'a Row; 3],
    formats: [Format; 2],
    sums_in_f16: bool,
}

/// The value in the low bits of a word.
#[inline(always)]
fn value_of(word: u32, format: Format) -> f32 {
    match format {
        Format::F16 => from_f16(word),
        Format::BF16 => from_bf16(word),
        Format::TF32 => f32::from_bits(word & !0x1fff),
        Format::E5M2 => from_f16(word << 8),
        _ if word & 0x7f == 0x7f => NAN,
        _ => from_f16((word & 0x80) << 8 | (word & 0x7f) << 7) * 256.0,
    }
}

/// A subnormal number has the exponent of the smallest normal one.
#[inline(always)]
fn exponent(bits: u32, format: Format) -> u32 {
    let field = (bits >> 23 & 0xff) as i32;
    let finite = if bits << 1 == 0 { ZERO_EXPONENT } else { (field - 127).max(format.least_exponent()) };
    (if field == 0xff { NON_FINITE_EXPONENT } else { finite }) as u32
}

/// Like [`exponent`], straight from the bits of an f16 or a bf16.
#[inline(always)]
fn half_exponent(bits: u16, format: Format) -> u16 {
    let (fraction_bits, bias) = if format == Format::F16 { (10, 15) } else { (7, 127) };
    let field = ((bits & 0x7fff) >> fraction_bits) as i16;
    let finite = if bits & 0x7fff == 0 { ZERO_EXPONENT as i16 } else { field.max(1) - bias };
    (if field == 2 * bias + 1 { NON_FINITE_EXPONENT as i16 } else { finite }) as u16
}

#[inline(always)]
fn paired(low: u32, high: u32) -> u32 {
    low & 0xffff | high << 16
}

impl<const PACKED: usize> Block<'_, PACKED> {
    /// How many bits below the largest exponent each term keeps, and how many the sum does.
    const TERM_BITS: i32 = if PACKED == 4 { 13 } else { 24 };
    const SUM_BITS: i32 = if PACKED == 4 { 13 } else { 23 };

    /// `sum` and `lane` say which element.
    fn add_exactly(&self, sum: usize, lane: usize, before: f32) -> f32 {
        let [a_format, b_format] = self.formats;
        let (line, column) = (lane / 4, lane % 4 * 2 + sum % 2);
        let exponent = |x: f64, format: Format| exponent_of(x).max(format.least_exponent());
        let products = (0..4 * PACKED).map(|k| {
            let (word, shift) = (k / PACKED, k % PACKED * 32 / PACKED);
            let a = a_format.decode((self.words[sum / 2][4 * line + word] >> shift).into());
            let b = b_format.decode((self.words[2][4 * column + word] >> shift).into());
            (a * b, exponent(a, a_format) + exponent(b, b_format))
        });
        let sum_format = if self.sums_in_f16 { Format::F16 } else { Format::F32 };
        let terms = products.chain([(before.into(), exponent(before.into(), sum_format))]);
        let plain: f64 = terms.clone().map(|(term, _)| term).sum();
        let Some(largest) = terms.clone().filter(|(term, _)| *term != 0.0).map(|(_, exponent)| exponent).max() else {
            return 0.0;
        };
        let total = if plain.is_finite() {
            let unit = power_of_two(largest - Self::TERM_BITS);
            terms.map(|(term, _)| (term / unit).trunc()).sum::<f64>() * unit + 0.0
        } else {
            plain
        };
        if self.sums_in_f16 {
            return Format::F16.decode(Format::F16.encode(total, Rounding::Nearest)) as f32;
        }
        match total {
            _ if total.is_nan() => NAN,
            _ if total.abs() >= power_of_two(128) => total as f32,
            _ => f32::from_bits(Format::F32.encode(total, Rounding::Zero) as u32 & u32::MAX << (23 - Self::SUM_BITS)),
        }
    }

    /// Past a sequence's end, a tile holds nothing but zeros or poison. Says whether that has settled the sums.
    #[inline(always)]
    fn add_padding(&self, simd: Simd, sums: &mut [Row; 4]) -> bool {
        macro_rules! in_every_lane {
            (|$lane:ident| $bits:expr => $expected:expr) => {
                simd.is_zero(&row!(|$lane| ($bits) ^ $expected), ALL)
            };
        }
        if in_every_lane!(|lane| (0..4).fold(0, |all, sum| all | sums[sum][lane] ^ NAN.to_bits()) => 0) {
            return true;
        }
        let [upper, lower, b] = self.words;
        if in_every_lane!(|lane| upper[lane] & lower[lane] => u32::MAX) || in_every_lane!(|lane| b[lane] => u32::MAX) {
            *sums = [Row::splat(NAN.to_bits()); 4];
            return true;
        }
        let has_zero_factor =
            in_every_lane!(|lane| upper[lane] | lower[lane] => 0) || in_every_lane!(|lane| b[lane] => 0);
        if PACKED != 2 || !has_zero_factor {
            return false;
        }
        // An exponent of all ones carries into the sign.
        let (field, unit) =
            if self.formats[0] == Format::F16 { (0x7c00_7c00, 0x0400_0400) } else { (0x7f80_7f80, 0x0080_0080) };
        let specials = |word: u32| ((word & field) + unit) & 0x8000_8000;
        let is_finite = in_every_lane!(|lane| specials(upper[lane]) | specials(lower[lane]) | specials(b[lane]) => 0);
        if is_finite {
            for sum in sums {
                *sum = row!(|lane| canonical(f32::from_bits(sum[lane]) + 0.0).to_bits());
            }
        }
        is_finite
    }

    #[inline(always)]
    fn add_to(&self, simd: Simd, sums: &mut [Row; 4]) {
        if self.add_padding(simd, sums) {
            return;
        }
        let [upper, lower, b] = self.words;
        // As `fold_products` wants it: by word, then the column's parity, then the pair of columns.
        let b = simd.permute(b, &row!(|at| (at % 4 * 8 + at / 4 % 2 * 4 + at / 8) as u32));
        let mut values = [[Row::ZERO; PACKED]; 3];
        for (index, words) in [upper, lower, &b].into_iter().enumerate() {
            let format = self.formats[index / 2];
            if format == Format::F16
                && let Some(widened) = widen_halves(simd, words)
            {
                values[index].copy_from_slice(&widened[..PACKED.min(2)]);
                continue;
            }
            for (part, values) in values[index].iter_mut().enumerate() {
                *values = row!(|lane| value_of(words[lane] >> (part * 32 / PACKED), format).to_bits());
            }
        }

        // Exponents are small, so two share a word.
        let mut pairs = [Row::splat(paired(ZERO_EXPONENT as u32, ZERO_EXPONENT as u32)); 4];
        for part in (0..PACKED).step_by(2) {
            let mut exponents = [[Row::ZERO]; 3];
            for (index, words) in [upper, lower, &b].into_iter().enumerate() {
                let (format, values) = (self.formats[index / 2], &values[index]);
                let of = |part: usize, lane: usize| exponent(values[part % PACKED][lane], format);
                exponents[index][0] = match PACKED {
                    2 => words.map_halves(
                        #[inline(always)]
                        |half| half_exponent(half, format),
                    ),
                    _ => row!(|lane| paired(of(part, lane), of(part + 1, lane))),
                };
            }
            fold_products(simd, Fold::LargestSum, &exponents, &mut pairs);
        }
        let mut largest = [Row::ZERO; 4];
        for ((largest, sum), pairs) in largest.iter_mut().zip(&*sums).zip(&pairs) {
            *largest = row!(|lane| {
                let of_products = (pairs[lane] as i32).max((pairs[lane] << 16) as i32) >> 16;
                of_products.max(exponent(sum[lane], Format::F32) as i32) as u32
            });
        }

        let (least, most) = (*USUAL_EXPONENTS.start(), *USUAL_EXPONENTS.end());
        let mut scales = [Row::ZERO; 4];
        for (scale, largest) in scales.iter_mut().zip(&largest) {
            *scale = row!(|lane| ((127 + Self::TERM_BITS - (largest[lane] as i32).clamp(least, most)) as u32) << 23);
        }
        let mut units = *sums;
        fold_products(simd, Fold::TruncatedUnits { scales: &scales }, &values, &mut units);

        let (mut plain, mut has_plain) = ([Row::ZERO; 4], false);
        for (index, sum) in sums.iter_mut().enumerate() {
            let (before, largest) = (*sum, &largest[index]);
            *sum = row!(|lane| Self::from_units(units[index][lane] as i32, scales[index][lane]));
            let is_unusual = |exponent: i32| (exponent > most) | (exponent < least) & (exponent > ZERO_EXPONENT / 2);
            let unusual =
                if self.sums_in_f16 { ALL } else { lanes_where!(simd, |lane| is_unusual(largest[lane] as i32)) };
            if unusual == 0 {
                continue;
            }
            // A NaN needs no care about rounding, and is common where memory is poisoned.
            let has_non_finite = lanes_where!(simd, |lane| largest[lane] as i32 > NON_FINITE_EXPONENT / 2);
            let mut is_nan = lanes_where!(simd, |lane| f32::from_bits(before[lane]).is_nan());
            if has_non_finite & !is_nan != 0 {
                if !std::mem::replace(&mut has_plain, true) {
                    Self::sum_plainly(simd, &values, &mut plain);
                }
                let total = |lane: usize| f32::from_bits(plain[index][lane]) + f32::from_bits(before[lane]);
                is_nan |= has_non_finite & lanes_where!(simd, |lane| total(lane).is_nan());
            }
            *sum = simd.select(is_nan, &Row::splat(NAN.to_bits()), sum);
            for lane in each(unusual & !is_nan) {
                sum.0[lane % LANES] = self.add_exactly(index, lane, f32::from_bits(before[lane])).to_bits();
            }
        }
    }

    /// Adds the products in f32, unless finite ones might overflow there and pass for infinities.
    #[inline(always)]
    fn sum_plainly(simd: Simd, values: &[[Row; PACKED]; 3], sums: &mut [Row; 4]) {
        let is_huge = |bits: u32| (127 + USUAL_EXPONENTS.end() / 2..255).contains(&(bits as i32 >> 23 & 0xff));
        let mut huge = 0;
        for row in values.as_flattened() {
            huge |= lanes_where!(simd, |lane| is_huge(row[lane]));
        }
        if huge == 0 {
            fold_products(simd, Fold::Sum, values, sums);
        }
    }

    /// Truncates a count of units to a float, and undoes the scale.
    #[inline(always)]
    fn from_units(units: i32, scale: u32) -> u32 {
        // Clearing the bits that will not fit makes the conversion exact. `units` has at most 31 bits.
        let size = units.unsigned_abs();
        let top = ((size >> 8) as i32 as f32).to_bits() >> 23;
        let kept = size & u32::MAX << top.saturating_sub(127 + 23 - 8);
        let bits = (kept as i32 as f32 * f32::from_bits((254 << 23) - scale)).to_bits();
        (bits | units as u32 & 1 << 31) & u32::MAX << (23 - Self::SUM_BITS)
    }
}
