//! From what a back end did to a verdict. There is no tolerance to set: each
//! element is held to its own derived bound.

mod compare;
mod empty_rows;
mod error_size;
mod parts;
mod subject;

pub use compare::{Comparison, Element, compare, error_ratios, explains};
pub use error_size::{ErrorSize, error_size, gradient_error_size, is_as_coarse_as, lse_error_size};
pub use parts::{compare_gradient, compare_lse, judged_gradient, lse_bound, open_gradient};
pub use subject::{Attempt, Results, Subject};

use crate::backend::Kind;
use crate::case::Part;
use crate::text::{self, number};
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
    /// Of two parts together: the first failure, or else the weaker outcome.
    pub fn and(self, other: Verdict) -> Verdict {
        match (self, other) {
            (Verdict::Pass { nearness: a }, Verdict::Pass { nearness: b }) => Verdict::Pass { nearness: a.max(b) },
            (failed @ Verdict::Fail(_), _) | (_, failed @ Verdict::Fail(_)) => failed,
            (Verdict::Pass { .. }, weaker) | (weaker, _) => weaker,
        }
    }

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
    /// The tensor whose values are wrong.
    #[serde(default)]
    pub part: Part,
}

impl Symptom {
    /// Marks wrong values that lie only in rows which see no key.
    pub const EMPTY_ROWS: &str = "in empty rows";
    /// Marks an error that its bound allows, but that is far larger than rounding makes.
    pub const WITHIN_BOUND: &str = "within the bound";

    /// Whether both are wrong values from one step. One fault may give NaN in one case and a wrong number in the next.
    pub fn resembles(&self, other: &Symptom) -> bool {
        self == other || (self.is_numeric() && other.is_numeric() && self.part.shares_a_step_with(other.part))
    }

    /// Whether there was an output, and its values were wrong.
    pub fn is_numeric(&self) -> bool {
        matches!(self.kind, Kind::Mismatch | Kind::NonFinite | Kind::Nondeterministic)
    }
}

impl Failure {
    fn of_element(element: Element, got: f32, gist: &str) -> Failure {
        let (part, kind) = (element.part, if got.is_finite() { Kind::Mismatch } else { Kind::NonFinite });
        let index = &element.index[..if part == Part::Lse { 3 } else { 4 }];
        let mut message = format!("{part}{index:?} is {got}, expected {}", element.expected as f32);
        if kind == Kind::NonFinite && gist == Symptom::EMPTY_ROWS {
            message = format!("{part}{index:?} is {got}, in a row that sees no key");
        }
        if element.bound > 1e-30 && kind == Kind::Mismatch {
            message += &format!(": {} times the rounding bound of {}", number(element.ratio()), number(element.bound));
        }
        Failure { symptom: Symptom { kind, gist: gist.to_string(), part }, message, worst: Some(element) }
    }

    pub fn new(kind: Kind, message: String) -> Failure {
        Failure {
            symptom: Symptom { kind, gist: text::gist(&message), part: Part::Out },
            message: text::printable(&message),
            worst: None,
        }
    }
}
