//! Decides whether a failure is a fault that has been found already.
//!
//! Shrinking every failure would leave no time to search, and guessing would
//! hide a second fault behind the first. So a failure is put down to a finding
//! only if the finding's rule gives the very same output, or if the failure
//! goes away with what the finding needs. The second is weaker, so such
//! failures are still investigated in full, ever more rarely.

use crate::backend::{Backend, Kind};
use crate::case::{Case, Shape};
use crate::diagnose::{Diagnosis, Lab, Rule, Seen};
use crate::judge::{Subject, Symptom};
use crate::report::{Finding, Trigger};
use anyhow::Result;

pub(super) enum Triage {
    Duplicate(usize),
    /// The failure to investigate, which may be what is left of the first once a known fault is taken out.
    Investigate(Box<Seen>),
}

pub(super) fn rules(findings: &[Finding]) -> Vec<Rule> {
    findings.iter().filter_map(|finding| finding.diagnosis.rule).collect()
}

fn sizes(shape: Shape) -> [usize; 3] {
    [shape.q_len, shape.kv_len, shape.head_dim]
}

fn looks_alike(a: &Symptom, b: &Symptom) -> bool {
    a == b || (a.is_numeric() && b.is_numeric())
}

impl Trigger {
    fn could_cause(&self, seen: &Seen) -> bool {
        let (case, symptom) = (&seen.case, &seen.failure.symptom);
        // An error's message identifies it. Small sizes are only what it takes to see a wrong number.
        let large_enough = sizes(self.smallest)
            .into_iter()
            .zip(sizes(case.shape()))
            .all(|(needed, size)| needed <= 4 || size >= needed);
        let by_message = matches!(symptom.kind, Kind::Error | Kind::BadOutput | Kind::InputModified);
        looks_alike(&self.symptom, symptom)
            && (by_message || (large_enough && self.needs.iter().all(|feature| feature.is_in(case))))
    }

    /// Cases like this one that lack something which the trigger needs.
    fn controls(&self, subject: &Subject, case: &Case) -> Vec<Case> {
        self.needs.iter().filter_map(|&feature| subject.limits().without(case, feature)).collect()
    }
}

pub(super) fn triage(backend: &mut dyn Backend, route: usize, findings: &[Finding], first: Seen) -> Result<Triage> {
    let known = rules(findings);
    let owner_of =
        |rule: usize| findings.iter().position(|finding| finding.diagnosis.rule == Some(known[rule])).unwrap_or(0);
    if let Some(rule) = first.explained_by(&Subject::new(backend, route), &known) {
        return Ok(Triage::Duplicate(owner_of(rule)));
    }
    // An intermittent fault must not absorb a steady one, nor the other way round.
    let any_intermittent = findings.iter().any(|finding| finding.intermittent) && first.failure.symptom.is_numeric();
    let intermittent =
        any_intermittent && Lab::confirm(Subject::new(backend, route), &first, Vec::new())?.flaky.is_some();
    let mut subject = Subject::new(backend, route);
    let mut seen = first;
    'reduced: loop {
        let triggers = findings
            .iter()
            .enumerate()
            .filter(|(_, finding)| !any_intermittent || finding.intermittent == intermittent);
        // A rule's own first trigger says nothing here: the rule has just failed to explain the output.
        let mut triggers = triggers.flat_map(|(index, finding)| {
            finding
                .triggers
                .iter()
                .skip(usize::from(finding.diagnosis.rule.is_some()))
                .map(move |trigger| (index, trigger))
        });
        let Some((index, trigger)) = triggers.find(|(_, trigger)| trigger.could_cause(&seen)) else {
            return Ok(Triage::Investigate(Box::new(seen)));
        };
        if trigger.symptom.kind == Kind::Error || trigger.symptom.kind == Kind::BadOutput {
            return Ok(Triage::Duplicate(index));
        }
        if let Some(control) = trigger.controls(&subject, &seen.case).into_iter().next()
            && let Some(still) = Seen::new(&control, subject.attempt(&control)?)
            && still.explained_by(&subject, &known).is_none()
        {
            seen = still;
            continue 'reduced;
        }
        let is_due = seen.failure.symptom.is_numeric() && !intermittent && (findings[index].hits + 1).is_power_of_two();
        return Ok(if is_due { Triage::Investigate(Box::new(seen)) } else { Triage::Duplicate(index) });
    }
}

/// Whether a new diagnosis and trigger are those of `finding`, seen again.
pub fn is_same_fault(finding: &Finding, diagnosis: &Diagnosis, trigger: &Trigger) -> bool {
    let old = &finding.diagnosis;
    if old.rule.is_some() && old.rule == diagnosis.rule {
        return true;
    }
    finding.triggers.iter().any(|known| {
        let covered = known.needs.iter().all(|feature| trigger.needs.contains(feature));
        let steady = |symptom: &Symptom| symptom.kind != Kind::Nondeterministic;
        let same_scale = sizes(known.smallest).map(|size| size > 8) == sizes(trigger.smallest).map(|size| size > 8);
        match trigger.symptom.kind {
            _ if !looks_alike(&known.symptom, &trigger.symptom)
                || steady(&known.symptom) != steady(&trigger.symptom) =>
            {
                false
            }
            Kind::Error | Kind::BadOutput | Kind::InputModified => true,
            Kind::Nondeterministic => covered,
            _ if old.rule.is_some() && diagnosis.rule.is_some() => {
                old.cause == diagnosis.cause && known.needs == trigger.needs && same_scale
            }
            _ if old.cause.is_some() && old.cause == diagnosis.cause => true,
            _ if old.cause.is_some() && diagnosis.cause.is_some() => false,
            _ => {
                diagnosis.cause.is_none()
                    && covered
                    && without_geometry(known) == without_geometry(trigger)
                    && (same_scale || !known.needs.is_empty())
            }
        }
    })
}

/// Which keys a row sees can be arranged in many ways, and a fault may need any one of them.
fn without_geometry(trigger: &Trigger) -> Vec<crate::case::Feature> {
    use crate::case::Feature::{
        Causal, EmptyRows, LeftPadding, LeftWindow, MoreQueriesThanKeys, NegativeOffset, Offset, OneQuery,
        RightPadding, RightWindow,
    };
    let geometry = [
        Causal,
        LeftWindow,
        RightWindow,
        Offset,
        NegativeOffset,
        LeftPadding,
        RightPadding,
        EmptyRows,
        OneQuery,
        MoreQueriesThanKeys,
    ];
    trigger.needs.iter().copied().filter(|feature| !geometry.contains(feature)).collect()
}
