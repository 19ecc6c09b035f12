//! Causes that no changed rule expresses, found by experiment.

use super::explain::{CONFIRMATIONS, Inquiry};
use super::readout::Readout;
use super::{Cause, Seen, wording};
use crate::backend::Kind;
use crate::case::{BATCH, Case, Feature, KvLayout, Paging, ROW, Shape};
use crate::generate::{self, Dice};
use crate::judge::Symptom;
use crate::text::number;
use anyhow::Result;
use itertools::Itertools;

impl Inquiry<'_, '_> {
    /// Like `by_experiment`, for the log-sum-exp and the gradients.
    pub(super) fn of_other_parts(&self) -> (Option<Cause>, String) {
        let (failure, name) = (&self.shrunk.failure, self.part().phrase());
        let failing = || std::iter::once(self.shrunk).chain(&self.evidence.failing);
        let in_padding = |seen: &Seen| {
            seen.failure.worst.is_some_and(|worst| {
                worst.part.follows_keys() && !seen.case.sequences[worst.index[BATCH]].keys().contains(&worst.index[ROW])
            })
        };
        let has_empty_rows = |case: &Case| Feature::EmptyRows.is_in(case);
        let needs_empty_rows = failing().all(|seen| has_empty_rows(&seen.case))
            && self.evidence.failing.len() >= CONFIRMATIONS
            && (failure.symptom.kind == Kind::NonFinite || !self.evidence.passing.iter().all(has_empty_rows));
        if self.needs(Feature::NanPadding) {
            (Some(Cause::Padding), format!("NaN in the padding reaches {name}, as it does through 0 * NaN."))
        } else if failure.symptom.gist == Symptom::EMPTY_ROWS || needs_empty_rows {
            (Some(Cause::EmptyRow), format!("A row that sees no key spoils {name}, though the output is right."))
        } else if failing().all(in_padding) {
            (Some(Cause::Padding), format!("Padding gets a gradient other than zero in {name}."))
        } else {
            (None, format!("Cause unknown: the output is right, but {name} is {}.", wording::wrongness(failure.worst)))
        }
    }

    /// Where no experiment names a cause, the sentence says what is known.
    pub(super) fn by_experiment(&mut self) -> Result<(Option<Cause>, String)> {
        let failure = &self.shrunk.failure;
        let in_empty_rows = |seen: &Seen| seen.failure.symptom.gist == Symptom::EMPTY_ROWS;
        let got = self.shrunk.output.as_ref().map_or(f32::NAN, |output| output.at(self.shrunk.focus()));
        let wrong_rows = self.wrong_rows();
        let row =
            wrong_rows.iter().copied().find(|&row| row == self.shrunk.focus()[ROW]).or(wrong_rows.first().copied());
        let keys = self.readout.as_ref().zip(row).map(|(readout, row)| readout.describe(row));
        let through_mask = self.own.as_ref().is_some_and(|own| own.case.mask.is_some());
        let mismatch = failure.symptom.kind == Kind::Mismatch;
        let modifiers = [(Cause::Bias, Feature::Bias), (Cause::Alibi, Feature::Alibi), (Cause::Sinks, Feature::Sinks)];
        let modifier = modifiers.into_iter().filter(|&(_, feature)| self.needs(feature)).exactly_one().ok();
        let modifier = match modifier {
            Some((_, feature)) if !self.long_keys_pass_without(feature)? => None,
            modifier => modifier,
        };
        let (cause, sentence) = if self.needs(Feature::NanPadding) {
            (Cause::Padding, "NaN in the padding reaches the output, as it does through 0 * NaN.".to_string())
        } else if self.needs(Feature::Softcap) && self.shows_softcap_after_mask()? {
            (
                Cause::Softcap,
                "The softcap is applied after the mask, so hidden keys score -softcap and get weight.".to_string(),
            )
        } else if in_empty_rows(self.shrunk)
            && self.evidence.failing.iter().chain(&self.evidence.others).all(in_empty_rows)
        {
            let gives = if got.is_finite() { "other values, where zeros are promised" } else { "NaN or infinity" };
            (Cause::EmptyRow, format!("A row that sees no key gives {gives}."))
        } else if let Some(keys) = keys.as_ref().filter(|_| through_mask && self.evidence.others.is_empty()) {
            (Cause::Mask, format!("The mask is misread: {keys}."))
        } else if self.passes_in_plain_storage()? {
            let what = if Feature::Paged.is_in(&self.shrunk.case) { "pages" } else { "packed sequences" };
            (
                Cause::Layout,
                format!(
                    "The {what} are misread: the failing sequence is right when it is stored alone and in one piece."
                ),
            )
        } else if mismatch
            && keys.is_none()
            && self.needs.features == [Feature::Softcap]
            && self.needs.ordinary == Some(true)
        {
            (
                Cause::Softcap,
                "The softcap is not cap * tanh(score / cap): the right keys are seen, and without it all is well."
                    .to_string(),
            )
        } else if let Some((cause, feature)) =
            modifier.filter(|_| mismatch && keys.is_none() && self.needs.ordinary == Some(true))
        {
            (
                cause,
                format!(
                    "The scores go wrong with {}: the right keys are seen, and without that all is well.",
                    feature.phrase()
                ),
            )
        } else {
            let symptom = match (&keys, failure.worst) {
                (Some(keys), _) => keys.clone(),
                (None, Some(worst)) if mismatch && worst.bound > 0.0 => {
                    format!("the output is off by {} times its rounding bound", number(worst.ratio()))
                }
                _ => format!("the output holds {got}"),
            };
            return Ok((None, format!("Cause unknown: {symptom}.")));
        };
        Ok((Some(cause), sentence))
    }

    /// A modifier may only be bringing out, in few keys, a fault that many keys show without it.
    fn long_keys_pass_without(&mut self, feature: Feature) -> Result<bool> {
        let limits = self.lab.subject.limits().clone();
        for kv_len in [150, 600] {
            let shape = generate::fitted(Shape { kv_len, ..self.shrunk.case.shape() }, &limits, false);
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
            let [batch, head, row, _] = seen.focus();
            if Readout::measure(self.lab, &seen.case, batch, head)?
                .is_some_and(|readout| readout.shows_softcap_after_mask(row))
            {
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
