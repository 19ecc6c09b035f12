//! `attnfuzz probe`

use super::progress::Progress;
use super::{Choice, output};
use crate::backend::{Setup, Spec, Target};
use crate::probe::{Conventions, Serving};
use crate::report::{CLEAN, INCOMPLETE, markdown, terminal};
use crate::{backend, probe, text};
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
    let source = matches!(spec.target, Target::Python(..)).then(|| backend.source(0)).transpose()?;
    let description = backend.description();
    let decorator = source.map(|source| conventions.decorator(&source.arrays, &source.device, &description.routes[0]));
    let (ran_on, versions) = (description.device.to_string(), description.versions.clone());
    Ok(Probed { name: spec.name.clone(), ran_on, versions, conventions, decorator })
}

const HEADER: &str = "back end|default scale|causal alignment|left edge|right edge|GQA|empty row|NaN padding|LSE|\
    empty LSE|precision|ran on";

fn row(Probed { name, ran_on, conventions: it, .. }: &Probed) -> Vec<String> {
    let of_scores = [&it.default_scale, &it.causal_alignment, &it.left_window_edge, &it.right_window_edge];
    let others = [&it.gqa_pairing, &it.empty_row, &it.nan_in_padding, &it.lse_base, &it.empty_lse];
    let measured = of_scores.into_iter().chain(others).map(ToString::to_string);
    itertools::chain!([name.clone()], measured, [it.precision_summary(), ran_on.clone()]).collect()
}

/// Each with its header. The second is of the back ends that have options for serving.
fn tables(probed: &[Probed]) -> impl Iterator<Item = (Vec<&'static str>, Vec<Vec<String>>)> {
    let of_serving = |it: &Probed| Some([it.name.clone()].into_iter().chain(it.conventions.serving.row()?).collect());
    let general = (HEADER.split('|').collect(), probed.iter().map(row).collect_vec());
    let serving = ([&["back end"], &Serving::HEADER[..]].concat(), probed.iter().filter_map(of_serving).collect());
    [general, serving].into_iter().filter(|(_, rows)| !rows.is_empty())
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
            let versions = text::versions(probed.iter().flat_map(|probed| &probed.versions).sorted().dedup());
            let table = tables(&probed).map(|(header, rows)| markdown::table(&header, rows)).join("\n\n");
            output::say(&format!("{table}\n\nVersions: {}.", text::markdown(&versions)));
        } else if !probed.is_empty() {
            output::say(
                &tables(&probed).map(|(header, rows)| terminal::table(&header, rows, header.len())).join("\n\n"),
            );
            for (name, decorator) in probed.iter().filter_map(|probed| Some((&probed.name, probed.decorator.as_ref()?)))
            {
                output::say(&format!("\n{name} matches:\n{decorator}"));
            }
        }
        Ok(if failed || probed.is_empty() { INCOMPLETE } else { CLEAN })
    }
}
