//! The things under test, behind one small trait.
//!
//! A back end says which cases it takes and runs a [`Call`]. It judges
//! nothing. [`Spec`] finds one by name and starts it, usually in a worker
//! process, so that a crash or a hang costs one case.

mod catalog;
pub mod cuda;
mod function;
mod gpu_choice;
mod growth;
mod inside;
mod isolated;
mod name;
mod process;
mod python;
mod serve;
mod spec;
mod speed;
mod trusted;
mod wire;
mod worker;

pub use catalog::{Hardware, Listed, RunsOn, except, installed_modules, is_excepted, listed, optional_library, select};
pub use function::RustFunction;
pub use gpu_choice::{DeviceKind, GpuChoice};
pub use inside::{Explored, Inside, Site};
pub use name::{Name, Target};
pub use python::{answer as python_answer, last_words, python_command};
pub use serve::serve;
pub use spec::{Setup, Spec};
pub use speed::Speed;
pub use wire::receive;

use crate::call::Call;
use crate::case::Part;
use crate::limits::{Declaration, Route};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// No further call of a batch starts after this, so a back end that turns slow cannot hold a run up.
const LONGEST_BATCH: Duration = Duration::from_millis(250);

pub trait Backend: Send {
    fn description(&self) -> &Description;

    /// A fault of the back end is an [`Outcome`]. An error means that it cannot go on at all.
    fn run(&mut self, call: &Call) -> Result<Outcome>;

    /// Whether the last call has left its process unable to use the GPU.
    fn is_spoiled(&self) -> bool {
        false
    }

    /// Runs the first call and, while all is quick, those after it. It appends their outcomes, which stay
    /// even if it ends in an error.
    fn run_some(&mut self, calls: &[&Call], outcomes: &mut Vec<Outcome>) -> Result<()> {
        let start = Instant::now();
        for call in calls {
            outcomes.push(self.run(call)?);
            if start.elapsed() > LONGEST_BATCH {
                break;
            }
        }
        Ok(())
    }

    /// Drops whatever earlier calls have left behind, and says whether there may have been anything.
    fn forget(&mut self) -> bool {
        false
    }

    /// What its calls have taken so far.
    fn speed(&self) -> Speed {
        Speed::default()
    }

    /// What has been seen inside its kernels, where they run on the virtual GPU or are autotuned.
    fn inside(&mut self) -> Option<&mut Inside> {
        None
    }

    /// The Python source that calls one route, for a script that stands alone.
    fn source(&mut self, _route: usize) -> Result<PythonSource> {
        bail!("it is not called from Python")
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Description {
    pub routes: Vec<Route>,
    pub device: Device,
    pub versions: BTreeMap<String, String>,
    /// Whether the scale can be left out, so that the back end's default can be measured.
    pub has_default_scale: bool,
    /// What a summary should say about how it is called.
    pub notes: Vec<String>,
    pub code: Code,
}

/// Digests of the code under test, which may change while its versions stay the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code {
    /// Of the user's own sources. It is the same on every machine.
    pub own: String,
    /// Of the sizes and dates of the libraries' files.
    pub installed: String,
}

/// The error of a back end that is not broken, but has no place in this run: its library is not installed, say.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Absent(pub String);

impl Description {
    pub fn new(declarations: &[(String, Declaration)], device: Device) -> Result<Description> {
        ensure!(!declarations.is_empty(), "it has no routes");
        let route = |(name, own): &(String, Declaration)| own.route(name).with_context(|| format!("route `{name}`"));
        let routes = declarations.iter().map(route).collect::<Result<_>>()?;
        Ok(Description { routes, device, ..Description::default() })
    }
}

/// Where results really came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    #[default]
    #[strum(to_string = "CPU")]
    Cpu,
    /// Accelerator code, run on the CPU by its library's interpreter.
    #[strum(to_string = "emulated on the CPU")]
    Emulated,
    #[strum(to_string = "virtual GPU ({0})")]
    Virtual(vgpu::Arch),
    #[strum(to_string = "{0}")]
    Hardware(String),
}

impl Device {
    pub fn is_virtual(&self) -> bool {
        matches!(self, Device::Virtual(_))
    }
}

/// The ways in which a case can fail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    #[default]
    Mismatch,
    NonFinite,
    Nondeterministic,
    BatchDependent,
    InputModified,
    OutOfBounds,
    BadOutput,
    Error,
    Crash,
    Hang,
}

impl Kind {
    pub fn costs_a_worker(self) -> bool {
        matches!(self, Kind::Crash | Kind::Hang)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// With all that it returned.
    Finished(Vec<Returned>),
    /// The back end declined the case. Counted, never as a pass.
    Unsupported(String),
    /// It gave nothing to judge, or did what it must not.
    Faulted { kind: Kind, message: String },
}

impl Outcome {
    pub fn faulted(kind: Kind, message: impl Into<String>) -> Outcome {
        Outcome::Faulted { kind, message: message.into() }
    }
}

/// A result, contiguous in the back end's own axis order, exactly as it came.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Returned {
    pub part: Part,
    pub dtype: String,
    pub shape: Vec<usize>,
    #[serde(skip)]
    pub bytes: Vec<u8>,
}

impl Returned {
    /// In the dtype and shape that `call` asks for.
    pub fn new(call: &Call, part: Part, bytes: Vec<u8>) -> Returned {
        let layout = &call.results[&part];
        Returned { part, dtype: layout.element.to_string(), shape: layout.shape(), bytes }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PythonSource {
    /// Statements after which `function` can be called.
    pub prelude: String,
    pub function: String,
    /// The prelude is a user's, and may have any name that the rest of the script has.
    pub is_users: bool,
    /// Further arguments, each as `name=value`.
    pub fixed: Vec<String>,
    pub arrays: String,
    pub device: String,
}
