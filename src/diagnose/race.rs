//! Tells a race from other faults, by running the same case in other orders on the virtual GPU.

use super::Lab;
use crate::judge::FailedCase;
use anyhow::Result;
use vgpu::Schedule;

/// A sentence about the race, if the order changes the result by more than rounding does.
pub(super) fn find(lab: &mut Lab, failing: &FailedCase) -> Result<Option<String>> {
    if !lab.subject.search().scheduled || lab.flaky.is_some() || failing.failure.worst.is_none() {
        return Ok(None);
    }
    let own = Schedule(failing.case.execution.schedule);
    let suspects = [
        (own.with_other_copies().collect::<Vec<_>>(), "when an asynchronous copy lands, as if a wait were missing"),
        (own.with_other_warps().collect(), "the order in which a block's warps run, as if a barrier were missing"),
        (own.with_other_blocks().collect(), "the order in which blocks run"),
    ];
    for (schedules, suspect) in suspects {
        for Schedule(schedule) in schedules {
            let case = failing.case.with(|case| case.execution.schedule = schedule);
            if lab.has_time() && lab.subject.agrees_with(failing, &case)? == Some(false) {
                return Ok(Some(format!("It has a race: the result depends on {suspect}.")));
            }
        }
    }
    Ok(None)
}
