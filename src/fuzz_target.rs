//! What `cargo fuzz run differential` does with each input.

use crate::backend::cuda::BUILT_IN;
use crate::backend::{Absent, Backend, DeviceKind, GpuChoice, Setup, Spec};
use crate::budget::Budget;
use crate::campaign::CORPUS;
use crate::case::mix;
use crate::dice::{Dice, Stream};
use crate::judge::{FailedCase, Subject, Trial};
use crate::oracle::Reference;
use crate::replay::{Replayed, try_on_others};
use crate::report::{BackendRecord, Finding, INCOMPLETE, terminal};
use crate::reproducer::Saved;
use crate::triage::known::{self, Entry};
use crate::triage::{
    Accepted, Findings, Investigated, SHRINK_TIME, Triage, investigate_beside, owner_once_diagnosed, triage,
};
use crate::{backend, generate};
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use std::path::PathBuf;
use std::time::{Duration, Instant};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The size of the coverage map.
pub const EDGES: usize = vgpu::EDGES;

/// A back end's share of judged cases is looked at after this many, and counted anew after that many.
const FIRST_TALLY: u64 = 256;
const LONGEST_TALLY: u64 = 8192;

pub struct Differential {
    backends: Vec<(Spec, Box<dyn Backend>)>,
    /// Every back end's every route, as indices.
    routes: Vec<(usize, usize)>,
    setup: Setup,
    corpus: PathBuf,
    /// For each back end, the faults that are not to stop the search.
    accepted: Vec<Vec<Accepted>>,
    /// For each back end, of the cases that it has been sent lately.
    tallies: Vec<BackendRecord>,
    /// The branches that the kernels took for the latest input, with their counts.
    edges: Vec<(u16, u8)>,
    start: Instant,
    /// The time from the start to the latest failure.
    searched: Duration,
}

/// The entries for this back end whose reproducers still fail as they were accepted.
fn accepted_faults(known: &[Entry], spec: &Spec, backend: &mut dyn Backend, setup: &Setup) -> Result<Vec<Accepted>> {
    let mut accepted = Vec::new();
    for entry in known.iter().filter(|entry| entry.is_about(spec)) {
        let description = backend.description();
        if !entry.is_for_machine(&description.device) || !entry.covers(&description.versions) {
            continue;
        }
        let saved = Saved::load(&entry.reproducer)?;
        let replayed = saved.replay(backend, spec, setup)?.1.filter(|it| saved.fails_as_accepted(entry, it));
        if let Some(Replayed { route, seen, mut finding }) = replayed {
            finding.condition = entry.when.clone();
            let subject = Subject::new(backend, route);
            accepted.push(Accepted::new(accepted.len(), finding, &subject, seen, entry.any_failure));
        }
    }
    Ok(accepted)
}

impl Differential {
    /// With no pattern, the built-in kernels. The same bytes give the same case only with the same back ends.
    /// The faults in the file that `ATTNFUZZ_KNOWN` names are accepted.
    pub fn new(patterns: &[String], setup: Setup, corpus: PathBuf) -> Result<Differential> {
        let setup = Setup { steered: true, ..setup };
        let built_in = BUILT_IN.map(|kernel| kernel.name.to_string());
        let known = variable("ATTNFUZZ_KNOWN").map_or(Ok(Vec::new()), |path| known::load(path.as_ref()))?;
        let mut backends = Vec::new();
        for spec in backend::select(if patterns.is_empty() { &built_in } else { patterns }, &setup)? {
            match spec.start(&setup).with_context(|| format!("back end `{}`", spec.name)) {
                Ok(backend) => backends.push((spec, backend)),
                Err(error) if spec.required || !error.is::<Absent>() => return Err(error),
                Err(error) => eprintln!("attnfuzz: not run: {error:#}"),
            }
        }
        ensure!(!backends.is_empty(), "none of the back ends could start");
        let accept =
            |(spec, backend): &mut (Spec, Box<dyn Backend>)| accepted_faults(&known, spec, backend.as_mut(), &setup);
        let accepted = backends.iter_mut().map(accept).collect::<Result<_>>()?;
        let counts = backends.iter().map(|(_, backend)| backend.description().routes.len());
        let routes =
            counts.enumerate().flat_map(|(index, count)| (0..count).map(move |route| (index, route))).collect();
        let tallies = backends.iter().map(|(spec, _)| BackendRecord::of(spec)).collect();
        let (edges, start) = (Vec::new(), Instant::now());
        Ok(Differential { tallies, accepted, backends, routes, setup, corpus, edges, start, searched: Duration::ZERO })
    }

    pub fn backends_in_environment() -> Vec<String> {
        variable("ATTNFUZZ_BACKEND").iter().flat_map(|list| list.split(',')).map(|name| name.trim().into()).collect()
    }

    /// For the fuzz target: `ATTNFUZZ_BACKEND` (a comma-separated list), `ATTNFUZZ_PYTHON`, `ATTNFUZZ_CORPUS`,
    /// `ATTNFUZZ_DEVICE` and `ATTNFUZZ_ARCH`.
    pub fn from_environment() -> Result<Differential> {
        let patterns = Differential::backends_in_environment();
        let device = variable("ATTNFUZZ_DEVICE").map(|device| DeviceKind::from_str(&device, true)).transpose();
        let arch = variable("ATTNFUZZ_ARCH").map(|arch| arch.parse()).transpose();
        let gpu = GpuChoice {
            device: device.map_err(|_| anyhow!("ATTNFUZZ_DEVICE must be auto, gpu or virtual"))?.unwrap_or_default(),
            arch: arch.map_err(|why| anyhow!("ATTNFUZZ_ARCH: {why}"))?,
        };
        let corpus = variable("ATTNFUZZ_CORPUS").unwrap_or(CORPUS.to_string());
        let differential = Differential::new(&patterns, Setup { gpu, ..Setup::from_environment() }, corpus.into())?;
        for (spec, backend) in &differential.backends {
            let device = &backend.description().device;
            eprintln!("attnfuzz: {}: {device}{}", spec.name, if device.is_virtual() { ", with coverage" } else { "" });
        }
        Ok(differential)
    }

