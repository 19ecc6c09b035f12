//! `attnfuzz export`

use super::output;
use super::saved::{OneCase, Opened};
use crate::backend::Device;
use crate::judge::Subject;
use crate::limits::Route;
use crate::report::CLEAN;
use crate::reproducer::{self, Code};
use anyhow::{Context, Result, bail};
use itertools::Itertools;

/// Write a saved case as a Python script, or a CUDA program, that needs no attnfuzz, for a bug report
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
        let Opened { mut saved, spec, mut backend, .. } =
            self.case.open(if self.markdown { "export --markdown" } else { "export" })?;
        if saved.is_for(&spec) {
            saved.reproducer.backend.name.target = spec.target.clone();
        }
        let (reproducer, description, path) = (&saved.reproducer, &backend.description().clone(), saved.path.display());
        let refusal = |route: &Route| route.limits.admit(&reproducer.case).err();
        let rank = |route: &Route| (refusal(route).is_some(), Some(&route.name) != reproducer.backend.route.as_ref());
        let route = description.routes.iter().map(rank).position_min().context("it has no routes")?;
        if let Some(reason) = refusal(&description.routes[route]) {
            bail!("back end `{}` cannot run {path}: {reason}", spec.name);
        }
        if description.device == Device::Emulated {
            let subject = &mut Subject::new(backend.as_mut(), route);
            saved.reproducer.case = reproducer::at_sizes_that_compile(subject, &saved.reproducer.case)?;
        }
        let code = match spec.kernel_file()? {
            Some(file) => Code::Cuda(file),
            None => Code::Python(backend.source(route)?),
        };
        let reproducer = &saved.reproducer;
        let export = reproducer::Export { reproducer, backend: &spec.target, description, route, code };
        output::say(&if self.markdown { export.markdown()? } else { export.script()? });
        Ok(CLEAN)
    }
}
