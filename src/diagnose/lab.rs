//! Reruns around one failure: does this other case fail too, and in the same way?

use super::{Observation, Rule};
use crate::backend::Kind;
use crate::case::{Case, Dims, Feature, Part, Pattern, Promises, Recipe, Tensor};
use crate::generate;
use crate::judge::{Attempt, Element, Failure, Subject, Symptom};
use anyhow::Result;
use std::time::{Duration, Instant};

/// A failure that shows one time in four is missed by this many runs one time in a hundred.
const FLAKY_RUNS: usize = 16;

/// A case that failed, and how.
#[derive(Clone, Debug)]
pub struct Seen {
    pub case: Case,
    pub failure: Failure,
    /// The tensor that was wrong.
    pub output: Option<Tensor>,
    pub promises: Promises,
}

impl Seen {
    pub fn new(case: &Case, mut attempt: Attempt) -> Option<Seen> {
        let failure = attempt.verdict.failure()?.clone();
        let output = attempt.results.remove(&failure.symptom.part);
        Some(Seen { case: case.clone(), output, failure, promises: attempt.promises })
    }

    /// The plainest form of the failure. Wrong numbers say more than NaN from the padding does, and
    /// a wrong output more than the wrong gradients that follow from it.
    pub fn plainest(mut self, subject: &mut Subject) -> Result<Seen> {
        let is_blurred = self.failure.symptom.kind == Kind::NonFinite && Feature::NanPadding.is_in(&self.case);
        if let Some(finite) = is_blurred.then(|| subject.limits().without(&self.case, Feature::NanPadding)).flatten() {
            self = Seen::new(&finite, subject.attempt(&finite)?)
                .filter(|seen| seen.failure.symptom.is_numeric())
                .unwrap_or(self);
        }
        if self.failure.symptom.part == Part::Out {
            return Ok(self);
        }
        let forward = self.case.forward_only().cast(subject.limits().dtypes[0]);
        let reads_weights = Recipe::new(Pattern::OneHot { period: forward.shape().value_dim.max(2) }, 0);
        let same_scores = forward.with(|case| case.v = case.v.refilled(case.v.dims(), reads_weights));
        for case in [same_scores, generate::ordinary_values(&forward, 0)] {
            let is_earlier = |symptom: &Symptom| symptom.is_numeric() && symptom.part != self.failure.symptom.part;
            if let Some(seen) =
                Seen::new(&case, subject.attempt(&case)?).filter(|seen| is_earlier(&seen.failure.symptom))
            {
                return Ok(seen);
            }
        }
        Ok(self)
    }

    /// The error of a finite output's worst element, as a fraction of the largest value that it could be.
    pub fn relative_error(&self) -> Option<f64> {
        let worst = self.failure.worst.filter(|worst| worst.part == Part::Out)?;
        Some((f64::from(worst.got?) - worst.expected).abs() / f64::from(self.case.v.largest()).max(1e-30))
    }

    pub fn focus(&self) -> Dims {
        self.failure.worst.map_or([0; 4], |worst| worst.focus(&self.case))
    }

    /// `None` unless there were wrong values in a row that sees keys, or in one that should not have.
    pub fn observation(&self, subject: &Subject) -> Option<Observation> {
        Some(Observation::new(
            subject.limits().as_given(&self.case),
            self.output.clone()?,
            self.promises,
            self.failure.worst.as_ref()?,
        ))
    }

