//! Says why a case fails: the changed rule under which the oracle agrees with the back end.
//!
//! At two keys most faults look alike, so a cause is claimed only once it has
//! also explained fresh, larger failures. Otherwise the cause is unknown, and
//! the diagnosis says what was measured. `engine` finds the rule, for a back end (`explain`) and for a capture
//! (`examiner`) alike.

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
mod readout;
mod resize;
mod survey;
mod suspicion;
mod wrong_result;

pub use evidence::essentials;
pub use examiner::{Examiner, Judgement};
pub use explain::diagnose;
pub use lab::Lab;
pub use picture::Picture;
pub use resize::Extent;
pub use wrong_result::WrongResult;

use crate::case::Dtype;
use crate::judge::Symptom;
use crate::options::{Cause, Feature, Rule};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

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
    /// The case passes in a fresh worker, so its file does not reproduce the failure alone.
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
            ["precision=", "lse=", "lse_", "align=", "empty_"].iter().any(|option| hint.starts_with(option))
        };
        let warning =
            if self.hints.iter().all(is_convention) { "" } else { "; the fault stays, and such cases go untested" };
        let advice = format!("If that is intended, declare {}{warning}.", self.hints.join(" or "));
        if self.hints.is_empty() { String::new() } else { advice }
    }

    /// All of it as one paragraph, the sentence first.
    pub fn detail(&self) -> String {
        let parts = [self.sentence.clone(), self.conditions.clone(), self.advice()].into_iter();
        itertools::join(parts.filter(|part| !part.is_empty()), " ")
    }
}
