//! The backward pass in float64, with a bound for each element. `docs/bound.md` derives the terms.

use super::math::{self, exp, max, min};
use super::paired::Paired;
use super::scores::{E, Scores, of_terms, products};
use super::{Arithmetic, Roundings};
use crate::case::{Case, Dims, Part, RowIndex, Tensor};
use crate::simd::vectorised;
use itertools::Itertools;
use rayon::prelude::*;
use std::ops::Range;

/// Below this many multiply-adds, waking other threads costs more than it saves.
const PARALLEL_WORK: usize = 1 << 24;
/// The query rows of a block, and the most scores in it where the keys are many.
const ROWS: usize = 64;
const MOST_CELLS: usize = 1 << 20;

/// One gradient, in row-major order.
#[derive(Clone, Debug)]
pub struct Gradient {
    pub dims: Dims,
    pub values: Vec<f64>,
    pub bounds: Vec<f64>,
    /// Where a bound is above this, a sum on the way may overflow the dtype, so any value will do.
    pub overflows_above: f64,
}

#[derive(Clone, Debug)]
pub struct Gradients([Gradient; 3]);

/// A step that a faulty backward pass leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Omission {
    Scale,
    SoftcapSlope,
    RowSum,
    /// dK and dV come from the first query head of each group alone.
    LaterHeads,
    EarlierHeads,
}

/// The backward pass to compute. It differs from the forward pass only when a fault is being modelled.
#[derive(Clone, Copy)]
pub struct Backward<'a> {
    /// Gives the saved output and log-sum-exp.
    pub forward: &'a Case,
    /// Gives the scores and who sees whom. It has the shape of `forward`.
    pub backward: &'a Case,
    pub omission: Option<Omission>,
}

/// The unscaled sums and bounds of one KV head, and of the query heads that read it.
type Sums = [Paired; 3];
/// That head's part of a gradient's values and bounds.
type Place<'a> = (&'a mut [f64], &'a mut [f64]);

const DV: usize = 0;
const DQ: usize = 1;
const DK: usize = 2;

impl Gradients {
    pub fn new(case: &Case, d_out: &Tensor, model: impl Into<Arithmetic>) -> Gradients {
        Gradients::of(Backward { forward: case, backward: case, omission: None }, d_out, model)
    }

    /// `None` unless `part` is a gradient.
    pub fn for_part(case: &Case, part: Part, model: impl Into<Arithmetic>) -> Option<Gradients> {
        Some(Gradients::new(case, case.d_out.as_ref().filter(|_| part.is_gradient())?, model))
    }

    pub fn of(pass: Backward, d_out: &Tensor, model: impl Into<Arithmetic>) -> Gradients {
        let (case, shape) = (pass.backward, pass.backward.shape());
        let r = model.into().roundings_in(case);
        let longest = shape.kv_len.max(shape.group() * shape.q_len);
        // Each query head's share of dK and dV may be rounded before the heads are added up.
        let of_sums = of_terms(&r, longest) + r.product + (shape.group() + 2) as f64 * r.score;
        let head = Head { pass, d_out, r, of_sums };
        let scale = if pass.omission == Some(Omission::Scale) { 1.0 } else { case.effective_scale() };
        let factors = [1.0, scale, scale];
        // The bounds are kept unscaled until the end, so a scale of 0 still allows for what comes before it.
        let weights = factors.map(|factor| max(factor.abs(), 1e-9));
        let mut gradients: [Gradient; 3] = std::array::from_fn(|index| {
            let (dims, overflows_above) =
                (case.dims_of(Part::GRADIENTS[index]), case.out_dtype().ceiling() * of_sums * min(weights[index], 1.0));
            let [values, bounds] = [(); 2].map(|()| vec![0.0; dims.iter().product()]);
            Gradient { dims, values, bounds, overflows_above }
        });
        let heads = shape.batch * shape.kv_heads;
        let [d_v, d_q, d_k] = gradients.each_mut().map(|Gradient { values, bounds, .. }| {
            let length = values.len() / heads;
            values.chunks_mut(length).zip(bounds.chunks_mut(length))
        });
        let places = itertools::izip!(d_v, d_q, d_k).map(<[Place; 3]>::from).enumerate().collect_vec();
        let compute = |(index, places): (usize, [Place; 3])| {
            let sums = vectorised!(head.sums(index / shape.kv_heads, index % shape.kv_heads));
            for (sums, (values, bounds), factor, weight) in itertools::izip!(sums, places, factors, weights) {
                let tiny = (2 + shape.group()) as f64 * case.out_dtype().underflow_step() * max(1.0, weight);
                for (value, bound, sum, error) in itertools::izip!(values, bounds, sums.values, sums.sizes) {
                    *value = factor * sum;
                    *bound = weight * error + r.row * (value.abs() + weight * error) + tiny;
                }
            }
        };
        if shape.work() < PARALLEL_WORK {
            places.into_iter().for_each(compute);
        } else {
            places.into_par_iter().for_each(compute);
        }
        Gradients(gradients)
    }

