//! The campaign file. `docs/campaigns.md` describes it.

use super::model::Model;
use super::{Narrowing, Plan, known};
use crate::backend::cuda::{self, Presence};
use crate::backend::{self, DeviceKind, GpuChoice, RunsOn, Setup, Source, Spec};
use crate::report::Shard;
use crate::{files, text};
use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
struct Time(Duration);

impl TryFrom<toml::Value> for Time {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Time, String> {
        text::duration(&value.as_str().map_or(value.to_string(), String::from)).map(Time)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    time: Option<Time>,
    cases: Option<u64>,
    seed: Option<u64>,
    timeout: Option<Time>,
    start_timeout: Option<Time>,
    shrink_time: Option<Time>,
    jobs: Option<NonZero<u16>>,
    #[serde(default)]
    gpus: Vec<usize>,
    python: Option<PathBuf>,
    corpus: Option<PathBuf>,
    reports: Option<PathBuf>,
    known: Option<PathBuf>,
    #[serde(default)]
    models: Vec<PathBuf>,
    #[serde(default)]
    limits: Narrowing,
    #[serde(default)]
    backend: Vec<BackendEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BackendEntry {
    name: String,
    #[serde(default)]
    except: Vec<String>,
    label: Option<String>,
    python: Option<PathBuf>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    device: Option<String>,
    arch: Option<vgpu::Arch>,
}

impl BackendEntry {
    /// A campaign that asks for a GPU never gets the virtual one in its place.
    fn gpu_choice(&self, gpus: &[usize]) -> GpuChoice {
        let device = match self.device.as_deref() {
            Some("virtual") => DeviceKind::Virtual,
            Some("cpu") => DeviceKind::Auto,
            None if gpus.is_empty() || self.arch.is_some() => DeviceKind::Auto,
            _ => DeviceKind::Gpu,
        };
        GpuChoice { device, arch: self.arch }
    }
}

/// Reads TOML, with the line of any error and a suggestion for a mistyped key.
pub(super) fn parse_toml<T: DeserializeOwned>(path: &Path, contents: &str) -> Result<T> {
    toml::from_str(contents).map_err(|error| {
        let line =
            error.span().map_or(1, |span| 1 + contents.bytes().take(span.start).filter(|&byte| byte == b'\n').count());
        let place = format!("{}, line {line}", path.display());
        // serde words it as: unknown field `x`, expected one of `a`, `b`
        let names = error.message().split('`').skip(1).step_by(2).collect_vec();
        match names.split_first().filter(|_| error.message().starts_with("unknown field")) {
            Some((typed, keys)) => anyhow!(
                "{place}: unknown key `{typed}`{}\nThe keys here are {}",
                text::suggestion(typed, keys.iter().copied()),
                keys.join(", ")
            ),
            None => anyhow!(
                "{place}: {}\n  {}",
                error.message().trim(),
                contents.lines().nth(line - 1).unwrap_or_default().chars().take(120).collect::<String>()
            ),
        }
    })
}

/// What the command line may set over the file.
#[derive(Clone, Debug)]
pub struct Overrides {
    pub seed: Option<u64>,
    pub time: Option<Duration>,
    pub shard: Shard,
    pub python: Option<PathBuf>,
    pub reports: Option<PathBuf>,
    pub corpus: Option<PathBuf>,
}

pub struct Campaign {
    pub plan: Plan,
    /// One for each worker. Those of one back end have the same name.
    pub specs: Vec<Spec>,
    pub reports: PathBuf,
    /// The same for two starts of which the second may resume the first.
    pub identity: String,
    /// The same for shards that may be merged.
    pub work: String,
    /// The same from night to night, however the file is edited.
    pub series: String,
}

impl Campaign {
    /// Paths in the file are taken from its own folder.
    pub fn load(path: &Path, overrides: &Overrides, setup: Setup) -> Result<Campaign> {
        let contents = files::read_text(path, 1 << 20)?;
        let file: File = parse_toml(path, &contents)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let time = overrides.time.or(file.time.map(|time| time.0));
        ensure!(
            time.is_some() || file.cases.is_some(),
            "{} has no budget; add a line such as time = \"30m\"",
            path.display()
        );
        ensure!(
            !file.backend.is_empty(),
            "{} has no back end; add [[backend]] with a line such as name = \"all\"",
            path.display()
        );

        let python = overrides.python.clone().or(file.python.as_deref().map(|python| interpreter(folder, python)));
        let setup = Setup {
            python: python.unwrap_or(setup.python),
            timeout: file.timeout.map_or(setup.timeout, |time| time.0),
            start_timeout: file.start_timeout.map_or(setup.start_timeout, |time| time.0),
            ..setup
        };
        let own = |chosen: &Option<PathBuf>, written: &Option<PathBuf>, default: &str| {
            chosen.clone().unwrap_or(folder.join(written.as_deref().unwrap_or(default.as_ref())))
        };
        let defaults = Plan::new(own(&overrides.corpus, &file.corpus, super::CORPUS));
        let known = folder.join(file.known.as_deref().unwrap_or("known.toml".as_ref()));
        // Each night draws new cases, and shards that start on one day agree.
        let today = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() / 86_400);
        let plan = Plan {
            seed: overrides.seed.or(file.seed).unwrap_or(today),
            cases: file.cases,
            time,
            shard: overrides.shard,
            narrowing: file.limits.clone(),
            models: file
                .models
                .iter()
                .map(|model| Model::load(&folder.join(model), &setup.python))
                .flatten_ok()
                .try_collect()?,
            home: path.canonicalize()?.parent().map_or(PathBuf::new(), Path::to_path_buf),
            known: if file.known.is_some() || known.exists() { known::load(&known)? } else { Vec::new() },
            replay_corpus: true,
            shrink_time: file.shrink_time.map_or(defaults.shrink_time, |time| time.0),
            jobs: file.jobs.map_or(defaults.jobs, |jobs| jobs.get().into()),
            setup,
            ..defaults
        };
        let specs = workers(&file, folder, &plan).with_context(|| path.display().to_string())?;
        // Comments and line ends differ between checkouts, and so do the models' paths.
        let shapes = plan.models.iter().map(|model| Model { name: String::new(), ..model.clone() }).collect_vec();
        let work = files::digest([format!("{} {shapes:?}", contents.parse::<toml::Table>()?).as_bytes()]);
        // A new build of attnfuzz may draw other cases, or judge them in another way.
        let build =
            std::env::current_exe().and_then(std::fs::metadata).map(|file| (file.len(), file.modified().ok())).ok();
        let identity = files::digest([format!("{:?}", (&work, plan.seed, plan.time, plan.shard, build)).as_bytes()]);
        let series = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Campaign {
            reports: own(&overrides.reports, &file.reports, "reports/runs"),
            plan,
            specs,
            identity,
            work,
            series,
        })
    }
}

