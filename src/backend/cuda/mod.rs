//! CUDA kernel files as back ends, on a GPU or on the virtual one.

mod embedded;
mod file;
mod gpu;
mod host;
mod nvrtc;
mod params;
mod presence;
mod staged;
mod toolkit;
mod virtual_gpu;

pub use file::{BUILT_IN, KernelFile, MUTANT, Mutant, mutants};
pub use nvrtc::Target;
pub use params::Params;
pub use presence::{Presence, gpu_count, presence};
pub use staged::{Staged, StagedBuffer};
pub use toolkit::Toolkit;

use super::Backend;
use anyhow::Result;
use host::Host;
use std::path::Path;
use vgpu::Arch;
use virtual_gpu::VirtualMachine;

/// `arch` is the virtual GPU's, or `None` for a real one. NVRTC may come from the wheels of `python`.
pub(super) fn start(file: KernelFile, arch: Option<Arch>, python: &Path) -> Result<Box<dyn Backend>> {
    Ok(match arch {
        Some(arch) => Box::new(Host::new(VirtualMachine::new(&file, arch, python)?, &file)?),
        None => Box::new(Host::new(gpu::Gpu::new(&file, &Toolkit::find(python)?)?, &file)?),
    })
}
