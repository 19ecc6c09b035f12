//! The float64 output of every row, or of chosen ones, in memory that is linear in the lengths.

use super::Roundings;
use super::math::{self, exp, tanh};
use super::products::{accumulate, convert, score};
use super::scores::{E, of_terms};
use crate::case::{Case, Dims, RowIndex, Tensor};
use crate::simd::vectorised;
use rayon::prelude::*;
use std::cell::RefCell;
use std::ops::Range;

const ROWS: usize = 128;
const KEYS: usize = 256;
/// Below this many multiply-adds, waking other threads costs more than it saves.
const PARALLEL_WORK: usize = 1 << 22;

#[derive(Clone, Debug)]
pub struct Reference {
    /// Of `values`, whose rows are the chosen ones.
    dims: Dims,
    /// Ascending, and the same in every head and sequence. `None` is all of them.
    chosen: Option<Vec<usize>>,
    values: Vec<f64>,
    /// `sum(weight * |v|)`. It only sizes a bound, so f32 is enough.
    magnitudes: Vec<f32>,
    rows: Vec<Row>,
}

#[derive(Clone, Copy, Debug)]
struct Row {
    /// How many keys it sees.
    keys: u32,
    top: f64,
    /// The sum of `exp(score - top)`.
    total: f64,
}

impl Reference {
    pub fn new(case: &Case) -> Reference {
        Reference::of_rows(case, None)
    }

    pub fn of_rows(case: &Case, chosen: Option<Vec<usize>>) -> Reference {
        let shape = case.shape();
        let dims = [shape.batch, shape.q_heads, chosen.as_ref().map_or(shape.q_len, Vec::len), shape.value_dim];
        let count = dims[0] * dims[1] * dims[2];
        let (mut values, mut magnitudes) = (vec![0.0; count * dims[3]], vec![0.0; count * dims[3]]);
        let mut rows = vec![Row { keys: 0, top: f64::NEG_INFINITY, total: 0.0 }; count];

        // The query heads of a group lie one after another and read the same keys,
        // so a block may run from one head into the next.
        let (group_rows, width) = (shape.group() * dims[2], dims[3]);
        let block_rows = group_rows.div_ceil(group_rows.div_ceil(ROWS));
        let mut blocks = Vec::new();
        let mut rest = (&mut values[..], &mut magnitudes[..], &mut rows[..]);
        for (group, first) in itertools::iproduct!(0..shape.batch * shape.kv_heads, (0..group_rows).step_by(block_rows))
        {
            let (batch, kv_head, count) =
                (group / shape.kv_heads, group % shape.kv_heads, block_rows.min(group_rows - first));
            let (values, magnitudes) = (rest.0.split_at_mut(count * width), rest.1.split_at_mut(count * width));
            let rows = rest.2.split_at_mut(count);
            rest = (values.1, magnitudes.1, rows.1);
            blocks.push(Block { batch, kv_head, first, values: values.0, magnitudes: magnitudes.0, rows: rows.0 });
        }
        let compute = |it: Block| SCRATCH.with_borrow_mut(|own| vectorised!(it.compute(case, chosen.as_deref(), own)));
        // A row costs about as much as 64 more keys.
        if count * (shape.kv_len + 64) * (shape.head_dim + width) < PARALLEL_WORK {
            blocks.into_iter().for_each(compute);
        } else {
            blocks.into_par_iter().for_each(compute);
        }
        Reference { dims, chosen, values, magnitudes, rows }
    }

    pub fn of_same_rows(&self, other: &Case) -> Reference {
        Reference::of_rows(other, self.chosen.clone())
    }

    pub fn is_sampled(&self) -> bool {
        self.chosen.is_some()
    }

    /// The rows that exist and have been computed. The other methods take only these.
    #[inline(always)]
    pub fn rows<'a>(&'a self, case: &'a Case) -> impl Iterator<Item = RowIndex> + 'a {
        let [batch, heads, rows, _] = self.dims;
        crate::case::indices([batch, heads, rows, 1])
            .map(|[b, h, slot, _]| [b, h, self.chosen.as_ref().map_or(slot, |chosen| chosen[slot])])
            .filter(|&[b, _, row]| row < case.sequences[b].q_len)
    }

