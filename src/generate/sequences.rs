//! Draws what differs within a batch: lengths, padding, offsets and a mask.

use super::Dice;
use super::frame::TILES;
use crate::case::{Align, Case, Dtype, KvLayout, Lengths, Limits, Pattern, Recipe, Sequence, Tensor};

pub(super) fn draw(dice: &mut Dice, limits: &Limits, mut case: Case, native: bool) -> Case {
    let shape = case.shape();
    let square = native && case.is_positional() && limits.align == Align::Square;
    let ragged = limits.packed_q || case.layout.kv != KvLayout::Dense;
    let pad_left = (limits.kv_start || limits.mask) && dice.chance(22);
    let pad_right = (limits.kv_end || limits.mask) && dice.chance(if ragged { 85 } else { 36 });
    // Packed lengths are part of the tensors' shapes, so one sequence is always full.
    let longest = dice.between(0, shape.batch - 1);
    let fewest = usize::from(!limits.empty_sequences);
    for (b, sequence) in case.sequences.iter_mut().enumerate() {
        if limits.packed_q && b != longest {
            sequence.q_len = part(dice, shape.q_len).max(fewest);
        }
        if pad_right && !(limits.packed_kv && b == longest) {
            sequence.kv_end = part(dice, shape.kv_len).max(fewest);
        }
        if limits.kv_end {
            match limits.lengths {
                _ if square && !limits.packed_q => sequence.kv_end = shape.kv_len,
                _ if limits.packed_q && (square || limits.lengths == Lengths::Equal) => {
                    sequence.kv_end = sequence.q_len
                }
                Lengths::QAtMostKv => sequence.kv_end = sequence.kv_end.max(sequence.q_len),
                _ => {}
            }
        }
        if pad_left {
            sequence.kv_start = sequence.kv_end - part(dice, sequence.kv_end).max(fewest);
        }
    }
    let style = dice.weighted(&[(25, Offsets::TopLeft), (35, Offsets::BottomRight), (40, Offsets::Free)]);
    for sequence in &mut case.sequences {
        sequence.q_offset = offset(dice, style, sequence);
    }
    if limits.mask && dice.chance(22) {
        case.mask = Some(mask(dice, &case));
    }
    with_something_to_see(case, limits, native)
}

/// How much of a `whole` is in use: all, nearly all, up to a tile's edge, or any amount.
fn part(dice: &mut Dice, whole: usize) -> usize {
    match dice.weighted(&[(18, 0), (16, 1), (16, 2), (36, 3), (8, 4), (6, 5)]) {
        0 => whole,
        1 => whole.saturating_sub(dice.between(1, 2)).max(1),
        2 => {
            let tile = dice.pick(&TILES);
            let edge = tile * dice.between(1, whole / tile);
            dice.beside(edge)
        }
        3 => dice.between(1, whole),
        4 => 1,
        _ => 0,
    }
    .min(whole)
}

#[derive(Clone, Copy)]
enum Offsets {
    TopLeft,
    BottomRight,
    Free,
}

fn offset(dice: &mut Dice, style: Offsets, sequence: &Sequence) -> i64 {
    let (rows, end) = (sequence.q_len as i64, sequence.kv_end as i64);
    match style {
        Offsets::TopLeft => 0,
        Offsets::BottomRight => end - rows,
        Offsets::Free => match dice.weighted(&[(40, 0), (20, 1), (25, 2), (15, 3)]) {
            0 => dice.signed(0, end - 1),
            1 => end - rows + dice.signed(-2, 2),
            2 => dice.signed(-rows, end + 1),
            _ => dice.signed(-2, 2),
        },
    }
}

fn mask(dice: &mut Dice, case: &Case) -> Tensor {
    let dims = case.shape().mask_dims();
    let blocks = Pattern::Blocks { size: dice.pick(&[1, 1, 1, 2, 16, 64]), density: dice.pick(&[0.5, 0.9, 0.7, 0.15]) };
    let mut recipe = Recipe::new(blocks, dice.seed());
    // One pattern for the whole batch, which a library may be given as a broadcast.
    recipe.shared_rows = if dice.chance(30) { dims[2] } else { 0 };
    Tensor::from_recipe(dims, Dtype::F32, recipe)
}

/// Aligns the rows and, if none of them sees a key, eases the case until one does.
fn with_something_to_see(mut case: Case, limits: &Limits, native: bool) -> Case {
    let kv_len = case.shape().kv_len;
    let easings: [&dyn Fn(&mut Case); 4] = [
        &|_| {},
        &|case| case.mask = None,
        &|case| case.sequences.iter_mut().for_each(|s| s.q_offset = s.kv_start as i64),
        &|case| {
            let longest = case.sequences.iter_mut().max_by_key(|s| s.q_len);
            longest.into_iter().for_each(|s| *s = Sequence::whole(s.q_len, kv_len));
            case.sequences.iter_mut().for_each(|s| s.q_offset = 0);
        },
    ];
    for ease in easings {
        ease(&mut case);
        if native {
            case = limits.realign(&case);
        }
        if case.emptiness().any(|empty| !empty) {
            break;
        }
    }
    case
}
