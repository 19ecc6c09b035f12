//! Finds the value of one parameter under which an output is right.

use super::WrongResult;
use crate::case::{BATCH, Case, HEAD, RowIndex, Sequence};
use crate::judge;
use crate::options::{Fitting, SequenceRange};
use crate::oracle::{Reference, exact_row};
use itertools::Itertools;
use rayon::prelude::*;

/// Up to this far from the true value every integer is tried; beyond it, only round numbers.
const NEAR: i64 = 160;

pub(super) const SAMPLED_ROWS: usize = 12;
const PARALLEL_SCORES: usize = 1 << 14;

/// A change to the scale of fewer of the dtype's steps than this is rounding, and not another scale.
const STEPS_OF_ANOTHER_SCALE: f64 = 4.0;

pub(super) fn fit(fitting: Fitting, seen: &WrongResult) -> Option<Case> {
    let (case, [batch, _, row]) = (&seen.case, seen.suspects[0]);
    let changed = match fitting {
        Fitting::Integer(range, set) => {
            let [current, widest] = range(case, row as i64 + case.sequences[batch].q_offset);
            let mut changed = near([current.min(widest), 0, widest]).map(|value| case.with(|case| set(case, value)));
            return changed.find(|changed| seen.is_told_by(changed) && seen.is_right_for(changed));
        }
        Fitting::OfEachSequence(range, set) => return for_each_sequence(seen, range, set),
        Fitting::Pairing => {
            let changed = head_pairing(seen).map(|pairing| case.ungrouped(|head| pairing[head]));
            return changed.filter(|changed| seen.unexplained.is_none() || seen.is_right_for(changed));
        }
        Fitting::Scale => {
            let scale = best_scale(seen, SAMPLED_ROWS);
            let least_change = STEPS_OF_ANOTHER_SCALE * case.out_dtype().unit_roundoff() * scale.abs();
            let is_other = (scale - case.effective_scale()).abs() > least_change;
            Case { scale: Some(is_other.then_some(scale)?), ..case.clone() }
        }
        Fitting::Softcap => {
            let (rows, with) = (sample(seen, SAMPLED_ROWS), |cap| case.with(|case| case.softcap = Some(cap)));
            with(minimise((-8..24).map(|step| 1.5f64.powi(step)).collect(), |cap| residual(seen, &rows, &with(cap))))
        }
    };
    seen.is_right_for(&changed).then_some(changed)
}

/// Integers from `low` to `high`, the nearest to `current` first.
fn near([current, low, high]: [i64; 3]) -> impl Iterator<Item = i64> {
    let round = (0..20).flat_map(|exponent| [-1, 0, 1].map(|step| (1 << exponent) + step)).chain([0, low, high]);
    let all = (current - NEAR..=current + NEAR).chain(round).filter(move |value| (low..=high).contains(value));
    all.sorted_by_key(|value| (value.abs_diff(current), *value)).dedup()
}

fn for_each_sequence(seen: &WrongResult, range: SequenceRange, set: fn(&mut Sequence, i64)) -> Option<Case> {
    let mut fitted = seen.case.clone();
    for (b, sequence) in fitted.sequences.iter_mut().enumerate() {
        let (case, output) = (seen.case.keep_sequences(&[b]), seen.output.select(BATCH, &[b]));
        let verdict = judge::compare(&case, &Reference::new(&case), &output, seen.promises).verdict;
        let Some(worst) = verdict.failure().and_then(|failure| failure.worst) else { continue };
        let mut alone = WrongResult { case, output, ..seen.clone() };
        (alone.suspects, alone.worst) = (vec![worst.row()], Some(worst));
        if alone.unexplained.is_some() {
            alone = alone.held_to_rounding();
        }
        let mut choices =
            near(range(seen.case.shape(), *sequence)).map(|value| alone.case.with_sequences(|own| set(own, value)));
        *sequence = choices.find(|changed| alone.is_told_by(changed) && alone.is_right_for(changed))?.sequences[0];
    }
    (fitted.sequences != seen.case.sequences).then_some(fitted)
}

