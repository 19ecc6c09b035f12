//! Compiles a kernel file with NVRTC and runs it on the first visible GPU.
#![allow(unsafe_code)]

use super::KernelFile;
use super::host::{Machine, NO_ROOM};
use super::params::{Launch, Params};
use crate::backend::Device;
use crate::case::Dtype;
use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DeviceRepr, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::{Ptx, result as nvrtc, sys};
use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::Arc;

const NO_NVRTC: &str = "NVRTC was not found: install the CUDA toolkit or `pip install nvidia-cuda-nvrtc`, and put its lib folder in LD_LIBRARY_PATH";

// SAFETY: `Params` is plain data with the layout of the struct that the kernels take.
unsafe impl DeviceRepr for Params {}

/// cudarc panics on a missing library, so these two are asked before anything else.
pub fn has_driver() -> bool {
    // SAFETY: this only tries to load the driver's library.
    unsafe { cudarc::driver::sys::is_culib_present() && CudaContext::device_count().is_ok_and(|count| count > 0) }
}

fn has_nvrtc() -> bool {
    // SAFETY: this only tries to load NVRTC's library.
    unsafe { sys::is_culib_present() }
}

/// Why kernels will not run on a GPU here, if they will not.
pub fn why_emulated() -> Option<&'static str> {
    if std::env::var_os("ATTNFUZZ_EMULATE").is_some_and(|value| value == "1") {
        Some("ATTNFUZZ_EMULATE is 1")
    } else if !has_driver() {
        Some("there is no NVIDIA GPU")
    } else {
        (!has_nvrtc()).then_some(NO_NVRTC)
    }
}

/// Machine code for one architecture, such as 90. Needs NVRTC but no GPU.
///
/// PTX would not do: a driver refuses PTX from a newer NVRTC than itself.
pub fn compile_cubin(file: &KernelFile, dtype: Dtype, architecture: i32) -> Result<Vec<u8>> {
    ensure!(has_nvrtc(), NO_NVRTC);
    let source = CString::new(file.source(dtype, "")).context("the source holds a NUL byte")?;
    let program = nvrtc::create_program(&source, None)?;
    let options = [format!("--gpu-architecture=sm_{architecture}"), "--std=c++17".to_string()];
    // SAFETY: `program` and its source live until it is destroyed below, and the buffer has the size that NVRTC asks for.
    unsafe {
        let compiled = nvrtc::compile_program(program, &options).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        let log = nvrtc::get_program_log(program).unwrap_or_default();
        nvrtc::destroy_program(program)?;
        match compiled {
            Ok(cubin) => Ok(cubin),
            Err(error) => bail!(
                "NVRTC failed on {} ({error}):\n{}",
                file.name,
                String::from_utf8_lossy(bytemuck::cast_slice(&log)).trim_end_matches('\0')
            ),
        }
    }
}

pub(super) struct Gpu {
    name: String,
    stream: Arc<CudaStream>,
    functions: BTreeMap<(Dtype, String), CudaFunction>,
    slots: BTreeMap<usize, CudaSlice<u8>>,
}

impl Gpu {
    pub fn new(file: &KernelFile) -> Result<Gpu> {
        let context = CudaContext::new(0)?;
        let (major, minor) = context.compute_capability()?;
        let mut functions = BTreeMap::new();
        for dtype in file.dtypes() {
            let module = context.load_module(Ptx::from_binary(compile_cubin(file, dtype, 10 * major + minor)?))?;
            for kernel in file.kernels.iter().map(String::as_str).chain(["plan"]) {
                ensure!(!kernel.contains('\0'), "a kernel's name holds a NUL byte");
                let missing = || format!("{} has no `extern \"C\" __global__ void {kernel}(Params)`", file.name);
                functions.insert((dtype, kernel.to_string()), module.load_function(kernel).with_context(missing)?);
            }
        }
        Ok(Gpu { name: context.name()?, stream: context.default_stream(), functions, slots: BTreeMap::new() })
    }
}

impl Machine for Gpu {
    const GUARDED: bool = false;

    fn device(&self) -> Device {
        Device::Hardware(self.name.clone())
    }

    fn upload(&mut self, slot: usize, bytes: &[u8]) -> Result<u64> {
        let memory = self.stream.clone_htod(bytes)?;
        let address = memory.device_ptr(&self.stream).0;
        self.slots.insert(slot, memory);
        Ok(address)
    }

    fn upload_apart(&mut self, slot: usize, slabs: std::slice::Chunks<u8>, pitch: usize) -> Result<u64> {
        self.slots.retain(|_, memory| memory.len() < 1 << 31);
        let length = pitch * (slabs.len() - 1) + slabs.clone().next().map_or(0, <[u8]>::len);
        let mut memory = match self.stream.alloc_zeros::<u8>(length) {
            Err(error) if error.0 == cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => bail!(NO_ROOM),
            memory => memory?,
        };
        for (index, slab) in slabs.enumerate() {
            self.stream.memcpy_htod(slab, &mut memory.slice_mut(index * pitch..index * pitch + slab.len()))?;
        }
        let address = memory.device_ptr(&self.stream).0;
        self.slots.insert(slot, memory);
        Ok(address)
    }

    fn download(&mut self, slot: usize) -> Result<Vec<u8>> {
        let bytes = self.stream.clone_dtoh(self.slots.get(&slot).context("nothing was uploaded to this slot")?)?;
        self.stream.synchronize()?;
        Ok(bytes)
    }

    fn launch(&mut self, dtype: Dtype, kernel: &str, launch: &Launch, params: &Params) -> Result<()> {
        let function = self
            .functions
            .get(&(dtype, kernel.to_string()))
            .with_context(|| format!("the file was not built for {dtype}"))?;
        let config = LaunchConfig {
            grid_dim: launch.grid.into(),
            block_dim: launch.block.into(),
            shared_mem_bytes: launch.shared_bytes,
        };
        // SAFETY: every kernel takes one `Params`, whose pointers lie in slots that outlive the wait below.
        unsafe { self.stream.launch_builder(function).arg(params).launch(config)? };
        Ok(self.stream.synchronize()?)
    }
}
