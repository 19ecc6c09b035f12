//! `ldmatrix`, `stmatrix` and `movmatrix`: 8 x 8 matrices of 16-bit values, spread over a warp.
//!
//! Four lanes hold each of a matrix's lines, so a register is simply its eight lines, one after another.

use super::access::Access;
use crate::compile::{Address, Data, Decoder, Register};
use crate::lanes::{ALL, Mask, Row, row};
use crate::ptx::{Space, Type};
use crate::run::{Context, Handler, Outcome};
use crate::{Error, Result, Simd};

const LINES: usize = 8;
type Line = [u32; 4];

/// Matrix instructions need every lane of the warp.
#[inline(always)]
pub(super) fn gather_warp(context: &mut Context, on: Mask) -> Outcome {
    if on == ALL {
        return Ok(());
    }
    context.converge(ALL, on)?;
    Err(context.fail(Error::unsupported("matrix instructions in a warp that has fewer than 32 threads")))
}

pub(super) fn decode(d: &mut Decoder) -> Result<()> {
    let is_complete = ["sync", "aligned", "m8n8", "b16"].map(|suffix| d.has(suffix));
    d.require(is_complete == [true; 4])?;
    let (simd, transposes) = (d.simd(), d.has("trans"));
    if d.opcode == "movmatrix" {
        d.require(transposes)?;
        let [result, source] = d.exactly()?;
        let (inputs, outputs) = (d.input(source, Type::B32)?, d.output(result, Type::B32)?);
        let handler = simd.compile(
            #[inline(always)]
            |simd, context, operands, on| {
                gather_warp(context, on)?;
                context.set_row(simd, operands[0], transposed(simd, context.row(operands[1])), on);
                Ok(())
            },
        );
        d.run(handler, outputs, inputs, Data::Moves { controls: 0 });
        return Ok(());
    }
    let count =
        d.take(|suffix| ["x1", "x2", "x4"].iter().position(|&each| each == suffix)).ok_or_else(|| d.lacking())?;
    let (count, space) = (1 << count, d.space());
    d.require(matches!(space, Space::Shared | Space::Generic))?;
    let [first, second] = d.exactly()?;
    if d.opcode == "ldmatrix" {
        let (address, outputs) = (d.address(second, space)?, d.outputs(first, count, Type::B32)?);
        load(d, &address, outputs, transposes);
    } else {
        let (address, values) = (d.address(first, space)?, d.inputs(second, count, Type::B32)?);
        let handler = storer(simd, Access::new(&address, size_of::<Line>(), "writes"), count, transposes);
        d.run(handler, Vec::new(), [vec![address.low, address.high], values].concat(), Data::Moves { controls: 0b11 });
    }
    Ok(())
}

/// Reads a matrix into each of up to four registers.
pub(super) fn load(d: &mut Decoder, lines: &Address, outputs: Vec<Register>, transposes: bool) {
    let handler = loader(d.simd(), Access::new(lines, size_of::<Line>(), "reads"), outputs.len(), transposes);
    d.run(handler, outputs, vec![lines.low, lines.high], Data::Loads { controls: 0b11 });
}

#[inline(always)]
fn transposed(simd: Simd, matrix: &Row) -> Row {
    // Lane 4r + t wants column r of lines 2t and 2t + 1.
    let even = simd.permute(matrix, &row!(|lane| (lane % 4 * 8 + lane / 8) as u32));
    let odd = simd.permute(matrix, &row!(|lane| (lane % 4 * 8 + lane / 8 + 4) as u32));
    let (lower, upper) =
        (row!(|lane| even[lane] & 0xffff | odd[lane] << 16), row!(|lane| even[lane] >> 16 | odd[lane] & !0xffff));
    simd.select(0xf0f0_f0f0, &upper, &lower)
}

/// Each of the first lanes gives the address of one line.
#[inline(always)]
fn line_places<'a>(
    simd: Simd,
    context: &mut Context,
    access: &Access,
    rows: &[u16],
    count: usize,
    offsets: &'a mut Row,
) -> Result<super::access::Places<'a>, crate::run::Stop> {
    let lanes = ALL >> (32 - LINES * count);
    let places = access.check(simd, context, rows, lanes, offsets)?;
    if places.lanes != lanes || places.is_global {
        return Err(
            context.fail(Error::fault(crate::FaultKind::OutOfBounds, "moves a matrix that is not in shared memory"))
        );
    }
    Ok(places)
}

fn loader(simd: Simd, access: Access, count: usize, transposes: bool) -> Handler {
    simd.compile(
        #[inline(always)]
        move |simd, context, operands, on| {
            gather_warp(context, on)?;
            let mut offsets = Row::ZERO;
            let places = line_places(simd, context, &access, &operands[count..], count, &mut offsets)?;
            for (index, &output) in operands[..count.min(4)].iter().enumerate() {
                let mut matrix = Row::ZERO;
                for (line, words) in matrix.0.as_chunks_mut().0.iter_mut().enumerate() {
                    *words = places.read::<Line>(LINES * index + line);
                }
                context.set_row(simd, output, if transposes { transposed(simd, &matrix) } else { matrix }, ALL);
            }
            Ok(())
        },
    )
}

fn storer(simd: Simd, access: Access, count: usize, transposes: bool) -> Handler {
    Box::new(move |context, operands, on| {
        gather_warp(context, on)?;
        let mut offsets = Row::ZERO;
        let places = line_places(simd, context, &access, operands, count, &mut offsets)?;
        for (index, &input) in operands[2..2 + count].iter().enumerate() {
            let matrix = if transposes { transposed(simd, context.row(input)) } else { *context.row(input) };
            for (line, &words) in matrix.0.as_chunks().0.iter().enumerate() {
                places.write::<Line>(LINES * index + line, words);
            }
        }
        Ok(())
    })
}
