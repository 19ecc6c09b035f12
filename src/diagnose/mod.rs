//! Says why a case fails: the changed rule under which the oracle agrees with the back end.
//!
//! At two keys most faults look alike, so a cause is claimed only once it has
//! also explained fresh, larger failures. Otherwise the cause is unknown, and
//! the diagnosis says what was measured. `engine` finds the rule, for a back end (`explain`) and for a capture
//! (`examiner`) alike.

mod blame;
mod engine;
mod evidence;
mod examiner;
mod experiments;
mod explain;
mod fingerprint;
mod fit;
mod hints;
mod lab;
mod needs;
mod of_capture;
mod parameters;
mod picture;
mod precision;
mod race;
mod rate;
mod readout;
mod realistic;
mod resize;
mod sizes;
mod survey;
mod suspicion;
mod wrong_result;

pub use evidence::essentials;
pub use examiner::{Examiner, Judgement};
pub use explain::{diagnose, of_bias, of_rare_failure};
pub use lab::Lab;
pub use picture::Picture;
pub use realistic::Realistic;
pub use wrong_result::WrongResult;

use crate::case::Dtype;
use crate::judge::Symptom;
use crate::options::{Cause, Feature, Rule};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What is legal, but no model asks for.
const CORNERS: [Feature; 4] =
    [Feature::NonPositiveScale, Feature::ZeroWindow, Feature::NegativeOffset, Feature::NanPadding];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Diagnosis {
    pub cause: Option<Cause>,
    /// One plain sentence.
    pub sentence: String,
    /// Under this rule the oracle gives what the back end gives.
    pub rule: Option<Rule>,
    /// The failure went away whenever one of these was taken out.
    pub needs: Vec<Feature>,
    /// How else it showed, in cases that have those.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_symptoms: Vec<Symptom>,
    /// The dtypes in which it was seen.
    pub dtypes: Vec<Dtype>,
    /// Larger sizes at which its case passed.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub passing_sizes: resize::PassingSizes,
    /// The values of the function's own parameters with which it does not show.
    #[serde(default, skip_serializing_if = "crate::case::is_default")]
    pub passing_parameters: crate::limits::Parameters,
    /// Only extreme or designed values showed it.
    pub extreme: bool,
    /// The largest error that was seen, as [`FailedCase::relative_error`] gives it.
    pub largest_error: Option<f64>,
    /// Its slopes, as [`FailedCase::bias`] gives them, if the failure is a bias.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub bias: Vec<f64>,
    /// The failure at a model's sizes, with ordinary values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub realistic: Option<Realistic>,
    /// It shows in about one of this many runs of its case, if that has been measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub one_in: Option<u32>,
    /// The case passes alone. Its file holds the calls that it fails after, if they were found.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_earlier_calls: bool,
    /// What the failure needs and what does not matter, as sentences.
    pub conditions: String,
    /// Declarations that would rule the failure out.
    pub hints: Vec<String>,
    pub picture: Option<Picture>,
}

impl Diagnosis {
    /// The hints as a sentence. It must not read as a cure where a declaration only keeps the failing cases away.
    pub fn advice(&self) -> String {
        let is_convention = |hint: &String| {
            ["precision=", "lse=", "lse_", "epsilon=", "headroom=", "align=", "empty_"]
                .iter()
                .any(|option| hint.starts_with(option))
        };
        let warning =
            if self.hints.iter().all(is_convention) { "" } else { "; the fault stays, and such cases go untested" };
        let advice = format!("If that is intended, declare {}{warning}.", self.hints.join(" or "));
        if self.hints.is_empty() { String::new() } else { advice }
    }

    /// Larger is worse: what a model would meet, then what ordinary values show, and then the size of the error.
    pub fn severity(&self) -> (bool, bool, u64) {
        let in_a_model = self.realistic.as_ref().map(|it| it.error).filter(|&error| error > 0.0);
        let error = in_a_model.or(self.largest_error).unwrap_or(Realistic::LARGEST_ERROR);
        let is_corner = self.needs.iter().any(|need| CORNERS.contains(need));
        (in_a_model.is_some() && !is_corner, !self.extreme, error.to_bits())
    }

    /// How many runs of its case it takes to be all but sure of seeing an intermittent failure.
    pub fn runs_to_see_it(&self) -> usize {
        self.one_in.map_or(0, |one_in| 12 * one_in.min(100_000) as usize).max(64)
    }

    /// All of it as one paragraph, the sentence first.
    pub fn detail(&self) -> String {
        let parts = [self.sentence.clone(), self.conditions.clone(), self.advice()].into_iter();
        itertools::join(parts.filter(|part| !part.is_empty()), " ")
    }
}
