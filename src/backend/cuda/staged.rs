//! What a kernel file is given for one call, written down for an exported program.

use super::host::{self, Machine};
use super::params::{Params, VIEWS};
use crate::backend::Device;
use crate::call::Call;
use crate::case::Dtype;
use anyhow::{Result, bail};
use itertools::Itertools;
use serde_json::Value;
use std::borrow::Cow;

/// Buffer `n` starts at the address `(n + 1) << SLOT_BITS`, which no size or stride reaches.
const SLOT_BITS: u32 = 48;

pub struct StagedBuffer {
    pub name: String,
    pub bytes: Vec<u8>,
    /// If it is spread out: the bytes in a slab, and from the start of one slab to the next.
    pub slabs: Option<[usize; 2]>,
}

#[derive(Default)]
pub struct Staged {
    pub buffers: Vec<StagedBuffer>,
    /// Each field of `Params` that is not zero, with its value in C++.
    pub fields: Vec<(String, String)>,
}

impl Staged {
    pub fn new(call: &Call) -> Result<Staged> {
        let mut staged = Staged::default();
        let params = host::upload(&mut staged, call)?;
        let mut fields = Vec::new();
        for (name, view) in VIEWS.iter().zip(params.views) {
            fields.push((format!("{name}.data"), Value::from(view.data)));
            let strides = ["batch", "head", "row", "column"].iter().zip(view.strides);
            fields.extend(strides.map(|(axis, stride)| (format!("{name}.{axis}"), stride.into())));
        }
        fields.extend(serde_json::to_value(params)?.as_object().cloned().into_iter().flatten());
        let fields = fields.into_iter().filter(|(_, value)| value.as_f64() != Some(0.0));
        staged.fields = fields.map(|(name, value)| (name, staged.expression(&value))).collect();
        Ok(staged)
    }

    fn expression(&self, value: &Value) -> String {
        match value.as_u64().map(|number| ((number >> SLOT_BITS) as usize, number % (1 << SLOT_BITS))) {
            Some((slot @ 1.., offset)) => format!("on_gpu.{} + {offset}", self.buffers[slot - 1].name),
            // JSON has no NaN.
            _ if value.is_null() => "NAN".to_string(),
            _ => value.to_string(),
        }
    }

    fn keep(&mut self, name: &str, bytes: Vec<u8>, slabs: Option<[usize; 2]>) -> Result<u64> {
        self.buffers.push(StagedBuffer { name: name.to_string(), bytes, slabs });
        Ok((self.buffers.len() as u64) << SLOT_BITS)
    }
}

impl Machine for Staged {
    const CANARY: usize = 0;

    fn device(&self) -> Device {
        Device::Cpu
    }

    fn begin_call(&mut self, _: &Call) {}

    fn upload(&mut self, name: &str, bytes: Vec<u8>) -> Result<u64> {
        self.keep(name, bytes, None)
    }

    fn upload_apart(&mut self, name: &str, slabs: std::slice::Chunks<u8>, pitch: usize) -> Result<u64> {
        let slabs = slabs.collect_vec();
        self.keep(name, slabs.concat(), slabs.first().map(|slab| [slab.len(), pitch]))
    }

    fn download(&self, _: u64) -> Result<Cow<'_, [u8]>> {
        bail!("a staged call has no results")
    }

    fn launch(&mut self, _: Dtype, _: &str, _: vgpu::Launch, _: &Params) -> Result<()> {
        bail!("a staged call is not run")
    }
}
