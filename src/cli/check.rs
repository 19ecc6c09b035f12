//! `attnfuzz check`

use super::output;
use super::progress::Progress;
use crate::accuracy;
use crate::backend::Kind;
use crate::capture::{self, Capture, Reading, Tensors};
use crate::case::{Dtype, Part, Tensor};
use crate::diagnose::{Examiner, Judgement};
use crate::judge::Failure;
use crate::limits::{EmptyLse, EmptyRows, Promises};
use crate::options::Cause;
use crate::oracle::Precision;
use crate::report::{BackendRecord, Finding, INCOMPLETE, Record, terminal};
use crate::text::{self, number};
use anyhow::{Context, Result, bail};
use itertools::Itertools;
use std::path::{Path, PathBuf};
use std::time::Instant;

const EXAMPLES: &str = "\
The file holds q, k, v and out, and optionally q_offset, kv_start, kv_end, mask, bias, alibi_slopes and sinks.
It may also hold lse, and d_out with any of dq, dk and dv, which are then judged too.
Packed tensors need cu_seqlens_q or cu_seqlens_k, and a paged cache its block_table.
A k and v in fp8 or int8 need k_descale and v_descale, and such a q its q_descale.
With kv_indices, a row sees only the keys that it lists.
The names that libraries use are read as well, such as query_states, attention_mask, softmax_lse and scale.

Examples:
  attnfuzz check layer.safetensors --causal
  attnfuzz check layer.pt --causal --window 1024,0 --scale 1 --layout sbhd --out fused --out unfused";

/// Judge tensors captured from a real model: within rounding, or which fault?
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Check {
    /// A safetensors, .npz or torch.save file
    file: PathBuf,
    #[command(flatten)]
    reading: Reading,
    /// The loosest arithmetic that counts as correct
    #[arg(long, value_name = "MODEL", default_value = "default", hide_possible_values = true)]
    precision: Precision,
    /// What a row that sees no key must give
    #[arg(long, default_value = "finite", hide_possible_values = true, value_name = "finite|any|zero")]
    empty_rows: EmptyRows,
    /// The log-sum-exp of such a row; `usual` is -inf or any finite value
    #[arg(long, default_value = "usual", hide_possible_values = true, allow_hyphen_values = true)]
    #[arg(value_name = "usual|any|-inf|inf|zero")]
    empty_lse: EmptyLse,
    /// The log-sum-exp leaves the sinks out
    #[arg(long)]
    lse_without_sinks: bool,
    /// An interpreter with PyTorch, for a torch.save file
    #[arg(long, value_name = "PATH", env = "ATTNFUZZ_PYTHON", default_value = "python3")]
    python: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The half dtype that holds every value of an f32 capture exactly, as after `.float().numpy()`.
fn widened_from(capture: &Capture) -> Option<Dtype> {
    let tensors = || capture.case.inputs().into_iter().chain(capture.outputs.iter().map(|(_, output)| output));
    let holds =
        |dtype: &Dtype| tensors().flat_map(|tensor| tensor.values()).all(|&x| dtype.round(x) == x || x.is_nan());
    // Round numbers that someone has typed fit any dtype.
    let is_measured = tensors().flat_map(|tensor| tensor.values()).any(|x| (x * 64.0).fract() != 0.0);
    [Dtype::Bf16, Dtype::F16].into_iter().filter(|_| capture.case.out_dtype() == Dtype::F32 && is_measured).find(holds)
}

/// What is learnt of a file: the record, and the lines that say it.
struct Checking<'a> {
    file: &'a Path,
    tensors: &'a Tensors,
    record: Record,
    lines: Vec<String>,
}

