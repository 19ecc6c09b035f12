//! Causes that no changed rule expresses, found by experiment.

use super::engine::CONFIRMATIONS;
use super::explain::{Conclusion, Inquiry};
use super::readout::Readout;
use crate::backend::Kind;
use crate::case::{BATCH, Case, KvLayout, Paging, ROW, Shape};
use crate::dice::Dice;
use crate::generate;
use crate::judge::FailedCase;
use crate::options::{Cause, Feature, Role};
use anyhow::Result;
use itertools::Itertools;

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
        const OTHER_CAP: &str =
            "The softcap is not cap * tanh(score / cap): the right keys are seen, and without it all is well.";
        let (failure, focus, wrong_rows) = (&self.shrunk.failure, self.shrunk.focus(), self.wrong_rows());
        let got = self.shrunk.output.as_ref().map_or(f32::NAN, |output| output.at(focus));
        let row = wrong_rows.iter().find_or_first(|&&row| row == focus[ROW]);
        let keys = self.readout.as_ref().zip(row).map(|(readout, &row)| readout.describe(row));
        let through_mask = self.grounds.as_ref().is_some_and(|grounds| grounds.own.case.mask.is_some());
        let mismatch = failure.symptom.kind == Kind::Mismatch;
        let only_scores_are_wrong = mismatch && keys.is_none() && self.needs.ordinary == Some(true);
        let every_failure = itertools::chain!([self.shrunk], &self.evidence.failing, &self.evidence.others);
        let only_in_empty_rows = every_failure.into_iter().all(FailedCase::is_in_empty_rows);
        let blamed = self.blamed_modifier()?.filter(|_| only_scores_are_wrong);
        let (cause, sentence) = if self.needs_nan() {
            (Cause::Padding, NAN.to_string())
        } else if self.needs(Feature::Softcap) && self.shows_softcap_after_mask()? {
            (Cause::Softcap, LATE_CAP.to_string())
        } else if only_in_empty_rows {
            let gives = if got.is_finite() { "other values, where zeros are promised" } else { "NaN or infinity" };
            (Cause::EmptyRow, format!("A row that sees no key gives {gives}."))
        } else if let Some(keys) = keys.as_ref().filter(|_| through_mask && self.evidence.others.is_empty()) {
            match self.needs(Feature::KvIndices) {
                true => (Cause::IndexList, format!("The index list is misread: {keys}.")),
                false => (Cause::Mask, format!("The mask is misread: {keys}.")),
            }
        } else if self.passes_in_plain_storage()? {
            let what = if Feature::Paged.is_in(&self.shrunk.case) { "pages" } else { "packed sequences" };
            let proof = "the failing sequence is right when it is stored alone and in one piece";
            (Cause::Layout, format!("The {what} are misread: {proof}."))
        } else if only_scores_are_wrong && self.needs.features == [Feature::Softcap] {
            (Cause::Softcap, OTHER_CAP.to_string())
        } else if let Some((cause, feature)) = blamed {
            let proof = "the right keys are seen, and without that all is well";
            let what = if cause == Cause::Descale { "values" } else { "scores" };
            (cause, format!("The {what} go wrong with {}: {proof}.", feature.phrase()))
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

    /// The one need that has a cause of its own.
    fn blamed_modifier(&mut self) -> Result<Option<(Cause, Feature)>> {
        let roles = self.needs.features.iter().flat_map(|&need| need.roles().map(move |role| (role, need)));
        let blamed =
            roles.filter_map(|(role, need)| if let Role::Blames(cause) = role { Some((cause, need)) } else { None });
        let Ok((cause, need)) = blamed.exactly_one() else { return Ok(None) };
        Ok(self.long_keys_pass_without(need)?.then_some((cause, need)))
    }

    /// A modifier may only be bringing out, in few keys, a fault that many keys show without it.
    fn long_keys_pass_without(&mut self, feature: Feature) -> Result<bool> {
        let limits = self.lab.subject.limits().clone();
        for kv_len in [150, 600] {
            let shape = limits.fitted(Shape { kv_len, ..self.shrunk.case.shape() }, false);
            let long = generate::regrown(&mut Dice::new(&[]), &self.shrunk.case, shape);
            if let Some(case) = limits.without(&generate::ordinary_values(&long, 0), feature)
                && self.lab.fails(&case)?.is_some()
            {
                return Ok(false);
            }
        }
        Ok(true)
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
        if !(Feature::Paged.is_in(&self.shrunk.case) || Feature::Packed.is_in(&self.shrunk.case)) {
            return Ok(false);
        }
        for seen in std::iter::once(self.shrunk).chain(self.evidence.failing.iter().take(6)) {
            let mut alone = seen.case.keep_sequences(&[seen.focus()[BATCH]]);
            if let KvLayout::Paged(paging) = &mut alone.layout.kv {
                *paging = Paging::in_order(seen.case.shape().kv_len.next_power_of_two());
            }
            if self.lab.subject.limits().admit(&alone).is_err() || self.lab.fails(&alone)?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
