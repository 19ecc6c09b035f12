//! What a back end's declaration keeps a run from testing, in words for the summary.

use super::Model;
use crate::case::{Align, Causal, Feature, Lengths, Limits, Route};
use crate::text::list;
use itertools::Itertools;

/// What real callers pass, with the declaration or keyword that would let it be tested.
const WAYS_IN: [(Feature, &str); 15] = [
    (Feature::F32, "dtypes"),
    (Feature::F16, "dtypes"),
    (Feature::Bf16, "dtypes"),
    (Feature::Batch, "batches"),
    (Feature::Gqa, "gqa=True"),
    (Feature::OneQuery, "q_lens"),
    (Feature::LongKeys, "kv_lens"),
    (Feature::ValueDim, "value_dims"),
    (Feature::Scale, "scale"),
    (Feature::Causal, "causal"),
    (Feature::Window, "window"),
    (Feature::RightPadding, "kv_end or mask"),
    (Feature::LargeScores, "values"),
    (Feature::Strided, "strides"),
    (Feature::Gradients, "backward=True"),
];

/// Whether its own causal flag and window are tested only where every alignment agrees.
fn is_unaligned(limits: &Limits) -> bool {
    limits.align == Align::Square && limits.has_positions()
}

pub(super) fn by_alignment(routes: &[Route]) -> Option<String> {
    routes.iter().any(|route| is_unaligned(&route.limits)).then(|| {
        "no alignment is declared, so its own causal and window options are tested only with Lq = Lk and no right padding; \
         declare align=\"top-left\" or \"bottom-right\", or take q_offset"
            .to_string()
    })
}

pub(super) fn by_declaration(routes: &[Route]) -> Option<String> {
    let is_square =
        |limits: &Limits| limits.lengths == Lengths::Equal || (is_unaligned(limits) && limits.causal == Causal::Always);
    let lengths =
        routes.iter().all(|route| is_square(&route.limits)).then(|| "unequal lengths (lengths, align)".to_string());
    let lacking =
        WAYS_IN.iter().filter(|(feature, _)| !routes.iter().any(|route| feature.is_offered_by(&route.limits)));
    let untested =
        lacking.map(|(feature, way_in)| format!("{} ({way_in})", feature.phrase())).chain(lengths).collect_vec();
    (!untested.is_empty()).then(|| format!("its keywords and options leave untested: {}", list(untested)))
}

/// A sentence for each model whose shapes fit none of the limits.
pub(super) fn of_models<'a>(models: &[Model], limits: impl Iterator<Item = &'a Limits> + Clone) -> Vec<String> {
    let misfit = |model: &Model| {
        let reasons: Vec<_> = limits.clone().map(|limits| model.within(limits).err()).collect::<Option<_>>()?;
        Some(format!("the model {} is left untested: it cannot take {}", model.name, reasons.first()?))
    };
    models.iter().filter_map(misfit).collect()
}
