//! Runs saved cases again.

use super::{Findings, Investigated, Plan, investigate};
use crate::backend::{Backend, Device, GpuChoice, Setup, Site, Spec};
use crate::case::Case;
use crate::diagnose::Seen;
use crate::interrupt::{self, Interrupted};
use crate::judge::{Attempt, Subject, Verdict};
use crate::report::{BackendRecord, Finding, Record};
use crate::reproducer::Reproducer;
use anyhow::{Context, Result};
use rayon::prelude::*;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// A failure that shows one time in ten is missed by this many runs one time in a thousand.
const INTERMITTENT_RUNS: usize = 64;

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
pub(super) fn try_on_others(finding: &mut Finding, backends: Vec<(&Spec, &mut Box<dyn Backend>)>) {
    let Ok(Reproducer { case, .. }) = Reproducer::load(&finding.reproducer) else { return };
    let others = backends.into_par_iter().filter(|(spec, _)| spec.name != finding.backend);
    let verdicts: Vec<_> = others
        .filter_map(|(spec, backend)| Some((spec, on_every_route(backend.as_mut(), &case, 1).ok()?.1.verdict)))
        .collect();
    let named = |test: fn(&Verdict) -> bool| {
        verdicts.iter().filter(|(_, verdict)| test(verdict)).map(|(spec, _)| spec.name.clone()).collect()
    };
    finding.passes_on = named(|verdict| matches!(verdict, Verdict::Pass { .. }));
    finding.fails_on = named(|verdict| matches!(verdict, Verdict::Fail(_)));
}

/// A reproducer and where it lies.
pub struct Saved {
    pub path: PathBuf,
    pub reproducer: Reproducer,
}

impl Saved {
    pub fn load(path: &Path) -> Result<Saved> {
        Ok(Saved { path: path.to_path_buf(), reproducer: Reproducer::load(path)? })
    }

    /// The back end that the file names. An interpreter that the user has chosen wins over the file's.
    pub fn spec(&self, setup: &Setup) -> Result<Spec> {
        let name = self.reproducer.backend_near(&self.path);
        let name = if setup.python == Setup::default().python { &name } else { Spec::split_interpreter(&name).0 };
        let spec = Spec::parse(name).with_context(|| {
            format!("{} names a back end that is not here; choose one with --backend", self.path.display())
        })?;
        Ok(self.as_recorded(&spec))
    }

    /// What the virtual GPU saw is replayed there, unless the user says otherwise: a real one checks far less.
    pub fn as_recorded(&self, spec: &Spec) -> Spec {
        match self.reproducer.backend.device {
            Some(Device::Virtual(arch)) if self.is_for(spec) => {
                Spec { gpu: GpuChoice { arch: Some(arch), ..GpuChoice::VIRTUAL }, ..spec.clone() }
            }
            _ => spec.clone(),
        }
    }

    pub fn is_for(&self, spec: &Spec) -> bool {
        [&self.reproducer.backend.name, &self.reproducer.backend_near(&self.path)]
            .iter()
            .any(|name| Spec::split_interpreter(name).0 == spec.target)
    }

    /// The attempt on a back end and, if it failed, its route and failure.
    pub fn attempt(&self, backend: &mut dyn Backend) -> Result<(Attempt, Option<(usize, Seen)>)> {
        let intermittent = self.reproducer.finding.as_ref().is_some_and(|finding| finding.intermittent);
        let (case, routes) = (&self.reproducer.case, &backend.description().routes);
        // Its own route goes first, since another may fail for another reason.
        let own = routes.iter().position(|route| Some(&route.name) == self.reproducer.backend.route.as_ref());
        let on_own = own.map(|route| anyhow::Ok((route, Subject::new(backend, route).attempt(case)?))).transpose()?;
        let (route, attempt) = match on_own.filter(|(_, attempt)| attempt.verdict.failure().is_some()) {
            Some(failed) => failed,
            None => on_every_route(backend, case, if intermittent { INTERMITTENT_RUNS } else { 1 })?,
        };
        let admitted = backend.description().routes[route].limits.admit(&self.reproducer.case).ok();
        let failure = admitted.and_then(|case| Seen::new(&case, attempt.clone())).map(|seen| (route, seen));
        Ok((attempt, failure))
    }

    /// The file's own diagnosis, if the failure is still the one that it describes.
    fn recalled(&self, backend: &mut dyn Backend, spec: &Spec, route: usize, seen: &Seen) -> Option<Investigated> {
        let saved = self.reproducer.finding.as_ref().filter(|saved| !saved.diagnosis.conditions.is_empty())?;
        let first_line = |message: &str| message.lines().next().map(String::from);
        // A rule that was found beside another does not explain the case alone, but the same wrong value does.
        let is_unchanged = first_line(&saved.message) == first_line(&seen.failure.message);
        let holds = self.is_for(spec)
            && match saved.diagnosis.rule {
                Some(rule) => is_unchanged || seen.explained_by(&Subject::new(backend, route), &[rule]).is_some(),
                None => is_unchanged || saved.intermittent,
            };
        let kind = if saved.intermittent { saved.kind } else { seen.failure.symptom.kind };
        holds.then(|| Investigated {
            route,
            seen: seen.clone(),
            kind,
            intermittent: saved.intermittent,
            diagnosis: saved.diagnosis.clone(),
            site: Site::default(),
            stopped: None,
        })
    }

