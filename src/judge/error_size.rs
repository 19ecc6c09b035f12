//! Holds the size of a captured tensor's error to what rounding really gives.
//!
//! A fuzzer can choose cases whose bound is tight. A capture is one case, whose bound may be as large as its output.
//! So its rows are also compared with an [`Emulation`] that makes every rounding of the model at once. Real code makes
//! only some of them, and its error comes to less than the emulation's.

use super::{Element, Failure, Gist, Symptom, judged_gradient};
use crate::backend::Kind;
use crate::case::{Case, Dims, Part, RowIndex, Tensor};
use crate::limits::Promises;
use crate::oracle::{Emulation, Gradients, Precision, Reference};
use crate::text::number;
use itertools::Itertools;
use rayon::prelude::*;

/// The multiply-adds to spend on one trial of one sample of rows, and the fewest and most rows in it.
const SAMPLE_WORK: usize = 1 << 27;
const SAMPLE_ROWS: (usize, usize) = (3, 96);
const TRIALS: u64 = 4;
/// A few trials may all be lucky, so an error that seems too large is measured again with this many.
const CONFIRMING_TRIALS: u64 = 24;
/// The worst row of a million has an unusual error.
const LIMIT_OF_ONE_ROW: f64 = 8.0;
const LIMIT_OF_ONE_GRADIENT_ROW: f64 = 16.0;
/// A column is judged by itself where there are this many rows to judge it by.
const ROWS_FOR_A_COLUMN: usize = 16;
const LIMIT_OF_A_COLUMN: f64 = 5.0;
/// An error of this share of the output cannot be told from a fault, even where rounding may cause it.
const BLURRED: f64 = 0.3;
/// Below this, a model's bound is within a few percent of any ordinary output, and says enough.
const COARSE: f64 = 1.0 / 8192.0;

pub enum ErrorSize {
    Rounding,
    /// Rounding could give it, but it is a large part of the result.
    Blurred,
    TooLarge(Failure),
}

impl ErrorSize {
    pub fn is_rounding(&self) -> bool {
        matches!(self, ErrorSize::Rounding)
    }
}

/// How many times the emulation's error most rows may have, where this many are independent. Few may be unlucky together.
fn limit_of_most(independent_rows: usize) -> f64 {
    2.0 + 8.0 / (independent_rows as f64).sqrt()
}

/// What `look` finds with a few trials, and again with many.
fn confirmed(look: impl Fn(u64) -> Option<ErrorSize>) -> Option<ErrorSize> {
    look(TRIALS).and_then(|_| look(CONFIRMING_TRIALS))
}

/// One row of a result.
struct Row {
    index: RowIndex,
    exact: Vec<f64>,
    errors: Vec<f64>,
    /// For each column, the root mean square of the emulation's errors.
    usual: Vec<f64>,
}

fn norm(values: &[f64]) -> f64 {
    values.iter().map(|x| x * x).sum::<f64>().sqrt()
}

impl Row {
    fn new(index @ [b, h, i]: RowIndex, exact: &[f64], got: &Tensor, trials: &[&[f64]]) -> Row {
        let errors = exact.iter().zip(got.row(b, h, i)).map(|(exact, &got)| f64::from(got) - exact).collect();
        let usual = |(c, exact): (usize, &f64)| {
            let squares: f64 = trials.iter().map(|trial| (trial[c] - exact).powi(2)).sum();
            (squares / trials.len() as f64).sqrt() + got.dtype().underflow_step()
        };
        Row { index, exact: exact.to_vec(), errors, usual: exact.iter().enumerate().map(usual).collect() }
    }

    fn ratio(&self) -> f64 {
        norm(&self.errors) / norm(&self.usual)
    }

    fn failure(&self, part: Part, column: Option<usize>, ratio: f64, place: &str) -> ErrorSize {
        let largest = self.errors.iter().map(|error| error.abs()).position_max_by(f64::total_cmp);
        let ([b, h, i], c) = (self.index, column.or(largest).unwrap_or(0));
        let got = (self.exact[c] + self.errors[c]) as f32;
        let worst = Element::new(part, [b, h, i, c], self.exact[c], got, self.errors[c].abs() / ratio);
        let (times, worst_one) = (number((ratio * 10.0).round() / 10.0), worst.quoted(got));
        let message = format!("{worst_one}: {place}, the error is {times} times what rounding gives");
        let symptom = Symptom { kind: Kind::Mismatch, gist: Gist::WithinBound, part };
        ErrorSize::TooLarge(Failure { symptom, message, worst: Some(worst) })
    }
}

