//! Runs saved cases again.

use crate::backend::{Backend, Kind, Setup, Spec};
use crate::case::Case;
use crate::interrupt;
use crate::judge::{Attempt, FailedCase, Subject, Verdict};
use crate::options::Feature;
use crate::report::{BackendRecord, Finding, Record};
use crate::reproducer::{Reproducer, Saved};
use crate::text::first_line;
use crate::triage::known::Entry;
use crate::triage::{Findings, Investigated, SHRINK_TIME, condition, investigate};
use anyhow::{Context, Result, bail};
use rayon::prelude::*;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// Runs a case on each route that takes it, and gives the worst attempt with its route.
pub fn on_every_route(backend: &mut dyn Backend, case: &Case, runs: usize) -> Result<(usize, Attempt)> {
    let rank = |attempt: &Attempt| match attempt.verdict {
        Verdict::Skipped(_) => 0.0,
        Verdict::Inconclusive => 1.0,
        Verdict::Pass { nearness } => 2.0 + nearness,
        Verdict::Fail(_) => f64::INFINITY,
    };
    let mut worst: Option<(usize, Attempt)> = None;
    for (_, route) in itertools::iproduct!(0..runs, 0..backend.description().routes.len()) {
        let attempt = Subject::new(backend, route).attempt(case)?;
        if attempt.verdict.failure().is_some() {
            return Ok((route, attempt));
        }
        worst = worst.filter(|(_, worst)| rank(worst) >= rank(&attempt)).or(Some((route, attempt)));
    }
    worst.context("it has no routes")
}

/// Notes which of the other back ends pass a finding's case, and which fail it too.
pub fn try_on_others(finding: &mut Finding, backends: Vec<(&Spec, &mut Box<dyn Backend>)>) {
    let Ok(Reproducer { case, .. }) = Reproducer::load(&finding.reproducer) else { return };
    let others = backends.into_par_iter().filter(|(spec, _)| spec.name != finding.backend);
    let verdicts = others.filter_map(|(spec, it)| Some((spec, on_every_route(it.as_mut(), &case, 1).ok()?.1.verdict)));
    let verdicts: Vec<_> = verdicts.collect();
    let named = |test: fn(&Verdict) -> bool| verdicts.iter().filter(move |it| test(&it.1)).map(|it| it.0.name.clone());
    finding.passes_on = named(|verdict| matches!(verdict, Verdict::Pass { .. })).collect();
    finding.fails_on = named(|verdict| matches!(verdict, Verdict::Fail(_))).collect();
}

/// A saved case that fails.
pub struct Replayed {
    pub route: usize,
    pub seen: FailedCase,
    pub finding: Finding,
}

impl Saved {
    /// Whether the file still fails for the reason that its entry accepts.
    pub fn fails_as_accepted(&self, entry: &Entry, Replayed { finding, seen, .. }: &Replayed) -> bool {
        self.finding().is_none_or(|old| old.kind == finding.kind && old.diagnosis.rule == finding.diagnosis.rule)
            && self.has_message_like(&finding.message)
            && (entry.any_failure || self.has_values_like(seen))
            // A later release may name the option that a failure goes with, where an earlier one named none.
            && (entry.cause == finding.cause || (entry.cause.is_none() && finding.diagnosis.rule.is_none()))
            && entry.when.as_ref().is_none_or(|when| condition::holds(when, seen))
    }

    /// The attempt on a back end and, if it failed, its route and failure.
    pub fn attempt(&self, backend: &mut dyn Backend) -> Result<(Attempt, Option<(usize, FailedCase)>)> {
        let runs = self.finding().filter(|finding| finding.intermittent).map_or(1, |it| it.diagnosis.runs_to_see_it());
        if Feature::EarlierCall.is_in(&self.reproducer.case) {
            // Its own earlier calls must be the only ones.
            backend.forget();
        }
        let (case, routes) = (&self.reproducer.case, &backend.description().routes);
        // Its own route goes first, since another may fail for another reason.
        let own = routes.iter().position(|route| Some(&route.name) == self.reproducer.backend.route.as_ref());
        let on_own = own.map(|route| anyhow::Ok((route, Subject::new(backend, route).attempt(case)?))).transpose()?;
        let (route, mut attempt) = match on_own.filter(|(_, attempt)| attempt.verdict.failure().is_some()) {
            Some(failed) => failed,
            None => on_every_route(backend, case, runs)?,
        };
        // It takes no telling values to see that a crash or a NaN has gone.
        if attempt.verdict == Verdict::Inconclusive && self.finding().is_some_and(|saved| saved.kind != Kind::Mismatch)
        {
            attempt.verdict = Verdict::Pass { nearness: 0.0 };
        }
        let admitted = backend.description().routes[route].limits.admit(&self.reproducer.case).ok();
        let failure = admitted.and_then(|case| FailedCase::new(&case, attempt.clone())).map(|seen| (route, seen));
        Ok((attempt, failure))
    }

    /// The file's own diagnosis, if the failure is still the one that it describes.
    fn recalled(&self, subject: &Subject, spec: &Spec, seen: &FailedCase) -> Option<Investigated> {
        let saved = self.finding().filter(|saved| !saved.diagnosis.conditions.is_empty())?;
        // A rule that was found beside another does not explain the case alone, but the same wrong value does.
        let is_unchanged = first_line(&saved.message) == first_line(&seen.failure.message);
        let is_explained = |rule| seen.explained_by(subject, &[rule]).is_some();
        let holds =
            self.is_for(spec) && (is_unchanged || saved.diagnosis.rule.map_or(saved.intermittent, is_explained));
        let kind = if saved.intermittent || saved.diagnosis.needs_earlier_calls {
            saved.kind
        } else {
            seen.failure.symptom.kind
        };
        let (intermittent, diagnosis) = (saved.intermittent, saved.diagnosis.clone());
        holds.then(|| Investigated { kind, intermittent, diagnosis, ..Investigated::new(subject.index(), seen) })
    }

