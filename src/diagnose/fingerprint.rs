//! Tells whether an output that a tight bound accepts was made with rounded scores all the same.
//!
//! A worst-case bound leaves room to spare. But scores that were rounded leave
//! their mark: the error points along the one that the same rounding gives the oracle.

use super::fit;
use crate::case::{Case, Tensor};
use itertools::Itertools;

/// One row's output in float64, with each score made from Q and K by `score`.
fn attend(case: &Case, [batch, head, row]: [usize; 3], score: &dyn Fn(&[f32], &[f32]) -> f64) -> Vec<f64> {
    let (q, kv_head) = (case.q.row(batch, head, row), head / case.shape().group());
    let modifiers = case.modifiers(batch, head, row);
    let capped = |score: f64| case.softcap.map_or(score, |cap| cap * (score / cap).tanh());
    let scored = |key: usize| (key, capped(score(q, case.k.row(batch, kv_head, key))) + modifiers.added(key));
    let scores = case.visible_keys(batch, head, row).map(scored).collect_vec();
    let top = scores.iter().map(|(_, score)| *score).chain(modifiers.sink).fold(f64::NEG_INFINITY, f64::max);
    let total: f64 =
        scores.iter().map(|(_, score)| *score).chain(modifiers.sink).map(|score| (score - top).exp()).sum();
    let mut out = vec![0.0; case.shape().value_dim];
    for (key, score) in scores {
        let weight = (score - top).exp() / total;
        out.iter_mut().zip(case.v.row(batch, kv_head, key)).for_each(|(sum, &v)| *sum += weight * f64::from(v));
    }
    out
}

pub(super) fn has_rounded_scores(case: &Case, output: &Tensor) -> bool {
    let (scale, round) = (case.effective_scale(), |x: f64| f64::from(case.dtype().round(x as f32)));
    let dot = |q: &[f32], k: &[f32]| q.iter().zip(k).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum::<f64>();
    let rows = fit::spread_rows(case, 64);
    let exact = rows.iter().map(|&row| attend(case, row, &|q, k| scale * dot(q, k))).collect_vec();
    let leaves_its_mark = |score: &dyn Fn(&[f32], &[f32]) -> f64| {
        let (mut along, mut along_squared, mut length) = (0.0, 0.0, 0.0);
        for (&row @ [b, h, i], exact) in rows.iter().zip(&exact) {
            let mut of_row = 0.0;
            for (rounded, exact, &got) in itertools::izip!(attend(case, row, score), exact, output.row(b, h, i)) {
                of_row += (rounded - exact) * (f64::from(got) - exact);
                length += (rounded - exact).powi(2);
            }
            (along, along_squared) = (along + of_row, along_squared + of_row * of_row);
        }
        along > 0.6 * length && along > 3.0 * along_squared.sqrt()
    };
    leaves_its_mark(&|q, k| scale * round(dot(q, k))) || leaves_its_mark(&|q, k| round(scale * dot(q, k)))
}
