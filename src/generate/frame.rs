//! Draws what a compiling back end specialises on: shape, dtype and storage.

use super::stretch;
use crate::case::{
    Axis, AxisOrder, BATCH, COLUMN, Case, Dtype, HEAD, KvLayout, Layout, Paging, ROW, Shape, Storage, Tensor,
};
use crate::dice::{Dice, one_of};
use crate::limits::{Lengths, Limits, Search, Sizes, Strides};

/// Where only longer keys are allowed, as many queries would take seconds. Past the second, they would take minutes.
const LONGEST_USUAL_SQUARE: usize = 1 << 10;
const LONGEST_SQUARE: usize = 1 << 12;
const PERCENT_SQUARE_IF_LONG: usize = 2;
/// With more sequences than this, large pages would be mostly empty memory.
const MOST_SEQUENCES_IN_LARGE_PAGES: usize = 32;
const PERCENT_EXPANDED: usize = 16;
/// A list of allowed sizes that is no longer than this is drawn from evenly.
const SHORT_LIST: usize = 12;
const PERCENT_SQUARE: usize = 22;
/// Without an alignment, only square cases test a back end's own causal flag and window.
const PERCENT_SQUARE_IF_UNALIGNED: usize = 60;
const PERCENT_LONG_SQUARE: usize = 8;
/// Cases with many heads and sequences, which an accelerator needs to fill it.
const PERCENT_MANY: usize = 2;
const PERCENT_MANY_ON_AN_ACCELERATOR: usize = 10;
/// Under `--large-indices`; the other cases get far offsets.
const PERCENT_MANY_BLOCKS: usize = 4;
const PERCENT_SHUFFLED: usize = 80;
const PERCENT_SHARING_PAGES: usize = 40;
/// The multiply-adds of the largest case, and how many steps may be taken to get a case within its budget.
const LARGEST_BUDGET: usize = 1 << 29;
const BUDGET_IF_CROWDED: usize = 1 << 18;
const HALVINGS: usize = 72;

/// A case with no option, whose tensors have no values yet.
pub(super) fn draw(dice: &mut Dice, limits: &Limits, search: &Search) -> Case {
    let (dtype, usual) = within_range(dice.pick(&limits.dtypes), shape(dice, limits, search), limits);
    let has_strides = limits.strides != Strides::Contiguous;
    let wants_many = search.large_indices && (!has_strides || dice.chance(PERCENT_MANY_BLOCKS));
    let many = wants_many.then(|| with_many_blocks(dice, limits, usual)).flatten();
    let shape = many.unwrap_or(usual);
    let [q, k, v] = [shape.q_dims(), shape.k_dims(), shape.v_dims()].map(|dims| Tensor::outline(dims, dtype));
    let layout = Layout { packed_q: limits.packed_q, kv: kv_layout(dice, limits, shape), ..Layout::default() };
    let mut case = Case { layout, ..Case::plain(q, k, v) };
    for (tensor, storage) in case.inputs_mut().into_iter().zip(storages(dice, limits.strides, shape)) {
        tensor.storage = storage;
    }
    if search.large_indices && has_strides && many.is_none() {
        spread_one_input(dice, limits, &mut case);
    }
    case
}

fn kv_layout(dice: &mut Dice, limits: &Limits, shape: Shape) -> KvLayout {
    let Some(sizes) = &limits.page_sizes else {
        return if limits.packed_kv { KvLayout::Packed } else { KvLayout::Dense };
    };
    let usual = [16, 1, 2, 3, 4, 8, 16, 32, 64, 128, 256];
    let drawn = size(dice, sizes, |dice| dice.pick(&usual));
    let is_crowded = shape.batch.max(shape.q_heads / 8) > MOST_SEQUENCES_IN_LARGE_PAGES;
    let largest = if shape.batch.max(shape.q_heads) > 1 << 15 {
        1
    } else if is_crowded {
        16
    } else {
        drawn
    };
    KvLayout::Paged(Paging {
        page_size: sizes.nearest(drawn.min(largest)),
        shuffle: dice.chance(PERCENT_SHUFFLED).then(|| dice.seed()),
        share: dice.chance(PERCENT_SHARING_PAGES),
        nan_pages: false,
    })
}

/// Gives one tensor a far axis, among those along which it has more than one position.
fn spread_one_input(dice: &mut Dice, limits: &Limits, case: &mut Case) {
    let input = dice.between(0, 2);
    let (is_packed, tensor) =
        (if input == 0 { limits.packed_q } else { limits.packed_kv }, &mut case.inputs_mut()[input]);
    let spans = |&axis: &Axis| match axis {
        Axis::Batch if input > 0 && limits.page_sizes.is_some() => true,
        Axis::Batch if is_packed => false,
        _ => tensor.dims()[axis as usize] > 1,
    };
    let axes: Vec<Axis> = [Axis::Batch, Axis::Batch, Axis::Head, Axis::Row].into_iter().filter(spans).collect();
    tensor.storage.far = (!axes.is_empty()).then(|| dice.pick(&axes));
}

