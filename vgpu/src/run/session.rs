//! A device with its kernels, for a host that makes several launches and wants one report of them all.

use super::{Device, Launch, Schedule};
use crate::{Arch, Coverage, Error, Fault, FaultKind, Kernel, Result};
use serde::Serialize;
use std::collections::BTreeSet;
use std::time::Instant;

/// A host that launches this many kernels in one call is in an endless loop.
const MOST_LAUNCHES: u64 = 1 << 17;

pub struct Session {
    pub device: Device,
    /// One that could not be compiled gives its error when it is launched.
    kernels: Vec<Result<Kernel>>,
    launched: BTreeSet<usize>,
    report: Report,
}

/// What has happened since a call began.
#[derive(Default, Serialize)]
pub struct Report {
    /// At most one of these two is set. As on a GPU, nothing runs after it.
    pub fault: Option<Fault>,
    pub unsupported: Option<String>,
    pub launches: u64,
    pub instructions: u64,
    pub seconds: f64,
    pub coverage: Coverage,
    /// `FILE:LINE` of the fault, or else of where the traced value was made.
    pub source: Option<String>,
    /// The traced value was not computed but read from memory.
    pub was_loaded: bool,
}

impl Session {
    pub fn new(arch: Arch) -> Session {
        Session { device: Device::new(arch), kernels: Vec::new(), launched: BTreeSet::new(), report: Report::default() }
    }

    /// Gives the kernel's number.
    pub fn add(&mut self, kernel: Result<Kernel>) -> usize {
        self.kernels.push(kernel);
        self.kernels.len() - 1
    }

    pub fn parameter_sizes(&self, kernel: usize) -> Vec<usize> {
        self.kernels.get(kernel).into_iter().flatten().flat_map(Kernel::parameter_sizes).collect()
    }

    pub fn begin_call(&mut self, schedule: u32, budget: u64, traces: bool) {
        self.device.schedule = Schedule(schedule);
        self.device.budget = budget;
        self.device.trace_non_finite(traces);
        self.report = Report::default();
    }

    /// Says whether all is still well.
    pub fn launch(&mut self, kernel: usize, launch: Launch, arguments: &[&[u8]]) -> bool {
        if self.report.fault.is_some() || self.report.unsupported.is_some() {
            return false;
        }
        let start = Instant::now();
        self.report.launches += 1;
        self.launched.insert(kernel);
        let executed = match self.kernels.get_mut(kernel) {
            _ if self.report.launches > MOST_LAUNCHES => {
                let message = format!("it launches over {MOST_LAUNCHES} kernels in one call");
                Err(Error::Fault(Fault { kind: FaultKind::Hang, message, source: None }))
            }
            Some(Ok(kernel)) => self.device.launch(kernel, launch, arguments),
            Some(Err(error)) => Err(error.clone()),
            None => Err(Error::Unsupported("a kernel that was not registered with it".to_string())),
        };
        self.report.seconds += start.elapsed().as_secs_f64();
        match &executed {
            Ok(instructions) => self.report.instructions += instructions,
            Err(error) => self.stop(error.clone()),
        }
        executed.is_ok()
    }

    /// For what the host itself does wrong, or asks for in vain. Nothing runs after it.
    pub fn stop(&mut self, error: Error) {
        match error {
            _ if self.report.fault.is_some() || self.report.unsupported.is_some() => {}
            Error::Fault(fault) => self.report.fault = Some(fault),
            // A compiler made this PTX, so it is the virtual GPU that falls short.
            Error::Malformed(what) => self.report.unsupported = Some(format!("the virtual GPU cannot read {what}")),
            lacking => self.report.unsupported = Some(lacking.to_string()),
        }
    }

    /// `traced` is the address of a value that is not finite, if the call was traced.
    pub fn end_call(&mut self, traced: Option<u64>) -> Report {
        for kernel in std::mem::take(&mut self.launched) {
            if let Some(Ok(kernel)) = self.kernels.get_mut(kernel) {
                kernel.collect_coverage(&mut self.report.coverage);
            }
        }
        // The host may have copied the value since a kernel stored it.
        let origin = traced.and_then(|address| self.device.origin(address).or_else(|| self.device.only_origin()));
        self.report.was_loaded = origin.is_some_and(|origin| origin.was_loaded);
        self.report.source = match &self.report.fault {
            Some(fault) => fault.source.clone(),
            None => origin.and_then(|origin| origin.source.clone()),
        };
        self.device.trace_non_finite(false);
        std::mem::take(&mut self.report)
    }
}
