//! Groups the failures that are not accepted, so that one fault makes one finding.
//!
//! Shrinking every failure would leave no time to search. So a failure is put down to a new finding if that finding's
//! rule gives the very same output, or if the failure goes away with what the finding needs. The second is weaker, so
//! such failures are still investigated in full, ever more rarely. Nothing here can make a run clean: see `accepted`.

use crate::backend::Kind;
use crate::case::{Case, Part, Shape};
use crate::diagnose::{Diagnosis, Lab};
use crate::generate;
use crate::judge::{FailedCase, Subject, Symptom};
use crate::limits::Extent;
use crate::options::{Cause, Feature, Role, Rule};
use crate::report::{Finding, Trigger};
use anyhow::Result;
use std::time::Duration;

/// As a share of the largest value. A failure ten times as wrong is another fault.
const SLIGHT_ERROR: f64 = 0.01;

/// A failure to look into may be what is left of the first once a known fault is taken out.
pub enum Group {
    Duplicate(usize),
    /// Probably a duplicate of this finding, and due to be checked in full.
    Verify(usize, Box<FailedCase>),
    Investigate(Box<FailedCase>),
}

impl Finding {
    /// Lookalikes count, or a finding that they kept from its next hit would have every one of them checked.
    fn is_due_a_check(&self) -> bool {
        (self.hits + self.lookalikes + 1).is_power_of_two()
    }

    /// Its rule, if that may be what is wrong in a failure. A fault of the forward pass carries over to what follows.
    pub fn rule_for(&self, seen: &FailedCase) -> Option<Rule> {
        let reaches =
            self.tensor.is_none_or(|own| own == Part::Out || own.shares_a_step_with(seen.failure.symptom.part));
        self.diagnosis.rule.filter(|_| reaches)
    }
}

pub fn rules(findings: &[Finding], seen: &FailedCase) -> Vec<Rule> {
    findings.iter().filter(|finding| finding.is_new()).filter_map(|finding| finding.rule_for(seen)).collect()
}

fn sizes(shape: Shape) -> [usize; 3] {
    [shape.q_len, shape.kv_len, shape.head_dim.max(shape.value_dim)]
}

/// Whether the message alone tells one fault from another.
fn has_own_message(kind: Kind) -> bool {
    matches!(kind, Kind::Error | Kind::BadOutput | Kind::InputModified)
}

impl Trigger {
    /// A fault that shows only in some dtypes, or only ever as a slight error, cannot be behind a failure that does neither.
    fn is_too_slight_for(&self, seen: &FailedCase) -> bool {
        let is_larger =
            |largest: f64| largest < SLIGHT_ERROR && seen.relative_error().is_some_and(|error| error > 10.0 * largest);
        (!self.dtypes.is_empty() && !self.dtypes.contains(&seen.case.out_dtype()))
            || self.largest_error.is_some_and(is_larger)
    }

    fn could_cause(&self, seen: &FailedCase) -> bool {
        let (case, symptom) = (&seen.case, &seen.failure.symptom);
        // Small sizes are only what it takes to see a wrong number.
        let mut sizes = std::iter::zip(sizes(self.smallest), sizes(case.shape()));
        let large_enough = sizes.all(|(needed, size)| needed <= Extent::SMALL || size >= needed);
        let has_needs =
            || large_enough && !self.is_too_slight_for(seen) && self.needs.iter().all(|need| need.is_in(case));
        let alike = self.symptom == *symptom
            || (self.symptom.kind == Kind::Nondeterministic && self.symptom.is_numeric() && symptom.is_numeric());
        alike && (has_own_message(symptom.kind) || has_needs())
    }

    fn needs_option_of(&self, cause: Cause) -> bool {
        self.needs.iter().any(|need| need.has_role(Role::Blames(cause)))
    }

    /// A case like this one that lacks something which the trigger needs.
    fn control(&self, subject: &Subject, case: &Case) -> Option<Case> {
        let ordinary = || Some(generate::ordinary_values(case, 0)).filter(|ordinary| self.extreme && ordinary != case);
        self.needs.iter().find_map(|&feature| subject.limits().without(case, feature)).or_else(ordinary)
    }
}

