//! The back ends that have names: built-in kernels, their mutants and library adapters.

use super::{RunsOn, Setup, Source, Spec, cuda, python, python_command};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;
use wildmatch::WildMatch;

/// An entry of `python/attnfuzz/adapters/*.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Adapter {
    target: String,
    about: String,
    /// The top-level modules that must be installed.
    modules: Vec<String>,
    install: String,
    /// The hardware that it needs, beyond a CPU.
    needs: Option<String>,
    /// It runs accelerator code under an interpreter.
    #[serde(default)]
    emulated: bool,
    /// Its kernels come as PTX, so the virtual GPU can stand in for a real one.
    #[serde(default, rename = "virtual")]
    is_virtual: bool,
}

impl Adapter {
    fn listed(self, name: String) -> Listed {
        let runs_on = match (self.is_virtual, &self.needs) {
            (true, _) => RunsOn::AnyGpu,
            (false, Some(_)) => RunsOn::Hardware,
            (false, None) => RunsOn::Cpu,
        };
        let source = Source::Library { target: self.target, install: self.install, runs_on };
        Listed { name, about: self.about, source, modules: self.modules, needs: self.needs, emulated: self.emulated }
    }
}

#[derive(Clone, Debug)]
pub struct Listed {
    pub name: String,
    pub about: String,
    pub source: Source,
    pub modules: Vec<String>,
    pub needs: Option<String>,
    pub emulated: bool,
}

impl Listed {
    pub fn is_mutant(&self) -> bool {
        self.name.starts_with(cuda::MUTANT)
    }

    pub fn runs_on(&self) -> RunsOn {
        if let Source::Library { runs_on, .. } = self.source { runs_on } else { RunsOn::AnyGpu }
    }

    pub fn is_for_hardware(&self) -> bool {
        let mutant = self.name.strip_prefix(cuda::MUTANT).and_then(|name| cuda::mutants().get(name));
        self.runs_on() != RunsOn::Cpu && !mutant.is_some_and(|mutant| mutant.virtual_only)
    }

    /// Why it plainly cannot run here, given the modules that are installed, and what to do about it.
    pub fn obstacle(&self, installed: &[String]) -> Option<String> {
        let Source::Library { install, .. } = &self.source else { return None };
        let missing = self.modules.iter().find(|module| !installed.contains(module));
        let hardware =
            self.needs.as_ref().filter(|needs| needs.contains("GPU") && *cuda::presence() == cuda::Presence::Absent);
        match (missing, hardware) {
            (Some(_), Some(needs)) => Some(format!("needs {needs}, and: {install}")),
            (Some(module), None) => Some(format!("`{module}` is not installed: {install}")),
            (None, needs) => needs.map(|needs| format!("needs {needs}")),
        }
    }

    /// Where the project itself has run this back end.
    pub fn record(&self) -> &'static str {
        let row = format!("| `{}` |", self.name);
        let on_hardware = include_str!("../../reports/hardware.md")
            .lines()
            .any(|line| line.starts_with(&row) && line.contains("| ran on "));
        match self.runs_on() {
            _ if on_hardware => "run on hardware",
            _ if self.emulated => "emulated only",
            RunsOn::AnyGpu => "virtual GPU only",
            RunsOn::Hardware => "never run",
            RunsOn::Cpu => "run on a CPU",
        }
    }
}

pub fn listed() -> &'static [Listed] {
    static LISTED: LazyLock<Vec<Listed>> = LazyLock::new(|| {
        let kernel = |name: String, about: &str| Listed {
            source: Source::Kernel(name.clone()),
            name,
            about: about.to_string(),
            modules: Vec::new(),
            needs: None,
            emulated: false,
        };
        let kernels = cuda::BUILT_IN.iter().map(|built_in| kernel(built_in.name.to_string(), built_in.about));
        let mutants =
            cuda::mutants().iter().map(|(name, mutant)| kernel(format!("{}{name}", cuda::MUTANT), &mutant.fault));
        let parse = |file: &include_dir::File| {
            toml::from_slice::<BTreeMap<String, Adapter>>(file.contents()).expect("a test reads every embedded list")
        };
        let adapters = python::embedded("toml").flat_map(parse).sorted_by(|a, b| a.0.cmp(&b.0));
        let adapters = adapters.map(|(name, adapter)| adapter.listed(name));
        kernels.chain(adapters).chain(mutants).collect()
    });
    &LISTED
}

