//! The `.approx` instructions.
//!
//! NVIDIA documents how far each may err, and not the bits that it gives. So each errs here by an amount that is drawn
//! from its operand's bits, up to near its limit. An error bound that forgets one of these limits then fails here too.
//! Results that hardware gives exactly, such as 2^0, are exact.

use super::float::Finish;
use super::format::{Flush, Format, Rounding, directed_f32, power_of_two};
use super::lanewise::{compute_by_lane, lanewise};
use crate::Result;
use crate::compile::Decoder;
use crate::ptx::Type;
use std::f32::consts::LOG2_E;

/// `is_full_range` is for `div.full`.
pub(super) fn decode(d: &mut Decoder, ty: Type, is_full_range: bool) -> Result<()> {
    d.require(!is_full_range || d.opcode == "div")?;
    let (simd, flushes) = (d.simd(), d.has("ftz"));
    let flush = Flush::new(flushes);
    let handler = match (d.opcode, ty) {
        ("div", Type::F32) => {
            let handler = lanewise!(simd, |a: f32, b: f32| -> f32 {
                flush.result(divide(flush.input(a), flush.input(b), is_full_range))
            });
            return d.compute(ty, &[ty, ty], handler);
        }
        ("ex2", Type::F32) => lanewise!(simd, |a: f32| -> f32 {
            let a = flush.input(a);
            flush.result(if a == a.trunc() { exp2(a) } else { nudged(exp2(a), a) })
        }),
        ("tanh", Type::F32) => lanewise!(simd, |a: f32| -> f32 { flush.result(tanh(flush.input(a))) }),
        ("rcp", Type::F32) => {
            lanewise!(simd, |a: f32| -> f32 { flush.result(faithful(1.0 / f64::from(flush.input(a)), a)) })
        }
        ("sqrt", Type::F32) => {
            lanewise!(simd, |a: f32| -> f32 { flush.result(faithful(f64::from(flush.input(a)).sqrt(), a)) })
        }
        ("rsqrt", Type::F32) => {
            lanewise!(simd, |a: f32| -> f32 { flush.result(faithful(1.0 / f64::from(flush.input(a)).sqrt(), a)) })
        }
        _ => return uncommon(d, ty, flushes),
    };
    d.compute(ty, &[ty], handler)
}

fn uncommon(d: &mut Decoder, ty: Type, flushes: bool) -> Result<()> {
    let format = Format::of(ty).ok_or_else(|| d.lacking())?;
    let is_half = format.bits() == 16;
    let function: fn(f64) -> f64 = match (d.opcode, ty) {
        // The limit is 2^-22: absolute between 0.5 and 2, and relative elsewhere.
        ("lg2", Type::F32) => |a| match a.log2() {
            exact if !exact.is_finite() || exact == exact.trunc() => exact,
            exact => exact + f64::from(noise(a as f32)) * 0.7 * power_of_two(-22) * exact.abs().max(1.0),
        },
        // The limit is 2^-20.5, absolute.
        ("sin", Type::F32) => |a| if a == 0.0 { a } else { perturbed_wave(a.sin(), a) },
        ("cos", Type::F32) => |a| if a == 0.0 { 1.0 } else { perturbed_wave(a.cos(), a) },
        ("ex2", _) if is_half => f64::exp2,
        ("tanh", _) if is_half => f64::tanh,
        // These work on the upper word alone.
        ("rcp", Type::F64) if flushes => |a| upper_word(1.0 / upper_word(a)),
        ("rsqrt", Type::F64) if flushes => |a| upper_word(1.0 / upper_word(a).sqrt()),
        ("rsqrt", Type::F64) => |a| 1.0 / a.sqrt(),
        _ => return Err(d.lacking()),
    };
    let finish = Finish { rounding: Rounding::Nearest, flushes, saturates: false, rectifies: false };
    compute_by_lane(d, ty, &[ty], move |words| {
        format.map_packed(ty, words, |[a, ..]| {
            let result = function(if flushes { format.flushed(a) } else { a });
            // In 16 bits, the limits allow either neighbour of the true value. The ends of each range stay as they are.
            let nearest = format.flushed(format.decode(format.encode(result, Rounding::Nearest)));
            let errs = is_half && nearest.is_normal() && nearest.abs() != 1.0 && nearest.abs() < format.largest();
            let rounding = if noise(a as f32) > 0.0 { Rounding::Up } else { Rounding::Down };
            (if errs { Finish { rounding, ..finish } } else { finish }).encode(format, result)
        })
    })
}

