//! A condition on a case, such as `causal and scale <= 0`, as the known-findings file writes it.

use crate::case::{Case, Dtype, Feature, Recipe, Tensor};
use crate::text::suggestion;
use anyhow::{Context, Result, bail};
use minijinja::{Environment, Value};
use std::collections::BTreeMap;

pub fn variable(feature: Feature) -> String {
    match feature {
        // These names stand for the numbers.
        Feature::Batch | Feature::Scale | Feature::ValueDim => format!("has_{feature}"),
        _ => feature.to_string(),
    }
    .replace('-', "_")
}

fn facts(case: &Case) -> BTreeMap<String, Value> {
    let shape = case.shape();
    let sizes = [
        ("batch", shape.batch),
        ("q_heads", shape.q_heads),
        ("kv_heads", shape.kv_heads),
        ("q_len", shape.q_len),
        ("kv_len", shape.kv_len),
        ("head_dim", shape.head_dim),
        ("value_dim", shape.value_dim),
    ];
    let others = [("dtype", Value::from(case.dtype().to_string())), ("scale", case.effective_scale().into())];
    let named = sizes
        .into_iter()
        .map(|(name, size)| (name, size.into()))
        .chain(others)
        .map(|(name, value)| (name.to_string(), value));
    named.chain(Feature::all().map(|feature| (variable(feature), feature.is_in(case).into()))).collect()
}

/// Refuses a condition that cannot be read, or that names something a case does not have.
pub fn check(condition: &str) -> Result<()> {
    let one = Tensor::from_recipe([1; 4], Dtype::F32, Recipe::constant(0.0));
    let (environment, facts) = (Environment::new(), facts(&Case::plain(one.clone(), one.clone(), one)));
    let expression = environment
        .compile_expression(condition)
        .with_context(|| format!("cannot read the condition `{condition}`"))?;
    if let Some(unknown) = expression.undeclared_variables(false).into_iter().find(|name| !facts.contains_key(name)) {
        bail!(
            "the condition `{condition}` names `{unknown}`, which a case does not have{}",
            suggestion(&unknown, facts.keys().map(String::as_str))
        );
    }
    expression.eval(facts).map(drop).with_context(|| format!("cannot work out the condition `{condition}`"))
}

/// A condition that cannot be worked out does not hold, so that it hides nothing.
pub fn holds(condition: &str, case: &Case) -> bool {
    Environment::new()
        .compile_expression(condition)
        .and_then(|expression| expression.eval(facts(case)))
        .is_ok_and(|value| value.is_true())
}
