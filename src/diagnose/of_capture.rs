//! Says why a captured result is wrong.

use super::engine::Grounds;
use super::{Diagnosis, Examiner, Picture, WrongResult, fit, suspicion};
use crate::call::{Array, Encoding};
use crate::capture::Reading;
use crate::case::{AxisOrder, BATCH, COLUMN, Case, Dims, HEAD, ROW, Storage, Tensor, indices};
use crate::judge::{self, Element, Failure, Gist, Verdict};
use crate::limits::Promises;
use crate::options::{Cause, PaddingRule, Rule};
use crate::oracle::{Precision, Reference};
use crate::text::number;
use itertools::Itertools;

/// A wider precision model is claimed only on this many values, with a bound and an error within these shares of them.
const FEWEST_FOR_A_MODEL: usize = 128;
const WIDEST_BOUND: f64 = 0.5;
const LARGEST_ERROR: f64 = 0.25;
const SUSPECT_ROWS: usize = 6;

impl Examiner<'_> {
    pub(super) fn diagnose_part(&self, got: &Tensor, failure: &Failure, promises: Promises) -> Diagnosis {
        let Some(worst) = failure.worst else { return Diagnosis::default() };
        // Each rule costs a backward pass, so only the worst element's own heads are tried.
        let (whole, [batch, head, ..]) = (&self.capture.case, worst.focus(&self.capture.case));
        let (kv_head, members) = (head / whole.shape().group(), (0..whole.shape().group()).collect_vec());
        let case = whole.keep_sequences(&[batch]).keep_heads(&[kv_head], &members);
        let heads = if worst.part.follows_keys() { vec![kv_head] } else { whole.query_heads(&[kv_head], &members) };
        let index = [0, worst.index[HEAD] - heads[0], worst.index[ROW], worst.index[COLUMN]];
        let (got, worst) = (got.select(BATCH, &[batch]).select(HEAD, &heads), Element { index, ..worst });
        let picture = Some(Picture::of_part(&case, &got, promises, worst));
        let sentence = format!("Cause unknown: {} is {}.", worst.part.phrase(), failure.wrongness());
        let grounds = Grounds::of_capture(WrongResult::new(case, got, promises, &worst).held_to_rounding());
        let explained = grounds.best_rule(|_| true).map(|(rule, changed)| grounds.own.diagnosis(rule, &changed, index));
        explained.unwrap_or(Diagnosis { sentence, picture, ..Diagnosis::default() })
    }

    pub(super) fn diagnose(&self, index: usize, failure: &Failure) -> Diagnosis {
        let (case, output) = (&self.capture.case, &self.outputs[index]);
        let Some(worst) = failure.worst else { return Diagnosis::default() };
        let mut wrong = WrongResult::new(case.clone(), output.clone(), self.promises, &worst).held_to_rounding();
        wrong.suspects.extend(fit::spread_rows(case, SUSPECT_ROWS));
        let (is_finite, in_empty_rows) = (worst.got.is_some(), failure.symptom.gist == Gist::EmptyRows);
        let plain = |cause, sentence: &str| {
            let picture = Some(Picture::new(case, output, self.promises, worst.index, None));
            Diagnosis { cause, sentence: sentence.to_string(), picture, ..Diagnosis::default() }
        };
        if !is_finite && self.capture.has_non_finite_padding {
            let sentence = "NaN or infinity in keys that no row sees reaches the output, as it does through 0 * NaN.";
            plain(Some(Cause::Padding), sentence)
        } else if !is_finite && in_empty_rows {
            let conditions = "If that is intended, pass --empty-rows any.".to_string();
            Diagnosis { conditions, ..plain(Some(Cause::EmptyRow), "A row that sees no key gives NaN or infinity.") }
        } else if let Some(diagnosis) = by_rule(&wrong, worst.index).or_else(|| self.by_mask(&wrong, worst.index)) {
            diagnosis
        } else if in_empty_rows {
            plain(Some(Cause::EmptyRow), "A row that sees no key does not give zeros.")
        } else if let Some(sentence) = self.other_reading(index).or_else(|| self.reshaped(output)) {
            plain(Some(Cause::Layout), &sentence)
        // A wide model accepts real faults too, so a fault that the error resembles comes first.
        } else if let Some(suspected) = suspicion::search(self.beside(output), self.promises, true) {
            suspected
        } else if let Some(model) = self.promises.precision.wider().find(|&model| self.fits(model, output, worst)) {
            let conditions = format!("If that is intended, pass --precision {model}.");
            Diagnosis { conditions, ..wrong.diagnosis(Rule::Precision(model), case, worst.index) }
        } else {
            plain(None, &format!("Cause unknown: the output is {}.", symptom(case, failure, worst)))
        }
    }

    /// The case may have its mask as padding, causality and a window, to which a mask's own rules do not apply.
    fn by_mask(&self, wrong: &WrongResult, focus: Dims) -> Option<Diagnosis> {
        let wrong = WrongResult { case: self.capture.masked.clone()?, ..wrong.clone() };
        Rule::fixed().filter(|rule| rule.cause() == Cause::Mask).find_map(|rule| {
            let changed = wrong.explained_by(&rule).filter(|changed| changed.emptiness().any(|empty| !empty))?;
            Some(wrong.diagnosis(rule, &changed, focus))
        })
    }

    fn fits(&self, model: Precision, output: &Tensor, worst: Element) -> bool {
        let (case, error) = (&self.capture.case, worst.got.map(|got| (f64::from(got) - worst.expected).abs()));
        self.width(model) < WIDEST_BOUND
            && output.values().len() >= FEWEST_FOR_A_MODEL
            && error.is_some_and(|error| error < LARGEST_ERROR * f64::from(case.v.largest()))
            && matches!(self.verdict(output, model), Verdict::Pass { .. })
            && self.error_size(output, model).is_rounding()
            && self.beside(output).is_as_coarse_as(self.promises.precision, model)
    }

    fn is_right(&self, case: &Case, output: &Tensor) -> bool {
        judge::explains(case, output, self.promises, &fit::spread_rows(case, SUSPECT_ROWS))
            && judge::error_size(case, &Reference::new(case), output, self.promises.precision).is_rounding()
    }

    fn other_reading(&self, index: usize) -> Option<String> {
        let (reading, tensors) = self.source;
        let is_right =
            |other: &Reading| other.build(tensors).is_ok_and(|it| self.is_right(&it.case, &it.outputs[index].1));
        let flags = reading.other_readings(tensors).find(is_right)?.layout_flags();
        Some(format!("The axes are in another order: the output is right when the tensors are read with {flags}."))
    }

    /// A reshape in place of a transpose keeps the shape and scrambles the rows.
    fn reshaped(&self, output: &Tensor) -> Option<String> {
        let (dims, reading, mut memory) = (output.dims(), self.source.0, vec![0.0; output.values().len()]);
        let placed = |order| Array::placed(Encoding::F32, dims, Storage::default(), order, false);
        let stored = placed(reading.out_layout.unwrap_or(reading.layout));
        indices(dims).for_each(|index| memory[stored.position(index)] = output.at(index));
        let read_as = |array: Array| output.rebuilt(dims, |index| memory[array.position(index)]);
        let mut orders = [AxisOrder::Bhsd, AxisOrder::Bshd].into_iter();
        let order = orders.find(|&order| self.is_right(&self.capture.case, &read_as(placed(order))))?;
        let what = "The output was reshaped where it should have been transposed";
        Some(format!("{what}: its memory is right, but in the axis order {order}."))
    }
}