/// Just past 65,535 sequences or heads, each as small as the limits allow. `None` if that is still too large.
fn with_many_blocks(dice: &mut Dice, limits: &Limits, drawn: Shape) -> Option<Shape> {
    let (count, in_heads) = (65_536 + dice.pick(&[1, 0, 2, 9]), dice.chance(50));
    let (batch, heads) = if in_heads { (1, count) } else { (count, 1) };
    let wish = Shape { batch, q_heads: heads, kv_heads: heads, q_len: 1, kv_len: 2, head_dim: 1, value_dim: 1 };
    let shape = limits.fitted(wish, drawn.q_len == drawn.kv_len);
    let page = limits.page_sizes.as_ref().map_or(1, Sizes::smallest);
    let elements =
        shape.batch * shape.q_heads * shape.q_len.max(shape.kv_len).max(page) * shape.head_dim.max(shape.value_dim);
    (elements <= 1 << 25 && shape.cells() <= 1 << 25 && limits.q_lens.contains(shape.q_len)).then_some(shape)
}

/// An allowed size: any of a short list, else the nearest to what `wish` draws.
fn size(dice: &mut Dice, allowed: &Sizes, wish: impl FnOnce(&mut Dice) -> usize) -> usize {
    if let Some(list) = allowed.list(SHORT_LIST) {
        return dice.pick(&list);
    }
    let wished = wish(dice).max(1);
    let (low, high) = (allowed.smallest(), allowed.largest());
    if wished < low && low > LONGEST_USUAL_SQUARE && high < 4 * low {
        // A range of long lengths that a user has asked for, which the wishes would leave at its start.
        return allowed.nearest(dice.between(low, high));
    }
    // Clamping would pile every wish that falls outside onto one end.
    allowed.nearest(if (low..=high).contains(&wished) { wished } else { low + (wished - 1) % (high - low + 1) })
}

fn length(dice: &mut Dice) -> usize {
    if dice.is_crowded {
        return one_of!(dice,
            3 => dice.between(1, 16),
            6 => dice.beside_one_of(&[32, 64, 64, 128, 192, 256]),
            2 => dice.pick(&[256, 256, 512]) + dice.between(2, 40),
        );
    }
    one_of!(dice,
        28 => dice.between(1, 8),
        20 => dice.between(1, 72),
        // Around the edge of the first tile, and of a later one.
        24 => dice.beside_one_of(&[16, 32, 64, 64, 128]),
        12 => dice.beside_one_of(&[8, 48, 96, 128, 192, 256, 256]),
        9 => dice.between(1, 300),
        4 => dice.beside_one_of(&[384, 512, 576, 768, 1024]),
        // Long enough to be split.
        3 => dice.pick(&[2048, 4096]) + dice.pick(&[1, 0, 2, 17, 65, 129]),
    )
}

fn head_dim(dice: &mut Dice) -> usize {
    one_of!(dice,
        36 => dice.pick(&[1, 2, 4, 8, 8, 16, 16]),
        34 => dice.pick(&[32, 32, 64, 64, 64, 128]),
        16 => dice.between(1, 80),
        // Those of real models that are no power of two.
        12 => dice.pick(&[24, 40, 72, 80, 96, 111, 136, 160, 192, 256]),
        2 => dice.pick(&[264, 320, 512, 288, 576]),
    )
}

fn head_dims(dice: &mut Dice, limits: &Limits) -> (usize, usize) {
    let of_keys = size(dice, &limits.head_dims, head_dim);
    let Some(value_dims) = &limits.value_dims else { return (of_keys, of_keys) };
    if limits.shared_kv {
        let of_values =
            one_of!(dice, 4 => of_keys - of_keys / 9, 3 => of_keys / 2, 2 => dice.between(1, of_keys), 1 => of_keys);
        return (of_keys, limits.value_dims_beside(of_keys).nearest(of_values));
    }
    let nearest = |(of_keys, of_values)| (limits.head_dims.nearest(of_keys), value_dims.nearest(of_values));
    one_of!(dice,
        76 => nearest((of_keys, of_keys)),
        20 => (of_keys, size(dice, value_dims, head_dim)),
        // Latent attention, in prefill and in decoding.
        4 => nearest(dice.pick(&[(192, 128), (576, 512)])),
    )
}

