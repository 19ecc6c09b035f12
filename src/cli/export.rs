//! `attnfuzz export`

use super::output;
use super::saved::{OneCase, Opened};
use crate::reproducer::export::Export as Exporter;
use anyhow::{Context, Result, ensure};

/// Write a saved case as a Python script that needs no attnfuzz, for a bug report
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  attnfuzz export corpus/found/case.json > repro.py\n  attnfuzz export corpus/found/case.json --markdown"
)]
pub struct Export {
    #[command(flatten)]
    case: OneCase,
    /// Write a whole report: the diagnosis, the versions and the script
    #[arg(long)]
    markdown: bool,
}

impl Export {
    pub fn run(self) -> Result<u8> {
        let Opened { mut saved, spec, mut backend } =
            self.case.open(if self.markdown { "export --markdown" } else { "export" })?;
        ensure!(
            spec.is_python(),
            "`{}` is a CUDA kernel, which a Python script cannot call; pass the reproducer on as it is, or choose a Python back end with --backend",
            spec.name
        );
        if saved.is_for(&spec) {
            saved.reproducer.backend.name = spec.target.clone();
        }
        let (reproducer, description) = (&saved.reproducer, backend.description().clone());
        let takes = description.routes.iter().map(|route| (route, route.limits.admit(&reproducer.case))).enumerate();
        let (route, (_, admitted)) = takes
            .min_by_key(|(_, (route, admitted))| {
                (admitted.is_err(), Some(&route.name) != reproducer.backend.route.as_ref())
            })
            .context("it has no routes")?;
        admitted.map_err(|reason| {
            anyhow::anyhow!("back end `{}` cannot run {}: {reason}", spec.name, saved.path.display())
        })?;
        let export = Exporter {
            reproducer,
            backend: &spec.target,
            description: &description,
            route,
            source: backend.source(route)?,
        };
        output::say(&if self.markdown { export.markdown()? } else { export.script()? });
        Ok(0)
    }
}
