//! Holds the log-sum-exp and the gradients to their references.

use super::{Element, Failure, Symptom, Verdict};
use crate::case::{Case, Dims, Part, Promises, ROW, Tensor, indices};
use crate::oracle::{Gradient, Gradients, Reference, RowBound};

/// The expected value and bound of one row's log-sum-exp, in the declared base. `None` if it is not judged.
pub fn lse_bound(case: &Case, row: [usize; 3], stored: &Tensor, promises: Promises) -> Option<(f64, f64)> {
    if case.is_empty_row(row) {
        // With a sink, libraries differ on whether such a row is empty.
        return promises.empty_lse.value().filter(|_| case.sinks.is_none()).map(|value| (value, 0.0));
    }
    let RowBound { values, bounds } = RowBound::of_lse(case, row, promises.precision, stored.dtype());
    let (value, bound) = (values[0] * promises.lse_base.factor(), bounds[0] * promises.lse_base.factor());
    (value.abs() + bound < stored.dtype().ceiling()).then_some((value, bound))
}

pub fn compare_lse(case: &Case, reference: &Reference, lse: &Tensor, promises: Promises) -> Verdict {
    let roundings = promises.precision.roundings(case.dtype());
    let (mut worst, mut in_empty_row): (Option<Element>, _) = (None, None);
    for row @ [b, h, i] in reference.rows(case) {
        let (got, is_empty) = (lse.at([b, h, i, 0]), reference.visible_keys(row) == 0);
        let (cheap, floor) = reference.lse(row, &roundings);
        if !is_empty && (f64::from(got) / promises.lse_base.factor() - cheap).abs() <= floor {
            continue;
        }
        let Some((expected, bound)) = lse_bound(case, row, lse, promises) else { continue };
        let element = Element::new(Part::Lse, [b, h, i, 0], expected, got, bound);
        if !is_empty {
            if worst.is_none_or(|worst| element.ratio() > worst.ratio()) {
                worst = Some(element);
            }
            if element.ratio() > 2.0 {
                break;
            }
        } else if in_empty_row.is_none() && f64::from(got) != expected {
            // JSON cannot hold the infinity that is expected.
            let failure = Failure::of_element(Element { expected: 0.0, ..element }, got, Symptom::EMPTY_ROWS);
            let message = format!("lse{row:?} is {got} in a row that sees no key, where {expected} is declared");
            in_empty_row = Some(Failure { message, ..failure });
        }
    }
    match (worst, in_empty_row) {
        (Some(worst), _) if worst.ratio() > 1.0 => Verdict::Fail(Failure::of_element(worst, lse.at(worst.index), "")),
        (_, Some(failure)) => Verdict::Fail(failure),
        _ => Verdict::Pass { nearness: worst.map_or(0.0, |worst| worst.ratio()) },
    }
}

/// The elements of a gradient that are judged.
///
/// An empty row with no promised output may hold anything, and its share of dK and dV reaches every key.
pub fn judged_gradient<'a>(
    case: &'a Case,
    part: Part,
    gradient: &'a Gradient,
    promises: Promises,
) -> impl Iterator<Item = (Dims, f64, f64)> + 'a {
    let (shape, dims) = (case.shape(), gradient.dims);
    // A dense back end computes the rows past a short sequence too.
    let rows = move |b: usize| if case.layout.packed_q { case.sequences[b].q_len } else { shape.q_len };
    let undefined = move |b, h, row| !promises.covers(case, [b, h, row]);
    let of_head = move |[b, head, ..]: Dims| {
        let members = head * shape.group()..(head + 1) * shape.group();
        let spoiled =
            part.follows_keys() && itertools::iproduct!(members, 0..rows(b)).any(|(h, row)| undefined(b, h, row));
        let judged = move |&row: &usize| {
            if part.follows_keys() { !spoiled } else { row < case.sequences[b].q_len && !undefined(b, head, row) }
        };
        (0..dims[ROW]).filter(judged).flat_map(move |row| {
            let first = ((b * dims[1] + head) * dims[ROW] + row) * dims[3];
            (0..dims[3]).map(move |c| ([b, head, row, c], gradient.values[first + c], gradient.bounds[first + c]))
        })
    };
    indices([dims[0], dims[1], 1, 1]).flat_map(of_head).filter(|&(.., bound)| bound <= gradient.overflows_above)
}

/// Inconclusive if the gradient is not zero, but zeros would pass.
pub fn compare_gradient(case: &Case, gradients: &Gradients, part: Part, got: &Tensor, promises: Promises) -> Verdict {
    let (mut worst, mut telling, mut all_zero): (Option<(f64, Element)>, _, _) = (None, false, true);
    for (index, expected, bound) in judged_gradient(case, part, gradients.get(part), promises) {
        let element = Element::new(part, index, expected, got.at(index), bound);
        (telling, all_zero) = (telling || expected.abs() > bound, all_zero && expected == 0.0);
        if worst.is_none_or(|(ratio, _)| element.ratio() > ratio) {
            worst = Some((element.ratio(), element));
        }
    }
    match worst {
        Some((ratio, worst)) if ratio > 1.0 => Verdict::Fail(Failure::of_element(worst, got.at(worst.index), "")),
        Some((nearness, _)) if telling || all_zero => Verdict::Pass { nearness },
        _ => Verdict::Inconclusive,
    }
}
