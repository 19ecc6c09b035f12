//! The log of the softmax's denominator, as a second result.

use super::terms::*;

const PERCENT_WITH_LSE: usize = 75;

pub const OPTION: Definition = Definition {
    keywords: &[],
    draw: &[(Stage::Modifiers, |draw, case| case.lse = draw.wants(Feature::Lse, PERCENT_WITH_LSE))],
    regrow: None,
    validate: None,
    refusal: None,
    restore: None,
    lower: None,
    complexity: None,
    simpler: &[],
    shown: |case| Feature::Lse.shown(case),
    script: &[],
    rules: || Rank::OfOneResult.of([LseBase::Two, LseBase::Natural].map(LseRule::LseIn)),
};

pub const LSE: FeatureDefinition = FeatureDefinition {
    phrase: "the log-sum-exp",
    is_in: |case| case.lse,
    intake: Intake::Declared(|limits| limits.lse),
    remove: Some(|case| case.lse = false),
    roles: &[Counted, Turn(10)],
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LseRule {
    LseIn(LseBase),
}

impl LseRule {
    pub fn entry(self) -> Entry {
        let LseRule::LseIn(base) = self;
        let (sentence, name) = match base {
            LseBase::Two => ("The log-sum-exp is in base 2, where the natural one is declared.", "base-2"),
            LseBase::Natural => ("The log-sum-exp is the natural one, where base 2 is declared.", "natural"),
        };
        Entry::new(Cause::Lse, sentence, Effect::LseIn(base)).or_declare("lse", name)
    }
}
