//! What a back end promises about its results.

use crate::case::Case;
use crate::oracle::{Arithmetic, Precision};
use serde::{Deserialize, Serialize};

/// What a row that sees no key must give.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum EmptyRows {
    /// Any value but NaN and infinity, since a softmax of nothing is undefined.
    #[default]
    Finite,
    /// Those too, and so in the gradients of its head.
    Any,
    Zero,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
pub enum LseBase {
    #[default]
    #[serde(rename = "natural")]
    Natural,
    #[serde(rename = "base-2")]
    #[value(name = "base-2")]
    Two,
}

impl LseBase {
    /// What the natural log-sum-exp is multiplied by.
    pub fn factor(self) -> f64 {
        if self == LseBase::Two { std::f64::consts::LOG2_E } else { 1.0 }
    }
}

/// The log-sum-exp of a row that sees no key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum EmptyLse {
    /// -inf, which is the log of an empty sum, or a finite value.
    #[default]
    Usual,
    /// It is not judged.
    Any,
    #[serde(rename = "-inf")]
    #[value(name = "-inf")]
    NegativeInfinity,
    #[serde(rename = "inf")]
    #[value(name = "inf")]
    Infinity,
    Zero,
}

impl EmptyLse {
    pub fn value(self) -> Option<f64> {
        match self {
            EmptyLse::Usual | EmptyLse::Any => None,
            EmptyLse::NegativeInfinity => Some(f64::NEG_INFINITY),
            EmptyLse::Infinity => Some(f64::INFINITY),
            EmptyLse::Zero => Some(0.0),
        }
    }
}

/// What is added to the softmax's denominator, as the bits of an f32 so that it can be hashed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Epsilon(u32);

impl From<f32> for Epsilon {
    fn from(epsilon: f32) -> Epsilon {
        Epsilon(epsilon.to_bits())
    }
}

/// What an output is held to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Promises {
    pub precision: Precision,
    pub epsilon: Epsilon,
    pub headroom: Option<u16>,
    pub empty_rows: EmptyRows,
    pub lse_base: LseBase,
    pub empty_lse: EmptyLse,
    pub lse_without_sinks: bool,
    /// The same call gives the same bits.
    pub deterministic: bool,
    /// A sequence gets the same bits alone as in any batch, and whatever its hidden keys hold.
    pub batch_invariant: bool,
}

impl Promises {
    pub fn arithmetic(self) -> Arithmetic {
        Arithmetic {
            precision: self.precision,
            epsilon: f32::from_bits(self.epsilon.0).into(),
            headroom: self.headroom,
        }
    }

    pub fn are_bitwise(self) -> bool {
        self.deterministic || self.batch_invariant
    }

    /// The case whose log-sum-exp is given, if that is not `case` itself.
    pub fn case_of_lse(self, case: &Case) -> Option<Case> {
        (self.lse_without_sinks && case.sinks.is_some()).then(|| Case { sinks: None, ..case.clone() })
    }

    /// An empty row's values are judged only where zeros are promised.
    pub fn covers(self, case: &Case, row: [usize; 3]) -> bool {
        self.empty_rows == EmptyRows::Zero || !case.is_empty_row(row)
    }
}
