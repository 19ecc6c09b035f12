//! `attnfuzz check`

use super::output;
use crate::backend::Kind;
use crate::capture::{self, Capture, Reading, Tensors};
use crate::case::{Dtype, EmptyLse, EmptyRows, Part, Precision, Promises, Tensor};
use crate::diagnose::Cause;
use crate::diagnose::capture::{Examiner, Judgement};
use crate::report::{BackendRecord, Finding, Record, terminal};
use crate::text::{self, number};
use anyhow::{Context, Result, bail};
use itertools::Itertools;
use std::path::PathBuf;
use std::time::Instant;

const EXAMPLES: &str = "\
The file holds q, k, v and out, and optionally q_offset, kv_start, kv_end, mask, bias, alibi_slopes and sinks.
It may also hold lse, and d_out with any of dq, dk and dv, which are then judged too.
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
    #[arg(
        long,
        default_value = "usual",
        hide_possible_values = true,
        allow_hyphen_values = true,
        value_name = "usual|any|-inf|inf|zero"
    )]
    empty_lse: EmptyLse,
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
    [Dtype::Bf16, Dtype::F16].into_iter().filter(|_| capture.case.dtype() == Dtype::F32 && is_measured).find(holds)
}

impl Check {
    fn judge(
        &self,
        reading: &Reading,
        tensors: &Tensors,
        record: &mut Record,
        lines: &mut Vec<String>,
    ) -> Result<Capture> {
        let mut capture = reading.capture(tensors).with_context(|| self.file.display().to_string())?;

        if let Some(dtype) = widened_from(&capture).filter(|_| self.reading.dtype.is_none()) {
            lines.push(format!(
                "The tensors are stored wider, but every value is exact in {dtype}, so they are judged as {dtype}."
            ));
            (capture.case, capture.masked) =
                (capture.case.cast(dtype), capture.masked.map(|masked| masked.cast(dtype)));
        }
        lines.push(format!("case: {}", capture.case));
        let promises = Promises {
            precision: self.precision,
            empty_rows: self.empty_rows,
            lse_base: self.reading.lse,
            empty_lse: self.empty_lse,
        };
        let examiner = Examiner::new(&capture, promises, (reading, tensors));
        let outputs =
            capture.outputs.iter().enumerate().map(|(index, (name, _))| (name.clone(), examiner.judge(index)));
        let others = record
            .backends
            .is_empty()
            .then(|| examiner.judge_other_parts())
            .into_iter()
            .flatten()
            .map(|(part, judgement)| (part.to_string(), judgement));
        for (name, judgement) in outputs.chain(others) {
            let mut judged = BackendRecord { name: name.clone(), required: true, ..BackendRecord::default() };
            let failure = match judgement {
                Judgement::WithinRounding { .. } if capture.narrowed.is_some() => {
                    judged.inconclusive = 1;
                    judged.error = capture.narrowed.clone();
                    lines.extend(
                        judged
                            .error
                            .iter()
                            .map(|why| format!("\n{name}:\n{}", terminal::wrapped(&format!("not passed: {why}.")))),
                    );
                    None
                }
                Judgement::WithinRounding { precision, nearness, width } => {
                    (judged.passed, judged.nearness, judged.precision, judged.bound_width) =
                        (1, nearness, Some(precision), width);
                    let size = width.map_or(String::new(), |width| {
                        format!(", which is about {}% of the output", number((width * 1e6).round() / 1e4))
                    });
                    judged.notes.push(format!("within rounding. The tightest model that explains it is `{precision}`: it {}. The error reaches {nearness:.2} of that bound{size}.", precision.meaning()));
                    None
                }
                Judgement::Inconclusive(why) => {
                    judged.inconclusive = 1;
                    judged.error = Some(format!("inconclusive: {why}"));
                    judged.notes.push(format!("inconclusive: {why}."));
                    None
                }
                Judgement::Suspected(diagnosis) => Some((Kind::Mismatch, Part::Out, String::new(), diagnosis)),
                Judgement::Wrong(failure, diagnosis) => {
                    Some((failure.symptom.kind, failure.symptom.part, failure.message, diagnosis))
                }
            };
            lines.extend(judged.notes.iter().map(|note| format!("\n{name}:\n{}", terminal::wrapped(note))));
            if let Some((kind, part, message, diagnosis)) = failure {
                let is_misread = kind == Kind::Mismatch
                    && part == Part::Out
                    && matches!(diagnosis.cause, None | Some(Cause::Layout));
                if let Some(open_axes) = reading
                    .open_axes(tensors)
                    .filter(|_| is_misread && record.backends.iter().all(|other| other.passed == 0))
                {
                    let fitting = diagnosis.cause.map_or(String::new(), |_| format!("\n{}", diagnosis.sentence));
                    bail!(
                        "{}: `{name}` is not right for q {:?}, but {open_axes}{fitting}",
                        self.file.display(),
                        capture.case.q.dims()
                    );
                }
                if is_misread && diagnosis.cause.is_some() && !tensors.has_four_axes() {
                    bail!(
                        "{}: `{name}` is not right for q {:?}. {}",
                        self.file.display(),
                        capture.case.q.dims(),
                        diagnosis.sentence
                    );
                }
                judged.failed = 1;
                let finding = Finding {
                    tensor: Some(part),
                    ..Finding::new(&name, kind, &capture.case, message, diagnosis, self.file.clone())
                };
                lines.push(format!("\n{}", terminal::finding(&Finding { case: String::new(), ..finding.clone() })));
                record.findings.push(finding);
            }
            record.backends.push(judged);
        }
        Ok(capture)
    }

    pub fn run(self) -> Result<u8> {
        let (mut record, start) = (Record::new(), Instant::now());
        let tensors = capture::read(&self.file, &self.reading, &self.python)?;
        record.notes = notes(&tensors);
        let (mut lines, mut outputs) = (record.notes.clone(), Vec::new());
        for reading in self.reading.by_dtype(&tensors) {
            outputs.extend(self.judge(&reading, &tensors, &mut record, &mut lines)?.outputs);
        }
        lines.extend(differences(&outputs));
        (record.cases, record.seconds, record.finished) =
            (record.backends.len() as u64, start.elapsed().as_secs_f64(), true);
        output::say(&if self.json { record.to_json()? } else { text::printable(&lines.join("\n")) });
        let status = record.exit_status_of_capture();
        record.problems_of_capture().iter().filter(|_| status == 2).for_each(|problem| output::complain(problem));
        Ok(status)
    }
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
