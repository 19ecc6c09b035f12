//! Instructions in which threads meet: shuffles, votes, reductions and barriers.

use crate::Result;
use crate::compile::{Barrier, Control, Data, Decoder, Work};
use crate::lanes::{ALL, Mask, Row, each, lanes_where, row};
use crate::ptx::Type;
use crate::run::{Context, Handler, Outcome, Stop};

/// What a lane gets from one that is not taking part. It is NaN in each float format.
const UNDEFINED: Row = Row::splat(u32::MAX);

pub(super) fn decode(d: &mut Decoder) -> Result<()> {
    match d.opcode {
        "bar" | "barrier" => barrier(d),
        "nanosleep" => {
            d.ty()?;
            d.run(Box::new(|_, _, _| Err(Stop::Poll)), Vec::new(), Vec::new(), Data::Tests);
            Ok(())
        }
        "activemask" => {
            let (simd, ty) = (d.simd(), d.ty()?);
            d.require(ty == Type::B32)?;
            let handler: Handler = Box::new(move |context, operands, on| {
                context.set_row(simd, operands[0], Row::splat(on), on);
                Ok(())
            });
            d.compute(ty, &[], handler)
        }
        opcode => match (d.has("sync"), opcode) {
            (false, _) => Err(d.lacking()),
            (true, "shfl") => shuffle(d),
            (true, "vote") => vote(d),
            (true, _) => reduce(d),
        },
    }
}

/// Waits for every lane that the member masks name.
#[inline(always)]
fn meet(context: &Context, members: u16, on: Mask) -> Outcome {
    if on == context.live {
        return Ok(());
    }
    context.converge(each(on).fold(0, |all, lane| all | context.row(members)[lane]), on)
}

fn shuffle(d: &mut Decoder) -> Result<()> {
    #[derive(Clone, Copy, PartialEq)]
    enum Mode {
        Up,
        Down,
        Butterfly,
        Index,
    }
    let modes = [("up", Mode::Up), ("down", Mode::Down), ("bfly", Mode::Butterfly), ("idx", Mode::Index)];
    let (_, mode) = d.take(|suffix| modes.into_iter().find(|(name, _)| *name == suffix)).ok_or_else(|| d.lacking())?;
    let ty = d.ty()?;
    d.require(ty == Type::B32)?;
    let [result, sources @ ..] = d.exactly::<5>()?;
    let inputs = sources.iter().map(|source| d.word(source, ty)).collect::<Result<_>>()?;
    let (result, in_range) = d.output_and_predicate(result, ty)?;
    let handler = d.simd().compile(
        #[inline(always)]
        move |simd, context, operands, on| {
            meet(context, operands[5], on)?;
            // `limits` holds the last lane of a segment, and above it the bits that tell segments apart.
            let (amounts, limits) = (context.row(operands[3]), context.row(operands[4]));
            let segments = row!(|lane| limits[lane] >> 8 & 31);
            let edges = row!(|lane| lane as u32 & segments[lane] | limits[lane] & 31 & !segments[lane]);
            let wanted = match mode {
                Mode::Up => row!(|lane| (lane as u32).wrapping_sub(amounts[lane] & 31)),
                Mode::Down => row!(|lane| lane as u32 + (amounts[lane] & 31)),
                Mode::Butterfly => row!(|lane| lane as u32 ^ amounts[lane] & 31),
                Mode::Index => row!(|lane| lane as u32 & segments[lane] | amounts[lane] & 31 & !segments[lane]),
            };
            let in_range = match mode {
                Mode::Up => lanes_where!(simd, |lane| wanted[lane] as i32 >= edges[lane] as i32),
                _ => lanes_where!(simd, |lane| wanted[lane] <= edges[lane]),
            };
            let offered = context.row(operands[2]);
            let absent = if context.rules.is_shadow { &Row::ZERO } else { &UNDEFINED };
            let offered = if on == ALL { *offered } else { simd.select(on, offered, absent) };
            let result = simd.permute(&offered, &simd.select(in_range, &wanted, &row!(|lane| lane as u32)));
            context.set_row(simd, operands[0], result, on);
            context.set_predicate(operands[1], in_range, on);
            Ok(())
        },
    );
    let in_range = in_range.unwrap_or_else(|| d.temporary(Type::Pred));
    d.run(handler, vec![result, in_range], inputs, Data::Moves { controls: 0b1110 });
    Ok(())
}

