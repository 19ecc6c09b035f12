//! Holds the log-sum-exp and the gradients to their references.

use super::compare::failure;
use super::{Element, Failure, Gist, Verdict};
use crate::case::{Case, Dims, Part, RowIndex, Tensor, indices};
use crate::limits::{EmptyRows, Promises};
use crate::oracle::{Gradient, Gradients, Reference, RowBound};
use itertools::Itertools;

/// The expected value and bound of one row's log-sum-exp, in the declared base. `None` if it is not judged.
pub fn lse_bound(case: &Case, row: [usize; 3], stored: &Tensor, promises: Promises) -> Option<(f64, f64)> {
    if let Some(case) = promises.case_of_lse(case) {
        return lse_bound(&case, row, stored, promises);
    }
    if case.is_empty_row(row) {
        // With a sink, libraries differ on whether such a row is empty.
        return promises.empty_lse.value().filter(|_| case.sinks.is_none()).map(|value| (value, 0.0));
    }
    let RowBound { values, bounds } = RowBound::of_lse(case, row, promises.arithmetic(), stored.dtype());
    let (value, bound) = (values[0] * promises.lse_base.factor(), bounds[0] * promises.lse_base.factor());
    (value.abs() + bound < stored.dtype().ceiling()).then_some((value, bound))
}

pub fn compare_lse(case: &Case, reference: &Reference, lse: &Tensor, promises: Promises) -> Verdict {
    if let Some(case) = promises.case_of_lse(case) {
        return compare_lse(&case, &reference.of_same_rows(&case), lse, promises);
    }
    let roundings = promises.arithmetic().roundings_in(case);
    let is_near = |row: RowIndex, got: f32| {
        let (cheap, floor) = reference.lse(row, &roundings);
        reference.visible_keys(row) > 0 && (f64::from(got) / promises.lse_base.factor() - cheap).abs() <= floor
    };
    let at = |[b, h, i]: RowIndex| lse.at([b, h, i, 0]);
    // Of the rows that a sampled reference has left out, those that are not finite are judged too.
    let left_out = case.rows().filter(|_| reference.is_sampled()).cartesian_product(0..case.shape().q_heads);
    let left_out = left_out.map(|((b, i), h)| [b, h, i]).filter(|&row| !at(row).is_finite());
    let (mut worst, mut in_empty_row): (Option<Element>, _) = (None, None);
    for row @ [b, h, i] in reference.rows(case).filter(|&row| !is_near(row, at(row))).chain(left_out) {
        if case.is_empty_row(row) {
            in_empty_row = in_empty_row.or_else(|| empty_lse_failure(case, row, at(row), promises));
            continue;
        }
        let element = match lse_bound(case, row, lse, promises) {
            Some((expected, bound)) => Element::new(Part::Lse, [b, h, i, 0], expected, at(row), bound),
            // It may overflow its dtype, which gives infinity and never NaN.
            None if at(row).is_nan() => Element::new(Part::Lse, [b, h, i, 0], lse.dtype().ceiling(), at(row), 0.0),
            None => continue,
        };
        if worst.is_none_or(|worst| element.ratio() > worst.ratio()) {
            worst = Some(element);
        }
        if element.ratio() > 2.0 {
            break;
        }
    }
    match (worst, in_empty_row) {
        (Some(worst), _) if worst.ratio() > 1.0 => failure(worst, lse, Gist::WrongValues),
        (_, Some(failure)) => Verdict::Fail(failure),
        _ => Verdict::Pass { nearness: worst.map_or(0.0, |worst| worst.ratio()) },
    }
}

fn empty_lse_failure(case: &Case, row @ [b, h, i]: RowIndex, got: f32, promises: Promises) -> Option<Failure> {
    if promises.allows_empty_lse(case, got) {
        return None;
    }
    // JSON cannot hold the infinity that is expected.
    let failure = Failure::of_element(Element::new(Part::Lse, [b, h, i, 0], 0.0, got, 0.0), got, Gist::EmptyRows);
    let declared = promises.empty_lse.value().map_or(String::new(), |value| format!(", where {value} is declared"));
    Some(Failure { message: format!("lse{row:?} is {got} in a row that sees no key{declared}"), ..failure })
}

