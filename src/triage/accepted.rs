//! Decides whether a failure is a fault that has been accepted.
//!
//! A wrong yes turns a broken kernel green, so when in doubt the failure is new. It is the accepted fault only if
//!
//! 1. it shows as the fault has been seen to: the same kind of failure, with the same error and from the same line;
//! 2. it has all that the fault needs: its dtype, its sizes, its options, and the entry's `when`;
//! 3. the fault's rule gives the very same output, or else it passes once something that the fault needs is taken away,
//!    and also with equal scores, if the fault needs scores that differ.
//!
//! If it still fails after such a change, that failure is put through the same steps: another accepted fault may own it.
//!
//! Some faults are known in another way, in any case that meets `when`: a stray access on the virtual GPU by its kernel,
//! tensor and line, a bias by its slopes, and a stale plan by passing in a fresh worker. And an entry may say that it
//! covers `any_failure` there.

use super::{Investigated, condition};
use crate::backend::Kind;
use crate::case::{Case, Change, Earlier};
use crate::diagnose::{Diagnosis, essentials};
use crate::judge::{FailedCase, Gist, Subject, Symptom};
use crate::limits::{Extent, Limits};
use crate::options::{Cause, Feature, Rule};
use crate::report::Finding;
use crate::{generate, text};
use anyhow::Result;
use itertools::Itertools;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use tracing::debug;

const BY_RULE: &str = "its rule gives the same output";
/// Fewer might all pass after some change by chance.
const FEWEST_FAILURES: usize = 4;

/// An accepted fault, and what experiments on its reproducer have shown so far.
pub struct Accepted {
    /// Its place among the lane's findings.
    pub index: usize,
    finding: Finding,
    route: usize,
    limits: Limits,
    /// The reproducer's own failure.
    own: FailedCase,
    needs: Vec<Feature>,
    any_failure: bool,
    is_stray_access: bool,
    /// The ways in which it is known to show. The first is the reproducer's.
    pub symptoms: Vec<Symptom>,
    /// For each size that has been looked into: the same failure at a larger one, unless it needs this very size.
    larger: BTreeMap<Extent, Option<FailedCase>>,
    /// `None` until it has been looked into.
    needs_unequal_scores: Option<bool>,
}

pub enum Triage {
    /// Its place among the lane's findings, and whether the output was checked against the fault's rule, so that the
    /// case has been tested all the same.
    Accepted { index: usize, is_by_rule: bool },
    /// It may be what is left of the failure once an accepted fault is taken out.
    New(Box<FailedCase>),
}

