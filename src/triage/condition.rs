//! A condition on a failure, such as `causal and scale <= 0`, as the known-findings file writes it.

use crate::case::{Case, Dtype, Recipe, Tensor};
use crate::judge::{Element, FailedCase};
use crate::options::Feature;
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

fn facts(case: &Case, worst: Option<Element>) -> BTreeMap<String, Value> {
    let sizes = serde_json::to_value(case.shape()).and_then(serde_json::from_value::<BTreeMap<String, u64>>);
    let sizes = sizes.into_iter().flatten().map(|(name, size)| (name, size.into()));
    let others = [
        ("dtype".into(), case.out_dtype().to_string().into()),
        ("scale".into(), case.effective_scale().into()),
        ("wrong".into(), worst.map(|worst| worst.part.to_string()).into()),
        ("times_bound".into(), worst.map_or(f64::INFINITY, |worst| worst.ratio()).into()),
    ];
    sizes.chain(others).chain(Feature::all().map(|feature| (variable(feature), feature.is_in(case).into()))).collect()
}

/// Refuses a condition that cannot be read, or that names something a case does not have.
pub fn check(condition: &str) -> Result<()> {
    let one = Tensor::from_recipe([1; 4], Dtype::F32, Recipe::constant(0.0));
    let (environment, facts) = (Environment::new(), facts(&Case::plain(one.clone(), one.clone(), one), None));
    let expression = environment.compile_expression(condition);
    let expression = expression.with_context(|| format!("cannot read the condition `{condition}`"))?;
    if let Some(unknown) = expression.undeclared_variables(false).into_iter().find(|name| !facts.contains_key(name)) {
        let hint = suggestion(&unknown, facts.keys().map(String::as_str));
        bail!("the condition `{condition}` names `{unknown}`, which a case does not have{hint}");
    }
    expression.eval(facts).map(drop).with_context(|| format!("cannot work out the condition `{condition}`"))
}

/// A condition that cannot be worked out does not hold, so that it hides nothing.
pub fn holds(condition: &str, seen: &FailedCase) -> bool {
    let facts = facts(&seen.case, seen.failure.worst);
    Environment::new().compile_expression(condition).is_ok_and(|it| it.eval(facts).is_ok_and(|it| it.is_true()))
}
