//! A run's own folder: its record, kept up to date as it runs, and the reports made from it.

use super::record::LONGEST_PAUSE;
use super::{Record, Shard, html, markdown, tables};
use crate::backend::Name;
use crate::{files, text};
use anyhow::{Context, Result};
use itertools::Itertools;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const CHECKPOINT: Duration = Duration::from_secs(2);
const MOST_LOOKED_BACK: usize = 1000;
/// Holds a copy of each finding's reproducer, so that the folder is whole on another machine.
const COPIES: &str = "reproducers";

pub struct Folder {
    pub path: PathBuf,
    /// When the record was last saved, and how many findings it had.
    saved: Mutex<(Instant, usize)>,
    /// Held while the run lasts. The system lets go of it however the run ends.
    _lock: Option<File>,
}

impl Folder {
    /// Where the folders are made, unless the user names another place.
    pub const USUAL: &str = "reports/runs";

    pub fn at(path: PathBuf) -> Folder {
        Folder { path, saved: Mutex::new((Instant::now(), 0)), _lock: None }
    }

    /// `None` if a live run has it.
    fn locked(path: PathBuf) -> Option<Folder> {
        let lock = File::options().create(true).append(true).open(path.join(".lock")).ok();
        let is_taken =
            lock.as_ref().is_some_and(|lock| matches!(lock.try_lock(), Err(std::fs::TryLockError::WouldBlock)));
        (!is_taken).then(|| Folder { _lock: lock, ..Folder::at(path) })
    }

