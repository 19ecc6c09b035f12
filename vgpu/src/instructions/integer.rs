//! Integer arithmetic. A 16-bit operand arrives extended to 32 bits, so it shares their code.

use super::lanewise::{compute_by_lane, lanewise, read_lane, row_count, write_lane};
use crate::compile::{Decoder, Role};
use crate::lanes::{each, lanes_where, row};
use crate::ptx::Type;
use crate::run::{Context, Handler, Outcome};
use crate::{Error, FaultKind, Result, Simd};

/// The halves of a 64-bit integer. Working on them by hand keeps them in their rows.
type Wide = [u32; 2];

#[inline(always)]
fn sum(a: Wide, b: Wide) -> Wide {
    let low = a[0].wrapping_add(b[0]);
    [low, a[1].wrapping_add(b[1]).wrapping_add(u32::from(low < a[0]))]
}

#[inline(always)]
fn product(a: Wide, b: Wide) -> Wide {
    let carried = ((u64::from(a[0]) * u64::from(b[0])) >> 32) as u32;
    [a[0].wrapping_mul(b[0]), carried.wrapping_add(a[0].wrapping_mul(b[1])).wrapping_add(a[1].wrapping_mul(b[0]))]
}

#[inline(always)]
fn signed_product(a: u32, b: u32) -> Wide {
    [a.wrapping_mul(b), ((i64::from(a as i32) * i64::from(b as i32)) >> 32) as u32]
}

pub(super) fn decode(d: &mut Decoder, ty: Type) -> Result<()> {
    d.require(matches!(ty, Type::Signed(16..) | Type::Unsigned(16..)))?;
    let simd = d.simd();
    let is_wide = ty.bits() == 64;
    if matches!(d.opcode, "add" | "sub") && ty == Type::Signed(32) && d.has("sat") {
        let sign = if d.opcode == "add" { 1 } else { -1 };
        return compute_by_lane(d, ty, &[ty, ty], move |[a, b, ..]| {
            (a as i64 + sign * b as i64).clamp(i32::MIN.into(), i32::MAX.into()) as u64
        });
    }
    let rectifies = matches!(d.opcode, "min" | "max") && ty == Type::Signed(32) && d.has("relu");
    let handler = match (d.opcode, is_wide, ty.is_signed()) {
        ("min", ..) if rectifies => lanewise!(simd, |a: i32, b: i32| -> i32 { a.min(b).max(0) }),
        ("max", ..) if rectifies => lanewise!(simd, |a: i32, b: i32| -> i32 { a.max(b).max(0) }),
        ("mul" | "mad", ..) => return multiply(d, ty),
        ("div" | "rem", false, is_signed) => divide_words(simd, is_signed, d.opcode == "rem"),
        ("div" | "rem", true, _) => divide_wide(ty, d.opcode == "rem"),
        ("add", false, _) => lanewise!(simd, |a: u32, b: u32| -> u32 { a.wrapping_add(b) }),
        ("sub", false, _) => lanewise!(simd, |a: u32, b: u32| -> u32 { a.wrapping_sub(b) }),
        ("add", true, _) => lanewise!(simd, |a: Wide, b: Wide| -> Wide { sum(a, b) }),
        ("sub", true, _) => lanewise!(simd, |a: [u32; 2], b: [u32; 2]| -> [u32; 2] {
            [a[0].wrapping_sub(b[0]), a[1].wrapping_sub(b[1]).wrapping_sub(u32::from(a[0] < b[0]))]
        }),
        ("min", false, true) => lanewise!(simd, |a: i32, b: i32| -> i32 { a.min(b) }),
        ("max", false, true) => lanewise!(simd, |a: i32, b: i32| -> i32 { a.max(b) }),
        ("min", false, false) => lanewise!(simd, |a: u32, b: u32| -> u32 { a.min(b) }),
        ("max", false, false) => lanewise!(simd, |a: u32, b: u32| -> u32 { a.max(b) }),
        ("min", true, true) => lanewise!(simd, |a: i64, b: i64| -> i64 { a.min(b) }),
        ("max", true, true) => lanewise!(simd, |a: i64, b: i64| -> i64 { a.max(b) }),
        ("min", true, false) => lanewise!(simd, |a: u64, b: u64| -> u64 { a.min(b) }),
        ("max", true, false) => lanewise!(simd, |a: u64, b: u64| -> u64 { a.max(b) }),
        ("neg", false, true) => lanewise!(simd, |a: i32| -> i32 { a.wrapping_neg() }),
        ("neg", true, true) => lanewise!(simd, |a: i64| -> i64 { a.wrapping_neg() }),
        ("abs", false, true) => lanewise!(simd, |a: i32| -> i32 { a.wrapping_abs() }),
        ("abs", true, true) => lanewise!(simd, |a: i64| -> i64 { a.wrapping_abs() }),
        _ => return Err(d.lacking()),
    };
    let operands = if matches!(d.opcode, "neg" | "abs") { 1 } else { 2 };
    d.compute(ty, &[ty; 2][..operands], handler)?;
    if d.opcode == "add" && ty.bits() >= 32 {
        d.mark(Role::Adds);
    }
    Ok(())
}

