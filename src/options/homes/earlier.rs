//! How a case is tried, beyond its own call and its bound: after other calls, or with its errors pooled.
//! Both are drawn by `generate`, which needs the whole case for them.

use super::terms::*;
use crate::text::count;

pub const OPTION: Definition = Definition {
    keywords: &[],
    draw: &[],
    regrow: Some(|_, _, case| case.pooled = false),
    validate: None,
    refusal: None,
    restore: None,
    lower: None,
    complexity: None,
    simpler: &[],
    shown,
    script: &[],
    rules: Vec::new,
};

// Neither is removed as other features are. A worker remembers its earlier calls all the same.
pub const EARLIER: FeatureDefinition = FeatureDefinition {
    phrase: "an earlier call",
    is_in: |case| case.earlier != Earlier::None,
    intake: Intake::Follows(|_| true),
    remove: None,
    roles: &[],
};
pub const POOLED: FeatureDefinition = FeatureDefinition {
    phrase: "random values whose errors are pooled",
    is_in: |case| case.pooled,
    intake: Intake::Follows(|limits| limits.pooled_shape().is_some()),
    remove: None,
    roles: &[],
};

fn shown(case: &Case) -> Vec<String> {
    let earlier = match &case.earlier {
        Earlier::None => None,
        Earlier::Like(change) => Some(format!("after a call with {}", change.phrase())),
        Earlier::These(calls) => Some(format!("after {}", count(calls.len(), "other call"))),
    };
    earlier.into_iter().chain(Feature::Pooled.shown(case)).collect()
}
