//! `cvt`: conversions between integers and floats of every width.

use super::float::{Finish, saturated};
use super::format::{Flush, Format, Rounding, canonical, from_bf16, from_f16, to_bf16, to_f16};
use super::lanewise::{compute_by_lane, lanewise};
use crate::compile::{Data, Decoder};
use crate::ptx::Type;
use crate::run::Handler;
use crate::{Result, Simd};

/// Fills a word's upper bits as an integer of this type needs. Any other type is left as it is.
#[inline(always)]
pub(crate) fn extend(bits: u32, ty: Type) -> u32 {
    match ty {
        Type::Signed(width @ ..32) => ((bits << (32 - width)) as i32 >> (32 - width)) as u32,
        Type::Unsigned(width @ ..32) | Type::Bits(width @ ..32) => bits & u32::MAX >> (32 - width),
        _ => bits,
    }
}

pub(crate) fn extension(simd: Simd, ty: Type) -> Handler {
    let unused = 32 - ty.bits();
    if ty.is_signed() {
        lanewise!(simd, |a: i32| -> i32 { a << unused >> unused })
    } else {
        lanewise!(simd, |a: u32| -> u32 { a & u32::MAX >> unused })
    }
}

/// The upper half of a word that is extended to 64 bits by its sign.
pub(crate) fn sign_word(simd: Simd) -> Handler {
    lanewise!(simd, |a: i32| -> i32 { a >> 31 })
}

#[derive(Clone, Copy)]
struct Conversion {
    to: Type,
    from: Type,
    finish: Finish,
    /// From `.rni` and its kin.
    to_whole: Option<Rounding>,
    /// A value that is too large becomes the largest finite one.
    stays_finite: bool,
}

pub(super) fn decode(d: &mut Decoder) -> Result<()> {
    let (to, from) = (d.ty()?, d.ty()?);
    let mut finish = Finish::take(d);
    if d.has("rna") {
        finish.rounding = Rounding::NearestAway;
    }
    let to_whole = d.take(|suffix| Rounding::named(suffix.strip_suffix('i')?));
    let conversion = Conversion { to, from, finish, to_whole, stays_finite: d.has("satfinite") };
    let (to_values, from_values) =
        (values_in(to).ok_or_else(|| d.lacking())?, values_in(from).ok_or_else(|| d.lacking())?);
    d.require(to_values == from_values || from == Type::F32)?;
    d.require(from.is_integer() || !to.is_integer() || to_whole.is_some())?;
    d.require(!(to == Type::F64 && from.is_integer() && from.bits() == 64) || finish.rounding == Rounding::Nearest)?;
    if to.is_integer() && from.is_integer() && !finish.saturates {
        return resize(d, to, from);
    }
    let sources = &[from; 2][..to_values / from_values];
    match conversion.vectorised(d.simd()) {
        Some(handler) => d.compute(to, sources, handler),
        None => compute_by_lane(d, to, sources, move |[a, b, ..]| match (to_values, from_values) {
            (1, _) => conversion.one(a),
            // The first operand goes in the upper half.
            (_, 1) => conversion.one(a) << (to.bits() / 2) | conversion.one(b),
            _ => conversion.one(a >> (from.bits() / 2)) << (to.bits() / 2) | conversion.one(a),
        }),
    }
}

fn values_in(ty: Type) -> Option<usize> {
    match ty {
        Type::Pred | Type::Bits(_) | Type::E4m3 | Type::E5m2 => None,
        Type::F16x2 | Type::Bf16x2 | Type::E4m3x2 | Type::E5m2x2 => Some(2),
        _ => Some(1),
    }
}

/// From one integer type to another. Most of these are only moves.
fn resize(d: &mut Decoder, to: Type, from: Type) -> Result<()> {
    let [result, source] = d.exactly()?;
    let (inputs, outputs) = (d.extended(source, from)?, d.output(result, to)?);
    if to.bits() < 32 {
        d.run(extension(d.simd(), to), outputs, vec![inputs[0]], Data::Moves { controls: 0 });
        return Ok(());
    }
    d.copy(outputs[0], inputs[0]);
    match (outputs.get(1), inputs.get(1)) {
        (Some(&high), Some(&from_high)) => d.copy(high, from_high),
        (Some(&high), None) => d.extend_to(high, inputs[0], from.is_signed()),
        (None, _) => {}
    }
    Ok(())
}

