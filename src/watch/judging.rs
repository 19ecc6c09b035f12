//! Judges a model's calls as they come, and keeps next to nothing of them in memory.

use super::{Call, Kept, Loaded, Outcome, RECORD, Site, Watched, kept_file};
use crate::backend::Kind;
use crate::capture::{Capture, NonFiniteInput};
use crate::case::{Case, Dtype, RowIndex, Tensor};
use crate::diagnose::{Diagnosis, Examiner, Judgement};
use crate::judge::Failure;
use crate::limits::{EmptyRows, Promises};
use crate::oracle::Reference;
use crate::report::{Finding, Folder, Record};
use crate::{files, text};
use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Deserialize;
use std::path::{Path, PathBuf};

/// A fault usually spoils hundreds of calls, and a diagnosis costs as much as a hundred verdicts.
const MOST_DIAGNOSES: usize = 12;
const MOST_REMARKS: usize = 32;
const MISLED: &str = "The kernel computed what it was given: its arguments are not what the model means.";

/// What comes with one call. Its first buffer is the call as the model means it. There is a second, the call as the
/// kernel was given it, where that is known to be another problem.
#[derive(Deserialize)]
pub struct Sent {
    step: usize,
    #[serde(flatten)]
    site: Site,
    tokens: Option<String>,
    /// Those of `check`.
    flags: Vec<String>,
    /// With no buffer, why it cannot be judged. Otherwise, how far its meaning is known.
    remark: Option<String>,
}

pub struct Judge {
    pub watched: Watched,
    promises: Promises,
    /// What `check` needs to be given for the same promises.
    flags: Vec<String>,
    /// Holds the kept files, while they take no more than `room`.
    scratch: PathBuf,
    room: u64,
    reports: PathBuf,
    folder: Option<PathBuf>,
    diagnoses: usize,
}

enum Verdict {
    Right,
    Inconclusive(String),
    NotJudged(String),
    Wrong(Box<Finding>),
}

impl Judge {
    pub fn new(promises: Promises, flags: Vec<String>, scratch: PathBuf, room: u64, reports: PathBuf) -> Judge {
        let watched = Watched { started: Record::new().started, ..Watched::default() };
        Judge { watched, promises, flags, scratch, room, reports, folder: None, diagnoses: 0 }
    }

    pub fn take(&mut self, sent: Sent, buffers: &[Vec<u8>]) -> Result<()> {
        let sites = &mut self.watched.sites;
        let site = sites.iter().position(|site| *site == sent.site).unwrap_or(sites.len());
        sites.extend((site == sites.len()).then(|| sent.site.clone()));
        let mut call = Call { step: sent.step, site, outcome: Outcome::NotJudged, finding: None };
        sent.remark.iter().for_each(|remark| self.remark(remark.clone()));
        if let Some(meant) = buffers.first() {
            let file = self.file_for(&sent, meant.len() as u64);
            std::fs::write(&file, meant).with_context(|| format!("cannot write {}", file.display()))?;
            call.outcome = match self.verdict(&file, buffers.get(1), &sent.flags)? {
                Verdict::Right => Outcome::Right,
                Verdict::Inconclusive(why) => {
                    self.remark(format!("inconclusive: {why}"));
                    Outcome::Inconclusive
                }
                Verdict::NotJudged(why) => {
                    self.remark(format!("not judged: {why}"));
                    Outcome::NotJudged
                }
                Verdict::Wrong(finding) => {
                    call.finding = self.file_finding(*finding, &call, &sent, meant)?;
                    Outcome::Wrong
                }
            };
        }
        self.watched.calls.push(call);
        Ok(())
    }

    fn remark(&mut self, remark: String) {
        let remarks = &mut self.watched.remarks;
        let has_room = remarks.len() < MOST_REMARKS || remarks.contains_key(&remark);
        *remarks.entry(if has_room { remark } else { "other remarks".to_string() }).or_default() += 1;
    }

    fn file_for(&mut self, sent: &Sent, size: u64) -> PathBuf {
        let number = self.watched.calls.len();
        if self.watched.kept.len() < number || size > self.room {
            return self.scratch.join("latest.safetensors");
        }
        self.room -= size;
        self.watched.kept.push(Kept { flags: sent.flags.clone(), tokens: sent.tokens.clone() });
        kept_file(&self.scratch, number)
    }

    fn verdict(&self, file: &Path, given: Option<&Vec<u8>>, flags: &[String]) -> Result<Verdict> {
        let loaded = match Loaded::read(file, flags) {
            Ok(loaded) => loaded,
            Err(error) if error.is::<NonFiniteInput>() => {
                let (kind, detail) = (Kind::NonFinite, format!("The input {error}."));
                let diagnosis = Diagnosis { sentence: detail.clone(), ..Diagnosis::default() };
                return Ok(Verdict::Wrong(Finding { kind, detail, diagnosis, ..Finding::default() }.into()));
            }
            Err(error) => return Ok(Verdict::NotJudged(format!("{error:#}"))),
        };
        let mut misled = None;
        if let Some(bytes) = given {
            let file = self.scratch.join("given.safetensors");
            std::fs::write(&file, bytes)?;
            misled = Loaded::read(&file, flags).ok().and_then(|given| self.misled(&loaded, &given.capture.case));
        }
        Ok(match misled.unwrap_or_else(|| loaded.judge(&loaded.capture, self.promises, self.names_causes())) {
            Judgement::WithinRounding { .. } => loaded.capture.narrowed.map_or(Verdict::Right, Verdict::Inconclusive),
            Judgement::Inconclusive(why) => Verdict::Inconclusive(why.to_string()),
            Judgement::Wrong(diagnosis, Failure { symptom, message, .. }) => {
                let found = Finding::new("", symptom.kind, &loaded.capture.case, *diagnosis, PathBuf::new());
                Verdict::Wrong(Finding { message, ..found }.into())
            }
        })
    }

