//! Which workers a campaign starts, and on which devices.

use super::File;
use crate::backend::cuda::Presence;
use crate::backend::{self, DeviceKind, GpuChoice, Name, RunsOn, Setup, Spec, cuda};
use crate::campaign::Plan;
use crate::text;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BackendEntry {
    name: String,
    #[serde(default)]
    except: Vec<String>,
    label: Option<String>,
    python: Option<PathBuf>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    device: Option<Place>,
    arch: Option<vgpu::Arch>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
enum Place {
    Cpu,
    Virtual,
    /// One GPU, or each of the campaign's.
    Cuda(Option<usize>),
}

impl TryFrom<String> for Place {
    type Error = String;

    fn try_from(text: String) -> Result<Place, String> {
        match (text.as_str(), text.strip_prefix("cuda:").and_then(|index| index.parse().ok())) {
            ("cpu", _) => Ok(Place::Cpu),
            ("virtual", _) => Ok(Place::Virtual),
            ("cuda", index) | (_, index @ Some(_)) => Ok(Place::Cuda(index)),
            _ => Err(format!("`device` must be \"cpu\", \"virtual\", \"cuda\" or \"cuda:N\", not \"{text}\"")),
        }
    }
}

impl BackendEntry {
    /// A campaign that asks for a GPU never gets the virtual one in its place.
    fn gpu_choice(&self, gpus: &[usize]) -> GpuChoice {
        let device = match self.device {
            Some(Place::Virtual) => DeviceKind::Virtual,
            Some(Place::Cpu) => DeviceKind::Auto,
            None if gpus.is_empty() || self.arch.is_some() => DeviceKind::Auto,
            Some(Place::Cuda(_)) | None => DeviceKind::Gpu,
        };
        GpuChoice { device, arch: self.arch }
    }

    fn specs(&self, folder: &Path, gpus: &[usize], setup: &Setup) -> Result<Vec<Spec>> {
        let BackendEntry { name, label, .. } = self;
        let written = Name::from(name);
        let pattern = Name { target: written.target.within(folder), ..written }.to_string();
        let mut specs = backend::except(backend::select(&[pattern], setup)?, &self.except);
        ensure!(label.is_none() || specs.len() == 1, "`label` needs one back end, but `{name}` names several");
        for spec in &mut specs {
            spec.name = label.as_ref().or(spec.target.file().map(|_| name)).unwrap_or(&spec.name).clone();
            spec.python = self.python.as_deref().map(|python| interpreter(folder, python)).or(spec.python.take());
            (spec.env, spec.gpu) = (self.env.clone(), self.gpu_choice(gpus));
        }
        Ok(specs)
    }
}

/// A bare name is looked for on the PATH.
pub(super) fn interpreter(folder: &Path, written: &Path) -> PathBuf {
    if written.components().count() > 1 { folder.join(written) } else { written.to_path_buf() }
}

/// A worker for each GPU that a back end may use, and enough workers on the CPU to fill the cores.
pub(super) fn workers(file: &File, folder: &Path, plan: &Plan) -> Result<Vec<Spec>> {
    if !plan.setup.gpu.insists_on_virtual() {
        file.gpus.iter().try_for_each(|&index| gpu_name(index).map(drop)).context("it asks for `gpus`")?;
    }
    let mut backends: Vec<(Spec, Vec<String>)> = Vec::new();
    for entry in &file.backend {
        for spec in entry.specs(folder, &file.gpus, &plan.setup)? {
            let is_new = backends.iter().all(|(other, _)| other.name != spec.name);
            ensure!(is_new, "`{}` is listed twice; give each its own `label`", spec.name);
            let devices = visible_devices(&spec, entry.device, &file.gpus, &plan.setup)?;
            backends.push((spec, devices));
        }
    }
    ensure!(!backends.is_empty(), "`except` leaves no back end");
    let on_cpu = plan.jobs.div_ceil(backends.len());
    let mut workers = Vec::new();
    for (spec, devices) in backends {
        for index in 0..if devices.iter().any(|device| !device.is_empty()) { devices.len() } else { on_cpu } {
            let visible =
                devices.iter().cycle().nth(index).map(|device| ("CUDA_VISIBLE_DEVICES".into(), device.clone()));
            workers.push(Spec { env: spec.env.clone().into_iter().chain(visible).collect(), ..spec.clone() });
        }
    }
    Ok(workers)
}

/// What CUDA_VISIBLE_DEVICES is set to for each worker; nothing where it is left alone.
fn visible_devices(spec: &Spec, place: Option<Place>, gpus: &[usize], setup: &Setup) -> Result<Vec<String>> {
    // Nothing says whether a user's function needs a GPU until it has loaded, so it gets those that the file lists.
    let uses_gpu =
        spec.listed().map_or(!spec.is_python() || !gpus.is_empty(), |listed| listed.runs_on() != RunsOn::Cpu);
    let is_hidden = spec.env.contains_key("CUDA_VISIBLE_DEVICES");
    let chosen = match place {
        Some(Place::Cpu | Place::Virtual) => return Ok(vec![String::new()]),
        Some(Place::Cuda(index)) if index.is_some() || gpus.is_empty() => vec![index.unwrap_or(0)],
        None if !uses_gpu => Vec::new(),
        None if gpus.is_empty() && !is_hidden && cuda::gpu_count() > 0 => vec![0],
        Some(Place::Cuda(_)) | None => gpus.to_vec(),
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