/// The middle row by some measure, which at least half of the rows reach.
fn median(rows: &[Row], measure: impl Fn(&Row) -> f64) -> Option<(&Row, f64)> {
    let sorted = rows.iter().map(|row| (row, measure(row))).sorted_by(|a, b| a.1.total_cmp(&b.1));
    sorted.into_iter().nth(rows.len().checked_sub(1)? / 2)
}

fn of_most_rows(rows: &[Row], part: Part, limit: f64, place: &str) -> Option<ErrorSize> {
    let (row, ratio) = median(rows, Row::ratio).filter(|&(_, ratio)| ratio > limit)?;
    Some(row.failure(part, None, ratio, place))
}

fn of_worst_row(rows: &[Row], part: Part, limit: f64) -> Option<ErrorSize> {
    let worst = rows.iter().max_by(|a, b| a.ratio().total_cmp(&b.ratio())).filter(|row| row.ratio() > limit)?;
    Some(worst.failure(part, None, worst.ratio(), "in this row"))
}

/// Copies of one row count once.
fn of_most_output_rows(rows: &[Row], place: &str) -> Option<ErrorSize> {
    of_most_rows(rows, Part::Out, limit_of_most(rows.iter().unique_by(|row| row.ratio().to_bits()).count()), place)
}

fn of_one_column(rows: &[Row]) -> Option<ErrorSize> {
    let width = rows.get(ROWS_FOR_A_COLUMN - 1)?.exact.len();
    (0..width).find_map(|c| {
        let (row, ratio) = median(rows, |row| row.errors[c].abs() / row.usual[c])?;
        (ratio > LIMIT_OF_A_COLUMN).then(|| row.failure(Part::Out, Some(c), ratio, &format!("in column {c}")))
    })
}

fn is_coarse(case: &Case, precision: Precision) -> bool {
    precision.roundings_in(case).terms.max(case.out_dtype().unit_roundoff()) > COARSE
}

/// Up to `count` of some rows, from all over them.
fn spread(rows: &[RowIndex], count: usize) -> Vec<RowIndex> {
    let count = count.min(rows.len());
    // One from each stretch, and not at even steps, which could all fall on the same position of each head.
    let stretch = |i: usize| &rows[i * rows.len() / count..(i + 1) * rows.len() / count];
    (0..count).map(|i| stretch(i)[crate::case::mix(i as u64) as usize % stretch(i).len()]).collect()
}

fn sample_size(case: &Case) -> usize {
    let shape = case.shape();
    (SAMPLE_WORK / (shape.kv_len * (shape.head_dim + shape.value_dim))).clamp(SAMPLE_ROWS.0, SAMPLE_ROWS.1)
}

fn live_rows(case: &Case, reference: &Reference) -> Vec<RowIndex> {
    reference.rows(case).filter(|&row| reference.visible_keys(row) > 0).collect()
}

/// An output beside the right one.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub case: &'a Case,
    pub reference: &'a Reference,
    pub got: &'a Tensor,
}

impl Output<'_> {
    fn emulated(self, precision: Precision, rows: &[RowIndex], trials: u64) -> Vec<Row> {
        let of_row = |&row: &RowIndex| {
            let trial = |trial| Emulation::new(self.case, precision, trial).output(row);
            let trials: Vec<_> = (0..trials).into_par_iter().map(trial).collect();
            Row::new(row, self.reference.row(row), self.got, &trials.iter().map(Vec::as_slice).collect_vec())
        };
        rows.par_iter().map(of_row).collect()
    }

    /// Whether the error looks like the arithmetic of a `wider` model, which would show all over the output.
    /// A fault in some rows may fit under that model's bound too, but leaves the others as exact as `declared` has them.
    pub fn is_as_coarse_as(self, declared: Precision, wider: Precision) -> bool {
        let sample = spread(&live_rows(self.case, self.reference), sample_size(self.case));
        let reaching =
            |model, ratio| self.emulated(model, &sample, TRIALS).iter().filter(|row| row.ratio() >= ratio).count();
        4 * reaching(declared, 0.8) >= 3 * sample.len() && 4 * reaching(wider, 0.05) >= 3 * sample.len()
    }
}

