//! Candidates with fewer options, or smaller numbers in them.

use super::{Candidates, Failing};
use crate::case::{Case, Dtype, Window};
use crate::limits::Limits;
use crate::options::{Feature, OPTIONS, Pass};

/// What the options' homes offer for one pass.
pub(super) fn offered(pass: Pass, case: &Case, limits: &Limits) -> impl Iterator<Item = Case> {
    let own = OPTIONS.iter().flat_map(|option| option.simpler).filter(move |(own, _)| *own == pass);
    own.flat_map(|(_, candidates)| candidates(case, limits))
}

pub(super) fn dropped<'a>(Failing { case, .. }: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    // Each of these makes every later step cheaper. The tighter bound of f32 lets a fault show in less.
    let first = [
        case.with(|case| case.execution.schedule = 0),
        case.with(|case| case.execution.tuning = 0),
        case.forward_only(),
        case.cast(Dtype::F32),
        case.with(|case| case.scale = None),
        case.with(|case| (case.causal, case.window) = (false, Window::OPEN)).tidied(),
    ];
    let without =
        Feature::all().filter(|feature| feature.is_in(case)).filter_map(|feature| limits.without(case, feature));
    Box::new(first.into_iter().chain(without).chain(offered(Pass::Switches, case, limits)))
}

pub(super) fn lowered<'a>(best: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    Box::new(offered(Pass::Numbers, &best.case, limits))
}
