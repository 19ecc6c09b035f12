//! For each head, the score of one more key, whose value is zero.

use super::addend::Addend;
use super::terms::*;

const PERCENT_WITH_SINKS: usize = 20;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::Sinks, Form::Tensor, &["sink"])],
    draw: &[(Stage::Modifiers, choose), (Stage::Addends, fill)],
    regrow: None,
    validate: None,
    refusal: None,
    restore: None,
    lower: None,
    complexity: None,
    simpler: &[],
    shown: |case| Feature::Sinks.shown(case),
    // It changes the softmax, which the script's template has.
    script: &[],
    rules: || Addend::Sinks.rules(),
};

pub const TENSOR: TensorDefinition = TensorDefinition {
    field: Field::Optional(|case| &case.sinks, |case| &mut case.sinks),
    holds: Holds::RoundedF32,
    ordinary_mean: Some(|shape| (shape.kv_len as f32).ln()),
    ..super::alibi::TENSOR
};

pub const SINKS: FeatureDefinition = FeatureDefinition {
    phrase: "attention sinks",
    is_in: |case| case.sinks.is_some(),
    intake: Intake::Keyword(Keyword::Sinks),
    remove: Some(|case| case.sinks = None),
    roles: &[Counted, Essential, Turn(4), Blames(Cause::Sinks)],
};

fn choose(draw: &mut Draw, case: &mut Case) {
    case.sinks = draw.wants(Feature::Sinks, PERCENT_WITH_SINKS).then(Tensor::default);
}

fn fill(draw: &mut Draw, case: &mut Case) {
    if Feature::Sinks.is_in(draw.outline) {
        // A sink shows only if it is a fair share of the denominator. 100 overflows exp where it is not the maximum.
        let mean = one_of!(draw.dice, 8 => case.shape().kv_len.ilog2() as f32 * 0.75, 5 => 0.0, 1 => -20.0, 1 => 100.0);
        let recipe = Recipe::new(Pattern::Normal { mean, spread: 1.0 }, draw.dice.seed());
        let sinks = Tensor::from_recipe(Input::Sinks.full_dims(case.shape()), Dtype::F32, recipe);
        case.sinks = Some(sinks.in_precision_of(case.out_dtype()));
    }
}
