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

/// Runs a candidate, which the limits have admitted, and gives its focus if it still fails.
type Test<'a> = dyn FnMut(&Case) -> Result<Option<Dims>> + 'a;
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

struct Shrinker<'a, 'b> {
    best: Failing,
    route: &'a Route,
    tried: HashSet<u64>,
    /// While it is set, only candidates of this variant are tried.
    variant: Option<u64>,
    deadline: Instant,
    test: &'a mut Test<'b>,
}

/// The last case that `test` finds failing is the smallest. Gives false if the time ran out first.
pub fn shrink(failing: Failing, route: &Route, budget: Duration, test: &mut Test) -> Result<bool> {
    // What needs no compiling goes first, so that the time is not gone before the case is small.
    let variant =
        Some(failing.case.variant(&route.search.compiles_for)).filter(|_| !route.search.compiles_for.is_empty());
    let mut shrinker =
        Shrinker { best: failing, route, tried: HashSet::new(), variant, deadline: Instant::now() + budget, test };
    while shrinker.round()? || shrinker.variant.take().is_some() {}
    Ok(Instant::now() < shrinker.deadline)
}

impl Shrinker<'_, '_> {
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
            let is_free = self.variant.is_none_or(|variant| case.variant(&self.route.search.compiles_for) == variant);
            let is_worth_a_run = is_free && Size::of(&case) < size && self.tried.insert(case.fingerprint());
            if is_worth_a_run && let Some(focus) = (self.test)(&case)? {
                return Ok(Some(Failing { case, focus }));
            }
        }
        Ok(None)
    }
}

#[test]
fn only_what_a_failure_needs_is_left() {
    let declared = "keywords = ['causal', 'softcap', 'window', 'mask']\ngqa = true";
    let route = toml::from_str::<crate::limits::Declaration>(declared).unwrap().route("main").unwrap();
    let fails = |case: &Case| case.softcap.is_some() && case.shape().kv_len > 70;
    let mut last = (0..).map(|index| crate::generate::seeded(&route, 0, index)).find(fails).unwrap();
    let failing = Failing { case: last.clone(), focus: [0; 4] };
    let mut test = |case: &Case| Ok(fails(case).then(|| last = case.clone()).map(|()| [0; 4]));
    assert!(shrink(failing, &route, Duration::from_secs(60), &mut test).unwrap());
    assert_eq!(last.to_string(), "f32, q [1, 1, 1, 1], k [1, 1, 71, 1], softcap 1");
}
