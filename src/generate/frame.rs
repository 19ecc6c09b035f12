//! Draws what a compiling back end specialises on: shape, dtype and storage.

use super::Dice;
use crate::case::{
    Align, Axis, AxisOrder, BATCH, COLUMN, Causal, Dtype, HEAD, KvLayout, Layout, Lengths, Limits, Paging, ROW, Shape,
    Sizes, Storage, Strides,
};

pub(super) struct Frame {
    pub shape: Shape,
    pub dtype: Dtype,
    pub storage: [Storage; 3],
    pub layout: Layout,
}

pub(super) const TILES: [usize; 5] = [16, 32, 64, 128, 256];
/// Where only longer keys are allowed, as many queries would be more work than any case may be.
const LONGEST_SQUARE: usize = 1 << 16;

pub(super) fn draw(dice: &mut Dice, limits: &Limits) -> Frame {
    let dtype = dice.pick(&limits.dtypes);
    let shape = shape(dice, limits);
    let many = (limits.large_indices && (limits.strides == Strides::Contiguous || dice.chance(4)))
        .then(|| with_many_blocks(dice, limits, shape))
        .flatten();
    let shape = many.unwrap_or(shape);
    let kv = match &limits.page_sizes {
        Some(sizes) => KvLayout::Paged(Paging {
            page_size: match many {
                Some(_) => sizes.smallest(),
                None => size(dice, sizes, |dice| dice.pick(&[16, 1, 2, 3, 4, 8, 16, 32, 64, 128, 256])),
            },
            shuffle: dice.chance(80).then(|| dice.seed()),
            share: dice.chance(40),
        }),
        None if limits.packed_kv => KvLayout::Packed,
        None => KvLayout::Dense,
    };
    let mut storage = storages(dice, limits.strides, shape);
    if limits.large_indices && limits.strides != Strides::Contiguous && many.is_none() {
        let input = dice.between(0, 2);
        let is_packed = if input == 0 { limits.packed_q } else { limits.packed_kv };
        let dims = [shape.q_dims(), shape.k_dims(), shape.v_dims()][input];
        let spans = |axis: &Axis| {
            if *axis == Axis::Batch && input > 0 && limits.page_sizes.is_some() {
                true
            } else {
                dims[*axis as usize] > 1 && !(is_packed && *axis == Axis::Batch)
            }
        };
        let axes: Vec<Axis> = [Axis::Batch, Axis::Batch, Axis::Head, Axis::Row].into_iter().filter(spans).collect();
        storage[input].far = (!axes.is_empty()).then(|| dice.pick(&axes));
    }
    Frame { shape, dtype, storage, layout: Layout { packed_q: limits.packed_q, kv } }
}

/// Just past 65,535 sequences or heads, each as small as the limits allow. `None` if that is still too large.
fn with_many_blocks(dice: &mut Dice, limits: &Limits, drawn: Shape) -> Option<Shape> {
    let (count, in_heads) = (65_536 + dice.pick(&[1, 0, 2, 9]), dice.chance(50));
    let (batch, heads) = if in_heads { (1, count) } else { (count, 1) };
    let wish = Shape { batch, q_heads: heads, kv_heads: heads, q_len: 1, kv_len: 2, head_dim: 1, value_dim: 1 };
    let shape = super::fitted(wish, limits, drawn.q_len == drawn.kv_len);
    let page = limits.page_sizes.as_ref().map_or(1, Sizes::smallest);
    let elements =
        shape.batch * shape.q_heads * shape.q_len.max(shape.kv_len).max(page) * shape.head_dim.max(shape.value_dim);
    (elements <= 1 << 25 && shape.cells() <= 1 << 25 && limits.q_lens.contains(shape.q_len)).then_some(shape)
}

/// An allowed size: any of a short list, else the nearest to what `wish` draws.
fn size(dice: &mut Dice, allowed: &Sizes, wish: impl FnOnce(&mut Dice) -> usize) -> usize {
    if let Some(list) = allowed.list(12) {
        return dice.pick(&list);
    }
    let wished = wish(dice).max(1);
    let (low, high) = (allowed.smallest(), allowed.largest());
    // Clamping would pile every wish that falls outside onto one end.
    allowed.nearest(if (low..=high).contains(&wished) { wished } else { low + (wished - 1) % (high - low + 1) })
}

fn length(dice: &mut Dice) -> usize {
    match dice.weighted(&[(28, 0), (20, 1), (24, 2), (12, 3), (9, 4), (4, 5), (3, 6)]) {
        0 => dice.between(1, 8),
        1 => dice.between(1, 72),
        2 => {
            let tile = dice.pick(&[16, 32, 64, 64, 128]);
            dice.beside(tile)
        }
        3 => {
            let edge = dice.pick(&[8, 48, 96, 128, 192, 256, 256]);
            dice.beside(edge)
        }
        4 => dice.between(1, 300),
        5 => {
            let edge = dice.pick(&[384, 512, 576, 768, 1024]);
            dice.beside(edge)
        }
        _ => dice.pick(&[2048, 4096]) + dice.pick(&[1, 0, 2, 17, 65, 129]),
    }
}

