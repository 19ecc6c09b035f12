//! What a test is: its tensors, its options, and who sees whom.
//!
//! A [`Case`] says what the right answer is. Which cases a back end takes is left to `limits`, what is done with each
//! option to `options`, and the bytes that a back end is given to `call`.

mod capacity;
mod dtype;
mod earlier;
mod listing;
mod modifiers;
mod part;
mod quantised;
mod range;
mod recipe;
mod storage;
mod tensor;
mod visibility;

pub use capacity::{MAX_ELEMENTS, check_elements, check_room, check_size, count_elements, times_in_room};
pub use dtype::{Dtype, bf16_bits, power_of_two, with_fraction_bits};
pub use earlier::{Change, Earlier};
pub use listing::Listing;
pub use modifiers::{HIDING, RowModifiers};
pub use part::Part;
pub use quantised::{Code, Descales, Quantised};
pub use range::Reach;
pub use recipe::{Pattern, Recipe, mix};
pub use storage::{Axis, AxisOrder, Execution, Garbage, KvLayout, Layout, Paging, Slack, Storage};
pub use tensor::{BATCH, COLUMN, Dims, HEAD, ROW, RowIndex, Tensor, indices};
pub use visibility::{Sequence, Window};

// A Rust back end takes all that it needs from here. Nothing in this folder uses these.
pub use crate::call::*;
pub use crate::limits::*;
pub use crate::options::Input;
pub use crate::oracle::Precision;

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// One attention problem. Cloning is cheap: tensors share their values.
///
/// A reproducer stores each field under its name, so a name never changes, and a new field is left out while it is off.
/// Tensors are stored apart, as `options::Input` lists them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Case {
    /// `[batch, q_heads, q_len, head_dim]`
    #[serde(skip)]
    pub q: Tensor,
    /// `[batch, kv_heads, kv_len, head_dim]`
    #[serde(skip)]
    pub k: Tensor,
    /// `[batch, kv_heads, kv_len, value_dim]`
    #[serde(skip)]
    pub v: Tensor,
    /// `None` is 1/sqrt(head_dim).
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub causal: bool,
    pub window: Window,
    /// A row sees only keys of its own chunk. Chunks have this many columns, and the first starts at column 0.
    #[serde(skip_serializing_if = "is_default")]
    pub chunk: Option<usize>,
    /// Empty, or a list of `[first, last]` for each sequence. A row also sees every key of a span that it stands in.
    #[serde(skip_serializing_if = "is_default")]
    pub spans: Vec<Vec<[i32; 2]>>,
    /// One for each batch entry.
    pub sequences: Vec<Sequence>,
    /// `[batch, 1 or q_heads, q_len, kv_len]`; a zero hides the key.
    #[serde(skip)]
    pub mask: Option<Tensor>,
    /// The mask is passed as a list of keys for each row.
    #[serde(skip_serializing_if = "is_default")]
    pub kv_indices: Option<Listing>,
    /// Added to the scores after the softcap. Each axis has the scores' size or 1, and -inf hides the key.
    #[serde(skip)]
    pub bias: Option<Tensor>,
    /// `[1, q_heads, 1, 1]`. A score falls by its head's slope for each column between the row and the key.
    #[serde(skip)]
    pub alibi_slopes: Option<Tensor>,
    /// `[1, q_heads, 1, 1]`: the score of one more key, whose value is zero.
    #[serde(skip)]
    pub sinks: Option<Tensor>,
    /// The gradient of the output. With it, dQ, dK and dV are judged too.
    #[serde(skip)]
    pub d_out: Option<Tensor>,
    /// K and V are stored as codes. They hold each code times its descale.
    #[serde(skip_serializing_if = "is_default")]
    pub quantised: Option<Quantised>,
    /// Of the sizes that [`Descales::dims`] gives. A quantised case has both, and any other neither.
    #[serde(skip)]
    pub k_descale: Option<Tensor>,
    #[serde(skip)]
    pub v_descale: Option<Tensor>,
    /// There if Q is codes too. It has an entry for each query head, even where a group of them shares one.
    #[serde(skip)]
    pub q_descale: Option<Tensor>,
    /// V is a view of the first columns of K.
    #[serde(skip_serializing_if = "is_default")]
    pub shared_kv: bool,
    /// What replaces K and V outside `kv_start..kv_end` when they are lowered.
    pub garbage: Option<Garbage>,
    #[serde(skip_serializing_if = "is_default")]
    pub layout: Layout,
    #[serde(skip_serializing_if = "is_default")]
    pub execution: Execution,
    /// The log-sum-exp is judged too.
    #[serde(skip_serializing_if = "is_default")]
    pub lse: bool,
    /// A file has these beside the case.
    #[serde(skip_serializing_if = "is_default", skip_deserializing)]
    pub earlier: Earlier,
    /// Its values are random, so its rounding errors must also cancel: see `judge::pooled`.
    #[serde(skip_serializing_if = "is_default")]
    pub pooled: bool,
    /// The values of the function's own keywords.
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: BTreeMap<String, serde_json::Value>,
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    pub batch: usize,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub q_len: usize,
    pub kv_len: usize,
    pub head_dim: usize,
    pub value_dim: usize,
}

