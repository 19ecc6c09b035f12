//! What a back end's declaration keeps a run from testing, in words for the summary.

use super::lane::Space;
use crate::limits::{Model, Route};
use crate::options::{Feature, Role};
use crate::text::list;
use itertools::Itertools;

pub(super) fn by_alignment(routes: &[Route]) -> Option<String> {
    routes.iter().any(|route| route.limits.is_unaligned()).then(|| {
        "no alignment is declared, so its own causal and window options are tested only with Lq = Lk and no right padding; \
         declare align=\"top-left\" or \"bottom-right\", or take q_offset"
            .to_string()
    })
}

pub(super) fn by_declaration(routes: &[Route]) -> Option<String> {
    let lengths =
        routes.iter().all(|route| route.limits.is_square()).then(|| "unequal lengths (lengths, align)".to_string());
    let lacking = Feature::all().filter(|feature| !routes.iter().any(|route| feature.is_offered_by(&route.limits)));
    let roles = lacking.flat_map(|feature| feature.roles().map(move |role| (feature.phrase(), role)));
    let ways_in = roles
        .filter_map(|(what, role)| if let Role::TestedBy(way) = role { Some(format!("{what} ({way})")) } else { None });
    let untested = ways_in.chain(lengths).collect_vec();
    (!untested.is_empty()).then(|| format!("its keywords and options leave untested: {}", list(untested)))
}

/// A sentence for each model whose shapes fit none of the spaces.
pub(super) fn of_models(models: &[Model], spaces: &[Space]) -> Vec<String> {
    let misfit = |model: &Model| {
        let reasons: Vec<_> = spaces.iter().map(|space| model.within(&space.route).err()).collect::<Option<_>>()?;
        Some(format!("the model {} is left untested: it cannot take {}", model.name, reasons.first()?))
    };
    models.iter().filter_map(misfit).collect()
}