fn head_dim(dice: &mut Dice) -> usize {
    match dice.weighted(&[(36, 0), (34, 1), (16, 2), (12, 3), (2, 4)]) {
        0 => dice.pick(&[1, 2, 4, 8, 8, 16, 16]),
        1 => dice.pick(&[32, 32, 64, 64, 64, 128]),
        2 => dice.between(1, 80),
        3 => dice.pick(&[24, 40, 72, 80, 96, 111, 136, 160, 192, 256]),
        _ => dice.pick(&[264, 320, 512, 288, 576]),
    }
}

fn head_dims(dice: &mut Dice, limits: &Limits) -> (usize, usize) {
    let of_keys = size(dice, &limits.head_dims, head_dim);
    let Some(value_dims) = &limits.value_dims else { return (of_keys, of_keys) };
    match dice.weighted(&[(76, 0), (20, 1), (4, 2)]) {
        0 => (of_keys, value_dims.nearest(of_keys)),
        1 => (of_keys, size(dice, value_dims, head_dim)),
        _ => {
            let (of_keys, of_values) = dice.pick(&[(192, 128), (576, 512)]);
            (limits.head_dims.nearest(of_keys), value_dims.nearest(of_values))
        }
    }
}

fn shape(dice: &mut Dice, limits: &Limits) -> Shape {
    let both = limits.q_lens.intersect(&limits.kv_lens);
    let square_only = limits.align == Align::Square && limits.has_positions();
    let must_be_square = limits.lengths == Lengths::Equal || (square_only && limits.causal == Causal::Always);
    let can_be_square = both.at_most(LONGEST_SQUARE).is_some();
    let square = must_be_square || (dice.chance(if square_only { 60 } else { 22 }) && can_be_square);
    let q_lens = if square { both } else { limits.feasible_q_lens() };

    let mut kv_len = size(dice, if square { &q_lens } else { &limits.kv_lens }, length);
    let mut q_len = match dice.weighted(&[(20, 0), (16, 1), (8, 2), (56, 3)]) {
        _ if square => kv_len,
        0 => q_lens.smallest(),
        1 => size(dice, &q_lens, |dice| dice.between(1, 8)),
        2 => q_lens.nearest(dice.beside(kv_len)),
        _ => size(dice, &q_lens, length),
    };
    if limits.lengths == Lengths::QAtMostKv && q_len > kv_len {
        (q_len, kv_len) = (q_lens.nearest(kv_len), limits.kv_lens.nearest(q_len));
        kv_len = limits.kv_lens.at_least(kv_len.max(q_len)).unwrap_or(kv_len);
    }

    let (head_dim, value_dim) = head_dims(dice, limits);
    let many = dice.chance(if limits.accelerator { 10 } else { 2 });
    let groups = limits.feasible_groups();
    let group = size(dice, &groups, |dice| {
        match dice.weighted(&[(50, 1), (20, 2), (10, 3), (8, 4), (5, 7), (4, 8), (1, 5), (2, 16)]) {
            // Kernels take a group's heads in tiles of 16 or 32.
            16 => dice.pick(&[16, 17, 24, 32, 40, 71]),
            group => group,
        }
    });
    let heads = limits.q_heads.intersect(&Sizes::multiples_of(group));
    let kv_heads = if many { dice.pick(&[5, 8, 12, 33]) } else { dice.weighted(&[(50, 1), (35, 2), (11, 3), (4, 4)]) };
    let q_heads = size(dice, &heads, |_| kv_heads * group);
    let batch = size(dice, &limits.batches, |dice| match (many, limits.packed_q) {
        (true, _) => dice.pick(&[5, 9, 17]),
        (false, true) => dice.between(1, 5),
        (false, false) => dice.weighted(&[(55, 1), (30, 2), (12, 3), (3, 4)]),
    });
    let shape = Shape { batch, q_heads, kv_heads: q_heads / group, q_len, kv_len, head_dim, value_dim };
    let budget = if limits.accelerator && many {
        1 << 29
    } else {
        dice.weighted(&[(200, 1 << 21), (52, 1 << 24), (3, 1 << 27), (1, 1 << 29)])
    };
    if limits.quick {
        return squeezed(
            shape,
            dice.weighted(&[(226, 1 << 12), (24, 1 << 15), (5, 1 << 17), (1, 1 << 20)]),
            limits,
            square,
        );
    }
    if square && kv_len > 2048 && dice.chance(8) {
        // No budget has room for such lengths beside the other sizes, and some back ends take only square cases.
        return super::fitted(
            Shape { batch: 1, q_heads: 1, kv_heads: 1, head_dim: 4, value_dim: 4, ..shape },
            limits,
            true,
        );
    }
    within_budget(shape, budget, limits, &q_lens, square)
}

