//! Judges an output that was captured, where nothing can be run again.

use super::{Diagnosis, fingerprint, fit, suspicion};
use crate::backend::Kind;
use crate::capture::{Capture, Reading, Tensors};
use crate::case::{Dtype, Part, Tensor};
use crate::judge::{ErrorSize, Failure, Verdict};
use crate::limits::Promises;
use crate::oracle::{Gradients, Precision, Reference, RowBound};
use crate::{capture, judge};
use itertools::Itertools;
use rayon::prelude::*;
use std::cell::LazyCell;

pub enum Judgement {
    /// `width` is the typical bound as a fraction of the typical output.
    WithinRounding { precision: Precision, nearness: f64, width: Option<f64> },
    /// It may be within the bound, if the error is just what a fault would make.
    Wrong(Box<Diagnosis>, Failure),
    /// Completes "inconclusive: ...".
    Inconclusive(&'static str),
}

const TOO_WIDE: &str = "no row sees a key, or the bound is so wide that zeros would pass too";
const BLURRED: &str = "rounding could explain its error, but that is a large part of the result; capture it in f32";
const LEFT_OPEN: &str = "rows that see no key have an output other than zeros and a `d_out` that is not zero, so the right \
    gradient of their heads is not defined; set `d_out` to zero in those rows";

pub struct Examiner<'a> {
    pub(super) capture: &'a Capture,
    pub(super) reference: Reference,
    /// The capture's, with the right answer in the rows that its model ignores.
    pub(super) outputs: Vec<Tensor>,
    /// The loosest arithmetic that counts as correct.
    pub(super) promises: Promises,
    /// For trying the file under another axis order.
    pub(super) source: (&'a Reading, &'a Tensors),
    /// Without this, a wrong output has an empty diagnosis, which is far quicker.
    pub names_causes: bool,
}

/// The promises under one precision, and the gradients that go with them.
type Model<F> = (Promises, LazyCell<Option<Gradients>, F>);