fn vote(d: &mut Decoder) -> Result<()> {
    let mode = d.one_of(&["all", "any", "uni", "ballot"]).ok_or_else(|| d.lacking())?;
    let ty = d.ty()?;
    d.require(ty == if mode == "ballot" { Type::B32 } else { Type::Pred })?;
    let handler: Handler = Box::new(move |context, operands, on| {
        meet(context, operands[2], on)?;
        let votes = context.predicate(operands[1]);
        for lane in each(on) {
            let voters = context.row(operands[2])[lane] & on;
            let result = match (mode, votes & voters) {
                ("all", yes) => u32::from(yes == voters),
                ("any", yes) => u32::from(yes != 0),
                ("uni", yes) => u32::from(yes == voters || yes == 0),
                (_, yes) => yes,
            };
            super::lanewise::write_lane(context, operands, ty, lane, result.into());
        }
        Ok(())
    });
    d.compute(ty, &[Type::Pred, Type::B32], handler)
}

/// `redux`
fn reduce(d: &mut Decoder) -> Result<()> {
    let operation = d.one_of(&["add", "min", "max", "and", "or", "xor"]).ok_or_else(|| d.lacking())?;
    let ty = d.ty()?;
    d.require(ty.is_integer() && ty.bits() == 32)?;
    let combine: fn(u32, u32) -> u32 = match (operation, ty.is_signed()) {
        ("add", _) => u32::wrapping_add,
        ("min", false) => u32::min,
        ("max", false) => u32::max,
        ("min", true) => |a, b| (a as i32).min(b as i32) as u32,
        ("max", true) => |a, b| (a as i32).max(b as i32) as u32,
        ("and", _) => |a, b| a & b,
        ("or", _) => |a, b| a | b,
        _ => |a, b| a ^ b,
    };
    let handler: Handler = Box::new(move |context, operands, on| {
        meet(context, operands[2], on)?;
        let (values, members) = (*context.row(operands[1]), *context.row(operands[2]));
        let mut latest = None;
        for lane in each(on) {
            let (_, result) = *latest.insert(latest.filter(|&(mask, _)| mask == members[lane]).unwrap_or_else(|| {
                (
                    members[lane],
                    each(members[lane] & on).map(|member| values[member]).reduce(combine).unwrap_or(u32::MAX),
                )
            }));
            context.set_lane(operands[0], lane, result);
        }
        Ok(())
    });
    d.compute(ty, &[ty, Type::B32], handler)
}

fn barrier(d: &mut Decoder) -> Result<()> {
    d.has("cta");
    d.has("aligned");
    let is_for_warp = d.has("warp");
    let (kind, ty) = match (d.one_of(&["sync", "arrive", "red"]), d.one_of(&["popc", "and", "or"])) {
        (Some("sync"), None) => (Barrier::Sync, None),
        (Some("arrive"), None) => (Barrier::Arrive, None),
        (Some("red"), Some("popc")) if d.has("u32") => (Barrier::Count, Some(Type::B32)),
        (Some("red"), Some("and")) if d.has("pred") => (Barrier::All, Some(Type::Pred)),
        (Some("red"), Some("or")) if d.has("pred") => (Barrier::Any, Some(Type::Pred)),
        _ => return Err(d.lacking()),
    };
    if is_for_warp {
        d.require(kind == Barrier::Sync)?;
        let [members] = d.exactly()?;
        let members = d.word(members, Type::B32)?;
        d.emit(Work::Control(Control::WarpBarrier), Vec::new(), vec![members], Data::Tests);
        return Ok(());
    }
    let zero = d.literal(0);
    let (result, which, vote) = match (ty, d.operands) {
        (Some(ty), [result, which @ .., vote]) => (d.output(result, ty)?[0], which, d.word(vote, Type::Pred)?),
        (_, which) => (d.temporary(Type::B32), which, zero),
    };
    let (number, threads) = match which {
        [number] => (d.word(number, Type::B32)?, zero),
        [number, threads] => (d.word(number, Type::B32)?, d.word(threads, Type::B32)?),
        _ => return Err(d.lacking()),
    };
    d.emit(Work::Control(Control::Barrier(kind)), vec![result], vec![number, threads, vote], Data::Tests);
    Ok(())
}
