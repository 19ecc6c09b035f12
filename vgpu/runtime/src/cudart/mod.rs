//! Stands in for the CUDA runtime, as far as the code that nvcc generates and the libraries' host code need it.
//!
//! A launch or a copy that fails still succeeds here. It is reported when the back end's call ends.
#![allow(non_snake_case)]

pub mod device;
pub mod kernels;
mod memory;

use std::ffi::c_int;

pub const SUCCESS: c_int = 0;
const INVALID_VALUE: c_int = 1;
const NO_DEVICE: c_int = 100;
const NOT_SUPPORTED: c_int = 801;

/// Functions that only give a status. They ignore their arguments, which C's calling convention allows.
macro_rules! answer {
    ($status:expr => $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> std::ffi::c_int {
            $status
        }
    )*};
}
pub(crate) use answer;

answer!(SUCCESS => __cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaRegisterVar __cudaRegisterManagedVar);
answer!(SUCCESS => cudaFuncSetAttribute cudaGetLastError cudaPeekAtLastError cudaSetDevice);
// Each launch has ended when it returns.
answer!(SUCCESS => cudaDeviceSynchronize cudaStreamSynchronize cudaStreamDestroy);
// The real runtime asks this of the driver, and then gives up quietly.
answer!(NO_DEVICE => cuInit);
// llama.cpp is linked against these, and does without them.
answer!(NOT_SUPPORTED => cuMemAddressFree cuMemAddressReserve cuMemCreate cuMemGetAllocationGranularity cuMemMap);
answer!(NOT_SUPPORTED => cuMemRelease cuMemSetAccess cuMemUnmap cuGetErrorString);

#[unsafe(no_mangle)]
extern "C" fn cudaStreamCreateWithFlags(stream: &mut usize) -> c_int {
    *stream = 1;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamIsCapturing(_stream: usize, status: &mut c_int) -> c_int {
    *status = 0;
    SUCCESS
}