/// The KV head that each query head really read.
fn head_pairing(seen: &WrongResult) -> Option<Vec<usize>> {
    let shape = seen.case.shape();
    let source = |head: usize| {
        let (own, output) = (head / shape.group(), seen.output.select(HEAD, &[head]));
        let alone = seen.case.keep_heads(&[own], &[head % shape.group()]);
        let suspects = seen.suspects.iter().map(|&[b, _, row]| [b, 0, row]).collect_vec();
        std::iter::once(own).chain(0..shape.kv_heads).find(|&kv_head| {
            let [k, v] = [&seen.case.k, &seen.case.v].map(|tensor| tensor.select(HEAD, &[kv_head]));
            judge::explains(&Case { k, v, ..alone.clone() }, &output, seen.promises, &suspects)
        })
    };
    (0..shape.q_heads).map(source).collect()
}

/// Up to `count` rows that see a key, spread over the sequences, heads and positions.
pub(super) fn spread_rows(case: &Case, count: usize) -> Vec<RowIndex> {
    let (rows, heads) = (case.rows().collect_vec(), case.shape().q_heads);
    let spread = (0..count).map(|i| (rows[(2 * i + 1) * rows.len() / (2 * count)], i % heads));
    spread.map(|((b, row), head)| [b, head, row]).filter(|&row| !case.is_empty_row(row)).unique().collect()
}

/// The suspects and `more` other rows.
fn sample(seen: &WrongResult, more: usize) -> Vec<RowIndex> {
    seen.suspects.iter().copied().take(4).chain(spread_rows(&seen.case, more)).unique().collect()
}

pub(super) fn squared_error(right: &[f64], got: &[f32]) -> f64 {
    right.iter().zip(got).map(|(right, &got)| (f64::from(got) - right).powi(2)).sum()
}

/// The squared distance from the output to the answer for `case`, over some rows.
pub(super) fn residual(seen: &WrongResult, rows: &[RowIndex], case: &Case) -> f64 {
    let of_row = |&row @ [b, h, i]: &RowIndex| squared_error(&exact_row(case, row), seen.output.row(b, h, i));
    if rows.len() * case.shape().kv_len < PARALLEL_SCORES {
        return rows.iter().map(of_row).sum();
    }
    // They are summed in order, so that the cores do not change the fit.
    rows.par_iter().map(of_row).collect::<Vec<_>>().into_iter().sum()
}

/// The best of an ascending grid, refined between its neighbours by golden section.
fn minimise(grid: Vec<f64>, cost: impl Fn(f64) -> f64) -> f64 {
    let best = grid.iter().map(|&x| cost(x)).position_min_by(f64::total_cmp).unwrap_or(0);
    let (mut outer, mut inner, mut far) =
        (grid[best.saturating_sub(1)], grid[best], grid[(best + 1).min(grid.len() - 1)]);
    let mut least = cost(inner);
    for _ in 0..40 {
        if (far - inner).abs() < (inner - outer).abs() {
            std::mem::swap(&mut outer, &mut far);
        }
        let probe = inner + 0.381_966 * (far - inner);
        match cost(probe) {
            lower if lower < least => (outer, inner, least) = (inner, probe, lower),
            _ => far = probe,
        }
    }
    inner
}

pub(super) fn best_scale(seen: &WrongResult, rows: usize) -> f64 {
    let rows = sample(seen, rows);
    let given = seen.case.effective_scale();
    let unit = if given == 0.0 { seen.case.default_scale() } else { given.abs() };
    let positive = (-14..=14).map(|step| unit * 1.6f64.powi(step));
    let grid = positive.clone().rev().map(|x| -x).chain([0.0]).chain(positive).collect();
    minimise(grid, |scale| residual(seen, &rows, &seen.case.with(|case| case.scale = Some(scale))))
}
