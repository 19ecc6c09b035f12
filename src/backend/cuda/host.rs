//! The host side of a kernel file, the same for a GPU and the emulator: it
//! places buffers between canaries, launches, and looks at what was touched.

use super::KernelFile;
use super::params::{Launch, Params, Plan, View};
use crate::backend::isolated::{OUTSIDE_BUFFERS, modified};
use crate::backend::{Backend, Description, Device, Kind, Outcome, Returned};
use crate::case::{Array, Call, Dtype, Element, Input, Part, ROW};
use anyhow::Result;

/// Every byte of it is NaN in each float format. Fills outputs, workspaces and canaries.
const POISON: u8 = 0xff;
const CANARY: usize = 256;
pub(super) const NO_ROOM: &str = "there is no room for offsets past 2^31 elements";
const MAX_WORKSPACE_FLOATS: i64 = 1 << 31;

/// Something that runs the kernels of one file.
pub(super) trait Machine: Send {
    /// Reading past a buffer's end faults, so an input needs no canary after it.
    const GUARDED: bool;

    fn device(&self) -> Device;
    /// Copies bytes, a multiple of 16, into a numbered slot and returns their address there.
    fn upload(&mut self, slot: usize, bytes: &[u8]) -> Result<u64>;
    /// Like `upload`, with the slabs placed `pitch` bytes apart. Nothing is downloaded from such a slot.
    fn upload_apart(&mut self, slot: usize, slabs: std::slice::Chunks<u8>, pitch: usize) -> Result<u64>;

    fn download(&mut self, slot: usize) -> Result<Vec<u8>>;
    fn launch(&mut self, dtype: Dtype, kernel: &str, launch: &Launch, params: &Params) -> Result<()>;
}

pub(super) struct Host<M> {
    machine: M,
    kernels: Vec<String>,
    description: Description,
}

impl<M: Machine> Host<M> {
    pub fn new(machine: M, file: &KernelFile) -> Result<Self> {
        let mut declarations = file.declarations.clone();
        declarations
            .iter_mut()
            .for_each(|(_, declaration)| declaration.accelerator = machine.device() != Device::Emulated);
        let description = Description::new(&declarations, machine.device())?;
        Ok(Host { machine, kernels: file.kernels.clone(), description })
    }
}

impl<M: Machine> Backend for Host<M> {
    fn description(&self) -> &Description {
        &self.description
    }

    fn run(&mut self, call: &Call) -> Result<Outcome> {
        let outcome = Session { machine: &mut self.machine, buffers: Vec::new() }.run(call, &self.kernels);
        Ok(outcome.unwrap_or_else(|error| {
            if error.to_string() == NO_ROOM {
                return Outcome::Unsupported(NO_ROOM.to_string());
            }
            let message = format!("{error:#}");
            let is_outside = message == OUTSIDE_BUFFERS || message.contains("ILLEGAL_ADDRESS");
            Outcome::faulted(if is_outside { Kind::OutOfBounds } else { Kind::Error }, message)
        }))
    }
}

enum Buffer {
    /// With the whole slot as it was uploaded.
    Input(String, Vec<u8>),
    Far,
    /// A result, or the workspace, and its length in bytes.
    Output(Option<Part>, usize),
}

/// The buffers of one call. Each one's slot is its position here.
struct Session<'a, M> {
    machine: &'a mut M,
    buffers: Vec<Buffer>,
}

