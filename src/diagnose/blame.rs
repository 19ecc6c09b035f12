//! A failure that needs one option, and goes when that is taken out, has it as its cause even if no rule gives its numbers.

use super::needs::Needs;
use super::{Lab, evidence};
use crate::backend::Kind;
use crate::case::Shape;
use crate::judge::FailedCase;
use crate::options::{Cause, Feature, Role};
use anyhow::Result;
use itertools::Itertools;

/// The cause, with the need that has it.
pub(super) fn option_at_fault(lab: &mut Lab, shrunk: &FailedCase, needs: &Needs) -> Result<Option<(Cause, Feature)>> {
    let cause_of = |need: Feature| {
        need.roles().find_map(|role| if let Role::Blames(cause) = role { Some((cause, need)) } else { None })
    };
    let mut blamed = needs.features.iter().copied().filter_map(cause_of).collect_vec();
    let has = |blamed: &[(Cause, Feature)], cause| blamed.iter().any(|(own, _)| *own == cause);
    // An offset means nothing by itself. Beside causality it is what places the diagonal; otherwise it only moves a row.
    if has(&blamed, Cause::Offset) && blamed.len() == 2 {
        let idle = if has(&blamed, Cause::Causal) { Cause::Causal } else { Cause::Offset };
        blamed.retain(|(cause, _)| *cause != idle);
    }
    // Grouping is as much a size as an option. It is at fault only where heads are all that the failure is about.
    if blamed.len() > 1 || needs.features.contains(&Feature::Batch) {
        blamed.retain(|(_, need)| *need != Feature::Gqa);
    }
    // Any way to hide a key gives the -inf that a scale or a cap then turns into NaN.
    if shrunk.failure.symptom.kind == Kind::NonFinite && (has(&blamed, Cause::Scale) || has(&blamed, Cause::Softcap)) {
        blamed.retain(|(_, need)| !need.has_role(Role::Arranges) && *need != Feature::HidingBias);
    }
    let Some(&(cause, need)) = blamed.last().filter(|_| blamed.iter().map(|(cause, _)| cause).all_equal()) else {
        return Ok(None);
    };
    let is_shown = needs.is_complete && lab.flaky.is_none() && larger_cases_pass_without(lab, shrunk, need)?;
    Ok((is_shown && lab.has_time()).then_some((cause, need)))
}

/// An option may only be bringing out, in few keys, a fault that many keys show without it.
fn larger_cases_pass_without(lab: &mut Lab, shrunk: &FailedCase, feature: Feature) -> Result<bool> {
    let (limits, old) = (lab.subject.limits().clone(), shrunk.case.shape());
    for kv_len in [150, 600].into_iter().filter(|&kv_len| kv_len > old.kv_len) {
        let long = evidence::like(&shrunk.case, Shape { kv_len, ..old }, &limits, 1);
        for case in long.iter().filter_map(|case| limits.without(case, feature)) {
            if lab.fails(&case)?.is_some() {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// `seen` is the sentence that was to be given with no cause.
pub(super) fn sentence(need: Feature, seen: &str) -> String {
    match seen.strip_prefix("Cause unknown: ") {
        Some(what) => format!("It goes wrong with {}, and is right without: {what}", need.phrase()),
        None => seen.to_string(),
    }
}
