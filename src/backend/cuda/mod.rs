//! CUDA kernel files as back ends: on a GPU where there is one, else in the emulator.

mod emulator;
mod file;
mod gpu;
mod host;
mod params;

pub use emulator::Compiler;
pub use file::{BUILT_IN, KernelFile, MUTANT, Mutant, mutants};
pub use gpu::{compile_cubin, has_driver, why_emulated};

use super::Backend;
use anyhow::Result;

pub fn start(file: KernelFile, compiler: Compiler) -> Result<Box<dyn Backend>> {
    // Coverage comes only from code that runs on the CPU.
    if compiler == Compiler::Coverage || why_emulated().is_some() {
        Ok(Box::new(host::Host::new(emulator::Emulator::new(&file, compiler)?, &file)?))
    } else {
        Ok(Box::new(host::Host::new(gpu::Gpu::new(&file)?, &file)?))
    }
}
