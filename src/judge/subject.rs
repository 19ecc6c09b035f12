//! Runs a case on one route of a back end and judges what comes back.

use super::attempt::results_of;
use super::{Attempt, FailedCase, Failure, Second, Trial, Verdict};
use crate::backend::{Backend, Description, Inside, Speed};
use crate::call::Call;
use crate::case::Case;
use crate::interrupt::{self, Interrupted};
use crate::limits::{Limits, Promises, Route, Search};
use anyhow::Result;

pub struct Subject<'a> {
    backend: &'a mut dyn Backend,
    route: usize,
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

    /// See [`Backend::forget`].
    pub fn forget(&mut self) -> bool {
        self.backend.forget()
    }

    pub fn speed(&self) -> Speed {
        self.backend.speed()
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
        let route = self.route().clone();
        let attempt =
            Trial::new(&case, &route, self.route).judge(&case, &route, None, |call| self.backend.run(call))?;
        Ok(Attempt { as_run: Some(case), ..attempt })
    }

    /// Whether an admitted case gives the same bits twice. `None` if either call gives no results.
    pub fn repeats_its_bits(&mut self, case: &Case) -> Result<Option<bool>> {
        let mut results = Vec::new();
        for case in [Some(case.clone()), Second::Again.case(case, self.route())].into_iter().flatten() {
            let call = Call::new(&case, self.limits(), self.route);
            results.extend(results_of(&case, &call, self.backend.run(&call)?, self.limits()).ok());
        }
        let [first, second] = &results[..] else { return Ok(None) };
        Ok(Some(Second::Again.differing(first, case, second).is_none()))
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
