//! What a back end says about itself.
//!
//! A [`Declaration`] is what its author writes. [`Declaration::route`] interprets that, once, as three things: the
//! cases that it takes ([`Limits`]), what its results are held to ([`Promises`]), and how best to search it
//! ([`Search`]). Nothing else reads a declaration.

mod alignment;
mod declaration;
mod extent;
mod keyword;
mod model;
mod narrowing;
mod promises;
mod search;
mod shapes;
mod sizes;

pub use alignment::Native;
pub use declaration::{Declaration, Route};
pub use extent::Extent;
pub use keyword::{Keyword, Options};
pub use model::Model;
pub use narrowing::Narrowing;
pub use promises::{EmptyLse, EmptyRows, LseBase, Promises};
pub use search::{Favoured, Search, Specialty};
pub use sizes::Sizes;

use crate::case::{AxisOrder, COLUMN, Case, Code, Descales, Dtype, Storage, Window};
use serde::{Deserialize, Serialize};

macro_rules! choices {
    ($(#[$doc:meta])* $name:ident { $($variants:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($variants)* }
    };
}

choices! {
    /// Which `q_offset` a back end assumes or can be told.
    Align {
        /// Not declared: only cases on which every convention agrees.
        #[default]
        Square,
        TopLeft,
        BottomRight,
        /// One offset of zero or more for the whole batch.
        Shared,
        Any,
    }
}
choices! { Causal { #[default] Never, Optional, Always } }
choices! {
    Windows {
        #[default]
        None,
        /// The right side stays open.
        Left,
        /// Both sides are given, or neither.
        Closed,
        /// Both sides are equal.
        Symmetric,
        Any,
    }
}
choices! { Scales { Default, Positive, Nonzero, #[default] Any } }
choices! { Values { #[default] Any, Ordinary } }
choices! { Lengths { #[default] Any, Equal, QAtMostKv } }
choices! {
    Strides {
        Contiguous,
        /// Rows are contiguous and start on 16-byte boundaries if the head size lets them.
        Aligned,
        /// Rows are contiguous.
        Rows,
        #[default]
        Any,
    }
}

choices! { BiasDtypes { #[default] Input, F32, Any } }

/// Which biases a back end takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Bias {
    pub dtypes: BiasDtypes,
    pub broadcast: bool,
    pub infinite: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Limits {
    pub dtypes: Vec<Dtype>,
    /// Unless it is empty, K and V are always codes of one of these.
    pub kv_dtypes: Vec<Code>,
    pub descales: Descales,
    /// V is always a view of the first columns of K.
    pub shared_kv: bool,
    pub batches: Sizes,
    pub q_heads: Sizes,
    /// Query heads for each KV head.
    pub groups: Sizes,
    pub q_lens: Sizes,
    pub kv_lens: Sizes,
    pub lengths: Lengths,
    pub head_dims: Sizes,
    /// `None` where V's head size must equal Q's.
    pub value_dims: Option<Sizes>,
    pub keywords: Vec<Keyword>,
    pub scales: Scales,
    pub causal: Causal,
    pub windows: Windows,
    pub align: Align,
    pub kv_start: bool,
    pub kv_end: bool,
    pub empty_sequences: bool,
    /// Takes a dense mask, into which everything else can be folded.
    pub mask: bool,
    pub bias: Option<Bias>,
    pub lse: bool,
    pub backward: bool,
    pub axes: AxisOrder,
    pub strides: Strides,
    pub packed_q: bool,
    pub packed_kv: bool,
    pub page_sizes: Option<Sizes>,
    pub values: Values,
    /// Its precision model keeps scores and sums in f32, so they may pass the range of f16.
    pub is_fused: bool,
    /// That model has no rounding whose errors add up in one direction.
    pub rounds_to_nearest: bool,
    pub nan_padding: bool,
    pub nan_pages: bool,
    /// A packed tensor may have tokens that belong to no sequence.
    pub graph_padding: bool,
    pub parameters: Parameters,
}

/// Some values for each of a function's own keywords.
pub type Parameters = std::collections::BTreeMap<String, Vec<serde_json::Value>>;

impl Windows {
    pub fn allow(self, window: Window) -> bool {
        match self {
            Windows::None => window == Window::OPEN,
            Windows::Left => window.right.is_none(),
            Windows::Closed => window.left.is_some() == window.right.is_some(),
            Windows::Symmetric => window.left == window.right,
            Windows::Any => true,
        }
    }

    pub fn needs_both_sides(self) -> bool {
        matches!(self, Windows::Closed | Windows::Symmetric)
    }
}

impl Values {
    /// The largest score that is drawn as an ordinary one. It keeps exp finite in f32 even without subtracting the maximum.
    pub const ORDINARY_REACH: f64 = 60.0;

    /// Whether a case has larger scores than are drawn for these values.
    pub fn is_exceeded_by(self, case: &Case) -> bool {
        self == Values::Ordinary && case.reach().score > Values::ORDINARY_REACH
    }
}

impl Scales {
    pub fn allow(self, scale: f64) -> bool {
        match self {
            Scales::Default => false,
            Scales::Positive => scale > 0.0,
            Scales::Nonzero => scale != 0.0,
            Scales::Any => true,
        }
    }
}

impl Strides {
    pub fn allow(self, storage: Storage) -> bool {
        let rows = storage.order != Some(AxisOrder::Bhds) && !storage.expanded[COLUMN];
        match self {
            Strides::Contiguous => storage.is_contiguous(),
            Strides::Aligned => {
                rows && storage.before[COLUMN].is_multiple_of(8) && storage.after[COLUMN].is_multiple_of(8)
            }
            Strides::Rows => rows,
            Strides::Any => true,
        }
    }
}

impl Limits {
    pub fn takes(&self, keyword: Keyword) -> bool {
        self.keywords.contains(&keyword)
    }

    /// Says which intermediate could overflow in a correct back end of this kind, if any can.
    pub fn overflow(&self, case: &Case) -> Option<&'static str> {
        case.overflow_if(self.is_fused)
    }
}
