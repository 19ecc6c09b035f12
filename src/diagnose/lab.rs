//! Reruns around one failure: does this other case fail too, and in the same way?

use super::WrongResult;
use crate::backend::{Device, Kind};
use crate::budget::Budget;
use crate::case::{Case, Earlier, Part, Pattern, Recipe};
use crate::generate;
use crate::judge::{Element, FailedCase, Subject, Symptom};
use crate::options::{Feature, Rule};
use anyhow::Result;
use std::time::Duration;

/// A failure that shows one time in four is missed by this many runs one time in a hundred.
const FLAKY_RUNS: usize = 16;
const HUGE_WORK: usize = 1 << 30;

impl FailedCase {
    /// The plainest form of the failure. Wrong numbers say more than NaN from the padding does, and
    /// a wrong output more than the wrong gradients that follow from it.
    pub fn plainest(mut self, subject: &mut Subject) -> Result<FailedCase> {
        self.case.pooled &= self.failure.symptom.is_bias();
        if self.case.earlier != Earlier::None {
            self = subject.failure(&Case { earlier: Earlier::None, ..self.case.clone() })?.unwrap_or(self);
        }
        let is_blurred = self.failure.symptom.kind == Kind::NonFinite && Feature::NanPadding.is_in(&self.case);
        if let Some(finite) = is_blurred.then(|| subject.limits().without(&self.case, Feature::NanPadding)).flatten() {
            self = subject.failure(&finite)?.filter(|seen| seen.failure.symptom.is_numeric()).unwrap_or(self);
        }
        if self.failure.symptom.part == Part::Out || self.case.earlier != Earlier::None {
            return Ok(self);
        }
        let forward = self.case.forward_only().cast(subject.limits().dtypes[0]);
        let reads_weights = Recipe::new(Pattern::OneHot { period: forward.shape().value_dim.max(2) }, 0);
        let same_scores = forward.with(|case| case.v = case.v.refilled(case.v.dims(), reads_weights));
        for case in [same_scores, generate::ordinary_values(&forward, 0)] {
            let is_earlier = |symptom: &Symptom| symptom.is_numeric() && symptom.part != self.failure.symptom.part;
            if let Some(seen) =
                FailedCase::new(&case, subject.attempt(&case)?).filter(|seen| is_earlier(&seen.failure.symptom))
            {
                return Ok(seen);
            }
        }
        Ok(self)
    }

    /// `None` unless there were wrong values in a row that sees keys, or in one that should not have.
    pub fn wrong_result(&self, subject: &Subject) -> Option<WrongResult> {
        let (output, worst) = (self.output.clone()?, self.failure.worst?);
        Some(WrongResult::new(subject.limits().as_given(&self.case), output, self.promises, &worst))
    }

    /// The first of `rules` that explains the failure, alone or beside another of them.
    pub fn explained_by(&self, subject: &Subject, rules: &[Rule]) -> Option<usize> {
        let wrong = self.wrong_result(subject).filter(|_| !rules.is_empty())?;
        // Wrong values in a row that stays empty under the rule are another fault.
        let counts = |changed: Case| !self.is_in_empty_rows() || wrong.is_told_by(&changed);
        // These faults are proven, so a case whose bound they blur cannot show another. A fitted rule could blur any.
        let unbounded = wrong.worst.map(|worst| Element { bound: 0.0, ..worst });
        let blurred = WrongResult { worst: unbounded, ..wrong.clone() };
        let seen = |rule: &Rule| if matches!(rule, Rule::Fitted(_)) { &wrong } else { &blurred };
        let alone = rules.iter().position(|rule| seen(rule).explained_by(rule).is_some_and(counts));
        alone.or_else(|| rules.iter().position(|rule| seen(rule).explained_beside(rule, rules).is_some_and(counts)))
    }
}

pub struct Lab<'a> {
    pub subject: Subject<'a>,
    pub symptom: Symptom,
    /// Faults that were found earlier. A failure that they explain is not this one.
    pub known: Vec<Rule>,
    /// How many of the confirming runs failed, and how many there were, unless all went alike.
    pub flaky: Option<(usize, usize)>,
    /// It fails about one run in this many. `None` if it is steady, or if that is not known.
    pub one_in: Option<u32>,
    /// A failure counts only if a fresh worker gives it too.
    is_isolating: bool,
    /// Shrinking has run to its end, so the case's sizes are ones that the failure needs.
    pub is_minimal: bool,
    /// For the step that is under way.
    pub budget: Budget,
}

