//! The commands around a nightly job: `campaign`, `accept`, `merge` and `report`.

use super::{output, run};
use crate::backend::{GpuChoice, Setup};
use crate::campaign::replay::Saved;
use crate::campaign::{self, Campaign, Overrides, known};
use crate::report::{Folder, Record, Shard};
use crate::text;
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::path::PathBuf;
use std::time::Duration;

/// Run a campaign file: replay the corpus, then fuzz. A campaign that was stopped goes on where it was
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  attnfuzz campaign nightly.toml\n  attnfuzz campaign nightly.toml --shard 2/8 --seed 41 --reports shards/2"
)]
pub struct RunCampaign {
    /// The campaign file
    file: PathBuf,
    /// Take only every Nth case number, from I on
    #[arg(long, value_name = "I/N", default_value = "0/1")]
    shard: Shard,
    /// In place of the file's seed, which defaults to the day's number
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// In place of the file's time budget
    #[arg(long, value_parser = text::duration)]
    time: Option<Duration>,
    /// In place of the file's interpreter
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// In place of the file's corpus
    #[arg(long, value_name = "DIR")]
    corpus: Option<PathBuf>,
    /// In place of the file's folder of reports
    #[arg(long, value_name = "DIR")]
    reports: Option<PathBuf>,
    #[command(flatten)]
    gpu: GpuChoice,
    /// Start anew, even if a stopped run could be resumed
    #[arg(long)]
    fresh: bool,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,
}

impl RunCampaign {
    pub fn run(self) -> Result<u8> {
        let overrides = Overrides {
            seed: self.seed,
            time: self.time,
            shard: self.shard,
            python: self.python,
            reports: self.reports,
            corpus: self.corpus,
        };
        let python = std::env::var_os("ATTNFUZZ_PYTHON").map_or(Setup::default().python, PathBuf::from);
        let setup = Setup { python, gpu: self.gpu, host: Some(std::env::current_exe()?), ..Setup::default() };
        let Campaign { mut plan, specs, reports, identity } = Campaign::load(&self.file, &overrides, setup)?;
        let (folder, record) = match Folder::stopped(&reports, &identity).filter(|_| !self.fresh) {
            Some((folder, record)) => {
                output::remark(&format!(
                    "resuming {} after {}",
                    folder.path.display(),
                    text::count(record.cases, "case")
                ));
                plan.seed = record.seed.unwrap_or(plan.seed);
                (folder, record)
            }
            None => {
                let record = Record {
                    campaign: Some(identity),
                    seed: Some(plan.seed),
                    shards: vec![plan.shard],
                    ..Record::new()
                };
                let folder = Folder::create(&reports, &record, plan.shard)?;
                record.save(&folder.path)?;
                (folder, record)
            }
        };
        let mut record = run::fuzz(run::start(&specs, &plan), &plan, record, &folder);
        if let Some(previous) = Folder::previous(&reports, &record) {
            campaign::compare_with_previous(&mut record, &previous);
        }
        run::finish(record, &folder, self.json)
    }
}

/// Accept findings as known, so that they no longer turn a campaign red
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  attnfuzz accept corpus/found/case.json --reason 'reported upstream; we never use a negative scale'"
)]
pub struct Accept {
    /// The findings' reproducers. Keep them under version control with the list
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Why the fault is accepted
    #[arg(long)]
    reason: String,
    /// The known-findings file
    #[arg(long, value_name = "FILE", default_value = "known.toml")]
    known: PathBuf,
    /// The name, label or glob that it is accepted for [default: the reproducer's back end]
    #[arg(long)]
    backend: Option<String>,
}

impl Accept {
    pub fn run(self) -> Result<u8> {
        for saved in self.files.iter().map(|file| Saved::load(file)).collect::<Result<Vec<_>>>()? {
            output::say(&match known::accept(&self.known, &saved, self.backend.as_deref(), &self.reason)? {
                Some(entry) => format!("Added to {}:\n{}\n ", self.known.display(), text::printable(&entry)),
                None => format!("{} lists {} already.", self.known.display(), saved.path.display()),
            });
        }
        Ok(0)
    }
}

/// Join the shards of one run, merge their duplicates, and name any shard that is missing
#[derive(clap::Args)]
#[command(after_help = "Example:\n  attnfuzz merge shards/ --reports reports/runs")]
pub struct Merge {
    /// The shards' folders, or folders that hold them
    #[arg(required = true, value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// Where to make the merged run's folder
    #[arg(long, value_name = "DIR", default_value = "reports/runs")]
    reports: PathBuf,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,
}

impl Merge {
    pub fn run(self) -> Result<u8> {
        let mut records = Vec::new();
        for given in &self.folders {
            let found = Folder::find(given);
            ensure!(!found.is_empty(), "there is no run (run.json) in {}", given.display());
            // Among others, the result of an earlier merge is not a shard.
            let loaded: Vec<_> = found.iter().map(|folder| Folder::open(folder)).try_collect()?;
            records.extend(loaded.into_iter().filter(|record| found.len() == 1 || record.shards.len() == 1));
        }
        let mut record = campaign::merge(records)?;
        if let Some(previous) = Folder::previous(&self.reports, &record) {
            campaign::compare_with_previous(&mut record, &previous);
        }
        let folder = Folder::create(&self.reports, &record, Shard::WHOLE)?;
        run::finish(record, &folder, self.json)
    }
}

/// Make a run's reports again from its folder: HTML, JSON, CSV, JUnit XML and Markdown
#[derive(clap::Args)]
pub struct Report {
    /// A run's folder, or a folder of runs to take the latest of
    #[arg(value_name = "DIR", default_value = "reports/runs")]
    folder: PathBuf,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,
}

impl Report {
    pub fn run(self) -> Result<u8> {
        let latest = Folder::find(&self.folder).pop();
        let path = latest.ok_or_else(|| anyhow::anyhow!("there is no run (run.json) in {}", self.folder.display()))?;
        let record = Folder::open(&path)?;
        let page = Folder::at(path).write_views(&record)?;
        let status = output::conclude(&record, self.json)?;
        output::remark(&format!("report: {}", page.display()));
        Ok(status)
    }
}
