//! A back end by name, and how to start it.

use super::cuda::{self, Compiler};
use super::isolated::{Isolated, Launcher};
use super::worker::Worker;
use super::{Backend, catalog, python_command};
use anyhow::{Result, anyhow, bail, ensure};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

/// Prefixes the name of a function that lives in the process which started the command.
pub const CALLER: &str = "caller:";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A built-in kernel or one of its mutants.
    Kernel(String),
    CudaFile(PathBuf),
    /// One of the adapters in the Python package, as `module:name`.
    Library {
        target: String,
        install: String,
    },
    PythonFile {
        path: PathBuf,
        function: String,
    },
    Caller,
    InProcess,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    /// What reports call it.
    pub name: String,
    /// What `--backend` would be given to get it, less the interpreter.
    pub target: String,
    pub source: Source,
    /// An interpreter of its own.
    pub python: Option<PathBuf>,
    pub env: BTreeMap<String, String>,
    /// Asked for by name, so a run fails if it cannot start.
    pub required: bool,
}

/// What all back ends of a run are started with.
#[derive(Clone, Debug)]
pub struct Setup {
    pub python: PathBuf,
    pub timeout: Duration,
    /// The `attnfuzz` binary, which hosts CUDA kernels. Without it they run in this process.
    pub host: Option<PathBuf>,
    pub compiler: Compiler,
}

impl Default for Setup {
    fn default() -> Setup {
        Setup { python: "python3".into(), timeout: Duration::from_secs(10), host: None, compiler: Compiler::Plain }
    }
}

fn existing(path: &str) -> Result<PathBuf> {
    ensure!(Path::new(path).is_file(), "there is no file `{path}`");
    Ok(path.into())
}

impl Spec {
    /// Reads `NAME`, `FILE.py:FUNCTION` or `FILE.cu`, with an optional `@INTERPRETER`.
    pub fn parse(text: &str) -> Result<Spec> {
        let (target, python) = Spec::split_interpreter(text);
        let source = if target.starts_with(CALLER) {
            Source::Caller
        } else if let Some((path, function)) = target.rsplit_once(':').filter(|(path, _)| path.ends_with(".py")) {
            Source::PythonFile { path: existing(path)?, function: function.to_string() }
        } else if target.ends_with(".py") {
            bail!("name the function too, as in `{target}:attention`")
        } else if target.ends_with(".cu") {
            Source::CudaFile(existing(target)?)
        } else {
            catalog::find(target)?
        };
        Ok(Spec {
            name: text.to_string(),
            target: target.to_string(),
            source,
            python,
            env: BTreeMap::new(),
            required: true,
        })
    }

    /// For a back end that the calling program has made itself.
    pub fn in_process(name: &str) -> Spec {
        Spec {
            name: name.to_string(),
            target: name.to_string(),
            source: Source::InProcess,
            python: None,
            env: BTreeMap::new(),
            required: true,
        }
    }

    pub fn split_interpreter(text: &str) -> (&str, Option<PathBuf>) {
        // An `@` in the path of a file does not start an interpreter.
        let after_file = text.rfind(".py:").or(text.ends_with(".cu").then_some(text.len())).unwrap_or(0);
        match text[after_file..].find('@') {
            Some(at) => (&text[..after_file + at], Some(text[after_file + at + 1..].into())),
            None => (text, None),
        }
    }

    pub fn is_python(&self) -> bool {
        !matches!(self.source, Source::Kernel(_) | Source::CudaFile(_) | Source::InProcess)
    }

    pub fn interpreter<'a>(&'a self, setup: &'a Setup) -> &'a Path {
        self.python.as_deref().unwrap_or(&setup.python)
    }

    pub fn start(&self, setup: &Setup) -> Result<Box<dyn Backend>> {
        let launch: Launcher = match (&self.source, &setup.host) {
            (Source::Kernel(name), None) => return cuda::start(cuda::KernelFile::built_in(name)?, setup.compiler),
            (Source::CudaFile(path), None) => return cuda::start(cuda::KernelFile::read(path)?, setup.compiler),
            (Source::InProcess, _) => bail!("only the program that made it can start it"),
            (Source::Caller, _) => {
                let mut caller = Some(Worker::caller()?);
                Box::new(move || caller.take().ok_or_else(|| anyhow!("the calling process has stopped answering")))
            }
            _ => {
                let (spec, setup) = (self.clone(), setup.clone());
                Box::new(move || Worker::spawn(spec.command(&setup)?))
            }
        };
        Ok(Box::new(Isolated::start(launch, setup.timeout, !self.is_python())?))
    }

    fn command(&self, setup: &Setup) -> Result<Command> {
        let python = || -> Result<Command> {
            let mut command = python_command(self.interpreter(setup), "worker")?;
            // glibc then fills new memory with 0x7f, so an unwritten output is NaN or huge.
            command.env("MALLOC_PERTURB_", "128");
            // And it keeps freed buffers, where it would fault them in again for every case.
            command.env("MALLOC_MMAP_THRESHOLD_", "16777216").env("MALLOC_TRIM_THRESHOLD_", "67108864");
            Ok(command)
        };
        let (mut command, arguments) = match (&self.source, &setup.host) {
            (Source::Library { target, install }, _) => {
                (python()?, vec!["adapter".as_ref(), target.as_ref(), install.as_ref()])
            }
            (Source::PythonFile { path, function }, _) => {
                (python()?, vec!["file".as_ref(), path.as_os_str(), function.as_ref()])
            }
            (_, Some(host)) => (Command::new(host), vec!["worker".as_ref(), "--".as_ref(), self.target.as_ref()]),
            (_, None) => bail!("`{}` has no worker process", self.name),
        };
        command.args(arguments).envs(&self.env);
        Ok(command)
    }
}