/// What experiments make of a failure that looks like an accepted fault.
enum Trial {
    Confirmed(&'static str),
    StillFails(Box<FailedCase>),
    OtherFault,
}

pub fn triage(subject: &mut Subject, accepted: &mut [Accepted], mut seen: FailedCase) -> Result<Triage> {
    // Each round takes one thing out of the case, and there are only so many.
    let rounds = if accepted.is_empty() { 0 } else { Feature::all().count() };
    for _ in 0..rounds {
        debug!("is this an accepted fault? {}: {}", seen.case, seen.failure.message);
        if let Some(owner) = by_place(subject, accepted, &seen)? {
            return Ok(owner);
        }
        let mut suspects = Vec::new();
        for fault in accepted.iter_mut() {
            if fault.reaches(subject, &seen)? {
                suspects.push(fault);
            }
        }
        let (owners, rules): (Vec<_>, Vec<Rule>) =
            suspects.iter().filter_map(|fault| Some((fault, fault.rule_for(&seen)?))).unzip();
        if let Some(rule) = seen.explained_by(subject, &rules) {
            return Ok(owners[rule].covers(BY_RULE));
        }
        let mut remainder = None;
        for fault in suspects {
            match fault.try_on(subject, &seen)? {
                Trial::Confirmed(why) => return Ok(fault.covers(why)),
                Trial::StillFails(failure) => remainder = remainder.or(Some(failure)),
                Trial::OtherFault => {}
            }
        }
        let Some(still_failing) = remainder else { break };
        seen = *still_failing;
    }
    Ok(Triage::New(Box::new(seen)))
}

/// An accepted fault may show in a way that its rule cannot be checked on, as NaN, until it is shrunk and varied.
/// `found` is what came of investigating `seen`. Gives the fault's place among the lane's findings.
pub fn owner_once_diagnosed(
    subject: &mut Subject,
    accepted: &mut [Accepted],
    seen: &FailedCase,
    found: &Investigated,
) -> Result<Option<usize>> {
    for fault in accepted.iter_mut().filter(|_| found.diagnosis.rule.is_some()) {
        if fault.rule_for(&found.seen) == found.diagnosis.rule && fault.reaches(subject, seen)? {
            fault.symptoms.push(seen.failure.symptom.clone());
            return Ok(Some(fault.index));
        }
    }
    Ok(None)
}

/// The kinds of accepted fault that are not known by their options and sizes.
fn by_place(subject: &mut Subject, accepted: &mut [Accepted], seen: &FailedCase) -> Result<Option<Triage>> {
    for fault in accepted.iter_mut().filter(|fault| fault.meets_condition(seen)) {
        if fault.any_failure {
            return Ok(Some(fault.covers("it meets `when`")));
        }
        let is_alike = fault.is_stray_access && fault.symptoms.contains(&seen.failure.symptom);
        if is_alike && fault.has_same_error(subject, seen)? {
            return Ok(Some(fault.covers("it is the same stray access")));
        } else if fault.gives_bias_of(seen) {
            return Ok(Some(fault.covers("it leans the same way")));
        } else if fault.is_stale_in(subject, seen)? {
            return Ok(Some(fault.covers("it too fails only after another call")));
        }
    }
    Ok(None)
}

impl Accepted {
    pub fn new(index: usize, finding: Finding, subject: &Subject, own: FailedCase, any_failure: bool) -> Accepted {
        // A diagnosis that ran out of time lists no needs. What shrinking could not take out stands in for them.
        let Diagnosis { needs, other_symptoms, .. } = &finding.diagnosis;
        Accepted {
            index,
            route: subject.index(),
            limits: subject.limits().clone(),
            needs: if needs.is_empty() { essentials(&own.case, subject.limits()) } else { needs.clone() },
            symptoms: [&own.failure.symptom].into_iter().chain(other_symptoms).cloned().collect(),
            is_stray_access: finding.kind == Kind::OutOfBounds && subject.description().device.is_virtual(),
            finding,
            own,
            any_failure,
            larger: BTreeMap::new(),
            needs_unequal_scores: None,
        }
    }

    fn covers(&self, why: &str) -> Triage {
        debug!("it is the fault of {}: {why}", self.finding.reproducer.display());
        Triage::Accepted { index: self.index, is_by_rule: why == BY_RULE }
    }

    fn gives_bias_of(&self, seen: &FailedCase) -> bool {
        let Gist::Biased(direction) = seen.failure.symptom.gist else { return false };
        // A fault that its bound shows in some cases may only lean in others.
        match self.finding.rule_for(seen).map(|rule| rule.cause()) {
            Some(Cause::Precision) => true,
            Some(cause) => Some(cause) == direction.cause(),
            None => seen.has_bias(&self.finding.diagnosis.bias),
        }
    }

    fn is_stale_in(&self, subject: &mut Subject, seen: &FailedCase) -> Result<bool> {
        if !self.finding.diagnosis.needs_earlier_calls || !self.own.failure.symptom.resembles(&seen.failure.symptom) {
            return Ok(false);
        }
        // A failure that comes at random would pass alone too, so it must also come back.
        let after = |earlier| Case { earlier, ..seen.case.clone() };
        for earlier in [seen.case.earlier.clone(), Earlier::Like(Change::Everything), Earlier::Like(Change::Longer)] {
            if earlier != Earlier::None && subject.forget() && subject.fails(&after(earlier))? {
                return Ok(subject.forget() && !subject.fails(&after(Earlier::None))?);
            }
        }
        Ok(false)
    }

    pub fn rule_for(&self, seen: &FailedCase) -> Option<Rule> {
        self.finding.rule_for(seen).filter(|_| self.may_reach(seen))
    }

    /// Whether the case has the dtype and sizes that the fault needs, and meets the entry's condition.
    pub fn reaches(&mut self, subject: &mut Subject, seen @ FailedCase { case, .. }: &FailedCase) -> Result<bool> {
        if !self.may_reach(seen) {
            return Ok(false);
        }
        let (own_shape, shape) = (self.own.case.shape(), case.shape());
        for extent in Extent::ALL.into_iter().filter(|extent| extent.of(shape) > extent.of(own_shape)) {
            self.look_into(&mut subject.on(self.route), extent)?;
        }
        // The diagnosis could try only the dtypes of the reproducer's own route.
        let is_untried = !self.limits.dtypes.contains(&case.out_dtype());
        let cast = self.own.case.cast(case.out_dtype());
        Ok(self.may_reach(seen) && (self.has_dtype(case) || is_untried && subject.fails_near(&cast)?))
    }

