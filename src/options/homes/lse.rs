//! The log of the softmax's denominator, as a second result.

use super::terms::*;
use LseRule::*;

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
    rules: || {
        [
            Rank::OfOneResult.of([LseBase::Two, LseBase::Natural].map(LseIn)),
            Rank::OfOneResult.of([true, false].map(LseWithoutSinks)),
        ]
        .concat()
    },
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
    LseWithoutSinks(bool),
}

impl LseRule {
    pub fn entry(self) -> Entry {
        let (sentence, declaration) = match self {
            LseIn(LseBase::Two) => ("is in base 2, where the natural one is declared", "lse=\"base-2\""),
            LseIn(LseBase::Natural) => ("is the natural one, where base 2 is declared", "lse=\"natural\""),
            LseWithoutSinks(true) => ("leaves the sink out, though the output has it", "lse_without_sinks=True"),
            LseWithoutSinks(false) => ("counts the sink, where it is declared not to", "lse_without_sinks=False"),
        };
        let effect = Effect::LseUnder(Box::new(move |promises| match self {
            LseIn(lse_base) => Promises { lse_base, ..promises },
            LseWithoutSinks(lse_without_sinks) => Promises { lse_without_sinks, ..promises },
        }));
        let entry = Entry::new(Cause::Lse, format!("The log-sum-exp {sentence}."), effect);
        Entry { declaration: Some(declaration.to_string()), ..entry }
    }
}
