//! One row's scores in float64, and how far rounding can move each. `docs/bound.md` derives the terms.

use super::math::{self, exp, max, min, tanh};
use super::{Precision, Roundings};
use crate::case::{Case, RowIndex};

pub(super) const E: f64 = Precision::F32_STEP;
/// exp of minus this is 0 even in float64.
const WEIGHTLESS: f64 = 800.0;

/// `sum(a b)`, `sum(|a b|)` and `sum(|b|)`.
#[inline(always)]
pub(super) fn products(a: &[f32], b: &[f32]) -> [f64; 3] {
    let mut lanes = [[0.0; 8]; 3];
    let mut add = |lane: usize, a: f32, b: f32| {
        let product = f64::from(a) * f64::from(b);
        lanes[0][lane] += product;
        lanes[1][lane] += product.abs();
        lanes[2][lane] += f64::from(b).abs();
    };
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        (0..8).for_each(|lane| add(lane, a[lane], b[lane]));
    }
    a_rest.iter().zip(b_rest).enumerate().for_each(|(lane, (&a, &b))| add(lane, a, b));
    let total = |l: &[f64; 8]| ((l[0] + l[4]) + (l[2] + l[6])) + ((l[1] + l[5]) + (l[3] + l[7]));
    [total(&lanes[0]), total(&lanes[1]), total(&lanes[2])]
}

/// The relative error of the sum of `weight * value`, and of the sum that divides it.
pub(super) fn of_terms(roundings: &Roundings, keys: usize) -> f64 {
    roundings.terms + 2.0 * keys as f64 * roundings.addition + 4.0 * E
}

pub(super) struct Scores {
    /// The keys that the row sees.
    pub keys: Vec<usize>,
    /// For each of them and then for the sink, if there is one: its score less `top`.
    pub scores: Vec<f64>,
    pub drifts: Vec<f64>,
    /// For each key, how far apart two threads' sums of its score can be.
    pub splits: Vec<f64>,
    pub top: f64,
    /// For each key, the tanh inside the softcap. Empty without one.
    pub tanhs: Vec<f64>,
}

impl Scores {
    #[inline(always)]
    pub fn new(case: &Case, index @ [batch, head, row]: RowIndex, r: &Roundings) -> Scores {
        let (q, kv_head) = (case.q.row(batch, head, row), head / case.shape().group());
        let keys = case.listed_keys(index);
        let mut sums = [(); 3].map(|()| vec![0.0; keys.len()]);
        for (slot, &key) in keys.iter().enumerate() {
            [sums[0][slot], sums[1][slot], sums[2][slot]] = products(q, case.k.row(batch, kv_head, key));
        }
        Scores::of_products(case, index, r, keys, sums)
    }

