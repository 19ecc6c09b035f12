//! Decides whether GPU code runs on a real GPU or on the virtual one.

use super::cuda::presence;
use crate::backend::cuda::Presence;
use crate::files;
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use vgpu::Arch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceKind {
    /// A GPU where there is one, and otherwise the virtual GPU
    #[default]
    Auto,
    /// A real GPU
    Gpu,
    /// The virtual GPU, which executes PTX on the CPU
    Virtual,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::Args)]
pub struct GpuChoice {
    /// Where GPU kernels run
    #[arg(long, env = "ATTNFUZZ_DEVICE", value_enum, default_value_t, ignore_case = true)]
    pub device: DeviceKind,
    /// The virtual GPU's architecture: sm_80, sm_89, sm_90 or sm_120; implies --device virtual [default: sm_80]
    #[arg(long, env = "ATTNFUZZ_ARCH")]
    pub arch: Option<Arch>,
}

impl GpuChoice {
    pub const VIRTUAL: GpuChoice = GpuChoice { device: DeviceKind::Virtual, arch: None };

    /// `other` decides what this leaves open.
    pub fn or(self, other: GpuChoice) -> GpuChoice {
        match (self.device, self.arch) {
            (DeviceKind::Auto, None) => other,
            (DeviceKind::Virtual, None) => GpuChoice { arch: other.arch, ..self },
            _ => self,
        }
    }

    pub fn insists_on_virtual(self) -> bool {
        self.device == DeviceKind::Virtual || self.arch.is_some()
    }

    /// The virtual GPU's architecture, or `None` for a real GPU.
    pub fn resolve(self) -> Result<Option<Arch>> {
        if self.insists_on_virtual() {
            let conflict = "--arch (or ATTNFUZZ_ARCH) is for the virtual GPU, so it cannot go with --device gpu";
            ensure!(self.device != DeviceKind::Gpu, conflict);
            return Ok(Some(self.arch.unwrap_or_default()));
        }
        match presence() {
            Presence::Usable => Ok(None),
            Presence::Absent if self.device == DeviceKind::Auto => Ok(Some(Arch::default())),
            Presence::Absent => bail!("there is no NVIDIA GPU here; leave out --device gpu to use the virtual one"),
            Presence::Unusable(why) => bail!(
                "there is an NVIDIA GPU, but {why}; see what `nvidia-smi` says, or use the virtual GPU with --device virtual"
            ),
        }
    }
}

/// What a Python worker needs to load the virtual GPU: see `python/attnfuzz/virtual/runtime.py`.
#[derive(Serialize, Deserialize)]
pub(super) struct VirtualGpu {
    library: PathBuf,
    cache: PathBuf,
    arch: Arch,
    capability: u32,
    multiprocessors: u32,
    shared_per_block: u32,
    shared_per_multiprocessor: u32,
}

impl VirtualGpu {
    pub fn new(arch: Arch) -> Result<VirtualGpu> {
        const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/runtime"));
        let cache = files::cache()?;
        let library = cache.join(format!("virtual-gpu-{}.so", files::digest([LIBRARY])));
        if !library.exists() {
            files::write(&library, LIBRARY)?;
        }
        Ok(VirtualGpu {
            library,
            cache,
            arch,
            capability: arch.number(),
            multiprocessors: arch.multiprocessors(),
            shared_per_block: arch.shared_per_block(),
            shared_per_multiprocessor: arch.shared_per_multiprocessor(),
        })
    }
}
