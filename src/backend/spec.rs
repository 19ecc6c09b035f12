//! A back end by name, and how to start it.

use super::cuda::{self, KernelFile};
use super::isolated::{Isolated, Launcher};
use super::worker::{LONGEST_BUSY, Worker};
use super::{Absent, Backend, GpuChoice, catalog, python_command};
use crate::interrupt::Interrupted;
use anyhow::{Result, anyhow, bail, ensure};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

/// Prefixes the name of a function that lives in the process which started the command.
pub const CALLER: &str = "caller:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunsOn {
    Cpu,
    /// An accelerator that the virtual GPU cannot stand in for.
    Hardware,
    /// A real GPU or the virtual one.
    AnyGpu,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A built-in kernel or one of its mutants.
    Kernel(String),
    CudaFile(PathBuf),
    /// One of the adapters in the Python package, as `module:name`.
    Library {
        target: String,
        install: String,
        runs_on: RunsOn,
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
    /// Decides what the run's own choice leaves open.
    pub gpu: GpuChoice,
    /// Asked for by name, so a run fails if it cannot start.
    pub required: bool,
}

/// What all back ends of a run are started with.
#[derive(Clone, Debug)]
pub struct Setup {
    pub python: PathBuf,
    pub timeout: Duration,
    /// For a Python back end to load.
    pub start_timeout: Duration,
    /// The `attnfuzz` binary, which hosts CUDA kernels. Without it they run in this process.
    pub host: Option<PathBuf>,
    pub gpu: GpuChoice,
    /// Coverage steers the search, so the virtual GPU is preferred, and reports the branches that are taken.
    pub steered: bool,
}

impl Default for Setup {
    fn default() -> Setup {
        Setup {
            python: "python3".into(),
            timeout: Duration::from_secs(10),
            start_timeout: Duration::from_secs(90),
            host: None,
            gpu: GpuChoice::default(),
            steered: false,
        }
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
            gpu: GpuChoice::default(),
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
            gpu: GpuChoice::default(),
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

    /// The file in a name such as `FILE.py:FUNCTION` or `FILE.cu`, and its function.
    pub fn split_file(target: &str) -> Option<(&Path, &str)> {
        let (file, function) =
            target.rsplit_once(':').filter(|(file, _)| file.ends_with(".py")).unwrap_or((target, ""));
        (file.ends_with(".py") || file.ends_with(".cu")).then_some((Path::new(file), function))
    }

    /// Whether a name without an interpreter is this back end's, however its path is spelled.
    pub fn is_called(&self, target: &str) -> bool {
        let resolved =
            |target| Spec::split_file(target).and_then(|(file, name)| Some((file.canonicalize().ok()?, name)));
        target == self.target || resolved(target).is_some_and(|file| Some(file) == resolved(&self.target))
    }

    pub fn is_python(&self) -> bool {
        !matches!(self.source, Source::Kernel(_) | Source::CudaFile(_) | Source::InProcess)
    }

    pub fn interpreter<'a>(&'a self, setup: &'a Setup) -> &'a Path {
        self.python.as_deref().unwrap_or(&setup.python)
    }

    pub fn gpu_choice(&self, setup: &Setup) -> GpuChoice {
        // A user's function may call libraries that need real hardware, so it is moved only on request.
        let is_users = matches!(self.source, Source::PythonFile { .. } | Source::Caller);
        let is_preferred = setup.steered || std::env::var_os("ATTNFUZZ_EMULATE").is_some_and(|value| value == "1");
        let sees_no_gpu = self.env.get("CUDA_VISIBLE_DEVICES").is_some_and(String::is_empty);
        let usual = if sees_no_gpu || (is_preferred && !is_users) { GpuChoice::VIRTUAL } else { GpuChoice::default() };
        setup.gpu.or(self.gpu).or(usual)
    }

    /// Whether it is the user's own code, and not one of the listed back ends.
    pub fn is_users(&self) -> bool {
        !matches!(self.source, Source::Kernel(_) | Source::Library { .. })
    }

    /// Only what the user has named may be started: see [`Spec::unnamed_program`].
    /// The error is an [`Absent`] if the back end has no place on this machine, and any other if it is broken.
    pub fn start(&self, setup: &Setup) -> Result<Box<dyn Backend>> {
        self.remember_as_named(setup);
        self.launch(setup).map_err(|error| match catalog::obstacle(self, setup) {
            Some(obstacle) if !error.is::<Interrupted>() => Absent(obstacle).into(),
            _ => error,
        })
    }

    fn launch(&self, setup: &Setup) -> Result<Box<dyn Backend>> {
        let gpu = self.gpu_choice(setup);
        let in_this_process = |file| cuda::start(file, gpu.resolve()?, self.interpreter(setup), setup);
        let spawn: Box<dyn FnMut() -> Result<Worker> + Send> = match (&self.source, &setup.host) {
            (Source::Kernel(name), None) => return in_this_process(KernelFile::built_in(name)?),
            (Source::CudaFile(path), None) => return in_this_process(KernelFile::read(path)?),
            (Source::InProcess, _) => bail!("only the program that made it can start it"),
            (Source::Library { runs_on: RunsOn::Hardware, .. }, _) if setup.gpu.or(self.gpu).insists_on_virtual() => {
                bail!(Absent("it cannot run on the virtual GPU".to_string()))
            }
            (Source::Caller, _) => {
                let mut caller = Some(Worker::caller()?);
                Box::new(move || caller.take().ok_or_else(|| anyhow!("the calling process has stopped answering")))
            }
            _ => {
                let (spec, setup) = (self.clone(), setup.clone());
                Box::new(move || Worker::spawn(spec.command(&setup)?))
            }
        };
        // A kernel file's worker runs nothing but our own code and the compiler.
        let patience = if self.is_python() { setup.start_timeout } else { LONGEST_BUSY };
        let launcher = Launcher { spawn, gpu, wants_edges: setup.steered, patience };
        Ok(Box::new(Isolated::start(launcher, setup.timeout, !self.is_python())?))
    }

    /// This program again, to host a kernel file.
    fn host_command(&self, host: &Path, setup: &Setup) -> Result<Command> {
        let (mut command, gpu) = (Command::new(host), self.gpu_choice(setup));
        command.arg("worker").arg("--python").arg(self.interpreter(setup));
        command.env_remove("ATTNFUZZ_DEVICE").env_remove("ATTNFUZZ_ARCH");
        match gpu.resolve()? {
            Some(arch) => command.arg(format!("--arch={arch}")),
            None => command.arg("--device=gpu"),
        };
        Ok(command)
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
            (Source::Library { target, install, runs_on }, _) => {
                let kind = if *runs_on == RunsOn::AnyGpu { "gpu-adapter" } else { "adapter" };
                (python()?, vec![kind.as_ref(), target.as_ref(), install.as_ref()])
            }
            (Source::PythonFile { path, function }, _) => {
                (python()?, vec!["file".as_ref(), path.as_os_str(), function.as_ref()])
            }
            (_, Some(host)) => (self.host_command(host, setup)?, vec!["--".as_ref(), self.target.as_ref()]),
            (_, None) => bail!("`{}` has no worker process", self.name),
        };
        command.args(arguments).envs(&self.env);
        Ok(command)
    }
}
