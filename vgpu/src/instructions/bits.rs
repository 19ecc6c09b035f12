//! Logic, shifts and bit fields.

use super::lanewise::{compute_by_lane, lanewise};
use crate::Result;
use crate::compile::{Data, Decoder};
use crate::lanes::flag;
use crate::ptx::{Operand, Type};

const U32: Type = Type::Unsigned(32);

pub(super) fn logic(d: &mut Decoder, ty: Type) -> Result<()> {
    d.require(matches!(ty, Type::Bits(16..)))?;
    let simd = d.simd();
    let handler = match (d.opcode, ty.bits() == 64) {
        ("not", false) => return d.compute(ty, &[ty], lanewise!(simd, |a: u32| -> u32 { !a })),
        ("not", true) => return d.compute(ty, &[ty], lanewise!(simd, |a: [u32; 2]| -> [u32; 2] { [!a[0], !a[1]] })),
        ("and", false) => lanewise!(simd, |a: u32, b: u32| -> u32 { a & b }),
        ("or", false) => lanewise!(simd, |a: u32, b: u32| -> u32 { a | b }),
        (_, false) => lanewise!(simd, |a: u32, b: u32| -> u32 { a ^ b }),
        ("and", true) => lanewise!(simd, |a: [u32; 2], b: [u32; 2]| -> [u32; 2] { [a[0] & b[0], a[1] & b[1]] }),
        ("or", true) => lanewise!(simd, |a: [u32; 2], b: [u32; 2]| -> [u32; 2] { [a[0] | b[0], a[1] | b[1]] }),
        (_, true) => lanewise!(simd, |a: [u32; 2], b: [u32; 2]| -> [u32; 2] { [a[0] ^ b[0], a[1] ^ b[1]] }),
    };
    d.compute(ty, &[ty, ty], handler)
}

pub(super) fn decode(d: &mut Decoder) -> Result<()> {
    let ty = d.ty()?;
    let width = ty.bits();
    let smallest = if matches!(d.opcode, "shl" | "shr") { 16 } else { 32 };
    d.require(ty.is_integer() && width >= smallest)?;
    match d.opcode {
        "shl" | "shr" => shift(d, ty),
        "shf" if width == 32 => funnel_shift(d),
        "lop3" if width == 32 => look_up(d),
        "prmt" if width == 32 => permute(d),
        "bfe" => extract(d, ty),
        "bfi" => insert(d, ty),
        "popc" => compute_by_lane(d, U32, &[ty], move |[a, ..]| (a << (64 - width)).count_ones().into()),
        "clz" => compute_by_lane(d, U32, &[ty], move |[a, ..]| (a << (64 - width)).leading_zeros().min(width).into()),
        "brev" => compute_by_lane(d, ty, &[ty], move |[a, ..]| a.reverse_bits() >> (64 - width)),
        "bfind" => {
            let as_shift = d.has("shiftamt");
            compute_by_lane(d, U32, &[ty], move |[a, ..]| {
                let bits = if ty.is_signed() && (a as i64) < 0 { !a } else { a };
                bits.checked_ilog2().map_or(u32::MAX, |top| if as_shift { width - 1 - top } else { top }).into()
            })
        }
        _ => Err(d.lacking()),
    }
}

/// A shift by the width or more moves every bit out.
fn shift(d: &mut Decoder, ty: Type) -> Result<()> {
    let simd = d.simd();
    // Nearly every count is a small constant, which needs no care and is the same in all lanes.
    if let [_, _, Operand::Integer(by @ 1..32)] = *d.operands {
        let by = by as u32;
        let handler = match (d.opcode, ty.bits() == 64, ty.is_signed()) {
            ("shl", false, _) => lanewise!(simd, |a: u32| -> u32 { a << (by % 32) }),
            ("shl", true, _) => lanewise!(simd, |a: [u32; 2]| -> [u32; 2] {
                [a[0] << (by % 32), a[1] << (by % 32) | a[0] >> (by.wrapping_neg() % 32)]
            }),
            (_, false, false) => lanewise!(simd, |a: u32| -> u32 { a >> (by % 32) }),
            (_, false, true) => lanewise!(simd, |a: i32| -> i32 { a >> (by % 32) }),
            (_, true, is_signed) => lanewise!(simd, |a: [u32; 2]| -> [u32; 2] {
                let high = if is_signed { (a[1] as i32 >> (by % 32)) as u32 } else { a[1] >> (by % 32) };
                [a[0] >> (by % 32) | a[1] << (by.wrapping_neg() % 32), high]
            }),
        };
        return d.compute(ty, &[ty, U32], handler);
    }
    let handler = match (d.opcode, ty.bits() == 64, ty.is_signed()) {
        ("shl", false, _) => lanewise!(simd, |a: u32, by: u32| -> u32 { a.unbounded_shl(by) }),
        ("shl", true, _) => lanewise!(simd, |a: [u32; 2], by: u32| -> [u32; 2] {
            let carried = a[0].unbounded_shr(32u32.wrapping_sub(by)) | a[0].unbounded_shl(by.wrapping_sub(32));
            [a[0].unbounded_shl(by), a[1].unbounded_shl(by) | carried]
        }),
        (_, false, false) => lanewise!(simd, |a: u32, by: u32| -> u32 { a.unbounded_shr(by) }),
        (_, false, true) => lanewise!(simd, |a: i32, by: u32| -> i32 { a >> by.min(31) }),
        (_, true, false) => lanewise!(simd, |a: u64, by: u32| -> u64 { a.unbounded_shr(by) }),
        (_, true, true) => lanewise!(simd, |a: i64, by: u32| -> i64 { a >> by.min(63) }),
    };
    d.compute(ty, &[ty, U32], handler)
}