impl<'a> Examiner<'a> {
    pub fn new(capture: &'a Capture, promises: Promises, source: (&'a Reading, &'a Tensors)) -> Examiner<'a> {
        let reference = Reference::new(&capture.case);
        let outputs =
            capture.outputs.iter().map(|(_, output)| with_padding_filled(capture, &reference, output)).collect();
        Examiner { capture, reference, outputs, promises, source, names_causes: true }
    }

    pub(super) fn beside<'b>(&'b self, got: &'b Tensor) -> judge::Output<'b> {
        judge::Output { case: &self.capture.case, reference: &self.reference, got }
    }

    pub(super) fn error_size(&self, output: &Tensor, precision: Precision) -> ErrorSize {
        judge::error_size(&self.capture.case, &self.reference, output, precision)
    }

    pub(super) fn verdict(&self, output: &Tensor, precision: Precision) -> Verdict {
        judge::compare(&self.capture.case, &self.reference, output, Promises { precision, ..self.promises }).verdict
    }

    /// The tightest model whose bound does not rule the output out, or else the loosest, with its verdict.
    fn tightest_model(&self, output: &Tensor) -> (Precision, Verdict) {
        let (case, loosest) = (&self.capture.case, self.promises.precision);
        for precision in loosest.and_tighter().filter(|&precision| precision != loosest) {
            let verdict = self.verdict(output, precision);
            let may_hide_eager_code = precision == Precision::F32Scores && case.out_dtype() != Dtype::F32;
            if verdict.failure().is_none() && !(may_hide_eager_code && fingerprint::has_rounded_scores(case, output)) {
                return (precision, verdict);
            }
        }
        (loosest, self.verdict(output, loosest))
    }

    /// A pass, if the output is within its bound and within a rounding or two of what correct code gives.
    /// No fault of any size fits in there, so [`Examiner::judge`]'s search for one can be spared.
    pub fn plainly_right(&self, index: usize) -> Option<Judgement> {
        let (output, precision) = (&self.outputs[index], self.promises.precision);
        let may_be_eager = !Precision::F32Scores.and_tighter().contains(&precision);
        if !fingerprint::is_plainly_right(self.beside(output), may_be_eager) {
            return None;
        }
        match self.verdict(output, precision) {
            Verdict::Fail(_) => None,
            Verdict::Pass { nearness } => Some(Judgement::WithinRounding { precision, nearness, width: None }),
            // The bound may be too wide to tell, but this output has been told by other means.
            _ => Some(Judgement::WithinRounding { precision, nearness: 0.0, width: None }),
        }
    }

    /// Judges one of the capture's outputs: by its bound, by the size of its error, and by that error's direction.
    pub fn judge(&self, index: usize) -> Judgement {
        let output = &self.outputs[index];
        let (precision, verdict) = self.tightest_model(output);
        let within = |nearness| Judgement::WithinRounding { precision, nearness, width: Some(self.width(precision)) };
        let size = match verdict.clone() {
            Verdict::Fail(failure) => ErrorSize::TooLarge(failure),
            // The tightest bound leaves no room for a fault to hide in.
            Verdict::Pass { nearness } if precision == Precision::F32Throughout => return within(nearness),
            _ => self.error_size(output, self.promises.precision),
        };
        if let ErrorSize::TooLarge(failure) = size {
            let diagnosis = if self.names_causes { self.diagnose(index, &failure) } else { Diagnosis::default() };
            return Judgement::Wrong(diagnosis.into(), failure);
        }
        match (suspicion::search(self.beside(output), self.promises, false), size, verdict) {
            (Some(suspected), ..) => Judgement::Wrong(suspected.into(), Failure::new(Kind::Mismatch, String::new())),
            (None, ErrorSize::Rounding, Verdict::Pass { nearness }) => within(nearness),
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

    /// The loosest of `models` is the last.
    fn judge_part(&self, part: Part, got: &Tensor, models: &[Model<impl FnOnce() -> Option<Gradients>>]) -> Judgement {
        let case = &self.capture.case;
        let compared = models.iter().map(|(promises, gradients)| {
            let gradients = part.is_gradient().then(|| gradients.as_ref()).flatten();
            let verdict = match gradients {
                Some(gradients) => judge::compare_gradient(case, gradients, part, got, *promises),
                None => judge::compare_lse(case, &self.reference, got, *promises),
            };
            (*promises, gradients, verdict)
        });
        let tightest = compared.find_or_last(|(.., verdict)| verdict.failure().is_none());
        let Some((promises, gradients, verdict)) = tightest else { return Judgement::Inconclusive(TOO_WIDE) };
        let loosest = Promises { precision: self.promises.precision, ..promises };
        let size = match (verdict.failure(), gradients) {
            (Some(failure), _) => ErrorSize::TooLarge(failure.clone()),
            (None, Some(gradients)) => judge::gradient_error_size(case, gradients, part, got, loosest),
            (None, None) => judge::lse_error_size(case, &self.reference, got, loosest),
        };
        let has_open_elements = |gradients| judge::open_gradient(case, part, gradients, promises).next().is_some();
        let (is_left_open, precision) =
            (part.follows_keys() && gradients.is_some_and(has_open_elements), promises.precision);
        match (size, verdict) {
            (ErrorSize::TooLarge(failure), _) => {
                Judgement::Wrong(self.diagnose_part(got, &failure, loosest).into(), failure)
            }
            (ErrorSize::Blurred, _) => Judgement::Inconclusive(BLURRED),
            _ if is_left_open => Judgement::Inconclusive(LEFT_OPEN),
            (_, Verdict::Pass { nearness }) => Judgement::WithinRounding { precision, nearness, width: None },
            _ => Judgement::Inconclusive(TOO_WIDE),
        }
    }

    /// The typical bound as a fraction of the typical output.
    pub(super) fn width(&self, precision: Precision) -> f64 {
        let case = &self.capture.case;
        // Long rows are costly, and much alike.
        let sampled = ((1 << 20) / case.shape().kv_len).clamp(8, 48);
        let rows = fit::spread_rows(case, sampled).into_par_iter().map(|row| RowBound::new(case, row, precision));
        let rows: Vec<_> = rows.collect();
        let total = |field: fn(&RowBound) -> &Vec<f64>| rows.iter().flat_map(field).map(|x| x.abs()).sum::<f64>();
        total(|row| &row.bounds) / total(|row| &row.values).max(f64::MIN_POSITIVE)
    }
}

/// A model ignores the output of a padded query, and kernels that drop the padding leave zeros there.
fn with_padding_filled(capture: &Capture, reference: &Reference, output: &Tensor) -> Tensor {
    if !capture::is_zero_in(output, &capture.padded_queries) {
        return output.clone();
    }
    output.with_rows(capture.padded_queries.iter().copied(), |row, column| reference.row(row)[column] as f32)
}