    fn has_dtype(&self, case: &Case) -> bool {
        case.out_dtype() == self.own.case.out_dtype() || self.finding.diagnosis.dtypes.contains(&case.out_dtype())
    }

    fn may_reach(&self, seen: &FailedCase) -> bool {
        let needs_a_large_size = Extent::ALL.into_iter().any(|extent| {
            extent.of(self.own.case.shape()) > extent.allowed(&self.limits).smallest().max(Extent::SMALL)
        });
        let has_size = |extent: Extent| {
            let (needed, size) = (extent.of(self.own.case.shape()), extent.of(seen.case.shape()));
            // Where an option or another size is to blame, the reproducer's few rows and keys are only what it took to see that.
            let has_other_cause = self.finding.diagnosis.rule.is_some()
                || (size < needed && (!self.needs.is_empty() || needs_a_large_size));
            let is_free = has_other_cause && needed <= Extent::SMALL && extent != Extent::HeadDim;
            // Another route may take sizes that the reproducer's could not be shrunk to.
            let is_untried = size < needed && needed == extent.allowed(&self.limits).smallest();
            let shows_at_larger = !matches!(self.larger.get(&extent), Some(None));
            size == needed || is_free || is_untried || (size > needed && shows_at_larger)
        };
        let mut passing = self.finding.diagnosis.passing_parameters.iter();
        let used_to_pass =
            passing.any(|(name, values)| seen.case.parameters.get(name).is_some_and(|it| values.contains(it)));
        let Diagnosis { bias, needs_earlier_calls, .. } = &self.finding.diagnosis;
        let is_known_otherwise = self.is_stray_access || !bias.is_empty() || *needs_earlier_calls;
        !is_known_otherwise && !used_to_pass && self.meets_condition(seen) && Extent::ALL.into_iter().all(has_size)
    }

    fn largest_first(&self) -> impl Iterator<Item = Extent> {
        Extent::ALL.into_iter().sorted_by_key(|extent| Reverse(extent.of(self.own.case.shape()) > Extent::SMALL))
    }

    fn meets_condition(&self, seen: &FailedCase) -> bool {
        self.finding.condition.as_ref().is_none_or(|when| condition::holds(when, seen))
    }

    /// Finds out, once, whether the fault shows at a larger size too. If it now shows at one where it was recorded to
    /// pass, the code has a second fault along this size, and the two cannot be told apart there.
    fn look_into(&mut self, subject: &mut Subject, extent: Extent) -> Result<()> {
        if self.larger.contains_key(&extent) {
            return Ok(());
        }
        // Where its route has no other size, nothing speaks against one.
        let mut larger = Some(self.own.clone());
        for &size in self.finding.diagnosis.passing_sizes.get(&extent).into_iter().flatten() {
            if let Some(Some(failure)) = extent.failure_at(subject, &self.own, &self.needs, size)? {
                let file = self.finding.reproducer.display();
                debug!("{file} used to pass as {}, so it now covers only its own size", failure.case);
                self.larger.insert(extent, None);
                return Ok(());
            }
        }
        for size in extent.neighbours(extent.of(self.own.case.shape()), subject.limits()) {
            let Some(failure) = extent.failure_at(subject, &self.own, &self.needs, size)? else { continue };
            larger = failure;
            if larger.is_some() {
                break;
            }
        }
        self.larger.insert(extent, larger);
        Ok(())
    }

    /// For a failure that the fault reaches, and that no rule explains.
    fn try_on(&mut self, subject: &mut Subject, seen: &FailedCase) -> Result<Trial> {
        if !self.looks_like(seen) || !self.has_same_error(subject, seen)? {
            return Ok(Trial::OtherFault);
        }
        let mut controls = Vec::from_iter(self.control(subject, &seen.case));
        if seen.failure.symptom.is_numeric() && self.needs_unequal_scores(&mut subject.on(self.route))? {
            let level = seen.case.with_equal_scores();
            if level.fingerprint() == seen.case.fingerprint() {
                return Ok(Trial::OtherFault);
            }
            controls.push(level);
        }
        for control in &controls {
            if let Some(failure) = subject.failure(control)? {
                debug!("it still fails without what {} needs", self.finding.reproducer.display());
                return Ok(Trial::StillFails(Box::new(failure)));
            }
        }
        Ok(Trial::Confirmed(match controls.is_empty() {
            true => "it fails alike, and the fault needs nothing that could be taken away",
            false => "it passes without what the fault needs",
        }))
    }

