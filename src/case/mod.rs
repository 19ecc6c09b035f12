//! What a test is: tensors, options, who sees whom, and how it is stored.
//!
//! A [`Case`] holds meaning. [`Limits`] say which cases a back end takes, and
//! [`Call`] lowers a case to the buffers and arguments that it is given.

mod array;
mod call;
mod declaration;
mod dtype;
mod edit;
mod execution;
mod feature;
mod given;
mod limits;
pub mod memory;
mod modifiers;
mod paging;
mod part;
mod precision;
mod range;
mod recipe;
mod sizes;
mod storage;
mod tensor;
mod validate;
mod visibility;

pub use array::{Array, Element, Far};
pub use call::{Call, Input, Options};
pub use declaration::{Declaration, Keyword, Route};
pub use dtype::Dtype;
pub use execution::{Execution, Specialty};
pub use feature::Feature;
pub use limits::{
    Align, Bias, BiasDtypes, Causal, Favoured, Lengths, Limits, Native, Scales, Strides, Values, Windows,
};
pub use modifiers::RowModifiers;
pub use part::Part;
pub use precision::{EmptyLse, EmptyRows, LseBase, Precision, Promises, Roundings};
pub use range::Reach;
pub use recipe::{Pattern, Recipe, mix};
pub use sizes::Sizes;
pub use storage::{Axis, AxisOrder, Garbage, KvLayout, Layout, Paging, Storage};
pub use tensor::{BATCH, COLUMN, Dims, HEAD, ROW, Tensor, indices};
pub use validate::{check_elements, check_size};
pub use visibility::{Sequence, Window};

use serde::{Deserialize, Serialize};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

/// One attention problem. Cloning is cheap: tensors share their values.
#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    /// `[batch, q_heads, q_len, head_dim]`
    pub q: Tensor,
    /// `[batch, kv_heads, kv_len, head_dim]`
    pub k: Tensor,
    /// `[batch, kv_heads, kv_len, value_dim]`
    pub v: Tensor,
    /// `None` is 1/sqrt(head_dim).
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub causal: bool,
    pub window: Window,
    /// One for each batch entry.
    pub sequences: Vec<Sequence>,
    /// `[batch, 1 or q_heads, q_len, kv_len]`; a zero hides the key.
    pub mask: Option<Tensor>,
    /// Added to the scores after the softcap. Each axis has the scores' size or 1, and -inf hides the key.
    pub bias: Option<Tensor>,
    /// `[1, q_heads, 1, 1]`. A score falls by its head's slope for each column between the row and the key.
    pub alibi_slopes: Option<Tensor>,
    /// `[1, q_heads, 1, 1]`: the score of one more key, whose value is zero.
    pub sinks: Option<Tensor>,
    /// The log-sum-exp is judged too.
    pub lse: bool,
    /// The gradient of the output. With it, dQ, dK and dV are judged too.
    pub d_out: Option<Tensor>,
    /// What replaces K and V outside `kv_start..kv_end` when they are lowered.
    pub garbage: Option<Garbage>,
    pub layout: Layout,
    pub execution: Execution,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    /// The number of scores: the first measure of a case's size.
    pub fn cells(&self) -> usize {
        self.batch * self.q_heads * self.q_len * self.kv_len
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
        Case {
            q,
            k,
            v,
            scale: None,
            softcap: None,
            causal: false,
            window: Window::OPEN,
            sequences,
            mask: None,
            bias: None,
            alibi_slopes: None,
            sinks: None,
            lse: false,
            d_out: None,
            garbage: None,
            layout: Layout::default(),
            execution: Execution::default(),
        }
    }

    pub fn shape(&self) -> Shape {
        let [batch, q_heads, q_len, head_dim] = self.q.dims();
        let [_, kv_heads, kv_len, value_dim] = self.v.dims();
        Shape { batch, q_heads, kv_heads, q_len, kv_len, head_dim, value_dim }
    }

    /// The dtype of the output, which follows Q's.
    pub fn dtype(&self) -> Dtype {
        self.q.dtype()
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

    pub fn optional_tensors(&self) -> [Option<&Tensor>; 5] {
        [&self.mask, &self.bias, &self.alibi_slopes, &self.sinks, &self.d_out].map(Option::as_ref)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs().into_iter().chain(self.optional_tensors().into_iter().flatten())
    }

    /// Equal for equal cases, within one run of the program.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.lse, self.execution, self.optional_tensors().map(|tensor| tensor.is_some())).hash(&mut hasher);
        for tensor in self.tensors() {
            (tensor.dims(), tensor.dtype(), tensor.storage, tensor.checksum()).hash(&mut hasher);
        }
        let numbers =
            [self.scale, self.softcap, self.garbage.map(|g| g.key().into()), self.garbage.map(|g| g.value().into())];
        (numbers.map(|x| x.map(f64::to_bits)), self.causal, self.window, &self.sequences, self.layout)
            .hash(&mut hasher);
        hasher.finish()
    }

    /// A copy with one change made.
    pub fn with(&self, change: impl FnOnce(&mut Case)) -> Case {
        let mut copy = self.clone();
        change(&mut copy);
        copy
    }
}

/// One line, naming only what differs from plain attention.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shape = self.shape();
        write!(f, "{}, q {:?}, k {:?}", self.dtype(), shape.q_dims(), shape.k_dims())?;
        if shape.value_dim != shape.head_dim {
            write!(f, ", v {:?}", shape.v_dims())?;
        }
        if let Some(scale) = self.scale {
            write!(f, ", scale {}", scale as f32)?;
        }
        if let Some(softcap) = self.softcap {
            write!(f, ", softcap {softcap}")?;
        }
        if self.causal {
            write!(f, ", causal")?;
        }
        if self.window != Window::OPEN {
            write!(f, ", window {}", self.window)?;
        }
        let each = |field: fn(&Sequence) -> i64| self.sequences.iter().map(field).collect::<Vec<_>>();
        for (feature, name, values) in [
            (Feature::Offset, "q_offset", each(|s| s.q_offset)),
            (Feature::RaggedQueries, "q_len", each(|s| s.q_len as i64)),
            (Feature::LeftPadding, "kv_start", each(|s| s.kv_start as i64)),
            (Feature::RightPadding, "kv_end", each(|s| s.kv_end as i64)),
        ] {
            if feature.is_in(self) {
                let more = if values.len() > 20 { "..." } else { "" };
                write!(f, ", {name} {:?}{more}", &values[..values.len().min(20)])?;
            }
        }
        if let Some(bias) = &self.bias {
            write!(f, ", {} bias {:?}", bias.dtype(), bias.dims())?;
        }
        use Feature::{Alibi, FarOffsets, Gradients, Lse, Mask, NanPadding, Packed, Sinks, Strided};
        for feature in [Mask, Alibi, Sinks, Lse, Gradients, NanPadding, Strided, FarOffsets, Packed] {
            if feature.is_in(self) {
                write!(f, ", {feature}")?;
            }
        }
        if let KvLayout::Paged(paging) = self.layout.kv {
            write!(f, ", pages of {}", paging.page_size)?;
        }
        if self.execution.schedule != 0 {
            write!(f, ", schedule {}", self.execution.schedule)?;
        }
        Ok(())
    }
}