    /// # Panics
    /// If `part` is not a gradient.
    pub fn get(&self, part: Part) -> &Gradient {
        &self.0[part as usize - Part::Dv as usize]
    }
}

struct Head<'a> {
    pass: Backward<'a>,
    d_out: &'a Tensor,
    r: Roundings,
    /// The relative error of each term of a gradient's own sum.
    of_sums: f64,
}

/// One row's terms for each key that it sees, each with its error.
struct Row {
    scores: Scores,
    weights: Vec<f64>,
    weight_errors: Vec<f64>,
    /// `dO . v`, and the same with absolute values.
    pulls: Vec<f64>,
    reaches: Vec<f64>,
}

/// One KV head of a case.
struct Keys<'a> {
    case: &'a Case,
    k: Paired,
    v: Paired,
    /// `sum(|k|)` of each key.
    k_sums: Vec<f64>,
}

/// The products of a block of rows with a span of keys: `q . k` and `dO . v`.
struct Block<'a> {
    keys: &'a Keys<'a>,
    span: Range<usize>,
    dots: Paired,
    pulls: Paired,
}

impl<'a> Keys<'a> {
    #[inline(always)]
    fn new(case: &'a Case, batch: usize, kv_head: usize) -> Keys<'a> {
        let shape = case.shape();
        let of =
            |tensor: &Tensor, width| Paired::of_rows(tensor.rows(batch, kv_head, 0..shape.kv_len).chunks(width), width);
        let (k, v) = (of(&case.k, shape.head_dim), of(&case.v, shape.value_dim));
        Keys { case, k_sums: k.sizes.chunks(k.width).map(math::sum).collect(), k, v }
    }

    /// `None` if none of the `rows` has a key in its span.
    fn block(&self, rows: &[RowIndex], q: &Paired, d_out: &Paired) -> Option<Block<'_>> {
        let spans = rows.iter().map(|&[batch, _, row]| self.case.span(batch, row)).filter(|span| !span.is_empty());
        let span = spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;
        let dots = Paired::of_products(q.whole(), self.k.view(span.clone()));
        let pulls = Paired::of_products(d_out.whole(), self.v.view(span.clone()));
        Some(Block { keys: self, span, dots, pulls })
    }
}

/// The entries for the ascending `keys` of a row that starts at key `first`.
#[inline(always)]
fn gathered(row: &[f64], first: usize, keys: &[usize]) -> Vec<f64> {
    match *keys {
        [low, .., high] if high - low + 1 == keys.len() => row[low - first..=high - first].to_vec(),
        _ => keys.iter().map(|key| row[key - first]).collect(),
    }
}