    /// Draws a case for one route and sends it to every back end that takes it. A failure is shrunk and saved.
    pub fn test(&mut self, bytes: &[u8]) -> Result<Option<Finding>> {
        // libFuzzer starts with a few bytes and is slow to add more, while the options come after some twenty.
        let hash = bytes.iter().fold(0, |hash, &byte| mix(hash ^ u64::from(byte)));
        let bytes = [bytes, &Stream::FuzzerTail.bytes(hash, 0)].concat();
        let mut dice = Dice::new(&bytes);
        let (owner, own_route) = dice.pick(&self.routes);
        let mut quick = self.backends[owner].1.description().routes[own_route].clone();
        quick.search.quick = true;
        let drawn = generate::from_bytes(&mut dice, &quick);
        // Storage differs between routes, but the right answer does not.
        let reference = Reference::new(&drawn);
        let mut failures = Vec::new();
        self.edges.clear();
        for (index, (_, backend)) in self.backends.iter_mut().enumerate() {
            let routes = &backend.description().routes;
            let mut turns = (0..routes.len()).map(|turn| (own_route + turn) % routes.len());
            let taker = turns.find_map(|route| Some((route, routes[route].limits.admit(&drawn).ok()?)));
            let Some((route, case)) = taker else { continue };
            let own = routes[route].clone();
            // Experiments on an accepted fault leave their branches behind.
            backend.inside().into_iter().for_each(|inside| inside.edges.clear());
            let attempt = Trial::new(&case, &own, route).judge(&case, &own, Some(&reference), |call| {
                let outcome = backend.run(call);
                self.edges.extend(backend.inside().into_iter().flat_map(|inside| inside.edges.drain(..)));
                outcome
            })?;
            self.tallies[index].count(&attempt, &[]);
            failures.extend(FailedCase::new(&case, attempt).map(|seen| (index, route, seen)));
        }
        self.searched = self.start.elapsed();
        for (index, route, seen) in failures {
            if let Some(found) = self.investigate_if_new(index, route, seen)? {
                let (spec, backend) = &self.backends[index];
                let findings = Findings { spec, description: backend.description(), setup: &self.setup };
                let mut finding = findings.save(&found, &self.corpus)?;
                try_on_others(&mut finding, self.backends.iter_mut().map(|(spec, it)| (&*spec, it)).collect());
                return Ok(Some(finding));
            }
        }
        self.check_tallies().map(|()| None)
    }

    fn investigate_if_new(&mut self, index: usize, route: usize, seen: FailedCase) -> Result<Option<Investigated>> {
        let (budget, accepted) = (Budget::from_now(SHRINK_TIME), &mut self.accepted[index]);
        let subject = &mut Subject::new(self.backends[index].1.as_mut(), route);
        let seen = seen.plainest(subject)?;
        let seen = match triage(subject, accepted, seen)? {
            Triage::New(seen) => *seen,
            Triage::Accepted { is_by_rule, .. } => {
                self.tallies[index].excused += u64::from(!is_by_rule);
                return Ok(None);
            }
        };
        let found = investigate_beside(subject.on(route), &seen, (&[], accepted), budget);
        Ok(owner_once_diagnosed(subject, accepted, &seen, &found)?.is_none().then_some(found))
    }

    /// libFuzzer ends without asking us, so a back end that judges too little must be caught on the way.
    fn check_tallies(&mut self) -> Result<()> {
        for tally in self.tallies.iter_mut().filter(|tally| tally.cases().is_multiple_of(FIRST_TALLY)) {
            // Coverage may lead the fuzzer to inconclusive cases for a while, but never to skipped ones.
            let is_stuck = tally.cases() >= LONGEST_TALLY && tally.judged() == 0;
            let is_judging = 2 * tally.skipped <= tally.cases() && !is_stuck;
            ensure!(is_judging, "back end `{}`: {}", tally.name, tally.shortfall());
            if tally.cases() >= LONGEST_TALLY {
                if let Some(problem) = tally.spoilt_by_accepted_faults() {
                    bail!("back end `{}`: {problem}", tally.name);
                }
                *tally = BackendRecord { name: std::mem::take(&mut tally.name), ..BackendRecord::default() };
            }
        }
        Ok(())
    }

    /// The whole fuzz target, which gives the edges that were taken. It aborts on a finding, which is how libFuzzer is told to keep the input and stop.
    pub fn fuzz<'a>(session: &'a mut Option<Differential>, bytes: &[u8]) -> &'a [(u16, u8)] {
        let mut attempt = || match session {
            Some(session) => session.test(bytes),
            None => session.insert(Differential::from_environment()?).test(bytes),
        };
        match attempt() {
            Ok(None) => session.as_ref().map_or(&[], |session| &session.edges),
            Ok(Some(finding)) => {
                let searched = session.as_ref().map_or(0.0, |session| session.searched.as_secs_f64());
                eprintln!("\nattnfuzz: found after {searched:.2} s\n\n{}\n", terminal::finding(&finding));
                std::process::abort();
            }
            Err(error) => {
                eprintln!("error: {error:#}");
                std::process::exit(INCOMPLETE.into());
            }
        }
    }
}