fn group(dice: &mut Dice) -> usize {
    // Kernels take a group's heads in tiles of 16 or 32.
    let wide = [16, 17, 24, 32, 40, 71];
    one_of!(dice, 50 => 1, 20 => 2, 10 => 3, 8 => 4, 4 => 7, 3 => 6, 4 => 8, 1 => 5, 2 => dice.pick(&wide))
}

/// The query and key lengths.
fn lengths(dice: &mut Dice, limits: &Limits, q_lens: &Sizes, square: bool) -> (usize, usize) {
    let kv_len = size(dice, if square { q_lens } else { &limits.kv_lens }, length);
    let q_len = one_of!(dice,
        // Decoding, speculative decoding, and a prefill that is nearly square.
        20 => if square { kv_len } else { q_lens.smallest() },
        16 => if square { kv_len } else { size(dice, q_lens, |dice| dice.between(1, 8)) },
        8 => if square { kv_len } else { q_lens.nearest(dice.beside(kv_len)) },
        56 => if square { kv_len } else { size(dice, q_lens, length) },
    );
    if limits.lengths != Lengths::QAtMostKv || q_len <= kv_len {
        return (q_len, kv_len);
    }
    let (q_len, kv_len) = (q_lens.nearest(kv_len), limits.kv_lens.nearest(q_len));
    (q_len, limits.kv_lens.at_least(kv_len.max(q_len)).unwrap_or(kv_len))
}

/// Eager code may hold a row's denominator in f16, which overflows with more keys than its largest value.
fn within_range(dtype: Dtype, shape: Shape, limits: &Limits) -> (Dtype, Shape) {
    let most = -Dtype::F16.lowest() as usize;
    if dtype != Dtype::F16 || limits.is_fused || shape.kv_len <= most {
        return (dtype, shape);
    }
    if let Some(&wider) = limits.dtypes.iter().rfind(|&&other| other != dtype) {
        return (wider, shape);
    }
    let kv_len = limits.kv_lens.at_most(most).unwrap_or(shape.kv_len);
    let shorter = limits.fitted(Shape { kv_len, ..shape }, shape.q_len == shape.kv_len);
    (dtype, if limits.takes_lengths(shorter) { shorter } else { shape })
}

fn shape(dice: &mut Dice, limits: &Limits, search: &Search) -> Shape {
    let both = limits.q_lens.intersect(&limits.kv_lens);
    let percent_square = match both.at_most(LONGEST_USUAL_SQUARE) {
        None => PERCENT_SQUARE_IF_LONG,
        Some(_) if limits.is_unaligned() => PERCENT_SQUARE_IF_UNALIGNED,
        Some(_) => PERCENT_SQUARE,
    };
    let square = limits.is_square() || (dice.chance(percent_square) && both.at_most(LONGEST_SQUARE).is_some());
    let q_lens = if square { both } else { limits.feasible_q_lens() };
    let ((q_len, kv_len), (head_dim, value_dim)) = (lengths(dice, limits, &q_lens, square), head_dims(dice, limits));
    let many = dice.chance(if search.accelerator { PERCENT_MANY_ON_AN_ACCELERATOR } else { PERCENT_MANY });
    let group = size(dice, &limits.feasible_groups(), group);
    let kv_heads = if many { dice.pick(&[5, 8, 12, 33]) } else { one_of!(dice, 50 => 1, 35 => 2, 11 => 3, 4 => 4) };
    let q_heads = size(dice, &limits.q_heads_for(group), |_| kv_heads * group);
    let batch = size(dice, &limits.batches, |dice| match (many, limits.packed_q) {
        (true, _) => dice.pick(&[5, 9, 17]),
        (false, true) => dice.between(1, 5),
        (false, false) => one_of!(dice, 55 => 1, 30 => 2, 12 => 3, 3 => 4),
    });
    let shape = Shape { batch, q_heads, kv_heads: q_heads / group, q_len, kv_len, head_dim, value_dim };
    if let Some(stretched) = stretch::draw(dice, limits, search, shape) {
        return stretched;
    }
    let budget = match search.accelerator && many {
        true => LARGEST_BUDGET,
        false if dice.is_crowded => BUDGET_IF_CROWDED,
        false => one_of!(dice, 200 => 1 << 21, 52 => 1 << 24, 3 => 1 << 27, 1 => LARGEST_BUDGET),
    };
    if search.quick {
        let budget = one_of!(dice, 226 => 1 << 12, 24 => 1 << 15, 5 => 1 << 17, 1 => 1 << 20);
        return squeezed(shape, budget, limits, square);
    }
    if square && kv_len > 2048 && dice.chance(PERCENT_LONG_SQUARE) {
        // No budget has room for such lengths beside the other sizes, and some back ends take only square cases.
        return limits.fitted(Shape { batch: 1, q_heads: 1, kv_heads: 1, head_dim: 4, value_dim: 4, ..shape }, true);
    }
    within_budget(shape, budget, limits, &q_lens, square)
}

