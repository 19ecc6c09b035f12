//! A back end by name, and how to start it.

use super::cuda::KernelFile;
use super::isolated::{Isolated, Launcher};
use super::process::Origin;
use super::worker::{LONGEST_BUSY, Worker};
use super::{Absent, Backend, GpuChoice, Listed, Name, RunsOn, Target, catalog, cuda, python_command};
use crate::files;
use crate::interrupt::Interrupted;
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

/// glibc then fills new memory with 0x7f, so an unwritten output shows, and keeps freed buffers for the next case.
const MALLOC: [(&str, &str); 3] =
    [("MALLOC_PERTURB_", "128"), ("MALLOC_MMAP_THRESHOLD_", "16777216"), ("MALLOC_TRIM_THRESHOLD_", "67108864")];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spec {
    /// What reports call it.
    pub name: String,
    pub target: Target,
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
    /// A file and function that do what the calling process's function does, for its reproducers to name.
    pub caller_file: Option<Target>,
}

impl Default for Setup {
    fn default() -> Setup {
        let ([timeout, start_timeout], gpu) = ([10, 90].map(Duration::from_secs), GpuChoice::default());
        Setup { python: "python3".into(), timeout, start_timeout, host: None, gpu, steered: false, caller_file: None }
    }
}

impl Setup {
    pub fn from_environment() -> Setup {
        let python = std::env::var_os("ATTNFUZZ_PYTHON").filter(|python| !python.is_empty());
        Setup { python: python.map_or(Setup::default().python, PathBuf::from), ..Setup::default() }
    }

    pub fn names_python(&self) -> bool {
        self.python != Setup::default().python
    }

    /// What a printed command needs to get the same interpreter.
    pub fn python_flag(&self) -> String {
        let word = || crate::text::shell_word(from_anywhere(&self.python));
        if self.names_python() { format!(" --python {}", word()) } else { String::new() }
    }
}

/// A bare name is for the shell to look up.
fn from_anywhere(interpreter: &Path) -> PathBuf {
    let is_bare = interpreter.components().count() == 1;
    if is_bare { interpreter.to_path_buf() } else { files::whole_path(interpreter) }
}

impl Spec {
    /// It fails if there is no such back end.
    pub fn new(name: impl Into<Name>) -> Result<Spec> {
        let name = name.into();
        if let Target::Listed(listed) = &name.target {
            catalog::check_name(listed)?;
        } else if let Some((file, _)) = name.target.file() {
            ensure!(file.is_file(), "there is no file `{}`", file.display());
        }
        Ok(Spec::unchecked(name))
    }

    pub fn unchecked(name: Name) -> Spec {
        let (text, Name { target, python }) = (name.to_string(), name);
        Spec { name: text, target, python, required: true, ..Spec::default() }
    }

    /// What a reproducer calls it.
    pub fn saved_name(&self, setup: &Setup) -> Name {
        let file = setup.caller_file.as_ref().filter(|_| matches!(self.target, Target::Caller(_)));
        Name { target: file.unwrap_or(&self.target).clone(), python: self.python.clone() }
    }

    /// The same, for a command that must work from any folder.
    pub fn whole_name(&self, setup: &Setup) -> Name {
        let Name { target, python } = self.saved_name(setup);
        Name {
            target: target.within(&std::env::current_dir().unwrap_or_default()),
            python: python.as_deref().map(from_anywhere),
        }
    }

    /// `None` for the user's own code.
    pub fn listed(&self) -> Option<&'static Listed> {
        catalog::listed().iter().find(|listed| matches!(&self.target, Target::Listed(name) if *name == listed.name))
    }

    pub fn is_python(&self) -> bool {
        matches!(self.target, Target::Python(..) | Target::Caller(_)) || self.listed().is_some_and(Listed::is_library)
    }

    /// `None` unless it is a built-in kernel or a `.cu` file.
    pub fn kernel_file(&self) -> Result<Option<KernelFile>> {
        Ok(match &self.target {
            Target::Listed(name) if !self.is_python() => Some(KernelFile::built_in(name)?),
            Target::Cuda(path) => Some(KernelFile::read(path)?),
            _ => None,
        })
    }

    pub(super) fn sees_no_gpu(&self) -> bool {
        self.env.get("CUDA_VISIBLE_DEVICES").is_some_and(String::is_empty)
    }

    pub fn interpreter<'a>(&'a self, setup: &'a Setup) -> &'a Path {
        self.python.as_deref().unwrap_or(&setup.python)
    }

    pub fn gpu_choice(&self, setup: &Setup) -> GpuChoice {
        // A user's function may call libraries that need real hardware, so it is moved only on request.
        let is_users = matches!(self.target, Target::Python(..) | Target::Caller(_));
        let is_preferred = setup.steered || std::env::var_os("ATTNFUZZ_EMULATE").is_some_and(|value| value == "1");
        let is_virtual = self.sees_no_gpu() || (is_preferred && !is_users);
        setup.gpu.or(self.gpu).or(if is_virtual { GpuChoice::VIRTUAL } else { GpuChoice::default() })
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
        let needs_hardware = self.listed().is_some_and(|listed| listed.runs_on() == RunsOn::Hardware);
        if needs_hardware && setup.gpu.or(self.gpu).insists_on_virtual() {
            bail!(Absent("it cannot run on the virtual GPU".to_string()));
        }
        if setup.host.is_none()
            && let Some(file) = self.kernel_file()?
        {
            return cuda::start(file, gpu.resolve()?, self.interpreter(setup));
        }
        let spawn: Box<dyn FnMut() -> Result<Worker> + Send> = match &self.target {
            Target::InProcess(_) => bail!("only the program that made it can start it"),
            Target::Caller(_) => {
                let mut caller = Some(Worker::caller()?);
                Box::new(move || caller.take().ok_or_else(|| anyhow!("the calling process has stopped answering")))
            }
            _ => {
                let (spec, setup) = (self.clone(), setup.clone());
                Box::new(move || Worker::start(Origin::Command(spec.command(&setup)?)))
            }
        };
        // A kernel file's worker runs nothing but our own code and the compiler.
        let patience = if self.is_python() { setup.start_timeout } else { LONGEST_BUSY };
        let launcher = Launcher { spawn, template: None, gpu, patience };
        Ok(Box::new(Isolated::start(launcher, setup.timeout, !self.is_python())?))
    }

    /// This program again, to host a kernel file.
    fn host_command(&self, setup: &Setup) -> Result<Command> {
        let host = setup.host.as_ref().context("it has no worker process")?;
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
        let python = || python_command(self.interpreter(setup), "worker");
        let mut command = if self.is_python() { python()? } else { self.host_command(setup)? };
        command.envs(MALLOC.into_iter().filter(|_| self.is_python()));
        match (&self.target, self.listed()) {
            (_, Some(listed @ Listed { adapter: Some(adapter), install, .. })) => {
                command.args([listed.kind_of_worker(), adapter, install])
            }
            (Target::Python(path, function), _) => command.arg("file").arg(path).arg(function),
            _ => command.arg("--").arg(self.target.to_string()),
        };
        command.envs(&self.env);
        Ok(command)
    }
}
