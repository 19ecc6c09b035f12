//! Judges an output that was captured, where nothing can be run again.

use super::{Cause, Diagnosis, Observation, Parameter, Picture, Rule, fingerprint, fit, suspicion, wording};
use crate::backend::Kind;
use crate::capture::{self, Capture, Reading, Tensors};
use crate::case::{AxisOrder, BATCH, Case, Dims, Dtype, HEAD, Part, Precision, Promises, Storage, Tensor, indices};
use crate::judge::{self, ErrorSize, Failure, Symptom, Verdict};
use crate::oracle::{Gradients, Reference, RowBound};
use crate::text::number;
use itertools::Itertools;
use std::cell::LazyCell;

pub enum Judgement {
    /// `width` is the typical bound as a fraction of the typical output.
    WithinRounding {
        precision: Precision,
        nearness: f64,
        width: Option<f64>,
    },
    /// Within the bound, yet the error is just what a fault would make.
    Suspected(Diagnosis),
    Wrong(Failure, Diagnosis),
    /// Completes "inconclusive: ...".
    Inconclusive(&'static str),
}

/// In fewer values than this, any small fault might pass for coarser rounding.
const FEWEST_FOR_A_MODEL: usize = 128;
const TOO_WIDE: &str = "no row sees a key, or the bound is so wide that zeros would pass too";
const BLURRED: &str = "rounding could explain its error, but that is a large part of the result; capture it in f32";
const LEFT_OPEN: &str = "rows that see no key have an output other than zeros and a `d_out` that is not zero, so the right \
    gradient of their heads is not defined; set `d_out` to zero in those rows";

pub struct Examiner<'a> {
    capture: &'a Capture,
    reference: Reference,
    /// The capture's, with the right answer in the rows that its model ignores.
    outputs: Vec<Tensor>,
    /// The loosest arithmetic that counts as correct.
    promises: Promises,
    /// For trying the file under another axis order.
    source: (&'a Reading, &'a Tensors),
}

