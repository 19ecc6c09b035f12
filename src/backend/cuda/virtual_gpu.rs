//! Runs a kernel file's PTX on the virtual GPU.

use super::host::{Machine, Trouble};
use super::params::Params;
use super::{KernelFile, Target, Toolkit};
use crate::backend::{Device, Explored, Inside, Kind, Outcome, Site};
use crate::call::Call;
use crate::case::Dtype;
use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;
use vgpu::{Arch, FaultKind, Launch, Module, Session};

pub(super) struct VirtualMachine {
    session: Session,
    kernels: BTreeMap<(Dtype, String), usize>,
    /// The addresses of the current call's buffers.
    buffers: Vec<u64>,
    inside: Inside,
}

impl VirtualMachine {
    pub fn new(file: &KernelFile, arch: Arch, python: &Path) -> Result<VirtualMachine> {
        let toolkit = std::sync::LazyLock::new(|| Toolkit::find(python).map_err(|error| format!("{error:#}")));
        let load = |dtype: Dtype| {
            let compiled = || toolkit.as_ref().map_err(|why| anyhow!("{why}"))?.compile(file, dtype, Target::Ptx(arch));
            let ptx = file.embedded_ptx(dtype).map_or_else(compiled, Ok)?;
            let module = Module::parse(ptx).with_context(|| format!("the virtual GPU cannot read {}", file.name))?;
            let compile = |name: &str| {
                ensure!(module.entries().any(|entry| entry == name), file.lacks(name));
                Ok(((dtype, name.to_string()), module.kernel(name)))
            };
            file.entries().map(compile).collect::<Result<Vec<_>>>()
        };
        let compiled = file.dtypes().into_par_iter().map(load).collect::<Result<Vec<_>>>()?;
        let mut session = Session::new(arch);
        session.device.division_by_zero_fails = true;
        let kernels = compiled.into_iter().flatten().map(|(key, kernel)| (key, session.add(kernel))).collect();
        Ok(VirtualMachine { session, kernels, buffers: Vec::new(), inside: Inside::default() })
    }

    fn allocate(&mut self, name: &str, buffer: impl std::ops::DerefMut<Target = [u8]> + Send + 'static) -> u64 {
        let address = self.session.device.memory.allocate(name, buffer);
        self.buffers.push(address);
        address
    }
}

impl Machine for VirtualMachine {
    const CANARY: usize = 0;

    fn device(&self) -> Device {
        Device::Virtual(self.session.device.arch)
    }

    fn begin_call(&mut self, call: &Call) {
        self.buffers.drain(..).for_each(|address| self.session.device.memory.free(address));
        self.session.begin_call(call.execution.schedule, call.budget, call.traced.is_some());
    }

    fn upload(&mut self, name: &str, bytes: Vec<u8>) -> Result<u64> {
        Ok(self.allocate(name, bytes))
    }

    fn upload_apart(&mut self, name: &str, slabs: std::slice::Chunks<u8>, pitch: usize) -> Result<u64> {
        let length = pitch * (slabs.len() - 1) + slabs.clone().last().map_or(0, <[u8]>::len);
        let mut map = memmap2::MmapOptions::new().len(length).no_reserve_swap().map_anon().context(Trouble::NoRoom)?;
        // A huge page for each slab would cost gigabytes. A system that has none refuses the advice.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::NoHugePage);
        slabs.enumerate().for_each(|(index, slab)| map[index * pitch..][..slab.len()].copy_from_slice(slab));
        Ok(self.allocate(name, map))
    }

    fn download(&self, address: u64) -> Result<Cow<'_, [u8]>> {
        self.session.device.memory.contents(address).map(Cow::Borrowed).context("nothing was uploaded there")
    }

    fn launch(&mut self, dtype: Dtype, kernel: &str, launch: Launch, params: &Params) -> Result<()> {
        let kernel = self.kernels.get(&(dtype, kernel.to_string())).context("the file was not built for this dtype")?;
        ensure!(self.session.launch(*kernel, launch, &[bytemuck::bytes_of(params)]), "the call's report says why");
        Ok(())
    }

    fn end_call(&mut self, traced: Option<u64>) -> Option<Outcome> {
        let report = self.session.end_call(traced);
        let (lines, instructions, seconds) = (report.coverage.lines, report.instructions, report.seconds);
        self.inside.update(Inside {
            explored: Explored { lines, instructions, seconds, ..Explored::default() },
            edges: report.coverage.edges,
            site: Site { source: report.source, configuration: None },
            was_loaded: report.was_loaded,
        });
        let faulted = report.fault.map(|fault| match fault.kind {
            FaultKind::OutOfBounds => Outcome::faulted(Kind::OutOfBounds, fault.message),
            FaultKind::Hang => Outcome::faulted(Kind::Hang, fault.message),
            FaultKind::Error => Outcome::faulted(Kind::Error, fault.message),
        });
        faulted.or(report.unsupported.map(Outcome::Unsupported))
    }

    fn inside(&mut self) -> Option<&mut Inside> {
        Some(&mut self.inside)
    }
}
