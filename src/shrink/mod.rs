//! Reduces a failing case to the smallest one that fails the same way.
//!
//! Every accepted step lowers [`Size`], so shrinking ends. The caller confirms
//! the failure and supplies the test; nothing here knows about back ends.
//!
//! Each pass offers its smallest candidates first. Most of them pass, which is
//! cheap, and the few that fail, which may cost a worker, go a long way.

mod options;
mod shapes;
mod size;
mod values;

pub use size::Size;

use crate::case::{Case, Dims};
use crate::limits::{Limits, Route};
use anyhow::Result;
use std::collections::HashSet;
use std::time::{Duration, Instant};

/// A failing case, and the output element at which it fails worst (zeros if there is none).
#[derive(Clone, Debug)]
pub struct Failing {
    pub case: Case,
    pub focus: Dims,
}

#[derive(Debug)]
pub struct Shrunk {
    pub case: Case,
    /// False if the time ran out first.
    pub finished: bool,
}

type Candidates<'a> = Box<dyn Iterator<Item = Case> + 'a>;
type Step = for<'a> fn(&'a Failing, &'a Limits) -> Candidates<'a>;

const SHAPE_PASSES: [Step; 8] = [
    shapes::sequences,
    shapes::heads,
    options::dropped,
    shapes::rows,
    shapes::keys,
    shapes::rows_and_keys,
    shapes::columns,
    values::one_coordinate,
];
/// Tried when the passes before them have nothing left.
const LATER_PASSES: [Step; 3] = [options::lowered, shapes::regrown, values::simpler];

struct Shrinker<'a, F> {
    best: Failing,
    route: &'a Route,
    tried: HashSet<u64>,
    /// While it is set, only candidates of this variant are tried.
    variant: Option<u64>,
    deadline: Instant,
    test: F,
}

/// `test` runs a candidate, which the limits have admitted, and gives its focus if it still fails.
pub fn shrink(
    failing: Failing,
    route: &Route,
    budget: Duration,
    test: impl FnMut(&Case) -> Result<Option<Dims>>,
) -> Result<Shrunk> {
    // What needs no compiling goes first, so that the time is not gone before the case is small.
    let variant =
        Some(failing.case.variant(&route.search.compiles_for)).filter(|_| !route.search.compiles_for.is_empty());
    let mut shrinker =
        Shrinker { best: failing, route, tried: HashSet::new(), variant, deadline: Instant::now() + budget, test };
    while shrinker.round()? || shrinker.variant.take().is_some() {}
    Ok(Shrunk { finished: Instant::now() < shrinker.deadline, case: shrinker.best.case })
}

impl<F: FnMut(&Case) -> Result<Option<Dims>>> Shrinker<'_, F> {
    /// Goes through the passes once, and says whether it found a smaller failure.
    fn round(&mut self) -> Result<bool> {
        let mut progressed = false;
        for pass in SHAPE_PASSES {
            progressed |= self.exhaust(pass)?;
        }
        for pass in LATER_PASSES {
            progressed = progressed || self.exhaust(pass)?;
        }
        Ok(progressed)
    }

    /// Repeats a pass while it finds smaller failures, and says whether it found any.
    fn exhaust(&mut self, pass: Step) -> Result<bool> {
        let mut progressed = false;
        while let Some(smaller) = self.first_smaller(pass)? {
            tracing::debug!("shrunk to {}", smaller.case);
            (self.best, progressed) = (smaller, true);
        }
        Ok(progressed)
    }

    fn first_smaller(&mut self, pass: Step) -> Result<Option<Failing>> {
        let size = Size::of(&self.best.case);
        for candidate in pass(&self.best, &self.route.limits) {
            if Instant::now() >= self.deadline {
                break;
            }
            let Some(case) = self.route.limits.admit_near(&candidate) else { continue };
            if self.variant.is_none_or(|variant| case.variant(&self.route.search.compiles_for) == variant)
                && Size::of(&case) < size
                && self.tried.insert(case.fingerprint())
                && let Some(focus) = (self.test)(&case)?
            {
                return Ok(Some(Failing { case, focus }));
            }
        }
        Ok(None)
    }
}
