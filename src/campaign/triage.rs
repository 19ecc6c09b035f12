//! Decides whether a failure is a fault that has been accepted.
//!
//! A wrong yes turns a broken kernel green, so when in doubt the failure is new. It is the accepted fault only if
//!
//! 1. it is of the same kind, with the same error and from the same line;
//! 2. it has all that the fault needs: its dtype, its sizes, its options, and the entry's `when`;
//! 3. the fault's rule gives the very same output, or else it passes once something that the fault needs is taken away.
//!
//! Two things need less. A stray access on the virtual GPU is known by its kernel, tensor and line, in any case that meets
//! `when`. And an entry may say that it covers `any_failure` there.

use super::condition;
use crate::backend::{Backend, Kind};
use crate::case::{Case, Feature, Limits};
use crate::diagnose::{Extent, Rule, Seen, essentials};
use crate::generate;
use crate::judge::{Subject, Symptom};
use crate::report::Finding;
use crate::text;
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use tracing::debug;

/// An accepted fault, and what experiments on its reproducer have shown so far.
pub(super) struct Accepted {
    /// Its place among the lane's findings.
    pub index: usize,
    finding: Finding,
    route: usize,
    limits: Limits,
    /// The reproducer's own failure.
    own: Seen,
    needs: Vec<Feature>,
    any_failure: bool,
    is_stray_access: bool,
    /// The ways in which it is known to show. The first is the reproducer's.
    pub symptoms: Vec<Symptom>,
    /// For each size that has been looked into: the same failure at a larger one, unless it needs this very size.
    larger: BTreeMap<Extent, Option<Seen>>,
}

pub(super) enum Triage {
    /// An index into the lane's findings.
    Accepted(usize),
    /// It may be what is left of the failure once an accepted fault is taken out.
    New(Box<Seen>),
}

pub(super) fn triage(
    backend: &mut dyn Backend,
    route: usize,
    accepted: &mut [Accepted],
    mut seen: Seen,
) -> Result<Triage> {
    if !accepted.is_empty() {
        debug!("is this an accepted fault? {}: {}", seen.case, seen.failure.message);
    }
    // Each round takes one thing out of the case, and there are only so many.
    for _ in 0..Feature::all().count() {
        for fault in accepted.iter_mut().filter(|fault| fault.meets_condition(&seen.case)) {
            let is_same_access = fault.is_stray_access && fault.symptoms.contains(&seen.failure.symptom);
            if fault.any_failure || (is_same_access && fault.has_same_error(backend, route, &seen)?) {
                return Ok(fault.covers(if fault.any_failure { "it meets `when`" } else { "it is the same access" }));
            }
        }
        let mut suspects = Vec::new();
        for (position, fault) in accepted.iter_mut().enumerate() {
            suspects.extend(fault.reaches(backend, route, &seen.case)?.then_some(position));
        }
        let with_rule = || suspects.iter().filter_map(|&at| Some((at, accepted[at].rule_for(&seen)?)));
        let (owners, rules): (Vec<usize>, Vec<Rule>) = with_rule().unzip();
        if let Some(rule) = seen.explained_by(&Subject::new(backend, route), &rules) {
            return Ok(accepted[owners[rule]].covers("its rule gives the same output"));
        }
        let mut remainder = None;
        for position in suspects {
            let fault = &mut accepted[position];
            if !fault.looks_like(&seen) || !fault.has_same_error(backend, route, &seen)? {
                continue;
            }
            let mut subject = Subject::new(backend, route);
            let Some(control) = fault.control(&subject, &seen.case) else {
                return Ok(fault.covers("it fails alike, and the fault needs nothing that could be taken away"));
            };
            remainder = Seen::new(&control, subject.attempt(&control)?);
            if remainder.is_none() {
                return Ok(fault.covers("it passes without what the fault needs"));
            }
            debug!("it still fails without what {} needs, as {control}", fault.finding.reproducer.display());
            break;
        }
        match remainder {
            Some(still_failing) => seen = still_failing,
            None => break,
        }
    }
    Ok(Triage::New(Box::new(seen)))
}

impl Accepted {
    pub fn new(
        index: usize,
        finding: Finding,
        route: usize,
        own: Seen,
        any_failure: bool,
        backend: &dyn Backend,
    ) -> Accepted {
        let limits = backend.description().routes[route].limits.clone();
        // A diagnosis that ran out of time lists no needs. What shrinking could not take out stands in for them.
        let needs = match &finding.diagnosis.needs[..] {
            [] => essentials(&own.case, &limits),
            needs => needs.to_vec(),
        };
        let symptoms = vec![own.failure.symptom.clone()];
        let is_stray_access = finding.kind == Kind::OutOfBounds && backend.description().device.is_virtual();
        Accepted {
            index,
            finding,
            route,
            limits,
            own,
            needs,
            any_failure,
            is_stray_access,
            symptoms,
            larger: BTreeMap::new(),
        }
    }

    fn covers(&self, why: &str) -> Triage {
        debug!("it is the fault of {}: {why}", self.finding.reproducer.display());
        Triage::Accepted(self.index)
    }

