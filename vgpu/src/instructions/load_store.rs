//! `ld` and `st`.

use super::access::{Access, Plain, take_cache_hints, take_ordering};
use crate::compile::{Data, Decoder, Role};
use crate::lanes::{ALL, LANES, Row, first, row};
use crate::ptx::{Operand, Space, Type};
use crate::run::{Handler, Stop};
use crate::{Result, Simd};

/// The part of memory that goes to or from one row.
trait Piece: Plain + Default + Into<u32> {
    fn truncated(word: u32) -> Self;
}

macro_rules! pieces {
    ($($ty:ty),*) => {$(
        impl Piece for $ty {
            #[inline(always)]
            fn truncated(word: u32) -> $ty {
                word as $ty
            }
        }
    )*};
}
pieces!(u8, u16, u32);

/// What `ld` and `st` have in common.
struct Transfer<'a, 'b> {
    space: Space,
    ty: Type,
    count: usize,
    /// It is volatile or atomic, as in a loop that waits for another thread.
    is_ordered: bool,
    operands: &'b [Operand<'a>],
}

impl<'a, 'b> Transfer<'a, 'b> {
    fn take(d: &mut Decoder<'a, 'b>) -> Result<Self> {
        let (is_ordered, has_policy) = (take_ordering(d), take_cache_hints(d));
        let count = d.one_of(&["v2", "v4"]).map_or(1, |vector| if vector == "v2" { 2 } else { 4 });
        let (space, ty) = (d.space(), d.ty()?);
        d.require(ty != Type::Pred && count * ty.bytes() <= 16)?;
        let operands = if has_policy { &d.exactly::<3>()?[..2] } else { d.exactly::<2>()? };
        Ok(Transfer { space, ty, count, is_ordered, operands })
    }

    fn size(&self) -> usize {
        self.count * self.ty.bytes()
    }
}

/// Calls the version of a function for the size of a transfer's pieces, and their number.
macro_rules! for_shape {
    ($transfer:expr, $function:ident $arguments:tt) => {{
        let piece = $transfer.ty.bytes().min(4);
        match (piece, $transfer.size() / piece) {
            (1, 1) => $function::<u8, 1> $arguments,
            (1, 2) => $function::<u8, 2> $arguments,
            (1, _) => $function::<u8, 4> $arguments,
            (2, 1) => $function::<u16, 1> $arguments,
            (2, 2) => $function::<u16, 2> $arguments,
            (2, _) => $function::<u16, 4> $arguments,
            (_, 1) => $function::<u32, 1> $arguments,
            (_, 2) => $function::<u32, 2> $arguments,
            _ => $function::<u32, 4> $arguments,
        }
    }};
}

pub(super) fn load(d: &mut Decoder) -> Result<()> {
    let transfer = Transfer::take(d)?;
    let Transfer { ty, count, operands, .. } = transfer;
    let outputs = d.outputs(&operands[0], count, ty)?;
    if let Some(arguments) = d.arguments(&operands[1], ty, count)? {
        outputs.into_iter().zip(arguments).for_each(|(to, from)| d.copy(to, from));
        return Ok(());
    }
    let address = d.address(&operands[1], transfer.space)?;
    let access = Access::new(&address, transfer.size(), "reads");
    let handler = for_shape!(transfer, loader(d.simd(), access, ty.is_signed(), transfer.is_ordered));
    d.run(handler, outputs, vec![address.low, address.high], Data::Loads { controls: 0b11 });
    if address.space == Space::Param {
        d.mark(Role::LoadsArgument { offset: address.offset, size: ty.bytes().min(4), is_signed: ty.is_signed() });
    }
    Ok(())
}

fn loader<T: Piece, const COUNT: usize>(simd: Simd, access: Access, is_signed: bool, polls: bool) -> Handler {
    simd.compile(
        #[inline(always)]
        move |simd, context, operands, on| {
            let unused = if is_signed { 32 - 8 * size_of::<T>() } else { 0 };
            let (mut remaining, mut offsets) = (on, Row::ZERO);
            while remaining != 0 {
                let places = access.check(simd, context, &operands[COUNT..], remaining, &mut offsets)?;
                let extended = |piece: T| ((piece.into() << unused) as i32 >> unused) as u32;
                if places.is_uniform {
                    for (piece, value) in places.read::<[T; COUNT]>(first(places.lanes)).into_iter().enumerate() {
                        context.set_row(simd, operands[piece], Row::splat(extended(value)), places.lanes);
                    }
                } else if COUNT > 1
                    || !places.read_consecutive(
                        simd,
                        #[inline(always)]
                        |values: &[T; LANES]| {
                            context.set_row(simd, operands[0], row!(|lane| extended(values[lane])), ALL)
                        },
                    )
                {
                    let outputs: [u16; COUNT] = std::array::from_fn(|piece| operands[piece]);
                    places.read_each(
                        #[inline(always)]
                        |lane, values: [T; COUNT]| {
                            for piece in 0..COUNT {
                                context.set_lane(outputs[piece], lane, extended(values[piece]));
                            }
                        },
                    );
                }
                context.has_loaded |= places.is_global;
                remaining &= !places.lanes;
            }
            if polls { Err(Stop::Poll) } else { Ok(()) }
        },
    )
}

pub(super) fn store(d: &mut Decoder) -> Result<()> {
    let transfer = Transfer::take(d)?;
    let address = d.address(&transfer.operands[0], transfer.space)?;
    let values = d.inputs(&transfer.operands[1], transfer.count, transfer.ty)?;
    let access = Access::new(&address, transfer.size(), "writes");
    let handler = for_shape!(transfer, storer(d.simd(), access));
    d.run(handler, Vec::new(), [vec![address.low, address.high], values].concat(), Data::Moves { controls: 0b11 });
    Ok(())
}

fn storer<T: Piece, const COUNT: usize>(simd: Simd, access: Access) -> Handler {
    simd.compile(
        #[inline(always)]
        move |simd, context, operands, on| {
            let mut values = [[T::default(); COUNT]; LANES];
            let rows: [_; COUNT] = std::array::from_fn(|piece| context.row(operands[2 + piece]));
            for (lane, value) in values.iter_mut().enumerate() {
                for piece in 0..COUNT {
                    value[piece] = T::truncated(rows[piece][lane]);
                }
            }
            let (mut remaining, mut offsets) = (on, Row::ZERO);
            while remaining != 0 {
                let places = access.check(simd, context, operands, remaining, &mut offsets)?;
                if places.is_global && context.rules.stores_defer && context.has_loaded {
                    return Err(Stop::Defer);
                }
                places.write_all(simd, &values);
                remaining &= !places.lanes;
            }
            Ok(())
        },
    )
}
