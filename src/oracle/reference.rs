//! The float64 output of every row, in memory that is linear in the lengths.

use super::RowIndex;
use super::math::{self, exp, tanh};
use crate::case::{Case, Dims, Roundings, Tensor};
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2};
use rayon::prelude::*;
use std::ops::Range;

const ROWS: usize = 128;
const KEYS: usize = 256;
/// Below this many multiply-adds, waking other threads costs more than it saves.
const PARALLEL_WORK: usize = 1 << 26;

#[derive(Clone, Debug)]
pub struct Reference {
    dims: Dims,
    values: Vec<f64>,
    /// `sum(weight * |v|)`. It only sizes a bound, so f32 is enough.
    magnitudes: Vec<f32>,
    /// How many keys each row sees.
    keys: Vec<u32>,
}

impl Reference {
    pub fn new(case: &Case) -> Reference {
        let shape = case.shape();
        let rows = shape.batch * shape.q_heads * shape.q_len;
        let mut values = vec![0.0; rows * shape.value_dim];
        let mut magnitudes = vec![0.0; rows * shape.value_dim];
        let mut keys = vec![0; rows];
        // The query heads of a group lie one after another and read the same keys,
        // so a block may run from one head into the next.
        let (group_rows, width) = (shape.group() * shape.q_len, shape.value_dim);
        let mut blocks = Vec::new();
        let groups = itertools::izip!(
            values.chunks_mut(group_rows * width),
            magnitudes.chunks_mut(group_rows * width),
            keys.chunks_mut(group_rows)
        );
        for (group, (values, magnitudes, keys)) in groups.enumerate() {
            let parts = itertools::izip!(
                values.chunks_mut(ROWS * width),
                magnitudes.chunks_mut(ROWS * width),
                keys.chunks_mut(ROWS)
            );
            blocks.extend(parts.enumerate().map(|(part, (values, magnitudes, keys))| Block {
                batch: group / shape.kv_heads,
                kv_head: group % shape.kv_heads,
                first: part * ROWS,
                values,
                magnitudes,
                keys,
            }));
        }
        let compute = |scratch: &mut Scratch, block: Block| {
            pulp::Arch::new().dispatch(
                #[inline(always)]
                || block.compute(case, scratch),
            )
        };
        if shape.cells() * (shape.head_dim + shape.value_dim) < PARALLEL_WORK {
            let mut scratch = Scratch::default();
            blocks.into_iter().for_each(|block| compute(&mut scratch, block));
        } else {
            blocks.into_par_iter().for_each_init(Scratch::default, compute);
        }
        Reference { dims: shape.out_dims(), values, magnitudes, keys }
    }

    fn row_number(&self, [batch, head, row]: RowIndex) -> usize {
        (batch * self.dims[1] + head) * self.dims[2] + row
    }

    fn columns(&self, row: RowIndex) -> Range<usize> {
        let first = self.row_number(row) * self.dims[3];
        first..first + self.dims[3]
    }

    /// Every element, in row-major order.
    pub fn values(&self) -> &[f64] {
        &self.values
    }

    pub fn row(&self, row: RowIndex) -> &[f64] {
        &self.values[self.columns(row)]
    }

    pub fn visible_keys(&self, row: RowIndex) -> usize {
        self.keys[self.row_number(row)] as usize
    }

    /// For each element of a row, a number that its full bound is never below.
    #[inline(always)]
    pub fn floors(&self, row: RowIndex, roundings: &Roundings) -> impl Iterator<Item = f64> {
        let keys = self.visible_keys(row);
        // The magnitudes were summed in f32, so take off what that can have added.
        let certain = math::max(1.0 - (keys + 64) as f64 * f64::from(f32::EPSILON), 0.0);
        let (of_terms, of_row) = (super::bound::of_terms(roundings, keys) * certain, roundings.row);
        let underflow = roundings.underflow;
        let magnitudes = &self.magnitudes[self.columns(row)];
        self.row(row)
            .iter()
            .zip(magnitudes)
            .map(move |(value, &magnitude)| of_terms * f64::from(magnitude) + of_row * value.abs() + underflow)
    }

    /// The reference rounded to the case's dtype: the best output there is.
    pub fn rounded(&self, case: &Case) -> Tensor {
        Tensor::new(self.dims, case.dtype(), self.values.iter().map(|&x| x as f32).collect())
    }
}

#[derive(Default)]
struct Scratch {
    q: Vec<f64>,
    k: Vec<f64>,
    v: Vec<f64>,
    v_magnitudes: Vec<f32>,
    weights: Vec<f64>,
    single_weights: Vec<f32>,
}

/// Up to `ROWS` query rows that read one KV head, and their part of the results.
struct Block<'a> {
    batch: usize,
    kv_head: usize,
    /// The first row, counted through the heads of the group.
    first: usize,
    values: &'a mut [f64],
    magnitudes: &'a mut [f32],
    keys: &'a mut [u32],
}

#[inline(always)]
fn convert<T>(from: &[f32], into: &mut Vec<T>, change: impl Fn(f32) -> T) {
    into.clear();
    into.extend(from.iter().map(|&x| change(x)));
}

fn matrix<T>(values: &[T], columns: usize) -> ArrayView2<'_, T> {
    ArrayView2::from_shape((values.len() / columns, columns), values).expect("buffers hold whole rows")
}