    #[inline(always)]
    fn row_number(&self, [batch, head, row]: RowIndex) -> usize {
        let slot = self.chosen.as_ref().map_or(row, |chosen| chosen.partition_point(|&earlier| earlier < row));
        (batch * self.dims[1] + head) * self.dims[2] + slot
    }

    #[inline(always)]
    fn columns(&self, row: RowIndex) -> Range<usize> {
        let first = self.row_number(row) * self.dims[3];
        first..first + self.dims[3]
    }

    #[inline(always)]
    pub fn row(&self, row: RowIndex) -> &[f64] {
        &self.values[self.columns(row)]
    }

    #[inline(always)]
    pub fn visible_keys(&self, row: RowIndex) -> usize {
        self.rows[self.row_number(row)].keys as usize
    }

    /// The natural log-sum-exp, and a number that its full bound is never below.
    pub fn lse(&self, row: RowIndex, roundings: &Roundings) -> (f64, f64) {
        let Row { keys, top, total } = self.rows[self.row_number(row)];
        (top + total.ln(), of_terms(roundings, keys as usize) + 4.0 * E * (1.0 + top.abs()))
    }

    /// For each element of a row, a number that its full bound is never below.
    #[inline(always)]
    pub fn floors(&self, row: RowIndex, roundings: &Roundings) -> impl Iterator<Item = f64> {
        let keys = self.visible_keys(row);
        // The magnitudes were summed in f32, so take off what that can have added.
        let certain = math::max(1.0 - (keys + 64) as f64 * f64::from(f32::EPSILON), 0.0);
        let (of_terms, of_row) = ((of_terms(roundings, keys) + roundings.weight) * certain, roundings.row);
        let underflow = roundings.underflow;
        let magnitudes = &self.magnitudes[self.columns(row)];
        let floor = move |(value, &size): (&f64, &f32)| of_terms * f64::from(size) + of_row * value.abs() + underflow;
        self.row(row).iter().zip(magnitudes).map(floor)
    }

