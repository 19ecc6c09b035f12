//! Attention with every rounding that a precision model allows really made, to show how large rounding errors are.
//!
//! The bound adds up every error at its worst, and in bf16 that can be as large as the output. Real errors mostly
//! cancel. Here each step rounds to a grid of the model's precision that is stretched by a random factor. So each trial
//! has other errors, while equal values still round alike, as they do in real code.

use super::math::{exp, tanh};
use super::{Precision, Roundings};
use crate::case::{Case, Dtype, Part, RowIndex, Tensor, mix};
use crate::simd::vectorised;

/// The values of one floating-point precision, divided by `stretch`.
#[derive(Clone, Copy)]
struct Grid {
    stretch: f64,
    inverse: f64,
    dropped_bits: u64,
}

impl Grid {
    #[inline(always)]
    fn round(self, x: f64) -> f64 {
        let half = self.dropped_bits.div_ceil(2);
        f64::from_bits(((x * self.stretch).to_bits() + half) & !self.dropped_bits) * self.inverse
    }
}

/// Hands out one trial's grids.
struct Grids(u64);

impl Grids {
    /// `unit` is the largest relative error of a rounding.
    fn next(&mut self, unit: f64) -> Grid {
        self.0 = mix(self.0);
        let stretch = 1.0 + (self.0 >> 11) as f64 / (1u64 << 53) as f64;
        let fraction_bits = (-unit.log2().round() - 1.0).clamp(1.0, 52.0) as u32;
        Grid { stretch, inverse: 1.0 / stretch, dropped_bits: (1 << (52 - fraction_bits)) - 1 }
    }
}

/// One way in which a back end of some model might round.
pub struct Emulation<'a> {
    case: &'a Case,
    r: Roundings,
    scale: f64,
    operands: [Grid; 2],
    scores: [Grid; 6],
    tanh: Grid,
    exps: [Grid; 2],
    lse: Grid,
    terms: [Grid; 2],
    fp8: Grid,
    sum: Grid,
    results: [Grid; 3],
    /// The backward pass is autograd's, through a softmax that is written out. Otherwise it is a fused kernel's.
    is_autograd: bool,
}

/// The keys that a row sees, each with its weight and the slope of the softcap.
struct Weights {
    keys: Vec<usize>,
    weights: Vec<f64>,
    slopes: Vec<f64>,
    /// The softmax's denominator, once the largest score has been subtracted.
    total: f64,
    lse: f64,
}