    pub fn rule_for(&self, seen: &Seen) -> Option<Rule> {
        self.finding.rule_for(seen).filter(|_| self.may_reach(&seen.case))
    }

    /// Whether the case has the dtype and sizes that the fault needs, and meets the entry's condition.
    pub fn reaches(&mut self, backend: &mut dyn Backend, route: usize, case: &Case) -> Result<bool> {
        if !self.may_reach(case) {
            return Ok(false);
        }
        let (own_shape, shape) = (self.own.case.shape(), case.shape());
        let mut subject = Subject::new(backend, self.route);
        for extent in Extent::ALL.into_iter().filter(|extent| extent.of(shape) > extent.of(own_shape)) {
            self.look_into(&mut subject, extent)?;
        }
        if self.finding.diagnosis.passing_head_dims.contains(&shape.head_dim)
            && Extent::HeadDim.failure_at(&mut subject, &self.own, shape.head_dim)?.flatten().is_some()
        {
            return Ok(false);
        }
        // The diagnosis could try only the dtypes of the reproducer's own route.
        let is_untried = !subject.limits().dtypes.contains(&case.dtype());
        let cast = self.own.case.cast(case.dtype());
        Ok(self.may_reach(case)
            && (self.has_dtype(case) || is_untried && Subject::new(backend, route).fails_near(&cast)?))
    }

    fn has_dtype(&self, case: &Case) -> bool {
        case.dtype() == self.own.case.dtype() || self.finding.diagnosis.dtypes.contains(&case.dtype())
    }

    fn may_reach(&self, case: &Case) -> bool {
        let has_size = |extent: Extent| {
            let (needed, size) = (extent.of(self.own.case.shape()), extent.of(case.shape()));
            // Where options are to blame, the reproducer's few rows and keys are only what it took to see them.
            let has_other_cause = self.finding.diagnosis.rule.is_some() || (size < needed && !self.needs.is_empty());
            let is_free = has_other_cause && needed <= 4 && extent != Extent::HeadDim;
            // Another route may take sizes that the reproducer's could not be shrunk to.
            let is_untried =
                size < extent.allowed(&self.limits).smallest() && needed == extent.allowed(&self.limits).smallest();
            size == needed
                || is_free
                || is_untried
                || (size > needed && !matches!(self.larger.get(&extent), Some(None)))
        };
        !self.is_stray_access && self.meets_condition(case) && Extent::ALL.into_iter().all(has_size)
    }

    fn meets_condition(&self, case: &Case) -> bool {
        self.finding.condition.as_ref().is_none_or(|when| condition::holds(when, case))
    }

    /// Finds out, once, whether the fault shows at a larger size too.
    fn look_into(&mut self, subject: &mut Subject, extent: Extent) -> Result<()> {
        if self.larger.contains_key(&extent) {
            return Ok(());
        }
        // Where its route has no other size, nothing speaks against one.
        let mut larger = Some(self.own.clone());
        for size in extent.neighbours(extent.of(self.own.case.shape()), subject.limits()) {
            let Some(failure) = extent.failure_at(subject, &self.own, size)? else { continue };
            larger = failure;
            if larger.is_some() {
                break;
            }
        }
        self.larger.insert(extent, larger);
        Ok(())
    }

    /// Wrong numbers that a rule does not give are another fault, even where the rule's options are there.
    fn looks_like(&self, seen: &Seen) -> bool {
        let symptom = &seen.failure.symptom;
        let is_rules_own = self.finding.diagnosis.rule.is_some() && symptom.kind == Kind::Mismatch;
        let is_alike = self.symptoms.contains(symptom) || (self.finding.intermittent && symptom.is_numeric());
        is_alike && !is_rules_own && self.needs.iter().all(|feature| feature.is_in(&seen.case))
    }

    /// A number in a message may differ only if it also differs between cases of the accepted fault, as a size does.
    fn has_same_error(&mut self, backend: &mut dyn Backend, route: usize, seen: &Seen) -> Result<bool> {
        if seen.failure.symptom.is_numeric() {
            return Ok(true);
        }
        if self.finding.site.source.is_some() {
            return Ok(Subject::new(backend, route).look_inside(&seen.case, &seen.failure)?.site.source
                == self.finding.site.source);
        }
        let differences = |other: &Seen| text::differing_numbers(&self.own.failure.message, &other.failure.message);
        let different = differences(seen);
        if different.is_empty() || seen.failure.symptom.kind == Kind::OutOfBounds {
            return Ok(true);
        }
        let mut subject = Subject::new(backend, self.route);
        let mut varying = BTreeSet::new();
        for cast in self.finding.diagnosis.dtypes.iter().map(|&dtype| self.own.case.cast(dtype)) {
            varying.extend(Seen::new(&cast, subject.attempt(&cast)?).iter().flat_map(differences));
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
            let smallest = extent.allowed(limits).smallest();
            let is_needed = extent.of(self.own.case.shape()) > smallest;
            is_needed.then(|| extent.resized(case, smallest, limits).into_iter().next()).flatten()
        };
        let without_option = self.needs.iter().find_map(|&feature| limits.without(case, feature));
        without_option.or_else(ordinary).or_else(|| Extent::ALL.into_iter().find_map(smaller))
    }
}
