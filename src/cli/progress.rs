//! Live progress on standard error: a bar on a terminal, and a line every few seconds in a log.

use super::output;
use crate::activity;
use crate::campaign::Plan;
use crate::report::{Record, terminal};
use crate::text::count;
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(120);
const SECONDS_BETWEEN_LINES: f64 = 4.0;

pub struct Progress {
    bar: ProgressBar,
    status: Arc<Mutex<String>>,
    announced: Mutex<Vec<PathBuf>>,
    /// The thread that shows it ends when this is dropped.
    _showing: mpsc::Sender<()>,
}

/// A thread of its own shows the status, so that a long case or a long compile makes no pause.
fn show(bar: &ProgressBar, status: &Mutex<String>, ended: &mpsc::Receiver<()>) {
    let mut next_line = SECONDS_BETWEEN_LINES;
    while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
        let status = status.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let (line, seconds) = ([status].into_iter().chain(activity::current()).join("; "), bar.elapsed().as_secs_f64());
        if bar.is_hidden() && seconds >= next_line {
            next_line = seconds + SECONDS_BETWEEN_LINES;
            output::remark(&format!("{seconds:.0} s: {line}"));
        }
        bar.set_message(line);
    }
}

impl Progress {
    pub fn new(message: String) -> Progress {
        let progress = Progress::of(ProgressBar::new(1000), "{spinner} {elapsed:>4} [{bar:24}] {wide_msg}", &message);
        if progress.bar.is_hidden() {
            output::remark(&message);
        }
        progress
    }

    /// For work of unknown length. A log hears of it only if it lasts.
    pub fn without_an_end(message: &str) -> Progress {
        Progress::of(ProgressBar::no_length(), "{spinner} {elapsed:>4} {wide_msg}", message)
    }

    fn of(bar: ProgressBar, template: &str, message: &str) -> Progress {
        let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
        let (bar, status) = (bar.with_style(style.progress_chars("=> ")), Arc::new(Mutex::new(message.to_string())));
        let ((showing, ended), shown) = (mpsc::channel(), (bar.clone(), Arc::clone(&status)));
        std::thread::spawn(move || show(&shown.0, &shown.1, &ended));
        Progress { bar, status, announced: Mutex::default(), _showing: showing }
    }

    /// `done` is the share of the work that is.
    pub fn tell(&self, done: f64, status: String) {
        self.bar.set_position((1000.0 * done) as u64);
        *self.status.lock().unwrap_or_else(PoisonError::into_inner) = status;
    }

    /// For printing while the bar is shown.
    pub fn aside(&self, print: impl FnOnce()) {
        self.bar.suspend(print);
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

        let mut announced = self.announced.lock().unwrap_or_else(PoisonError::into_inner);
        for finding in record.new_findings() {
            if !announced.contains(&finding.reproducer) {
                announced.push(finding.reproducer.clone());
                let line = format!("found {}: {}", terminal::title(finding), finding.reproducer.display());
                self.aside(|| output::remark(&line));
            }
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
