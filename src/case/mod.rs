//! What a test is: tensors, options, who sees whom, and how it is stored.
//!
//! A [`Case`] holds meaning. [`Limits`] say which cases a back end takes, and
//! [`Call`] lowers a case to the buffers and arguments that it is given.

mod array;
mod call;
mod declaration;
mod dtype;
mod edit;
mod feature;
mod limits;
mod paging;
mod precision;
mod range;
mod recipe;
mod sizes;
mod storage;
mod tensor;
mod validate;
mod visibility;

pub use array::{Array, Element};
pub use call::{Call, Options};
pub use declaration::{Declaration, Keyword, Route};
pub use dtype::Dtype;
pub use feature::Feature;
pub use limits::{Align, Causal, Favoured, Lengths, Limits, Native, Scales, Strides, Values, Windows};
pub use precision::{EmptyRows, Precision, Promises, Roundings};
pub use range::{F16_CEILING, Reach};
pub use recipe::{Pattern, Recipe, mix};
pub use sizes::Sizes;
pub use storage::{AxisOrder, Garbage, KvLayout, Layout, Paging, Storage};
pub use tensor::{BATCH, COLUMN, Dims, HEAD, ROW, Tensor, indices};
pub use validate::check_size;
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
    /// What replaces K and V outside `kv_start..kv_end` when they are lowered.
    pub garbage: Option<Garbage>,
    pub layout: Layout,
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
            garbage: None,
            layout: Layout::default(),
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

    /// Equal for equal cases, within one run of the program.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for tensor in self.inputs().into_iter().chain(&self.mask) {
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
                write!(f, ", {name} {values:?}")?;
            }
        }
        for feature in [Feature::Mask, Feature::NanPadding, Feature::Strided, Feature::Packed] {
            if feature.is_in(self) {
                write!(f, ", {feature}")?;
            }
        }
        if let KvLayout::Paged(paging) = self.layout.kv {
            write!(f, ", pages of {}", paging.page_size)?;
        }
        Ok(())
    }
}
