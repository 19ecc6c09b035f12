//! Holds an output to its reference.

use super::{Failure, Gist, Verdict};
use crate::case::{Case, Dims, Part, RowIndex, Tensor};
use crate::limits::{EmptyRows, Promises};
use crate::oracle::{Reference, RowBound};
use crate::simd::vectorised;
use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// Once a case has failed, this many more rows are searched for its worst element.
const SEARCHED_ROWS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Element {
    #[serde(default, rename = "tensor")]
    pub part: Part,
    /// Batch entry, head, row and column.
    pub index: Dims,
    pub expected: f64,
    /// `None` for NaN or infinity, which JSON cannot hold.
    pub got: Option<f32>,
    pub bound: f64,
}

impl Element {
    pub(super) fn new(part: Part, index: Dims, expected: f64, got: f32, bound: f64) -> Element {
        Element { part, index, expected, got: got.is_finite().then_some(got), bound }
    }

    /// The error over the bound: above 1 is a failure.
    pub fn ratio(&self) -> f64 {
        match self.got.map(|got| (f64::from(got) - self.expected).abs()) {
            Some(0.0) => 0.0,
            Some(error) => error / self.bound,
            None => f64::INFINITY,
        }
    }

    /// An element of the output that this one depends on.
    pub fn focus(&self, case: &Case) -> Dims {
        let ([batch, head, row, column], shape) = (self.index, case.shape());
        if !self.part.follows_keys() {
            return [batch, head, row, column % shape.value_dim];
        }
        let head = head * shape.group();
        let seeing = (0..case.sequences[batch].q_len).find(|&query| case.sees(batch, head, query, row));
        [batch, head, seeing.unwrap_or(0), column % shape.value_dim]
    }

    /// Whether another run's value is the same wrong one. Another order of adding moves even a wrong value a little.
    pub fn is_as_wrong_as(&self, other: f32) -> bool {
        let Some(got) = self.got.map(f64::from) else { return !other.is_finite() };
        (got - f64::from(other)).abs() <= 2.0 * self.bound + 0.05 * got.abs().min((got - self.expected).abs())
    }

    /// False for one from a file whose case has been edited since.
    pub fn lies_in(&self, case: &Case) -> bool {
        self.index.into_iter().zip(case.dims_of(self.part)).all(|(at, size)| at < size)
    }

    /// Such as "out[0, 0, 1, 0] is 2, expected 1".
    pub(super) fn quoted(&self, got: f32) -> String {
        format!("{} is {got}, expected {}", self.place(), self.expected as f32)
    }

    pub(super) fn place(&self) -> String {
        format!("{}{:?}", self.part, &self.index[..if self.part == Part::Lse { 3 } else { 4 }])
    }