fn duplicate(findings: &[Finding], index: usize, why: &str) -> Group {
    tracing::debug!("a duplicate of {}: {why}", findings[index].reproducer.display());
    Group::Duplicate(index)
}

/// `accepted` are the rules of accepted faults, which may be at work in the same case as a new one.
pub fn group(mut subject: Subject, findings: &[Finding], accepted: &[Rule], mut seen: FailedCase) -> Result<Group> {
    let with_rule = findings.iter().enumerate().filter(|(_, finding)| finding.is_new());
    let (owners, known): (Vec<usize>, Vec<Rule>) =
        with_rule.filter_map(|(index, finding)| Some((index, finding.rule_for(&seen)?))).unzip();
    if let Some(&first) = owners.first()
        && let Some(rule) = seen.explained_by(&subject, &[&known, accepted].concat())
    {
        return Ok(duplicate(findings, owners.get(rule).copied().unwrap_or(first), "its rule gives the same output"));
    }
    // A fault that its bound shows in some cases may only lean in others.
    let leans_alike = |it: &Finding| {
        it.is_new()
            && (it
                .rule_for(&seen)
                .is_some_and(|rule| matches!(rule.cause(), Cause::Scale | Cause::Gain | Cause::Precision))
                || it.triggers.iter().any(|it| it.symptom.is_bias()))
    };
    if seen.failure.symptom.is_bias()
        && let Some(index) = findings.iter().position(leans_alike)
    {
        return Ok(duplicate(findings, index, "that one biases the output too"));
    }
    // Such a failure is gone in a fresh worker, but that is too slow to try for each one.
    let stateful = findings.iter().position(|finding| finding.is_new() && finding.diagnosis.needs_earlier_calls);
    let is_alike =
        |&index: &usize| findings[index].triggers.iter().any(|it| it.symptom.resembles(&seen.failure.symptom));
    if let Some(index) = stateful.filter(is_alike) {
        // The worker that gave this failure may have been replaced since, so it is seen anew.
        return Ok(match if findings[index].is_due_a_check() { subject.failure(&seen.case)? } else { None } {
            Some(again) => Group::Verify(index, Box::new(again)),
            None => duplicate(findings, index, "that one depends on earlier calls"),
        });
    }
    // An intermittent fault must not absorb a steady one, nor the other way round.
    let any_intermittent = findings.iter().any(|finding| finding.intermittent) && seen.failure.symptom.is_numeric();
    let intermittent = any_intermittent
        && Lab::confirm(subject.on(subject.index()), &seen, Vec::new(), Duration::MAX)?.flaky.is_some();
    // Each round takes out one thing, and there are only so many.
    for _ in Feature::all() {
        let may_own =
            |finding: &Finding| finding.is_new() && (!any_intermittent || finding.intermittent == intermittent);
        let mut candidates = findings.iter().enumerate().filter(|(_, finding)| may_own(finding));
        let suspect =
            candidates.find_map(|(i, it)| Some((i, it.weak_triggers().iter().find(|it| it.could_cause(&seen))?)));
        let Some((index, trigger)) = suspect else { break };
        let control = trigger.control(&subject, &seen.case).filter(|_| !has_own_message(trigger.symptom.kind));
        let still = control.map(|control| subject.failure(&control)).transpose()?.flatten();
        match still.filter(|still| still.explained_by(&subject, &rules(findings, still)).is_none()) {
            Some(still) => seen = still,
            None if seen.failure.symptom.is_numeric() && !intermittent && findings[index].is_due_a_check() => {
                return Ok(Group::Verify(index, Box::new(seen)));
            }
            None => return Ok(duplicate(findings, index, "it fails alike, and needs what that one needs")),
        }
    }
    Ok(Group::Investigate(Box::new(seen)))
}

impl Finding {
    /// Whether the failure lies outside all that this finding is known to cover.
    pub fn is_apart_from(&self, seen: &FailedCase) -> bool {
        let is_weak = self.diagnosis.rule.is_none() && self.tensor.is_some();
        is_weak && self.triggers.iter().all(|trigger| trigger.is_too_slight_for(seen))
    }