/// A bare name is looked for on the PATH.
fn interpreter(folder: &Path, written: &Path) -> PathBuf {
    if written.components().count() > 1 { folder.join(written) } else { written.to_path_buf() }
}

/// A worker for each GPU that a back end may use, and enough workers on the CPU to fill the cores.
fn workers(file: &File, folder: &Path, plan: &Plan) -> Result<Vec<Spec>> {
    if !plan.setup.gpu.insists_on_virtual() {
        file.gpus.iter().try_for_each(|&index| gpu_name(index).map(drop)).context("it asks for `gpus`")?;
    }
    let mut backends: Vec<(Spec, Vec<String>)> = Vec::new();
    for entry in &file.backend {
        let is_file = entry.name.contains(".py:") || entry.name.ends_with(".cu");
        let pattern = if is_file { folder.join(&entry.name).display().to_string() } else { entry.name.clone() };
        let specs = backend::except(backend::select(&[pattern], &plan.setup)?, &entry.except);
        ensure!(
            entry.label.is_none() || specs.len() == 1,
            "`label` needs one back end, but `{}` names several",
            entry.name
        );
        for mut spec in specs {
            spec.name = entry.label.clone().unwrap_or(if is_file { entry.name.clone() } else { spec.name });
            spec.python = entry.python.as_deref().map(|python| interpreter(folder, python)).or(spec.python);
            spec.env = entry.env.clone();
            spec.gpu = entry.gpu_choice(&file.gpus);
            ensure!(
                backends.iter().all(|(other, _)| other.name != spec.name),
                "`{}` is listed twice; give each its own `label`",
                spec.name
            );
            let devices = visible_devices(&spec, entry.device.as_deref(), &file.gpus, &plan.setup)?;
            backends.push((spec, devices));
        }
    }
    ensure!(!backends.is_empty(), "`except` leaves no back end");
    let on_cpu = plan.jobs.div_ceil(backends.len());
    let workers = backends.into_iter().flat_map(|(spec, devices)| {
        let count = if devices.iter().any(|device| !device.is_empty()) { devices.len() } else { on_cpu };
        (0..count).map(move |worker| {
            let mut spec = spec.clone();
            spec.env.extend(
                devices.iter().cycle().nth(worker).map(|device| ("CUDA_VISIBLE_DEVICES".to_string(), device.clone())),
            );
            spec
        })
    });
    Ok(workers.collect())
}

/// What CUDA_VISIBLE_DEVICES is set to for each worker; nothing where it is left alone.
fn visible_devices(spec: &Spec, device: Option<&str>, gpus: &[usize], setup: &Setup) -> Result<Vec<String>> {
    let listed = backend::listed().iter().find(|listed| listed.name == spec.target);
    let uses_gpu = matches!(spec.source, Source::Kernel(_) | Source::CudaFile(_))
        || listed.is_some_and(|listed| listed.runs_on() != RunsOn::Cpu);
    let chosen = match device.map(|device| (device, device.strip_prefix("cuda:").and_then(|index| index.parse().ok())))
    {
        Some(("cpu" | "virtual", _)) => return Ok(vec![String::new()]),
        Some(("cuda", _)) => {
            if gpus.is_empty() {
                vec![0]
            } else {
                gpus.to_vec()
            }
        }
        Some((_, Some(index))) => vec![index],
        Some((other, None)) => bail!("`device` must be \"cpu\", \"virtual\", \"cuda\" or \"cuda:N\", not \"{other}\""),
        None if uses_gpu => gpus.to_vec(),
        None => Vec::new(),
    };
    // The virtual GPU's workers are counted by the cores.
    let chosen = chosen.into_iter().filter(|_| !setup.gpu.or(spec.gpu).insists_on_virtual());
    chosen.map(gpu_name).try_collect().with_context(|| format!("it asks for a GPU for `{}`", spec.name))
}

/// A scheduler may have given us only some GPUs; the numbers count within those.
fn gpu_name(index: usize) -> Result<String> {
    match (cuda::presence(), cuda::gpu_count()) {
        (Presence::Unusable(why), _) => bail!("there is an NVIDIA GPU, but {why}"),
        (_, 0) => bail!("there is no NVIDIA GPU here; pass --device virtual to run on the virtual one instead"),
        (_, count) => ensure!(index < count, "there is no GPU {index}: CUDA sees {}", text::count(count, "GPU")),
    }
    let given = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    Ok(given.and_then(|given| given.split(',').nth(index).map(String::from)).unwrap_or(index.to_string()))
}