impl Conversion {
    /// Converts one value, which is in the low bits.
    fn one(self, bits: u64) -> u64 {
        let Conversion { to, from, finish, .. } = self;
        let Some(source) = Format::of(from) else {
            let whole = if from.is_signed() { i128::from(bits as i64) } else { i128::from(bits) };
            return match Format::of(to) {
                None => clamped(whole, to),
                Some(Format::F64) => finish.encode(Format::F64, whole as f64),
                Some(format) => finish.encode(format, sticky(whole)),
            };
        };
        // `.ftz` is about f32 alone.
        let value =
            if finish.flushes && from == Type::F32 { source.flushed(source.decode(bits)) } else { source.decode(bits) };
        let value = self.to_whole.map_or(value, |rounding| rounding.to_whole(value));
        match Format::of(to) {
            None if value.is_nan() && (from == Type::F64 || to.bits() == 64) => 1 << (to.bits() - 1),
            None => clamped(value as i128, to),
            Some(format) => {
                let value = if self.stays_finite { value.clamp(-format.largest(), format.largest()) } else { value };
                Finish { flushes: finish.flushes && to == Type::F32, ..finish }.encode(format, value)
            }
        }
    }

    fn vectorised(self, simd: Simd) -> Option<Handler> {
        let Conversion { to, from, finish, to_whole, stays_finite } = self;
        if finish.rectifies || stays_finite {
            return None;
        }
        let flush = Flush::new(finish.flushes);
        let is_plain = finish.rounding == Rounding::Nearest && to_whole.is_none() && !finish.saturates;
        Some(match (to, from) {
            (Type::F32, Type::F32) if finish.saturates && to_whole.is_none() => {
                lanewise!(simd, |a: f32| -> f32 { saturated(flush.input(a).into()) as f32 })
            }
            (Type::Signed(32), Type::F32) if to_whole == Some(Rounding::Zero) => {
                lanewise!(simd, |a: f32| -> i32 { a as i32 })
            }
            (Type::Tf32, Type::F32) if finish.rounding == Rounding::NearestAway && !finish.saturates => {
                lanewise!(simd, |a: f32| -> u32 {
                    (if a.is_nan() { canonical(a).to_bits() } else { flush.input(a).to_bits() + 0x1000 }) & !0x1fff
                })
            }
            _ if !is_plain => return None,
            (Type::F32, Type::F16) => lanewise!(simd, |a: u32| -> f32 { canonical(from_f16(a)) }),
            (Type::F32, Type::Bf16) => lanewise!(simd, |a: u32| -> f32 { flush.result(from_bf16(a)) }),
            (Type::F32, Type::Signed(..=32)) => lanewise!(simd, |a: i32| -> f32 { a as f32 }),
            (Type::F32, Type::Unsigned(..=32)) => lanewise!(simd, |a: u32| -> f32 { a as f32 }),
            (Type::F32, Type::Signed(64)) => lanewise!(simd, |a: i64| -> f32 { a as f32 }),
            (Type::F16, Type::F32) => lanewise!(simd, |a: f32| -> u32 { to_f16(a) }),
            (Type::Bf16, Type::F32) => lanewise!(simd, |a: f32| -> u32 { to_bf16(flush.input(a)) }),
            (Type::F16x2, Type::F32) => lanewise!(simd, |a: f32, b: f32| -> u32 { to_f16(a) << 16 | to_f16(b) }),
            (Type::Bf16x2, Type::F32) => lanewise!(simd, |a: f32, b: f32| -> u32 { to_bf16(a) << 16 | to_bf16(b) }),
            _ => return None,
        })
    }
}

fn clamped(whole: i128, ty: Type) -> u64 {
    let least = if ty.is_signed() { -1 << (ty.bits() - 1) } else { 0 };
    whole.clamp(least, least + (1 << ty.bits()) - 1) as u64
}

/// An integer of up to 64 bits as an f64, whose last bit tells of any that did not fit.
fn sticky(whole: i128) -> f64 {
    let size = whole.unsigned_abs();
    let kept = if size >> 53 == 0 { size } else { size & !0x7ff | u128::from(size & 0x7ff != 0) << 11 };
    if whole < 0 { -(kept as f64) } else { kept as f64 }
}