impl Checking<'_> {
    /// Judges the outputs of one dtype. The log-sum-exp and the gradients go with the first.
    fn judge(&mut self, reading: &Reading, promises: Promises) -> Result<Capture> {
        let mut capture = reading.capture(self.tensors).with_context(|| self.file.display().to_string())?;
        if let Some(dtype) = widened_from(&capture).filter(|_| reading.dtype.is_none()) {
            let exact = format!("The tensors are stored wider, but every value is exact in {dtype}");
            self.lines.push(format!("{exact}, so they are judged as {dtype}."));
            (capture.case, capture.masked) = (capture.case.cast(dtype), capture.masked.map(|it| it.cast(dtype)));
        }
        self.lines.push(format!("case: {}", capture.case));
        let examiner = Examiner::new(&capture, promises, (reading, self.tensors));
        let is_first = self.record.backends.is_empty();
        for (index, (name, _)) in capture.outputs.iter().enumerate() {
            self.note(name, examiner.judge(index), &capture, reading)?;
        }
        for (part, judgement) in if is_first { examiner.judge_other_parts() } else { Vec::new() } {
            self.note(&part.to_string(), judgement, &capture, reading)?;
        }
        Ok(capture)
    }

    fn note(&mut self, name: &str, judgement: Judgement, capture: &Capture, reading: &Reading) -> Result<()> {
        let mut tally = BackendRecord { name: name.to_string(), required: true, ..BackendRecord::default() };
        match (judgement, &capture.narrowed) {
            (Judgement::WithinRounding { .. }, Some(why)) => {
                (tally.inconclusive, tally.error) = (1, Some(why.clone()));
                tally.notes.push(format!("not passed: {why}."));
            }
            (Judgement::WithinRounding { precision, nearness, width }, None) => {
                (tally.passed, tally.nearness) = (1, nearness);
                (tally.precision, tally.bound_width) = (Some(precision), width);
                tally.notes.push(within_rounding(precision, nearness, width));
            }
            (Judgement::Inconclusive(why), _) => {
                (tally.inconclusive, tally.error) = (1, Some(format!("inconclusive: {why}")));
                tally.notes.push(format!("inconclusive: {why}."));
            }
            (Judgement::Wrong(diagnosis, Failure { symptom, message, .. }), _) => {
                let found = Finding::new(name, symptom.kind, &capture.case, *diagnosis, self.file.into());
                let found = Finding { tensor: Some(symptom.part), message, ..found };
                self.refuse_if_misread(&found, reading)?;
                self.lines.push(format!("\n{}", terminal::finding(&Finding { case: String::new(), ..found.clone() })));
                self.record.findings.push(found);
                tally.failed = 1;
            }
        }
        self.lines.extend(tally.notes.iter().map(|note| format!("\n{name}:\n{}", terminal::wrapped(note))));
        self.record.backends.push(tally);
        Ok(())
    }

    /// Tensors with too few axes may have been read in the wrong way, and then a mismatch is no finding.
    fn refuse_if_misread(&self, found: &Finding, reading: &Reading) -> Result<()> {
        let is_unexplained = found.kind == Kind::Mismatch && matches!(found.cause, None | Some(Cause::Layout));
        if !is_unexplained || found.tensor != Some(Part::Out) {
            return Ok(());
        }
        let wrong =
            format!("{}: `{}` is not right for q {:?}", self.file.display(), found.backend, found.shape.q_dims());
        let (fitting, none_passed) = (&found.diagnosis.sentence, self.record.backends.iter().all(|it| it.passed == 0));
        match (reading.open_axes(self.tensors).filter(|_| none_passed), found.cause) {
            (Some(open_axes), Some(_)) => bail!("{wrong}, but {open_axes}\n{fitting}"),
            (Some(open_axes), None) => bail!("{wrong}, but {open_axes}"),
            (None, Some(_)) if !self.tensors.has_four_axes() => bail!("{wrong}. {fitting}"),
            (None, _) => Ok(()),
        }
    }
}

impl Check {
    pub fn run(self) -> Result<u8> {
        let (record, start, &Check { precision, empty_rows, empty_lse, .. }) = (Record::new(), Instant::now(), &self);
        let promises = Promises {
            precision,
            empty_rows,
            empty_lse,
            lse_base: self.reading.lse,
            lse_without_sinks: self.lse_without_sinks,
            ..Promises::default()
        };
        let progress = Progress::without_an_end(&format!("checking {}", self.file.display()));
        let tensors = &capture::read(&self.file, &self.reading, &self.python)?;
        let (record, mut outputs) = (Record { notes: notes(tensors), ..record }, Vec::new());
        let mut checking = Checking { file: &self.file, tensors, lines: record.notes.clone(), record };
        let mut case = None;
        for reading in self.reading.by_dtype(tensors) {
            let capture = checking.judge(&reading, promises)?;
            outputs.extend(capture.outputs);
            case = case.or(Some(capture.case));
        }
        let Checking { mut record, mut lines, .. } = checking;
        lines.extend(differences(&outputs));
        let (table, figures) = case.and_then(|case| accuracy::table_of_outputs(&case, &outputs)).unzip();
        lines.extend(table.map(|table| format!("\n{table}")));
        record.accuracy = figures;
        drop(progress);
        (record.cases, record.seconds, record.finished) =
            (record.backends.len() as u64, start.elapsed().as_secs_f64(), true);
        output::say(&if self.json { record.to_json()? } else { text::printable(&lines.join("\n")) });
        let status = record.exit_status_of_capture();
        if status == INCOMPLETE {
            record.problems_of_capture().iter().for_each(|problem| output::complain(problem));
        }
        Ok(status)
    }
}

fn within_rounding(model: Precision, nearness: f64, width: Option<f64>) -> String {
    let size = width.map(|width| format!(", which is about {}% of the output", number((width * 1e6).round() / 1e4)));
    let tightest = format!("The tightest model that explains it is `{model}`: it {}.", model.meaning());
    format!("within rounding. {tightest} The error reaches {nearness:.2} of that bound{}.", size.unwrap_or_default())
}

/// How the file was read, where that is not plain.
fn notes(tensors: &Tensors) -> Vec<String> {
    let (readings, unused) = (tensors.readings(), tensors.unused.iter().map(|name| format!("`{name}`")));
    let notes = [
        (!readings.is_empty()).then(|| format!("read: {}", text::list(readings))),
        (!tensors.unused.is_empty()).then(|| format!("not used: {}", text::list(unused))),
        tensors.has_f64().then(|| "The f64 tensors are judged as f32.".to_string()),
    ];
    notes.into_iter().flatten().collect()
}

/// The number that people start from, beside what it means.
fn differences(outputs: &[(String, Tensor)]) -> impl Iterator<Item = String> {
    outputs.iter().take(6).array_combinations().map(|[(a, first), (b, second)]| {
        let largest = first.values().iter().zip(second.values()).map(|(x, y)| (x - y).abs()).fold(0.0, f32::max);
        format!("\n{a} and {b} differ by at most {}.", number(largest.into()))
    })
}
