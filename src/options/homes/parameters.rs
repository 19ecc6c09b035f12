//! A function's own keywords, such as a number of splits. No right answer depends on them.

use super::terms::*;
use serde_json::Value;

pub const OPTION: Definition = Definition {
    keywords: &[],
    draw: &[(Stage::Numbers, draw)],
    regrow: None,
    validate: None,
    refusal: Some(refusal),
    restore: Some(restore),
    lower: Some(|case, _, options| options.parameters = case.parameters.clone()),
    complexity: Some(|case| Complexity::of_numbers(case.parameters.values().map(magnitude))),
    simpler: &[(Pass::Numbers, others)],
    shown: |case| case.parameters.iter().map(|(name, value)| format!("{name} {value}")).collect(),
    script: &[],
    rules: Vec::new,
};

pub const PARAMETERS: FeatureDefinition = FeatureDefinition {
    phrase: "parameters of its own",
    is_in: |case| !case.parameters.is_empty(),
    intake: Intake::Follows(|limits| !limits.parameters.is_empty()),
    remove: None,
    roles: &[],
};

fn draw(draw: &mut Draw, case: &mut Case) {
    for (name, values) in &draw.limits.parameters {
        case.parameters.insert(name.clone(), values[draw.dice.between(0, values.len() - 1)].clone());
    }
}

fn refusal(case: &Case, limits: &Limits) -> Option<String> {
    let is_unlisted =
        |(name, value): &(&String, &Value)| limits.parameters.get(*name).is_some_and(|it| !it.contains(value));
    case.parameters.iter().find(is_unlisted).map(|(name, value)| format!("does not list {value} for its {name}"))
}

/// Another function's parameters mean nothing to this one.
fn restore(case: &mut Case, limits: &Limits) {
    let own = |name: &String, values: &[Value]| (name.clone(), case.parameters.get(name).unwrap_or(&values[0]).clone());
    case.parameters = limits.parameters.iter().map(|(name, values)| own(name, values)).collect();
}

fn magnitude(value: &Value) -> u64 {
    value.as_f64().map_or(u64::from(*value == true), |x| (x.abs().ceil() as u64).min(MAX_POSITION as u64))
}

fn others(case: &Case, limits: &Limits) -> Vec<Case> {
    let pairs = limits.parameters.iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value)));
    pairs.map(|(name, value)| case.with_parameter(name, value)).collect()
}

impl Case {
    pub fn with_parameter(&self, name: &str, value: &Value) -> Case {
        self.with(|case| drop(case.parameters.insert(name.to_string(), value.clone())))
    }
}
