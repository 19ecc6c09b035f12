//! Every name that the homes bring. Stored files hold these names, so none may change.

use super::definition::Definition;
use super::feature::FeatureDefinition;
use super::homes::{self, *};
use super::rule::{self, Entry, ParameterDefinition};
use super::tensors::TensorDefinition;
use crate::case::Case;
use crate::oracle::Precision;
use serde::{Deserialize, Serialize};

/// Lists each home with the feature that admits it, its plain fields of a [`Case`], and its tensors with their inputs.
/// A field that has no home does not compile, nor does a tensor that is listed as a plain field.
macro_rules! options {
    ($($home:ident: $feature:ident ($($field:ident),*) [$($tensor:ident: $input:ident),*],)*) => {
        pub const OPTIONS: &[Definition] = &[$(homes::$home::OPTION),*];
        const _: fn(Case) = |Case { $($($field,)* $($tensor: _,)*)* }| {
            let _ = ([$(Feature::$feature),*], [$($(Input::$input,)*)*], [$($(serde_json::to_value($field),)*)*]);
        };
    };
}

/// An enum of which each variant has its definition in some home.
macro_rules! register {
    ($(#[$doc:meta])* $name:ident($style:literal): $definition:ty { $($variant:ident => $home:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
        #[serde(rename_all = $style)]
        #[strum(serialize_all = $style)]
        pub enum $name { $($variant),* }

        impl $name {
            pub fn all() -> impl DoubleEndedIterator<Item = $name> + Clone {
                [$($name::$variant),*].into_iter()
            }

            pub fn definition(self) -> &'static $definition {
                match self { $($name::$variant => const { &$home }),* }
            }
        }
    };
}

// Within one stage of drawing, and in an exported script, options come in this order.
options! {
    heads: Gqa () [q: Q, k: K, v: V],
    scale: Scale (scale) [],
    softcap: Softcap (softcap) [],
    causal: Causal (causal) [],
    window: Window (window) [],
    chunk: Chunk (chunk) [],
    spans: Spans (spans) [],
    offset: Offset () [],
    padding: RightPadding (sequences) [],
    bias: Bias () [bias: Bias],
    mask: Mask () [mask: Mask],
    indices: KvIndices (kv_indices) [],
    alibi: Alibi () [alibi_slopes: AlibiSlopes],
    sinks: Sinks () [sinks: Sinks],
    lse: Lse (lse) [],
    gradients: Gradients () [d_out: DOut],
    garbage: NanPadding (garbage) [],
    layout: Paged (layout, execution) [],
    slack: GraphPadding () [],
    latent: SharedKv (shared_kv) [],
    earlier: EarlierCall (earlier, pooled) [],
    parameters: Parameters (parameters) [],
    quantised: Descale (quantised) [k_descale: KDescale, v_descale: VDescale, q_descale: QDescale],
    expanded: Expanded () [],
}

register! {
    /// A tensor that a back end is given. Those after V are there only if the case has them.
    Input("snake_case"): TensorDefinition {
        Q => shape::Q,
        K => shape::K,
        V => shape::V,
        Mask => mask::TENSOR,
        Bias => bias::TENSOR,
        AlibiSlopes => alibi::TENSOR,
        Sinks => sinks::TENSOR,
        DOut => gradients::TENSOR,
        KDescale => quantised::K_DESCALE,
        VDescale => quantised::V_DESCALE,
        QDescale => quantised::Q_DESCALE,
    }
}

register! {
    /// A trait of a case that people talk about: what a run exercised, and what a failure needs.
    Feature("kebab-case"): FeatureDefinition {
        F32 => shape::F32,
        F16 => shape::F16,
        Bf16 => shape::BF16,
        Batch => shape::SEQUENCES,
        Heads => heads::HEADS,
        Gqa => heads::GQA,
        OneQuery => shape::ONE_QUERY,
        MoreQueriesThanKeys => shape::MORE_QUERIES_THAN_KEYS,
        LongKeys => shape::LONG_KEYS,
        ValueDim => shape::VALUE_DIM,
        Scale => scale::SCALE,
        NonPositiveScale => scale::NON_POSITIVE,
        Softcap => softcap::SOFTCAP,
        Causal => causal::CAUSAL,
        Window => window::WINDOW,
        LeftWindow => window::LEFT,
        RightWindow => window::RIGHT,
        ZeroWindow => window::ZERO,
        Offset => offset::OFFSET,
        NegativeOffset => offset::NEGATIVE,
        LeftPadding => padding::LEFT,
        RightPadding => padding::RIGHT,
        NanPadding => garbage::NAN,
        RaggedQueries => padding::RAGGED_QUERIES,
        NoQueries => padding::NO_QUERIES,
        Mask => mask::MASK,
        EmptyRows => shape::EMPTY_ROWS,
        LargeScores => shape::LARGE_SCORES,
        Strided => layout::STRIDED,
        Packed => layout::PACKED,
        Paged => layout::PAGED,
        Bias => bias::BIAS,
        HidingBias => bias::HIDING,
        Alibi => alibi::ALIBI,
        Sinks => sinks::SINKS,
        Lse => lse::LSE,
        Gradients => gradients::GRADIENTS,
        FarOffsets => layout::FAR_OFFSETS,
        ManyBlocks => shape::MANY_BLOCKS,
        Chunk => chunk::CHUNK,
        E4m3 => quantised::E4M3,
        E5m2 => quantised::E5M2,
        Int8 => quantised::INT8,
        Descale => quantised::DESCALE,
        Parameters => parameters::PARAMETERS,
        Spans => spans::SPANS,
        MixedCausality => causal::MIXED,
        CodedQueries => quantised::QUERIES,
        SharedKv => latent::SHARED,
        KvIndices => indices::LIST,
        GraphPadding => slack::AFTER,
        Gaps => slack::BETWEEN,
        NanPages => garbage::NAN_PAGES,
        Expanded => expanded::EXPANDED,
        FiniteMask => bias::FINITE_MASK,
        PastF16 => shape::PAST_F16,
        EarlierCall => earlier::EARLIER,
        Pooled => earlier::POOLED,
    }
}

