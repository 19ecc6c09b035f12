//! The back ends that have names: built-in kernels, their mutants and library adapters.

use super::{Name, Setup, Spec, Target, cuda, python, python_command};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;
use wildmatch::WildMatch;

/// The back ends that this project has run on a real accelerator. `reports/hardware.md` has their figures.
const RUN_ON_HARDWARE: &[&str] = &[];

/// A built-in kernel, or an entry of `python/attnfuzz/adapters/*.toml`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listed {
    #[serde(skip)]
    pub name: String,
    pub about: String,
    /// As `module:name`.
    #[serde(rename = "target")]
    pub(super) adapter: Option<String>,
    /// The modules that must be installed. `$NAME` is an environment variable that must be set.
    modules: Vec<String>,
    pub(super) install: String,
    pub needs: Option<Hardware>,
    /// It runs accelerator code under an interpreter.
    #[serde(default)]
    emulated: bool,
    /// Its kernels come as PTX, so the virtual GPU can stand in for a real one.
    #[serde(default, rename = "virtual")]
    is_virtual: bool,
    /// Its first case takes minutes to compile, so it runs only if a name or a glob asks for it.
    #[serde(default)]
    slow_to_start: bool,
}

/// What a back end needs beyond a CPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hardware {
    #[serde(rename = "an NVIDIA GPU")]
    NvidiaGpu,
    #[serde(rename = "a Hopper GPU")]
    HopperGpu,
    /// Only its own library can say whether there is one.
    #[serde(untagged)]
    Other(String),
}

impl std::fmt::Display for Hardware {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunsOn {
    Cpu,
    /// An accelerator that the virtual GPU cannot stand in for.
    Hardware,
    /// A real GPU or the virtual one.
    AnyGpu,
}

impl Listed {
    pub fn is_library(&self) -> bool {
        self.adapter.is_some()
    }

    pub fn is_mutant(&self) -> bool {
        self.name.starts_with(cuda::MUTANT)
    }

    pub fn runs_on(&self) -> RunsOn {
        if self.is_virtual { RunsOn::AnyGpu } else { self.needs.as_ref().map_or(RunsOn::Cpu, |_| RunsOn::Hardware) }
    }

    /// As `python/attnfuzz/worker.py` takes it.
    pub(super) fn kind_of_worker(&self) -> &'static str {
        match (self.is_virtual, self.modules.iter().any(|module| module == "torch")) {
            (false, _) => "adapter",
            (true, true) => "gpu-adapter",
            (true, false) => "gpu-native-adapter",
        }
    }

    pub fn is_for_hardware(&self) -> bool {
        let mutant = self.name.strip_prefix(cuda::MUTANT).and_then(|name| cuda::mutants().get(name));
        self.runs_on() != RunsOn::Cpu && !mutant.is_some_and(|mutant| mutant.virtual_only || mutant.slow)
    }

    /// Why it plainly cannot run here, given the modules that are installed, and what to do about it.
    pub fn obstacle(&self, installed: &[String]) -> Option<String> {
        let (install, missing) = (&self.install, self.modules.iter().find(|module| !installed.contains(module)));
        let is_lacking =
            |needs: &&Hardware| !matches!(needs, Hardware::Other(_)) && *cuda::presence() == cuda::Presence::Absent;
        let hardware = self.needs.as_ref().filter(is_lacking);
        match (missing, hardware) {
            (Some(_), Some(needs)) => Some(format!("needs {needs}, and: {install}")),
            (Some(variable), None) if variable.starts_with('$') => {
                Some(format!("{} is not set: {install}", &variable[1..]))
            }
            (Some(module), None) => Some(format!("`{module}` is not installed: {install}")),
            (None, needs) => needs.map(|needs| format!("needs {needs}")),
        }
    }

    /// Where the project itself has run this back end.
    pub fn record(&self) -> &'static str {
        match self.runs_on() {
            _ if RUN_ON_HARDWARE.contains(&self.name.as_str()) => "run on hardware",
            _ if self.emulated => "emulated only",
            RunsOn::AnyGpu => "virtual GPU only",
            RunsOn::Hardware => "never run",
            RunsOn::Cpu => "run on a CPU",
        }
    }
}

pub fn listed() -> &'static [Listed] {
    static LISTED: LazyLock<Vec<Listed>> = LazyLock::new(|| {
        let kernel =
            |name, about: &str| Listed { name, about: about.to_string(), is_virtual: true, ..Listed::default() };
        let kernels = cuda::BUILT_IN.iter().map(|built_in| kernel(built_in.name.to_string(), built_in.about));
        let mutants = cuda::mutants().iter().map(|(name, it)| kernel(format!("{}{name}", cuda::MUTANT), &it.fault));
        let lists = python::package_files("toml").filter_map(|(path, contents)| {
            let entries = toml::from_slice::<BTreeMap<String, Listed>>(contents);
            entries.inspect_err(|error| eprintln!("error: {}: {error}", path.display())).ok()
        });
        let adapters = BTreeMap::from_iter(lists.flatten()).into_iter().map(|(name, listed)| Listed { name, ..listed });
        kernels.chain(adapters).chain(mutants).collect()
    });
    &LISTED
}

