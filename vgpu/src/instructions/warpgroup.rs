//! `wgmma`: four warps multiply a 64 x K matrix by a K x N one, which lies in shared memory.
//!
//! Each warp has 16 of the lines, and holds its sums as for a row of `mma`s. So the instruction becomes those, with
//! their operands read as `ldmatrix` would. It has ended before the next one starts, so its fences and waits do nothing.

use super::fragments;
use super::mma::Product;
use super::moves::choose;
use crate::compile::{Address, Data, Decoder, Register};
use crate::lanes::{first, row};
use crate::ptx::{Operand, Space, Type};
use crate::{Error, Result};

pub(super) fn decode(d: &mut Decoder) -> Result<()> {
    let is_complete = ["sync", "aligned"].map(|suffix| d.has(suffix));
    d.require(is_complete == [true; 2])?;
    match d.one_of(&["fence", "commit_group", "wait_group", "mma_async"]) {
        Some("mma_async") => multiply(d),
        other => d.require(other.is_some()),
    }
}

fn multiply(d: &mut Decoder) -> Result<()> {
    let shape = |suffix: &str| {
        let (columns, depth) = suffix.strip_prefix("m64n")?.split_once('k')?;
        Some((usize::from(columns.parse::<u16>().ok()?), depth.parse().ok()?))
    };
    let (columns, depth) = d.take(shape).ok_or_else(|| d.lacking())?;
    let [to, a_type, b_type] = [d.ty()?, d.ty()?, d.ty()?];
    let product = Product::new(d, Some(depth), to, [a_type, b_type])?;
    d.require(product.blocks == 2 && columns.is_multiple_of(8) && (8..=256).contains(&columns))?;
    // The two numbers are the signs of A and B.
    let [sums, a, b, accumulates, Operand::Integer(1), Operand::Integer(1), flags @ ..] = d.operands else {
        return Err(d.lacking());
    };
    let [a_is_transposed, b_is_transposed] = match (flags, a, a_type.bits() == 16) {
        ([], _, false) => [false; 2],
        (&[Operand::Integer(b @ ..=1)], Operand::Vector(_), true) => [false, b == 1],
        (&[Operand::Integer(a @ ..=1), Operand::Integer(b @ ..=1)], Operand::Name(..), true) => [a == 1, b == 1],
        _ => return Err(d.lacking()),
    };
    let a = match a {
        Operand::Vector(_) => d.inputs(a, 4, Type::B32)?,
        descriptor => read(d, descriptor, Tile::OfA, a_is_transposed)?,
    };
    let (width, sum_type) = product.sums();
    let (sums, accumulates) = (d.outputs(sums, columns / 8 * width, sum_type)?, d.word(accumulates, Type::Pred)?);
    for (tile, sums) in (0..).zip(sums.chunks(width)) {
        let (b, zero) = (read(d, b, Tile::OfB(tile), b_is_transposed)?, d.literal(0));
        sums.iter().for_each(|&sum| choose(d, sum, [sum, zero], accumulates));
        product.emit(d, sums.to_vec(), [&a, &b, sums].concat());
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum Tile {
    /// This warp's 16 lines.
    OfA,
    /// Eight columns.
    OfB(u32),
}

/// The registers that `mma` wants for a tile.
fn read<'a>(
    d: &mut Decoder<'a, '_>,
    descriptor: &Operand<'a>,
    tile: Tile,
    is_transposed: bool,
) -> Result<Vec<Register>> {
    let (inputs, lines) = ([d.input(descriptor, Type::B64)?, vec![d.warp_number()]].concat(), d.temporary(Type::B32));
    let handler = d.simd().compile(
        #[inline(always)]
        move |simd, context, operands, on| {
            let [low, high, warp] = [1, 2, 3].map(|input| context.row(operands[input])[first(on)]);
            let Some(layout) = Layout::new(low, high) else {
                return Err(context.fail(Error::unsupported("matrix descriptors with a base offset")));
            };
            // Eight lanes give the lines of each 8 x 8 matrix.
            let addresses = row!(|lane| {
                let (matrix, line) = (lane as u32 / 8, lane as u32 % 8);
                match tile {
                    Tile::OfA => layout.address(warp % 4 * 2 + matrix % 2, matrix / 2, line, is_transposed),
                    Tile::OfB(tile) => layout.address(tile, matrix % 2, line, is_transposed),
                }
            });
            context.set_row(simd, operands[0], addresses, on);
            Ok(())
        },
    );
    d.run(handler, vec![lines], inputs, Data::Mixes);
    let outputs: Vec<_> = (0..if matches!(tile, Tile::OfA) { 4 } else { 2 }).map(|_| d.temporary(Type::B32)).collect();
    let lines = Address { space: Space::Shared, low: lines, high: d.literal(0), offset: 0 };
    fragments::load(d, &lines, outputs.clone(), is_transposed);
    Ok(outputs)
}

/// What a descriptor says, in bytes.
struct Layout {
    start: u32,
    leading: u32,
    stride: u32,
    /// Of a line within which pieces of 16 bytes are swizzled. With 16, none are.
    width: u32,
}

impl Layout {
    #[inline(always)]
    fn new(low: u32, high: u32) -> Option<Layout> {
        let [start, leading, stride] = [low, low >> 16, high].map(|field| (field & 0x3fff) << 4);
        (high >> 17 & 7 == 0).then_some(Layout {
            start,
            leading,
            stride,
            width: [16, 128, 64, 32][high as usize >> 30],
        })
    }

    /// Of one line of the 8 x 8 matrix that is number `across` along M or N, and number `along` along K.
    #[inline(always)]
    fn address(&self, across: u32, along: u32, line: u32, is_transposed: bool) -> u32 {
        let (&Layout { start, leading, stride, width }, pieces) = (self, self.width / 16);
        let matrix = match (width, is_transposed) {
            (16, _) => across * stride + along * leading,
            (_, false) => across * stride + along * 16,
            (_, true) => across / pieces * leading + across % pieces * 16 + along * stride,
        };
        let plain = start + matrix + line * width;
        plain ^ (plain >> 7 & (pieces - 1)) << 4
    }
}
