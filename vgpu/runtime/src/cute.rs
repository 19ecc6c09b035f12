//! Stands in for the runtime library of the CuTe DSL, whose compiled host code calls only these functions.
//!
//! That code holds machine code, so Python says which PTX belongs to it: see `python/attnfuzz/virtual/cute_dsl.py`.
#![allow(non_snake_case)]

use crate::cudart::kernels::Configuration;
use crate::cudart::{SUCCESS, answer, device};
use crate::python::text_at;
use crate::session::session;
use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_void};
use vgpu::Module;

thread_local!(static PTX: RefCell<String> = RefCell::default());

/// Gives the PTX of the function that this thread is about to call for the first time.
#[unsafe(no_mangle)]
unsafe extern "C" fn vgpu_offer(ptx: *const c_char) {
    // SAFETY: ctypes passes bytes with a NUL after them.
    PTX.set(unsafe { text_at(ptx) });
}

#[unsafe(no_mangle)]
extern "C" fn _cudaLibraryLoadData(library: &mut usize, image: usize) -> c_int {
    *library = image;
    SUCCESS
}

/// A kernel's handle is its number plus one, so that it is never null.
#[unsafe(no_mangle)]
unsafe extern "C" fn _cudaLibraryGetKernel(handle: &mut usize, _library: usize, name: *const c_char) -> c_int {
    // SAFETY: the name is a C string in the host's code.
    let name = unsafe { text_at(name) };
    let kernel = Module::parse(PTX.with_borrow(String::clone).into()).and_then(|module| module.kernel(&name));
    *handle = session().add(kernel) + 1;
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _cudaLaunchKernelEx(how: &Configuration, handle: usize, values: *const *const c_void) -> c_int {
    // SAFETY: the host passes a pointer to each of the kernel's arguments.
    unsafe { how.launch(handle.wrapping_sub(1), values) }
}

#[unsafe(no_mangle)]
extern "C" fn cuda_dialect_init_library_once(
    state: &mut usize,
    init: extern "C" fn(&mut usize) -> c_int,
    load: extern "C" fn(&mut usize, c_int) -> c_int,
) -> c_int {
    match if *state == 0 { init(state) } else { return SUCCESS } {
        SUCCESS => load(state, 0),
        error => error,
    }
}

#[unsafe(no_mangle)]
extern "C" fn _cudaGetDevice(number: &mut c_int) -> c_int {
    device::cudaGetDevice(number)
}

#[unsafe(no_mangle)]
extern "C" fn _cudaDeviceGetAttribute(value: &mut u32, number: c_int) -> c_int {
    device::cudaDeviceGetAttribute(value, number)
}

/// It asks only for the static shared memory, and its kernels have none.
#[unsafe(no_mangle)]
extern "C" fn _cuKernelGetAttribute(value: &mut c_int) -> c_int {
    *value = 0;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn _cudaOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: &mut c_int,
    kernel: usize,
    threads: c_int,
    shared: usize,
) -> c_int {
    device::cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, kernel, threads, shared)
}

answer!(SUCCESS => _cudaSetDevice _cudaFuncSetAttribute _cudaKernelSetAttributeForDevice);
answer!(SUCCESS => cuda_dialect_unload_library_once);

#[unsafe(no_mangle)]
extern "C" fn cuda_dialect_get_error_name() -> *const c_char {
    c"an error of the virtual GPU".as_ptr()
}

/// The host's code gives up on a launch by itself when a kernel needs more shared memory than the card has.
macro_rules! refusals {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            session().stop(vgpu::Error::Unsupported("room for a kernel that its host refuses to launch".to_string()));
        }
    )*};
}
refusals!(CuteDSLRT_TVMFFISetRaisedCudaError CuteDSLRT_TVMFFISetRaisedCudaLaunchError);
