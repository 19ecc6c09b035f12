//! Floating-point arithmetic that is rounded as IEEE 754 says.

use super::format::{Flush, Format, Rounding, canonical, directed_f32, sticky_sum};
use super::lanewise::{compute_by_lane, lanewise};
use crate::compile::{Data, Decoder};
use crate::ptx::Type;
use crate::run::Handler;
use crate::{Result, Simd};

/// The suffixes that adjust a result.
#[derive(Clone, Copy)]
pub(super) struct Finish {
    pub rounding: Rounding,
    pub flushes: bool,
    /// To between 0 and 1.
    pub saturates: bool,
    /// A negative result becomes 0.
    pub rectifies: bool,
}

impl Finish {
    pub fn take(d: &mut Decoder) -> Finish {
        Finish {
            rounding: d.take(Rounding::named).unwrap_or(Rounding::Nearest),
            flushes: d.has("ftz"),
            saturates: d.has("sat"),
            rectifies: d.has("relu"),
        }
    }

    pub fn encode(self, format: Format, exact: f64) -> u64 {
        let clamped = match exact {
            _ if self.saturates => saturated(exact),
            ..=0.0 if self.rectifies => 0.0,
            _ => exact,
        };
        let bits = format.encode(clamped, self.rounding);
        if self.flushes { format.encode(format.flushed(format.decode(bits)), self.rounding) } else { bits }
    }
}

/// NaN becomes 0.
#[inline(always)]
pub(super) fn saturated(x: f64) -> f64 {
    if x > 1.0 {
        1.0
    } else if x > 0.0 {
        x
    } else {
        0.0
    }
}

pub(super) fn decode(d: &mut Decoder, ty: Type) -> Result<()> {
    let is_half = matches!(ty, Type::F16 | Type::F16x2 | Type::Bf16 | Type::Bf16x2);
    let format =
        Format::of(ty).filter(|_| is_half || matches!(ty, Type::F32 | Type::F64)).ok_or_else(|| d.lacking())?;
    let finish = Finish::take(d);
    d.require(finish.rounding == Rounding::Nearest || ty == Type::F32)?;
    let keeps_nan = matches!(d.opcode, "min" | "max") && d.has("NaN");
    let operation = Operation::named(d.opcode).ok_or_else(|| d.lacking())?;
    let from = &[ty; 3][..operation.operands()];
    let is_plain = ty == Type::F32 && !finish.saturates && !finish.rectifies;
    if let Some(handler) = is_plain.then(|| vectorised(d.simd(), operation, finish, keeps_nan)).flatten() {
        return d.compute(ty, from, handler);
    }
    compute_by_lane(d, ty, from, move |words| {
        format.map_packed(ty, words, |values| {
            let [a, b, c, _] = if finish.flushes { values.map(|x| format.flushed(x)) } else { values };
            let exact = match operation {
                Operation::Add if ty == Type::F64 => a + b,
                Operation::Subtract if ty == Type::F64 => a - b,
                Operation::MultiplyAdd if ty == Type::F64 => a.mul_add(b, c),
                // In the narrower formats a product is exact in f64, and a quotient or root is near enough to round once more.
                Operation::Add => sticky_sum(a, b, finish.rounding),
                Operation::Subtract => sticky_sum(a, -b, finish.rounding),
                Operation::MultiplyAdd => sticky_sum(a * b, c, finish.rounding),
                Operation::Multiply => a * b,
                Operation::Divide => a / b,
                Operation::Reciprocal => 1.0 / a,
                Operation::Root => a.sqrt(),
                Operation::Absolute => a.abs(),
                Operation::Negate => -a,
                Operation::CopySign => b.copysign(a),
                Operation::Least | Operation::Greatest if keeps_nan && (a.is_nan() || b.is_nan()) => f64::NAN,
                Operation::Least => std::cmp::min_by(a, b, nan_last),
                Operation::Greatest => -std::cmp::min_by(-a, -b, nan_last),
            };
            finish.encode(format, exact)
        })
    })
}

/// `.f32x2`: two f32 values in a 64-bit register.
pub(super) fn in_pairs(d: &mut Decoder) -> Result<()> {
    let (finish, is_known) = (Finish::take(d), matches!(d.opcode, "add" | "sub" | "mul" | "fma"));
    let operation = Operation::named(d.opcode).filter(|_| is_known && !finish.saturates && !finish.rectifies);
    let (Some(operation), [result, sources @ ..]) = (operation, d.operands) else { return Err(d.lacking()) };
    d.require(sources.len() == operation.operands())?;
    let inputs = sources.iter().map(|source| d.input(source, Type::B64)).collect::<Result<Vec<_>>>()?;
    for (half, output) in d.output(result, Type::B64)?.into_iter().enumerate() {
        let handler = vectorised(d.simd(), operation, finish, false).ok_or_else(|| d.lacking())?;
        let data = Data::Computes { from: Type::F32, to: Type::F32 };
        d.run(handler, vec![output], inputs.iter().map(|input| input[half]).collect(), data);
    }
    Ok(())
}

