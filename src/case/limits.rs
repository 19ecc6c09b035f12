//! Which cases a back end takes, and which of their options it takes natively.

use super::{
    AxisOrder, COLUMN, Case, Dtype, Feature, Garbage, KvLayout, Layout, Paging, Sequence, Sizes, Specialty, Storage,
    Tensor, Window,
};
use serde::{Deserialize, Serialize};

/// Scores that stay below this count as ordinary.
pub(super) const ORDINARY_SCORE: f64 = 1000.0;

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
    pub scales: Scales,
    pub softcap: bool,
    pub causal: Causal,
    pub windows: Windows,
    pub align: Align,
    pub kv_start: bool,
    pub kv_end: bool,
    pub empty_sequences: bool,
    /// Takes a dense mask, into which everything else can be folded.
    pub mask: bool,
    pub bias: Option<Bias>,
    pub alibi: bool,
    pub sinks: bool,
    pub lse: bool,
    pub backward: bool,
    /// Cases are drawn at offsets past 2^31 elements, or with more than 65,535 sequences or heads.
    pub large_indices: bool,
    /// Cases are far smaller than usual, for a fuzzer that learns from many runs.
    pub quick: bool,
    pub axes: AxisOrder,
    pub strides: Strides,
    pub packed_q: bool,
    pub packed_kv: bool,
    pub page_sizes: Option<Sizes>,
    pub values: Values,
    pub nan_padding: bool,
    /// Runs on an accelerator, so some cases are large enough to fill one.
    pub accelerator: bool,
    /// Runs on the virtual GPU, so each case has its own order of warps and blocks.
    pub scheduled: bool,
    /// May have autotune configurations, so each case picks among them.
    pub tuned: bool,
    /// Many cases in a row share these, and nothing else.
    pub compiles_for: Vec<Specialty>,
    /// This many cases in a row share a shape, because each new one is compiled.
    pub reuse_shape: u64,
    /// Likewise for the scale, softcap, causality and window.
    pub reuse_options: u64,
    pub favoured: Favoured,
}

/// A real model's numbers, which are drawn more often than others. Floats are kept as their f32 bits, to be hashed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Favoured {
    pub left_window: Option<usize>,
    pub softcap: Option<u32>,
    pub scale: Option<u32>,
}

/// The parts of a case's visibility that go through a back end's own options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Native {
    /// The rows stand where the back end assumes.
    pub positions: bool,
    pub causal: bool,
    pub window: bool,
}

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
        let rows = storage.order != Some(AxisOrder::Bhds);
        match self {
            Strides::Contiguous => storage.is_contiguous(),
            Strides::Aligned => {
                rows && [storage.before, storage.after].iter().all(|side| side[COLUMN].is_multiple_of(8))
            }
            Strides::Rows => rows,
            Strides::Any => true,
        }
    }
}

impl Limits {
    /// Whether some option of its own depends on where a row stands.
    pub fn has_positions(&self) -> bool {
        self.causal != Causal::Never || self.windows != Windows::None || self.alibi
    }

    /// Whether a change to a case's options may cost a compile.
    pub fn compiles(&self) -> bool {
        !self.compiles_for.is_empty() || self.reuse_shape > 1 || self.reuse_options > 1
    }

    /// The lengths of one sequence as the back end knows them.
    fn known_lengths(&self, case: &Case, sequence: &Sequence) -> (usize, usize) {
        let shape = case.shape();
        (
            if self.packed_q { sequence.q_len } else { shape.q_len },
            if self.kv_end { sequence.kv_end } else { shape.kv_len },
        )
    }

    /// The offset that the back end will use for a sequence.
    fn assumed_offset(&self, case: &Case, sequence: &Sequence) -> i64 {
        let (q_len, kv_len) = self.known_lengths(case, sequence);
        match self.align {
            Align::Square | Align::TopLeft => 0,
            Align::BottomRight => kv_len as i64 - q_len as i64,
            Align::Shared => case.sequences[0].q_offset.max(0),
            Align::Any => sequence.q_offset,
        }
    }

    /// The case with the offsets that the back end will use, and with a right side to match the left if it must.
    pub fn realign(&self, case: &Case) -> Case {
        case.with(|aligned| {
            if self.windows == Windows::Symmetric {
                aligned.window.right = case.window.left;
            }
            for sequence in &mut aligned.sequences {
                sequence.q_offset = if case.is_positional() { self.assumed_offset(case, sequence) } else { 0 };
            }
        })
    }

