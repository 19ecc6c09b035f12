//! A run's own folder: its record, kept up to date as it runs, and the reports made from it.

use super::{Record, Shard};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const CHECKPOINT: Duration = Duration::from_secs(2);

pub struct Folder {
    pub path: PathBuf,
    /// When the record was last saved, and how many findings it had.
    saved: Mutex<(Instant, usize)>,
}

impl Folder {
    pub fn at(path: PathBuf) -> Folder {
        Folder { path, saved: Mutex::new((Instant::now(), 0)) }
    }

    /// A new folder in `reports`, named so that runs sort by when they started.
    pub fn create(reports: &Path, record: &Record, shard: Shard) -> Result<Folder> {
        let failed = || format!("cannot make a folder in {}; name another with --reports", reports.display());
        std::fs::create_dir_all(reports).with_context(failed)?;
        let part =
            if shard == Shard::WHOLE { String::new() } else { format!("-shard-{}-of-{}", shard.index, shard.count) };
        let name = format!("{}{part}", record.started.replace(':', ""));
        let mut attempt = 1;
        loop {
            let path = reports.join(if attempt == 1 { name.clone() } else { format!("{name}-{attempt}") });
            match std::fs::create_dir(&path) {
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => attempt += 1,
                result => return result.map(|()| Folder::at(path)).with_context(failed),
            }
        }
    }

    /// Saves the record if it has a new finding or has not been saved for a while.
    pub fn checkpoint(&self, record: &Record) -> Result<()> {
        let mut saved = self.saved.lock().unwrap_or_else(PoisonError::into_inner);
        if saved.0.elapsed() >= CHECKPOINT || saved.1 != record.findings.len() {
            record.save(&self.path)?;
            *saved = (Instant::now(), record.findings.len());
        }
        Ok(())
    }

    /// Writes every report, and returns the path of the page.
    pub fn write_reports(&self, record: &Record) -> Result<PathBuf> {
        record.save(&self.path)?;
        Ok(self.path.join("report.html"))
    }
}
