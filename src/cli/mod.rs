//! Arguments to library calls.

mod backends;
mod campaign;
mod check;
mod compare;
mod export;
mod output;
mod probe;
mod progress;
mod run;
mod saved;
mod watch;

use crate::backend::{GpuChoice, Setup, Spec};
use crate::report::INCOMPLETE;
use crate::{backend, interrupt, text};
use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  attnfuzz run                                     fuzz the built-in kernels and installed libraries
  attnfuzz run --backend mutant-window-exclusive   watch a planted fault being found
  attnfuzz run --backend my.py:attention           fuzz your own function
  attnfuzz replay corpus/                          run saved cases again
  attnfuzz check layer.safetensors --causal        judge tensors captured from a model
  attnfuzz compare old.py:f new.py:f               is a rewrite as accurate?
  attnfuzz campaign nightly.toml                   run a nightly campaign

Exit status: 0 clean, 1 findings, 2 a set-up error or too little tested, 130 interrupted with nothing found.";

/// A differential fuzzer for attention kernels: is this difference rounding or a bug, and which bug?
#[derive(Parser)]
#[command(version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Show each shrinking step, and why a failure counts as a duplicate
    #[arg(long, short, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    Replay(saved::Replay),
    Shrink(saved::Shrink),
    Explain(saved::Explain),
    Export(export::Export),
    Check(check::Check),
    Compare(compare::Compare),
    Probe(probe::Probe),
    Campaign(campaign::RunCampaign),
    Accept(campaign::Accept),
    Merge(campaign::Merge),
    Report(campaign::Report),
    Artifact(saved::Artifact),
    Backends(backends::Backends),
    #[command(hide = true)]
    Watch(watch::Watch),
    #[command(hide = true)]
    CompareRuns(watch::CompareRuns),
    /// Hosts a CUDA kernel for another attnfuzz process
    #[command(hide = true)]
    Worker {
        #[command(flatten)]
        choice: Choice,
        target: String,
    },
}

/// Which back ends to use, and how to start them.
#[derive(Args)]
struct Choice {
    /// A name or glob from `attnfuzz backends`, `all`, FILE.py:FUNCTION or FILE.cu. Add @PATH for an interpreter of its own
    #[arg(long = "backend", short, value_name = "BACKEND")]
    backends: Vec<String>,
    /// The Python interpreter
    #[arg(long, value_name = "PATH", env = "ATTNFUZZ_PYTHON", default_value = "python3")]
    python: PathBuf,
    /// How long one case may take before it counts as a hang
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = text::duration)]
    timeout: Duration,
    /// How long a Python back end may take to load
    #[arg(long, value_name = "TIME", default_value = "90s", value_parser = text::duration)]
    start_timeout: Duration,
    #[command(flatten)]
    gpu: GpuChoice,
}

impl Choice {
    fn setup(&self) -> Result<Setup> {
        let (&Choice { timeout, start_timeout, gpu, .. }, host) = (self, Some(std::env::current_exe()?));
        Ok(Setup { python: self.python.clone(), timeout, start_timeout, gpu, host, ..Setup::default() })
    }

    /// Empty if the user has named none.
    fn named(&self) -> Result<Vec<Spec>> {
        if self.backends.is_empty() { Ok(Vec::new()) } else { backend::select(&self.backends, &self.setup()?) }
    }
}

fn dispatch(command: Command) -> Result<u8> {
    // These have nothing to save, so a signal may end them at once.
    if !matches!(command, Command::Worker { .. } | Command::Check(_) | Command::Watch(_) | Command::CompareRuns(_)) {
        interrupt::listen()?;
    }
    match command {
        Command::Run(command) => command.run(),
        Command::Replay(command) => command.run(),
        Command::Shrink(command) => command.run(),
        Command::Explain(command) => command.run(),
        Command::Export(command) => command.run(),
        Command::Check(command) => command.run(),
        Command::Compare(command) => command.run(),
        Command::Watch(command) => command.run(),
        Command::CompareRuns(command) => command.run(),
        Command::Probe(command) => command.run(),
        Command::Campaign(command) => command.run(),
        Command::Accept(command) => command.run(),
        Command::Merge(command) => command.run(),
        Command::Report(command) => command.run(),
        Command::Artifact(command) => command.run(),
        Command::Backends(command) => command.run(),
        Command::Worker { choice, target } => {
            let setup = Setup { host: None, ..choice.setup()? };
            backend::serve(Spec::new(&target).and_then(|spec| spec.start(&setup))).map(|()| 0)
        }
    }
}

pub fn main() -> ExitCode {
    let Cli { command, verbose } = Cli::parse();
    if verbose {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(std::io::stderr);
        log.with_target(false).with_level(false).with_timer(tracing_subscriber::fmt::time::uptime()).init();
    }
    ExitCode::from(dispatch(command).unwrap_or_else(|error| {
        output::complain(&format!("{error:#}"));
        INCOMPLETE
    }))
}