    pub fn row(&self) -> RowIndex {
        [self.index[0], self.index[1], self.index[2]]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    pub verdict: Verdict,
    /// What came out of an empty row that was not judged: "zeros", "NaN" or "other values".
    pub empty_rows: Option<&'static str>,
}

fn elements<'a>(bound: &'a RowBound, output: &'a Tensor, [b, h, row]: RowIndex) -> impl Iterator<Item = Element> + 'a {
    itertools::izip!(0.., &bound.values, &bound.bounds, output.row(b, h, row))
        .map(move |(c, &expected, &bound, &got)| Element::new(Part::Out, [b, h, row, c], expected, got, bound))
}

/// The worst element of a row under its full bound, and whether the bound tells the row from zeros.
fn examine(case: &Case, output: &Tensor, row: RowIndex, promises: Promises) -> (Element, bool) {
    let bound = RowBound::new(case, row, promises.arithmetic());
    let worst = elements(&bound, output, row).max_by(|a, b| a.ratio().total_cmp(&b.ratio()));
    let telling = bound.values.iter().zip(&bound.bounds).any(|(value, bound)| value.abs() > *bound);
    (worst.expect("a row has at least one column"), telling)
}

pub(super) fn failure(element: Element, output: &Tensor, gist: Gist) -> Verdict {
    Verdict::Fail(Failure::of_element(element, output.at(element.index), gist))
}

/// Each row that sees a key, with its largest error over the reference's floor and its largest value over that floor.
fn screen(case: &Case, reference: &Reference, output: &Tensor, promises: Promises) -> Vec<(RowIndex, f64, f64)> {
    let roundings = promises.arithmetic().roundings_in(case);
    let rows: Vec<_> = reference.rows(case).filter(|&row| reference.visible_keys(row) > 0).collect();
    let of_rows = |rows: &[RowIndex]| {
        let mut screened = Vec::with_capacity(rows.len());
        vectorised!({
            for &row @ [b, h, i] in rows {
                // The bits of non-negative floats order as integers, with NaN on top, and integer maxima vectorise.
                let (mut error, mut signal) = (0, 0);
                for ((floor, expected), &got) in
                    reference.floors(row, &roundings).zip(reference.row(row)).zip(output.row(b, h, i))
                {
                    let inverse = 1.0 / floor;
                    error = ((f64::from(got) - expected) * inverse).abs().to_bits().max(error);
                    signal = (expected * inverse).abs().to_bits().max(signal);
                }
                let error = f64::from_bits(error);
                screened.push((row, if error.is_nan() { f64::INFINITY } else { error }, f64::from_bits(signal)));
            }
        });
        screened
    };
    if output.values().len() < 1 << 16 { of_rows(&rows) } else { rows.par_chunks(128).flat_map_iter(of_rows).collect() }
}

/// A row within its floor is within its bound, so most rows never need the full one.
pub fn compare(case: &Case, reference: &Reference, output: &Tensor, promises: Promises) -> Comparison {
    let empty = || reference.rows(case).filter(|&row| reference.visible_keys(row) == 0);
    let holding = |test: fn(f32) -> bool| empty().find(|&[b, h, i]| output.row(b, h, i).iter().any(|&x| test(x)));
    let (nonzero, non_finite) = (holding(|x| x != 0.0), holding(|x| !x.is_finite()));
    let (wrong, empty_rows) = match promises.empty_rows {
        EmptyRows::Zero => (nonzero, None),
        EmptyRows::Finite if non_finite.is_some() => (non_finite, None),
        _ if non_finite.is_some() => (None, Some("NaN")),
        _ if nonzero.is_some() => (None, Some("other values")),
        _ => (None, empty().next().map(|_| "zeros")),
    };
    let live = compare_live_rows(case, reference, output, promises);
    let is_scanned = reference.is_sampled() && !output.largest().is_finite();
    let verdict = match (is_scanned.then(|| non_finite_in_any_row(case, output, promises)).flatten().or(live), wrong) {
        (Some(failed @ Verdict::Fail(_)), _) => failed,
        (_, Some(row)) => failure(worst_of_empty_row(output, row), output, Gist::EmptyRows),
        (Some(verdict), _) => verdict,
        (None, _) if promises.empty_rows == EmptyRows::Zero => Verdict::Pass { nearness: 0.0 },
        (None, _) => Verdict::Inconclusive,
    };
    Comparison { verdict, empty_rows }
}

/// The element furthest from zero, with NaN furthest of all.
fn worst_of_empty_row(output: &Tensor, [b, h, i]: RowIndex) -> Element {
    let row = output.row(b, h, i);
    let column = row.iter().position_max_by_key(|x| x.abs().to_bits()).unwrap_or(0);
    Element::new(Part::Out, [b, h, i, column], 0.0, row[column], 0.0)
}

/// Scans the rows that a sampled reference has left out.
fn non_finite_in_any_row(case: &Case, output: &Tensor, promises: Promises) -> Option<Verdict> {
    let rows = case.rows().flat_map(|(b, i)| (0..case.shape().q_heads).map(move |h| [b, h, i]));
    let mut broken = rows.filter(|&[b, h, i]| output.row(b, h, i).iter().any(|x| !x.is_finite()));
    let row = broken.find(|&[b, h, i]| promises.needs_finite(case, Part::Out, [b, h, i, 0]))?;
    Some(match case.is_empty_row(row) {
        true => failure(worst_of_empty_row(output, row), output, Gist::EmptyRows),
        false => failure(examine(case, output, row, promises).0, output, Gist::WrongValues),
    })
}

/// `None` if no row sees a key.
fn compare_live_rows(case: &Case, reference: &Reference, output: &Tensor, promises: Promises) -> Option<Verdict> {
    let mut screened = screen(case, reference, output, promises);
    let nearest = screened.iter().max_by(|a, b| a.1.total_cmp(&b.1))?.0;
    let (mut worst, mut telling) = examine(case, output, nearest, promises);

    let mut suspects: Vec<_> = screened.iter().filter(|&&(row, error, _)| error > 1.0 && row != nearest).collect();
    suspects.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (first, rest) = suspects.split_at(suspects.len().min(SEARCHED_ROWS));
    let costly = case.shape().cells() > 1 << 20;
    for batch in first.chunks(1).chain(rest.chunks(256)) {
        if worst.ratio() > 1.0 && (batch.len() > 1 || batch[0].1 <= worst.ratio()) {
            break;
        }
        let look = |suspect: &&(RowIndex, f64, f64)| examine(case, output, suspect.0, promises);
        let examined: Vec<_> =
            if costly { batch.par_iter().map(look).collect() } else { batch.iter().map(look).collect() };
        for (element, tells) in examined {
            telling |= tells;
            worst = if element.ratio() > worst.ratio() { element } else { worst };
        }
    }
    if worst.ratio() > 1.0 {
        return Some(failure(worst, output, Gist::WrongValues));
    }
    if !telling && screened.iter().any(|&(.., signal)| signal > 0.0) {
        screened.retain(|&(.., signal)| signal > 1.0);
        screened.sort_by(|a, b| b.2.total_cmp(&a.2));
        if !screened.iter().any(|&(row, ..)| examine(case, output, row, promises).1) {
            return Some(Verdict::Inconclusive);
        }
    }
    Some(Verdict::Pass { nearness: worst.ratio() })
}

/// Whether `output` is a right answer to `case`. The `suspects` are looked at
/// first, which turns most wrong guesses down without a whole reference.
pub fn explains(case: &Case, output: &Tensor, promises: Promises, suspects: &[RowIndex]) -> bool {
    let mut judged = suspects.iter().filter(|&&row| promises.covers(case, row));
    judged.all(|&row| examine(case, output, row, promises).0.ratio() <= 1.0)
        && compare(case, &Reference::new(case), output, promises).verdict.failure().is_none()
}

/// Each element's error over its full bound, for one row.
pub fn error_ratios(case: &Case, output: &Tensor, row: RowIndex, promises: Promises) -> Vec<f64> {
    elements(&RowBound::new(case, row, promises.arithmetic()), output, row).map(|element| element.ratio()).collect()
}
