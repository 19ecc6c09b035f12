//! The sizes of a case that vary apart from each other.

use super::{Limits, Sizes};
use crate::case::Shape;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Extent {
    HeadDim,
    KvLen,
    QLen,
    KvHeads,
    Group,
    Batch,
}

impl Extent {
    pub const ALL: [Extent; 6] = [Self::HeadDim, Self::KvLen, Self::QLen, Self::KvHeads, Self::Group, Self::Batch];
    /// Up to this, a shrunk case's size may be only what it takes to see a wrong number.
    pub const SMALL: usize = 4;

    pub fn of(self, shape: Shape) -> usize {
        [shape.head_dim, shape.kv_len, shape.q_len, shape.kv_heads, shape.group(), shape.batch][self as usize]
    }

    pub fn allowed(self, limits: &Limits) -> Sizes {
        match self {
            Extent::HeadDim => limits.head_dims.clone(),
            Extent::KvLen => limits.kv_lens.clone(),
            Extent::QLen => limits.feasible_q_lens(),
            Extent::KvHeads => Sizes::any(),
            Extent::Group => limits.feasible_groups(),
            Extent::Batch => limits.batches.clone(),
        }
    }

    /// With this size changed, and no other.
    pub fn set(self, old: Shape, size: usize) -> Shape {
        match self {
            Extent::HeadDim => Shape { head_dim: size, ..old },
            Extent::KvLen => Shape { kv_len: size, ..old },
            Extent::QLen => Shape { q_len: size, ..old },
            Extent::KvHeads => Shape { kv_heads: size, q_heads: size * old.group(), ..old },
            Extent::Group => Shape { q_heads: size * old.kv_heads, ..old },
            Extent::Batch => Shape { batch: size, ..old },
        }
    }

    /// Such as "a head size of at most 8" or "65 keys".
    pub fn phrase(self, amount: impl std::fmt::Display) -> String {
        let counted = match self {
            Extent::HeadDim | Extent::Group => return format!("a {} of {amount}", self.noun()),
            Extent::KvLen => "key",
            Extent::QLen => "query",
            Extent::KvHeads => "KV head",
            Extent::Batch => "sequence",
        };
        if amount.to_string() == "exactly 1" {
            format!("exactly 1 {counted}")
        } else {
            crate::text::count(amount, counted)
        }
    }

    pub fn noun(self) -> &'static str {
        ["head size", "key length", "query length", "number of KV heads", "group size", "batch size"][self as usize]
    }

    /// Whether it counts heads or sequences.
    pub fn is_count(self) -> bool {
        matches!(self, Extent::KvHeads | Extent::Group | Extent::Batch)
    }
}
