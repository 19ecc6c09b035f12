//! What a back end says about itself, in the one vocabulary that Python
//! functions, CUDA files and Rust types share. `docs/functions.md` lists it.

use super::{
    Align, Bias, BiasDtypes, Causal, EmptyLse, EmptyRows, Keyword, Lengths, Limits, LseBase, Parameters, Promises,
    Scales, Search, Sizes, Specialty, Strides, Values, Windows,
};
use crate::case::{AxisOrder, Code, Descales, Dtype};
use crate::oracle::Precision;
use anyhow::{Result, bail};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Declaration {
    pub keywords: Vec<Keyword>,
    pub dtypes: Option<Vec<Dtype>>,
    pub kv_dtypes: Vec<Code>,
    pub descales: Descales,
    pub shared_kv: bool,
    pub head_dims: Option<Sizes>,
    /// Without it, V's head size is free unless `head_dims` or `same_value_dim` is given.
    pub value_dims: Option<Sizes>,
    pub same_value_dim: bool,
    pub length_multiple: Option<usize>,
    pub q_lens: Option<Sizes>,
    pub kv_lens: Option<Sizes>,
    pub lengths: Lengths,
    pub batches: Option<Sizes>,
    pub gqa: bool,
    pub groups: Option<Sizes>,
    pub layout: AxisOrder,
    pub contiguous: bool,
    pub strides: Strides,
    pub page_sizes: Option<Sizes>,
    pub scales: Scales,
    pub values: Values,
    pub align: Option<Align>,
    pub always_causal: bool,
    pub windows: Option<Windows>,
    pub empty_sequences: Option<bool>,
    pub nan_padding: bool,
    pub nan_pages: bool,
    pub graph_padding: bool,
    pub precision: Precision,
    /// What it adds to the softmax's denominator, and the factor by which it keeps its largest weight below 1.
    pub epsilon: f32,
    pub headroom: Option<u16>,
    pub empty_rows: EmptyRows,
    pub bias_dtypes: BiasDtypes,
    pub bias_broadcast: Option<bool>,
    pub finite_bias: bool,
    /// With it, the back end returns the log-sum-exp too.
    pub lse: Option<LseBase>,
    pub empty_lse: EmptyLse,
    pub lse_without_sinks: bool,
    pub backward: bool,
    pub deterministic: bool,
    pub batch_invariant: bool,
    pub parameters: Parameters,
    pub accelerator: bool,
    pub scheduled: bool,
    pub tuned: bool,
    pub interpreted: bool,
    pub compiles_for: Vec<Specialty>,
    pub reuse_shape: Option<u64>,
    pub reuse_options: Option<u64>,
}

/// One way of calling a back end. Limits that depend on each other, such as
/// "a causal flag or a mask, but not both", are written as several routes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Route {
    pub name: String,
    pub limits: Limits,
    pub promises: Promises,
    pub search: Search,
}

impl Declaration {
    pub fn route(&self, name: &str) -> Result<Route> {
        self.check()?;
        let limits = self.limits();
        if let Some(limit) = limits.emptied() {
            bail!("its options allow no {limit} at all");
        }
        let Declaration { precision, empty_rows, empty_lse, deterministic, batch_invariant, .. } = *self;
        let Declaration { accelerator, scheduled, tuned, interpreted, .. } = *self;
        let promises = Promises {
            precision,
            epsilon: self.epsilon.into(),
            headroom: self.headroom,
            empty_rows,
            lse_base: self.lse.unwrap_or_default(),
            empty_lse,
            lse_without_sinks: self.lse_without_sinks,
            deterministic,
            batch_invariant,
        };
        let [reuse_shape, reuse_options] =
            [self.reuse_shape, self.reuse_options].map(|times| times.unwrap_or(1).max(1));
        let compiles_for = self.compiles_for.clone();
        let search = Search {
            accelerator,
            scheduled,
            tuned,
            interpreted,
            compiles_for,
            reuse_shape,
            reuse_options,
            ..Search::default()
        };
        Ok(Route { name: name.to_string(), limits, promises, search })
    }

    pub fn takes_dtype(&self, dtype: &Dtype) -> bool {
        self.dtypes.as_ref().is_none_or(|taken| taken.contains(dtype))
    }