pub(super) fn find(name: &str) -> Result<Source> {
    if let Some(found) = listed().iter().find(|listed| listed.name == name) {
        return Ok(found.source.clone());
    }
    let hint = crate::text::suggestion(name, listed().iter().map(|listed| listed.name.as_str()));
    bail!(
        "there is no back end `{name}`{hint}\n`attnfuzz backends` lists them; your own is named FILE.py:FUNCTION or FILE.cu"
    )
}

/// Expands names, globs and `all`. With none, gives the built-in kernels and
/// the libraries that the interpreter has and this machine can run.
pub fn select(patterns: &[String], setup: &Setup) -> Result<Vec<Spec>> {
    let optional = |name: &str| Spec::parse(name).map(|spec| Spec { required: false, ..spec });
    if patterns.is_empty() {
        let installed = installed_modules(&setup.python, &BTreeMap::new())?;
        let chosen = listed().iter().filter(|listed| !listed.is_mutant() && listed.obstacle(&installed).is_none());
        return chosen
            .map(|listed| if listed.modules.is_empty() { Spec::parse(&listed.name) } else { optional(&listed.name) })
            .collect();
    }
    let mut specs = Vec::new();
    for pattern in patterns {
        let (target, _) = Spec::split_interpreter(pattern);
        if target != "all" && (!target.contains(['*', '?']) || target.contains(['.', ':'])) {
            specs.push(Spec::parse(pattern)?);
            continue;
        }
        let glob = WildMatch::new(if target == "all" { "*" } else { target });
        // Mutants are meant to fail, so a glob takes them only if it says so.
        let matching = listed()
            .iter()
            .filter(|listed| glob.matches(&listed.name) && (!listed.is_mutant() || target.starts_with("mutant")))
            .collect_vec();
        ensure!(!matching.is_empty(), "no back end matches `{target}`; `attnfuzz backends` lists them");
        for listed in matching {
            specs.push(optional(&format!("{}{}", listed.name, &pattern[target.len()..]))?);
        }
    }
    let required = specs.iter().filter(|spec| spec.required).map(|spec| spec.name.clone()).collect_vec();
    let specs = specs.into_iter().unique_by(|spec| spec.name.clone());
    Ok(specs.map(|spec| Spec { required: required.contains(&spec.name), ..spec }).collect())
}

/// A listed library's back end, as a glob would match it. The name may come from a file, since it can name no program.
pub fn optional_library(name: &str) -> Option<Spec> {
    listed().iter().find(|listed| listed.name == name && !listed.modules.is_empty())?;
    Spec::parse(name).ok().map(|spec| Spec { required: false, ..spec })
}

/// Leaves out the back ends that match one of the names or globs.
pub fn except(mut specs: Vec<Spec>, patterns: &[String]) -> Vec<Spec> {
    specs.retain(|spec| !is_excepted(&spec.target, patterns));
    specs
}

pub fn is_excepted(name: &str, patterns: &[String]) -> bool {
    patterns.iter().any(|pattern| WildMatch::new(pattern).matches(name))
}

/// Why a library's back end has no place here, if that is so.
pub(super) fn obstacle(spec: &Spec, setup: &Setup) -> Option<String> {
    let listed = listed().iter().find(|listed| listed.name == spec.target && !listed.modules.is_empty())?;
    let sees_no_gpu = spec.env.get("CUDA_VISIBLE_DEVICES").is_some_and(String::is_empty);
    let kept_from_hardware = listed.needs.as_ref().filter(|_| sees_no_gpu).map(|needs| format!("needs {needs}"));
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
