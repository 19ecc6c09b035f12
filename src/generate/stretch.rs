//! Draws the sizes that real callers reach and ordinary cases do not. One or two are large, and the rest give way.

use super::frame::work;
use crate::case::Shape;
use crate::dice::{Dice, one_of};
use crate::limits::{Extent, Extent::*, Limits, Search};

/// The most that limits on the other sizes may make a case cost.
const MOST_COST: usize = 1 << 27;
/// Each head of each sequence takes a block of threads, however small it is.
const COST_OF_A_HEAD: usize = 4096;
const HALVINGS: usize = 72;

/// Query heads, KV heads, and the head sizes of K and V.
const MODELS: [[usize; 4]; 10] = [
    [32, 8, 128, 128],
    [12, 12, 64, 64],
    [28, 4, 128, 128],
    [64, 8, 64, 64],
    [48, 8, 128, 128],
    [96, 8, 128, 128],
    [16, 8, 256, 256],
    [71, 1, 64, 64],
    [128, 1, 576, 512],
    [128, 128, 192, 128],
];

/// A length that is well past a power of two, where a narrow index has wrapped for many positions, or just beside one.
fn long(dice: &mut Dice, powers: &[usize]) -> usize {
    let power = dice.pick(powers);
    one_of!(dice, 3 => power + dice.between(2, power / 4), 1 => dice.beside(power))
}

fn many(dice: &mut Dice) -> usize {
    let power = dice.pick(&[32, 64, 128, 256, 256, 512, 1024]);
    power + dice.pick(&[1, 0, 2, 44])
}

/// `usual` with some sizes stretched. `None` for most cases, and where the limits leave no such shape that is cheap.
pub(super) fn draw(dice: &mut Dice, limits: &Limits, search: &Search, usual: Shape) -> Option<Shape> {
    let is_square = limits.is_square() || (usual.q_len == usual.kv_len && limits.is_unaligned());
    let (of_counts, of_lengths) = (usize::from(!search.interpreted), usize::from(!search.interpreted && !search.quick));
    let group = |dice: &mut Dice| dice.pick(&[6, 12, 16, 24, 32, 48, 64, 128, 20, 9]);
    let stretched: Vec<(Extent, usize)> = one_of!(dice,
        if search.quick { 1600 } else { 220 } => return None,
        9 => vec![(Group, group(dice))],
        3 * of_counts => vec![(KvHeads, dice.pick(&[8, 16, 17, 32, 40, 65, 128, 257]))],
        6 * of_counts => vec![(Batch, many(dice))],
        4 * of_lengths => {
            let [q_heads, kv_heads, head_dim, _] = dice.pick(&MODELS);
            vec![(KvHeads, kv_heads), (Group, q_heads / kv_heads), (HeadDim, head_dim)]
        },
        7 * of_lengths => vec![(KvLen, long(dice, &[8192, 32_768, 32_768, 65_536, 65_536, 65_536]))],
        4 * of_lengths => vec![(QLen, long(dice, &[1024, 1024, 1024, 2048, 2048, 4096, 32_768, 65_536]))],
        of_lengths => [QLen, KvLen].map(|side| (side, 1025 + usual.kv_len % 128)).into(),
        2 * of_lengths => vec![(Batch, dice.pick(&[9, 17, 33])), (KvLen, long(dice, &[512, 1024]))],
        // Decoding, late in a long conversation.
        3 * of_lengths => vec![(Batch, 2), (Group, dice.pick(&[8, 4, 8, 6, 16])), (QLen, 1), (KvLen, long(dice, &[2048, 8192, 8192]))],
    );
    let is_kept = |extent: Extent| stretched.iter().any(|&(own, _)| own == extent);
    let is_square = limits.is_square() || (is_square && is_kept(QLen) == is_kept(KvLen));
    let mut wish = stretched.iter().fold(usual, |shape, &(extent, size)| extent.set(shape, size));
    let of_model = MODELS.iter().find(|model| is_kept(HeadDim) && model[2] == wish.head_dim);
    wish.value_dim = of_model.map_or(wish.value_dim, |model| model[3]);
    // The keys follow the queries where there may be no fewer of them.
    wish.kv_len = if is_square { wish.kv_len.max(if is_kept(QLen) { wish.q_len } else { 0 }) } else { wish.kv_len };

    let cost = |shape: Shape| work(&shape).saturating_add(COST_OF_A_HEAD * shape.batch * shape.q_heads);
    let budget = if search.quick {
        1 << 16
    } else if dice.is_crowded {
        1 << 20
    } else {
        one_of!(dice, 5 => 1 << 21, if is_kept(KvLen) { 3 } else { 0 } => 1 << 23, 1 => 1 << 24)
    };
    let gives_way =
        |&extent: &Extent| !is_kept(if is_square && extent == KvLen { QLen } else { extent }) && !is_kept(extent);
    let turns = [HeadDim, QLen, KvHeads, Group, Batch, KvLen].into_iter().filter(gives_way).cycle().take(HALVINGS);
    let mut shape = limits.fitted(wish, is_square);
    for extent in turns {
        if cost(shape) <= budget {
            break;
        }
        let mut smaller = extent.set(shape, extent.of(shape).div_ceil(2));
        smaller.value_dim = if extent == HeadDim { shape.value_dim.div_ceil(2) } else { shape.value_dim };
        shape = limits.fitted(smaller, is_square);
    }
    (cost(shape) <= MOST_COST && limits.takes_lengths(shape)).then_some(shape)
}
