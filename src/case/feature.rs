//! The traits of a case that people talk about: what a run exercised, and what a failure needs.

use super::limits::ORDINARY_SCORE;
use super::{
    Align, Case, Causal, Dtype, Garbage, KvLayout, Lengths, Limits, Scales, Sequence, Storage, Strides, Values, Windows,
};
use serde::{Deserialize, Serialize};

const LONG: usize = 2048;
/// The most blocks that CUDA allows along a grid's second and third axes.
const GRID: usize = 65_535;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
    strum::EnumString,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Feature {
    #[strum(serialize = "f32")]
    F32,
    #[strum(serialize = "f16")]
    F16,
    #[strum(serialize = "bf16")]
    Bf16,
    Batch,
    Heads,
    Gqa,
    OneQuery,
    MoreQueriesThanKeys,
    LongKeys,
    ValueDim,
    Scale,
    NonPositiveScale,
    Softcap,
    Causal,
    Window,
    LeftWindow,
    RightWindow,
    ZeroWindow,
    Offset,
    NegativeOffset,
    LeftPadding,
    RightPadding,
    NanPadding,
    RaggedQueries,
    NoQueries,
    Mask,
    EmptyRows,
    LargeScores,
    Strided,
    Packed,
    Paged,
    Bias,
    HidingBias,
    Alibi,
    Sinks,
    Lse,
    Gradients,
    FarOffsets,
    ManyBlocks,
}

impl Feature {
    pub fn all() -> impl Iterator<Item = Feature> {
        <Feature as strum::VariantArray>::VARIANTS.iter().copied()
    }

    pub fn is_in(self, case: &Case) -> bool {
        let shape = case.shape();
        let any = |test: &dyn Fn(&Sequence) -> bool| case.sequences.iter().any(test);
        match self {
            Feature::F32 => case.dtype() == Dtype::F32,
            Feature::F16 => case.dtype() == Dtype::F16,
            Feature::Bf16 => case.dtype() == Dtype::Bf16,
            Feature::Batch => shape.batch > 1,
            Feature::Heads => shape.q_heads > 1,
            Feature::Gqa => shape.group() > 1,
            Feature::OneQuery => shape.q_len == 1,
            Feature::MoreQueriesThanKeys => shape.q_len > shape.kv_len,
            Feature::LongKeys => shape.kv_len > LONG,
            Feature::ValueDim => shape.value_dim != shape.head_dim,
            Feature::Scale => !case.has_default_scale(),
            Feature::NonPositiveScale => case.effective_scale() <= 0.0,
            Feature::Softcap => case.softcap.is_some(),
            Feature::Causal => case.causal,
            Feature::Window => case.window != super::Window::OPEN,
            Feature::ZeroWindow => case.window.left == Some(0) || case.window.right == Some(0),
            Feature::LeftWindow => case.window.left.is_some(),
            Feature::RightWindow => case.window.right.is_some(),
            Feature::Offset => case.is_positional() && any(&|s| s.q_offset != 0),
            Feature::NegativeOffset => case.is_positional() && any(&|s| s.q_offset < 0),
            Feature::LeftPadding => any(&|s| s.kv_start > 0),
            Feature::RightPadding => any(&|s| s.kv_end < shape.kv_len),
            Feature::NanPadding => case.garbage == Some(Garbage::Nan),
            Feature::RaggedQueries => any(&|s| s.q_len < shape.q_len),
            Feature::NoQueries => any(&|s| s.q_len == 0),
            Feature::Mask => case.mask.is_some(),
            Feature::EmptyRows => case.emptiness().any(|empty| empty),
            Feature::LargeScores => {
                let crude = f64::from(case.q.largest() * case.k.largest()) * shape.head_dim as f64;
                crude * case.effective_scale().abs() > ORDINARY_SCORE
                    && case.with(|c| c.garbage = None).reach().score > ORDINARY_SCORE
            }
            Feature::Strided => {
                case.inputs().iter().any(|tensor| !Storage { far: None, ..tensor.storage }.is_contiguous())
            }
            Feature::Bias => case.bias.is_some(),
            Feature::HidingBias => case.bias.as_ref().is_some_and(|bias| bias.largest() == f32::INFINITY),
            Feature::Alibi => case.alibi_slopes.is_some(),
            Feature::Sinks => case.sinks.is_some(),
            Feature::Lse => case.lse,
            Feature::Gradients => case.d_out.is_some(),
            Feature::FarOffsets => case.inputs().iter().any(|tensor| tensor.storage.far.is_some()),
            Feature::ManyBlocks => shape.batch.max(shape.q_heads) > GRID,
            Feature::Packed => case.layout.packed_q || case.layout.kv == KvLayout::Packed,
            Feature::Paged => matches!(case.layout.kv, KvLayout::Paged(_)),
        }
    }

