//! The worst-case error of one row under a precision model.
//!
//! `docs/bound.md` derives every term, with the same names. A false alarm is
//! mended there first, by naming the rounding that is missing.

use super::math::{self, exp, max, min};
use super::scores::{E, Scores, of_terms};
use super::{Arithmetic, Precision, Roundings};
use crate::case::{Case, Dtype, RowIndex};
use crate::simd::vectorised;

/// Values in float64 and, for each, how far a correct back end can be from it.
#[derive(Clone, Debug)]
pub struct RowBound {
    pub values: Vec<f64>,
    pub bounds: Vec<f64>,
}

impl RowBound {
    /// Of one row of the output.
    pub fn new(case: &Case, row: RowIndex, model: impl Into<Arithmetic>) -> RowBound {
        let roundings = model.into().roundings_in(case);
        vectorised!(compute(case, row, &roundings))
    }

    /// Of the natural log-sum-exp of a row that sees a key, returned as `stored`.
    pub fn of_lse(case: &Case, row: RowIndex, model: impl Into<Arithmetic>, stored: Dtype) -> RowBound {
        let r = model.into().roundings_in(case);
        let (scores, (value, summed)) = vectorised!({
            let scores = Scores::new(case, row, &r);
            let lse = scores.log_sum_exp(&r);
            (scores, lse)
        });
        let logged = summed + r.epsilon + (4.0 * E + 2.0 * r.score + r.lse) * (1.0 + scores.lse_size());
        RowBound { values: vec![value], bounds: vec![logged + stored.unit_roundoff() * (value.abs() + logged)] }
    }
}

/// One row of the output in float64, without the work of its bound.
pub fn exact_row(case: &Case, row: RowIndex) -> Vec<f64> {
    let roundings = Arithmetic::from(Precision::F32Throughout).roundings_in(case);
    vectorised!({
        let scores = Scores::new(case, row, &roundings);
        weighted_mean(case, row, &scores.keys, &scores.exps(0.0))
    })
}

/// A last weight with no key is the sink's.
#[inline(always)]
fn weighted_mean(case: &Case, [batch, head, _]: RowIndex, keys: &[usize], weights: &[f64]) -> Vec<f64> {
    let (mut values, total) = (vec![0.0; case.shape().value_dim], math::sum(weights));
    let kv_head = head / case.shape().group();
    for (&key, weight) in keys.iter().zip(weights) {
        let weight = weight / total;
        values.iter_mut().zip(case.v.row(batch, kv_head, key)).for_each(|(sum, &v)| *sum += weight * f64::from(v));
    }
    values
}

#[inline(always)]
fn compute(case: &Case, index @ [batch, head, _]: RowIndex, r: &Roundings) -> RowBound {
    let (width, kv_head) = (case.shape().value_dim, head / case.shape().group());
    let scores = Scores::new(case, index, r);
    if scores.keys.is_empty() {
        return RowBound { values: vec![0.0; width], bounds: vec![0.0; width] };
    }
    let (weights, raised) = (scores.exps(0.0), scores.exps(1.0));
    let least_total = math::sum(&scores.exps(-1.0));
    let of_sink = vec![0.0; width];
    let value_row = |slot: usize| scores.keys.get(slot).map_or(&of_sink[..], |&key| case.v.row(batch, kv_head, key));

    let values = weighted_mean(case, index, &scores.keys, &weights);

    // Past this, exp has saturated and only the convex hull of V is certain.
    let unbounded = least_total < 1e-100;
    // The most that the row's largest weight can be.
    let reach_of_top = if unbounded { 1.0 } else { min(math::fold(&raised, 0.0, max) / least_total, 1.0) };
    let [mut moved, mut size, mut furthest, mut v_sum, mut split] = [(); 5].map(|()| vec![0.0; width]);
    for (slot, &weight, &raised) in itertools::izip!(0.., &weights, &raised) {
        let (gain, share) = if unbounded {
            (1.0, 1.0)
        } else {
            (min((raised - weight) / least_total, 1e100), min(raised / least_total, 1.0))
        };
        let uneven = share * scores.splits.get(slot).map_or(0.0, |&apart| exp(min(apart, 100.0)) - 1.0);
        let coarse = max(r.weight * share, min(share, r.weight_underflow * reach_of_top));
        for (&v, value, moved, size, furthest, v_sum, split) in
            itertools::izip!(value_row(slot), &values, &mut moved, &mut size, &mut furthest, &mut v_sum, &mut split)
        {
            let (distance, magnitude) = ((f64::from(v) - value).abs(), f64::from(v).abs());
            *moved += gain * distance;
            *size += share * magnitude;
            *split += uneven * magnitude + coarse * max(magnitude, distance);
            *furthest = max(*furthest, distance);
            *v_sum += magnitude;
        }
    }

    let of_terms = of_terms(r, weights.len()) + (exp(r.lse * scores.lse_size()) - 1.0);
    let tiny = 2.0 * r.output_underflow + weights.len() as f64 * Dtype::F32.underflow_step();
    let bounds = itertools::izip!(&values, moved, size, furthest, v_sum, split).map(
        |(value, moved, size, furthest, v_sum, split)| {
            let moved = min(moved, furthest);
            let summed = moved + split + of_terms * min(size, value.abs() + furthest);
            summed + r.row * (value.abs() + summed) + r.underflow * v_sum + tiny
        },
    );
    RowBound { bounds: bounds.collect(), values }
}
