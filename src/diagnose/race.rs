//! Tells a race from other faults, by running the same case in other orders on the virtual GPU.

use super::{Lab, Seen};
use anyhow::Result;
use vgpu::Schedule;

/// A sentence about the race, if the order changes the result by more than rounding does.
pub(super) fn find(lab: &mut Lab, failing: &Seen) -> Result<Option<String>> {
    let is_telling = lab.subject.limits().scheduled && lab.flaky.is_none();
    let Some(worst) = failing.failure.worst.filter(|_| is_telling) else { return Ok(None) };
    let own = Schedule(failing.case.execution.schedule);
    let suspects = [
        (own.with_other_copies().collect::<Vec<_>>(), "when an asynchronous copy lands, as if a wait were missing"),
        (own.with_other_warps().collect(), "the order in which a block's warps run, as if a barrier were missing"),
        (own.with_other_blocks().collect(), "the order in which blocks run"),
    ];
    for (schedules, suspect) in suspects {
        for Schedule(schedule) in schedules {
            let case = failing.case.with(|case| case.execution.schedule = schedule);
            if lab
                .subject
                .attempt(&case)?
                .results
                .get(&worst.part)
                .is_some_and(|again| !worst.is_as_wrong_as(again.at(worst.index)))
            {
                return Ok(Some(format!("It has a race: the result depends on {suspect}.")));
            }
        }
    }
    Ok(None)
}
