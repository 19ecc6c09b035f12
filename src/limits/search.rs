//! How a back end is best searched. None of this changes which cases it takes.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Search {
    /// Cases are drawn at offsets past 2^31 elements, or with more than 65,535 sequences or heads.
    pub large_indices: bool,
    /// Cases are far smaller than usual, for a fuzzer that learns from many runs.
    pub quick: bool,
    /// Runs on an accelerator, so some cases are large enough to fill one.
    pub accelerator: bool,
    /// Runs on the virtual GPU, so each case has its own order of warps and blocks.
    pub scheduled: bool,
    /// Runs under an interpreter, which would take minutes for a long case.
    pub interpreted: bool,
    /// May have autotune configurations, so each case picks among them.
    pub tuned: bool,
    /// Many cases in a row share these, and nothing else.
    pub compiles_for: Vec<Specialty>,
    /// This many cases in a row share a shape, because each new one is compiled. At least 1.
    pub reuse_shape: u64,
    /// Likewise for the scale, softcap, causality and window.
    pub reuse_options: u64,
    pub favoured: Favoured,
}

impl Search {
    /// Whether a change to a case's options may cost a compile.
    pub fn compiles(&self) -> bool {
        !self.compiles_for.is_empty() || self.reuse_shape > 1 || self.reuse_options > 1
    }
}

/// A real model's numbers, which are drawn more often than others. Floats are kept as their f32 bits, to be hashed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Favoured {
    pub left_window: Option<usize>,
    pub softcap: Option<u32>,
    pub scale: Option<u32>,
}

/// Something for each value of which a back end compiles another kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Specialty {
    Dtype,
    /// V's head size too.
    HeadDim,
    Heads,
    /// The number of query heads for each KV head.
    Group,
    PageSize,
    Strides,
    Scale,
    Softcap,
    Causal,
    Window,
    /// Whether there is a bias, ALiBi, sinks, a log-sum-exp and a backward pass.
    Modifiers,
}