    /// The reference rounded to the case's dtype: the best output there is.
    pub fn rounded(&self, case: &Case) -> Tensor {
        Tensor::new(self.dims, case.out_dtype(), self.values.iter().map(|&x| x as f32).collect())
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

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// Up to `ROWS` query rows that read one KV head, and their part of the results.
struct Block<'a> {
    batch: usize,
    kv_head: usize,
    /// The first row, counted through the heads of the group.
    first: usize,
    values: &'a mut [f64],
    magnitudes: &'a mut [f32],
    rows: &'a mut [Row],
}

impl Block<'_> {
    /// An online softmax over tiles of keys, skipping the keys that no row sees.
    #[inline(always)]
    fn compute(self, case: &Case, chosen: Option<&[usize]>, scratch: &mut Scratch) {
        let (shape, scale, batch) = (case.shape(), case.effective_scale(), self.batch);
        let per_head = chosen.map_or(shape.q_len, <[usize]>::len);
        let place = |slot: usize| {
            let row = chosen.map_or(slot % per_head, |chosen| chosen[slot % per_head]);
            (self.kv_head * shape.group() + slot / per_head, row, case.span(batch, row))
        };
        let places: Vec<_> = (self.first..self.first + self.rows.len()).map(place).collect();
        if let Some(sinks) = &case.sinks {
            for ((head, ..), row) in places.iter().zip(&mut *self.rows) {
                (row.top, row.total) = (sinks.values()[*head].into(), 1.0);
            }
        }
        let live = || places.iter().map(|(.., span)| span).filter(|span| !span.is_empty());
        let (Some(start), Some(end)) = (live().map(|span| span.start).min(), live().map(|span| span.end).max()) else {
            return;
        };
        scratch.q.resize(places.len() * shape.head_dim, 0.0);
        for ((head, i, _), q) in places.iter().zip(scratch.q.chunks_mut(shape.head_dim)) {
            q.iter_mut().zip(case.q.row(batch, *head, *i)).for_each(|(slot, &x)| *slot = x.into());
        }

        let tile_keys = (end - start).div_ceil((end - start).div_ceil(KEYS)).next_multiple_of(8);
        for tile_start in (start..end).step_by(tile_keys) {
            let tile = tile_start..end.min(tile_start + tile_keys);
            let [k, v] = [&case.k, &case.v].map(|tensor| tensor.rows(batch, self.kv_head, tile.clone()));
            scratch.weights.resize(places.len() * tile.len(), 0.0);
            score(scale, &scratch.q, k, shape.head_dim, &mut scratch.weights, &mut scratch.k);

            for (r, weights) in scratch.weights.chunks_mut(tile.len()).enumerate() {
                let ((head, i, span), row) = (&places[r], &mut self.rows[r]);
                let seen = span.start.clamp(tile.start, tile.end)..span.end.clamp(tile.start, tile.end);
                weights[..seen.start - tile.start].fill(0.0);
                weights[seen.end - tile.start..].fill(0.0);
                let scores = &mut weights[seen.start - tile.start..seen.end - tile.start];
                row.keys += finish_scores(case, [batch, *head, *i], seen, scores);
                let rescale = exponentiate(scores, &mut row.top);
                row.total = row.total * rescale + math::sum(scores);
                if rescale != 1.0 && tile.start != start {
                    let columns = r * shape.value_dim..(r + 1) * shape.value_dim;
                    self.values[columns.clone()].iter_mut().for_each(|x| *x *= rescale);
                    self.magnitudes[columns].iter_mut().for_each(|x| *x *= rescale as f32);
                }
            }

            // Flushing tiny weights only lowers a lower limit, and keeps slow subnormals out of the product.
            convert(&scratch.weights, &mut scratch.single_weights, |w| if w < 1e-20 { 0.0 } else { w as f32 });
            let width = shape.value_dim;
            accumulate(&scratch.weights, v, f64::from, width, self.values, &mut scratch.v);
            accumulate(&scratch.single_weights, v, f32::abs, width, self.magnitudes, &mut scratch.v_magnitudes);
        }

        let (values, magnitudes) =
            (self.values.chunks_mut(shape.value_dim), self.magnitudes.chunks_mut(shape.value_dim));
        for (values, magnitudes, row) in itertools::izip!(values, magnitudes, &*self.rows) {
            let inverse = if row.total > 0.0 { 1.0 / row.total } else { 0.0 };
            values.iter_mut().for_each(|x| *x *= inverse);
            // An overflowed sum must not become an infinite bound.
            magnitudes.iter_mut().for_each(|x| *x = if *x < f32::INFINITY { *x * inverse as f32 } else { 0.0 });
        }
    }
}

/// Applies the softcap, the modifiers and the mask to the scores of some keys. Returns how many stay visible.
#[inline(always)]
fn finish_scores(case: &Case, [batch, head, row]: RowIndex, keys: Range<usize>, scores: &mut [f64]) -> u32 {
    if let Some(cap) = case.softcap {
        for score in scores.iter_mut() {
            *score = cap * tanh(*score / cap);
        }
    }
    if case.adds_to_scores() {
        let modifiers = case.modifiers(batch, head, row);
        scores.iter_mut().zip(keys.clone()).for_each(|(score, key)| *score += modifiers.added(key));
    }
    match case.mask_row(batch, head, row) {
        None if case.bias.is_none() => return scores.len() as u32,
        None => {}
        Some(mask) => {
            for (score, &shown) in scores.iter_mut().zip(&mask[keys]) {
                *score = if shown != 0.0 { *score } else { f64::NEG_INFINITY };
            }
        }
    }
    scores.iter().map(|&score| u32::from(score != f64::NEG_INFINITY)).sum()
}

/// Turns scores into weights relative to the running `maximum`, and returns
/// the factor that brings earlier sums to the same footing.
#[inline(always)]
fn exponentiate(scores: &mut [f64], maximum: &mut f64) -> f64 {
    let old = *maximum;
    *maximum = math::fold(scores, old, math::max);
    let base = if maximum.is_finite() { *maximum } else { 0.0 };
    for score in scores.iter_mut() {
        *score = exp(*score - base);
    }
    if old == base || old == f64::NEG_INFINITY { 1.0 } else { exp(old - base) }
}