    pub fn native(&self, case: &Case) -> Native {
        let aligned = case.sequences.iter().all(|sequence| {
            let (q_len, kv_len) = self.known_lengths(case, sequence);
            let square = q_len == kv_len && (self.packed_q || kv_len == case.shape().kv_len);
            sequence.q_offset == self.assumed_offset(case, sequence) && (self.align != Align::Square || square)
        });
        Native {
            positions: aligned,
            causal: aligned && self.causal != Causal::Never,
            window: aligned && self.windows.allow(case.window),
        }
    }

    /// The features of a case that can reach the back end only through a mask.
    pub fn folded(&self, case: &Case) -> Vec<Feature> {
        let native = self.native(case);
        [
            (Feature::Causal, native.causal),
            (Feature::LeftWindow, native.window),
            (Feature::RightWindow, native.window),
            (Feature::LeftPadding, self.kv_start),
            (Feature::RightPadding, self.kv_end),
            (Feature::Mask, false),
        ]
        .into_iter()
        .filter_map(|(feature, native)| (!native && feature.is_in(case)).then_some(feature))
        .collect()
    }

    /// The same problem in a storage that the back end takes, or why it takes none.
    pub fn admit(&self, case: &Case) -> Result<Case, String> {
        self.check_shape(case)?;
        self.check_options(case)?;
        let case = self.restored(case);
        if let Some(overflow) = case.overflow() {
            return Err(overflow.to_string());
        }
        if self.values == Values::Ordinary && case.reach().score > ORDINARY_SCORE {
            return Err("takes ordinary values only".to_string());
        }
        Ok(case)
    }

    /// The case without a feature, realigned if need be, where the limits still admit it.
    pub fn without(&self, case: &Case, feature: Feature) -> Option<Case> {
        if feature == Feature::EmptyRows {
            let mut case = case.clone();
            for &way in feature.ways_to_get() {
                if feature.is_in(&case) && way.is_in(&case) {
                    case = self.without(&case, way).unwrap_or(case);
                }
            }
            return Some(case).filter(|case| !feature.is_in(case));
        }
        let both_sides = |case: Case| case.with(|case| case.window = Window::OPEN).tidied();
        let lacking = case.without(feature)?;
        let lacking = if self.windows.needs_both_sides() && !self.windows.allow(lacking.window) {
            both_sides(lacking)
        } else {
            lacking
        };
        self.admit_near(&lacking).filter(|case| !feature.is_in(case))
    }

    /// Like [`Limits::admit`], but moves the rows to the back end's alignment if it must.
    pub fn admit_near(&self, case: &Case) -> Option<Case> {
        case.rows().next()?;
        self.admit(case).or_else(|_| self.admit(&self.realign(case))).ok().map(Case::tidied)
    }

    fn check_shape(&self, case: &Case) -> Result<(), String> {
        let shape = case.shape();
        if !self.dtypes.contains(&case.dtype()) {
            return Err(format!("does not take {}", case.dtype()));
        }
        for (name, size, allowed) in [
            ("batch", shape.batch, &self.batches),
            ("q_heads", shape.q_heads, &self.q_heads),
            ("q_heads / kv_heads", shape.group(), &self.groups),
            ("q_len", shape.q_len, &self.q_lens),
            ("kv_len", shape.kv_len, &self.kv_lens),
            ("head_dim", shape.head_dim, &self.head_dims),
            ("value_dim", shape.value_dim, self.value_dims.as_ref().unwrap_or(&Sizes::of([shape.head_dim]))),
        ] {
            if !allowed.contains(size) {
                return Err(format!("{name} is {size}, and it takes {allowed}"));
            }
        }
        let spreads_bias = case.bias.is_some() && self.bias.is_some_and(|bias| !bias.broadcast);
        let dense = if spreads_bias { shape.cells() } else { shape.mask_dims().iter().product() };
        if (self.mask || spreads_bias) && dense as f64 > super::validate::MAX_ELEMENTS {
            return Err(format!("needs a dense mask or bias of {dense} elements, and the limit is 2^28"));
        }
        if !self.empty_sequences && case.sequences.iter().any(|s| s.keys().is_empty() || s.q_len == 0) {
            return Err("does not take empty sequences".to_string());
        }
        let mut lengths = case.sequences.iter().map(|sequence| self.known_lengths(case, sequence));
        match self.lengths {
            Lengths::Equal if shape.q_len != shape.kv_len => Err("needs q_len = kv_len".to_string()),
            Lengths::Equal if self.packed_q && lengths.any(|(q, kv)| q != kv) => {
                Err("needs q_len = kv_len".to_string())
            }
            Lengths::QAtMostKv if lengths.any(|(q, kv)| q > kv) => Err("needs q_len <= kv_len".to_string()),
            _ => Ok(()),
        }
    }