pub(super) fn check_name(name: &str) -> Result<()> {
    ensure!(!name.ends_with(".py"), "name the function too, as in `{name}:attention`");
    let mut names = listed().iter().map(|listed| listed.name.as_str());
    let hint = crate::text::suggestion(name, names.clone());
    let advice = "`attnfuzz backends` lists them; your own is named FILE.py:FUNCTION or FILE.cu";
    ensure!(names.contains(&name), "there is no back end `{name}`{hint}\n{advice}");
    Ok(())
}

/// Expands names, globs and `all`. With none, gives the built-in kernels and
/// the libraries that the interpreter has and this machine can run.
pub fn select(patterns: &[String], setup: &Setup) -> Result<Vec<Spec>> {
    let of = |listed: &Listed, required| Spec { required, ..Spec::unchecked(Name::from(&listed.name)) };
    if patterns.is_empty() {
        let installed = installed_modules(&setup.python, &BTreeMap::new())?;
        let usual = listed().iter().filter(|listed| !listed.is_mutant() && !listed.slow_to_start);
        let chosen = usual.filter(|listed| listed.obstacle(&installed).is_none());
        return Ok(chosen.map(|listed| of(listed, !listed.is_library())).collect());
    }
    let mut specs = Vec::new();
    for name in patterns.iter().map(Name::from) {
        match &name.target {
            Target::Listed(glob) if glob == "all" || glob.contains(['*', '?']) => {
                let matching = matching(glob);
                ensure!(!matching.is_empty(), "no back end matches `{glob}`; `attnfuzz backends` lists them");
                let names =
                    matching.iter().map(|listed| Name { python: name.python.clone(), ..Name::from(&listed.name) });
                specs.extend(names.map(|name| Spec { required: false, ..Spec::unchecked(name) }));
            }
            _ => specs.push(Spec::new(name)?),
        }
    }
    let required = specs.iter().filter(|spec| spec.required).map(|spec| spec.name.clone()).collect_vec();
    let specs = specs.into_iter().unique_by(|spec| spec.name.clone());
    Ok(specs.map(|spec| Spec { required: required.contains(&spec.name), ..spec }).collect())
}

/// Mutants are meant to fail, so a glob takes them only if it says so.
fn matching(glob: &str) -> Vec<&'static Listed> {
    let (pattern, takes_mutants) = (WildMatch::new(if glob == "all" { "*" } else { glob }), glob.starts_with("mutant"));
    listed().iter().filter(|listed| pattern.matches(&listed.name) && (takes_mutants || !listed.is_mutant())).collect()
}

/// A listed library's back end, as a glob would match it. The name may come from a file, since it can name no program.
pub fn optional_library(name: &str) -> Option<Spec> {
    let spec = Spec { required: false, ..Spec::unchecked(name.into()) };
    (spec.listed()?.is_library() && spec.python.is_none()).then_some(spec)
}

/// Leaves out the back ends that match one of the names or globs.
pub fn except(mut specs: Vec<Spec>, patterns: &[String]) -> Vec<Spec> {
    specs.retain(|spec| !is_excepted(&spec.target.to_string(), patterns));
    specs
}

pub fn is_excepted(name: &str, patterns: &[String]) -> bool {
    patterns.iter().any(|pattern| WildMatch::new(pattern).matches(name))
}

/// Why a library's back end has no place here, if that is so.
pub(super) fn obstacle(spec: &Spec, setup: &Setup) -> Option<String> {
    let listed = spec.listed().filter(|listed| listed.is_library())?;
    let kept_from_hardware = listed.needs.as_ref().filter(|_| spec.sees_no_gpu()).map(|needs| format!("needs {needs}"));
    listed.obstacle(&installed_modules(spec.interpreter(setup), &spec.env).ok()?).or(kept_from_hardware)
}

/// Which of the adapters' libraries the interpreter has, found without importing any.
pub fn installed_modules(python: &Path, env: &BTreeMap<String, String>) -> Result<Vec<String>> {
    let mut command = match python_command(python, "installed") {
        // The built-in kernels need no Python, unless the user has named one.
        Err(_) if python == Setup::default().python && which::which(python).is_err() => return Ok(Vec::new()),
        command => command?,
    };
    command.envs(env).args(listed().iter().flat_map(|listed| &listed.modules).unique());
    let answer = python::answer(command, b"").with_context(|| format!("{} does not run", python.display()))?;
    Ok(answer.lines().map(String::from).collect())
}
