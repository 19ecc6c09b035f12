//! `atom` and `red`. Lanes take their turns in order.

use super::access::{Access, take_cache_hints, take_ordering};
use super::float::Finish;
use super::format::{Format, NAN, Rounding};
use super::lanewise::{read_lane, row_count, write_lane};
use crate::Result;
use crate::compile::{Data, Decoder};
use crate::lanes::{Row, each};
use crate::ptx::Type;
use crate::run::{Handler, Stop};

const OPERATIONS: [&str; 10] = ["add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"];

pub(super) fn decode(d: &mut Decoder) -> Result<()> {
    take_ordering(d);
    let has_policy = take_cache_hints(d);
    let operation = d.one_of(&OPERATIONS).ok_or_else(|| d.lacking())?;
    let (space, ty) = (d.space(), d.ty()?);
    let is_half = matches!(ty, Type::F16 | Type::F16x2 | Type::Bf16 | Type::Bf16x2) && d.has("noftz");
    let is_float = is_half || matches!(ty, Type::F32 | Type::F64);
    d.require(ty.is_integer() && ty.bits() >= 16 || is_float && operation == "add")?;

    let results = usize::from(d.opcode == "atom");
    let values = if operation == "cas" { 2 } else { 1 };
    d.require(d.operands.len() == results + 1 + values + usize::from(has_policy))?;
    let operands = d.operands;
    let address = d.address(&operands[results], space)?;
    let mut inputs = vec![address.low, address.high];
    inputs.extend(d.input(&operands[results + 1], ty)?);
    inputs.extend(d.input(&operands[results + values], ty)?);
    let outputs = match results {
        0 => (0..row_count(ty)).map(|_| d.temporary(ty)).collect(),
        _ => d.output(&operands[0], ty)?,
    };
    let handler = handler(Access::new(&address, ty.bytes(), "updates"), operation, ty, results > 0, d.simd());
    d.run(handler, outputs, inputs, Data::Loads { controls: 0b11 });
    Ok(())
}

fn handler(access: Access, operation: &'static str, ty: Type, has_result: bool, simd: crate::Simd) -> Handler {
    let (rows, adds_floats) = (row_count(ty), ty == Type::F32);
    simd.compile(
        #[inline(always)]
        move |simd, context, operands, on| {
            let mut is_waiting = false;
            let (mut remaining, mut offsets) = (on, Row::ZERO);
            while remaining != 0 {
                let mut places = access.check(simd, context, &operands[rows..], remaining, &mut offsets)?;
                for lane in each(places.lanes) {
                    // A backward pass does little else.
                    if adds_floats && !context.rules.is_shadow {
                        let old = places.read(lane);
                        places.write(lane, float_sum(old, context.row(operands[3])[lane], places.is_global));
                        context.set_lane(operands[0], lane, old);
                        continue;
                    }
                    let [b, c] = [1, 2].map(|operand| read_lane(context, &operands[operand * rows + 2..], ty, lane));
                    let old = places.bytes(lane).iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                    let new = match context.rules.is_shadow {
                        // Memory keeps the tag of the first NaN that reached it.
                        true if old == 0 || operation == "exch" => c,
                        true => old,
                        false => updated(operation, ty, old, b, c),
                    };
                    places.bytes(lane).copy_from_slice(&new.to_le_bytes()[..ty.bytes()]);
                    write_lane(context, operands, ty, lane, old);
                    // A lock that is held, or a flag that is only being read.
                    is_waiting |= has_result && ty.is_integer() && new == old;
                }
                remaining &= !places.lanes;
            }
            if is_waiting { Err(Stop::Poll) } else { Ok(()) }
        },
    )
}

/// In f32 it flushes subnormal numbers, except in shared memory.
fn float_sum(a: u32, b: u32, is_global: bool) -> u32 {
    let flushed = |x: f32| if is_global && x.is_subnormal() { 0.0f32.copysign(x) } else { x };
    let sum = flushed(flushed(f32::from_bits(a)) + flushed(f32::from_bits(b)));
    if sum.is_nan() { NAN } else { sum }.to_bits()
}

fn updated(operation: &str, ty: Type, old: u64, b: u64, c: u64) -> u64 {
    if let Some(format) = Format::of(ty) {
        let finish = Finish { rounding: Rounding::Nearest, flushes: false, saturates: false, rectifies: false };
        return format.map_packed(ty, [old, b, 0, 0], |[old, b, ..]| finish.encode(format, old + b));
    }
    let unused = 64 - ty.bits();
    let rank = |bits: &u64| if ty.is_signed() { i128::from((bits << unused) as i64) } else { i128::from(*bits) };
    let new = match operation {
        "add" => old.wrapping_add(b),
        "min" => std::cmp::min_by_key(old, b, rank),
        "max" => std::cmp::max_by_key(old, b, rank),
        "and" => old & b,
        "or" => old | b,
        "xor" => old ^ b,
        "inc" if old >= b => 0,
        "inc" => old + 1,
        "dec" if old == 0 || old > b => b,
        "dec" => old - 1,
        "cas" if rank(&old) != rank(&b) => old,
        _ => c,
    };
    new << unused >> unused
}
