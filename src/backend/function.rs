//! A Rust closure as a back end.

use super::{Backend, Description, Device, Kind, Outcome, Returned};
use crate::call::Call;
use crate::case::Part;
use crate::limits::Declaration;
use anyhow::Result;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs in the calling process. A panic is a finding; a crash or a hang is not caught.
pub struct RustFunction<F> {
    description: Description,
    function: F,
}

impl<F: FnMut(&Call, &mut [f32]) + Send> RustFunction<F> {
    /// `function` fills the output, which starts as NaN and is indexed by `call.out().position`.
    /// For the log-sum-exp or gradients, implement [`Backend`] itself.
    pub fn new(declaration: Declaration, function: F) -> Result<Self> {
        Ok(RustFunction { description: Description::new(&[("main".to_string(), declaration)], Device::Cpu)?, function })
    }
}

impl<F: FnMut(&Call, &mut [f32]) + Send> Backend for RustFunction<F> {
    fn description(&self) -> &Description {
        &self.description
    }

    fn run(&mut self, call: &Call) -> Result<Outcome> {
        let mut out = vec![f32::NAN; call.out().length];
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (self.function)(call, &mut out))) {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            return Ok(Outcome::faulted(Kind::Error, format!("panic: {}", message.unwrap_or("no message"))));
        }
        let mut bytes = Vec::new();
        call.out().element.encode(&out, &mut bytes);
        Ok(Outcome::Finished(vec![Returned::new(call, Part::Out, bytes)]))
    }
}