    /// Runs the file on one back end. A finding speaks of the file's own case, not of a smaller one.
    pub fn replay(&self, backend: &mut dyn Backend, spec: &Spec, setup: &Setup) -> Result<(Attempt, Option<Replayed>)> {
        let (attempt, failure) = self.attempt(backend)?;
        let Some((route, seen)) = failure else { return Ok((attempt, None)) };
        let found = self.recalled(&Subject::new(backend, route), spec, &seen);
        let found = found.unwrap_or_else(|| investigate(backend, route, &seen, SHRINK_TIME));
        let site = Subject::new(backend, route).look_inside(&seen.case, &seen.failure)?.site;
        let (triggers, own) = (vec![found.trigger()], Investigated { seen: seen.clone(), site, ..found });
        let findings = Findings { spec, description: backend.description(), setup };
        let finding = Finding { triggers, ..findings.finding(&own, self.path.clone(), !self.is_for(spec)) };
        Ok((attempt, Some(Replayed { route, seen, finding })))
    }

    pub fn outcome_on(spec: &Spec, attempt: &Attempt) -> String {
        let name = &spec.name;
        match &attempt.verdict {
            Verdict::Fail(_) => format!("FAILS on {name}"),
            Verdict::Pass { .. } => format!("passes on {name}"),
            Verdict::Inconclusive => format!("inconclusive on {name}"),
            Verdict::Skipped(reason) => format!("skipped on {name}: {reason}"),
        }
    }

    /// One line that says what happened, and whether the file expects it.
    fn outcome(&self, spec: &Spec, attempt: &Attempt) -> String {
        let (name, path) = (&spec.name, self.path.display());
        match (&attempt.verdict, self.is_for(spec) && self.reproducer.finding.is_some()) {
            (Verdict::Fail(_), true) => format!("{path}: fails on {name}, as recorded"),
            (Verdict::Pass { .. }, true) => format!("{path}: passes on {name}, where it used to fail"),
            _ => format!("{path}: {}", Saved::outcome_on(spec, attempt)),
        }
    }
}

/// The back ends that a replay has started, in the order of its record's.
struct Replay<'a> {
    setup: &'a Setup,
    record: Record,
    /// Two files may name one back end on different devices. It is `None` if it cannot run.
    backends: Vec<(Spec, Option<Box<dyn Backend>>)>,
    report: &'a mut dyn FnMut(String),
}

/// Replays each file on the `chosen` back ends or, with none, on the one that it names.
pub fn replay(paths: &[PathBuf], chosen: &[Spec], setup: &Setup, report: &mut dyn FnMut(String)) -> Record {
    let (mut replay, start) = (Replay { setup, record: Record::new(), backends: Vec::new(), report }, Instant::now());
    for path in paths.iter().take_while(|_| !interrupt::requested()) {
        if let Err(error) = replay.file(path, chosen) {
            replay.record.errors.push(format!("{error:#}"));
        }
    }
    let mut record = replay.record;
    record.cases = record.backends.iter().map(BackendRecord::cases).sum();
    (record.seconds, record.finished) = (start.elapsed().as_secs_f64(), !interrupt::requested());
    record
}

impl Replay<'_> {
    fn file(&mut self, path: &Path, chosen: &[Spec]) -> Result<()> {
        let saved = Saved::load(path)?;
        let specs = match chosen {
            [] => vec![saved.spec(self.setup, "replay")?],
            _ => chosen.iter().map(|spec| saved.as_recorded(spec)).collect(),
        };
        let (mut is_judged, mut outcome) = (false, None);
        for spec in &specs {
            let Some(attempt) = self.case(&saved, spec) else { continue };
            is_judged |= matches!(attempt.verdict, Verdict::Pass { .. } | Verdict::Fail(_));
            outcome = Some(Saved::outcome_on(spec, &attempt));
        }
        // Where no back end ran at all, its own error says why.
        match outcome {
            Some(outcome) if !is_judged => bail!("{} could not be replayed ({outcome})", path.display()),
            _ => Ok(()),
        }
    }

    fn index_of(&mut self, spec: &Spec) -> usize {
        let device = |spec: &Spec| spec.gpu_choice(self.setup).resolve().ok();
        let is_same = |known: &Spec| known == spec || (known.name == spec.name && device(known) == device(spec));
        self.backends.iter().position(|(known, _)| is_same(known)).unwrap_or_else(|| {
            let mut record = BackendRecord::of(spec);
            let backend = spec.start(self.setup).inspect_err(|error| record.fail(error)).ok();
            backend.iter().for_each(|backend| record.describe(backend.description()));
            self.record.backends.push(record);
            self.backends.push((spec.clone(), backend));
            self.backends.len() - 1
        })
    }

    fn case(&mut self, saved: &Saved, spec: &Spec) -> Option<Attempt> {
        let index = self.index_of(spec);
        let (record, backend) = (&mut self.record.backends[index], &mut self.backends[index].1);
        let Some(running) = backend else {
            (self.report)(format!("{}: not run, since {} is not available", saved.path.display(), spec.name));
            return None;
        };
        let replayed = saved.replay(running.as_mut(), spec, self.setup).inspect_err(|error| record.fail(error));
        let (attempt, replayed) = replayed.map_err(|_| *backend = None).ok()?;
        (self.report)(saved.outcome(spec, &attempt));
        record.count(&attempt, &[]);
        self.record.findings.extend(replayed.map(|replayed| replayed.finding));
        Some(attempt)
    }
}