fn by_rule(wrong: &WrongResult, focus: Dims) -> Option<Diagnosis> {
    let in_cache = WrongResult { case: suspicion::with_unused_slots_marked(&wrong.case), ..wrong.clone() };
    let (is_cache, unused_slots) =
        (in_cache.case.sequences != wrong.case.sequences, PaddingRule::UnusedSlotsSeen.into());
    let of_cache =
        is_cache.then(|| in_cache.explained_by(&unused_slots)).flatten().map(|changed| (unused_slots, changed));
    let (rule, changed) = of_cache.or_else(|| Grounds::of_capture(wrong.clone()).best_rule(|_| true))?;
    Some(wrong.diagnosis(rule, &changed, focus))
}

/// Completes "the output is ...".
fn symptom(case: &Case, failure: &Failure, worst: Element) -> String {
    const UNEXPLAINED: &str = "and no one changed option explains it";
    match (worst.got, case.overflow()) {
        (None, Some(overflow)) => format!("not finite, and {overflow}"),
        (None, None) => "not finite, though the inputs are".to_string(),
        _ if failure.symptom.gist == Gist::WithinBound => format!("{}, {UNEXPLAINED}", failure.wrongness()),
        _ => format!("off by up to {} times its rounding bound, {UNEXPLAINED}", number(worst.ratio())),
    }
}
