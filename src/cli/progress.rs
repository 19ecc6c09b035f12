//! Live progress on standard error: a bar on a terminal, and an occasional line in a log.

use super::output;
use crate::campaign::Plan;
use crate::report::{Record, terminal};
use crate::text::count;
use indicatif::{ProgressBar, ProgressStyle};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

pub struct Progress {
    bar: ProgressBar,
    /// The findings that have been announced, and the time of the next line for a log.
    told: Mutex<(Vec<std::path::PathBuf>, f64)>,
}

impl Progress {
    pub fn new(message: String) -> Progress {
        let style = ProgressStyle::with_template("{spinner} {elapsed:>4} [{bar:24}] {wide_msg}")
            .unwrap_or(ProgressStyle::default_bar());
        let bar = ProgressBar::new(1000).with_style(style.progress_chars("=> "));
        if bar.is_hidden() {
            output::remark(&message);
        }
        bar.set_message(message);
        bar.enable_steady_tick(Duration::from_millis(120));
        Progress { bar, told: Mutex::new((Vec::new(), 5.0)) }
    }

    /// For work of unknown length. A log hears of it only if it lasts.
    pub fn without_an_end() -> Progress {
        let style = ProgressStyle::with_template("{spinner} {elapsed:>4} {wide_msg}");
        let bar = ProgressBar::no_length().with_style(style.unwrap_or(ProgressStyle::default_spinner()));
        bar.enable_steady_tick(Duration::from_millis(120));
        Progress { bar, told: Mutex::new((Vec::new(), 5.0)) }
    }

    /// `done` is the share of the work that is.
    pub fn tell(&self, done: f64, status: String) {
        self.bar.set_position((1000.0 * done) as u64);
        let (seconds, next_line) =
            (self.bar.elapsed().as_secs_f64(), &mut self.told.lock().unwrap_or_else(PoisonError::into_inner).1);
        if self.bar.is_hidden() && seconds >= *next_line {
            *next_line = seconds + seconds.min(300.0);
            output::remark(&format!("{seconds:.0} s: {status}"));
        }
        self.bar.set_message(status);
    }

    pub fn update(&self, record: &Record, plan: &Plan) {
        let running = record.backends.iter().filter(|backend| backend.error.is_none()).count() as f64;
        let by_time = plan.time.map(|time| record.search_seconds / time.as_secs_f64());
        let by_cases = plan.cases.map(|cases| (record.cases * plan.shard.count) as f64 / (cases as f64 * running));
        let if_slow = plan.time_if_slow.map_or(1.0, |time| {
            (record.search_seconds / time.as_secs_f64())
                .max(record.cases as f64 / (Plan::ENOUGH_CASES as f64 * running))
        });
        let rate = record.cases as f64 / record.search_seconds.max(0.01);
        let (cases, findings) = (count(record.cases, "case"), count(record.new_findings().count(), "finding"));
        let done = by_time.into_iter().chain(by_cases).fold(0.0, f64::max).min(if_slow);
        self.tell(done, format!("{cases}, {rate:.0} a second, {findings}"));

        let (announced, _) = &mut *self.told.lock().unwrap_or_else(PoisonError::into_inner);
        for finding in record.new_findings() {
            if !announced.contains(&finding.reproducer) {
                announced.push(finding.reproducer.clone());
                let line = format!("found {}: {}", terminal::title(finding), finding.reproducer.display());
                self.bar.suspend(|| output::remark(&line));
            }
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
