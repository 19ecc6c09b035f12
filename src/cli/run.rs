//! `attnfuzz run`

use super::progress::Progress;
use super::{Choice, output};
use crate::backend::{Name, Setup, Spec};
use crate::campaign::{CORPUS, Entrant, Plan};
use crate::limits::Narrowing;
use crate::report::{Folder, Record, Shard};
use crate::{backend, campaign, files, history, text};
use anyhow::Result;
use std::path::PathBuf;
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  attnfuzz run --backend 'torch-*' --time 5m
  attnfuzz run --backend my.py:attention --dtypes f16,bf16 --head-dims 64,128
  attnfuzz run --backend torch-math@old/bin/python --backend torch-math@new/bin/python
  attnfuzz run --backend flash --seed 7 --cases 30000 --shard 0/3";

/// Fuzz back ends against the float64 oracle. With none named: the built-in kernels and the installed libraries
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Run {
    #[command(flatten)]
    choice: Choice,
    /// Leave out the back ends that match this name or glob
    #[arg(long, value_name = "BACKEND")]
    except: Vec<String>,
    /// The same seed gives the same cases and findings
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// How many cases for each back end; lifts the default time
    #[arg(long, value_name = "N")]
    cases: Option<u64>,
    /// How long to search [default: 10s, and up to 45s for a named back end to reach 6,000 cases]
    #[arg(long, value_parser = text::duration)]
    time: Option<Duration>,
    /// How long to spend on shrinking and diagnosing one finding
    #[arg(long, value_name = "TIME", default_value = "90s", value_parser = text::duration)]
    shrink_time: Duration,
    /// Stop at the first finding, once it is shrunk and diagnosed
    #[arg(long)]
    fail_fast: bool,
    /// Take only every Nth case number, from I on
    #[arg(long, value_name = "I/N", default_value = "0/1")]
    shard: Shard,
    /// How many cores to use [default: all]
    #[arg(long, short, value_name = "N")]
    jobs: Option<std::num::NonZero<u16>>,
    /// Where to save reproducers
    #[arg(long, value_name = "DIR", default_value = CORPUS)]
    corpus: PathBuf,
    /// Where to make this run's folder of reports
    #[arg(long, value_name = "DIR", default_value = Folder::USUAL)]
    reports: PathBuf,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,
    /// For `attnfuzz.fuzz`: the FILE.py:FUNCTION that reproducers name in place of the calling process
    #[arg(long, hide = true)]
    caller_file: Option<String>,
    #[command(flatten)]
    narrowing: Narrowing,
}

impl Run {
    pub fn run(self) -> Result<u8> {
        let defaults = Plan::new(self.corpus);
        let is_left_to_us = self.time.is_none() && self.cases.is_none() && !self.choice.backends.is_empty();
        let plan = Plan {
            seed: self.seed,
            cases: self.cases,
            time: self.time.or(defaults.time.filter(|_| self.cases.is_none())),
            time_if_slow: is_left_to_us.then_some(Plan::TIME_IF_SLOW),
            shard: self.shard,
            fail_fast: self.fail_fast,
            narrowing: self.narrowing,
            shrink_time: self.shrink_time,
            jobs: self.jobs.map_or(defaults.jobs, |jobs| jobs.get().into()),
            setup: Setup { caller_file: self.caller_file.map(|it| Name::from(it).target), ..self.choice.setup()? },
            ..defaults
        };
        let (patterns, takes_what_is_installed) = (&self.choice.backends, self.choice.backends.is_empty());
        let work = files::digest([format!("{:?}", (patterns, &self.except, &plan.narrowing, plan.cases)).as_bytes()]);
        let interpreter = takes_what_is_installed.then_some(&plan.setup.python);
        let series =
            files::digest([format!("{:?}", (patterns, interpreter, &plan.narrowing, plan.setup.gpu)).as_bytes()]);
        let record = new_record(&plan, &work, &series);
        let mut specs = backend::except(backend::select(patterns, &plan.setup)?, &self.except);
        let has_optional = takes_what_is_installed || specs.iter().any(|spec| !spec.required);
        let previous = has_optional.then(|| Folder::previous(&self.reports, &record)).flatten();
        for name in previous.iter().flat_map(|previous| history::names_tested(previous, &self.except)) {
            if takes_what_is_installed && specs.iter().all(|spec| spec.name != name) {
                specs.extend(backend::optional_library(name));
            }
        }
        let folder = Folder::create(&self.reports, &record)?;
        let mut record = fuzz(start(&with_spare_workers(&specs, &plan), &plan), &plan, record, &folder);
        if let Some(previous) = &previous {
            history::mark_what_was_tested(&mut record, previous);
        }
        finish(record, &folder, self.json)
    }
}

pub fn new_record(plan: &Plan, work: &str, series: &str) -> Record {
    let [work, series] = [work, series].map(|name| Some(name.to_string()));
    Record { seed: Some(plan.seed), shards: vec![plan.shard], work, series, ..Record::new() }
}

/// The virtual GPU keeps one core busy, and a kernel file's worker costs next to nothing to start.
fn with_spare_workers(specs: &[Spec], plan: &Plan) -> Vec<Spec> {
    let workers = |spec: &Spec| {
        let is_virtual = !spec.is_python() && spec.gpu_choice(&plan.setup).resolve().is_ok_and(|arch| arch.is_some());
        if is_virtual { (plan.jobs / specs.len()).clamp(1, 16) } else { 1 }
    };
    specs.iter().flat_map(|spec| std::iter::repeat_n(spec.clone(), workers(spec))).collect()
}

pub fn start(specs: &[Spec], plan: &Plan) -> Vec<Entrant> {
    let names = itertools::Itertools::unique(specs.iter().map(|spec| &spec.name)).collect::<Vec<_>>();
    let names = if names.len() > 4 { text::count(names.len(), "back end") } else { text::list(names) };
    let _progress = Progress::new(format!("starting {names}"));
    Entrant::start_all(specs, &plan.setup)
}

pub fn fuzz(entrants: Vec<Entrant>, plan: &Plan, record: Record, folder: &Folder) -> Record {
    let progress = Progress::new(format!("fuzzing with seed {}", plan.seed));
    campaign::run(entrants, plan, record, &|record| {
        progress.update(record, plan);
        folder.checkpoint(record)
    })
}

/// Writes the reports and prints the summary, which must appear even if the disk is full.
pub fn finish(mut record: Record, folder: &Folder, json: bool) -> Result<u8> {
    let written = folder.save(&record).and_then(|()| folder.write_views(&record));
    record.errors.extend(written.as_ref().err().map(|error| format!("{error:#}")));
    let status = output::conclude(&record, json)?;
    if let (Ok(page), true) = (written, record.cases > 0) {
        output::remark(&format!("report: {}", page.display()));
    }
    Ok(status)
}
