//! What a failure needs, found by taking one thing out at a time.

use super::Lab;
use super::evidence::{self, Evidence};
use super::sizes::SizeConditions;
use crate::case::{Case, Dtype, Shape, Tensor};
use crate::generate;
use crate::judge::FailedCase;
use crate::limits::{Extent, Limits};
use crate::options::{Feature, Role};
use crate::text::list;
use anyhow::Result;
use itertools::Itertools;

/// How many cases without a feature, or in a dtype, must pass.
const TRIES: usize = 4;
const FEWEST_ORDINARY_PASSES: u32 = 12;

pub(super) struct Needs {
    pub features: Vec<Feature>,
    pub dtypes: Vec<Dtype>,
    /// False if time ran out, and then `dtypes` also has those that were not tried.
    pub is_complete: bool,
    /// Seen both with and without these.
    irrelevant: Vec<Feature>,
    /// False if only designed or extreme values showed it; `None` if that is not known.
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
        let passed_without = evidence.passing.iter().filter(|case| !feature.is_in(case)).count();
        let is_suggested = !lacking.is_empty()
            || (feature.has_role(Role::KnownByCount) && passed_without >= TRIES)
            || (feature.has_role(Role::LeftByShrinking) && lab.is_minimal && could_be_shrunk_away(feature, &limits));
        if is_suggested && all_pass(lab, lacking)? && all_pass(lab, counterexamples(lab, shrunk, feature))? {
            features.push(feature);
        }
    }
    let roles = features.iter().flat_map(|feature| feature.roles()).collect_vec();
    features.retain(|&general| !roles.contains(&Role::Refines(general)));

    let mut dtypes = Vec::new();
    for &dtype in &limits.dtypes {
        let mut fails = failing().any(|case| case.out_dtype() == dtype);
        for case in failing().take(TRIES) {
            fails = fails || lab.fails(&case.cast(dtype))?.is_some() || !lab.has_time();
        }
        dtypes.extend(fails.then_some(dtype));
    }
    let either_way = |&feature: &Feature| !in_all(feature) && failing().any(|case| feature.is_in(case));
    let irrelevant = Feature::with_role(Role::Mentioned).filter(either_way).collect();
    let mut ordinary = Some(true);
    if !evidence.ordinary.contains(&true) {
        // Fresh cases also differ in their sizes and numbers, so only these can put a pass down to the values.
        let seeds = failing().cycle().zip(0..if lab.is_costly() { 2 } else { FEWEST_ORDINARY_PASSES });
        let alike =
            seeds.filter_map(|(case, seed)| limits.admit(&generate::ordinary_values(case, seed)).ok()).collect_vec();
        ordinary = if alike.is_empty() { None } else { Some(!all_pass(lab, alike)?) }.filter(|_| lab.has_time());
    }
    let longest = failing().map(Case::shape).max_by_key(|shape| shape.q_len * shape.kv_len).unwrap_or_default();
    Ok(Needs { is_complete: lab.has_time(), features, dtypes, irrelevant, ordinary, longest })
}

/// False also if the time ran out, so that nothing is concluded.
fn all_pass(lab: &mut Lab, cases: Vec<Case>) -> Result<bool> {
    for case in cases {
        if !lab.has_time() || lab.fails(&case)?.is_some() {
            return Ok(false);
        }
    }
    Ok(lab.has_time())
}

/// Larger cases that lack a feature and have the failure's other options. In the few rows and keys of a shrunk case, a
/// feature may be only the one way that is left to show a fault, as a window of 0 is the one that hides any key of two.
fn counterexamples(lab: &Lab, shrunk: &FailedCase, feature: Feature) -> Vec<Case> {
    let (limits, old) = (lab.subject.limits(), shrunk.case.shape());
    if lab.is_costly() || old.is_large() {
        return Vec::new();
    }
    let longest = old.q_len.max(old.kv_len);
    let shapes = [
        Shape { q_len: old.q_len + 6, kv_len: old.kv_len + 12, ..old },
        Shape { q_len: longest + 3, kv_len: longest + 3, ..old },
    ];
    let count = if lab.subject.search().compiles() || longest > 64 { 1 } else { 3 };
    let grown = shapes.into_iter().flat_map(|shape| evidence::like(&shrunk.case, shape, limits, count));
    let lacking =
        grown.filter_map(|case| if feature.is_in(&case) { limits.without(&case, feature) } else { Some(case) });
    // With an option that the failure lacks, another fault might show.
    let keeps_the_rest =
        |case: &Case| Feature::with_role(Role::Essential).all(|it| !it.is_in(case) || it.is_in(&shrunk.case));
    lacking.filter(keeps_the_rest).collect()
}

/// Whether the smallest shape that the limits allow lacks a feature.
fn could_be_shrunk_away(feature: Feature, limits: &Limits) -> bool {
    let [q, v] = [Shape::q_dims, Shape::v_dims]
        .map(|dims| Tensor::outline(dims(&limits.fitted(Shape::LEAST, false)), Dtype::F32));
    !feature.is_in(&Case { q, v, ..Case::default() })
}

impl Needs {
    pub fn describe(&self, shrunk: &FailedCase, limits: &Limits, sizes: SizeConditions) -> String {
        let phrase = |feature: &Feature| match feature {
            Feature::LongKeys => None,
            Feature::Lse | Feature::Gradients if shrunk.failure.worst.is_some() => None,
            Feature::Batch if sizes.speaks_of(Extent::Batch) => None,
            Feature::Heads if sizes.speaks_of(Extent::KvHeads) => None,
            Feature::Gqa if sizes.speaks_of(Extent::Group) => None,
            Feature::OneQuery if sizes.speaks_of(Extent::QLen) => None,
            _ => Some(feature.phrase().to_string()),
        };
        let needs = list(self.features.iter().filter_map(phrase).chain(sizes.needed.values().cloned()));
        let mut sentences = Vec::from_iter((!needs.is_empty()).then(|| format!("It needs {needs}.")));
        sentences.extend(sizes.unclear);
        if !self.is_complete {
            sentences.push("There was no time to find out all that it needs.".to_string());
            return sentences.join(" ");
        }
        let in_all = self.dtypes.len() == limits.dtypes.len().max(2);
        let dtypes = if in_all { "any dtype".to_string() } else { list(&self.dtypes) };
        let either_way = list(self.irrelevant.iter().map(|feature| feature.phrase()));
        let either_way = if either_way.is_empty() { either_way } else { format!(", with or without {either_way}") };
        sentences.push(format!("It shows in {dtypes}{either_way}."));
        sentences.push(String::from(match self.ordinary {
            Some(true) => "Ordinary inputs show it.",
            Some(false) => "Only extreme or designed inputs showed it.",
            None => "Whether ordinary inputs show it is not known.",
        }));
        sentences.join(" ")
    }
}
