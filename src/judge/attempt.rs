//! From what one call gave back to a verdict.

use super::{Failure, Verdict, compare, compare_gradient, compare_lse, pooled};
use crate::backend::{Kind, Outcome, Returned};
use crate::call::{Call, Encoding};
use crate::case::{Case, Dtype, Part, ROW, Tensor};
use crate::limits::{Keyword, Limits, Promises, Route};
use crate::oracle::{Gradients, Reference};
use std::collections::BTreeMap;

/// What a back end gave, in the case's own axes.
pub type Results = BTreeMap<Part, Tensor>;

#[derive(Clone, Debug)]
pub struct Attempt {
    pub verdict: Verdict,
    /// Empty if the call gave nothing to judge.
    pub results: Results,
    /// What an empty row gave, where that is not judged.
    pub empty_rows: Option<&'static str>,
    /// What the results were held to.
    pub promises: Promises,
    /// The case as it was run. Admitting it may have changed its values.
    pub as_run: Option<Case>,
}

impl Attempt {
    pub fn without_results(verdict: Verdict) -> Attempt {
        Attempt { verdict, results: Results::new(), empty_rows: None, promises: Promises::default(), as_run: None }
    }

    /// Judges the outcome of a call, against the case's reference if that is at hand.
    pub fn judged(case: &Case, call: &Call, outcome: Outcome, route: &Route, reference: Option<&Reference>) -> Attempt {
        match (results_of(case, call, outcome, &route.limits), reference) {
            (Err(verdict), _) => Attempt::without_results(verdict),
            (Ok(results), Some(reference)) => Attempt::of_results(case, reference, results, route.promises),
            (Ok(results), None) => Attempt::of_results(case, &Reference::new(case), results, route.promises),
        }
    }

    /// The first part that fails decides. The gradients are inconclusive only if all of them are.
    pub fn of_results(case: &Case, reference: &Reference, results: Results, promises: Promises) -> Attempt {
        let comparison = compare(case, reference, &results[&Part::Out], promises);
        let (mut verdict, mut promises) = (comparison.verdict, promises);
        if case.pooled && verdict.failure().is_none() {
            let biased = pooled::judge(case, reference, &results[&Part::Out], promises);
            verdict = biased.map_or(verdict, Verdict::Fail);
        }
        if let (None, Some(lse)) = (verdict.failure(), results.get(&Part::Lse)) {
            verdict = verdict.and(compare_lse(case, reference, lse, promises));
        }
        if let (None, Some(d_out)) = (verdict.failure(), &case.d_out) {
            promises = promises.shown_by(case, &results[&Part::Out]);
            let gradients = Gradients::new(case, d_out, promises.arithmetic());
            let given = results.iter().filter(|(part, _)| part.is_gradient());
            let verdicts = given.map(|(&part, got)| compare_gradient(case, &gradients, part, got, promises));
            let telling = verdicts.filter(|verdict| *verdict != Verdict::Inconclusive).reduce(Verdict::and);
            verdict = verdict.and(telling.unwrap_or(Verdict::Inconclusive));
        }
        Attempt { verdict, results, empty_rows: comparison.empty_rows, promises, as_run: None }
    }
}

/// The error is the verdict on a call that gave nothing to judge.
pub(super) fn results_of(case: &Case, call: &Call, outcome: Outcome, limits: &Limits) -> Result<Results, Verdict> {
    let failed = |kind, message: &str| Verdict::Fail(Failure::new(kind, message.to_string()));
    let returned = match outcome {
        Outcome::Unsupported(reason) => return Err(Verdict::Skipped(reason)),
        Outcome::Faulted { kind, message } => return Err(failed(kind, &message)),
        Outcome::Finished(returned) => returned,
    };
    if !limits.lse && returned.iter().any(|tensor| tensor.part == Part::Lse) {
        let message = "it returned a pair; return the output alone or, if the second is the log-sum-exp, declare lse";
        return Err(failed(Kind::BadOutput, message));
    }
    let results = case.parts().map(|part| Ok((part, unpacked(case, call, part, &returned)?)));
    let results = results.collect::<Result<_, String>>().map_err(|message| failed(Kind::BadOutput, &message))?;
    let is_spoiled = |out: &Returned| out.part == Part::Out && has_written_padded_slot(call, out);
    if limits.takes(Keyword::Out) && returned.iter().any(is_spoiled) {
        return Err(failed(Kind::OutOfBounds, "it wrote to a padded slot of out, which belongs to no sequence"));
    }
    Ok(results)
}

/// Such a slot starts as NaN. Clearing it does no harm.
fn has_written_padded_slot(call: &Call, out: &Returned) -> bool {
    let (element, width) = (call.out().element, call.out().strides[ROW] * call.out().element.size());
    let values = call.padded_slots().into_iter().flat_map(|row| element.decode(&out.bytes[row * width..][..width]));
    values.into_iter().any(|x| x != 0.0 && !x.is_nan())
}

fn unpacked(case: &Case, call: &Call, part: Part, returned: &[Returned]) -> Result<Tensor, String> {
    let (name, layout) = (part.phrase(), &call.results[&part]);
    let got = returned.iter().find(|tensor| tensor.part == part).ok_or(format!("it did not return {name}"))?;
    // Libraries differ on the dtype of the log-sum-exp, and its bound allows for the one that comes.
    let allowed = if part == Part::Lse { &Dtype::ALL[..] } else { &[case.out_dtype()] };
    let dtype = allowed.iter().copied().find(|dtype| dtype.to_string() == got.dtype);
    match dtype {
        _ if got.shape != layout.shape() => {
            Err(format!("{name} has the wrong shape: {:?}, where {:?} was expected", got.shape, layout.shape()))
        }
        None => Err(format!("{name} has the wrong dtype: {}, where {} was expected", got.dtype, layout.element)),
        Some(dtype) if got.bytes.len() != got.shape.iter().product::<usize>() * Encoding::from(dtype).size() => {
            Err(format!("{name} has {} bytes, which do not fit its shape", got.bytes.len()))
        }
        Some(dtype) => Ok(call.unpack(part, case.dims_of(part), dtype, &got.bytes)),
    }
}