fn funnel_shift(d: &mut Decoder) -> Result<()> {
    let is_left = d.one_of(&["l", "r"]).ok_or_else(|| d.lacking())? == "l";
    let wraps = d.one_of(&["wrap", "clamp"]).ok_or_else(|| d.lacking())? == "wrap";
    let handler = lanewise!(d.simd(), |low: u32, high: u32, by: u32| -> u32 {
        let by = if wraps { by % 32 } else { by.min(32) };
        let right = if is_left { 32 - by } else { by };
        low.unbounded_shr(right) | high.unbounded_shl(32 - right)
    });
    d.compute(Type::B32, &[Type::B32; 3], handler)
}

/// `lop3`: bit `4a + 2b + c` of the table is the result for those three bits.
fn look_up(d: &mut Decoder) -> Result<()> {
    let handler = lanewise!(d.simd(), |a: u32, b: u32, c: u32, table: u32| -> u32 {
        let choose = |by: u32, set: u32, clear: u32| by & set | !by & clear;
        let pair = |at: u32| choose(c, flag(table >> (at + 1) & 1 == 1), flag(table >> at & 1 == 1));
        choose(a, choose(b, pair(6), pair(4)), choose(b, pair(2), pair(0)))
    });
    d.compute(Type::B32, &[Type::B32; 4], handler)
}

/// `prmt`: each nibble of the selector picks one of eight bytes, or with its top bit that byte's sign.
fn permute(d: &mut Decoder) -> Result<()> {
    let [result, sources @ ..] = d.exactly::<4>()?;
    let handler = lanewise!(d.simd(), |a: u32, b: u32, selector: u32| -> u32 {
        let byte = |index: u32| {
            let nibble = selector >> (4 * index);
            let byte = (if nibble & 4 == 0 { a } else { b }) >> (8 * (nibble & 3));
            ((if nibble & 8 == 0 { byte } else { flag(byte & 0x80 != 0) }) & 0xff) << (8 * index)
        };
        byte(0) | byte(1) | byte(2) | byte(3)
    });
    let inputs = sources.iter().map(|source| d.word(source, Type::B32)).collect::<Result<_>>()?;
    let outputs = d.output(result, Type::B32)?;
    d.run(handler, outputs, inputs, Data::Moves { controls: 0b100 });
    Ok(())
}

/// `bfe`. A signed field is extended from its top bit, or from the value's if it runs past that.
fn extract(d: &mut Decoder, ty: Type) -> Result<()> {
    let simd = d.simd();
    let handler = match (ty.bits(), ty.is_signed()) {
        (32, false) => lanewise!(simd, |a: u32, start: u32, length: u32| -> u32 {
            a.unbounded_shr(start & 0xff) & !u32::MAX.unbounded_shl(length & 0xff)
        }),
        (32, true) => lanewise!(simd, |a: i32, start: u32, length: u32| -> i32 {
            let unused = 32u32.saturating_sub(length & 0xff);
            (a >> (start & 0xff).min(31)).unbounded_shl(unused) >> unused.min(31)
        }),
        (_, false) => lanewise!(simd, |a: u64, start: u32, length: u32| -> u64 {
            a.unbounded_shr(start & 0xff) & !u64::MAX.unbounded_shl(length & 0xff)
        }),
        (_, true) => lanewise!(simd, |a: i64, start: u32, length: u32| -> i64 {
            let unused = 64u32.saturating_sub(length & 0xff);
            (a >> (start & 0xff).min(63)).unbounded_shl(unused) >> unused.min(63)
        }),
    };
    d.compute(ty, &[ty, U32, U32], handler)
}

/// `bfi`
fn insert(d: &mut Decoder, ty: Type) -> Result<()> {
    let handler = match ty.bits() {
        32 => lanewise!(d.simd(), |field: u32, base: u32, start: u32, length: u32| -> u32 {
            let place = (!u32::MAX.unbounded_shl(length & 0xff)).unbounded_shl(start & 0xff);
            base & !place | field.unbounded_shl(start & 0xff) & place
        }),
        _ => lanewise!(d.simd(), |field: u64, base: u64, start: u32, length: u32| -> u64 {
            let place = (!u64::MAX.unbounded_shl(length & 0xff)).unbounded_shl(start & 0xff);
            base & !place | field.unbounded_shl(start & 0xff) & place
        }),
    };
    d.compute(ty, &[ty, ty, U32, U32], handler)
}
