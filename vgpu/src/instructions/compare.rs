//! Comparisons, and logic on the predicates that they give.

use super::format::{Flush, Format, Rounding, from_bf16, from_f16};
use super::lanewise::{compute_by_lane, rows_of};
use crate::compile::{Data, Decoder};
use crate::lanes::{Mask, Value, flag, lanes_where};
use crate::ptx::Type;
use crate::run::Handler;
use crate::{Result, Simd};
use std::cmp::Ordering;

/// The outcomes for which a comparison is true. Each is all ones or all zeros.
#[derive(Clone, Copy)]
struct Relation {
    less: Mask,
    equal: Mask,
    greater: Mask,
    unordered: Mask,
}

impl Relation {
    fn named(suffix: &str) -> Option<Relation> {
        let outcomes = match suffix {
            "eq" => "=",
            "ne" => "<>",
            "lt" | "lo" => "<",
            "le" | "ls" => "<=",
            "gt" | "hi" => ">",
            "ge" | "hs" => ">=",
            "equ" => "=?",
            "neu" => "<>?",
            "ltu" => "<?",
            "leu" => "<=?",
            "gtu" => ">?",
            "geu" => ">=?",
            "num" => "<=>",
            "nan" => "?",
            _ => return None,
        };
        let [less, equal, greater, unordered] = ['<', '=', '>', '?'].map(|outcome| flag(outcomes.contains(outcome)));
        Some(Relation { less, equal, greater, unordered })
    }

    /// Integers are never unordered, so that outcome is free to agree with most of the others.
    fn of_integers(self) -> Relation {
        Relation { unordered: self.less & self.equal | self.greater & (self.less | self.equal), ..self }
    }

    fn holds(self, order: Option<Ordering>) -> bool {
        0 != match order {
            Some(Ordering::Less) => self.less,
            Some(Ordering::Equal) => self.equal,
            Some(Ordering::Greater) => self.greater,
            None => self.unordered,
        }
    }

    /// `key` gives what is compared, from what a register holds.
    fn handler<T: Value, K: PartialOrd>(self, simd: Simd, key: impl Fn(T) -> K + Send + Sync + 'static) -> Handler {
        simd.compile(
            #[inline(always)]
            move |simd, context, operands, on| {
                let mut next = 1;
                let (a, b) = (rows_of::<T>(context, operands, &mut next), rows_of::<T>(context, operands, &mut next));
                macro_rules! lanes {
                    ($relation:tt) => {
                        lanes_where!(simd, |lane| {
                            key(T::from_words(a[0][lane], a[1][lane])) $relation key(T::from_words(b[0][lane], b[1][lane]))
                        })
                    };
                }
                // Only the outcomes that differ from the last need to be looked for.
                let mut result = self.unordered;
                if self.less != self.unordered {
                    result ^= lanes!(<);
                }
                if self.equal != self.unordered {
                    result ^= lanes!(==);
                }
                if self.greater != self.unordered {
                    result ^= lanes!(>);
                }
                context.set_predicate(operands[0], result, on);
                Ok(())
            },
        )
    }
}

/// A 64-bit integer, compared without branches and without joining its rows.
struct Halves(i32, u32);

impl PartialEq for Halves {
    #[inline(always)]
    fn eq(&self, other: &Halves) -> bool {
        (self.0 == other.0) & (self.1 == other.1)
    }
}

impl PartialOrd for Halves {
    fn partial_cmp(&self, other: &Halves) -> Option<Ordering> {
        (self.0, self.1).partial_cmp(&(other.0, other.1))
    }

    #[inline(always)]
    fn lt(&self, other: &Halves) -> bool {
        (self.0 < other.0) | (self.0 == other.0) & (self.1 < other.1)
    }

    #[inline(always)]
    fn gt(&self, other: &Halves) -> bool {
        other.lt(self)
    }
}

