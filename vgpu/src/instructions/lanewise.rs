//! The two ways to write an instruction in which each lane works alone.
//!
//! [`lanewise!`] is vectorised, and is compiled once for each level of vector instructions, so it is for those that
//! kernels spend their time in. [`compute_by_lane`] takes one lane at a time, and is for the rest.

use crate::Result;
use crate::compile::Decoder;
use crate::lanes::{Row, Value, each};
use crate::ptx::Type;
use crate::run::{Context, Operands};

/// The lower and upper rows of the operand at `next`, which then moves past it.
#[inline(always)]
pub(super) fn rows_of<'a, T: Value>(context: &'a Context, operands: &Operands, next: &mut usize) -> [&'a Row; 2] {
    *next += T::ROWS;
    [context.row(operands[*next - T::ROWS]), context.row(operands[*next - 1])]
}

/// Makes a handler from what one lane computes: `lanewise!(simd, |a: u32, b: u32| -> u32 { a & b })`.
macro_rules! lanewise {
    ($simd:expr, |$($name:ident: $ty:ty),+| -> $result:ty $body:block) => {
        $simd.compile(
            #[inline(always)]
            move |simd, context, operands, on| {
                use $crate::lanes::{LANES, Row, Value};
                let mut next = <$result>::ROWS;
                $(let $name = $crate::instructions::lanewise::rows_of::<$ty>(context, operands, &mut next);)+
                let [mut low, mut high] = [Row::ZERO; 2];
                for lane in 0..LANES {
                    $(let $name = <$ty>::from_words($name[0][lane], $name[1][lane]);)+
                    let result: $result = $body;
                    [low.0[lane], high.0[lane]] = result.words();
                }
                context.set_row(simd, operands[0], low, on);
                if <$result>::ROWS == 2 {
                    context.set_row(simd, operands[1], high, on);
                }
                Ok(())
            },
        )
    };
}
pub(super) use lanewise;

/// The bits of up to four operands. Signed integers are extended to all 64.
pub(super) type Arguments = [u64; 4];

/// The value that starts at an operand, in one lane.
pub(super) fn read_lane(context: &Context, rows: &[u16], ty: Type, lane: usize) -> u64 {
    let low = context.row(rows[0])[lane];
    match ty.bits() {
        64 => u64::from_words(low, context.row(rows[1])[lane]),
        _ if ty.is_signed() => i64::from(super::extend(low, ty) as i32) as u64,
        bits => u64::from(low & u32::MAX >> (32 - bits)),
    }
}

pub(super) fn write_lane(context: &mut Context, rows: &[u16], ty: Type, lane: usize, bits: u64) {
    match ty {
        Type::Pred => context.set_predicate(rows[0], u32::from(bits != 0) << lane, 1 << lane),
        _ => context.set_lane(rows[0], lane, super::extend(bits as u32, ty)),
    }
    if ty.bits() == 64 {
        context.set_lane(rows[1], lane, (bits >> 32) as u32);
    }
}

/// How many rows a value takes.
pub(super) fn row_count(ty: Type) -> usize {
    ty.bytes().div_ceil(4)
}

/// Emits an instruction that has a result, and an operand of each type in `from`.
pub(super) fn compute_by_lane(
    d: &mut Decoder,
    to: Type,
    from: &[Type],
    function: impl Fn(Arguments) -> u64 + Send + Sync + 'static,
) -> Result<()> {
    let types = from.to_vec();
    let handler = move |context: &mut Context, operands: &Operands, on| {
        for lane in each(on) {
            let mut arguments = Arguments::default();
            let mut next = row_count(to);
            for (argument, &ty) in arguments.iter_mut().zip(&types) {
                *argument = read_lane(context, &operands[next..], ty, lane);
                next += row_count(ty);
            }
            write_lane(context, operands, to, lane, function(arguments));
        }
        Ok(())
    };
    d.compute(to, from, Box::new(handler))
}
