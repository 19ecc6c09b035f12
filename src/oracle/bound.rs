//! The worst-case error of one row under a precision model.
//!
//! `docs/bound.md` derives every term, with the same names. A false alarm is
//! mended there first, by naming the rounding that is missing.

use super::RowIndex;
use super::math::{self, exp, max, min, tanh};
use crate::case::{Case, Dtype, Precision, Roundings};

const E: f64 = Precision::F32_STEP;

/// One row's float64 output and, for each element, how far a correct back end can be from it.
#[derive(Clone, Debug)]
pub struct RowBound {
    pub values: Vec<f64>,
    pub bounds: Vec<f64>,
}

/// The relative error of the sum of `weight * value`, and of the sum that divides it.
pub(super) fn of_terms(roundings: &Roundings, keys: usize) -> f64 {
    roundings.terms + 2.0 * keys as f64 * roundings.addition + 4.0 * E
}

impl RowBound {
    pub fn new(case: &Case, row: RowIndex, precision: Precision) -> RowBound {
        let roundings = precision.roundings(case.dtype());
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || compute(case, row, &roundings),
        )
    }
}

/// `sum(q k)`, `sum(|q k|)` and `sum(|k|)`.
#[inline(always)]
fn products(q: &[f32], k: &[f32]) -> [f64; 3] {
    let mut lanes = [[0.0; 8]; 3];
    let mut add = |lane: usize, q: f32, k: f32| {
        let product = f64::from(q) * f64::from(k);
        lanes[0][lane] += product;
        lanes[1][lane] += product.abs();
        lanes[2][lane] += f64::from(k).abs();
    };
    let ((q_chunks, q_rest), (k_chunks, k_rest)) = (q.as_chunks::<8>(), k.as_chunks::<8>());
    for (q, k) in q_chunks.iter().zip(k_chunks) {
        (0..8).for_each(|lane| add(lane, q[lane], k[lane]));
    }
    q_rest.iter().zip(k_rest).enumerate().for_each(|(lane, (&q, &k))| add(lane, q, k));
    lanes.map(|l| ((l[0] + l[4]) + (l[2] + l[6])) + ((l[1] + l[5]) + (l[3] + l[7])))
}

/// Each visible key's score, and its drift: how far rounding can move it.
#[inline(always)]
fn scores_and_drifts(case: &Case, [batch, head, row]: RowIndex, keys: &[usize], r: &Roundings) -> (Vec<f64>, Vec<f64>) {
    let (q, scale, kv_head) = (case.q.row(batch, head, row), case.effective_scale(), head / case.shape().group());
    let q_sum = products(q, q)[2];
    let of_products = (r.product + (q.len() + 4) as f64 * E) * scale.abs();
    let flushed = r.underflow * max(1.0, scale.abs());
    let (mut scores, mut drifts) = (Vec::with_capacity(keys.len()), Vec::with_capacity(keys.len()));
    for &key in keys {
        let [dot, absolute, k_sum] = products(q, case.k.row(batch, kv_head, key));
        scores.push(scale * dot);
        drifts.push(of_products * absolute + 3.0 * r.score * (scale * dot).abs() + flushed * (1.0 + q_sum + k_sum));
    }
    if let Some(cap) = case.softcap {
        for (score, drift) in scores.iter_mut().zip(&mut drifts) {
            let before = *drift + r.score * score.abs();
            // Where tanh has flattened out, the earlier drift hardly gets through.
            let slope = min(1.0, 4.0 * exp(-2.0 * (score.abs() - before) / cap));
            *score = cap * tanh(*score / cap);
            *drift = slope * before + (2.0 * r.score + r.tanh) * score.abs() + (8.0 * E + r.underflow) * cap;
        }
    }
    (scores, drifts)
}

#[inline(always)]
fn compute(case: &Case, index @ [batch, head, row]: RowIndex, r: &Roundings) -> RowBound {
    let (width, kv_head) = (case.shape().value_dim, head / case.shape().group());
    let keys: Vec<usize> = case.visible_keys(batch, head, row).collect();
    if keys.is_empty() {
        return RowBound { values: vec![0.0; width], bounds: vec![0.0; width] };
    }
    let (mut scores, mut drifts) = scores_and_drifts(case, index, &keys, r);
    let top = math::fold(&scores, f64::NEG_INFINITY, max);
    for (score, drift) in scores.iter_mut().zip(&mut drifts) {
        *score -= top;
        *drift += E * (8.0 - 2.0 * *score) + r.exp * (1.0 - *score) + r.polynomial;
    }
    let exps = |sign: f64| -> Vec<f64> {
        scores.iter().zip(&drifts).map(|(score, drift)| exp(score + sign * drift)).collect()
    };
    let (weights, raised) = (exps(0.0), exps(1.0));
    let (total, least_total) = (math::sum(&weights), math::sum(&exps(-1.0)));

    let mut values = vec![0.0; width];
    for (&key, weight) in keys.iter().zip(&weights) {
        let weight = weight / total;
        values.iter_mut().zip(case.v.row(batch, kv_head, key)).for_each(|(sum, &v)| *sum += weight * f64::from(v));
    }

    // Past this, exp has saturated and only the convex hull of V is certain.
    let unbounded = least_total < 1e-100;
    let [mut moved, mut size, mut furthest, mut v_sum] = [(); 4].map(|()| vec![0.0; width]);
    for (&key, &weight, &raised) in itertools::izip!(&keys, &weights, &raised) {
        let (gain, share) = if unbounded {
            (1.0, 1.0)
        } else {
            (min((raised - weight) / least_total, 1e100), min(raised / least_total, 1.0))
        };
        let row = case.v.row(batch, kv_head, key);
        for (&v, value, moved, size, furthest, v_sum) in
            itertools::izip!(row, &values, &mut moved, &mut size, &mut furthest, &mut v_sum)
        {
            let (distance, magnitude) = ((f64::from(v) - value).abs(), f64::from(v).abs());
            *moved += gain * distance;
            *size += share * magnitude;
            *furthest = max(*furthest, distance);
            *v_sum += magnitude;
        }
    }

    let n = keys.len() as f64;
    let of_terms = of_terms(r, keys.len()) + (exp(r.lse * (top.abs() + n.ln())) - 1.0);
    let tiny = 2.0 * case.dtype().underflow_step() + n * Dtype::F32.underflow_step();
    let bounds =
        itertools::izip!(&values, moved, size, furthest, v_sum).map(|(value, moved, size, furthest, v_sum)| {
            let moved = min(moved, furthest);
            let summed = moved + of_terms * min(size, value.abs() + furthest);
            summed + r.row * (value.abs() + summed) + r.underflow * v_sum + tiny
        });
    RowBound { bounds: bounds.collect(), values }
}
