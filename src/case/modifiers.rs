//! What is added to the scores after the softcap: a bias, ALiBi, and a sink beside them.

use super::{COLUMN, Case, Dims, Dtype, ROW, Tensor};
use itertools::Itertools;

/// Additive masks hide a key with this or less. -10000 rounds to -9984 in bf16.
pub const HIDING: f32 = -9000.0;

impl Tensor {
    /// The row at `index`, where an axis of size 1 stands for every position along it.
    #[inline(always)]
    pub fn broadcast_row(&self, batch: usize, head: usize, row: usize) -> &[f32] {
        let [batches, heads, rows, _] = self.dims();
        self.row(batch.min(batches - 1), head.min(heads - 1), row.min(rows - 1))
    }

    #[inline(always)]
    pub fn broadcast_at(&self, [batch, head, row, column]: Dims) -> f32 {
        self.broadcast_row(batch, head, row)[column.min(self.dims()[COLUMN] - 1)]
    }

    pub fn broadcast_to(&self, dims: Dims) -> Tensor {
        if dims == self.dims() { self.clone() } else { self.rebuilt(dims, |index| self.broadcast_at(index)) }
    }

    fn largest_above(&self, floor: f32) -> f64 {
        self.values().iter().filter(|&&x| x > floor).fold(0.0, |largest, x| x.abs().max(largest)).into()
    }
}

/// The modifiers of one query row.
#[derive(Clone, Copy)]
pub struct RowModifiers<'a> {
    /// One value for each key, or a single one for all.
    bias: &'a [f32],
    slope: f64,
    position: f64,
    /// The score of one more key, whose value is zero.
    pub sink: Option<f64>,
}

impl RowModifiers<'_> {
    #[inline(always)]
    pub fn bias(&self, key: usize) -> f64 {
        self.bias[key.min(self.bias.len() - 1)].into()
    }

    #[inline(always)]
    pub fn added(&self, key: usize) -> f64 {
        self.bias(key) - self.slope * (self.position - key as f64).abs()
    }

    /// The size of the terms that are rounded on the way to [`RowModifiers::added`].
    /// ALiBi is often computed as `slope * key`, which differs by a constant in a causal row.
    #[inline(always)]
    pub fn magnitude(&self, key: usize) -> f64 {
        self.bias(key).abs() + self.slope.abs() * (self.position - key as f64).abs().max(self.position).max(key as f64)
    }
}

impl Case {
    /// Whether anything is added to the scores.
    pub fn adds_to_scores(&self) -> bool {
        self.bias.is_some() || self.alibi_slopes.is_some()
    }

    #[inline(always)]
    pub fn modifiers(&self, batch: usize, head: usize, row: usize) -> RowModifiers<'_> {
        let of_head = |tensor: &Option<Tensor>| tensor.as_ref().map(|tensor| f64::from(tensor.values()[head]));
        RowModifiers {
            bias: self.bias.as_ref().map_or(&[0.0], |bias| bias.broadcast_row(batch, head, row)),
            slope: of_head(&self.alibi_slopes).unwrap_or(0.0),
            position: (row as i64 + self.sequences[batch].q_offset) as f64,
            sink: of_head(&self.sinks),
        }
    }

    /// A bias at or below this may overflow to -inf on its way, which does no harm while its row sees another key.
    fn deep(&self, is_fused: bool) -> f32 {
        (-if is_fused { Dtype::F32 } else { self.out_dtype() }.ceiling() / 4.0) as f32
    }

    /// The rows that see keys, but only such ones. Each comes with the last of them.
    pub fn rows_of_deep_keys(&self, is_fused: bool) -> impl Iterator<Item = Dims> {
        // Other keys may be hidden by the lowest value of the input dtype, whatever the scores are kept in.
        let deep = self.deep(is_fused && !self.may_hide_keys());
        let bias = self.bias.as_ref().filter(|bias| bias.values().iter().any(|&x| x <= deep && x.is_finite()));
        let rows = bias
            .into_iter()
            .flat_map(|bias| self.rows().cartesian_product(0..self.shape().q_heads).map(move |row| (bias, row)));
        rows.filter_map(move |(bias, ((b, row), head))| {
            let keys = || self.visible_keys(b, head, row).map(move |key| [b, head, row, key]);
            keys().all(|index| bias.broadcast_at(index) <= deep).then(|| keys().last()).flatten()
        })
    }

    /// An upper limit on what the modifiers add to a score or set beside it.
    pub(super) fn modifier_reach(&self) -> f64 {
        let largest = |tensor: &Option<Tensor>| tensor.as_ref().map_or(0.0, |it| it.largest_above(self.deep(false)));
        let furthest = self.sequences.iter().map(|s| s.q_offset.abs()).max().unwrap_or(0) as f64;
        let distance = furthest + (self.q.dims()[ROW] + self.k.dims()[ROW]) as f64;
        largest(&self.bias) + largest(&self.alibi_slopes) * distance + largest(&self.sinks)
    }
}
