//! Runs a case on one route of a back end and judges what comes back.

use super::{FailedCase, Failure, Verdict, compare, compare_gradient, compare_lse};
use crate::backend::{Backend, Description, Inside, Kind, Outcome, Returned};
use crate::call::{Call, Encoding};
use crate::case::{Case, Dtype, Part, Tensor};
use crate::interrupt::{self, Interrupted};
use crate::limits::{Limits, Promises, Route, Search};
use crate::oracle::{Gradients, Reference};
use anyhow::Result;
use std::collections::BTreeMap;

/// What a back end gave, in the case's own axes.
pub type Results = BTreeMap<Part, Tensor>;

pub struct Subject<'a> {
    backend: &'a mut dyn Backend,
    route: usize,
}

#[derive(Clone, Debug)]
pub struct Attempt {
    pub verdict: Verdict,
    /// Empty if the call gave nothing to judge.
    pub results: Results,
    /// What an empty row gave, where that is not judged.
    pub empty_rows: Option<&'static str>,
    /// What the results were held to.
    pub promises: Promises,
    /// The case as it was run, if its values may have been moved to the nearest codes.
    pub requantised: Option<Case>,
}

impl<'a> Subject<'a> {
    pub fn new(backend: &'a mut dyn Backend, route: usize) -> Subject<'a> {
        Subject { backend, route }
    }

    pub fn route(&self) -> &Route {
        &self.backend.description().routes[self.route]
    }

    pub fn index(&self) -> usize {
        self.route
    }

    /// Another route of the same back end.
    pub fn on(&mut self, route: usize) -> Subject<'_> {
        Subject::new(self.backend, route)
    }

    pub fn description(&self) -> &Description {
        self.backend.description()
    }

    pub fn limits(&self) -> &Limits {
        &self.route().limits
    }

    pub fn search(&self) -> &Search {
        &self.route().search
    }

    pub fn promises(&self) -> Promises {
        self.route().promises
    }

    /// Runs any case. One outside the route's limits is skipped.
    pub fn attempt(&mut self, case: &Case) -> Result<Attempt> {
        if interrupt::requested() {
            return Err(Interrupted.into());
        }
        let case = match self.limits().admit(case) {
            Ok(case) => case,
            Err(reason) => return Ok(Attempt::without_results(Verdict::Skipped(reason))),
        };
        let call = Call::new(&case, self.limits(), self.route);
        let outcome = self.backend.run(&call)?;
        let attempt = Attempt::judged(&case, &call, outcome, self.route(), None);
        let attempt = self.held_to_its_bits(&case, attempt)?;
        Ok(Attempt { requantised: case.quantised.and(Some(case)), ..attempt })
    }

    /// An attempt that has not failed fails after all if second calls show that a bitwise promise is broken.
    pub fn held_to_its_bits(&mut self, case: &Case, mut attempt: Attempt) -> Result<Attempt> {
        let is_due =
            self.promises().are_bitwise() && attempt.verdict.failure().is_none() && !attempt.results.is_empty();
        if is_due && let Some(failure) = self.broken_promise(case, &attempt.results)? {
            attempt.verdict = Verdict::Fail(failure);
        }
        Ok(attempt)
    }

    /// What an admitted case gives, unjudged. It is empty if the call fails, which the search will meet in cases of its own.
    pub(super) fn results_of(&mut self, case: &Case) -> Result<Results> {
        let call = Call::new(case, self.limits(), self.route);
        let Outcome::Finished(returned) = self.backend.run(&call)? else { return Ok(Results::new()) };
        Ok(case.parts().filter_map(|part| Some((part, unpacked(case, &call, part, &returned).ok()?))).collect())
    }

    pub fn failure(&mut self, case: &Case) -> Result<Option<FailedCase>> {
        Ok(FailedCase::new(case, self.attempt(case)?))
    }

    pub fn fails(&mut self, case: &Case) -> Result<bool> {
        Ok(self.attempt(case)?.verdict.failure().is_some())
    }

