//! Whether a back end also meets a tighter precision model than it declares, under which smaller faults would show.

use crate::case::{Case, Dtype, Part};
use crate::judge::{Attempt, Verdict, compare};
use crate::limits::{Promises, Route};
use crate::oracle::{Precision, Reference};
use crate::report::BackendRecord;

/// With fewer, eager code may not yet have met scores that are large enough to tell.
const FEWEST_CASES: u64 = 200;

/// The tightest model that a passing output meets, of those from `so_far` on. In f32 the usual models are all alike.
pub(super) fn met(
    case: &Case,
    reference: &Reference,
    attempt: &Attempt,
    so_far: Option<Precision>,
) -> Option<Precision> {
    let (Verdict::Pass { .. }, declared) = (&attempt.verdict, attempt.promises.precision) else { return None };
    if case.out_dtype() == Dtype::F32 && Precision::USUAL.contains(&declared) {
        return None;
    }
    let is_met = |&precision: &Precision| {
        let promises = Promises { precision, ..attempt.promises };
        precision == declared
            || compare(case, reference, &attempt.results[&Part::Out], promises).verdict.failure().is_none()
    };
    declared.and_tighter().filter(|&model| model.looser(so_far) == model).find(is_met)
}

pub(super) fn remark(record: &BackendRecord, routes: &[Route]) -> Option<String> {
    let met = record.precision.filter(|_| record.failed == 0 && record.passed >= FEWEST_CASES)?;
    let is_tighter = routes.iter().all(|route| met.looser(Some(route.promises.precision)) != met);
    let advice = format!("with precision=\"{met}\", smaller faults would show, and in f16 larger values are drawn");
    is_tighter.then(|| format!("every output also met a tighter model than it declares; {advice}"))
}