    /// The triggers that stand in for a rule. Where there is a rule, the first is only the rule's own case.
    pub fn weak_triggers(&self) -> &[Trigger] {
        self.triggers.get(usize::from(self.diagnosis.rule.is_some())..).unwrap_or_default()
    }
}

/// The new finding that a diagnosis and trigger are another sight of.
pub fn same_fault(findings: &[Finding], diagnosis: &Diagnosis, trigger: &Trigger) -> Option<usize> {
    findings.iter().position(|old| old.is_new() && is_same_fault(old, diagnosis, trigger))
}

/// Whether a new diagnosis and trigger are those of `finding`, seen again.
pub fn is_same_fault(finding: &Finding, diagnosis: &Diagnosis, trigger: &Trigger) -> bool {
    let old = &finding.diagnosis;
    if old.needs_earlier_calls || diagnosis.needs_earlier_calls {
        return old.needs_earlier_calls == diagnosis.needs_earlier_calls;
    }
    let is_steady = |symptom: &Symptom| symptom.kind != Kind::Nondeterministic;
    let alike = |a: &Symptom, b: &Symptom| a.resembles(b) && is_steady(a) == is_steady(b);
    let is_same = |known: &Trigger| match (old.cause, diagnosis.cause) {
        _ if has_own_message(trigger.symptom.kind) => true,
        _ if old.rule.is_some() && diagnosis.rule.is_some() => {
            let is_loose =
                [old.rule, diagnosis.rule].iter().any(|it| matches!(it, Some(Rule::Fitted(_) | Rule::Precision(_))));
            // A number that is slightly misread is also a loss of precision, and cannot be fitted in every case.
            let is_slight = |it: &Diagnosis| {
                matches!(it.rule, Some(Rule::Fitted(_))) && it.largest_error.is_some_and(|error| error < SLIGHT_ERROR)
            };
            (old.cause == diagnosis.cause && known.needs == trigger.needs && is_loose)
                || (is_slight(old) && diagnosis.cause == Some(Cause::Precision))
        }
        // NaN from a negative scale and a wrong factor at any scale have one cause, and are two faults.
        (Some(old), Some(new)) => old == new && known.needs_option_of(old) == trigger.needs_option_of(new),
        (None, Some(_)) => false,
        (Some(_), None) => !known.needs.is_empty() && needs_the_same(known, trigger),
        // dV does not go through the softmax's derivative, so its faults are apart from the others'.
        (None, None) if (known.symptom.part == Part::Dv) != (trigger.symptom.part == Part::Dv) => false,
        (None, None) => needs_the_same(known, trigger),
    };
    let is_of_one_step = finding.tensor.is_none_or(|own| own.shares_a_step_with(trigger.symptom.part));
    (old.rule.is_some() && old.rule == diagnosis.rule && is_of_one_step)
        || finding.triggers.iter().any(|known| alike(&known.symptom, &trigger.symptom) && is_same(known))
}

/// Which keys a row sees can be arranged in many ways, and one fault may show under any of them.
fn needs_the_same(a: &Trigger, b: &Trigger) -> bool {
    let split = |trigger: &Trigger| -> (Vec<Feature>, Vec<Feature>) {
        let needs = trigger.needs.iter().filter(|&&need| need != Feature::LargeScores);
        needs.partition(|need| need.has_role(Role::Arranges))
    };
    let ((a_ways, a_rest), (b_ways, b_rest)) = (split(a), split(b));
    let large = |trigger: &Trigger| sizes(trigger.smallest).map(|size| if size > 8 { size.ilog2() } else { 0 });
    let at_one_edge = large(a)[1] > 0 && a.smallest.kv_len == b.smallest.kv_len;
    let overlap = a_ways == b_ways
        || a_ways.iter().any(|way| b_ways.contains(way))
        || (a_ways.is_empty() != b_ways.is_empty() && !a_rest.is_empty());
    a_rest == b_rest
        && a.extreme == b.extreme
        && (a.extreme || at_one_edge || (overlap && (large(a) == large(b) || !a_rest.is_empty())))
}