register! {
    /// A number that can be fitted to each output when no fixed rule explains them all. The likeliest is first.
    Parameter("kebab-case"): ParameterDefinition {
        Scale => scale::FITTED,
        Softcap => softcap::FITTED,
        Heads => heads::FITTED,
        LeftWindow => window::FITTED_LEFT,
        RightWindow => window::FITTED_RIGHT,
        Offset => offset::FITTED,
        KvEnd => padding::FITTED_END,
        KvStart => padding::FITTED_START,
        Chunk => chunk::FITTED,
    }
}

/// Joins the homes' own lists of rules, each of which has an `entry` for every variant.
macro_rules! rules {
    ($($variant:ident($own:ty),)*) => {
        /// A way in which a back end may have misread a case.
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case", expecting = "a rule that this attnfuzz does not know")]
        pub enum Rule {
            /// The whole tensor is this many times what it should be.
            Gain(f64),
            Precision(Precision),
            /// This much is added to the softmax's denominator.
            Epsilon(f32),
            /// The largest weight is kept this many times below 1.
            Headroom(u16),
            Fitted(Parameter),
            $(#[serde(untagged)] $variant($own),)*
        }

        impl Rule {
            pub fn entry(self) -> Entry {
                match self {
                    Rule::Gain(gain) => rule::gain(gain),
                    Rule::Precision(model) => rule::precision(model),
                    Rule::Epsilon(epsilon) => rule::epsilon(epsilon),
                    Rule::Headroom(factor) => rule::headroom(factor),
                    Rule::Fitted(parameter) => rule::fitted(parameter.definition()),
                    $(Rule::$variant(own) => own.entry(),)*
                }
            }
        }

        $(impl From<$own> for Rule { fn from(own: $own) -> Rule { Rule::$variant(own) } })*
    };
}

rules! {
    Heads(heads::HeadsRule),
    Scale(scale::ScaleRule),
    Softcap(softcap::SoftcapRule),
    Causal(causal::CausalRule),
    Window(window::WindowRule),
    Offset(offset::OffsetRule),
    Padding(padding::PaddingRule),
    Mask(mask::MaskRule),
    Addend(addend::AddendRule),
    Alibi(alibi::AlibiRule),
    Lse(lse::LseRule),
    Gradients(gradients::GradientRule),
    Chunk(chunk::ChunkRule),
    Span(spans::SpanRule),
    Descale(descale_rules::DescaleRule),
    Latent(latent::LatentRule),
    List(indices::ListRule),
}

/// The parameter that is wrong, whether ignored, clamped or misread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    Window,
    Scale,
    Offset,
    Causal,
    Padding,
    Mask,
    Heads,
    Softcap,
    Precision,
    EmptyRow,
    Layout,
    Bias,
    Alibi,
    Sinks,
    Lse,
    Backward,
    Gain,
    Index,
    Race,
    Chunk,
    Descale,
    Span,
    IndexList,
}

#[test]
fn rules_keep_the_names_that_files_have_stored() {
    let stored = r#"["scale-twice",{"window-moved":{"left":-1,"right":0}},{"ignored":"alibi"},{"fitted":"kv-end"}]"#;
    let rules: Vec<Rule> = serde_json::from_str(stored).unwrap();
    assert_eq!(serde_json::to_string(&rules).unwrap(), stored);
    for rule in Rule::fixed() {
        assert_eq!(serde_json::from_value::<Rule>(serde_json::json!(rule)).unwrap(), rule);
    }
}