    /// Whether a case within these limits can have the feature.
    pub fn is_offered_by(self, limits: &Limits) -> bool {
        let positional = limits.has_positions();
        let foldable = limits.mask && limits.causal != Causal::Always;
        let padded = limits.kv_start || limits.kv_end;
        let aligned = |aligns: &[Align]| foldable || (positional && aligns.contains(&limits.align));
        let square =
            limits.lengths == Lengths::Equal || (limits.causal == Causal::Always && limits.align == Align::Square);
        let taller = limits.lengths == Lengths::Any && !square && limits.q_lens.largest() > limits.kv_lens.smallest();
        let may_end_early = limits.kv_end && limits.lengths != Lengths::QAtMostKv && !(square && limits.packed_q);
        match self {
            Feature::F32 => limits.dtypes.contains(&Dtype::F32),
            Feature::F16 => limits.dtypes.contains(&Dtype::F16),
            Feature::Bf16 => limits.dtypes.contains(&Dtype::Bf16),
            Feature::Batch => limits.batches.largest() > 1,
            Feature::Heads => limits.q_heads.largest() > 1,
            Feature::Gqa => limits.groups.largest() > 1,
            Feature::OneQuery => limits.feasible_q_lens().contains(1),
            Feature::MoreQueriesThanKeys => taller,
            Feature::LongKeys => limits.kv_lens.largest() > LONG,
            Feature::ValueDim => {
                limits.value_dims.as_ref().is_some_and(|dims| dims.list(1).is_none() || *dims != limits.head_dims)
            }
            Feature::Scale => limits.scales != Scales::Default,
            Feature::NonPositiveScale => limits.scales.allow(-1.0),
            Feature::Softcap => limits.softcap,
            Feature::Causal => limits.mask || limits.causal != Causal::Never,
            Feature::Window | Feature::LeftWindow | Feature::ZeroWindow => {
                limits.mask || limits.windows != Windows::None
            }
            Feature::RightWindow => limits.mask || !matches!(limits.windows, Windows::None | Windows::Left),
            Feature::Offset => {
                aligned(&[Align::Shared, Align::Any]) || (aligned(&[Align::BottomRight]) && (!square || may_end_early))
            }
            Feature::NegativeOffset => {
                aligned(&[Align::Any]) || (aligned(&[Align::BottomRight]) && (taller || may_end_early))
            }
            Feature::LeftPadding => limits.mask || limits.kv_start,
            Feature::RightPadding => limits.mask || limits.kv_end,
            Feature::NanPadding => limits.nan_padding && !limits.packed_kv && (padded || limits.mask),
            Feature::RaggedQueries => limits.packed_q && limits.batches.largest() > 1,
            Feature::NoQueries => limits.empty_sequences && Feature::RaggedQueries.is_offered_by(limits),
            Feature::Mask => limits.mask,
            Feature::EmptyRows => {
                limits.mask
                    || ((limits.kv_start || may_end_early) && limits.empty_sequences)
                    || Feature::NegativeOffset.is_offered_by(limits)
            }
            Feature::LargeScores => limits.values == Values::Any,
            Feature::Strided => limits.strides != Strides::Contiguous,
            Feature::Packed => limits.packed_q || limits.packed_kv,
            Feature::Paged => limits.page_sizes.is_some(),
            Feature::Bias => limits.bias.is_some(),
            Feature::HidingBias => limits.bias.is_some_and(|bias| bias.infinite),
            Feature::Alibi => limits.alibi,
            Feature::Sinks => limits.sinks,
            Feature::Lse => limits.lse,
            Feature::Gradients => limits.backward,
            Feature::FarOffsets => limits.large_indices && limits.strides != Strides::Contiguous,
            Feature::ManyBlocks => {
                limits.large_indices && limits.batches.largest().max(limits.q_heads.largest()) > GRID
            }
        }
    }

    /// The options of which any may bring this about.
    pub fn ways_to_get(self) -> &'static [Feature] {
        use Feature::*;
        match self {
            NanPadding => &[LeftPadding, RightPadding],
            // A row may stand far from the first key by its own number, too.
            LeftWindow | Alibi => &[Offset],
            EmptyRows => &[
                Mask,
                HidingBias,
                Bias,
                LeftPadding,
                RightPadding,
                NegativeOffset,
                Window,
                LeftWindow,
                RightWindow,
                ZeroWindow,
                Offset,
                Causal,
                MoreQueriesThanKeys,
            ],
            _ => &[],
        }
    }

    /// Completes "the failure needs ...".
    pub fn phrase(self) -> &'static str {
        match self {
            Feature::F32 => "f32",
            Feature::F16 => "f16",
            Feature::Bf16 => "bf16",
            Feature::Batch => "more than one sequence",
            Feature::Heads => "more than one head",
            Feature::Gqa => "grouped heads",
            Feature::OneQuery => "one query",
            Feature::MoreQueriesThanKeys => "more queries than keys",
            Feature::LongKeys => "over 2048 keys",
            Feature::ValueDim => "a V head size unlike Q's",
            Feature::Scale => "a scale other than 1/sqrt(D)",
            Feature::NonPositiveScale => "a scale of 0 or below",
            Feature::Softcap => "a softcap",
            Feature::Causal => "causal masking",
            Feature::Window => "a window",
            Feature::ZeroWindow => "a window side of 0",
            Feature::LeftWindow => "a left window",
            Feature::RightWindow => "a right window",
            Feature::Offset => "a query offset",
            Feature::NegativeOffset => "a negative query offset",
            Feature::LeftPadding => "left padding",
            Feature::RightPadding => "right padding",
            Feature::NanPadding => "NaN in the padding",
            Feature::RaggedQueries => "query lengths that differ",
            Feature::NoQueries => "a sequence with no query",
            Feature::Mask => "a mask",
            Feature::EmptyRows => "a row that sees no key",
            Feature::LargeScores => "very large scores",
            Feature::Strided => "non-contiguous inputs",
            Feature::Packed => "packed sequences",
            Feature::Paged => "a paged cache",
            Feature::Bias => "a bias",
            Feature::HidingBias => "-inf in the bias",
            Feature::Alibi => "ALiBi",
            Feature::Sinks => "attention sinks",
            Feature::Lse => "the log-sum-exp",
            Feature::Gradients => "a backward pass",
            Feature::FarOffsets => "offsets past 2^31 elements",
            Feature::ManyBlocks => "over 65,535 sequences or heads",
        }
    }
}