/// Roughly the multiply-adds that a case costs, counting the work of making its tensors.
fn work(shape: &Shape) -> usize {
    let rows = shape.batch.saturating_mul(shape.q_heads * shape.q_len + shape.kv_heads * shape.kv_len);
    let cells = (shape.batch * shape.q_heads).saturating_mul(shape.q_len * shape.kv_len);
    cells
        .saturating_mul(shape.head_dim + shape.value_dim + 16)
        .saturating_add(rows.saturating_mul(8 * (shape.head_dim + shape.value_dim)))
}

/// Keeps most cases small. The key length gives way last, since long keys are the rarest thing drawn.
fn within_budget(mut shape: Shape, budget: usize, limits: &Limits, q_lens: &Sizes, square: bool) -> Shape {
    let halved = |allowed: &Sizes, size: usize| allowed.at_most(size / 2).unwrap_or(allowed.smallest());
    let mut turns = [BATCH, HEAD, ROW, BATCH, HEAD, COLUMN].into_iter().cycle().take(72);
    while let (true, Some(axis)) = (work(&shape) > budget, turns.next()) {
        let group = shape.group();
        match axis {
            BATCH => shape.batch = halved(&limits.batches, shape.batch),
            HEAD => {
                shape.q_heads = halved(&limits.q_heads.intersect(&Sizes::multiples_of(group)), shape.q_heads);
                shape.kv_heads = shape.q_heads / group;
            }
            // Heads go first, or a long square case would never be drawn.
            ROW if shape.batch > limits.batches.smallest() && shape.q_len > 256 => {}
            ROW => {
                shape.q_len = halved(q_lens, shape.q_len);
                if square {
                    shape.kv_len = shape.q_len;
                }
            }
            _ if work(&shape) > 4 * budget && shape.head_dim > 16 => {
                shape.head_dim = halved(&limits.head_dims, shape.head_dim);
                shape.value_dim =
                    limits.value_dims.as_ref().map_or(shape.head_dim, |dims| halved(dims, shape.value_dim));
            }
            _ if work(&shape) <= 4 * budget => break,
            _ => {}
        }
    }
    shape
}

/// Halves every size in turn, rounding up so that one just past a tile's edge stays so.
fn squeezed(mut shape: Shape, budget: usize, limits: &Limits, square: bool) -> Shape {
    for turn in 0..72 {
        // Each head of each sequence costs a block on the virtual GPU, however small it is.
        if work(&shape) + 512 * shape.batch * shape.q_heads <= budget {
            break;
        }
        let (mut wish, half) = (shape, |size: usize| size.div_ceil(2));
        match turn % 6 {
            0 | 3 => (wish.head_dim, wish.value_dim) = (half(shape.head_dim), half(shape.value_dim)),
            1 => wish.q_len = half(shape.q_len),
            2 if shape.kv_heads > 2 => (wish.q_heads, wish.kv_heads) = (2 * shape.group(), 2),
            2 => (wish.batch, wish.q_heads) = (half(shape.batch), half(shape.group()) * shape.kv_heads),
            4 => wish.q_len = half(shape.q_len),
            _ => wish.kv_len = half(shape.kv_len),
        }
        shape = super::fitted(wish, limits, square);
    }
    shape
}

pub(super) fn storages(dice: &mut Dice, strides: Strides, shape: Shape) -> [Storage; 3] {
    let order = |dice: &mut Dice| {
        dice.weighted(&[
            (3, None),
            (4, Some(AxisOrder::Bshd)),
            (2, Some(AxisOrder::Sbhd)),
            (1, Some(AxisOrder::Bhsd)),
            (1, Some(AxisOrder::Bhds)),
        ])
    };
    let storages = match dice.weighted(&[(58, 0), (14, 1), (8, 2), (20, 3)]) {
        0 => [Storage::default(); 3],
        1 => [Storage { order: order(dice), ..Storage::default() }; 3],
        // The three parts of one fused projection.
        2 => {
            let heads = [shape.q_heads, shape.kv_heads, shape.kv_heads];
            [0, 1, 2].map(|part| {
                let mut storage = Storage { order: Some(AxisOrder::Bshd), ..Storage::default() };
                storage.before[HEAD] = heads[..part].iter().sum::<usize>().min(2 * heads[part]);
                storage.after[HEAD] = heads[part + 1..].iter().sum::<usize>().min(2 * heads[part]);
                storage
            })
        }
        _ => [(); 3].map(|()| {
            let mut storage = Storage { order: order(dice), ..Storage::default() };
            let axis = dice.pick(&[COLUMN, ROW, HEAD, BATCH]);
            let margins: &[usize] = if axis >= ROW { &[0, 8, 1, 3, 16] } else { &[0, 1] };
            (storage.before[axis], storage.after[axis]) = (dice.pick(margins), dice.pick(margins));
            storage
        }),
    };
    storages.map(|storage| if strides.allow(storage) { storage } else { Storage::default() })
}
