//! Which values of a function's own parameters a failure needs.

use super::Lab;
use crate::case::Case;
use crate::judge::Verdict;
use crate::limits::Parameters;
use crate::text::{list, python};
use anyhow::Result;
use itertools::Itertools;
use serde_json::Value;

/// The values with which all of `failing` pass, and sentences to follow the other conditions.
/// Nothing is said of a value that was skipped, or that there was no time for.
pub(super) fn measure(lab: &mut Lab, failing: &[&Case]) -> Result<(Parameters, String)> {
    let (mut passing, mut sentences) = (Parameters::new(), String::new());
    if lab.flaky.is_some() {
        return Ok((passing, sentences));
    }
    for (name, values) in lab.subject.limits().parameters.clone() {
        let (mut passes, mut fails) = (Vec::new(), Vec::new());
        for value in values {
            match verdict(lab, failing, &name, &value)? {
                Verdict::Pass { .. } => passes.push(value),
                Verdict::Fail(_) => fails.push(value),
                Verdict::Inconclusive | Verdict::Skipped(_) => {}
            }
        }
        if !passes.is_empty() && !fails.is_empty() {
            let (needed, others) = (fails.iter().map(python).join(" or "), list(passes.iter().map(python)));
            sentences += &format!(" It needs {name} = {needed}, and passes with {others}.");
            passing.insert(name, passes);
        }
    }
    Ok((passing, sentences))
}

/// Of all the cases together.
fn verdict(lab: &mut Lab, cases: &[&Case], name: &str, value: &Value) -> Result<Verdict> {
    let mut verdict = Verdict::Pass { nearness: 0.0 };
    for case in cases {
        if verdict.failure().is_some() || !lab.has_time() {
            return Ok(verdict.and(Verdict::Inconclusive));
        }
        verdict = verdict.and(lab.subject.attempt(&case.with_parameter(name, value))?.verdict);
    }
    Ok(verdict)
}