    fn limits(&self) -> Limits {
        let has = |keyword| self.keywords.contains(&keyword);
        let or_any = |sizes: &Option<Sizes>| sizes.clone().unwrap_or_else(Sizes::any);
        let multiples = Sizes::multiples_of(self.length_multiple.unwrap_or(1));
        let tied = self.same_value_dim || self.head_dims.is_some();
        let narrowest = self.value_dims.as_ref().filter(|_| self.shared_kv).map_or(1, Sizes::smallest);
        Limits {
            dtypes: Dtype::ALL.into_iter().filter(|dtype| self.takes_dtype(dtype)).collect(),
            kv_dtypes: Code::ALL.into_iter().filter(|code| self.kv_dtypes.contains(code)).collect(),
            descales: self.descales,
            shared_kv: self.shared_kv,
            batches: or_any(&self.batches),
            q_heads: Sizes::any(),
            groups: if self.gqa || self.groups.is_some() { or_any(&self.groups) } else { Sizes::of([1]) },
            q_lens: or_any(&self.q_lens).intersect(&multiples),
            kv_lens: or_any(&self.kv_lens).intersect(&multiples),
            lengths: self.lengths,
            head_dims: or_any(&self.head_dims).intersect(&Sizes::starting_at(narrowest)),
            value_dims: self.value_dims.clone().or_else(|| (!tied).then(Sizes::any)),
            keywords: self.keywords.iter().copied().sorted().collect(),
            scales: if has(Keyword::Scale) { self.scales } else { Scales::Default },
            causal: match (self.always_causal, has(Keyword::Causal) || has(Keyword::CausalPerSequence)) {
                (true, _) => Causal::Always,
                (false, true) => Causal::Optional,
                (false, false) => Causal::Never,
            },
            windows: if has(Keyword::Window) { self.windows.unwrap_or(Windows::Any) } else { Windows::None },
            align: match self.align {
                Some(Align::Shared) => Align::Shared,
                _ if has(Keyword::QOffset) => Align::Any,
                align => align.unwrap_or_default(),
            },
            kv_start: has(Keyword::KvStart),
            kv_end: has(Keyword::KvEnd) || has(Keyword::CuSeqlensK),
            empty_sequences: self.empty_sequences.unwrap_or(true),
            mask: has(Keyword::Mask),
            bias: has(Keyword::Bias).then_some(Bias {
                dtypes: self.bias_dtypes,
                broadcast: self.bias_broadcast.unwrap_or(true),
                infinite: !self.finite_bias,
            }),
            lse: self.lse.is_some(),
            backward: self.backward || has(Keyword::DOut),
            axes: self.layout,
            strides: if self.contiguous { Strides::Contiguous } else { self.strides },
            packed_q: has(Keyword::CuSeqlensQ),
            packed_kv: has(Keyword::CuSeqlensK) && !has(Keyword::BlockTable),
            page_sizes: has(Keyword::BlockTable).then(|| or_any(&self.page_sizes)),
            values: self.values,
            is_fused: self.precision.is_fused() && self.values == Values::Any,
            rounds_to_nearest: Precision::USUAL.contains(&self.precision),
            nan_padding: self.nan_padding,
            nan_pages: self.nan_pages,
            graph_padding: self.graph_padding,
            parameters: self.parameters.clone(),
        }
    }

    fn check(&self) -> Result<()> {
        let has = |keyword| self.keywords.contains(&keyword);
        let (is_told_offsets, is_paged) =
            (matches!(self.align, Some(Align::Shared | Align::Any)), has(Keyword::BlockTable));
        bail!(if is_told_offsets && !has(Keyword::QOffset) {
            "this `align` needs the `q_offset` keyword; without it, use \"top-left\" or \"bottom-right\""
        } else if is_paged && !has(Keyword::KvEnd) && !has(Keyword::CuSeqlensK) {
            "`block_table` needs `kv_end` or `cu_seqlens_k`, to say where each sequence ends"
        } else if is_paged && (self.backward || has(Keyword::DOut)) {
            "gradients of a paged cache are not judged; give the backward pass a route without `block_table`"
        } else if has(Keyword::CausalPerSequence) && (has(Keyword::Causal) || self.always_causal) {
            "`causal_per_sequence` takes the place of `causal` and `always_causal`"
        } else if has(Keyword::Out) && self.backward && !has(Keyword::DOut) {
            "autograd cannot follow a result that is written to `out`; give the backward pass a route without it"
        } else if has(Keyword::KDescale) != has(Keyword::VDescale) {
            "`k_descale` and `v_descale` go together"
        } else if has(Keyword::KDescale) && self.kv_dtypes.is_empty() {
            "the descales need `kv_dtypes`, such as [\"e4m3\"]; for a cache that is not quantised, fix them to None"
        } else if has(Keyword::QDescale) && !has(Keyword::KDescale) {
            "`q_descale` needs `k_descale` and `v_descale`; for queries that are not quantised, fix it to None"
        } else if has(Keyword::QDescale) && !has(Keyword::Out) && self.dtypes.as_ref().is_none_or(|it| it.len() > 1) {
            "with `q_descale`, no input has the output's dtype: declare just one, as in dtypes=[\"bf16\"], or take `out`"
        } else if self.shared_kv && (self.backward || has(Keyword::DOut)) {
            "gradients of a shared K and V are not judged; give the backward pass a route without `shared_kv`"
        } else if has(Keyword::KvIndices) && has(Keyword::Mask) {
            "`kv_indices` takes the place of `mask`; give each a route of its own"
        } else if has(Keyword::QEnd) && !has(Keyword::CuSeqlensQ) {
            "`q_end` needs `cu_seqlens_q`"
        } else if self.graph_padding && !has(Keyword::CuSeqlensQ) && (is_paged || !has(Keyword::CuSeqlensK)) {
            "`graph_padding` needs a packed tensor: take `cu_seqlens_q` or `cu_seqlens_k`"
        } else if self.nan_pages && !is_paged {
            "`nan_pages` needs `block_table`"
        } else if !self.kv_dtypes.is_empty() && (self.backward || has(Keyword::DOut)) {
            "gradients of a quantised cache are not judged; give the backward pass a route without `kv_dtypes`"
        } else if !self.compiles_for.is_empty() && self.reuse_shape.or(self.reuse_options).is_some() {
            "`compiles_for` does not go together with `reuse_shape` or `reuse_options`"
        } else if !(0.0..=0.01).contains(&self.epsilon) {
            "`epsilon` must be from 0 to 0.01"
        } else if self.headroom.is_some_and(|factor| !(1..=1024).contains(&factor)) {
            "`headroom` must be a factor from 1 to 1024"
        } else if self.parameters.values().any(Vec::is_empty) {
            "each of its `parameters` needs at least one value"
        } else if self.lse.is_none() && (self.empty_lse.value().is_some() || self.lse_without_sinks) {
            "`empty_lse` and `lse_without_sinks` need `lse`"
        } else if has(Keyword::CuSeqlensK) && has(Keyword::KvStart) {
            "`cu_seqlens_k` and `kv_start` do not go together: packed keys have no padding"
        } else {
            return Ok(());
        })
    }
}
