//! What a lane does with a failure: excuse it, count it as a duplicate, or investigate and file it.

use super::Plan;
use super::lane::Lane;
use crate::budget::Budget;
use crate::judge::{FailedCase, Subject};
use crate::triage::grouping::Group;
use crate::triage::{
    Findings, History, Investigated, Triage, grouping, investigate_beside, owner_once_diagnosed, triage,
};
use anyhow::{Context, Result};
use itertools::Itertools;

impl Lane {
    pub(super) fn deal_with(&mut self, plan: &Plan, route: usize, seen: FailedCase, history: History) -> Result<()> {
        let budget = Budget::from_now(plan.shrink_time);
        let subject = &mut Subject::new(self.workers[0].as_mut(), route);
        let seen = seen.plainest(subject)?;
        let drawn = seen.case.fingerprint();
        let group = match triage(subject, &mut self.accepted, seen)? {
            Triage::Accepted { index, is_by_rule } => {
                self.record.excused += u64::from(!is_by_rule);
                Group::Duplicate(index)
            }
            Triage::New(seen) => {
                let rules = self.accepted.iter().filter_map(|fault| fault.rule_for(&seen)).collect_vec();
                grouping::group(subject.on(route), &self.findings, &rules, *seen)?
            }
        };
        let (mut seen, suspect) = match group {
            Group::Duplicate(index) => return self.count_hit(index),
            Group::Investigate(seen) => (*seen, None),
            // Such a check is part of the search, whose time it must not outlast.
            Group::Verify(index, _) if self.time_left < self.longest_investigation => return self.count_hit(index),
            Group::Verify(index, seen) => (*seen, Some(index)),
        };
        // What is left of a failure once another fault is taken out of it starts over.
        if seen.case.fingerprint() != drawn {
            seen = seen.plainest(subject)?;
            if let Triage::Accepted { index, .. } = triage(subject, &mut self.accepted, seen.clone())? {
                return self.count_hit(index);
            }
        }
        let found = investigate_beside(subject.on(route), &seen, (&self.findings, &mut self.accepted), budget);
        self.longest_investigation = self.longest_investigation.max(budget.length() - budget.left());
        if let Some(index) = owner_once_diagnosed(subject, &mut self.accepted, &seen, &found)? {
            return self.count_hit(index);
        }
        self.file(plan, found, suspect, history, budget)
    }

    fn count_hit(&mut self, finding: usize) -> Result<()> {
        self.findings[finding].hits += 1;
        Ok(())
    }

    /// Saves a new finding, or adds to the one that it turns out to be. `suspect` is the one that it looked like.
    fn file(
        &mut self,
        plan: &Plan,
        mut found: Investigated,
        suspect: Option<usize>,
        history: History,
        budget: Budget,
    ) -> Result<()> {
        let backend = self.workers[0].as_mut();
        let same_fault = |found: &Investigated| {
            let earlier = grouping::same_fault(&self.findings, &found.diagnosis, &found.trigger());
            earlier.filter(|_| found.stopped.is_none())
        };
        if found.stopped.is_none() && same_fault(&found).is_none() {
            found.stopped = found.try_in_fresh_worker(backend, history, budget).err();
        }
        let earlier = same_fault(&found);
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
            // There was no time to tell it from the finding that it looks like.
            None if found.is_cut_short && found.diagnosis.rule.is_none() && suspect.is_some() => {
                suspect.into_iter().for_each(|suspect| self.findings[suspect].hits += 1)
            }
            None => {
                let findings = Findings { spec: &self.spec, description: backend.description(), setup: &plan.setup };
                let (saved, case) = (findings.save(&found, &plan.corpus), &found.seen.case);
                self.could_not_save = saved.is_err();
                let lost = || format!("a finding could not be saved ({case}: {})", found.diagnosis.sentence);
                self.findings.push(saved.with_context(lost)?);
            }
        }
        found.stopped.take().map_or(Ok(()), Err)
    }
}