impl<'a> Emulation<'a> {
    pub fn new(case: &'a Case, precision: Precision, trial: u64) -> Emulation<'a> {
        let (r, stored, grids) = (precision.roundings_in(case), case.out_dtype().unit_roundoff(), &mut Grids(trial));
        // The rounding of the scale moves all scores one way, so it is given its full size in every trial.
        let of_scale = r.score.max(r.product / 2.0) * if trial.is_multiple_of(2) { 0.7 } else { -0.7 };
        let of_row = (r.row - stored) / 2.0;
        Emulation {
            case,
            r,
            scale: case.effective_scale() * (1.0 + of_scale),
            operands: [(); 2].map(|()| grids.next(r.product / 2.0)),
            scores: [(); 6].map(|()| grids.next(r.score)),
            tanh: grids.next(r.tanh.max(r.score)),
            exps: [r.exp, r.exp.max(r.polynomial)].map(|unit| grids.next(unit)),
            lse: grids.next(r.lse / 2.0),
            terms: [(); 2].map(|()| grids.next(r.terms / 2.0)),
            sum: grids.next(r.addition),
            results: [of_row, of_row, stored].map(|unit| grids.next(unit)),
            fp8: grids.next(r.weight),
            is_autograd: r.through_maximum && trial % 4 >= 2,
        }
    }

    #[inline(always)]
    fn dot(&self, a: &[f32], b: &[f32]) -> f64 {
        let ([of_a, of_b], mut lanes) = (self.operands, [0.0; 8]);
        for (a, b) in a.chunks(8).zip(b.chunks(8)) {
            for (lane, &a, &b) in itertools::izip!(&mut lanes, a, b) {
                *lane += of_a.round(a.into()) * of_b.round(b.into());
            }
        }
        self.scores[0].round(lanes.iter().sum())
    }

    /// As a factor of the next product, where the smallest values have only a few bits left.
    fn term(&self, x: f64) -> f64 {
        let step = self.r.underflow * self.terms[0].stretch;
        (self.terms[0].round(x) / step).round() * step
    }

    /// A weight of at most 1, under a model that rounds it so.
    fn in_fp8(&self, weight: f64) -> f64 {
        let step = 2.0 * self.r.weight_underflow;
        if step == 0.0 || weight == 1.0 { weight } else { (self.fp8.round(weight) / step).round() * step }
    }

    #[inline(always)]
    fn add(&self, sums: &mut [f64], factor: f64, operand: &[f32]) {
        for (sum, &x) in sums.iter_mut().zip(operand) {
            *sum = self.sum.round(*sum + factor * self.terms[1].round(x.into()));
        }
    }

    fn stored(&self, mut values: Vec<f64>) -> Vec<f64> {
        let step = self.case.out_dtype().underflow_step();
        for x in &mut values {
            *x = (self.results.iter().fold(*x, |x, grid| grid.round(x)) / step).round() * step;
        }
        values
    }

    #[inline(always)]
    fn weights(&self, [batch, head, row]: RowIndex) -> Weights {
        let (case, [_, scaled, again, divided, capped, added]) = (self.case, self.scores);
        let (q, kv_head) = (case.q.row(batch, head, row), head / case.shape().group());
        let (keys, modifiers): (Vec<_>, _) =
            (case.visible_keys(batch, head, row).collect(), case.modifiers(batch, head, row));
        let (mut scores, mut slopes) = (Vec::with_capacity(keys.len()), vec![1.0; keys.len()]);
        for (&key, slope) in keys.iter().zip(&mut slopes) {
            let mut score = again.round(scaled.round(self.dot(q, case.k.row(batch, kv_head, key)) * self.scale));
            if let Some(cap) = case.softcap {
                let bent = self.tanh.round(tanh(divided.round(score / cap)));
                (score, *slope) = (capped.round(cap * bent), 1.0 - bent * bent);
            }
            if case.adds_to_scores() {
                let size = modifiers.magnitude(key);
                score = added.round(score + modifiers.added(key)) + (scaled.round(size) - size);
            }
            scores.push(score);
        }
        let sink = modifiers.sink.map(|sink| added.round(sink));
        let top = scores.iter().copied().chain(sink).fold(f64::NEG_INFINITY, f64::max);
        let exponentiate = |score: f64| self.exps[1].round(exp(self.exps[0].round(score - top)));
        let exps: Vec<f64> = scores.into_iter().map(exponentiate).collect();
        let total = exps.iter().copied().chain(sink.map(exponentiate)).fold(0.0, |sum, x| self.sum.round(sum + x));
        let lse = top + total.ln();
        let normaliser = exp(lse - self.lse.round(lse)) / total;
        let weights = exps.into_iter().map(|x| self.term(self.in_fp8(x) * normaliser)).collect();
        Weights { keys, weights, slopes, total, lse }
    }

    #[inline(always)]
    fn attend(&self, [batch, head, _]: RowIndex, row: &Weights) -> Vec<f64> {
        let (shape, v) = (self.case.shape(), &self.case.v);
        let mut out = vec![0.0; shape.value_dim];
        for (&key, &weight) in row.keys.iter().zip(&row.weights) {
            self.add(&mut out, weight, v.row(batch, head / shape.group(), key));
        }
        self.stored(out)
    }

    /// The output of a row that sees a key.
    pub fn output(&self, row: RowIndex) -> Vec<f64> {
        vectorised!(self.attend(row, &self.weights(row)))
    }

    /// The natural log-sum-exp of such a row, rounded as a score is, and then to `stored`.
    pub fn lse(&self, row: RowIndex, stored: Dtype) -> f64 {
        let lse = self.scores[3].round(self.lse.round(self.weights(row).lse));
        Grids(lse.to_bits()).next(stored.unit_roundoff()).round(self.scores[4].round(lse))
    }

    /// One gradient in row-major order: of one KV head or, for dQ, of the query heads that read it.
    pub fn gradient(&self, part: Part, d_out: &Tensor, batch: usize, kv_head: usize) -> Vec<f64> {
        let (case, group, [.., rows, width]) = (self.case, self.case.shape().group(), self.case.dims_of(part));
        let mut sums = vec![0.0; if part.follows_keys() { 1 } else { group } * rows * width];
        for (member, i) in itertools::iproduct!(0..group, 0..case.sequences[batch].q_len) {
            let index @ [_, head, _] = [batch, kv_head * group + member, i];
            if !case.is_empty_row(index) {
                vectorised!(self.add_row(&mut sums, part, index, d_out.row(batch, head, i)));
            }
        }
        self.stored(sums)
    }

    /// The gradient of each of a row's scores, after the softcap.
    #[inline(always)]
    fn score_gradients(&self, index @ [batch, head, _]: RowIndex, row: &Weights, d_out: &[f32]) -> Vec<f64> {
        let kv_head = head / self.case.shape().group();
        let pulls: Vec<f64> =
            row.keys.iter().map(|&key| self.dot(d_out, self.case.v.row(batch, kv_head, key))).collect();
        let terms = || row.weights.iter().zip(&pulls);
        if !self.is_autograd {
            let out = self.attend(index, row);
            let row_sum = self.scores[1].round(out.iter().zip(d_out).map(|(out, &d_out)| out * f64::from(d_out)).sum());
            return terms().map(|(weight, pull)| self.term(weight * self.scores[2].round(pull - row_sum))).collect();
        }
        // The numerator and the denominator each get a gradient, whose terms are small enough to underflow.
        let of_total = self.term(terms().map(|(weight, pull)| self.term(self.term(weight / row.total) * pull)).sum());
        let of_exp = |pull: f64| self.scores[2].round(self.term(pull / row.total) - of_total);
        let mut gradients: Vec<f64> =
            terms().map(|(weight, &pull)| self.term(weight * row.total * of_exp(pull))).collect();
        // Their sum, which is 0 but for its errors, is taken from the largest scores.
        let top = row.weights.iter().copied().fold(0.0, f64::max);
        let share = gradients.iter().sum::<f64>() / row.weights.iter().filter(|&&weight| weight == top).count() as f64;
        for (gradient, _) in gradients.iter_mut().zip(&row.weights).filter(|(_, weight)| **weight == top) {
            *gradient -= share;
        }
        gradients
    }

    #[inline(always)]
    fn add_row(&self, sums: &mut [f64], part: Part, index @ [batch, head, i]: RowIndex, d_out: &[f32]) {
        let (case, shape, width, row) = (self.case, self.case.shape(), self.case.dims_of(part)[3], self.weights(index));
        if part == Part::Dv {
            for (&key, &weight) in row.keys.iter().zip(&row.weights) {
                self.add(&mut sums[key * width..][..width], weight, d_out);
            }
            return;
        }
        for (&key, gradient, slope) in
            itertools::izip!(&row.keys, self.score_gradients(index, &row, d_out), &row.slopes)
        {
            let (at, operand) = match part {
                Part::Dq => (head % shape.group() * shape.q_len + i, case.k.row(batch, head / shape.group(), key)),
                _ => (key, case.q.row(batch, head, i)),
            };
            self.add(&mut sums[at * width..][..width], self.term(gradient * slope * self.scale), operand);
        }
    }
}