/// The rows of a gradient that exist, each with whether its right values are known.
fn gradient_rows(case: &Case, part: Part, promises: Promises) -> impl Iterator<Item = (Dims, bool)> + '_ {
    let [batch, heads, rows, _] = case.dims_of(part);
    indices([batch, heads, 1, 1]).flat_map(move |head @ [b, h, ..]| {
        // All keys of a head share their answer, and it takes a look at every query.
        let of_head = part.follows_keys().then(|| promises.defines_gradient(case, part, head));
        let rows = if part.follows_keys() { rows } else { case.sequences[b].q_len };
        let is_known = move |row| of_head.unwrap_or_else(|| promises.defines_gradient(case, part, row));
        (0..rows).map(move |row| ([b, h, row, 0], is_known([b, h, row, 0])))
    })
}

/// An element's index, right value and bound.
type Expected = (Dims, f64, f64);

/// The elements of a gradient whose values are judged.
pub fn judged_gradient(case: &Case, part: Part, of: &Gradients, promises: Promises) -> impl Iterator<Item = Expected> {
    gradient_rows(case, part, promises).filter(|row| row.1).flat_map(move |(row, _)| elements_of(of.get(part), row))
}

/// The elements that empty rows leave open, so that they need only be finite.
pub fn open_gradient(case: &Case, part: Part, of: &Gradients, promises: Promises) -> impl Iterator<Item = Expected> {
    gradient_rows(case, part, promises).filter(|row| !row.1).flat_map(move |(row, _)| elements_of(of.get(part), row))
}

/// Those of one row, but for the elements whose sums may overflow on the way.
fn elements_of(gradient: &Gradient, [b, h, row, _]: Dims) -> impl Iterator<Item = Expected> {
    let [_, heads, rows, width] = gradient.dims;
    let first = ((b * heads + h) * rows + row) * width;
    let elements = (0..width).map(move |c| ([b, h, row, c], gradient.values[first + c], gradient.bounds[first + c]));
    elements.filter(|&(.., bound)| bound <= gradient.overflows_above)
}

/// Inconclusive if the gradient is not zero, but zeros would pass.
pub fn compare_gradient(case: &Case, gradients: &Gradients, part: Part, got: &Tensor, promises: Promises) -> Verdict {
    let (mut worst, mut telling, mut all_zero): (Option<(f64, Element)>, _, _) = (None, false, true);
    let mut excused_head = None;
    for (index @ [b, h, ..], expected, bound) in judged_gradient(case, part, gradients, promises) {
        let element = Element::new(part, index, expected, got.at(index), bound);
        // NaN that is declared for an empty row gets through a dO of zero too.
        if element.got.is_none() && (excused_head == Some([b, h]) || !promises.needs_finite(case, part, index)) {
            excused_head = Some([b, h]);
            continue;
        }
        (telling, all_zero) = (telling || expected.abs() > bound, all_zero && expected == 0.0);
        if worst.is_none_or(|(ratio, _)| element.ratio() > ratio) {
            worst = Some((element.ratio(), element));
        }
    }
    let is_scanned = promises.empty_rows == EmptyRows::Finite && !got.largest().is_finite();
    let non_finite = || open_gradient(case, part, gradients, promises).find(|&(index, ..)| !got.at(index).is_finite());
    match (worst, is_scanned.then(non_finite).flatten()) {
        (Some((ratio, worst)), _) if ratio > 1.0 => failure(worst, got, Gist::WrongValues),
        (_, Some((at, x, bound))) => failure(Element::new(part, at, x, got.at(at), bound), got, Gist::WrongValues),
        (Some((nearness, _)), _) if telling || all_zero => Verdict::Pass { nearness },
        _ => Verdict::Inconclusive,
    }
}
