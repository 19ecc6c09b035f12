//! `attnfuzz backends`

use super::progress::Progress;
use super::{Choice, output};
use crate::backend::{self, Hardware, Listed, Setup, Spec, cuda};
use crate::report::{CLEAN, terminal};
use crate::text;
use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use serde::Serialize;

/// List the back ends: which run here and, for the rest, why not and how to get them
#[derive(clap::Args)]
pub struct Backends {
    #[command(flatten)]
    choice: Choice,
    /// List the mutants, which are built-in kernels with a planted fault
    #[arg(long)]
    mutants: bool,
    /// Only look at what is installed, without starting anything
    #[arg(long)]
    unstarted: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    name: String,
    about: String,
    available: bool,
    /// The hardware that it needs, beyond a CPU.
    needs: Option<Hardware>,
    /// A real accelerator can run it and, if it is a mutant, show its fault.
    is_for_hardware: bool,
    /// The virtual GPU can run it.
    is_virtual: bool,
    /// Where it would run, or why it cannot.
    here: String,
    /// Where the project itself has run it.
    tested: &'static str,
}

fn row(spec: &Spec, installed: &[String], setup: Option<&Setup>) -> Row {
    let listed = spec.listed();
    // Importing a library takes seconds, so what is plainly missing is not started.
    let obstacle = listed.filter(|_| spec.python.is_none()).and_then(|listed| listed.obstacle(installed));
    let start = |setup| {
        // A mutant runs wherever its kernel does.
        let spec = if listed.is_some_and(Listed::is_mutant) { &Spec::new("decode")? } else { spec };
        anyhow::Ok(spec.start(setup)?.description().device.to_string())
    };
    let started = match (obstacle, setup) {
        (Some(obstacle), _) => Err(obstacle),
        (None, Some(setup)) => start(setup).map_err(|error| format!("{error:#}")),
        (None, None) => Ok("not started".to_string()),
    };
    Row {
        name: spec.name.clone(),
        about: listed.map_or(String::new(), |listed| listed.about.clone()),
        available: started.is_ok(),
        needs: listed.and_then(|listed| listed.needs.clone()),
        is_for_hardware: listed.is_some_and(Listed::is_for_hardware),
        is_virtual: listed.is_some_and(|listed| listed.runs_on() == backend::RunsOn::AnyGpu),
        here: started.unwrap_or_else(|reason| text::printable(text::first_line(&reason))),
        tested: listed.map_or("", Listed::record),
    }
}

impl Backends {
    pub fn run(self) -> Result<u8> {
        let setup = self.choice.setup()?;
        let everything = [if self.mutants { "mutant-*" } else { "all" }.to_string()];
        let specs =
            backend::select(if self.choice.backends.is_empty() { &everything } else { &self.choice.backends }, &setup)?;
        let installed = backend::installed_modules(&setup.python, &Default::default())?;
        let progress = Progress::new("starting each back end that is installed".to_string());
        let started_with = (!self.unstarted).then_some(&setup);
        let rows: Vec<Row> = specs.par_iter().with_max_len(1).map(|spec| row(spec, &installed, started_with)).collect();
        drop(progress);
        if self.json {
            output::say(&format!("{:#}", serde_json::json!({ "backends": rows })));
        } else if self.mutants {
            let rows = rows.into_iter().map(|row| vec![row.name, row.about]);
            output::say(&terminal::table(&["mutant", "its fault"], rows, 2));
        } else {
            output::say(&listing(rows));
        }
        Ok(CLEAN)
    }
}

fn listing(rows: Vec<Row>) -> String {
    let (here, absent): (Vec<Row>, Vec<Row>) = rows.into_iter().partition(|row| row.available);
    let mut parts = Vec::new();
    if !here.is_empty() {
        let rows = here.into_iter().map(|row| vec![row.name, row.here, row.tested.to_string(), row.about]);
        parts.push(terminal::table(&["available", "runs on", "by this project", "what it is"], rows, 4));
    }
    if !absent.is_empty() {
        let rows = absent.into_iter().map(|row| vec![row.name, row.tested.to_string(), row.here]);
        parts.push(terminal::table(&["not available", "by this project", "why not"], rows, 3));
    }
    let mutants = text::count(cuda::mutants().len(), "mutant");
    parts.push(format!(
        "There are also {mutants} (`attnfuzz backends --mutants`), and your own: FILE.py:FUNCTION or FILE.cu."
    ));
    parts.iter().join("\n\n")
}
