//! The kernels that a library registers, and their launches.

use super::SUCCESS;
use crate::python::text_at;
use crate::session::{launch, session};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use vgpu::{Arch, Launch, Module, Result, fatbin};

#[repr(C)]
#[derive(Clone, Copy)]
struct Dim3([u32; 3]);

/// The start of a `cudaLaunchConfig_t`.
#[repr(C)]
pub struct Configuration {
    grid: Dim3,
    block: Dim3,
    shared: usize,
}

impl Configuration {
    /// # Safety
    /// `values` must point to each of the kernel's arguments.
    pub unsafe fn launch(&self, kernel: usize, values: *const *const c_void) -> c_int {
        // SAFETY: the host's code and the PTX come from one declaration, so they agree on the arguments' sizes.
        let value = |index, size| unsafe { std::slice::from_raw_parts(values.add(index).read().cast::<u8>(), size) };
        launch(kernel, Launch::new(self.grid.0, self.block.0, self.shared.try_into().unwrap_or(u32::MAX)), value);
        SUCCESS
    }
}

/// What nvcc puts around a fat binary.
#[repr(C)]
struct Wrapper {
    magic_and_version: u64,
    fatbin: *const u8,
}

/// Its pointers are into the library that registered it.
struct Function {
    fatbin: *const u8,
    name: *const c_char,
    /// Its number in the session, once it has been launched.
    kernel: Option<usize>,
}

struct Registry {
    /// By the address of the host's stub.
    functions: BTreeMap<usize, Function>,
    /// A module is over 10 MB of text, so only the latest is kept.
    latest: Option<(*const u8, Module)>,
}

// SAFETY: the pointers are to constant data, which any thread may read.
unsafe impl Send for Registry {}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> = Mutex::new(Registry { functions: BTreeMap::new(), latest: None });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local!(static CONFIGURATION: Cell<Launch> = const { Cell::new(Launch { grid: [0; 3], block: [0; 3], shared_bytes: 0 }) });

/// # Safety
/// `start` must be the start of a fat binary.
unsafe fn module_at(start: *const u8, arch: Arch) -> Result<Module> {
    // SAFETY: a fat binary is as long as its header says.
    let bytes = unsafe {
        let length = fatbin::length(std::slice::from_raw_parts(start, fatbin::HEADER))?;
        std::slice::from_raw_parts(start, length)
    };
    Module::parse(fatbin::ptx(bytes, arch)?)
}

impl Registry {
    /// Compiles the kernel if this is its first launch.
    fn kernel(&mut self, stub: usize) -> Option<usize> {
        let function = self.functions.get_mut(&stub)?;
        if function.kernel.is_none() {
            let arch = session().device.arch;
            let kept = self.latest.take().filter(|(start, _)| *start == function.fatbin);
            // SAFETY: the library that registered these is still loaded, since it is launching the kernel.
            let (module, name) = unsafe {
                (
                    kept.map_or_else(|| module_at(function.fatbin, arch), |(_, module)| Ok(module)),
                    text_at(function.name),
                )
            };
            let kernel = module.and_then(|module| self.latest.insert((function.fatbin, module)).1.kernel(&name));
            function.kernel = Some(session().add(kernel));
        }
        function.kernel
    }
}

/// The handle is the fat binary's own address.
#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(wrapper: &Wrapper) -> *const u8 {
    wrapper.fatbin
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFunction(fatbin: *const u8, stub: usize, _: *const c_char, name: *const c_char) {
    registry().functions.insert(stub, Function { fatbin, name, kernel: None });
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared: usize) -> c_int {
    CONFIGURATION.set(Launch::new(grid.0, block.0, shared.try_into().unwrap_or(u32::MAX)));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPopCallConfiguration(
    grid: &mut Dim3,
    block: &mut Dim3,
    shared: &mut usize,
    stream: &mut usize,
) -> c_int {
    let launch = CONFIGURATION.get();
    *grid = Dim3(launch.grid);
    *block = Dim3(launch.block);
    *shared = launch.shared_bytes as usize;
    *stream = 0;
    SUCCESS
}

/// A kernel's handle is its stub's address.
#[unsafe(no_mangle)]
extern "C" fn __cudaGetKernel(kernel: &mut usize, stub: usize) -> c_int {
    *kernel = stub;
    SUCCESS
}

/// # Safety
/// `values` must point to each of the kernel's arguments.
#[unsafe(no_mangle)]
unsafe extern "C" fn cudaLaunchKernelExC(how: &Configuration, stub: usize, values: *const *const c_void) -> c_int {
    let kernel = registry().kernel(stub).unwrap_or(usize::MAX);
    // SAFETY: as the caller promises.
    unsafe { how.launch(kernel, values) }
}

macro_rules! launchers {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            stub: usize,
            grid: Dim3,
            block: Dim3,
            values: *const *const c_void,
            shared: usize,
        ) -> c_int {
            // SAFETY: the host passes a pointer to each of the kernel's arguments.
            unsafe { cudaLaunchKernelExC(&Configuration { grid, block, shared }, stub, values) }
        }
    )*};
}
// Blocks that wait for each other are let in together anyway.
launchers!(__cudaLaunchKernel cudaLaunchKernel cudaLaunchCooperativeKernel);
