//! The commands around a nightly job: `campaign`, `accept`, `merge` and `report`.

use super::{output, run};
use crate::backend::Setup;
use crate::campaign::Entrant;
use crate::report::{CLEAN, Folder, Record};
use crate::reproducer::Saved;
use crate::settings::{Campaign, Overrides};
use crate::triage::known;
use crate::{history, text};
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::path::PathBuf;

/// Run a campaign file: replay the corpus, then fuzz. A campaign that was stopped goes on where it was
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  attnfuzz campaign nightly.toml\n  attnfuzz campaign nightly.toml --shard 2/8 --seed 41 --reports shards/2"
)]
pub struct RunCampaign {
    /// The campaign file
    file: PathBuf,
    #[command(flatten)]
    overrides: Overrides,
    /// Start anew, even if a stopped run could be resumed
    #[arg(long)]
    fresh: bool,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,
}

impl RunCampaign {
    pub fn run(self) -> Result<u8> {
        let setup = Setup { host: Some(std::env::current_exe()?), ..Setup::from_environment() };
        let Campaign { plan, specs, reports, identity, work, series } =
            Campaign::load(&self.file, &self.overrides, setup)?;
        let stopped = Folder::stopped(&reports, &identity).filter(|_| !self.fresh);
        let start_anew = || {
            let record = Record { campaign: Some(identity.clone()), ..run::new_record(&plan, &work, &series) };
            Folder::create(&reports, &record).map(|folder| (folder, record))
        };
        let is_resumed = stopped.is_some();
        let (mut folder, mut record) = stopped.map_or_else(start_anew, Ok)?;
        let mut entrants = run::start(&specs, &plan);
        if is_resumed {
            entrants = entrants.into_iter().map(Entrant::loaded).collect();
            let stopped = folder.path.display().to_string();
            match first_changed(&entrants, &record) {
                None => output::remark(&format!("resuming {stopped} after {}", text::count(record.cases, "case"))),
                Some(name) => {
                    output::remark(&format!("starting anew, since {name} has changed since {stopped} was stopped"));
                    (folder, record) = start_anew()?;
                }
            }
        }
        let mut record = run::fuzz(entrants, &plan, record, &folder);
        if let Some(previous) = Folder::previous(&reports, &record) {
            history::compare_with_previous(&mut record, &previous);
        }
        run::finish(record, &folder, self.json)
    }
}

/// A back end that a stopped run has counts for, and whose code, versions or device are no longer those that it tested.
fn first_changed<'a>(entrants: &'a [Entrant], stopped: &Record) -> Option<&'a str> {
    let has_changed = |entrant: &&Entrant| {
        let old = stopped.backends.iter().find(|old| old.name == entrant.spec.name);
        let Some((old, now)) = old.zip(entrant.description()) else { return false };
        // One that did not run then has no device, and has had none of the budget.
        old.code.as_ref() != Some(&now.code) || old.versions != now.versions || old.device.as_ref() != Some(&now.device)
    };
    entrants.iter().find(has_changed).map(|entrant| entrant.spec.name.as_str())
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
        Ok(CLEAN)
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
        let mut shards = Vec::new();
        for given in &self.folders {
            let found = Folder::find(given);
            ensure!(!found.is_empty(), "there is no run (run.json) in {}", given.display());
            let loaded = found.into_iter().map(|path| Folder::open(&path).map(|record| (path, record)));
            shards.extend(history::latest_shards(loaded.try_collect()?));
        }
        let (paths, records): (Vec<PathBuf>, _) = shards.into_iter().unzip();
        let mut record = history::merge(records)?;
        record.merged =
            paths.iter().filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned())).collect();
        if let Some(previous) = Folder::previous(&self.reports, &record) {
            history::compare_with_previous(&mut record, &previous);
            if let Some(stale) = history::stale_shards(&record, &previous) {
                record.errors.push(stale);
                record.finished = false;
            }
        }
        let folder = Folder::create(&self.reports, &record)?;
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