impl<'a> Lab<'a> {
    /// Runs the failing case again, to learn whether it fails every time and in the same way.
    /// It does so once, however short the `time`.
    pub fn confirm(subject: Subject<'a>, first: &FailedCase, known: Vec<Rule>, time: Duration) -> Result<Lab<'a>> {
        let mut lab = Lab::new(subject, first, known);
        lab.allow(time);
        // A crash costs a worker, a hang a timeout and a huge case many seconds, so those are repeated less.
        let steady_runs = match lab.symptom.kind {
            _ if first.case.shape().work() > HUGE_WORK => 1,
            Kind::Hang => 1,
            Kind::Crash => 2,
            // On a GPU these stay with the process.
            Kind::Error | Kind::OutOfBounds if matches!(lab.subject.description().device, Device::Hardware(_)) => 2,
            _ => 5,
        };
        let (mut failed, mut runs, mut steady) = (1, 1, true);
        while runs == 1 || (lab.has_time_for(&first.case) && runs <= if steady { steady_runs } else { 4 * steady_runs })
        {
            let again = FailedCase::new(&first.case, lab.subject.attempt(&first.case)?);
            failed += usize::from(again.is_some());
            runs += 1;
            steady &= again.is_some_and(|again| is_same_failure(first, &again));
        }
        // Two calls may agree by chance, however often they have differed so far.
        lab.flaky = (!steady || lab.symptom.kind == Kind::Nondeterministic).then_some((failed, runs));
        Ok(lab)
    }

    /// For a failure that needs earlier calls, whose worker must not be trusted to have had only those.
    pub fn isolating(subject: Subject<'a>, first: &FailedCase) -> Lab<'a> {
        Lab { is_isolating: true, ..Lab::new(subject, first, Vec::new()) }
    }

    fn new(subject: Subject<'a>, first: &FailedCase, known: Vec<Rule>) -> Lab<'a> {
        let (symptom, budget) = (first.failure.symptom.clone(), Budget::from_now(Duration::ZERO));
        Lab { subject, symptom, known, flaky: None, one_in: None, is_isolating: false, is_minimal: false, budget }
    }

    /// The kind to report: wrong values that come and go are a fault of their own.
    pub fn kind(&self) -> Kind {
        if self.flaky.is_some() && self.symptom.is_numeric() { Kind::Nondeterministic } else { self.symptom.kind }
    }

    pub fn allow(&mut self, time: Duration) {
        self.budget = Budget::from_now(time);
    }

    pub fn has_time(&self) -> bool {
        !self.budget.left().is_zero()
    }

    pub fn has_time_for(&self, case: &Case) -> bool {
        self.subject.speed().foreseen(case.shape()) < self.budget.left()
    }

    /// Whether each failure takes a new worker, so that experiments should be few.
    pub fn is_costly(&self) -> bool {
        self.symptom.kind.costs_a_worker()
    }

    /// For shrinking: the same kind of failure, with the same message.
    pub fn fails_alike(&mut self, case: &Case) -> Result<Option<FailedCase>> {
        let (symptom, flaky) = (self.symptom.clone(), self.flaky.is_some());
        self.first_failure(case, |other| *other == symptom || (flaky && other.resembles(&symptom)))
    }

    /// For experiments, where the same fault may show in another way.
    pub fn fails(&mut self, case: &Case) -> Result<Option<FailedCase>> {
        let symptom = self.symptom.clone();
        self.first_failure(case, |other| other.resembles(&symptom))
    }

    /// For a control that is said to be right. Unlike in [`Lab::fails`], a failure that a known fault explains counts.
    pub fn is_right_on(&mut self, case: &Case) -> Result<bool> {
        let known = std::mem::take(&mut self.known);
        let failure = self.fails(case);
        self.known = known;
        Ok(failure?.is_none())
    }

    fn first_failure(&mut self, case: &Case, counts: impl Fn(&Symptom) -> bool) -> Result<Option<FailedCase>> {
        let runs = if self.flaky.is_some() { FLAKY_RUNS.max(5 * self.one_in.unwrap_or(0) as usize) } else { 1 };
        for _ in 0..runs {
            // Whoever draws a conclusion from a pass must ask afterwards whether there is still time.
            if !self.has_time_for(case) {
                self.allow(Duration::ZERO);
                break;
            }
            let mut seen = self.subject.failure(case)?.filter(|seen| counts(&seen.failure.symptom));
            if seen.is_some() && self.is_isolating && self.subject.forget() {
                seen = self.subject.failure(case)?.filter(|seen| counts(&seen.failure.symptom));
            }
            if seen.as_ref().is_some_and(|seen| seen.explained_by(&self.subject, &self.known).is_none()) {
                return Ok(seen);
            }
        }
        Ok(None)
    }
}

/// Two runs that differ by no more than rounding allows at the worst element.
fn is_same_failure(first: &FailedCase, again: &FailedCase) -> bool {
    let output = again.output.as_ref().filter(|_| again.failure.symptom.part == first.failure.symptom.part);
    match first.failure.worst.zip(output).map(|(worst, output)| (worst, output.at(worst.index))) {
        Some((Element { got: Some(before), bound, .. }, now)) => f64::from(before - now).abs() <= 2.0 * bound,
        Some((_, now)) => !now.is_finite(),
        None => first.failure.symptom == again.failure.symptom,
    }
}