    /// From the three [`products`] of the row's query with each of the `keys` that it sees.
    #[inline(always)]
    pub fn of_products(case: &Case, index: RowIndex, r: &Roundings, keys: Vec<usize>, sums: [Vec<f64>; 3]) -> Scores {
        let [batch, head, row] = index;
        let (q, scale) = (case.q.row(batch, head, row), case.effective_scale());
        let q_sum = products(q, q)[2];
        let of_products = (r.product + (q.len() + 4) as f64 * E) * scale.abs();
        let flushed = r.underflow * max(1.0, scale.abs());
        let of_query = r.query * scale.abs() * f64::from(q.iter().fold(0.0, |largest, x| x.abs().max(largest)));
        // Threads that add by exchanging halves each fuse their own product, and round differently from there on.
        let exchanges = f64::from(q.len().next_power_of_two().ilog2().min(5));
        let of_exchanges = if q.len() > 1 { (exchanges + 2.0) * r.addition * scale.abs() } else { 0.0 };
        let [mut scores, mut splits, mut drifts] = sums;
        for (score, split, drift) in itertools::izip!(&mut scores, &mut splits, &mut drifts) {
            let (dot, absolute, k_sum) = (*score, *split, *drift);
            let of_operands = flushed * (1.0 + q_sum + k_sum) + of_query * k_sum;
            (*score, *split) = (scale * dot, of_exchanges * absolute);
            *drift = of_products * absolute + 3.0 * r.score * (scale * dot).abs() + of_operands;
        }
        let mut tanhs = Vec::new();
        if let Some(cap) = case.softcap {
            tanhs.resize(keys.len(), 0.0);
            for (score, drift, split, bent) in itertools::izip!(&mut scores, &mut drifts, &mut splits, &mut tanhs) {
                let before = *drift + r.score * score.abs();
                // Where tanh has flattened out, the earlier drift hardly gets through.
                let slope = min(1.0, 4.0 * exp(-2.0 * (score.abs() - before) / cap));
                *bent = tanh(*score / cap);
                (*score, *split) = (cap * *bent, slope * *split + if q.len() > 1 { 18.0 * E * cap } else { 0.0 });
                *drift = slope * before + (2.0 * r.score + r.tanh) * score.abs() + (8.0 * E + r.underflow) * cap;
            }
        }
        let modifiers = case.modifiers(batch, head, row);
        let of_addends = 4.0 * r.score + 2.0 * E;
        if case.adds_to_scores() {
            for (&key, score, drift) in itertools::izip!(&keys, &mut scores, &mut drifts) {
                *drift += 2.0 * r.score * score.abs() + of_addends * modifiers.magnitude(key) + r.underflow;
                *score += modifiers.added(key);
            }
        }
        // Each later step rounds the two sums apart again.
        if q.len() > 1 {
            splits.iter_mut().zip(&scores).for_each(|(split, score)| *split += E * (8.0 + 2.0 * score.abs()));
        }
        scores.extend(modifiers.sink);
        drifts.extend(modifiers.sink.map(|sink| of_addends * sink.abs()));
        let top = math::fold(&scores, f64::NEG_INFINITY, max);
        for (score, drift) in scores.iter_mut().zip(&mut drifts) {
            *score -= top;
            *drift += E * (8.0 - 2.0 * *score) + r.exp * (1.0 - *score) + r.polynomial;
        }
        // A key that far below the top has no weight however it is rounded, as under an additive mask.
        let lowest: Vec<f64> = scores.iter().zip(&drifts).map(|(score, drift)| score - drift).collect();
        let floor = math::fold(&lowest, f64::NEG_INFINITY, max) - WEIGHTLESS;
        for (score, drift) in scores.iter_mut().zip(&mut drifts) {
            (*score, *drift) = if *score + *drift < floor { (floor, 0.0) } else { (*score, *drift) };
        }
        Scores { keys, scores, drifts, splits, top, tanhs }
    }

    /// The unnormalised weights, with every score moved by `sign` times its drift.
    #[inline(always)]
    pub fn exps(&self, sign: f64) -> Vec<f64> {
        let mut exps = self.scores.clone();
        exps.iter_mut().zip(&self.drifts).for_each(|(x, drift)| *x = exp(*x + sign * drift));
        exps
    }

    #[inline(always)]
    fn log_total(&self, sign: f64) -> f64 {
        math::sum(&self.exps(sign)).ln()
    }

    /// The natural log-sum-exp, and how far its sum can be from that, before the log is taken and stored.
    #[inline(always)]
    pub fn log_sum_exp(&self, r: &Roundings) -> (f64, f64) {
        let (exact, widest) = (self.log_total(0.0), math::fold(&self.drifts, 0.0, max));
        // Past this, exp saturates.
        let moved =
            if widest > 300.0 { widest } else { max(self.log_total(1.0) - exact, exact - self.log_total(-1.0)) };
        (self.top + exact, moved + of_terms(r, self.scores.len()))
    }

    /// What the parts of the log-sum-exp can reach, which is what their roundings are relative to.
    #[inline(always)]
    pub fn lse_size(&self) -> f64 {
        self.top.abs() + (self.scores.len() as f64).ln()
    }
}
