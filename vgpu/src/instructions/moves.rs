//! `mov`, with its packing and unpacking, and `selp`.

use super::lanewise::lanewise;
use crate::compile::{Data, Decoder, Register};
use crate::ptx::{Operand, Type};
use crate::run::Handler;
use crate::{Result, Simd};

const MOVES: Data = Data::Moves { controls: 0 };

pub(crate) fn copy(simd: Simd) -> Handler {
    lanewise!(simd, |a: u32| -> u32 { a })
}

pub(super) fn decode(d: &mut Decoder) -> Result<()> {
    let ty = d.ty()?;
    if ty == Type::Pred {
        return super::compare::logic(d);
    }
    match d.exactly()? {
        [Operand::Vector(parts), whole] => unpack(d, ty, parts, whole),
        [whole, Operand::Vector(parts)] => pack(d, ty, whole, parts),
        [result, source] => {
            let inputs = d.input(source, ty)?;
            d.output(result, ty)?.into_iter().zip(inputs).for_each(|(to, from)| d.copy(to, from));
            Ok(())
        }
    }
}

fn part_width(d: &Decoder, ty: Type, parts: usize) -> Result<u32> {
    d.require(matches!(parts, 1 | 2 | 4) && ty.bits() / parts as u32 >= 8 && ty.bits() / parts as u32 <= 32)?;
    Ok(ty.bits() / parts as u32)
}

fn unpack<'a>(d: &mut Decoder<'a, '_>, ty: Type, parts: &[Operand<'a>], whole: &Operand<'a>) -> Result<()> {
    let width = part_width(d, ty, parts.len())?;
    let words = d.input(whole, ty)?;
    for (part, start) in parts.iter().zip((0..).step_by(width as usize)) {
        let (to, from) = (d.output(part, Type::Bits(width))?[0], words[start / 32]);
        match start % 32 {
            0 => d.copy(to, from),
            shift => d.run(lanewise!(d.simd(), |a: u32| -> u32 { a >> shift }), vec![to], vec![from], MOVES),
        }
    }
    Ok(())
}

fn pack<'a>(d: &mut Decoder<'a, '_>, ty: Type, whole: &Operand<'a>, parts: &[Operand<'a>]) -> Result<()> {
    let (simd, width) = (d.simd(), part_width(d, ty, parts.len())?);
    let inputs = parts.iter().map(|part| d.word(part, Type::Bits(width))).collect::<Result<Vec<_>>>()?;
    for (to, from) in d.output(whole, ty)?.into_iter().zip(inputs.chunks(32 / width as usize)) {
        let handler = match from {
            &[only] => {
                d.copy(to, only);
                continue;
            }
            [_, _] => lanewise!(simd, |a: u32, b: u32| -> u32 { a & !(u32::MAX << width) | b << width }),
            _ => lanewise!(simd, |a: u32, b: u32, c: u32, top: u32| -> u32 {
                a & 0xff | (b & 0xff) << 8 | (c & 0xff) << 16 | top << 24
            }),
        };
        d.run(handler, vec![to], from.to_vec(), MOVES);
    }
    Ok(())
}

pub(super) fn select(d: &mut Decoder) -> Result<()> {
    let ty = d.ty()?;
    d.require(ty.bits() >= 16)?;
    let [result, chosen, other, condition] = d.exactly()?;
    let (chosen, other, condition) = (d.input(chosen, ty)?, d.input(other, ty)?, d.word(condition, Type::Pred)?);
    for (half, to) in d.output(result, ty)?.into_iter().enumerate() {
        choose(d, to, [chosen[half], other[half]], condition);
    }
    Ok(())
}

/// The first of two words where the condition holds, and otherwise the second.
pub(super) fn choose(d: &mut Decoder, to: Register, [chosen, other]: [Register; 2], condition: Register) {
    let handler = d.simd().compile(
        #[inline(always)]
        |simd, context, operands, on| {
            let result =
                simd.select(context.predicate(operands[3]), context.row(operands[1]), context.row(operands[2]));
            context.set_row(simd, operands[0], result, on);
            Ok(())
        },
    );
    d.run(handler, vec![to], vec![chosen, other, condition], Data::Moves { controls: 0b100 });
}