    /// The first of `rules` that explains the failure, alone or beside another of them.
    pub fn explained_by(&self, subject: &Subject, rules: &[Rule]) -> Option<usize> {
        let observation = self.observation(subject).filter(|_| !rules.is_empty())?;
        let in_empty_rows = self.failure.symptom.gist == Symptom::EMPTY_ROWS;
        // Wrong values in a row that stays empty under the rule are another fault.
        let counts = |changed: Case| !in_empty_rows || observation.is_told_by(&changed);
        // These faults are proven, so a case whose bound they blur cannot show another. A fitted rule could blur any.
        let blurred = Observation {
            worst: observation.worst.map(|worst| Element { bound: 0.0, ..worst }),
            ..observation.clone()
        };
        let seen = |rule: &Rule| if matches!(rule, Rule::Fitted(_)) { &observation } else { &blurred };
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
    /// Shrinking has run to its end, so the case's sizes are ones that the failure needs.
    pub is_minimal: bool,
    deadline: Instant,
}

impl<'a> Lab<'a> {
    /// Runs the failing case again, to learn whether it fails every time and in the same way.
    pub fn confirm(subject: Subject<'a>, first: &Seen, known: Vec<Rule>) -> Result<Lab<'a>> {
        let mut lab = Lab {
            subject,
            symptom: first.failure.symptom.clone(),
            known,
            flaky: None,
            is_minimal: false,
            deadline: Instant::now(),
        };
        // A crash costs a worker, a hang a timeout and a huge case many seconds, so those are repeated less.
        let steady_runs = match lab.symptom.kind {
            _ if first.case.shape().work() > 1 << 30 => 1,
            Kind::Hang => 1,
            Kind::Crash => 2,
            _ => 5,
        };
        let (mut failed, mut runs, mut steady) = (1, 1, true);
        while runs <= if steady { steady_runs } else { 4 * steady_runs } {
            let again = Seen::new(&first.case, lab.subject.attempt(&first.case)?);
            failed += usize::from(again.is_some());
            runs += 1;
            steady &= again.is_some_and(|again| is_same_failure(first, &again));
        }
        lab.flaky = (!steady).then_some((failed, runs));
        Ok(lab)
    }

    /// The kind to report: wrong values that come and go are a fault of their own.
    pub fn kind(&self) -> Kind {
        if self.flaky.is_some() && self.symptom.is_numeric() { Kind::Nondeterministic } else { self.symptom.kind }
    }

    pub fn allow(&mut self, time: Duration) {
        self.deadline = Instant::now() + time;
    }

    pub fn has_time(&self) -> bool {
        Instant::now() < self.deadline
    }

    /// Whether each failure takes a new worker, so that experiments should be few.
    pub fn is_costly(&self) -> bool {
        self.symptom.kind.costs_a_worker()
    }

    /// For shrinking: the same kind of failure, with the same message.
    pub fn fails_alike(&mut self, case: &Case) -> Result<Option<Seen>> {
        let (symptom, flaky) = (self.symptom.clone(), self.flaky.is_some());
        self.first_failure(case, |other| *other == symptom || (flaky && other.resembles(&symptom)))
    }

    /// For experiments, where the same fault may show in another way.
    pub fn fails(&mut self, case: &Case) -> Result<Option<Seen>> {
        let symptom = self.symptom.clone();
        self.first_failure(case, |other| other.resembles(&symptom))
    }

    fn first_failure(&mut self, case: &Case, counts: impl Fn(&Symptom) -> bool) -> Result<Option<Seen>> {
        for _ in 0..if self.flaky.is_some() { FLAKY_RUNS } else { 1 } {
            let seen = Seen::new(case, self.subject.attempt(case)?);
            let seen = seen.filter(|seen| {
                counts(&seen.failure.symptom) && seen.explained_by(&self.subject, &self.known).is_none()
            });
            if seen.is_some() {
                return Ok(seen);
            }
        }
        Ok(None)
    }
}

/// Two runs that differ by no more than rounding allows at the worst element.
fn is_same_failure(first: &Seen, again: &Seen) -> bool {
    let output = again.output.as_ref().filter(|_| again.failure.symptom.part == first.failure.symptom.part);
    let (Some(worst), Some(output)) = (first.failure.worst, output) else {
        return first.failure.symptom == again.failure.symptom;
    };
    match (worst.got, output.at(worst.index)) {
        (Some(before), now) => f64::from(before - now).abs() <= 2.0 * worst.bound,
        (None, now) => !now.is_finite(),
    }
}
