//! One back end's share of a run: its workers, its stream of cases and its findings.

use super::grouping::{self, Group};
use super::investigate::investigate_beside;
use super::prepared::Cases;
use super::triage::{Accepted, Triage, triage};
use super::{Entrant, Findings, Investigated, Plan};
use crate::backend::{Backend, Description, Spec};
use crate::case::{Align, Feature, Limits};
use crate::diagnose::Seen;
use crate::interrupt;
use crate::judge::Subject;
use crate::report::{BackendRecord, Finding, Status};
use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Limits that cases are drawn within, and the route that takes them.
pub(super) struct Space {
    pub route: usize,
    pub limits: Arc<Limits>,
    /// Another back end draws the same cases.
    pub shared: bool,
}

pub(super) struct Lane {
    pub spec: Spec,
    pub workers: Vec<Box<dyn Backend>>,
    pub spaces: Vec<Space>,
    pub record: BackendRecord,
    pub findings: Vec<Finding>,
    pub accepted: Vec<Accepted>,
    pub could_not_save: bool,
    /// The time that a call took in the last turn.
    pub pace: Option<Duration>,
}

fn notes(description: &Description) -> Vec<String> {
    let undeclared = |limits: &Limits| limits.align == Align::Square && limits.has_positions();
    let square = description.routes.iter().any(|route| undeclared(&route.limits)).then(|| {
        "no alignment is declared, so its own causal and window options are tested only with Lq = Lk and no right padding; \
         declare align=\"top-left\" or \"bottom-right\", or take q_offset"
            .to_string()
    });
    description.notes.iter().cloned().chain(square).collect()
}

impl BackendRecord {
    pub(super) fn describe(&mut self, description: &Description) {
        (self.device, self.versions, self.notes) =
            (Some(description.device.clone()), description.versions.clone(), notes(description));
    }
}

impl Lane {
    /// `record` and `findings` are empty unless a run is being resumed. A failure to start is put in the record.
    pub fn new(entrant: Entrant, plan: &Plan, mut record: BackendRecord, findings: Vec<Finding>) -> Lane {
        let Entrant { spec, workers } = entrant;
        (record.name, record.required, record.error) = (spec.name.clone(), spec.required, None);
        let mut lane = Lane {
            spec,
            workers: Vec::new(),
            spaces: Vec::new(),
            record,
            findings,
            accepted: Vec::new(),
            could_not_save: false,
            pace: None,
        };
        if let Err(error) = workers.and_then(|workers| lane.equip(workers, plan)) {
            lane.record.error = Some(format!("{error:#}"));
        }
        lane
    }

    fn equip(&mut self, workers: Vec<Box<dyn Backend>>, plan: &Plan) -> Result<()> {
        let description = workers.first().ok_or(anyhow!("it has no worker"))?.description();
        let narrowed = description.routes.iter().map(|route| plan.narrowing.apply(&route.limits)).collect_vec();
        let general =
            narrowed.iter().cloned().enumerate().filter(|(_, limits)| limits.emptied().is_none()).collect_vec();
        let near = plan
            .models
            .iter()
            .cartesian_product(&general)
            .filter_map(|(model, (route, limits))| Some((*route, model.within(limits)?)))
            .collect_vec();
        let near = near.iter().cycle().take(near.len() * (3 * general.len()).div_ceil(near.len().max(1)));
        self.spaces = near
            .chain(&general)
            .map(|(route, limits)| Space { route: *route, limits: Arc::new(limits.clone()), shared: false })
            .collect();
        if let (true, Some(limit)) = (self.spaces.is_empty(), narrowed[0].emptied()) {
            return Err(anyhow!("it takes no {limit} that this run is narrowed to"));
        }
        self.record.describe(description);
        for feature in
            Feature::all().filter(|feature| self.spaces.iter().any(|space| feature.is_offered_by(&space.limits)))
        {
            self.record.exercised.entry(feature).or_default();
        }
        self.workers = workers;
        Ok(())
    }

    /// Takes the back end out of the run, unless the whole run is being interrupted.
    pub fn stop(&mut self, error: &anyhow::Error) {
        if !error.is::<interrupt::Interrupted>() {
            self.record.error = Some(format!("{error:#}"));
        }
    }

    pub fn has_work(&self, plan: &Plan) -> bool {
        self.record.error.is_none() && plan.has_case_at(self.record.done)
    }