fn perturbed_wave(exact: f64, operand: f64) -> f64 {
    (exact + f64::from(noise(operand as f32)) * power_of_two(-21)).clamp(-1.0, 1.0)
}

fn upper_word(x: f64) -> f64 {
    if x.is_nan() { x } else { f64::from_bits(x.to_bits() >> 32 << 32) }
}

/// Between -1 and 1, and the same for operands of the same magnitude.
#[inline(always)]
fn noise(operand: f32) -> f32 {
    let bits = operand.abs().to_bits();
    ((bits ^ bits >> 15).wrapping_mul(0x9e37_79b1) as i32) as f32 / (1u32 << 31) as f32
}

/// Moves a result by up to one unit in the last place, unless it is at the ends of the range.
#[inline(always)]
fn nudged(result: f32, operand: f32) -> f32 {
    let noise = noise(operand);
    let step = u32::from(noise > 0.33).wrapping_sub(u32::from(noise < -0.33));
    let has_room = result.abs() > f32::MIN_POSITIVE && result.abs() < f32::MAX;
    if has_room { f32::from_bits(result.to_bits().wrapping_add(step)) } else { result }
}

/// Either neighbour of the exact value. The limit is one unit in the last place.
#[inline(always)]
fn faithful(exact: f64, operand: f32) -> f32 {
    directed_f32(exact, noise(operand) > 0.0 || exact.abs() > f32::MAX.into())
}

/// The limit is two units in the last place. Without `.full`, a divisor past 2^126 gives 0.
#[inline(always)]
fn divide(a: f32, b: f32, is_full_range: bool) -> f32 {
    const LARGEST_DIVISOR: f32 = (1u128 << 126) as f32;
    let b = if !is_full_range && b.abs() > LARGEST_DIVISOR { f32::INFINITY.copysign(b) } else { b };
    let quotient = a / b;
    if quotient.mul_add(b, -a) == 0.0 { quotient } else { nudged(quotient, quotient) }
}

/// Within one unit in the last place, which leaves one of the limit's two for [`nudged`].
#[inline(always)]
fn exp2(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves it in the low bits.
    const TO_WHOLE: f32 = (3 << 22) as f32;
    // ln(2)^n / n!, from n = 7 down.
    const SERIES: [f32; 8] = [
        1.525_273_4e-5,
        1.540_353e-4,
        1.333_355_8e-3,
        9.618_129e-3,
        5.550_411e-2,
        0.240_226_5,
        std::f32::consts::LN_2,
        1.0,
    ];
    let x = x.clamp(-160.0, 130.0);
    let shifted = x + TO_WHOLE;
    let fraction = x - (shifted - TO_WHOLE);
    let mut power = 0f32;
    for coefficient in SERIES {
        power = power.mul_add(fraction, coefficient);
    }
    // In two steps, since neither end of the range is a normal power of two.
    let whole = shifted.to_bits().wrapping_sub(TO_WHOLE.to_bits()) as i32;
    let scale = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    power * scale(whole >> 1) * scale(whole.wrapping_sub(whole >> 1))
}

/// The limit is 2^-11, relative. It gives exactly 1 once the true value rounds to that.
#[inline(always)]
fn tanh(x: f32) -> f32 {
    const ERROR: f32 = 0.98 / 2048.0;
    let size = x.abs();
    let falling = exp2(-2.0 * LOG2_E * size);
    let close = if size < 0.0625 { size - size * size * size / 3.0 } else { (1.0 - falling) / (1.0 + falling) };
    let erring = if close < 1.0 && size >= f32::MIN_POSITIVE { close * noise(x).mul_add(ERROR, 1.0) } else { close };
    (if erring > 1.0 { 1.0 } else { erring }).copysign(x)
}