impl Head<'_> {
    /// The row at `slot` of a block.
    #[inline(always)]
    fn row(&self, block: &Block, slot: usize, index: RowIndex, saved: Option<(f64, f64)>) -> (Row, (f64, f64)) {
        let (r, case, first) = (&self.r, block.keys.case, block.span.start);
        let keys = case.listed_keys(index);
        let ((dots, absolutes), (pulls, reaches)) = (block.dots.row(slot), block.pulls.row(slot));
        let [dots, absolutes, k_sums, pulls, reaches] =
            [dots, absolutes, &block.keys.k_sums[first..], pulls, reaches].map(|row| gathered(row, first, &keys));
        let scores = Scores::of_products(case, index, r, keys, [dots, absolutes, k_sums]);
        let (lse, summed) = saved.unwrap_or_else(|| scores.log_sum_exp(r));
        // The weights may be recomputed as exp(score - lse), from a log-sum-exp that was saved in f32.
        let lse_error = summed + (6.0 * E + r.lse) * (1.0 + scores.lse_size()) + r.row;
        let count = scores.keys.len();
        let [mut weights, mut weight_errors] = [(); 2].map(|()| vec![0.0; count]);
        for (weight, error, score, drift) in
            itertools::izip!(&mut weights, &mut weight_errors, &scores.scores, &scores.drifts)
        {
            let exponent = score + (scores.top - lse);
            *weight = exp(exponent);
            *error = exp(min(exponent + drift + lse_error, 100.0)) - *weight + r.underflow;
        }
        (Row { scores, weights, weight_errors, pulls, reaches }, (lse, summed))
    }

    /// `rowsum(dO * O)` and its error, whether it comes from the rounded output or from the weights.
    #[inline(always)]
    fn row_sum(&self, row: &Row, d_out: &[f32]) -> (f64, f64) {
        let relative = of_terms(&self.r, row.weights.len()) + self.r.row + self.of_pulls(d_out);
        let (mut terms, mut errors) = (row.pulls.clone(), row.reaches.clone());
        for (term, error, weight, weight_error) in
            itertools::izip!(&mut terms, &mut errors, &row.weights, &row.weight_errors)
        {
            *term *= weight;
            *error = (weight_error + relative * (weight + weight_error)) * *error + self.r.underflow;
        }
        let sum = math::sum(&terms);
        let error = math::sum(&errors) + self.r.underflow * (1.0 + 2.0 * products(d_out, d_out)[2]);
        (if self.pass.omission == Some(Omission::RowSum) { 0.0 } else { sum }, error)
    }

    /// The error of `dO . v`, relative to `|dO| . |v|`.
    fn of_pulls(&self, d_out: &[f32]) -> f64 {
        self.r.product + self.r.score + (d_out.len() + 2) as f64 * E
    }

    /// The gradient of each score, and its error.
    #[inline(always)]
    fn score_gradients(&self, row: &Row, (sum, sum_error): (f64, f64), d_out: &[f32]) -> (Vec<f64>, Vec<f64>) {
        let (r, of_pulls) = (&self.r, self.of_pulls(d_out));
        let relative = r.terms + 4.0 * r.score + 4.0 * E;
        let (mut gradients, mut errors) = (row.pulls.clone(), row.reaches.clone());
        for (gradient, error, weight, weight_error) in
            itertools::izip!(&mut gradients, &mut errors, &row.weights, &row.weight_errors)
        {
            let (pull, reach) = (*gradient, *error);
            let inner = of_pulls * reach + sum_error + relative * (pull.abs() + sum.abs());
            *gradient = weight * (pull - sum);
            *error = weight_error * (pull - sum).abs() + (weight + weight_error) * inner + 4.0 * r.underflow;
        }
        if r.through_maximum {
            // The denominator's gradient sums `pull * weight / total` over the keys, and each term may underflow.
            let of_denominator =
                r.underflow * (row.pulls.len() as f64 + math::fold(&row.pulls, 0.0, |a, b| a + b.abs()));
            for (error, score, drift) in itertools::izip!(&mut errors, &row.scores.scores, &row.scores.drifts) {
                *error += of_denominator * exp(min(score + drift, 0.0));
            }
            // Autograd sends minus the sum of these, which is 0 but for their errors, to the largest score.
            let (total, widest) = (math::sum(&errors), math::fold(&row.scores.drifts, 0.0, max));
            for (error, score, drift) in itertools::izip!(&mut errors, &row.scores.scores, &row.scores.drifts) {
                *error += if score + drift >= -widest { total } else { 0.0 };
            }
        }
        if let (Some(cap), false) = (self.pass.backward.softcap, self.pass.omission == Some(Omission::SoftcapSlope)) {
            for (gradient, error, bent, drift) in
                itertools::izip!(&mut gradients, &mut errors, &row.scores.tanhs, &row.scores.drifts)
            {
                let (slope, slope_error) = (1.0 - bent * bent, 2.0 * drift / cap + 4.0 * (r.score + E));
                *error =
                    *error * min(1.0, slope + slope_error) + gradient.abs() * min(1.0, slope_error) + 2.0 * r.underflow;
                *gradient *= slope;
            }
        }
        (gradients, errors)
    }

    #[inline(always)]
    fn sums(&self, batch: usize, kv_head: usize) -> Sums {
        let Backward { forward, backward: case, omission } = self.pass;
        let (shape, group) = (case.shape(), case.shape().group());
        let mut sums =
            [(shape.kv_len, shape.value_dim), (group * shape.q_len, shape.head_dim), (shape.kv_len, shape.head_dim)]
                .map(|(rows, width)| Paired::zeros(rows, width));
        let keys = Keys::new(case, batch, kv_head);
        let forward_keys = (!std::ptr::eq(forward, case)).then(|| Keys::new(forward, batch, kv_head));
        let heads = kv_head * group..(kv_head + 1) * group;
        let rows = heads.cartesian_product(0..case.sequences[batch].q_len).map(|(head, row)| [batch, head, row]);
        let rows = rows.filter(|&row| !forward.is_empty_row(row)).collect_vec();
        // A score's gradient may be rounded after it is scaled, and then its underflow is not scaled down.
        let flushed = self.r.underflow / max(case.effective_scale().abs(), 1e-9);
        for rows in rows.chunks((MOST_CELLS / shape.kv_len).clamp(1, ROWS)) {
            let of = |tensor: &Tensor, width| Paired::of_rows(rows.iter().map(|&[b, h, i]| tensor.row(b, h, i)), width);
            let (mut q, mut d_out) = (of(&case.q, shape.head_dim), of(self.d_out, shape.value_dim));
            let Some(block) = keys.block(rows, &q, &d_out) else { continue };
            let forward_block =
                forward_keys.as_ref().and_then(|keys| keys.block(rows, &of(&forward.q, shape.head_dim), &d_out));
            let [mut weights, mut gradients] = [(); 2].map(|()| Paired::zeros(rows.len(), block.span.len()));
            for (slot, &index @ [_, head, i]) in rows.iter().enumerate() {
                let (mut row, saved) = self.row(forward_block.as_ref().unwrap_or(&block), slot, index, None);
                let row_sum = self.row_sum(&row, self.d_out.row(batch, head, i));
                if forward_block.is_some() {
                    row = self.row(&block, slot, index, Some(saved)).0;
                }
                let (values, errors) = self.score_gradients(&row, row_sum, self.d_out.row(batch, head, i));
                let columns = (&row.scores.keys[..], block.span.start);
                self.place(gradients.row_mut(slot), columns, (&values, &errors), flushed);
                self.place(weights.row_mut(slot), columns, (&row.weights, &row.weight_errors), 0.0);
                let reaches_keys = match omission {
                    Some(Omission::LaterHeads) => head % group == 0,
                    Some(Omission::EarlierHeads) => head % group == group - 1,
                    _ => true,
                };
                if !reaches_keys {
                    for (values, sizes) in [q.row_mut(slot), d_out.row_mut(slot)] {
                        values.fill(0.0);
                        sizes.fill(0.0);
                    }
                }
            }
            let mut d_q = Paired::zeros(rows.len(), shape.head_dim);
            d_q.add_product(0, gradients.whole(), keys.k.view(block.span.clone()));
            for (slot, &[_, head, i]) in rows.iter().enumerate() {
                let (from, into) = (d_q.row(slot), sums[DQ].row_mut(head % group * shape.q_len + i));
                into.0.copy_from_slice(from.0);
                into.1.copy_from_slice(from.1);
            }
            sums[DK].add_product(block.span.start, gradients.whole().transposed(), q.whole());
            sums[DV].add_product(block.span.start, weights.whole().transposed(), d_out.whole());
        }
        sums
    }

    /// Puts a row's terms in the columns of their keys, each with its error once it has been summed.
    #[inline(always)]
    fn place(&self, into: (&mut [f64], &mut [f64]), columns: (&[usize], usize), terms: (&[f64], &[f64]), more: f64) {
        let (keys, first) = columns;
        for (key, &value, &error) in itertools::izip!(keys, terms.0, terms.1) {
            (into.0[key - first], into.1[key - first]) = (value, error + self.of_sums * (value.abs() + error) + more);
        }
    }
}
