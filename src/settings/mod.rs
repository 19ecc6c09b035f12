//! The campaign file. `docs/campaigns.md` describes it.

mod workers;

use crate::backend::{GpuChoice, Setup, Spec, python_answer, python_command};
use crate::campaign::{CORPUS, Plan};
use crate::limits::{Model, Narrowing};
use crate::report::Shard;
use crate::triage::known;
use crate::{files, text};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Deserialize;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use workers::{BackendEntry, interpreter, workers};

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

/// What the command line may set over the file.
#[derive(Clone, Debug, clap::Args)]
pub struct Overrides {
    /// Take only every Nth case number, from I on
    #[arg(long, value_name = "I/N", default_value = "0/1")]
    shard: Shard,
    /// In place of the file's seed, which defaults to the day's number
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// In place of the file's time budget
    #[arg(long, value_parser = text::duration)]
    time: Option<Duration>,
    /// In place of the file's interpreter
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// In place of the file's corpus
    #[arg(long, value_name = "DIR")]
    corpus: Option<PathBuf>,
    /// In place of the file's folder of reports
    #[arg(long, value_name = "DIR")]
    reports: Option<PathBuf>,
    #[command(flatten)]
    gpu: GpuChoice,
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
        let file: File = files::parse_toml(path, &contents)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let time = overrides.time.or(file.time.map(|time| time.0));
        let name = path.display();
        ensure!(time.is_some() || file.cases.is_some(), "{name} has no budget; add a line such as time = \"30m\"");
        ensure!(!file.backend.is_empty(), "{name} has no back end; add [[backend]] with a line such as name = \"all\"");

        let python = overrides.python.clone().or(file.python.as_deref().map(|python| interpreter(folder, python)));
        let setup = Setup {
            python: python.unwrap_or(setup.python),
            timeout: file.timeout.map_or(setup.timeout, |time| time.0),
            start_timeout: file.start_timeout.map_or(setup.start_timeout, |time| time.0),
            gpu: overrides.gpu,
            ..setup
        };
        let own = |chosen: &Option<PathBuf>, written: &Option<PathBuf>, default: &str| {
            chosen.clone().unwrap_or(folder.join(written.as_deref().unwrap_or(default.as_ref())))
        };
        let defaults = Plan::new(own(&overrides.corpus, &file.corpus, CORPUS));
        let known = folder.join(file.known.as_deref().unwrap_or("known.toml".as_ref()));
        // Each night draws new cases, and shards that start on one day agree.
        let today = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() / 86_400);
        let models = file.models.iter().map(|model| load_model(&folder.join(model), &setup.python));
        let plan = Plan {
            seed: overrides.seed.or(file.seed).unwrap_or(today),
            cases: file.cases,
            time,
            shard: overrides.shard,
            narrowing: file.limits.clone(),
            models: models.flatten_ok().try_collect()?,
            home: path.canonicalize()?.parent().map_or(PathBuf::new(), Path::to_path_buf),
            known: if file.known.is_some() || known.exists() { known::load(&known)? } else { Vec::new() },
            replay_corpus: true,
            shrink_time: file.shrink_time.map_or(defaults.shrink_time, |time| time.0),
            jobs: file.jobs.map_or(defaults.jobs, |jobs| jobs.get().into()),
            setup,
            ..defaults
        };
        let specs = workers(&file, folder, &plan).with_context(|| name.to_string())?;
        // Comments and line ends differ between checkouts, and so do the models' paths.
        let shapes = plan.models.iter().map(|model| Model { name: String::new(), ..model.clone() }).collect_vec();
        let work = files::digest([format!("{} {shapes:?}", contents.parse::<toml::Table>()?).as_bytes()]);
        // A new build of attnfuzz may draw other cases, or judge them in another way.
        let build =
            std::env::current_exe().and_then(std::fs::metadata).map(|file| (file.len(), file.modified().ok())).ok();
        let identity = files::digest([format!("{:?}", (&work, plan.seed, plan.time, plan.shard, build)).as_bytes()]);
        let series = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let reports = own(&overrides.reports, &file.reports, "reports/runs");
        Ok(Campaign { plan, specs, reports, identity, work, series })
    }
}

/// `path` is a `config.json`, or the model's folder.
fn load_model(path: &Path, python: &Path) -> Result<Vec<Model>> {
    let file = if path.is_dir() { &path.join("config.json") } else { path };
    let read = || {
        let config = files::read_text(file, 16 << 20)?;
        let answer = python_answer(python_command(python, "model_config")?, config.as_bytes())?;
        let models: Vec<Model> = serde_json::from_str(answer.lines().last().unwrap_or_default())?;
        ensure!(models.iter().all(|model| model.kv_heads > 0), "it has no KV heads");
        Ok(models.into_iter().map(|model| Model { name: path.display().to_string(), ..model }).collect())
    };
    read().with_context(|| format!("the model {}", file.display()))
}