impl<M: Machine> Session<'_, M> {
    fn input(&mut self, name: &str, bytes: &[u8]) -> Result<u64> {
        let mut slot = vec![POISON; CANARY + bytes.len().next_multiple_of(16) + if M::GUARDED { 0 } else { CANARY }];
        slot[CANARY..][..bytes.len()].copy_from_slice(bytes);
        let address = self.machine.upload(self.buffers.len(), &slot)?;
        self.buffers.push(Buffer::Input(name.to_string(), slot));
        Ok(address + CANARY as u64)
    }

    fn tensor(&mut self, name: Input, array: &Array) -> Result<u64> {
        let Some(far) = array.far else { return self.input(&name.to_string(), &array.bytes) };
        let size = array.element.size();
        let slabs = array.bytes.chunks(array.strides[far.axis] * size);
        let address = self.machine.upload_apart(self.buffers.len(), slabs, far.stride * size)?;
        self.buffers.push(Buffer::Far);
        Ok(address)
    }

    fn output(&mut self, part: Option<Part>, length: usize) -> Result<u64> {
        // A long canary lets a stray row be reported without a crash.
        let poisoned = vec![POISON; CANARY + length.next_multiple_of(16) + 16 * CANARY];
        let address = self.machine.upload(self.buffers.len(), &poisoned)?;
        self.buffers.push(Buffer::Output(part, length));
        Ok(address + CANARY as u64)
    }

    fn params(&mut self, call: &Call) -> Result<Params> {
        let (shape, options) = (call.shape, &call.options);
        let view = |address: u64, array: &Array| View {
            data: address + (array.offset * array.element.size()) as u64,
            strides: array.given_strides().map(|stride| stride as i64),
        };
        // The inputs take the first slots, in order.
        let (mut inputs, mut results) = ([View::default(); 8], [View::default(); 5]);
        for (&name, array) in &call.inputs {
            inputs[name as usize] = view(self.tensor(name, array)?, array);
        }
        for (&part, array) in &call.results {
            results[part as usize] =
                view(self.output(Some(part), array.dims.iter().product::<usize>() * array.element.size())?, array);
        }
        let ([q, k, v, mask, mut bias, alibi_slopes, sinks, d_out], [out, lse, dv, dq, dk]) = (inputs, results);
        let given_bias = call.inputs.get(&Input::Bias);
        for axis in (0..4).filter(|&axis| given_bias.is_some_and(|bias| bias.dims[axis] == 1)) {
            bias.strides[axis] = 0;
        }
        let mut integers = |name, values: &[i32]| self.input(name, bytemuck::cast_slice(values));
        let side = |side: Option<i64>| side.unwrap_or(-1) as i32;
        Ok(Params {
            q,
            k,
            v,
            out,
            bias,
            d_out,
            dq,
            dk,
            dv,
            lse,
            mask: mask.data,
            alibi_slopes: alibi_slopes.data,
            sinks: sinks.data,
            bias_is_f32: given_bias.is_some_and(|bias| bias.element == Element::F32).into(),
            q_offset: integers("q_offset", &options.q_offset)?,
            kv_start: integers("kv_start", &options.kv_start)?,
            kv_end: integers("kv_end", &options.kv_end)?,
            cu_seqlens_q: integers("cu_seqlens_q", &options.cu_seqlens_q)?,
            cu_seqlens_k: integers("cu_seqlens_k", &options.cu_seqlens_k)?,
            block_table: integers("block_table", &options.block_table.concat())?,
            batch: shape.batch as i32,
            q_heads: shape.q_heads as i32,
            kv_heads: shape.kv_heads as i32,
            q_len: shape.q_len as i32,
            kv_len: shape.kv_len as i32,
            head_dim: shape.head_dim as i32,
            value_dim: shape.value_dim as i32,
            causal: options.causal.into(),
            window_left: side(options.window.left),
            window_right: side(options.window.right),
            packed_q: (call.q().axes.len() == 3).into(),
            packed_kv: (call.k().axes.len() == 3).into(),
            page_size: if options.block_table.is_empty() { 0 } else { call.k().dims[ROW] as i32 },
            pages_per_sequence: options.block_table.first().map_or(0, Vec::len) as i32,
            scale: options.scale.unwrap_or(f64::NAN) as f32,
            softcap: options.softcap.unwrap_or(0.0) as f32,
            ..Params::default()
        })
    }

    fn run(mut self, call: &Call, kernels: &[String]) -> Result<Outcome> {
        let dtype =
            Dtype::ALL.into_iter().find(|&dtype| Element::from(dtype) == call.q().element).unwrap_or(Dtype::F32);
        let mut params = self.params(call)?;
        let plan_slot = self.buffers.len();
        params.plan = self.machine.upload(plan_slot, &[0; size_of::<Plan>().next_multiple_of(16)])?;
        self.machine.launch(dtype, "plan", &Launch::ONE_THREAD, &params)?;
        let plan: Plan = bytemuck::pod_read_unaligned(&self.machine.download(plan_slot)?[..size_of::<Plan>()]);
        if !(0..=MAX_WORKSPACE_FLOATS).contains(&plan.workspace_floats) {
            return Ok(Outcome::Unsupported("its workspace would be over 8 GiB".to_string()));
        }
        // The plan has been read, so the workspace takes over its slot.
        (params.plan, params.workspace) = (0, self.output(None, plan.workspace_floats as usize * 4)?);
        for (kernel, launch) in kernels.iter().zip(&plan.launches).filter(|(_, launch)| **launch != Launch::default()) {
            if let Some(violation) = launch.violation() {
                return Ok(Outcome::faulted(Kind::Error, format!("`{kernel}` is launched with {violation}")));
            }
            self.machine.launch(dtype, kernel, launch, &params)?;
        }
        self.collect(call)
    }

    fn collect(self, call: &Call) -> Result<Outcome> {
        let mut returned = Vec::new();
        for (slot, buffer) in self.buffers.iter().enumerate() {
            match buffer {
                Buffer::Far => {}
                Buffer::Input(name, original) => {
                    let bytes = self.machine.download(slot)?;
                    if *original != bytes {
                        let byte = original.iter().zip(&bytes).position(|(a, b)| a != b).unwrap_or(0);
                        return Ok(if slot < call.inputs.len() {
                            modified(call, slot, byte as i64 - CANARY as i64)
                        } else {
                            Outcome::faulted(Kind::InputModified, format!("it changed its input {name}"))
                        });
                    }
                }
                &Buffer::Output(part, length) => {
                    let bytes = self.machine.download(slot)?;
                    let (before, (inside, after)) = (&bytes[..CANARY], bytes[CANARY..].split_at(length));
                    if before.iter().chain(after).fold(POISON, |all, byte| all & byte) != POISON {
                        let name = part.map_or("the workspace".to_string(), |part| part.to_string());
                        return Ok(Outcome::faulted(Kind::OutOfBounds, format!("it wrote to memory beside {name}")));
                    }
                    returned.extend(part.map(|part| Returned::new(call, part, inside.to_vec())));
                }
            }
        }
        Ok(Outcome::Finished(returned))
    }
}
