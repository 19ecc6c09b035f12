//! What eager code's rounding of the scores does to an output.
//!
//! Those roundings are few and can be repeated exactly. So they can be recognised in an
//! output that a tighter bound accepts, and ruled out before a small fault is suspected.

use super::fit;
use crate::case::{Case, RowIndex, Tensor, mix};
use crate::judge::Output;
use crate::oracle::exact_row;
use itertools::Itertools;

/// In unit roundoffs, relative to a row: how far rounding the weights and the output moves the usual row and the worst.
const USUAL_MOVE: f64 = 1.0;
const LARGEST_MOVE: f64 = 3.0;
/// Eager code's roundings are repeated for this many rows from all over an output, and as many of its worst.
const REPEATED_ROWS: usize = 48;
const STYLES: [Style; 3] = [Style::AfterTheProduct, Style::WithinTheProduct, Style::OnTheQueries];

/// Where eager code applies the scale. Every step's result is rounded to the input dtype.
#[derive(Clone, Copy)]
enum Style {
    AfterTheProduct,
    WithinTheProduct,
    OnTheQueries,
}

/// One row's output, in float64 from the scores on.
fn attend(case: &Case, [batch, head, row]: RowIndex, style: Style) -> Vec<f64> {
    let (scale, round) = (case.effective_scale(), |x: f64| f64::from(case.out_dtype().round(x as f32)));
    let (kv_head, modifiers) = (head / case.shape().group(), case.modifiers(batch, head, row));
    let given = case.q.row(batch, head, row).iter().map(|&q| f64::from(q));
    let q = given.map(|q| if let Style::OnTheQueries = style { round(q * scale) } else { q }).collect_vec();
    let scored = |key: usize| {
        let dot: f64 = q.iter().zip(case.k.row(batch, kv_head, key)).map(|(q, &k)| q * f64::from(k)).sum();
        let score = round(match style {
            Style::AfterTheProduct => round(dot) * scale,
            Style::WithinTheProduct => dot * scale,
            Style::OnTheQueries => dot,
        });
        let capped = case.softcap.map_or(score, |cap| round(cap * round(round(score / cap).tanh())));
        (key, round(capped + modifiers.added(key)))
    };
    let scores = case.visible_keys(batch, head, row).map(scored).collect_vec();
    let all = || scores.iter().map(|(_, score)| *score).chain(modifiers.sink);
    let top = all().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = all().map(|score| (score - top).exp()).sum();
    let mut out = vec![0.0; case.shape().value_dim];
    for &(key, score) in &scores {
        let weight = (score - top).exp() / total;
        out.iter_mut().zip(case.v.row(batch, kv_head, key)).for_each(|(sum, &v)| *sum += weight * f64::from(v));
    }
    out
}

/// For each style, the error that it makes in each of `rows`, whose exact values are given.
pub(super) fn rounding_errors(case: &Case, rows: &[(RowIndex, Vec<f64>)]) -> [Vec<Vec<f64>>; 3] {
    let error = |style, (row, exact): &(RowIndex, Vec<f64>)| {
        attend(case, *row, style).iter().zip(exact).map(|(rounded, exact)| rounded - exact).collect()
    };
    STYLES.map(|style| rows.iter().map(|row| error(style, row)).collect())
}

/// Whether the output's error points along one of those.
pub(super) fn has_rounded_scores(case: &Case, output: &Tensor) -> bool {
    let exact = |row| (row, exact_row(case, row));
    let rows = fit::spread_rows(case, 64).into_iter().map(exact).collect_vec();
    rounding_errors(case, &rows).iter().any(|errors| {
        let (mut along, mut along_squared, mut length) = (0.0, 0.0, 0.0);
        for (([b, h, i], exact), error) in rows.iter().zip(errors) {
            let terms = itertools::izip!(error, exact, output.row(*b, *h, *i));
            let of_row: f64 = terms.map(|(error, exact, &got)| error * (f64::from(got) - exact)).sum();
            (along, along_squared) = (along + of_row, along_squared + of_row * of_row);
            length += error.iter().map(|error| error * error).sum::<f64>();
        }
        along > 0.6 * length && along > 3.0 * along_squared.sqrt()
    })
}

/// Whether a 16-bit output is the exact one or eager code's, but for the rounding of its weights and of itself.
pub(super) fn is_plainly_right(Output { case, reference, got }: Output, may_be_eager: bool) -> bool {
    let moved = |[b, h, i]: RowIndex, right: &[f64]| {
        let size = right.iter().map(|x| x * x).sum::<f64>().max(f64::MIN_POSITIVE);
        (fit::squared_error(right, got.row(b, h, i)) / size).sqrt() / case.out_dtype().unit_roundoff()
    };
    let are_small = |moves: &[f64]| {
        let usual = (moves.iter().map(|it| it * it).sum::<f64>() / moves.len() as f64).sqrt();
        usual <= USUAL_MOVE && moves.iter().all(|&it| it <= LARGEST_MOVE)
    };
    let rows = reference.rows(case).filter(|&row| reference.visible_keys(row) > 0).collect_vec();
    let moves = rows.iter().map(|&row| moved(row, reference.row(row))).collect_vec();
    if are_small(&moves) {
        return true;
    }
    let worst = (0..rows.len()).k_largest_by(REPEATED_ROWS, |&a, &b| moves[a].total_cmp(&moves[b]));
    let all_over = (0..REPEATED_ROWS.min(rows.len())).map(|draw| mix(draw as u64) as usize % rows.len());
    let chosen = worst.chain(all_over).unique().map(|index| rows[index]).collect_vec();
    let fits =
        |&style: &Style| are_small(&chosen.iter().map(|&row| moved(row, &attend(case, row, style))).collect_vec());
    may_be_eager && STYLES.iter().any(fits)
}
