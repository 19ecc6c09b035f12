//! What a failure needs, found by taking one thing out at a time.

use super::evidence::Evidence;
use super::{Lab, Seen};
use crate::case::{Dtype, Feature, Limits, Sizes};
use crate::text::{count, list};
use anyhow::Result;
use itertools::Itertools;

pub(super) struct Needs {
    pub features: Vec<Feature>,
    pub dtypes: Vec<Dtype>,
    /// False if time ran out, and then `dtypes` also has those that were not tried.
    is_complete: bool,
    /// Seen both with and without these.
    irrelevant: Vec<Feature>,
    /// False if only designed or extreme values showed it; `None` if nothing larger failed at all.
    pub ordinary: Option<bool>,
}

pub(super) fn measure(lab: &mut Lab, shrunk: &Seen, evidence: &Evidence) -> Result<Needs> {
    let limits = lab.subject.limits().clone();
    let failing = || std::iter::once(shrunk).chain(&evidence.failing).map(|seen| &seen.case);
    let in_all = |feature: Feature| failing().all(|case| feature.is_in(case));
    let mut features = Vec::new();
    // Taking out the empty rows takes out much else, so only the survey speaks of them.
    for feature in Feature::all().filter(|&feature| feature != Feature::EmptyRows && in_all(feature)) {
        let lacking = failing()
            .filter_map(|case| limits.without(case, feature))
            .take(if lab.is_costly() { 1 } else { 4 })
            .collect_vec();
        let mut needed = !lacking.is_empty() && lab.has_time();
        for case in lacking {
            needed = needed && lab.fails(&case)?.is_none();
        }
        // These have no one way to be taken out, but many cases without them have passed.
        let passed_without = evidence.passing.iter().filter(|case| !feature.is_in(case)).count();
        let by_count = [
            Feature::Batch,
            Feature::Heads,
            Feature::MoreQueriesThanKeys,
            Feature::LargeScores,
            Feature::LongKeys,
            Feature::ManyBlocks,
        ]
        .contains(&feature);
        let at_minimum =
            feature != Feature::MoreQueriesThanKeys && feature != Feature::LargeScores && is_optional(feature, &limits);
        if needed || (by_count && (passed_without >= 4 || at_minimum)) {
            features.push(feature);
        }
    }
    for (special, general) in [
        (Feature::Gqa, Feature::Heads),
        (Feature::LeftWindow, Feature::Window),
        (Feature::RightWindow, Feature::Window),
        (Feature::ZeroWindow, Feature::Window),
        (Feature::NegativeOffset, Feature::Offset),
        (Feature::NonPositiveScale, Feature::Scale),
        (Feature::HidingBias, Feature::Bias),
        (Feature::NoQueries, Feature::RaggedQueries),
        (Feature::ManyBlocks, Feature::Batch),
        (Feature::ManyBlocks, Feature::Heads),
    ] {
        if features.contains(&special) {
            features.retain(|&feature| feature != general);
        }
    }

    let mut dtypes = Vec::new();
    for &dtype in &limits.dtypes {
        let mut fails = failing().any(|case| case.dtype() == dtype);
        for case in failing().take(4) {
            fails = fails || !lab.has_time() || lab.fails(&case.cast(dtype))?.is_some();
        }
        dtypes.extend(fails.then_some(dtype));
    }
    let options =
        [Feature::Causal, Feature::LeftWindow, Feature::RightPadding, Feature::Softcap, Feature::Scale, Feature::Gqa];
    let irrelevant =
        options.into_iter().filter(|&feature| !in_all(feature) && failing().any(|case| feature.is_in(case))).collect();
    let ordinary = evidence.ordinary.contains(&true) || evidence.others.len() > evidence.passing.len();
    let ordinary = (ordinary || evidence.passing.len() >= 12).then_some(ordinary);
    Ok(Needs { is_complete: lab.has_time(), features, dtypes, irrelevant, ordinary })
}

/// Whether the limits would have let shrinking remove a size feature.
fn is_optional(feature: Feature, limits: &Limits) -> bool {
    match feature {
        Feature::ManyBlocks => true,
        Feature::Batch => limits.batches.contains(1),
        Feature::Heads => limits.q_heads.contains(1) && limits.groups.contains(1),
        _ => limits.kv_lens.smallest() <= 2048,
    }
}

impl Needs {
    pub fn describe(&self, shrunk: &Seen, limits: &Limits, is_minimal: bool) -> String {
        let shape = shrunk.case.shape();
        let mut needs = self
            .features
            .iter()
            .filter(|&&feature| {
                feature != Feature::LongKeys
                    && (shrunk.failure.worst.is_none() || ![Feature::Lse, Feature::Gradients].contains(&feature))
            })
            .map(|feature| match feature {
                Feature::Batch if is_minimal && shape.batch > 2 => format!("{} sequences or more", shape.batch),
                Feature::Heads if is_minimal && shape.q_heads > 2 => format!("{} heads or more", shape.q_heads),
                _ => feature.phrase().to_string(),
            })
            .collect_vec();
        for (size, allowed, phrase) in [
            (shape.q_len, &limits.q_lens, count(shape.q_len, "query")),
            (shape.kv_len, &limits.kv_lens, count(shape.kv_len, "key")),
            (shape.head_dim, &limits.head_dims, format!("a head size of {}", shape.head_dim)),
            (
                shape.value_dim,
                limits
                    .value_dims
                    .as_ref()
                    .filter(|_| shape.value_dim != shape.head_dim)
                    .unwrap_or(&Sizes::of([shape.value_dim])),
                format!("a V head size of {}", shape.value_dim),
            ),
        ] {
            needs.extend((is_minimal && size > allowed.smallest().max(4)).then(|| format!("{phrase} or more")));
        }
        let mut sentences = Vec::from_iter((!needs.is_empty()).then(|| format!("It needs {}.", list(needs))));
        if !self.is_complete {
            sentences.push("There was no time to find out all that it needs.".to_string());
            return sentences.join(" ");
        }
        let dtypes = if self.dtypes.len() < limits.dtypes.len() || self.dtypes.len() == 1 {
            list(&self.dtypes)
        } else {
            "any dtype".to_string()
        };
        let either_way = self.irrelevant.iter().map(|feature| feature.phrase()).join(", ");
        let either_way = if either_way.is_empty() { either_way } else { format!(", with or without {either_way}") };
        sentences.push(format!("It shows in {dtypes}{either_way}."));
        sentences.extend(self.ordinary.map(|ordinary| {
            if ordinary { "Ordinary inputs show it." } else { "Only extreme or designed inputs showed it." }.to_string()
        }));
        sentences.join(" ")
    }
}