    /// Finds out, once, whether the reproducer and many failures like it all pass with equal scores. A fault in the
    /// merging of partial results does, which tells it from others that need as many keys.
    fn needs_unequal_scores(&mut self, subject: &mut Subject) -> Result<bool> {
        if let Some(known) = self.needs_unequal_scores {
            return Ok(known);
        }
        let (own, keys) = (&self.own.case, self.own.case.shape().kv_len);
        let mut failing = Vec::new();
        if !self.finding.intermittent && !subject.fails(&own.with_equal_scores())? {
            for case in [keys, 2 * keys + 1].map(|keys| Extent::KvLen.resized(own, keys, subject.route())).concat() {
                failing.extend(subject.fails(&case)?.then_some(case));
            }
        }
        let mut is_needed = failing.len() >= FEWEST_FAILURES;
        for case in failing {
            is_needed = is_needed && !subject.fails(&case.with_equal_scores())?;
        }
        Ok(*self.needs_unequal_scores.insert(is_needed))
    }

    /// Wrong numbers that a rule does not give are another fault, even where the rule's options are there.
    fn looks_like(&self, seen: &FailedCase) -> bool {
        let symptom = &seen.failure.symptom;
        let is_rules_own = self.finding.diagnosis.rule.is_some() && symptom.kind == Kind::Mismatch;
        // A fault that is not about empty rows may strike one like any other row.
        let in_any_row = Symptom { gist: Gist::WrongValues, ..symptom.clone() };
        let is_alike = self.symptoms.contains(symptom)
            || (seen.is_in_empty_rows() && !self.needs.is_empty() && self.symptoms.contains(&in_any_row))
            || (self.finding.intermittent && self.own.failure.symptom.is_numeric() && symptom.is_numeric());
        is_alike && !is_rules_own && self.needs.iter().all(|feature| feature.is_in(&seen.case))
    }

    /// A number in a message may differ only if it also differs between cases of the accepted fault, as a size does.
    fn has_same_error(&mut self, subject: &mut Subject, seen: &FailedCase) -> Result<bool> {
        if seen.failure.symptom.is_numeric() {
            return Ok(true);
        }
        if self.finding.site.source.is_some() {
            return Ok(subject.look_inside(&seen.case, &seen.failure)?.site.source == self.finding.site.source);
        }
        let differences =
            |other: &FailedCase| text::differing_numbers(&self.own.failure.message, &other.failure.message);
        let different = differences(seen);
        if different.is_empty() || seen.failure.symptom.kind == Kind::OutOfBounds {
            return Ok(true);
        }
        let mut subject = subject.on(self.route);
        let mut varying = BTreeSet::new();
        for cast in self.finding.diagnosis.dtypes.iter().map(|&dtype| self.own.case.cast(dtype)) {
            varying.extend(subject.failure(&cast)?.iter().flat_map(differences));
        }
        Extent::ALL.into_iter().try_for_each(|extent| self.look_into(&mut subject, extent))?;
        let messages = self.larger.values().flatten().map(|larger| &larger.failure.message);
        varying.extend(messages.flat_map(|message| text::differing_numbers(&self.own.failure.message, message)));
        Ok(different.is_subset(&varying))
    }

    /// The case without something that the fault needs: an option, its extreme values, or its size.
    /// `None` if the fault needs nothing that could be taken away.
    fn control(&self, subject: &Subject, case: &Case) -> Option<Case> {
        let limits = subject.limits();
        let ordinary = || Some(generate::ordinary_values(case, 0)).filter(|_| self.finding.diagnosis.extreme);
        let smaller = |extent: Extent| {
            let is_needed = extent.of(self.own.case.shape()) > extent.allowed(limits).smallest();
            is_needed.then(|| extent.least(case, subject.route())).flatten()
        };
        let without_option = self.needs.iter().find_map(|&feature| limits.without(case, feature));
        without_option.or_else(ordinary).or_else(|| self.largest_first().find_map(smaller))
    }
}