    fn check_options(&self, case: &Case) -> Result<(), String> {
        if !case.has_default_scale() && !self.scales.allow(case.effective_scale()) {
            return Err(format!("does not take a scale of {}", case.effective_scale() as f32));
        }
        if case.softcap.is_some() && !self.softcap {
            return Err("has no softcap".to_string());
        }
        let offered =
            [Feature::Bias, Feature::HidingBias, Feature::Alibi, Feature::Sinks, Feature::Lse, Feature::Gradients];
        if let Some(lacking) = offered.into_iter().find(|feature| !feature.is_offered_by(self) && feature.is_in(case)) {
            return Err(format!("does not take {}", lacking.phrase()));
        }
        if case.alibi_slopes.is_some() && !self.native(case).positions {
            return Err("aligns rows another way".to_string());
        }
        if let (Some(bias), Some(Bias { dtypes: BiasDtypes::Input, .. })) = (&case.bias, self.bias)
            && bias.dtype() != case.dtype()
            && bias.values().iter().any(|&x| case.dtype().round(x) != x)
        {
            return Err(format!("takes a bias only in {}", case.dtype()));
        }
        if self.causal == Causal::Always && !(case.causal && self.native(case).causal) {
            return Err("takes only causal cases in its own alignment".to_string());
        }
        match self.folded(case).first() {
            Some(_) if self.mask => Ok(()),
            Some(Feature::Causal) if self.causal != Causal::Never => Err("aligns causal rows another way".to_string()),
            Some(feature) => Err(format!("has no way to express this case's {feature}")),
            None => Ok(()),
        }
    }

    /// The case in a storage that the back end takes.
    pub fn restored(&self, case: &Case) -> Case {
        let kv = match (&self.page_sizes, case.layout.kv) {
            (Some(sizes), KvLayout::Paged(paging)) => {
                KvLayout::Paged(Paging { page_size: sizes.nearest(paging.page_size), ..paging })
            }
            (Some(sizes), _) => KvLayout::Paged(Paging::in_order(sizes.nearest(16))),
            (None, _) if self.packed_kv => KvLayout::Packed,
            (None, _) => KvLayout::Dense,
        };
        case.with(|case| {
            case.layout = Layout { packed_q: self.packed_q, kv };
            for tensor in case.inputs_mut() {
                if !self.strides.allow(tensor.storage) {
                    tensor.storage = Storage::default();
                }
            }
            if case.garbage == Some(Garbage::Nan) && !self.nan_padding {
                case.garbage = Some(case.finite_garbage());
            }
            if let (Some(bias), Some(taken)) = (&case.bias, self.bias) {
                let dtype = match taken.dtypes {
                    BiasDtypes::Input => case.dtype(),
                    BiasDtypes::Any if bias.dtype() == case.dtype() => case.dtype(),
                    _ => Dtype::F32,
                };
                let bias = if taken.broadcast { bias.clone() } else { bias.broadcast_to(case.shape().score_dims()) };
                case.bias = Some(if dtype == bias.dtype() {
                    bias
                } else {
                    Tensor::new(bias.dims(), dtype, bias.values().to_vec())
                });
            }
        })
    }

    /// The query lengths for which some key length is allowed too.
    pub fn feasible_q_lens(&self) -> Sizes {
        match self.lengths {
            Lengths::Equal => self.q_lens.intersect(&self.kv_lens),
            _ if self.causal == Causal::Always && self.align == Align::Square => self.q_lens.intersect(&self.kv_lens),
            Lengths::QAtMostKv => self.q_lens.intersect(&Sizes::up_to(self.kv_lens.largest())),
            Lengths::Any => self.q_lens.clone(),
        }
    }

    /// The group sizes that divide some allowed number of query heads.
    pub fn feasible_groups(&self) -> Sizes {
        let divides = |&group: &usize| !self.q_heads.intersect(&Sizes::multiples_of(group)).is_empty();
        if self.q_heads == Sizes::any() {
            self.groups.clone()
        } else {
            Sizes::of(self.groups.ascending().take(256).filter(divides))
        }
    }

    /// Names a limit that leaves no case at all.
    pub fn emptied(&self) -> Option<&'static str> {
        [
            ("dtype", self.dtypes.is_empty()),
            ("batch size", self.batches.is_empty()),
            ("number of heads", self.feasible_groups().is_empty()),
            ("head size", self.head_dims.is_empty() || self.value_dims.as_ref().is_some_and(Sizes::is_empty)),
            ("length", self.kv_lens.is_empty() || self.feasible_q_lens().is_empty()),
        ]
        .into_iter()
        .find_map(|(name, empty)| empty.then_some(name))
    }
}