fn multiply(d: &mut Decoder, ty: Type) -> Result<()> {
    let simd = d.simd();
    let part = d.one_of(&["lo", "hi", "wide"]).ok_or_else(|| d.lacking())?;
    let to = if part == "wide" { ty.resized(2 * ty.bits()) } else { ty };
    d.require(to.bits() <= 64)?;
    let adds = d.opcode == "mad";
    let from = &[ty, ty, to][..2 + usize::from(adds)];
    let handler = match (part, to, adds) {
        ("hi", Type::Unsigned(32), false) => {
            lanewise!(simd, |a: u32, b: u32| -> u32 { ((u64::from(a) * u64::from(b)) >> 32) as u32 })
        }
        ("hi", Type::Signed(32), false) => {
            lanewise!(simd, |a: i32, b: i32| -> i32 { ((i64::from(a) * i64::from(b)) >> 32) as i32 })
        }
        ("hi", ..) => {
            let whole = move |bits: u64| if ty.is_signed() { i128::from(bits as i64) } else { i128::from(bits) };
            return compute_by_lane(d, to, from, move |[a, b, c, _]| {
                ((whole(a).wrapping_mul(whole(b)) >> ty.bits()) as u64).wrapping_add(c)
            });
        }
        ("wide", Type::Signed(64), false) => lanewise!(simd, |a: u32, b: u32| -> Wide { signed_product(a, b) }),
        ("wide", Type::Unsigned(64), false) => lanewise!(simd, |a: u32, b: u32| -> Wide { product([a, 0], [b, 0]) }),
        ("wide", Type::Signed(64), true) => {
            lanewise!(simd, |a: u32, b: u32, c: Wide| -> Wide { sum(signed_product(a, b), c) })
        }
        ("wide", Type::Unsigned(64), true) => {
            lanewise!(simd, |a: u32, b: u32, c: Wide| -> Wide { sum(product([a, 0], [b, 0]), c) })
        }
        (_, _, false) if to.bits() == 64 => lanewise!(simd, |a: Wide, b: Wide| -> Wide { product(a, b) }),
        (_, _, true) if to.bits() == 64 => {
            lanewise!(simd, |a: Wide, b: Wide, c: Wide| -> Wide { sum(product(a, b), c) })
        }
        (_, _, false) => lanewise!(simd, |a: u32, b: u32| -> u32 { a.wrapping_mul(b) }),
        (_, _, true) => lanewise!(simd, |a: u32, b: u32, c: u32| -> u32 { a.wrapping_mul(b).wrapping_add(c) }),
    };
    d.compute(to, from, handler)
}

/// PTX leaves the result open. It is all ones here, unless the device is set to call it a fault.
fn divided_by_zero(context: &mut Context) -> Outcome {
    if context.rules.division_by_zero_fails {
        return Err(context.fail(Error::fault(FaultKind::Error, "divides an integer by zero")));
    }
    Ok(())
}

/// CPUs have no vector instruction for this. The quotient of two words is exact in f64 once it is truncated.
fn divide_words(simd: Simd, is_signed: bool, wants_remainder: bool) -> Handler {
    // Adding this leaves a whole number in the low bits of an f64.
    const TO_BITS: f64 = (1u64 << 52) as f64;
    simd.compile(
        #[inline(always)]
        move |simd, context, operands, on| {
            let (a, b) = (*context.row(operands[1]), *context.row(operands[2]));
            if lanes_where!(simd, |lane| b[lane] == 0) & on != 0 {
                divided_by_zero(context)?;
            }
            let result = row!(|lane| {
                let (a, b) = (a[lane], b[lane]);
                let magnitude = |x: u32| f64::from(if is_signed { (x as i32).unsigned_abs() } else { x });
                let size = ((magnitude(a) / magnitude(b)).trunc() + TO_BITS).to_bits() as u32;
                let quotient = if is_signed && ((a ^ b) as i32) < 0 { size.wrapping_neg() } else { size };
                let result = if wants_remainder { a.wrapping_sub(quotient.wrapping_mul(b)) } else { quotient };
                if b == 0 { u32::MAX } else { result }
            });
            context.set_row(simd, operands[0], result, on);
            Ok(())
        },
    )
}

fn divide_wide(ty: Type, wants_remainder: bool) -> Handler {
    Box::new(move |context, operands, on| {
        for lane in each(on) {
            let [a, b] = [1, 2].map(|operand| read_lane(context, &operands[operand * row_count(ty)..], ty, lane));
            let result = match (ty.is_signed(), wants_remainder) {
                _ if b == 0 => divided_by_zero(context).map(|()| u64::MAX)?,
                (true, false) => (a as i64).wrapping_div(b as i64) as u64,
                (true, true) => (a as i64).wrapping_rem(b as i64) as u64,
                (false, false) => a / b,
                (false, true) => a % b,
            };
            write_lane(context, operands, ty, lane, result);
        }
        Ok(())
    })
}

/// `dp4a`: the dot product of two words' bytes, plus a third word.
pub(super) fn dot_product(d: &mut Decoder) -> Result<()> {
    let (left, right) = (d.ty()?, d.ty()?);
    d.require([left, right].iter().all(|ty| matches!(ty, Type::Signed(32) | Type::Unsigned(32))))?;
    let byte = |word: u32, index: u32, ty: Type| super::extend(word >> (8 * index), ty.resized(8));
    let handler = lanewise!(d.simd(), |a: u32, b: u32, c: u32| -> u32 {
        (0..4).fold(c, |sum, index| sum.wrapping_add(byte(a, index, left).wrapping_mul(byte(b, index, right))))
    });
    d.compute(Type::B32, &[Type::B32; 3], handler)
}
