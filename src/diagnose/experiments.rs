//! Causes that no changed rule expresses, found by experiment.

use super::engine::CONFIRMATIONS;
use super::explain::{Conclusion, Inquiry};
use super::readout::Readout;
use crate::backend::Kind;
use crate::case::{BATCH, Case, KvLayout, Paging, ROW};
use crate::judge::FailedCase;
use crate::limits::Extent;
use crate::options::{Cause, Feature};
use anyhow::Result;
use itertools::Itertools;

const BY_SEQUENCE: [Feature; 6] =
    [Feature::Descale, Feature::Spans, Feature::MixedCausality, Feature::KvIndices, Feature::Bias, Feature::Mask];

impl Inquiry<'_, '_> {
    /// Like `by_experiment`, for the log-sum-exp and the gradients.
    pub(super) fn of_other_parts(&self) -> Conclusion {
        let (failure, name) = (&self.shrunk.failure, self.part().phrase());
        let failing = || std::iter::once(self.shrunk).chain(&self.evidence.failing);
        let in_padding = |seen: &FailedCase| {
            seen.failure.worst.is_some_and(|worst| {
                worst.part.follows_keys() && !seen.case.sequences[worst.index[BATCH]].keys().contains(&worst.index[ROW])
            })
        };
        let has_empty_rows = |case: &Case| Feature::EmptyRows.is_in(case);
        let needs_empty_rows = failing().all(|seen| has_empty_rows(&seen.case))
            && self.evidence.failing.len() >= CONFIRMATIONS
            && (failure.symptom.kind == Kind::NonFinite || !self.evidence.passing.iter().all(has_empty_rows));
        if self.needs_nan() {
            (Some(Cause::Padding), format!("NaN in the padding reaches {name}, as it does through 0 * NaN."))
        } else if self.shrunk.is_in_empty_rows() || needs_empty_rows {
            (Some(Cause::EmptyRow), format!("A row that sees no key spoils {name}, though the output is right."))
        } else if failing().all(in_padding) {
            (Some(Cause::Padding), format!("Padding gets a gradient other than zero in {name}."))
        } else {
            (None, format!("Cause unknown: the output is right, but {name} is {}.", failure.wrongness()))
        }
    }

    /// Where no experiment names a cause, the sentence says what is known.
    pub(super) fn by_experiment(&mut self) -> Result<Conclusion> {
        const NAN: &str = "NaN in the padding reaches the output, as it does through 0 * NaN.";
        const LATE_CAP: &str = "The softcap is applied after the mask, so hidden keys score -softcap and get weight.";
        const OVERFLOW: &str =
            "A product or a sum overflows f16 though the answer is finite, and the declared model keeps those in f32.";
        let (failure, focus, wrong_rows) = (&self.shrunk.failure, self.shown.focus(), self.wrong_rows());
        let got = self.shrunk.output.as_ref().map_or(f32::NAN, |output| output.at(self.shrunk.focus()));
        let row = wrong_rows.iter().find_or_first(|&&row| row == focus[ROW]);
        let keys = self.readout.as_ref().zip(row).map(|(readout, &row)| readout.describe(row));
        let through_mask = self.grounds.as_ref().is_some_and(|grounds| grounds.own.case.mask.is_some());
        let only_zeroes = self.readout.as_ref().zip(row).is_some_and(|(readout, &row)| readout.only_zeroes_values(row));
        let mismatch = failure.symptom.kind == Kind::Mismatch;
        let every_failure = itertools::chain!([self.shrunk], &self.evidence.failing, &self.evidence.others);
        let only_in_empty_rows = every_failure.into_iter().all(FailedCase::is_in_empty_rows);
        let (cause, sentence) = if self.needs_nan() {
            (Cause::Padding, NAN.to_string())
        } else if self.needs(Feature::Softcap) && self.shows_softcap_after_mask()? {
            (Cause::Softcap, LATE_CAP.to_string())
        } else if only_in_empty_rows {
            let gives = if got.is_finite() { "other values, where zeros are promised" } else { "NaN or infinity" };
            (Cause::EmptyRow, format!("A row that sees no key gives {gives}."))
        } else if let Some(keys) =
            keys.as_ref().filter(|_| through_mask && self.evidence.others.is_empty() && !only_zeroes)
        {
            match self.needs(Feature::KvIndices) {
                true => (Cause::IndexList, format!("The index list is misread: {keys}.")),
                false => (Cause::Mask, format!("The mask is misread: {keys}.")),
            }
        } else if self.needs(Feature::PastF16) && failure.symptom.kind == Kind::NonFinite {
            (Cause::Precision, OVERFLOW.to_string())
        } else if self.passes_in_plain_storage()? && self.lab.has_time() {
            let what = if Feature::Paged.is_in(&self.shrunk.case) { "pages" } else { "packed sequences" };
            let proof = "the failing sequence is right when it is stored alone and in one piece";
            (Cause::Layout, format!("The {what} are misread: {proof}."))
        } else {
            let has_ratio = mismatch && failure.worst.is_some_and(|worst| worst.bound > 0.0);
            let output = if has_ratio { format!("is {}", failure.wrongness()) } else { format!("holds {got}") };
            return Ok((None, format!("Cause unknown: {}.", keys.unwrap_or(format!("the output {output}")))));
        };
        Ok((Some(cause), sentence))
    }

    fn needs_nan(&self) -> bool {
        self.needs(Feature::NanPadding) || self.needs(Feature::NanPages)
    }

    fn shows_softcap_after_mask(&mut self) -> Result<bool> {
        for seen in self.evidence.failing.iter().take(4) {
            if Readout::measure(self.lab, seen)?.is_some_and(|read| read.shows_softcap_after_mask(seen.focus()[ROW])) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether every failure goes away once its sequence is alone and, in a paged cache, in a single page.
    fn passes_in_plain_storage(&mut self) -> Result<bool> {
        // A fault that takes many sequences goes away alone, however they are stored.
        let is_stored_apart = Feature::Paged.is_in(&self.shrunk.case) || Feature::Packed.is_in(&self.shrunk.case);
        // So does one that reads another sequence's descale, list or mask.
        let is_by_sequence = self.needs(Feature::Batch) && BY_SEQUENCE.into_iter().any(|it| self.needs(it));
        if !is_stored_apart || is_by_sequence || self.shrunk.case.shape().batch > Extent::SMALL {
            return Ok(false);
        }
        for seen in std::iter::once(self.shrunk).chain(self.evidence.failing.iter().take(6)) {
            let mut alone = seen.case.keep_sequences(&[seen.focus()[BATCH]]);
            if let KvLayout::Paged(paging) = &mut alone.layout.kv {
                *paging = Paging::in_order(seen.case.shape().kv_len.next_power_of_two());
            }
            if self.lab.subject.limits().admit(&alone).is_err() || !self.lab.is_right_on(&alone)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