    /// Searches until `until` or a failure, and deals with the failures. Returns the time spent on new findings.
    pub fn take_turn(&mut self, plan: &Plan, cases: &Cases, threads: usize, until: Instant) -> Result<Duration> {
        let mut on_findings = Duration::ZERO;
        for judged in self.search(plan, cases, threads, until) {
            let judged = judged?;
            let (start, found_before) = (Instant::now(), self.findings.len());
            let failure = judged.prepared.and_then(|prepared| Seen::new(&prepared.case, judged.attempt.clone()));
            let dealt_with = failure.map_or(Ok(()), |seen| self.deal_with(plan, judged.route, seen));
            // A case after a gap is counted when it is run again, in its turn.
            if judged.position == self.record.done && (dealt_with.is_ok() || self.findings.len() > found_before) {
                self.record.count(&judged.attempt, &judged.features);
                self.record.backend_seconds += judged.backend_time.as_secs_f64();
                self.record.sampled += u64::from(judged.sampled);
                self.record.done = judged.position + 1;
            }
            dealt_with?;
            if self.findings.len() > found_before {
                on_findings += start.elapsed();
                if plan.fail_fast {
                    break;
                }
            }
        }
        for inside in self.workers.iter_mut().filter_map(|worker| worker.inside()) {
            self.record.explored.merge(std::mem::take(&mut inside.explored));
        }
        Ok(on_findings)
    }

    fn deal_with(&mut self, plan: &Plan, route: usize, seen: Seen) -> Result<()> {
        let backend = self.workers[0].as_mut();
        let seen = seen.plainest(&mut Subject::new(backend, route))?;
        let group = match triage(backend, route, &mut self.accepted, seen)? {
            Triage::Accepted(index) => Group::Duplicate(index),
            Triage::New(seen) => {
                let rules = self.accepted.iter().filter_map(|fault| fault.rule_for(&seen)).collect_vec();
                grouping::group(backend, route, &self.findings, &rules, *seen)?
            }
        };
        let (seen, suspect) = match group {
            Group::Duplicate(index) => {
                self.findings[index].hits += 1;
                return Ok(());
            }
            Group::Investigate(seen) => (seen, None),
            Group::Verify(index, seen) => (seen, Some(index)),
        };
        let mut found = investigate_beside(backend, route, &seen, &self.findings, &self.accepted, plan.shrink_time);
        // An accepted fault may show in a way that its rule cannot be checked on, as NaN, until it is shrunk and varied.
        let has_its_rule = |fault: &&mut Accepted| {
            found.diagnosis.rule.is_some() && fault.rule_for(&found.seen) == found.diagnosis.rule
        };
        for fault in self.accepted.iter_mut().filter(has_its_rule) {
            if fault.reaches(backend, route, &seen.case)? {
                fault.symptoms.push(seen.failure.symptom.clone());
                self.findings[fault.index].hits += 1;
                return Ok(());
            }
        }
        let same_fault = |found: &Investigated| {
            let trigger = found.trigger();
            let is_same = |finding: &Finding| {
                finding.status == Status::New && grouping::is_same_fault(finding, &found.diagnosis, &trigger)
            };
            self.findings.iter().position(is_same).filter(|_| found.stopped.is_none())
        };
        let mut earlier = same_fault(&found);
        if found.stopped.is_none() && earlier.is_none() {
            found.stopped = found.try_in_fresh_worker(backend).err();
            earlier = same_fault(&found);
        }
        if let Some(suspect) = suspect.filter(|&suspect| earlier.is_some_and(|owner| owner != suspect)) {
            self.findings[suspect].lookalikes += 1;
        }
        let trigger = found.trigger();
        match earlier.map(|index| &mut self.findings[index]) {
            Some(finding) => {
                finding.hits += 1;
                if !finding.weak_triggers().contains(&trigger) {
                    finding.triggers.push(trigger);
                }
            }
            // It is probably a duplicate, and a resumed run will come to it again.
            None if found.stopped.is_some() && suspect.is_some() => {}
            None => {
                let saved = Findings { spec: &self.spec, description: backend.description(), setup: &plan.setup }
                    .save(&found, &plan.corpus);
                self.could_not_save = saved.is_err();
                self.findings.push(saved.with_context(|| {
                    format!("a finding could not be saved ({}: {})", found.seen.case, found.diagnosis.sentence)
                })?);
            }
        }
        found.stopped.take().map_or(Ok(()), Err)
    }
}