/// For a log-sum-exp that is within its bound. It looks at rows from all over it, and at its worst rows.
pub fn lse_error_size(case: &Case, reference: &Reference, lse: &Tensor, promises: Promises) -> ErrorSize {
    if let Some(case) = promises.case_of_lse(case) {
        return lse_error_size(&case, &reference.of_same_rows(&case), lse, promises);
    }
    let (roundings, factor) = (promises.precision.roundings_in(case), promises.lse_base.factor());
    let exact = |row: RowIndex| reference.lse(row, &roundings).0 * factor;
    let error = |row @ [b, h, i]: RowIndex| (f64::from(lse.at([b, h, i, 0])) - exact(row)).abs();
    let mut rows = live_rows(case, reference);
    // One that has overflowed its dtype has been judged already.
    rows.retain(|&row| is_coarse(case, promises.precision) && error(row).is_finite());
    let emulated = |rows: &[RowIndex], trials: u64| -> Vec<Row> {
        let of_row = |&row: &RowIndex| {
            let trial = |trial| [factor * Emulation::new(case, promises.precision, trial).lse(row, lse.dtype())];
            let trials = (0..trials).map(trial).collect_vec();
            let mut row = Row::new(row, &[exact(row)], lse, &trials.iter().map(|trial| &trial[..]).collect_vec());
            // The roundings of a sum near 1 are not relative to its logarithm.
            row.usual[0] += roundings.terms / 4.0;
            row
        };
        rows.par_iter().map(of_row).collect()
    };
    let all_over = spread(&rows, sample_size(case));
    let worst =
        rows.into_iter().k_largest_by(all_over.len().div_ceil(4), |&a, &b| error(a).total_cmp(&error(b))).collect_vec();
    let look = |trials| {
        let rows = emulated(&all_over, trials);
        of_most_rows(&rows, Part::Lse, limit_of_most(rows.len()), "in most rows")
            .or_else(|| of_worst_row(&emulated(&worst, trials), Part::Lse, LIMIT_OF_ONE_ROW))
    };
    confirmed(look).unwrap_or(ErrorSize::Rounding)
}

/// For an output that is finite. It looks at rows from all over it, at its worst head and at its worst rows.
pub fn error_size(case: &Case, reference: &Reference, output: &Tensor, precision: Precision) -> ErrorSize {
    let share_of = |row @ [b, h, i]: RowIndex| {
        let errors =
            reference.row(row).iter().zip(output.row(b, h, i)).map(|(exact, &got)| (f64::from(got) - exact).powi(2));
        (row, errors.sum::<f64>().sqrt() / norm(reference.row(row)).max(1e-300))
    };
    let live = reference.rows(case).filter(|&row| reference.visible_keys(row) > 0 && is_coarse(case, precision));
    let shares = live.map(share_of).collect_vec();
    // Rounding the output twice gives this much, so there is nothing to emulate.
    if shares.iter().all(|&(_, share)| share <= 1.5 * case.out_dtype().unit_roundoff()) {
        return ErrorSize::Rounding;
    }
    let emulated =
        |rows: &[RowIndex], trials: u64| Output { case, reference, got: output }.emulated(precision, rows, trials);
    let count = sample_size(case);
    let indices = |shares: &[(RowIndex, f64)]| shares.iter().map(|&(row, _)| row).collect_vec();
    let all_over = spread(&indices(&shares), count);
    let in_most_rows = |trials| {
        let rows = emulated(&all_over, trials);
        of_most_output_rows(&rows, "in most rows").or_else(|| of_one_column(&rows))
    };
    let in_worst_head = |trials| {
        let mean =
            |head: &[(RowIndex, f64)]| head.iter().map(|(_, share)| share.min(1.0)).sum::<f64>() / head.len() as f64;
        let heads = shares.chunk_by(|(a, _), (b, _)| a[..2] == b[..2]);
        let head = heads.max_by(|a, b| mean(a).total_cmp(&mean(b))).filter(|head| head.len() < shares.len())?;
        let [batch, number, _] = head[0].0;
        let rows = emulated(&spread(&indices(head), count / 2), trials);
        of_most_output_rows(&rows, &format!("in head {number} of sequence {batch}"))
    };
    let in_worst_row = |trials| {
        let worst = shares.iter().k_largest_by(count.div_ceil(4), |a, b| a.1.total_cmp(&b.1)).map(|&(row, _)| row);
        of_worst_row(&emulated(&worst.collect_vec(), trials), Part::Out, LIMIT_OF_ONE_ROW)
    };
    let is_blurred = 2 * shares.iter().filter(|&&(_, share)| share > BLURRED).count() > shares.len();
    let too_large = confirmed(in_most_rows).or_else(|| confirmed(in_worst_head)).or_else(|| confirmed(in_worst_row));
    too_large.unwrap_or(if is_blurred { ErrorSize::Blurred } else { ErrorSize::Rounding })
}