fn matrix_mut<T>(values: &mut [T], columns: usize) -> ArrayViewMut2<'_, T> {
    ArrayViewMut2::from_shape((values.len() / columns, columns), values).expect("buffers hold whole rows")
}

impl Block<'_> {
    /// An online softmax over tiles of keys, skipping the keys that no row sees.
    #[inline(always)]
    fn compute(self, case: &Case, scratch: &mut Scratch) {
        let (shape, scale, rows) = (case.shape(), case.effective_scale(), self.keys.len());
        let first_head = self.kv_head * shape.group();
        let place = |r: usize| (first_head + (self.first + r) / shape.q_len, (self.first + r) % shape.q_len);
        let spans: Vec<_> = (0..rows).map(|r| case.span(self.batch, place(r).1)).collect();
        let live = || spans.iter().filter(|span| !span.is_empty());
        let (Some(start), Some(end)) = (live().map(|span| span.start).min(), live().map(|span| span.end).max()) else {
            return;
        };

        convert(case.q.rows(self.batch, first_head, self.first..self.first + rows), &mut scratch.q, f64::from);
        let (mut maxima, mut totals) = (vec![f64::NEG_INFINITY; rows], vec![0.0; rows]);
        for tile_start in (start..end).step_by(KEYS) {
            let tile = tile_start..end.min(tile_start + KEYS);
            let values = case.v.rows(self.batch, self.kv_head, tile.clone());
            convert(case.k.rows(self.batch, self.kv_head, tile.clone()), &mut scratch.k, f64::from);
            convert(values, &mut scratch.v, f64::from);
            convert(values, &mut scratch.v_magnitudes, f32::abs);
            scratch.weights.resize(rows * tile.len(), 0.0);
            let (q, k) = (matrix(&scratch.q, shape.head_dim), matrix(&scratch.k, shape.head_dim));
            general_mat_mul(scale, &q, &k.t(), 0.0, &mut matrix_mut(&mut scratch.weights, tile.len()));

            for (r, weights) in scratch.weights.chunks_mut(tile.len()).enumerate() {
                let seen = spans[r].start.clamp(tile.start, tile.end)..spans[r].end.clamp(tile.start, tile.end);
                weights[..seen.start - tile.start].fill(0.0);
                weights[seen.end - tile.start..].fill(0.0);
                let scores = &mut weights[seen.start - tile.start..seen.end - tile.start];
                let mask = case.mask_row(self.batch, place(r).0, place(r).1).map(|mask| &mask[seen]);
                self.keys[r] += cap_and_mask(scores, case.softcap, mask);
                let rescale = exponentiate(scores, &mut maxima[r]);
                totals[r] = totals[r] * rescale + math::sum(scores);
                if rescale != 1.0 && tile.start != start {
                    let columns = r * shape.value_dim..(r + 1) * shape.value_dim;
                    self.values[columns.clone()].iter_mut().for_each(|x| *x *= rescale);
                    self.magnitudes[columns].iter_mut().for_each(|x| *x *= rescale as f32);
                }
            }

            scratch.single_weights.clear();
            // Flushing tiny weights only lowers a lower limit, and keeps slow subnormals out of the product.
            scratch.single_weights.extend(scratch.weights.iter().map(|&w| if w < 1e-20 { 0.0 } else { w as f32 }));
            let (weights, v) = (matrix(&scratch.weights, tile.len()), matrix(&scratch.v, shape.value_dim));
            general_mat_mul(1.0, &weights, &v, 1.0, &mut matrix_mut(self.values, shape.value_dim));
            let (weights, v) =
                (matrix(&scratch.single_weights, tile.len()), matrix(&scratch.v_magnitudes, shape.value_dim));
            general_mat_mul(1.0, &weights, &v, 1.0, &mut matrix_mut(self.magnitudes, shape.value_dim));
        }
        for (values, magnitudes, total) in itertools::izip!(
            self.values.chunks_mut(shape.value_dim),
            self.magnitudes.chunks_mut(shape.value_dim),
            totals
        ) {
            let inverse = if total > 0.0 { 1.0 / total } else { 0.0 };
            values.iter_mut().for_each(|x| *x *= inverse);
            // An overflowed sum must not become an infinite bound.
            magnitudes.iter_mut().for_each(|x| *x = if *x < f32::INFINITY { *x * inverse as f32 } else { 0.0 });
        }
    }
}

/// Returns how many scores stay visible.
#[inline(always)]
fn cap_and_mask(scores: &mut [f64], softcap: Option<f64>, mask: Option<&[f32]>) -> u32 {
    if let Some(cap) = softcap {
        scores.iter_mut().for_each(|s| *s = cap * tanh(*s / cap));
    }
    let Some(mask) = mask else { return scores.len() as u32 };
    for (score, &shown) in scores.iter_mut().zip(mask) {
        *score = if shown != 0.0 { *score } else { f64::NEG_INFINITY };
    }
    mask.iter().map(|&shown| u32::from(shown != 0.0)).sum()
}

/// Turns scores into weights relative to the running `maximum`, and returns
/// the factor that brings earlier sums to the same footing.
#[inline(always)]
fn exponentiate(scores: &mut [f64], maximum: &mut f64) -> f64 {
    let old = *maximum;
    *maximum = math::fold(scores, old, math::max);
    let base = if maximum.is_finite() { *maximum } else { 0.0 };
    scores.iter_mut().for_each(|s| *s = exp(*s - base));
    exp(old - base)
}