/// Roughly the multiply-adds that a case costs, counting the work of making its tensors.
pub(super) fn work(shape: &Shape) -> usize {
    let rows = shape.batch.saturating_mul(shape.q_heads * shape.q_len + shape.kv_heads * shape.kv_len);
    let cells = (shape.batch * shape.q_heads).saturating_mul(shape.q_len * shape.kv_len);
    let width = shape.head_dim + shape.value_dim;
    cells.saturating_mul(width + 16).saturating_add(rows.saturating_mul(8 * width))
}

/// Keeps most cases small. The key length gives way last, since long keys are the rarest thing drawn.
fn within_budget(mut shape: Shape, budget: usize, limits: &Limits, q_lens: &Sizes, square: bool) -> Shape {
    let halved = |allowed: &Sizes, size: usize| allowed.at_most(size / 2).unwrap_or(allowed.smallest());
    let mut turns = [BATCH, HEAD, ROW, BATCH, HEAD, COLUMN].into_iter().cycle().take(HALVINGS);
    while let (true, Some(axis)) = (work(&shape) > budget, turns.next()) {
        let group = shape.group();
        match axis {
            BATCH => shape.batch = halved(&limits.batches, shape.batch),
            HEAD => {
                shape.q_heads = halved(&limits.q_heads_for(group), shape.q_heads);
                shape.kv_heads = shape.q_heads / group;
            }
            // Heads go first, or a long square case would never be drawn.
            ROW if shape.batch > limits.batches.smallest() && shape.q_len > 256 => {}
            ROW if square => (shape.q_len, shape.kv_len) = (halved(q_lens, shape.q_len), halved(q_lens, shape.q_len)),
            ROW => shape.q_len = halved(q_lens, shape.q_len),
            _ if work(&shape) > 4 * budget && shape.head_dim > 16 => {
                shape.head_dim = halved(&limits.head_dims, shape.head_dim);
                shape.value_dim = halved(&limits.value_dims_beside(shape.head_dim), shape.value_dim);
            }
            _ if work(&shape) <= 4 * budget => break,
            _ => {}
        }
    }
    shape
}

/// Halves every size in turn, rounding up so that one just past a tile's edge stays so.
fn squeezed(mut shape: Shape, budget: usize, limits: &Limits, square: bool) -> Shape {
    for turn in 0..HALVINGS {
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
        shape = limits.fitted(wish, square);
    }
    shape
}

pub(super) fn storages(dice: &mut Dice, strides: Strides, shape: Shape) -> [Storage; 3] {
    let mut storages = one_of!(dice,
        58 => [Storage::default(); 3],
        14 => [transposed(dice); 3],
        8 => parts_of_one_projection(shape),
        20 => [(); 3].map(|()| sliced(dice)),
    );
    if dice.chance(PERCENT_EXPANDED) {
        // One KV head for all queries, one prompt for all sequences, or learned queries.
        let (inputs, axis) = one_of!(dice, 4 => (1..3, HEAD), 3 => (1..3, BATCH), 1 => (0..1, BATCH), 1 => (1..2, HEAD), 1 => (2..3, HEAD));
        inputs.for_each(|input| storages[input].expanded[axis] = true);
    }
    storages.map(|storage| if strides.allow(storage) { storage } else { Storage::default() })
}

fn transposed(dice: &mut Dice) -> Storage {
    use AxisOrder::*;
    let order = one_of!(dice, 3 => None, 4 => Some(Bshd), 2 => Some(Sbhd), 1 => Some(Bhsd), 1 => Some(Bhds));
    Storage { order, ..Storage::default() }
}

fn parts_of_one_projection(shape: Shape) -> [Storage; 3] {
    let heads = [shape.q_heads, shape.kv_heads, shape.kv_heads];
    [0, 1, 2].map(|part| {
        let margin = |others: &[usize]| [0, others.iter().sum::<usize>().min(2 * heads[part]), 0, 0];
        let (before, after) = (margin(&heads[..part]), margin(&heads[part + 1..]));
        Storage { order: Some(AxisOrder::Bshd), before, after, ..Storage::default() }
    })
}

fn sliced(dice: &mut Dice) -> Storage {
    let (mut storage, axis) = (transposed(dice), dice.pick(&[COLUMN, ROW, HEAD, BATCH]));
    let margins: &[usize] = if axis >= ROW { &[0, 8, 1, 3, 16] } else { &[0, 1] };
    (storage.before[axis], storage.after[axis]) = (dice.pick(margins), dice.pick(margins));
    storage
}