    /// Runs a second call that should give what a failed one gave, and says whether it does.
    /// Two results agree if they differ by no more than rounding allows where the first was most wrong.
    pub fn agrees_with(&mut self, first: &FailedCase, case: &Case) -> Result<Option<bool>> {
        let (results, worst) = (self.attempt(case)?.results, first.failure.worst);
        Ok(worst.and_then(|worst| Some(worst.is_as_wrong_as(results.get(&worst.part)?.at(worst.index)))))
    }

    /// Whether the case fails, once it is aligned as the route needs.
    pub fn fails_near(&mut self, case: &Case) -> Result<bool> {
        self.limits().admit_near(case).map_or(Ok(false), |case| self.fails(&case))
    }

    /// Runs a failing case once more, to see where in its kernels it goes wrong.
    pub fn look_inside(&mut self, case: &Case, failure: &Failure) -> Result<Inside> {
        let Route { limits, search, .. } = self.route();
        // A worker that dies or is given up on tells nothing.
        let is_answered = search.scheduled || !failure.symptom.kind.costs_a_worker();
        let Some(case) = limits.admit(case).ok().filter(|_| is_answered && (search.scheduled || search.tuned)) else {
            return Ok(Inside::default());
        };
        let mut call = Call::new(&case, limits, self.route);
        let non_finite = failure.worst.filter(|worst| worst.got.is_none());
        call.traced = non_finite.and_then(|worst| Some((worst.part, call.position(worst.part, worst.index)?)));
        self.backend.run(&call)?;
        Ok(self.backend.inside().cloned().unwrap_or_default())
    }
}

impl Attempt {
    fn without_results(verdict: Verdict) -> Attempt {
        Attempt { verdict, results: Results::new(), empty_rows: None, promises: Promises::default(), requantised: None }
    }

    /// Judges the outcome of a call, against the case's reference if that is at hand.
    pub fn judged(case: &Case, call: &Call, outcome: Outcome, route: &Route, reference: Option<&Reference>) -> Attempt {
        let failed = |kind, message| Attempt::without_results(Verdict::Fail(Failure::new(kind, message)));
        let returned = match outcome {
            Outcome::Unsupported(reason) => return Attempt::without_results(Verdict::Skipped(reason)),
            Outcome::Faulted { kind, message } => return failed(kind, message),
            Outcome::Finished(returned) => returned,
        };
        if !route.limits.lse && returned.iter().any(|tensor| tensor.part == Part::Lse) {
            let message =
                "it returned a pair; return the output alone or, if the second is the log-sum-exp, declare lse";
            return failed(Kind::BadOutput, message.to_string());
        }
        match case.parts().map(|part| Ok((part, unpacked(case, call, part, &returned)?))).collect() {
            Err(message) => failed(Kind::BadOutput, message),
            Ok(results) => match reference {
                Some(reference) => Attempt::of_results(case, reference, results, route.promises),
                None => Attempt::of_results(case, &Reference::new(case), results, route.promises),
            },
        }
    }

    /// The first part that fails decides. The gradients are inconclusive only if all of them are.
    pub fn of_results(case: &Case, reference: &Reference, results: Results, promises: Promises) -> Attempt {
        let comparison = compare(case, reference, &results[&Part::Out], promises);
        let (mut verdict, mut promises) = (comparison.verdict, promises);
        if let (None, Some(lse)) = (verdict.failure(), results.get(&Part::Lse)) {
            verdict = verdict.and(compare_lse(case, reference, lse, promises));
        }
        if let (None, Some(d_out)) = (verdict.failure(), &case.d_out) {
            promises = promises.shown_by(case, &results[&Part::Out]);
            let gradients = Gradients::new(case, d_out, promises.precision);
            let given = results.iter().filter(|(part, _)| part.is_gradient());
            let verdicts = given.map(|(&part, got)| compare_gradient(case, &gradients, part, got, promises));
            let telling = verdicts.filter(|verdict| *verdict != Verdict::Inconclusive).reduce(Verdict::and);
            verdict = verdict.and(telling.unwrap_or(Verdict::Inconclusive));
        }
        Attempt { verdict, results, empty_rows: comparison.empty_rows, promises, requantised: None }
    }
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
