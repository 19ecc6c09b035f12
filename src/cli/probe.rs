//! `attnfuzz probe`

use super::progress::Progress;
use super::{Choice, output};
use crate::backend::{self, Setup, Source, Spec};
use crate::probe::{self, Conventions};
use crate::report::terminal;
use crate::text;
use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use serde::Serialize;

/// Measure back ends' conventions: default scale, alignment, window edges, GQA, empty rows, precision
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  attnfuzz probe --backend 'torch-*'\n  attnfuzz probe --backend my.py:attention")]
pub struct Probe {
    #[command(flatten)]
    choice: Choice,
    /// Print one JSON object
    #[arg(long, conflicts_with = "markdown")]
    json: bool,
    /// Print the table as Markdown
    #[arg(long)]
    markdown: bool,
}

#[derive(Serialize)]
struct Probed {
    name: String,
    ran_on: String,
    versions: std::collections::BTreeMap<String, String>,
    #[serde(flatten)]
    conventions: Conventions,
    /// For a user's function.
    decorator: Option<String>,
}

fn measure(spec: &Spec, setup: &Setup) -> Result<Probed> {
    let mut backend = spec.start(setup)?;
    let conventions = probe::probe(backend.as_mut())?;
    anyhow::ensure!(!conventions.precision.is_empty(), "it gave no output for any probe; `attnfuzz run` will say why");
    let source = matches!(spec.source, Source::PythonFile { .. }).then(|| backend.source(0)).transpose()?;
    let description = backend.description();
    let decorator =
        source.map(|source| conventions.decorator(&source.arrays, &source.device, &description.routes[0].limits));
    Ok(Probed {
        name: spec.name.clone(),
        ran_on: description.device.to_string(),
        versions: description.versions.clone(),
        conventions,
        decorator,
    })
}

const HEADER: [&str; 12] = [
    "back end",
    "default scale",
    "causal alignment",
    "left edge",
    "right edge",
    "GQA",
    "empty row",
    "NaN padding",
    "LSE",
    "empty LSE",
    "precision",
    "ran on",
];

fn row(probed: &Probed) -> Vec<String> {
    let c = &probed.conventions;
    let cells = [
        &probed.name,
        &c.default_scale,
        &c.causal_alignment,
        &c.left_window_edge,
        &c.right_window_edge,
        &c.gqa_pairing,
        &c.empty_row,
        &c.nan_in_padding,
        &c.lse_base,
        &c.empty_lse,
    ];
    cells.into_iter().cloned().chain([c.precision_summary(), probed.ran_on.clone()]).collect()
}

impl Probe {
    pub fn run(self) -> Result<u8> {
        let setup = self.choice.setup()?;
        let specs = backend::select(&self.choice.backends, &setup)?;
        let progress = Progress::new(format!("probing {}", text::count(specs.len(), "back end")));
        let results: Vec<_> = specs.par_iter().with_max_len(1).map(|spec| (spec, measure(spec, &setup))).collect();
        drop(progress);
        let (mut probed, mut failed) = (Vec::new(), false);
        for (spec, result) in results {
            match result {
                Ok(result) => probed.push(result),
                Err(error) if spec.required => {
                    failed = true;
                    output::complain(&format!("back end `{}`: {error:#}", spec.name));
                }
                Err(error) => output::remark(&format!("{}: not run: {error:#}", spec.name)),
            }
        }
        if self.json {
            output::say(&format!("{:#}", serde_json::json!({ "backends": probed })));
        } else if self.markdown {
            let versions = probed
                .iter()
                .flat_map(|probed| &probed.versions)
                .sorted()
                .dedup()
                .map(|(name, version)| format!("{name} {version}"))
                .join(", ");
            output::say(&format!(
                "{}\n\nVersions: {}.",
                crate::report::markdown::table(&HEADER, probed.iter().map(row)),
                text::markdown(&versions)
            ));
        } else if !probed.is_empty() {
            output::say(&terminal::table(&HEADER, probed.iter().map(row), HEADER.len()));
            for (name, decorator) in probed.iter().filter_map(|probed| Some((&probed.name, probed.decorator.as_ref()?)))
            {
                output::say(&format!("\n{name} matches:\n{decorator}"));
            }
        }
        Ok(if failed || probed.is_empty() { 2 } else { 0 })
    }
}