    fn names_causes(&self) -> bool {
        self.diagnoses < MOST_DIAGNOSES
    }

    /// Wrong arguments are a fault however little they move this output, unless the kernel has put them right.
    fn misled(&self, meant: &Loaded, given: &Case) -> Option<Judgement> {
        let (case, output) = (&meant.capture.case, &meant.capture.outputs[0].1);
        let [right, asked] = [case, given].map(Reference::new);
        let rows = right.rows(case).filter(|&row| right.visible_keys(row) > 0 && asked.visible_keys(row) > 0);
        let rows = rows.collect_vec();
        if 2.0 * squared_error(&right, output, &rows) < squared_error(&asked, output, &rows) {
            return None;
        }
        let Judgement::Wrong(mut diagnosis, mut failure) = meant.judge_exactly(given, self.names_causes()) else {
            return None;
        };
        diagnosis.conditions = MISLED.to_string();
        let pairs = || rows.iter().flat_map(|&row| right.row(row).iter().zip(asked.row(row)));
        let moved = pairs().map(|(right, asked)| (right - asked).powi(2)).sum::<f64>()
            / pairs().map(|(x, _)| x * x).sum::<f64>();
        failure.message = format!("that moves the output by {}", text::percent(moved.sqrt()));
        if !matches!(meant.judge(&meant.capture, self.promises, false), Judgement::Wrong(..)) {
            failure.message += ", which rounding hides from `attnfuzz check`";
        }
        Some(Judgement::Wrong(diagnosis, failure))
    }

    /// The number of the finding that a wrong call belongs to. A new one gets the call's file.
    fn file_finding(&mut self, found: Finding, call: &Call, sent: &Sent, bytes: &[u8]) -> Result<Option<usize>> {
        if !self.names_causes() {
            return Ok(None);
        }
        self.diagnoses += 1;
        // What a fault spoils further on is often hard to name, and is not news.
        let is_like = |old: &Finding| old.kind == found.kind && (old.cause == found.cause || found.cause.is_none());
        if let Some(number) = self.watched.findings.iter().position(is_like) {
            return Ok(Some(number).filter(|&number| self.watched.findings[number].cause == found.cause));
        }
        let name =
            format!("step-{}-layer-{}-call-{}.safetensors", call.step, sent.site.layer, self.watched.calls.len());
        let reproducer = self.folder()?.join(name);
        files::write(&reproducer, bytes)?;
        let flags = sent.flags.iter().chain(&self.flags).map(text::shell_word);
        let command = itertools::chain!([text::program(), "check".to_string(), text::shell_word(&reproducer)], flags);
        let (backend, commands) = (self.watched.place(call), vec![command.format(" ").to_string()]);
        self.watched.findings.push(Finding { backend, reproducer, commands, ..found });
        Ok(Some(self.watched.findings.len() - 1))
    }

    fn folder(&mut self) -> Result<PathBuf> {
        let made = || Folder::make(&self.reports, &self.watched.started, "-watch");
        let folder = self.folder.clone().map_or_else(made, Ok)?;
        Ok(self.folder.insert(std::path::absolute(folder)?).clone())
    }

    /// Writes the report, unless there is nothing to report on.
    pub fn finish(mut self) -> Result<Watched> {
        if !self.watched.calls.is_empty() {
            let page = self.folder()?.join("report.html");
            files::write(&page, self.watched.page()?.as_bytes())?;
            self.watched.report = Some(page);
        }
        files::write(&self.scratch.join(RECORD), &serde_json::to_vec(&self.watched)?)?;
        Ok(self.watched)
    }
}

fn squared_error(reference: &Reference, output: &Tensor, rows: &[RowIndex]) -> f64 {
    let pairs = rows.iter().flat_map(|&row @ [b, h, i]| reference.row(row).iter().zip(output.row(b, h, i)));
    pairs.map(|(right, &got)| (f64::from(got) - right).powi(2)).sum()
}

impl Loaded {
    fn judge(&self, capture: &Capture, promises: Promises, names_causes: bool) -> Judgement {
        let mut examiner = Examiner::new(capture, promises, (&self.reading, &self.tensors));
        examiner.names_causes = names_causes;
        examiner.plainly_right(0).unwrap_or_else(|| examiner.judge(0))
    }

    /// Judges the exact answer to another problem, in f32. With no rounding in the way, any difference shows.
    pub(super) fn judge_exactly(&self, other: &Case, names_causes: bool) -> Judgement {
        let wide = |case: &Case| case.cast(Dtype::F32);
        let outputs = vec![("out".to_string(), Reference::new(other).rounded(&wide(other)))];
        let (case, masked) = (wide(&self.capture.case), self.capture.masked.as_ref().map(wide));
        let capture = Capture { case, masked, outputs, ..Capture::default() };
        self.judge(&capture, Promises { empty_rows: EmptyRows::Any, ..Promises::default() }, names_causes)
    }
}
