//! Which values of a function's own parameters a failure needs.

use super::Lab;
use crate::case::Case;
use crate::limits::Parameters;
use crate::text::list;
use anyhow::Result;

/// The values with which all of `failing` pass. One that there was no time for is left out.
pub(super) fn passing(lab: &mut Lab, failing: &[&Case]) -> Result<Parameters> {
    let mut passing = Parameters::new();
    for (name, values) in lab.subject.limits().parameters.clone() {
        for value in values {
            let mut passes = lab.flaky.is_none();
            for case in failing {
                passes = passes && lab.has_time() && lab.fails(&case.with_parameter(&name, &value))?.is_none();
            }
            if passes {
                passing.entry(name.clone()).or_default().push(value);
            }
        }
    }
    Ok(passing)
}

/// Sentences to follow the other conditions.
pub(super) fn describe(passing: &Parameters, declared: &Parameters) -> String {
    let sentence = |(name, passing): (&String, &Vec<serde_json::Value>)| {
        let needed = declared[name].iter().filter(|value| !passing.contains(value)).map(ToString::to_string);
        format!(" It needs {name} = {}, and passes with {}.", needed.collect::<Vec<_>>().join(" or "), list(passing))
    };
    passing.iter().map(sentence).collect()
}
