//! `attnfuzz compare`

use super::progress::Progress;
use super::{Choice, output};
use crate::accuracy::{self, FEWEST_CASES, Plan, Side};
use crate::backend::{self, Backend, Setup, Spec, Target};
use crate::limits::Narrowing;
use crate::report::{CLEAN, FINDINGS, Folder};
use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  attnfuzz compare old.py:attention new.py:attention
  attnfuzz compare torch-cpu-flash my.py:attention --dtypes bf16 --head-dims 128
  attnfuzz compare torch-math@old/bin/python torch-math@new/bin/python

Exit status: 1 if NEW is less accurate beyond chance and the margin, or wrong where OLD is not; otherwise 0.";

/// Is a rewrite as accurate? Measure two back ends' errors on the same ordinary cases
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("backends", |arg| arg.hide(true)), mut_arg("large_indices", |arg| arg.hide(true)))]
pub struct Compare {
    /// A name from `attnfuzz backends`, FILE.py:FUNCTION or FILE.cu. Add @PATH for an interpreter of its own
    old: String,
    /// The back end that should be as accurate
    new: String,
    /// By how many percent NEW's error may exceed OLD's
    #[arg(long, value_name = "PERCENT", default_value = "10", value_parser = percentage)]
    margin: f64,
    /// How many cases for each dtype and length
    #[arg(long, value_name = "N", default_value_t = 12, value_parser = clap::value_parser!(u32).range(FEWEST_CASES as i64..=100_000))]
    cases: u32,
    /// The same seed gives the same cases
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Run OLD on the virtual GPU, as this architecture, wherever NEW runs
    #[arg(long, value_name = "ARCH", conflicts_with_all = ["arch", "device"])]
    old_arch: Option<vgpu::Arch>,
    #[command(flatten)]
    choice: Choice,
    /// Where to make the folder of its report
    #[arg(long, value_name = "DIR", default_value = Folder::USUAL)]
    reports: PathBuf,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    narrowing: Narrowing,
}

fn percentage(text: &str) -> Result<f64, String> {
    let percent = text.trim().trim_end_matches('%').trim().parse::<f64>().ok().filter(|it| (0.0..1e6).contains(it));
    percent.map(|percent| percent / 100.0).ok_or("write a percentage from 0 up, such as 10 or 2.5%".to_string())
}

fn one_backend(name: &str, setup: &Setup) -> Result<Spec> {
    match &backend::select(&[name.to_string()], setup)?[..] {
        [spec] => Ok(spec.clone()),
        specs => bail!("`{name}` matches {} back ends; name one", specs.len()),
    }
}

/// The calling process serves both of its functions as one back end, with `label` before each one's routes.
fn side(label: &str, spec: &Spec, backends: &[Box<dyn Backend>], backend: usize) -> Side {
    let description = backends[backend].description();
    let is_own =
        |&index: &usize| !matches!(spec.target, Target::Caller(_)) || description.routes[index].name.starts_with(label);
    let name = if let Target::Caller(name) = &spec.target { name.clone() } else { spec.name.clone() };
    let (ran_on, versions) = (description.device.to_string(), description.versions.clone());
    Side { name, ran_on, versions, backend, routes: (0..description.routes.len()).filter(is_own).collect() }
}

impl Compare {
    pub fn run(self) -> Result<u8> {
        ensure!(self.choice.backends.is_empty(), "name the two back ends as OLD and NEW, without --backend");
        ensure!(!self.narrowing.large_indices, "--large-indices belongs to `attnfuzz run`");
        let setup = self.choice.setup()?;
        let mut specs = [one_backend(&self.old, &setup)?, one_backend(&self.new, &setup)?];
        specs[0].gpu.arch = self.old_arch;
        let progress = Progress::new(format!("comparing {} with {}", specs[1].name, specs[0].name));
        let processes = if specs.iter().all(|spec| matches!(spec.target, Target::Caller(_))) { 1 } else { 2 };
        let start = |spec: &Spec| spec.start(&setup).with_context(|| format!("back end `{}`", spec.name));
        let mut backends: Vec<_> = specs[..processes].par_iter().map(start).collect::<Result<_>>()?;
        let sides = [side("old ", &specs[0], &backends, 0), side("new ", &specs[1], &backends, processes - 1)];
        let plan = Plan { seed: self.seed, cases: self.cases as usize, margin: self.margin, narrowing: self.narrowing };
        let tell = |done: usize, all: usize| {
            progress.tell(done as f64 / all as f64, format!("{done} of {all} dtypes and lengths"));
        };
        let mut comparison = accuracy::compare(&mut backends, sides, &plan, &tell)?;
        drop(progress);
        let written = comparison.page().and_then(|page| Folder::of_one_page(&self.reports, "-compare", &page));
        comparison.report = written.as_ref().ok().cloned();
        output::say(&if self.json {
            output::json_with_text(&comparison, comparison.summary())?
        } else {
            comparison.summary()
        });
        output::remark(&format!("report: {}", written?.display()));
        Ok(if comparison.is_worse() { FINDINGS } else { CLEAN })
    }
}