impl<'a> Examiner<'a> {
    pub fn new(capture: &'a Capture, promises: Promises, source: (&'a Reading, &'a Tensors)) -> Examiner<'a> {
        let reference = Reference::new(&capture.case);
        let outputs =
            capture.outputs.iter().map(|(_, output)| with_padding_filled(capture, &reference, output)).collect();
        Examiner { capture, reference, outputs, promises, source }
    }

    fn error_size(&self, output: &Tensor, precision: Precision) -> ErrorSize {
        judge::error_size(&self.capture.case, &self.reference, output, precision)
    }

    fn verdict(&self, output: &Tensor, precision: Precision) -> Verdict {
        judge::compare(&self.capture.case, &self.reference, output, Promises { precision, ..self.promises }).verdict
    }

    /// The tightest model whose bound does not rule the output out, or else the loosest, with its verdict.
    fn tightest_model(&self, output: &Tensor) -> (Precision, Verdict) {
        let (case, loosest) = (&self.capture.case, self.promises.precision);
        for precision in loosest.and_tighter().filter(|&precision| precision != loosest) {
            let verdict = self.verdict(output, precision);
            let is_eager = || {
                precision == Precision::F32Scores
                    && case.dtype() != Dtype::F32
                    && fingerprint::has_rounded_scores(case, output)
            };
            if verdict.failure().is_none() && !is_eager() {
                return (precision, verdict);
            }
        }
        (loosest, self.verdict(output, loosest))
    }

    /// Judges one of the capture's outputs: by its bound, by the size of its error, and by that error's direction.
    pub fn judge(&self, index: usize) -> Judgement {
        let (case, output) = (&self.capture.case, &self.outputs[index]);
        let (precision, verdict) = self.tightest_model(output);
        let size = match verdict.clone() {
            Verdict::Fail(failure) => ErrorSize::TooLarge(failure),
            // The tightest bound leaves no room for a fault to hide in.
            Verdict::Pass { nearness } if precision == Precision::F32Throughout => {
                return self.within(precision, nearness);
            }
            _ => self.error_size(output, self.promises.precision),
        };
        if let ErrorSize::TooLarge(failure) = size {
            let diagnosis = self.diagnose(index, &failure);
            return Judgement::Wrong(failure, diagnosis);
        }
        match (suspicion::search(case, &self.reference, output, self.promises, false), size, verdict) {
            (Some(suspected), ..) => Judgement::Suspected(suspected),
            (None, ErrorSize::Rounding, Verdict::Pass { nearness }) => self.within(precision, nearness),
            (None, ErrorSize::Rounding, _) => Judgement::Inconclusive(TOO_WIDE),
            (None, ..) => Judgement::Inconclusive(BLURRED),
        }
    }

    /// Judges the capture's log-sum-exp and gradients, each under the tightest model that passes it.
    pub fn judge_other_parts(&self) -> Vec<(Part, Judgement)> {
        let (case, shown) = (&self.capture.case, self.promises.shown_by(&self.capture.case, &self.outputs[0]));
        let models = self.promises.precision.and_tighter().map(|precision| {
            let gradients = move || case.d_out.as_ref().map(|d_out| Gradients::new(case, d_out, precision));
            (Promises { precision, ..shown }, LazyCell::new(gradients))
        });
        let models = models.collect_vec();
        self.capture.parts.iter().map(|(&part, got)| (part, self.judge_part(part, got, &models))).collect()
    }

    /// `models` are the promises under each model, the loosest last, with the gradients that go with them.
    fn judge_part(
        &self,
        part: Part,
        got: &Tensor,
        models: &[(Promises, LazyCell<Option<Gradients>, impl FnOnce() -> Option<Gradients>>)],
    ) -> Judgement {
        let case = &self.capture.case;
        let compared = models.iter().map(|(promises, gradients)| {
            let gradients = part.is_gradient().then(|| gradients.as_ref()).flatten();
            let verdict = match gradients {
                Some(gradients) => judge::compare_gradient(case, gradients, part, got, *promises),
                None => judge::compare_lse(case, &self.reference, got, *promises),
            };
            (*promises, gradients, verdict)
        });
        let Some((promises, gradients, verdict)) = compared.find_or_last(|(.., verdict)| verdict.failure().is_none())
        else {
            return Judgement::Inconclusive(TOO_WIDE);
        };
        let loosest = Promises { precision: self.promises.precision, ..promises };
        let size = match (verdict.failure(), gradients) {
            (Some(failure), _) => ErrorSize::TooLarge(failure.clone()),
            (None, Some(gradients)) => judge::gradient_error_size(case, gradients, part, got, loosest),
            (None, None) => judge::lse_error_size(case, &self.reference, got, loosest),
        };
        let is_left_open = gradients
            .filter(|_| part.follows_keys())
            .is_some_and(|gradients| judge::open_gradient(case, part, gradients.get(part), promises).next().is_some());
        match (size, verdict) {
            (ErrorSize::TooLarge(failure), _) => {
                Judgement::Wrong(failure.clone(), self.diagnose_part(got, &failure, loosest))
            }
            (ErrorSize::Blurred, _) => Judgement::Inconclusive(BLURRED),
            _ if is_left_open => Judgement::Inconclusive(LEFT_OPEN),
            (_, Verdict::Pass { nearness }) => {
                Judgement::WithinRounding { precision: promises.precision, nearness, width: None }
            }
            _ => Judgement::Inconclusive(TOO_WIDE),
        }
    }

    fn diagnose_part(&self, got: &Tensor, failure: &Failure, promises: Promises) -> Diagnosis {
        let Some(worst) = failure.worst else { return Diagnosis::default() };
        // Each rule costs a backward pass, so only the worst element's own heads are tried.
        let (whole, [batch, head, ..]) = (&self.capture.case, worst.focus(&self.capture.case));
        let group = whole.shape().group();
        let case = whole.keep_sequences(&[batch]).keep_heads(&[head / group], &(0..group).collect_vec());
        let heads =
            if worst.part.follows_keys() { vec![head / group] } else { (head / group * group..).take(group).collect() };
        let index = [0, worst.index[HEAD] - heads[0], worst.index[2], worst.index[3]];
        let (got, worst) = (got.select(BATCH, &[batch]).select(HEAD, &heads), judge::Element { index, ..worst });
        let picture = Some(Picture::of_part(&case, &got, promises, worst));
        let seen = Observation::new(case, got, promises, &worst).held_to_rounding();
        match Rule::fixed()
            .into_iter()
            .chain(fit::gains(&seen))
            .find_map(|rule| Some((rule, seen.explained_by(&rule)?)))
        {
            Some((rule, changed)) => Diagnosis {
                cause: Some(rule.cause()),
                sentence: wording::sentence(&rule, &seen, &changed),
                rule: Some(rule),
                picture,
                ..Diagnosis::default()
            },
            None => Diagnosis {
                sentence: format!("Cause unknown: {} is {}.", worst.part.phrase(), wording::of_failure(failure)),
                picture,
                ..Diagnosis::default()
            },
        }
    }

    fn within(&self, precision: Precision, nearness: f64) -> Judgement {
        let case = &self.capture.case;
        let rows = fit::spread_rows(case, 48).into_iter().map(|row| RowBound::new(case, row, precision)).collect_vec();
        let total = |field: fn(&RowBound) -> &Vec<f64>| rows.iter().flat_map(field).map(|x| x.abs()).sum::<f64>();
        Judgement::WithinRounding {
            precision,
            nearness,
            width: Some(total(|row| &row.bounds) / total(|row| &row.values).max(f64::MIN_POSITIVE)),
        }
    }

    fn diagnose(&self, index: usize, failure: &Failure) -> Diagnosis {
        let (case, output) = (&self.capture.case, &self.outputs[index]);
        let Some(worst) = failure.worst else { return Diagnosis::default() };
        let mut seen = Observation::new(case.clone(), output.clone(), self.promises, &worst).held_to_rounding();
        seen.suspects.extend(fit::spread_rows(case, 6));
        let plain = |cause, sentence: &str| {
            let picture = Picture::new(case, output, self.promises, worst.index, None);
            Diagnosis { cause, sentence: sentence.to_string(), picture: Some(picture), ..Diagnosis::default() }
        };
        if failure.symptom.kind == Kind::NonFinite && self.capture.has_non_finite_padding {
            return plain(
                Some(Cause::Padding),
                "NaN or infinity in keys that no row sees reaches the output, as it does through 0 * NaN.",
            );
        }
        if failure.symptom.kind == Kind::NonFinite && failure.symptom.gist == Symptom::EMPTY_ROWS {
            let conditions = "If that is intended, pass --empty-rows any.".to_string();
            return Diagnosis {
                conditions,
                ..plain(Some(Cause::EmptyRow), "A row that sees no key gives NaN or infinity.")
            };
        }
        if let Some((rule, changed)) = rule_for(&seen) {
            return explained(rule, &seen, &changed, worst.index);
        }
        if let Some(masked) = &self.capture.masked {
            let seen = Observation { case: masked.clone(), ..seen.clone() };
            let mut of_masks = Rule::fixed().into_iter().filter(|rule| rule.cause() == Cause::Mask);
            if let Some((rule, changed)) = of_masks.find_map(|rule| {
                Some((rule, seen.explained_by(&rule).filter(|changed| changed.emptiness().any(|empty| !empty))?))
            }) {
                return explained(rule, &seen, &changed, worst.index);
            }
        }
        if failure.symptom.gist == Symptom::EMPTY_ROWS {
            return plain(Some(Cause::EmptyRow), "A row that sees no key does not give zeros.");
        }
        if let Some(sentence) = self.other_axis_order(index) {
            return plain(Some(Cause::Layout), &sentence);
        }
        // A wide model accepts real faults too, so a fault that the error resembles comes first.
        if let Some(suspected) = suspicion::search(case, &self.reference, output, self.promises, true) {
            return suspected;
        }
        let narrow = |&model: &Precision| {
            let is_tight =
                matches!(self.within(model, 0.0), Judgement::WithinRounding { width: Some(width), .. } if width < 0.5);
            is_tight
                && output.values().len() >= FEWEST_FOR_A_MODEL
                && worst
                    .got
                    .is_some_and(|got| (f64::from(got) - worst.expected).abs() < 0.25 * f64::from(case.v.largest()))
                && matches!(self.verdict(output, model), Verdict::Pass { .. })
                && matches!(self.error_size(output, model), ErrorSize::Rounding)
                && judge::is_as_coarse_as(case, &self.reference, output, self.promises.precision, model)
        };
        if let Some(model) = self.promises.precision.wider().find(narrow) {
            let mut diagnosis = explained(Rule::Precision(model), &seen, case, worst.index);
            diagnosis.conditions = format!("If that is intended, pass --precision {model}.");
            return diagnosis;
        }
        let symptom = match (failure.symptom.kind, case.overflow()) {
            (Kind::NonFinite, Some(overflow)) => format!("the output is not finite, and {overflow}"),
            (Kind::NonFinite, None) => "the output is not finite, though the inputs are".to_string(),
            _ if failure.symptom.gist == Symptom::WITHIN_BOUND => {
                format!("the output is {}, and no one changed option explains it", wording::of_failure(failure))
            }
            _ => format!(
                "the output is off by up to {} times its rounding bound, and no one changed option explains it",
                number(worst.ratio())
            ),
        };
        plain(None, &format!("Cause unknown: {symptom}."))
    }

    fn other_axis_order(&self, index: usize) -> Option<String> {
        let (case, output, (reading, tensors)) = (&self.capture.case, &self.outputs[index], self.source);
        let right = |case: &Case, output: &Tensor| {
            judge::explains(case, output, self.promises, &fit::spread_rows(case, 6))
                && matches!(
                    judge::error_size(case, &Reference::new(case), output, self.promises.precision),
                    ErrorSize::Rounding
                )
        };
        let mut others = reading.other_readings(tensors).filter_map(|other| Some((other.build(tensors).ok()?, other)));
        if let Some((_, other)) = others.find(|(capture, _)| right(&capture.case, &capture.outputs[index].1)) {
            return Some(format!(
                "The axes are in another order: the output is right when the tensors are read with {}.",
                other.layout_flags()
            ));
        }
        // A reshape in place of a transpose keeps the shape and scrambles the rows.
        let (dims, orders) = (output.dims(), [AxisOrder::Bhsd, AxisOrder::Bshd]);
        let position = |order: AxisOrder| {
            let (strides, ..) = Storage::default().place(dims, order);
            move |index: Dims| std::iter::zip(index, strides).map(|(at, stride)| at * stride).sum::<usize>()
        };
        let (stored_at, mut memory) =
            (position(reading.out_layout.unwrap_or(reading.layout)), vec![0.0; output.values().len()]);
        indices(dims).for_each(|index| memory[stored_at(index)] = output.at(index));
        let as_if = |order: AxisOrder| {
            let read_at = position(order);
            output.rebuilt(dims, |index| memory[read_at(index)])
        };
        let order = orders.into_iter().find(|&order| right(case, &as_if(order)))?;
        Some(format!(
            "The output was reshaped where it should have been transposed: its memory is right, but in the axis order {order}."
        ))
    }
}

/// A model ignores the output of a padded query, and kernels that drop the padding leave zeros there.
fn with_padding_filled(capture: &Capture, reference: &Reference, output: &Tensor) -> Tensor {
    match capture::is_zero_in(output, &capture.padded_queries) {
        true => capture::with_rows(output, &capture.padded_queries, |row, column| reference.row(row)[column] as f32),
        false => output.clone(),
    }
}

/// In a KV cache, the slots past the last row's position are unused, whether or not a length says so.
pub(super) fn with_unused_slots_marked(case: &Case) -> Case {
    case.with(|marked| {
        for sequence in marked.sequences.iter_mut().filter(|sequence| case.causal && sequence.q_offset > 0) {
            sequence.kv_end = sequence.kv_end.min(sequence.q_offset as usize + sequence.q_len).max(sequence.kv_start);
        }
    })
}

fn rule_for(seen: &Observation) -> Option<(Rule, Case)> {
    let in_cache = Observation { case: with_unused_slots_marked(&seen.case), ..seen.clone() };
    let telling = |rule: Rule, seen: &Observation| {
        Some((rule, seen.explained_by(&rule).filter(|changed| seen.is_told_by(changed))?))
    };
    // The user may have left out an option that was in force, so those that are not set are fitted too.
    let fitted = Parameter::ALL.into_iter().sorted_by_key(|parameter| !parameter.is_set_in(&seen.case));
    let fitted = fitted.filter(|parameter| {
        parameter.is_set_in(&seen.case) || !matches!(parameter, Parameter::Offset | Parameter::Heads)
    });
    let is_cache = in_cache.case.sequences != seen.case.sequences;
    let unused_slots = is_cache.then(|| telling(Rule::UnusedSlotsSeen, &in_cache)).flatten();
    unused_slots
        .or_else(|| Rule::fixed().into_iter().chain(fitted.map(Rule::Fitted)).find_map(|rule| telling(rule, seen)))
        .or_else(|| fit::gains(seen).into_iter().find_map(|rule| telling(rule, seen)))
}

pub(super) fn explained(
    rule: Rule,
    seen: &Observation,
    changed: &Case,
    focus @ [batch, head, ..]: [usize; 4],
) -> Diagnosis {
    let observed = |row, key| Some(changed.sees(batch, head, row, key));
    Diagnosis {
        cause: Some(rule.cause()),
        sentence: wording::sentence(&rule, seen, changed),
        rule: Some(rule),
        picture: Some(Picture::new(&seen.case, &seen.output, seen.promises, focus, Some(&observed))),
        ..Diagnosis::default()
    }
}
