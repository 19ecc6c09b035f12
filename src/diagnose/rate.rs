//! How often a failure shows that comes and goes, and whether its case has anything to do with that.

use super::Lab;
use crate::case::{Case, Earlier};
use crate::dice::Dice;
use crate::generate;
use crate::judge::FailedCase;
use anyhow::Result;
use std::time::{Duration, Instant};

/// Enough to know the rate to about a fifth, and the fewest that say anything.
const WANTED_FAILURES: u32 = 25;
const FEWEST_FAILURES: u32 = 3;
const MOST_RUNS: u32 = 40_000;
/// If this many runs in a row pass, it is not going to fail.
const MOST_PASSES: u32 = 6000;
const ASSORTED_CASES: u64 = 16;
/// Up to this, the confirming runs have measured it well enough.
const FREQUENT: u32 = 4;

struct Count {
    runs: u32,
    failures: Vec<FailedCase>,
}

impl Count {
    fn one_in(&self) -> Option<u32> {
        let failures = self.failures.len() as u32;
        (failures >= FEWEST_FAILURES).then(|| self.runs.div_ceil(failures))
    }
}

impl Lab<'_> {
    /// Runs the cases in turn. A failure counts only if it is gone at once, which another, steady fault's is not.
    fn count(&mut self, cases: &[Case], time: Duration) -> Result<Count> {
        let (mut count, mut passes, start) = (Count { runs: 0, failures: Vec::new() }, 0, Instant::now());
        for case in cases.iter().cycle().take(MOST_RUNS as usize) {
            if count.failures.len() as u32 >= WANTED_FAILURES || passes >= MOST_PASSES || start.elapsed() > time {
                break;
            }
            (count.runs, passes) = (count.runs + 1, passes + 1);
            let seen = self.subject.failure(case)?.filter(|seen| seen.failure.symptom.resembles(&self.symptom));
            if seen.is_some() && !self.subject.fails(case)? {
                count.failures.extend(seen);
                passes = 0;
            }
        }
        Ok(count)
    }

    /// Sets [`Lab::one_in`], where the failure can be made to come back.
    /// Gives a failure of the plainest case instead if it shows as often in cases that have nothing in common.
    pub fn measure_rate(&mut self, first: &FailedCase, time: Duration) -> Result<Option<FailedCase>> {
        let Some((failed, runs)) = self.flaky else { return Ok(None) };
        if runs as u32 <= FREQUENT * failed as u32 {
            self.one_in = Some(runs.div_ceil(failed) as u32);
            return Ok(None);
        }
        let mut route = self.subject.route().clone();
        route.search.quick = true;
        let plainest = self.count(&[generate::from_bytes(&mut Dice::new(&[]), &route)], time / 3)?;
        if let Some(own) = plainest.one_in().filter(|_| !route.search.compiles()) {
            let drawn = |index| Case { earlier: Earlier::None, ..generate::seeded(&route, 0, index) };
            let assorted = self.count(&(0..ASSORTED_CASES).map(drawn).collect::<Vec<_>>(), time / 3)?;
            if assorted.one_in().is_some_and(|other| other <= 3 * own && own <= 3 * other) {
                let failures = (plainest.failures.len() + assorted.failures.len()) as u32;
                self.one_in = Some((plainest.runs + assorted.runs) / failures);
                return Ok(plainest.failures.into_iter().next());
            }
        }
        self.one_in = self.count(std::slice::from_ref(&first.case), time / 3)?.one_in();
        Ok(None)
    }
}
