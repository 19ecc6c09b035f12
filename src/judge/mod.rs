//! From what a back end did to a verdict. There is no tolerance to set: each
//! element is held to its own derived bound.

mod compare;
mod subject;

pub use compare::{Comparison, Element, compare, error_ratios, explains};
pub use subject::{Attempt, Subject};

use crate::backend::Kind;
use crate::text;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// `nearness` is the largest error over bound among the rows whose full bound was worked out.
    Pass {
        nearness: f64,
    },
    /// Within the bound, but an output of zeros would have been too.
    Inconclusive,
    Skipped(String),
    Fail(Failure),
}

impl Verdict {
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Verdict::Fail(failure) => Some(failure),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub symptom: Symptom,
    pub message: String,
    /// The element furthest outside its bound, where there was an output to judge.
    pub worst: Option<Element>,
}

/// What must stay the same for two failures to count as the same.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Symptom {
    pub kind: Kind,
    /// The gist of an error's message, or [`Symptom::EMPTY_ROWS`].
    pub gist: String,
}

impl Symptom {
    /// Marks wrong values that lie only in rows which see no key.
    pub const EMPTY_ROWS: &str = "in empty rows";

    /// Whether there was an output, and its values were wrong.
    pub fn is_numeric(&self) -> bool {
        matches!(self.kind, Kind::Mismatch | Kind::NonFinite | Kind::Nondeterministic)
    }
}

impl Failure {
    pub fn new(kind: Kind, message: String) -> Failure {
        Failure {
            symptom: Symptom { kind, gist: text::gist(&message) },
            message: text::printable(&message),
            worst: None,
        }
    }
}