/// `setp`, which may go on to combine its result, and the opposite, with a third predicate.
pub(super) fn set_predicate(d: &mut Decoder) -> Result<()> {
    let relation = d.take(Relation::named).ok_or_else(|| d.lacking())?;
    let combination = d.one_of(&["and", "or", "xor"]);
    let (simd, ty) = (d.simd(), d.ty()?);
    let relation = if ty.is_integer() { relation.of_integers() } else { relation };
    let flush = Flush::new(ty == Type::F32 && d.has("ftz"));
    let handler = match ty {
        Type::Signed(16 | 32) => relation.handler(simd, |a: i32| a),
        Type::Unsigned(16 | 32) | Type::Bits(16 | 32) => relation.handler(simd, |a: u32| a),
        Type::Signed(64) => relation.handler(simd, |[low, high]: [u32; 2]| Halves(high as i32, low)),
        Type::Unsigned(64) | Type::Bits(64) => {
            relation.handler(simd, |[low, high]: [u32; 2]| Halves((high ^ 1 << 31) as i32, low))
        }
        Type::F32 => relation.handler(simd, move |a: f32| flush.input(a)),
        Type::F64 => relation.handler(simd, |a: f64| a),
        Type::F16 => relation.handler(simd, from_f16),
        Type::Bf16 => relation.handler(simd, from_bf16),
        _ => return Err(d.lacking()),
    };
    let operands = if combination.is_some() { &d.exactly::<4>()?[..] } else { d.exactly::<3>()? };
    let inputs = [d.extended(&operands[1], ty)?, d.extended(&operands[2], ty)?].concat();
    let other = operands.get(3).map(|other| d.word(other, Type::Pred)).transpose()?;
    let (result, opposite) = d.output_and_predicate(&operands[0], Type::Pred)?;
    if other.is_none() && opposite.is_none() {
        d.run(handler, vec![result], inputs, Data::Tests);
        return Ok(());
    }
    // One step writes both, since either may also be the guard or the third predicate.
    let compared = d.temporary(Type::Pred);
    d.run(handler, vec![compared], inputs, Data::Tests);
    let combine = connective(combination.unwrap_or("mov"));
    let handler: Handler = Box::new(move |context, operands, on| {
        let (compared, other) = (context.predicate(operands[2]), context.predicate(operands[3]));
        context.set_predicate(operands[0], combine(compared, other), on);
        context.set_predicate(operands[1], combine(!compared, other), on);
        Ok(())
    });
    let opposite = opposite.unwrap_or_else(|| d.temporary(Type::Pred));
    d.run(handler, vec![result, opposite], vec![compared, other.unwrap_or(compared)], Data::Tests);
    Ok(())
}

/// `set`: true is 1.0 in a float, and all ones in an integer.
pub(super) fn set(d: &mut Decoder) -> Result<()> {
    let relation = d.take(Relation::named).ok_or_else(|| d.lacking())?;
    let (to, from, flushes) = (d.ty()?, d.ty()?, d.has("ftz"));
    let values = Format::of(from).map_or(1, |format| from.bits() / format.bits());
    d.require(matches!(to.bits(), 16 | 32) && from.bits() >= 16)?;
    let width = to.bits() / values;
    d.require(Format::of(to).is_none_or(|format| format.bits() == width))?;
    let truth = Format::of(to).map_or(u64::MAX >> (64 - width), |format| format.encode(1.0, Rounding::Nearest));
    compute_by_lane(d, to, &[from, from], move |[a, b, ..]| {
        let order = |index: u32| match Format::of(from) {
            Some(format) => {
                let [a, b] = [a, b].map(|word| format.decode(word >> (index * format.bits())));
                if flushes { format.flushed(a).partial_cmp(&format.flushed(b)) } else { a.partial_cmp(&b) }
            }
            None if from.is_signed() => Some((a as i64).cmp(&(b as i64))),
            None => Some(a.cmp(&b)),
        };
        (0..values).filter(|&index| relation.holds(order(index))).map(|index| truth << (index * width)).sum()
    })
}

/// `testp`
pub(super) fn test(d: &mut Decoder) -> Result<()> {
    let ty = d.ty()?;
    let format = Format::of(ty).filter(|_| matches!(ty, Type::F32 | Type::F64)).ok_or_else(|| d.lacking())?;
    let class =
        d.one_of(&["finite", "infinite", "number", "notanumber", "normal", "subnormal"]).ok_or_else(|| d.lacking())?;
    compute_by_lane(d, Type::Pred, &[ty], move |[a, ..]| {
        let x = format.decode(a);
        let is_subnormal = x.is_finite() && format.flushed(x) != x;
        u64::from(match class {
            "finite" => x.is_finite(),
            "infinite" => x.is_infinite(),
            "number" => !x.is_nan(),
            "notanumber" => x.is_nan(),
            // Zero counts as normal.
            "normal" => x.is_finite() && !is_subnormal,
            _ => is_subnormal,
        })
    })
}

fn connective(opcode: &str) -> fn(Mask, Mask) -> Mask {
    match opcode {
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        "xor" => |a, b| a ^ b,
        "not" => |a, _| !a,
        _ => |a, _| a,
    }
}

fn connective_handler(opcode: &str) -> Handler {
    let combine = connective(opcode);
    Box::new(move |context, operands, on| {
        context.set_predicate(operands[0], combine(context.predicate(operands[1]), context.predicate(operands[2])), on);
        Ok(())
    })
}

pub(crate) fn negation() -> Handler {
    connective_handler("not")
}

/// `and`, `or`, `xor`, `not` and `mov`, on predicates.
pub(super) fn logic(d: &mut Decoder) -> Result<()> {
    let operands = if matches!(d.opcode, "not" | "mov") { 1 } else { 2 };
    d.compute(Type::Pred, &[Type::Pred; 2][..operands], connective_handler(d.opcode))
}
