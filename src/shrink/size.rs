//! What "smaller" means.

use crate::case::{Case, Dtype, Feature, Garbage, KvLayout, Storage};

/// Compared field by field, from the top.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size {
    cells: usize,
    queries: usize,
    head_sizes: usize,
    options: usize,
    /// The sum of the options' numbers: window sides, offsets, padding, margins.
    numbers: u64,
    values: u64,
}

/// The bits that it takes to write a number: 0 for zero, 1 for one.
fn complexity(x: f32) -> u64 {
    if x == 0.0 {
        return 0;
    }
    let bits = x.to_bits();
    let fraction = 23 - (bits | 1 << 23).trailing_zeros();
    u64::from(1 + (bits >> 31) + fraction + (bits >> 23 & 0xff).abs_diff(127))
}

impl Size {
    pub fn of(case: &Case) -> Size {
        use Feature::*;
        let shape = case.shape();
        let features = [
            Gqa,
            Softcap,
            Causal,
            LeftWindow,
            RightWindow,
            Offset,
            LeftPadding,
            RightPadding,
            NanPadding,
            RaggedQueries,
            Mask,
            Bias,
            HidingBias,
            Alibi,
            Sinks,
            Lse,
            Gradients,
            FarOffsets,
        ];
        let storages = case.inputs().map(|tensor| tensor.storage);
        let mut options = features.iter().filter(|feature| feature.is_in(case)).count();
        options += usize::from(case.scale.is_some()) + usize::from(case.dtype() != Dtype::F32);
        options += usize::from(case.execution.schedule != 0) + usize::from(case.execution.tuning != 0);
        options += storages.iter().filter(|&&storage| !Storage { far: None, ..storage }.is_contiguous()).count();

        let mut numbers =
            [case.window.left, case.window.right].iter().flatten().map(|side| side.unsigned_abs()).sum::<u64>();
        numbers += case
            .sequences
            .iter()
            .map(|s| s.q_offset.unsigned_abs() + (s.kv_start + shape.kv_len - s.kv_end) as u64)
            .sum::<u64>();
        numbers += storages
            .iter()
            .map(|s| s.before.iter().chain(&s.after).sum::<usize>() as u64 + u64::from(s.order.is_some()))
            .sum::<u64>();
        if let KvLayout::Paged(paging) = case.layout.kv {
            options += usize::from(paging.share) + usize::from(paging.shuffle.is_some());
            numbers += paging.page_size as u64;
        }

        let scalars = [case.scale, case.softcap].into_iter().flatten().map(|x| x as f32);
        let mut values = scalars
            .chain(
                case.inputs()
                    .into_iter()
                    .chain([&case.bias, &case.alibi_slopes, &case.sinks, &case.d_out].into_iter().flatten())
                    .flat_map(|tensor| tensor.values().iter().copied()),
            )
            .map(complexity)
            .sum::<u64>();
        values +=
            case.mask.as_ref().map_or(0, |mask| mask.values().iter().filter(|&&shown| shown == 0.0).count() as u64);
        if let Some(Garbage::Finite { key, value }) = case.garbage {
            values += 1 + complexity(key) + complexity(value);
        }
        Size {
            cells: shape.cells(),
            queries: shape.q_len,
            head_sizes: shape.head_dim + shape.value_dim,
            options,
            numbers,
            values,
        }
    }
}