/// As `fma.rn.f32.f16`: the last operand and the result are f32, and the others have 16 bits.
pub(super) fn mixed(d: &mut Decoder, wide: Type, narrow: Type) -> Result<()> {
    let (finish, opcode) = (Finish::take(d), d.opcode);
    let is_known =
        wide == Type::F32 && matches!(narrow, Type::F16 | Type::Bf16) && !finish.flushes && !finish.rectifies;
    let (Some(format), true, "add" | "sub" | "fma") = (Format::of(narrow), is_known, opcode) else {
        return Err(d.lacking());
    };
    let (multiplies, sign) = (opcode == "fma", if opcode == "sub" { -1.0 } else { 1.0 });
    compute_by_lane(d, wide, &[narrow, narrow, wide][usize::from(!multiplies)..], move |[a, b, c, _]| {
        let (first, last) = if multiplies { (format.decode(a) * format.decode(b), c) } else { (format.decode(a), b) };
        finish.encode(Format::F32, sticky_sum(first, sign * Format::F32.decode(last), finish.rounding))
    })
}

/// -0 is less than +0.
fn nan_last(a: &f64, b: &f64) -> std::cmp::Ordering {
    a.is_nan().cmp(&b.is_nan()).then(a.total_cmp(b))
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Add,
    Subtract,
    Multiply,
    MultiplyAdd,
    Divide,
    Reciprocal,
    Root,
    Absolute,
    Negate,
    CopySign,
    Least,
    Greatest,
}

impl Operation {
    fn named(opcode: &str) -> Option<Operation> {
        Some(match opcode {
            "add" => Operation::Add,
            "sub" => Operation::Subtract,
            "mul" => Operation::Multiply,
            "fma" | "mad" => Operation::MultiplyAdd,
            "div" => Operation::Divide,
            "rcp" => Operation::Reciprocal,
            "sqrt" => Operation::Root,
            "abs" => Operation::Absolute,
            "neg" => Operation::Negate,
            "copysign" => Operation::CopySign,
            "min" => Operation::Least,
            "max" => Operation::Greatest,
            _ => return None,
        })
    }

    fn operands(self) -> usize {
        match self {
            Operation::Reciprocal | Operation::Root | Operation::Absolute | Operation::Negate => 1,
            Operation::MultiplyAdd => 3,
            _ => 2,
        }
    }
}

/// The greater of two values, where -0 is less than +0.
#[inline(always)]
fn greatest(a: f32, b: f32, keeps_nan: bool) -> f32 {
    let ordered = if a == b {
        f32::from_bits(a.to_bits() & b.to_bits())
    } else if a > b {
        a
    } else {
        b
    };
    let (if_a_is_nan, if_b_is_nan) = if keeps_nan { (a, b) } else { (b, a) };
    if b.is_nan() {
        if_b_is_nan
    } else if a.is_nan() {
        if_a_is_nan
    } else {
        ordered
    }
}

/// The f32 instructions that are common enough to be worth it.
fn vectorised(simd: Simd, operation: Operation, finish: Finish, keeps_nan: bool) -> Option<Handler> {
    let (flush, rounding) = (Flush::new(finish.flushes), finish.rounding);
    macro_rules! arithmetic {
        (|$($name:ident),+| $result:expr) => {
            lanewise!(simd, |$($name: f32),+| -> f32 {
                $(let $name = flush.input($name);)+
                flush.result($result)
            })
        };
    }
    Some(match operation {
        // The toolkit's `expf` has one that rounds down.
        Operation::MultiplyAdd if rounding != Rounding::Nearest => arithmetic!(|a, b, c| {
            let exact = sticky_sum(f64::from(a) * f64::from(b), c.into(), rounding);
            directed_f32(exact, rounding.grows(exact < 0.0))
        }),
        _ if rounding != Rounding::Nearest => return None,
        Operation::Add if !finish.flushes => lanewise!(simd, |a: f32, b: f32| -> f32 { canonical(a + b) }),
        Operation::Multiply if !finish.flushes => lanewise!(simd, |a: f32, b: f32| -> f32 { canonical(a * b) }),
        Operation::MultiplyAdd if !finish.flushes => {
            lanewise!(simd, |a: f32, b: f32, c: f32| -> f32 { canonical(a.mul_add(b, c)) })
        }
        Operation::Add => arithmetic!(|a, b| a + b),
        Operation::Subtract => arithmetic!(|a, b| a - b),
        Operation::Multiply => arithmetic!(|a, b| a * b),
        Operation::MultiplyAdd => arithmetic!(|a, b, c| a.mul_add(b, c)),
        Operation::Divide => arithmetic!(|a, b| a / b),
        Operation::Reciprocal => arithmetic!(|a| 1.0 / a),
        Operation::Root => arithmetic!(|a| a.sqrt()),
        Operation::Absolute => arithmetic!(|a| a.abs()),
        Operation::Negate => arithmetic!(|a| -a),
        Operation::CopySign => arithmetic!(|a, b| b.copysign(a)),
        Operation::Least => arithmetic!(|a, b| -greatest(-a, -b, keeps_nan)),
        Operation::Greatest => arithmetic!(|a, b| greatest(a, b, keeps_nan)),
    })
}
