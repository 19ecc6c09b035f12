//! The tensors that a back end can give back.

use super::{Case, Dims};
use serde::{Deserialize, Serialize};

/// In the order in which they are judged: a wrong one makes those after it wrong too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    #[default]
    Out,
    /// The log of the softmax's denominator, `[batch, q_heads, q_len, 1]`.
    Lse,
    Dv,
    Dq,
    Dk,
}

impl Part {
    pub const GRADIENTS: [Part; 3] = [Part::Dv, Part::Dq, Part::Dk];

    pub fn is_gradient(self) -> bool {
        self >= Part::Dv
    }

    /// Whether it has a row for each key, and not for each query.
    pub fn follows_keys(self) -> bool {
        matches!(self, Part::Dk | Part::Dv)
    }

    /// Whether one step computes both: the forward output, the log-sum-exp or the backward pass.
    pub fn shares_a_step_with(self, other: Part) -> bool {
        self == other || (self.is_gradient() && other.is_gradient())
    }

    pub fn phrase(self) -> &'static str {
        match self {
            Part::Out => "the output",
            Part::Lse => "the log-sum-exp",
            Part::Dv => "dV",
            Part::Dq => "dQ",
            Part::Dk => "dK",
        }
    }
}

impl Case {
    /// What is asked of a back end.
    pub fn parts(&self) -> impl Iterator<Item = Part> + use<> {
        let gradients = self.d_out.is_some().then_some(Part::GRADIENTS).into_iter().flatten();
        [Part::Out].into_iter().chain(self.lse.then_some(Part::Lse)).chain(gradients)
    }

    pub fn dims_of(&self, part: Part) -> Dims {
        let shape = self.shape();
        match part {
            Part::Out => shape.out_dims(),
            Part::Lse => [shape.batch, shape.q_heads, shape.q_len, 1],
            Part::Dv => shape.v_dims(),
            Part::Dq => shape.q_dims(),
            Part::Dk => shape.k_dims(),
        }
    }

    /// The same problem with only the output asked for.
    pub fn forward_only(&self) -> Case {
        self.with(|case| (case.lse, case.d_out) = (false, None))
    }
}
