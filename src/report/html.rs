//! Self-contained pages, and that of a run. The templates escape everything that they are given.

use super::{Record, terminal};
use crate::options::Feature;
use anyhow::Result;
use itertools::Itertools;
use minijinja::value::Serde;
use minijinja::{Environment, context};
use std::collections::BTreeMap;

/// Error over bound as one of the page's six colours: two within the bound, and four past it by powers of ten.
fn heat(ratio: f64) -> usize {
    [0.5, 1.0, 10.0, 100.0, 1000.0].iter().filter(|&&step| ratio > step).count()
}

/// `template` extends `page.html`, which needs a `headline`.
pub fn render(template: &str, values: minijinja::Value) -> Result<String> {
    let mut environment = Environment::new();
    environment.add_template("page.html", include_str!("templates/page.html"))?;
    environment.add_template("parts.html", include_str!("templates/parts.html"))?;
    environment.set_formatter(|output, state, value| match value.as_str().filter(|_| !value.is_safe()) {
        Some(text) => minijinja::escape_formatter(output, state, &crate::text::printable(text).into()),
        None => minijinja::escape_formatter(output, state, value),
    });
    environment.add_filter("heat", heat);
    environment.add_filter("file_name", |path: &str| path.rsplit('/').next().unwrap_or(path).to_string());
    Ok(environment.render_named_str("report.html", template, values)?)
}

pub(super) fn page(record: &Record) -> Result<String> {
    let offered = |feature: &Feature| record.backends.iter().any(|backend| backend.exercised.contains_key(feature));
    let values = context! {
        record => Serde(record),
        headline => terminal::headline(record),
        problems => record.problems(),
        fixed => record.fixed.iter().map(ToString::to_string).collect_vec(),
        devices => record.backends.iter().map(|backend| terminal::outcomes(backend).swap_remove(1)).collect_vec(),
        remarks => record.backends.iter().map(terminal::remarks).collect_vec(),
        advice => BTreeMap::from_iter(record.findings.iter().map(|finding| (finding.reproducer.display().to_string(), finding.diagnosis.advice()))),
        features => Feature::all().filter(offered).map(|feature| feature.to_string()).collect_vec(),
    };
    render(include_str!("templates/report.html"), values)
}