    /// Runs the file on one back end. A finding speaks of the file's own case, not of a smaller one.
    pub fn replay(&self, backend: &mut dyn Backend, spec: &Spec, setup: &Setup) -> Result<(Attempt, Option<Finding>)> {
        let (attempt, failure) = self.attempt(backend)?;
        let Some((route, seen)) = failure else { return Ok((attempt, None)) };
        let found = self
            .recalled(backend, spec, route, &seen)
            .unwrap_or_else(|| investigate(backend, route, &seen, Plan::SHRINK_TIME));
        let site = Subject::new(backend, route).look_inside(&seen.case, &seen.failure)?.site;
        let findings = Findings { spec, description: backend.description(), setup };
        let finding = Finding {
            triggers: vec![found.trigger()],
            ..findings.finding(&Investigated { seen, site, ..found }, self.path.clone(), !self.is_for(spec))
        };
        Ok((attempt, Some(finding)))
    }

    /// Whether a failure without an output still gives the message that the file records.
    pub(super) fn has_message_like(&self, finding: &Finding) -> bool {
        let gist = crate::text::gist;
        self.reproducer
            .finding
            .as_ref()
            .is_none_or(|saved| saved.worst.is_some() || gist(&saved.message) == gist(&finding.message))
    }

    /// One line that says what happened, and whether the file expects it.
    fn outcome(&self, spec: &Spec, attempt: &Attempt) -> String {
        let meant_to_fail = self.is_for(spec) && self.reproducer.finding.is_some();
        let (name, path) = (&spec.name, self.path.display());
        match (&attempt.verdict, meant_to_fail) {
            (Verdict::Fail(_), true) => format!("{path}: fails on {name}, as recorded"),
            (Verdict::Fail(_), false) => format!("{path}: FAILS on {name}"),
            (Verdict::Pass { .. }, true) => format!("{path}: passes on {name}, where it used to fail"),
            (Verdict::Pass { .. }, false) => format!("{path}: passes on {name}"),
            (Verdict::Inconclusive, _) => format!("{path}: inconclusive on {name}"),
            (Verdict::Skipped(reason), _) => format!("{path}: skipped on {name}: {reason}"),
        }
    }
}

/// Replays each file on the `chosen` back ends or, with none, on the one that it names.
pub fn replay(paths: &[PathBuf], chosen: &[Spec], setup: &Setup, report: &mut dyn FnMut(String)) -> Record {
    let (mut record, start) = (Record::new(), Instant::now());
    let mut backends: Vec<Option<Box<dyn Backend>>> = Vec::new();
    let mut keys = Vec::new();
    for path in paths.iter().take_while(|_| !interrupt::requested()) {
        let loaded = Saved::load(path).and_then(|saved| {
            Ok((
                if chosen.is_empty() {
                    vec![saved.spec(setup)?]
                } else {
                    chosen.iter().map(|spec| saved.as_recorded(spec)).collect()
                },
                saved,
            ))
        });
        let Ok((specs, saved)) = loaded.map_err(|error| record.errors.push(format!("{error:#}"))) else { continue };
        for spec in specs {
            // Two files may name one back end on different devices.
            let key = (spec.name.clone(), spec.gpu_choice(setup).resolve().ok());
            let index = keys.iter().position(|known| *known == key).unwrap_or_else(|| {
                keys.push(key);
                let mut new =
                    BackendRecord { name: spec.name.clone(), required: spec.required, ..BackendRecord::default() };
                backends.push(spec.start(setup).map_err(|error| new.error = Some(format!("{error:#}"))).ok());
                backends.last().into_iter().flatten().for_each(|backend| new.describe(backend.description()));
                record.backends.push(new);
                backends.len() - 1
            });
            let Some(backend) = &mut backends[index] else {
                report(format!("{}: not run, since {} is not available", path.display(), spec.name));
                continue;
            };
            match saved.replay(backend.as_mut(), &spec, setup) {
                Ok((attempt, finding)) => {
                    report(saved.outcome(&spec, &attempt));
                    record.backends[index].count(&attempt, &[]);
                    record.findings.extend(finding);
                }
                Err(error) if error.is::<Interrupted>() => {}
                Err(error) => (record.backends[index].error, backends[index]) = (Some(format!("{error:#}")), None),
            }
        }
    }
    record.cases = record.backends.iter().map(BackendRecord::cases).sum();
    (record.seconds, record.finished) = (start.elapsed().as_secs_f64(), !interrupt::requested());
    record
}
