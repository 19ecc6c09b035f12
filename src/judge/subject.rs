//! Runs a case on one route of a back end and judges what comes back.

use super::{Failure, Verdict, compare};
use crate::backend::{Backend, Kind, Outcome, Returned};
use crate::case::{Call, Case, Limits, Promises, Route, Tensor};
use crate::interrupt::{self, Interrupted};
use crate::oracle::Reference;
use anyhow::Result;

pub struct Subject<'a> {
    backend: &'a mut dyn Backend,
    route: usize,
}

#[derive(Clone, Debug)]
pub struct Attempt {
    pub verdict: Verdict,
    pub output: Option<Tensor>,
    /// What an empty row gave, where that is not judged.
    pub empty_rows: Option<&'static str>,
}

impl<'a> Subject<'a> {
    pub fn new(backend: &'a mut dyn Backend, route: usize) -> Subject<'a> {
        Subject { backend, route }
    }

    pub fn route(&self) -> &Route {
        &self.backend.description().routes[self.route]
    }

    pub fn limits(&self) -> &Limits {
        &self.route().limits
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
            Err(reason) => return Ok(Attempt::without_output(Verdict::Skipped(reason))),
        };
        let call = Call::new(&case, self.limits(), self.route);
        let outcome = self.backend.run(&call)?;
        Ok(Attempt::judged(&case, &call, outcome, self.promises(), None))
    }
}

impl Attempt {
    fn without_output(verdict: Verdict) -> Attempt {
        Attempt { verdict, output: None, empty_rows: None }
    }

    /// Judges the outcome of a call, against the case's reference if that is at hand.
    pub fn judged(
        case: &Case,
        call: &Call,
        outcome: Outcome,
        promises: Promises,
        reference: Option<&Reference>,
    ) -> Attempt {
        let failed = |kind, message| Attempt::without_output(Verdict::Fail(Failure::new(kind, message)));
        let output = match outcome {
            Outcome::Unsupported(reason) => return Attempt::without_output(Verdict::Skipped(reason)),
            Outcome::Faulted { kind, message } => return failed(kind, message),
            Outcome::Finished(returned) => match well_formed(call, &returned) {
                Ok(out) => call.unpack(case.dtype(), &out.bytes),
                Err(message) => return failed(Kind::BadOutput, message),
            },
        };
        let comparison = match reference {
            Some(reference) => compare(case, reference, &output, promises),
            None => compare(case, &Reference::new(case), &output, promises),
        };
        Attempt { verdict: comparison.verdict, output: Some(output), empty_rows: comparison.empty_rows }
    }
}

fn well_formed<'a>(call: &Call, returned: &'a [Returned]) -> Result<&'a Returned, String> {
    let out = returned.iter().find(|tensor| tensor.name == "out").ok_or("it returned no output")?;
    let (shape, dtype) = (call.out.shape(), call.out.element);
    if out.shape != shape {
        Err(format!("the output has the wrong shape: {:?}, where {shape:?} was expected", out.shape))
    } else if out.dtype != dtype.to_string() {
        Err(format!("the output has the wrong dtype: {}, where {dtype} was expected", out.dtype))
    } else if out.bytes.len() != call.out.length * dtype.size() {
        Err(format!("the output has {} bytes, which do not fit its shape", out.bytes.len()))
    } else {
        Ok(out)
    }
}
