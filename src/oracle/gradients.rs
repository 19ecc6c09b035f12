//! The backward pass in float64, with a bound for each element. `docs/bound.md` derives the terms.

use super::math::{self, exp, max, min};
use super::scores::{E, Scores, of_terms, products};
use super::{Arithmetic, Roundings};
use crate::case::{Case, Dims, Part, Tensor};
use crate::simd::vectorised;
use rayon::prelude::*;

/// Below this many multiply-adds, waking other threads costs more than it saves.
const PARALLEL_WORK: usize = 1 << 24;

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
struct Sums {
    values: [Vec<f64>; 3],
    bounds: [Vec<f64>; 3],
}

const DV: usize = 0;
const DQ: usize = 1;
const DK: usize = 2;

impl Sums {
    #[inline(always)]
    fn add(&mut self, gradient: usize, row: usize, factor: f64, error: f64, operand: &[f32]) {
        let columns = row * operand.len()..(row + 1) * operand.len();
        let (values, bounds) = (&mut self.values[gradient][columns.clone()], &mut self.bounds[gradient][columns]);
        for (value, bound, &x) in itertools::izip!(values, bounds, operand) {
            *value += factor * f64::from(x);
            *bound += error * f64::from(x).abs();
        }
    }
}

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
        let compute = |index: usize| vectorised!(head.sums(index / shape.kv_heads, index % shape.kv_heads));
        let heads = 0..shape.batch * shape.kv_heads;
        let sums: Vec<Sums> = if shape.work() < PARALLEL_WORK {
            heads.map(compute).collect()
        } else {
            heads.into_par_iter().map(compute).collect()
        };
        let scale = if pass.omission == Some(Omission::Scale) { 1.0 } else { case.effective_scale() };
        Gradients(std::array::from_fn(|index| {
            let factor = if index == DV { 1.0 } else { scale };
            // The bounds are kept unscaled until here, so a scale of 0 still allows for what comes before it.
            let weight = max(factor.abs(), 1e-9);
            let values: Vec<f64> = sums.iter().flat_map(|sums| &sums.values[index]).map(|x| factor * x).collect();
            let tiny = (2 + shape.group()) as f64 * case.out_dtype().underflow_step() * max(1.0, weight);
            let bound =
                |(unscaled, value): (&f64, &f64)| weight * unscaled + r.row * (value.abs() + weight * unscaled) + tiny;
            Gradient {
                dims: case.dims_of(Part::GRADIENTS[index]),
                bounds: sums.iter().flat_map(|sums| &sums.bounds[index]).zip(&values).map(bound).collect(),
                overflows_above: case.out_dtype().ceiling() * of_sums * min(weight, 1.0),
                values,
            }
        }))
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

impl Head<'_> {
    #[inline(always)]
    fn row(&self, case: &Case, index @ [batch, head, row]: [usize; 3], saved: Option<(f64, f64)>) -> (Row, (f64, f64)) {
        let (r, kv_head) = (&self.r, head / case.shape().group());
        let scores = Scores::new(case, index, r);
        let (lse, summed) = saved.unwrap_or_else(|| scores.log_sum_exp(r));
        // The weights may be recomputed as exp(score - lse), from a log-sum-exp that was saved in f32.
        let lse_error = summed + (6.0 * E + r.lse) * (1.0 + scores.lse_size()) + r.row;
        let count = scores.keys.len();
        let [mut weights, mut weight_errors, mut pulls, mut reaches] = [(); 4].map(|()| vec![0.0; count]);
        for (weight, error, score, drift) in
            itertools::izip!(&mut weights, &mut weight_errors, &scores.scores, &scores.drifts)
        {
            let exponent = score + (scores.top - lse);
            *weight = exp(exponent);
            *error = exp(min(exponent + drift + lse_error, 100.0)) - *weight + r.underflow;
        }
        let d_out = self.d_out.row(batch, head, row);
        for (&key, pull, reach) in itertools::izip!(&scores.keys, &mut pulls, &mut reaches) {
            [*pull, *reach, _] = products(d_out, case.v.row(batch, kv_head, key));
        }
        (Row { scores, weights, weight_errors, pulls, reaches }, (lse, summed))
    }

    /// `rowsum(dO * O)` and its error, whether it comes from the rounded output or from the weights.
    #[inline(always)]
    fn row_sum(&self, row: &Row, d_out: &[f32]) -> (f64, f64) {
        let relative = of_terms(&self.r, row.weights.len()) + self.r.row + self.of_pulls(d_out);
        let (mut sum, mut error) = (0.0, self.r.underflow * (1.0 + 2.0 * products(d_out, d_out)[2]));
        for (weight, weight_error, pull, reach) in
            itertools::izip!(&row.weights, &row.weight_errors, &row.pulls, &row.reaches)
        {
            sum += weight * pull;
            error += (weight_error + relative * (weight + weight_error)) * reach + self.r.underflow;
        }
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
            let of_denominator = r.underflow * row.pulls.iter().map(|pull| 1.0 + pull.abs()).sum::<f64>();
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
        let sizes =
            [shape.kv_len * shape.value_dim, group * shape.q_len * shape.head_dim, shape.kv_len * shape.head_dim];
        let mut sums = Sums { values: sizes.map(|size| vec![0.0; size]), bounds: sizes.map(|size| vec![0.0; size]) };
        // A score's gradient may be rounded after it is scaled, and then its underflow is not scaled down.
        let flushed = self.r.underflow / max(case.effective_scale().abs(), 1e-9);
        for (member, i) in itertools::iproduct!(0..group, 0..case.sequences[batch].q_len) {
            let index @ [_, head, _] = [batch, kv_head * group + member, i];
            if forward.is_empty_row([batch, head, i]) {
                continue;
            }
            let (q, d_out) = (case.q.row(batch, head, i), self.d_out.row(batch, head, i));
            let (mut row, saved) = self.row(forward, index, None);
            let row_sum = self.row_sum(&row, d_out);
            if !std::ptr::eq(forward, case) {
                row = self.row(case, index, Some(saved)).0;
            }
            let (gradients, errors) = self.score_gradients(&row, row_sum, d_out);
            let reaches_keys = match omission {
                Some(Omission::LaterHeads) => member == 0,
                Some(Omission::EarlierHeads) => member == group - 1,
                _ => true,
            };
            for (slot, &key) in row.scores.keys.iter().enumerate() {
                let summed = |value: f64, error: f64| error + self.of_sums * (value.abs() + error);
                let (gradient, error) = (gradients[slot], summed(gradients[slot], errors[slot]) + flushed);
                sums.add(DQ, member * shape.q_len + i, gradient, error, case.k.row(batch, kv_head, key));
                if reaches_keys {
                    sums.add(DK, key, gradient, error, q);
                    sums.add(DV, key, row.weights[slot], summed(row.weights[slot], row.weight_errors[slot]), d_out);
                }
            }
        }
        sums
    }
}
