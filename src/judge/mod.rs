//! From what a back end did to a verdict. There is no tolerance to set: each
//! element is held to its own derived bound.

mod attempt;
mod bitwise;
mod compare;
mod empty_rows;
mod error_size;
mod parts;
pub mod pooled;
mod subject;
mod trial;

pub use attempt::{Attempt, Results};
pub use bitwise::{Second, second_calls};
pub use compare::{Comparison, Element, compare, error_ratios, explains};
pub use error_size::{ErrorSize, Output, error_size, gradient_error_size, lse_error_size};
pub use parts::{compare_gradient, compare_lse, judged_gradient, lse_bound, open_gradient};
pub use subject::Subject;
pub use trial::Trial;

use crate::backend::Kind;
use crate::case::{Case, Dims, Part, Tensor};
use crate::limits::Promises;
use crate::text::{self, number};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// `nearness` is the largest error over bound among the rows whose full bound was worked out.
    Pass { nearness: f64 },
    /// Within the bound, but an output of zeros would have been too.
    Inconclusive,
    /// With the reason.
    Skipped(String),
    /// With the first part that is wrong.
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
        if let Verdict::Fail(failure) = self { Some(failure) } else { None }
    }
}

/// A case that failed, and how.
#[derive(Clone, Debug)]
pub struct FailedCase {
    pub case: Case,
    pub failure: Failure,
    /// The tensor that was wrong.
    pub output: Option<Tensor>,
    pub promises: Promises,
}

impl FailedCase {
    pub fn new(case: &Case, mut attempt: Attempt) -> Option<FailedCase> {
        let failure = attempt.verdict.failure()?.clone();
        let output = attempt.results.remove(&failure.symptom.part);
        Some(FailedCase {
            case: attempt.as_run.unwrap_or_else(|| case.clone()),
            output,
            failure,
            promises: attempt.promises,
        })
    }

    /// The error of a finite output's worst element, as a fraction of the largest value that it could be.
    pub fn relative_error(&self) -> Option<f64> {
        let worst = self.failure.worst.filter(|worst| worst.part == Part::Out)?;
        Some((f64::from(worst.got?) - worst.expected).abs() / f64::from(self.case.v.largest()).max(1e-30))
    }

    pub fn focus(&self) -> Dims {
        self.failure.worst.map_or([0; 4], |worst| worst.focus(&self.case))
    }

    pub fn is_in_empty_rows(&self) -> bool {
        self.failure.symptom.gist == Gist::EmptyRows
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
    pub gist: Gist,
    /// The tensor whose values are wrong.
    #[serde(default)]
    pub part: Part,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Gist {
    #[serde(rename = "")]
    WrongValues,
    /// They lie only in rows which see no key.
    #[serde(rename = "in empty rows")]
    EmptyRows,
    /// Their bound allows the error, but it is far larger than rounding makes.
    #[serde(rename = "within the bound")]
    WithinBound,
    /// Their bound allows the errors, but they lean one way.
    #[serde(rename = "biased")]
    Biased(pooled::Direction),
    /// An error's words, as [`text::gist`] gives them.
    #[serde(untagged)]
    Message(String),
}

impl Symptom {
    /// Whether both are wrong values from one step. One fault may give NaN in one case and a wrong number in the next.
    pub fn resembles(&self, other: &Symptom) -> bool {
        self == other || (self.is_numeric() && other.is_numeric() && self.part.shares_a_step_with(other.part))
    }

    pub fn is_broken_promise(&self) -> bool {
        matches!((self.kind, &self.gist), (Kind::Nondeterministic | Kind::BatchDependent, Gist::Message(_)))
    }

    pub fn is_bias(&self) -> bool {
        matches!(self.gist, Gist::Biased(_))
    }

    /// Whether there was an output, and some of its values were wrong.
    pub fn is_numeric(&self) -> bool {
        matches!(self.kind, Kind::Mismatch | Kind::NonFinite | Kind::Nondeterministic)
            && !self.is_broken_promise()
            && !self.is_bias()
    }
}

impl Failure {
    fn of_element(element: Element, got: f32, gist: Gist) -> Failure {
        let (part, kind) = (element.part, if got.is_finite() { Kind::Mismatch } else { Kind::NonFinite });
        let mut message = element.quoted(got);
        if kind == Kind::NonFinite && gist == Gist::EmptyRows {
            message = format!("{} is {got}, in a row that sees no key", element.place());
        }
        if element.bound > 1e-30 && kind == Kind::Mismatch {
            message += &format!(": {} times the rounding bound of {}", number(element.ratio()), number(element.bound));
        }
        Failure { symptom: Symptom { kind, gist, part }, message, worst: Some(element) }
    }

    /// Completes "the tensor is ...".
    pub fn wrongness(&self) -> String {
        match self.worst.filter(|worst| worst.got.is_some()) {
            Some(worst) if self.symptom.gist == Gist::WithinBound => {
                let ratio = number((worst.ratio() * 10.0).round() / 10.0);
                format!("within its worst-case bound, but off by {ratio} times what rounding really gives")
            }
            Some(worst) if worst.bound < 1e-30 => "not zero where it must be".to_string(),
            Some(worst) => format!("off by {} times its rounding bound", number(worst.ratio())),
            None => "not finite".to_string(),
        }
    }

    pub fn new(kind: Kind, message: String) -> Failure {
        let symptom = Symptom { kind, gist: Gist::Message(text::gist(&message)), part: Part::Out };
        Failure { symptom, message: text::printable(&message), worst: None }
    }
}
