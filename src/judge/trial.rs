//! All the calls that one case takes, and the verdict on them together. Whatever runs a case goes through here.

use super::attempt::results_of;
use super::{Attempt, Second, Verdict, second_calls};
use crate::backend::Outcome;
use crate::call::Call;
use crate::case::Case;
use crate::generate::earlier_calls;
use crate::limits::Route;
use crate::oracle::Reference;
use anyhow::Result;

pub struct Trial {
    /// The earlier ones, the case's own, and one for each of `seconds`.
    pub calls: Vec<Call>,
    earlier: Vec<Case>,
    seconds: Vec<(Second, Case)>,
}

impl Trial {
    /// `case` must have been admitted by `route`, which has this `index` among its back end's.
    pub fn new(case: &Case, route: &Route, index: usize) -> Trial {
        let seconds = second_calls(case, route);
        let earlier = earlier_calls(case, &route.limits);
        let cases = earlier.iter().chain([case]).chain(seconds.iter().map(|(_, case)| case));
        Trial { calls: cases.map(|case| Call::new(case, &route.limits, index)).collect(), earlier, seconds }
    }

    /// An earlier call is not judged, but if it has raised, crashed or hung, that is a failure of its own case.
    pub fn earlier_fault(&self, outcomes: &[Outcome], route: &Route) -> Option<(Case, Attempt)> {
        itertools::izip!(&self.earlier, &self.calls, outcomes).find_map(|(case, call, outcome)| {
            let Outcome::Faulted { kind, message } = outcome else { return None };
            Some((case.clone(), Attempt::judged(case, call, Outcome::faulted(*kind, message), route, None)))
        })
    }

    /// `run` is asked for the outcomes of the calls in order, until the verdict is certain.
    pub fn judge(
        &self,
        case: &Case,
        route: &Route,
        reference: Option<&Reference>,
        mut run: impl FnMut(&Call) -> Result<Outcome>,
    ) -> Result<Attempt> {
        let own = self.earlier.len();
        for call in &self.calls[..own] {
            run(call)?;
        }
        let mut attempt = Attempt::judged(case, &self.calls[own], run(&self.calls[own])?, route, reference);
        for ((second, other), call) in self.seconds.iter().zip(&self.calls[own + 1..]) {
            if attempt.verdict.failure().is_some() || attempt.results.is_empty() {
                break;
            }
            let failure = match results_of(other, call, run(call)?, &route.limits) {
                Ok(again) => second.differing(&attempt.results, other, &again).map(|it| second.failure(it.phrase())),
                Err(Verdict::Fail(failure)) if *second == Second::Again => Some(failure),
                // It is another case, and the search meets such failures in cases of its own.
                Err(_) => None,
            };
            attempt.verdict = failure.map_or(attempt.verdict, Verdict::Fail);
        }
        Ok(attempt)
    }
}
