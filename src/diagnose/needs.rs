//! What a failure needs, found by taking one thing out at a time.

use super::evidence::Evidence;
use super::{Extent, Lab};
use crate::case::{Case, Dtype, Shape, Tensor};
use crate::judge::FailedCase;
use crate::limits::{Limits, Sizes};
use crate::options::{Feature, Role};
use crate::text::{count, list};
use anyhow::Result;
use itertools::Itertools;

/// How many cases without a feature, or in a dtype, must pass.
const TRIES: usize = 4;
const FEWEST_ORDINARY_PASSES: usize = 12;

pub(super) struct Needs {
    pub features: Vec<Feature>,
    pub dtypes: Vec<Dtype>,
    /// False if time ran out, and then `dtypes` also has those that were not tried.
    is_complete: bool,
    /// Seen both with and without these.
    irrelevant: Vec<Feature>,
    /// False if only designed or extreme values showed it; `None` if nothing larger failed at all.
    pub ordinary: Option<bool>,
    /// The shape of the longest failure that was seen.
    pub longest: Shape,
}

pub(super) fn measure(lab: &mut Lab, shrunk: &FailedCase, evidence: &Evidence) -> Result<Needs> {
    let limits = lab.subject.limits().clone();
    let failing = || std::iter::once(shrunk).chain(&evidence.failing).map(|seen| &seen.case);
    let in_all = |feature: Feature| failing().all(|case| feature.is_in(case));
    let mut features = Vec::new();
    // Taking out the empty rows takes out much else, so only the survey speaks of them.
    for feature in Feature::all().filter(|&feature| feature != Feature::EmptyRows && in_all(feature)) {
        let lacking = failing().filter_map(|case| limits.without(case, feature));
        let lacking = lacking.take(if lab.is_costly() { 1 } else { TRIES }).collect_vec();
        let mut needed = !lacking.is_empty() && lab.has_time();
        for case in lacking {
            needed = needed && lab.fails(&case)?.is_none();
        }
        let passed_without = evidence.passing.iter().filter(|case| !feature.is_in(case)).count();
        needed |= feature.has_role(Role::KnownByCount) && passed_without >= TRIES;
        needed |= feature.has_role(Role::LeftByShrinking) && could_be_shrunk_away(feature, &limits);
        features.extend(needed.then_some(feature));
    }
    let roles = features.iter().flat_map(|feature| feature.roles()).collect_vec();
    features.retain(|&general| !roles.contains(&Role::Refines(general)));

    let mut dtypes = Vec::new();
    for &dtype in &limits.dtypes {
        let mut fails = failing().any(|case| case.out_dtype() == dtype);
        for case in failing().take(TRIES) {
            fails = fails || !lab.has_time() || lab.fails(&case.cast(dtype))?.is_some();
        }
        dtypes.extend(fails.then_some(dtype));
    }
    let either_way = |&feature: &Feature| !in_all(feature) && failing().any(|case| feature.is_in(case));
    let irrelevant = Feature::with_role(Role::Mentioned).filter(either_way).collect();
    let ordinary = evidence.ordinary.contains(&true) || evidence.others.len() > evidence.passing.len();
    let ordinary = (ordinary || evidence.passing.len() >= FEWEST_ORDINARY_PASSES).then_some(ordinary);
    let longest = failing().map(Case::shape).max_by_key(|shape| shape.q_len * shape.kv_len).unwrap_or_default();
    Ok(Needs { is_complete: lab.has_time(), features, dtypes, irrelevant, ordinary, longest })
}

/// Whether the smallest shape that the limits allow lacks a feature.
fn could_be_shrunk_away(feature: Feature, limits: &Limits) -> bool {
    let least = Shape { batch: 1, q_heads: 1, kv_heads: 1, q_len: 1, kv_len: 1, head_dim: 1, value_dim: 1 };
    let [q, v] =
        [Shape::q_dims, Shape::v_dims].map(|dims| Tensor::outline(dims(&limits.fitted(least, false)), Dtype::F32));
    !feature.is_in(&Case { q, v, ..Case::default() })
}

/// The sizes of a minimal case that are more than it takes to see a wrong number.
fn needed_sizes(shape: Shape, limits: &Limits) -> impl Iterator<Item = String> {
    let own_value_dims = limits.value_dims.as_ref().filter(|_| shape.value_dim != shape.head_dim);
    let sizes = [
        (shape.q_len, Some(&limits.q_lens), count(shape.q_len, "query")),
        (shape.kv_len, Some(&limits.kv_lens), count(shape.kv_len, "key")),
        (shape.head_dim, Some(&limits.head_dims), format!("a head size of {}", shape.head_dim)),
        (shape.value_dim, own_value_dims, format!("a V head size of {}", shape.value_dim)),
    ];
    let is_needed = |size, allowed: &Sizes| size > allowed.smallest().max(Extent::SMALL);
    sizes.into_iter().filter_map(move |(size, allowed, phrase)| is_needed(size, allowed?).then(|| phrase + " or more"))
}

impl Needs {
    pub fn describe(&self, shrunk: &FailedCase, limits: &Limits, is_minimal: bool) -> String {
        let shape = shrunk.case.shape();
        let phrase = |feature: &Feature| match feature {
            Feature::LongKeys => None,
            Feature::Lse | Feature::Gradients if shrunk.failure.worst.is_some() => None,
            Feature::Batch if is_minimal && shape.batch > 2 => Some(format!("{} sequences or more", shape.batch)),
            Feature::Heads if is_minimal && shape.q_heads > 2 => Some(format!("{} heads or more", shape.q_heads)),
            _ => Some(feature.phrase().to_string()),
        };
        let needs =
            list(self.features.iter().filter_map(phrase).chain(needed_sizes(shape, limits).filter(|_| is_minimal)));
        let mut sentences = Vec::from_iter((!needs.is_empty()).then(|| format!("It needs {needs}.")));
        if !self.is_complete {
            sentences.push("There was no time to find out all that it needs.".to_string());
            return sentences.join(" ");
        }
        let in_all = self.dtypes.len() == limits.dtypes.len().max(2);
        let dtypes = if in_all { "any dtype".to_string() } else { list(&self.dtypes) };
        let either_way = self.irrelevant.iter().map(|feature| feature.phrase()).join(", ");
        let either_way = if either_way.is_empty() { either_way } else { format!(", with or without {either_way}") };
        sentences.push(format!("It shows in {dtypes}{either_way}."));
        sentences.extend(self.ordinary.map(|ordinary| {
            if ordinary { "Ordinary inputs show it." } else { "Only extreme or designed inputs showed it." }.to_string()
        }));
        sentences.join(" ")
    }
}