    /// A new folder in `reports`, named so that runs sort by when they started.
    pub fn make(reports: &Path, started: &str, ending: &str) -> Result<PathBuf> {
        let failed = || format!("cannot make a folder in {}; name another with --reports", reports.display());
        std::fs::create_dir_all(reports).with_context(failed)?;
        let name = format!("{}{ending}", started.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', ""));
        let mut attempt = 1;
        loop {
            let path = reports.join(if attempt == 1 { name.clone() } else { format!("{name}-{attempt:03}") });
            match std::fs::create_dir(&path) {
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => attempt += 1,
                result => return result.map(|()| path).with_context(failed),
            }
        }
    }

    /// Writes a page that is no run's into a new folder, and gives its whole path.
    pub fn of_one_page(reports: &Path, ending: &str, page: &str) -> Result<PathBuf> {
        let path = std::path::absolute(Folder::make(reports, &Record::new().started, ending)?.join("report.html"))?;
        files::write(&path, page.as_bytes()).map(|()| path)
    }

    pub fn create(reports: &Path, record: &Record) -> Result<Folder> {
        let shard = if let [shard] = record.shards[..] { shard } else { Shard::WHOLE };
        let part =
            if shard == Shard::WHOLE { String::new() } else { format!("-shard-{}-of-{}", shard.index, shard.count) };
        let folder = Folder::locked(Folder::make(reports, &record.started, &part)?);
        let folder = folder.context("another run has taken its new folder")?;
        // At once, or a run that is killed early would leave an earlier one as the latest.
        record.save(&folder.path).map(|()| folder)
    }

    /// `root` if it is a run's folder, and otherwise those under it, oldest first.
    pub fn find(root: &Path) -> Vec<PathBuf> {
        let depth = if root.join("run.json").exists() { 1 } else { 4 };
        let entries = walkdir::WalkDir::new(root).max_depth(depth).into_iter().flatten();
        let records = entries.filter(|entry| entry.file_name() == "run.json");
        let folders = records.filter_map(|entry| Some(entry.path().parent()?.to_path_buf()));
        folders.sorted_by(|a, b| a.file_name().cmp(&b.file_name())).collect()
    }

    /// A run's record. A reproducer that is not where it was found is taken from the folder's own copies.
    pub fn open(path: &Path) -> Result<Record> {
        let mut record = Record::load(path)?;
        for finding in record.findings.iter_mut().filter(|finding| !finding.reproducer.exists()) {
            let copy = path.join(COPIES).join(finding.reproducer.file_name().unwrap_or_default());
            if copy.exists() {
                finding.commands.iter_mut().for_each(|command| *command = moved_here(command, &copy));
                finding.reproducer = copy;
            }
        }
        Ok(record)
    }

    fn newest_first(reports: &Path) -> impl Iterator<Item = (PathBuf, Record)> {
        Folder::find(reports).into_iter().rev().filter_map(|path| Record::load(&path).ok().map(|record| (path, record)))
    }

    /// The latest run of a campaign, if it was stopped before its end, lately, and nothing is running it now.
    pub fn stopped(reports: &Path, identity: &str) -> Option<(Folder, Record)> {
        let (path, record) =
            Folder::newest_first(reports).find(|(_, record)| record.campaign.as_deref() == Some(identity))?;
        let since_saved = path.join("run.json").metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
        let is_recent = since_saved < LONGEST_PAUSE && !record.is_of_an_earlier_night();
        let folder = Folder::locked(path).filter(|_| !record.finished && is_recent)?;
        files::sweep(&folder.path, Duration::ZERO);
        Some((folder, record))
    }

    /// The latest finished run of the same series and the same share of its cases. Where the record has back ends
    /// already, they must have one in common.
    pub fn previous(reports: &Path, record: &Record) -> Option<Record> {
        let overlaps =
            |old: &Record| old.backends.iter().any(|old| record.backends.iter().any(|now| now.name == old.name));
        let is_whole = |record: &Record| record.shards.iter().all(|shard| shard.count == record.shards.len() as u64);
        // Records of release 0.1.0 name no series.
        let is_of_series = |old: &Record| match &old.series {
            None => old.campaign.is_some() && record.campaign.is_some(),
            series => *series == record.series,
        };
        let is_alike = |old: &Record| old.shards == record.shards || (is_whole(old) && is_whole(record));
        let mut recent = Folder::newest_first(reports).take(MOST_LOOKED_BACK).map(|(_, old)| old);
        let has_backend = |old: &Record| record.backends.is_empty() || overlaps(old);
        recent.find(|old| old.finished && is_of_series(old) && is_alike(old) && has_backend(old))
    }

    /// Saves the record if it has a new finding or has not been saved for a while.
    pub fn checkpoint(&self, record: &Record) -> Result<()> {
        let mut saved = self.saved.lock().unwrap_or_else(PoisonError::into_inner);
        if saved.0.elapsed() >= CHECKPOINT || saved.1 != record.findings.len() {
            self.save(record)?;
            *saved = (Instant::now(), record.findings.len());
        }
        Ok(())
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        for finding in &record.findings {
            let copy = self.path.join(COPIES).join(finding.reproducer.file_name().unwrap_or_default());
            if let (false, Ok(contents)) = (copy.exists(), std::fs::read(&finding.reproducer)) {
                files::write(&copy, &contents)?;
            }
        }
        record.save(&self.path)
    }

    /// Writes every report that is made from the record, and returns the path of the page.
    pub fn write_views(&self, record: &Record) -> Result<PathBuf> {
        let page = self.path.join("report.html");
        files::write(&page, html::page(record)?.as_bytes())?;
        files::write(&self.path.join("summary.md"), markdown::summary(record).as_bytes())?;
        files::write(&self.path.join("findings.csv"), &tables::findings_csv(record)?)?;
        files::write(&self.path.join("backends.csv"), &tables::backends_csv(record)?)?;
        files::write(&self.path.join("junit.xml"), tables::junit(record)?.as_bytes())?;
        Ok(page)
    }
}

/// A command from another machine, for the copy of its reproducer and without the paths that lead nowhere here.
fn moved_here(command: &str, copy: &Path) -> String {
    let words = shlex::split(command).unwrap_or_default();
    let [_, verb, _, flags @ ..] = &words[..] else { return command.to_string() };
    let is_gone = |path: &Path| path.is_absolute() && !path.exists();
    let leads_somewhere = |value: &String| {
        let Name { target, python } = Name::from(value);
        let file = target.file().map_or(Path::new(if python.is_some() { "" } else { value }), |(file, _)| file);
        !is_gone(file) && !python.as_deref().is_some_and(is_gone)
    };
    let flags = flags.chunks(2).filter(|flag| flag.iter().all(leads_somewhere)).flatten().map(text::shell_word);
    itertools::chain!([text::program(), verb.clone(), text::shell_word(files::whole_path(copy))], flags).join(" ")
}