impl Shape {
    pub const LEAST: Shape =
        Shape { batch: 1, q_heads: 1, kv_heads: 1, q_len: 1, kv_len: 1, head_dim: 1, value_dim: 1 };

    /// The number of scores: the first measure of a case's size.
    pub fn cells(&self) -> usize {
        self.batch * self.q_heads * self.q_len * self.kv_len
    }

    /// Whether it has far more keys, queries, heads or sequences than most cases.
    pub fn is_large(&self) -> bool {
        self.q_len.max(self.kv_len) > 1024 || self.batch.max(self.q_heads) > 128
    }

    /// Whether an experiment around a case of shape `old` may have this one. With both lengths grown, a long case
    /// would take many gigabytes.
    pub fn is_within_reach_of(&self, old: Shape) -> bool {
        self.cells() <= (64 * old.cells()).max(1 << 22)
    }

    /// How many query heads read each KV head.
    pub fn group(&self) -> usize {
        self.q_heads / self.kv_heads
    }

    pub fn q_dims(&self) -> Dims {
        [self.batch, self.q_heads, self.q_len, self.head_dim]
    }

    pub fn k_dims(&self) -> Dims {
        [self.batch, self.kv_heads, self.kv_len, self.head_dim]
    }

    pub fn v_dims(&self) -> Dims {
        [self.batch, self.kv_heads, self.kv_len, self.value_dim]
    }

    pub fn out_dims(&self) -> Dims {
        [self.batch, self.q_heads, self.q_len, self.value_dim]
    }

    pub fn score_dims(&self) -> Dims {
        [self.batch, self.q_heads, self.q_len, self.kv_len]
    }

    /// The multiply-adds of a forward pass in which every row sees every key.
    pub fn work(&self) -> usize {
        self.cells() * (self.head_dim + self.value_dim)
    }

    pub fn mask_dims(&self) -> Dims {
        [self.batch, 1, self.q_len, self.kv_len]
    }
}

impl Case {
    /// Attention with no option set: every query sees every key.
    pub fn plain(q: Tensor, k: Tensor, v: Tensor) -> Case {
        let sequences = vec![Sequence::whole(q.dims()[ROW], k.dims()[ROW]); q.dims()[BATCH]];
        Case { q, k, v, sequences, ..Case::default() }
    }

    /// Every score is zero, and every value is `value`.
    pub fn level(shape: Shape, dtype: Dtype, value: f32) -> Case {
        let filled = |dims, value| Tensor::from_recipe(dims, dtype, Recipe::constant(value));
        Case::plain(filled(shape.q_dims(), 0.0), filled(shape.k_dims(), 0.0), filled(shape.v_dims(), value))
    }

    pub fn shape(&self) -> Shape {
        let [batch, q_heads, q_len, head_dim] = self.q.dims();
        let [_, kv_heads, kv_len, value_dim] = self.v.dims();
        Shape { batch, q_heads, kv_heads, q_len, kv_len, head_dim, value_dim }
    }

    /// The dtype of the output, which is also what a back end may round intermediates to. Each tensor has its own.
    pub fn out_dtype(&self) -> Dtype {
        self.quantised.and_then(|own| own.output).unwrap_or(self.q.dtype())
    }

    pub fn default_scale(&self) -> f64 {
        1.0 / (self.q.dims()[COLUMN] as f64).sqrt()
    }

    pub fn effective_scale(&self) -> f64 {
        self.scale.unwrap_or_else(|| self.default_scale())
    }

    pub fn has_default_scale(&self) -> bool {
        (self.effective_scale() / self.default_scale() - 1.0).abs() < 1e-7
    }

    pub fn inputs(&self) -> [&Tensor; 3] {
        [&self.q, &self.k, &self.v]
    }

    pub fn inputs_mut(&mut self) -> [&mut Tensor; 3] {
        [&mut self.q, &mut self.k, &mut self.v]
    }

    /// A copy with one change made to every sequence.
    pub fn with_sequences(&self, change: impl FnMut(&mut Sequence)) -> Case {
        self.with(|case| case.sequences.iter_mut().for_each(change))
    }

    /// A copy with one change made.
    pub fn with(&self, change: impl FnOnce(&mut Case)) -> Case {
        let mut copy = self.clone();
        change(&mut copy);
        copy
    }
}