/// For a gradient that is within its bound. It looks at the KV head with the largest error.
pub fn gradient_error_size(case: &Case, right: &Gradients, part: Part, got: &Tensor, promises: Promises) -> ErrorSize {
    let Some(d_out) = case.d_out.as_ref().filter(|_| is_coarse(case, promises.precision)) else {
        return ErrorSize::Rounding;
    };
    let (gradient, members) = (right.get(part), if part.follows_keys() { 1 } else { case.shape().group() });
    let kv_head_of = |[b, h, ..]: Dims| (b, h / members);
    let mut squares = std::collections::BTreeMap::<_, (f64, f64)>::new();
    for (index, exact, _) in judged_gradient(case, part, right, promises) {
        let (errors, values) = squares.entry(kv_head_of(index)).or_insert((0.0, 1e-300));
        (*errors, *values) = (*errors + (f64::from(got.at(index)) - exact).powi(2), *values + exact * exact);
    }
    let (errors, values) = squares.values().fold((0.0, 0.0), |all, head| (all.0 + head.0, all.1 + head.1));
    // A gradient that should be zero throughout has only its bound to go by.
    let is_blurred = values > 1e-200 && errors > BLURRED * BLURRED * values;
    let shares = squares.into_iter().map(|(head, (errors, values))| (head, errors / values));
    let worst = shares.filter(|(_, share)| share.is_finite()).max_by(|a, b| a.1.total_cmp(&b.1));
    let Some((worst @ (batch, kv_head), _)) = worst else { return ErrorSize::Rounding };

    let [_, heads, length, width] = gradient.dims;
    let of_head = judged_gradient(case, part, right, promises).filter(|&(index, ..)| kv_head_of(index) == worst);
    let rows = of_head.filter(|&(_, exact, _)| exact != 0.0).map(|([b, h, i, _], ..)| [b, h, i]).dedup().collect_vec();
    // The errors of all keys' rows come from the same queries. And backward passes differ more than forward ones do.
    let limit = 1.0 + limit_of_most(rows.len().min(case.shape().group() * case.shape().q_len));
    let in_most_rows = |trials: u64| {
        let trial = |trial| Emulation::new(case, promises.precision, trial).gradient(part, d_out, batch, kv_head);
        let trials: Vec<_> = (0..trials).into_par_iter().map(trial).collect();
        let row = |&index @ [b, h, i]: &RowIndex| {
            let trials = trials.iter().map(|trial| &trial[(h % members * length + i) * width..][..width]).collect_vec();
            Row::new(index, &gradient.values[((b * heads + h) * length + i) * width..][..width], got, &trials)
        };
        let rows = rows.iter().map(row).collect_vec();
        of_most_rows(&rows, part, limit, "in most rows of its head")
            .or_else(|| of_worst_row(&rows, part, LIMIT_OF_ONE_GRADIENT_ROW))
    };
    confirmed(in_most_rows).unwrap_or(if is_blurred { ErrorSize::Blurred } else { ErrorSize::Rounding })
}
