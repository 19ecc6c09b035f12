//! Failures that need earlier calls, as those of a stale plan or cache do. The reproducer must hold those calls.

use super::Investigated;
use crate::backend::{Backend, Kind};
use crate::budget::Budget;
use crate::case::{Case, Change, Earlier};
use crate::diagnose::{Diagnosis, Lab};
use crate::judge::{FailedCase, Subject};
use crate::text::count;
use crate::{activity, generate};
use anyhow::Result;

const SENTENCE: &str = "The result depends on earlier calls, as with a plan or cache whose key is incomplete.";
/// Larger cases of a run are left out of a reproducer's earlier calls.
const MOST_ELEMENTS: usize = 1 << 18;

/// Gives the cases that a run has sent to the same route before, the latest last.
pub type History<'a> = &'a dyn Fn() -> Vec<Case>;

fn after(case: &Case, earlier: Earlier) -> Case {
    Case { earlier, ..case.clone() }
}

impl Investigated {
    /// Runs the case where a replay will: in a worker that has no earlier calls behind it.
    /// If it passes there, looks for the calls that it needs, and shrinks it anew beside them.
    pub fn try_in_fresh_worker(&mut self, backend: &mut dyn Backend, history: History, budget: Budget) -> Result<()> {
        let (mut subject, symptom) = (Subject::new(backend, self.route), self.seen.failure.symptom.clone());
        let may_need_them = (symptom.is_numeric() || matches!(symptom.kind, Kind::Error | Kind::BadOutput))
            && !self.diagnosis.needs_earlier_calls
            && self.diagnosis.one_in.is_none();
        if !may_need_them || !subject.forget() || subject.fails(&self.seen.case)? {
            return Ok(());
        }
        let (shrunk, first, everything) =
            (self.seen.case.clone(), self.first.clone(), Earlier::Like(Change::Everything));
        let is_small = |case: &Case| case.tensors().map(|(_, it)| it.values().len()).sum::<usize>() <= MOST_ELEMENTS;
        let of_run = history().into_iter().filter(is_small).map(|case| after(&case, Earlier::None)).collect();
        let guesses = [
            after(&shrunk, everything.clone()),
            first.clone(),
            after(&first, everything),
            after(&first, Earlier::Like(Change::Longer)),
            after(&first, Earlier::These(of_run)),
        ];
        let _looking = activity::begin("looking for the earlier calls that a failure needs".to_string());
        // These few tries may outlast the budget, for without them the reproducer would pass.
        for guess in guesses.iter().filter(|guess| guess.earlier != Earlier::None) {
            if let Some(seen) = twice_in_fresh_workers(&mut subject, guess)? {
                *self = Investigated::new(self.route, &seen);
                return self.shrink_in_isolation(Lab::isolating(subject, &seen), budget);
            }
        }
        if !self.intermittent {
            let conditions = "This case passes in a fresh process, and the calls that it needs were not found, so repeat \
                              the run with its seed to see the failure.";
            self.conclude(conditions.to_string());
        }
        Ok(())
    }

    fn conclude(&mut self, conditions: String) {
        self.kind = if self.seen.failure.symptom.is_numeric() { Kind::Nondeterministic } else { self.kind };
        self.diagnosis =
            Diagnosis { sentence: SENTENCE.into(), conditions, needs_earlier_calls: true, ..Diagnosis::default() };
    }

    /// For a failure that has its earlier calls: shrinks the case, and then what comes before it.
    pub(super) fn shrink_in_isolation(&mut self, mut lab: Lab, budget: Budget) -> Result<()> {
        let budget = Budget::from_now(budget.left());
        lab.allow(budget.left_of(0.3));
        self.drop_earlier_calls(&mut lab)?;
        let unshrunk = self.seen.clone();
        self.shrink(&mut lab, budget.left_of(0.8), |_, _| Ok(true))?;
        // Shrinking may have come upon another fault, which needs no earlier call.
        if lab.subject.forget() && lab.subject.fails(&after(&self.seen.case, Earlier::None))? {
            (self.seen, lab.is_minimal) = (unshrunk, false);
        }
        lab.allow(budget.left());
        if self.seen.case.earlier == Earlier::Like(Change::Everything) {
            for change in generate::changes(&self.seen.case, lab.subject.limits()).into_iter().skip(1) {
                if !lab.has_time() {
                    break;
                }
                // One try must not be spoilt by what the last has left behind.
                lab.subject.forget();
                if let Some(seen) = lab.fails(&after(&self.seen.case, Earlier::Like(change)))? {
                    self.seen = seen;
                    break;
                }
            }
        }
        let before = match &self.seen.case.earlier {
            Earlier::Like(change) => format!("a call with {}", change.phrase()),
            Earlier::These(calls) => count(calls.len(), "other call"),
            Earlier::None => String::new(),
        };
        let size = if lab.is_minimal { "" } else { " Its case may not be the smallest." };
        self.conclude(format!("It passes alone, and fails after {before}, which its reproducer holds.{size}"));
        Ok(())
    }

    /// Leaves out halves, then quarters and so on, of a list of them.
    fn drop_earlier_calls(&mut self, lab: &mut Lab) -> Result<()> {
        let Earlier::These(mut calls) = self.seen.case.earlier.clone() else { return Ok(()) };
        let (mut run, mut start) = (calls.len().div_ceil(2), 0);
        while run > 0 && calls.len() > 1 && lab.has_time() {
            let fewer = [&calls[..start], &calls[calls.len().min(start + run)..]].concat();
            lab.subject.forget();
            match lab.fails(&after(&self.seen.case, Earlier::These(fewer.clone())))?.filter(|_| !fewer.is_empty()) {
                Some(seen) => (self.seen, calls) = (seen, fewer),
                None => start += run,
            }
            if start >= calls.len() {
                (run, start) = (run / 2, 0);
            }
        }
        Ok(())
    }
}

/// Once could be a failure that comes at random.
fn twice_in_fresh_workers(subject: &mut Subject, case: &Case) -> Result<Option<FailedCase>> {
    subject.forget();
    if !subject.fails(case)? {
        return Ok(None);
    }
    subject.forget();
    subject.failure(case)
}
