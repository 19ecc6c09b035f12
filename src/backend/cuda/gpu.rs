//! Runs a kernel file on the first visible GPU.
#![allow(unsafe_code)]

use super::host::{Machine, Trouble};
use super::params::Params;
use super::{KernelFile, Target, Toolkit};
use crate::backend::Device;
use crate::call::Call;
use crate::case::Dtype;
use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys::CUresult;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DeviceRepr, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use vgpu::Launch;

// SAFETY: `Params` is plain data with the layout of the struct that the kernels take.
unsafe impl DeviceRepr for Params {}

pub(super) struct Gpu {
    name: String,
    stream: Arc<CudaStream>,
    functions: BTreeMap<(Dtype, String), CudaFunction>,
    /// The current call's, by address.
    buffers: BTreeMap<u64, CudaSlice<u8>>,
}

impl Gpu {
    pub fn new(file: &KernelFile, toolkit: &Toolkit) -> Result<Gpu> {
        let context = CudaContext::new(0)?;
        let (major, minor) = context.compute_capability()?;
        let mut functions = BTreeMap::new();
        for dtype in file.dtypes() {
            let cubin = toolkit.compile(file, dtype, Target::Cubin(10 * major + minor))?;
            let module = context.load_module(Ptx::from_binary(cubin)).with_context(|| {
                format!("the driver refuses what {} compiled; use an NVRTC of the driver's CUDA version, or --device virtual", toolkit.nvrtc.display())
            })?;
            for kernel in file.entries() {
                ensure!(!kernel.contains('\0'), "a kernel's name holds a NUL byte");
                let function = module.load_function(kernel).with_context(|| file.lacks(kernel))?;
                functions.insert((dtype, kernel.to_string()), function);
            }
        }
        Ok(Gpu { name: context.name()?, stream: context.default_stream(), functions, buffers: BTreeMap::new() })
    }

    fn keep(&mut self, memory: CudaSlice<u8>) -> u64 {
        let address = memory.device_ptr(&self.stream).0;
        self.buffers.insert(address, memory);
        address
    }
}

impl Machine for Gpu {
    const CANARY: usize = 256;

    fn device(&self) -> Device {
        Device::Hardware(self.name.clone())
    }

    fn begin_call(&mut self, _: &Call) {
        self.buffers.clear();
    }

    fn upload(&mut self, _: &str, bytes: Vec<u8>) -> Result<u64> {
        Ok(self.keep(self.stream.clone_htod(&bytes)?))
    }

    fn upload_apart(&mut self, _: &str, slabs: std::slice::Chunks<u8>, pitch: usize) -> Result<u64> {
        let length = pitch * (slabs.len() - 1) + slabs.clone().next().map_or(0, <[u8]>::len);
        let mut memory = match self.stream.alloc_zeros::<u8>(length) {
            Err(error) if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY => bail!(Trouble::NoRoom),
            memory => memory?,
        };
        for (index, slab) in slabs.enumerate() {
            self.stream.memcpy_htod(slab, &mut memory.slice_mut(index * pitch..index * pitch + slab.len()))?;
        }
        Ok(self.keep(memory))
    }

    fn download(&self, address: u64) -> Result<Cow<'_, [u8]>> {
        let bytes = self.stream.clone_dtoh(self.buffers.get(&address).context("nothing was uploaded there")?)?;
        self.stream.synchronize()?;
        Ok(Cow::Owned(bytes))
    }

    fn launch(&mut self, dtype: Dtype, kernel: &str, launch: Launch, params: &Params) -> Result<()> {
        let function = self.functions.get(&(dtype, kernel.to_string()));
        let function = function.with_context(|| format!("the file was not built for {dtype}"))?;
        let (grid_dim, block_dim) = (launch.grid.into(), launch.block.into());
        let config = LaunchConfig { grid_dim, block_dim, shared_mem_bytes: launch.shared_bytes };
        // SAFETY: every kernel takes one `Params`, whose pointers lie in buffers that outlive the wait below.
        unsafe { self.stream.launch_builder(function).arg(params).launch(config)? };
        self.stream.synchronize().map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_ILLEGAL_ADDRESS => Trouble::IllegalAddress(error.to_string()).into(),
            _ => error.into(),
        })
    }
}
