//! The host side of a kernel file, the same for a real GPU and the virtual one: it
//! places buffers, launches, and looks at what was touched.

use super::KernelFile;
use super::params::{self, Params, Plan, View};
use crate::backend::isolated::modified;
use crate::backend::{Backend, Description, Device, Inside, Kind, Outcome, Returned};
use crate::call::{Array, Call, Encoding};
use crate::case::{Dtype, Part, ROW};
use crate::options::Input;
use anyhow::{Result, ensure};
use std::borrow::Cow;
use std::collections::BTreeMap;
use vgpu::Launch;

/// Every byte of it is NaN in each float format. Fills outputs, workspaces and canaries.
const POISON: u8 = 0xff;
const MAX_WORKSPACE_FLOATS: i64 = 1 << 31;
/// What CUDA allows a kernel that has not asked for more.
const MAX_SHARED_BYTES: u32 = 48 << 10;

/// The errors of a [`Machine`] that are not simply a kernel's failure.
#[derive(Debug, thiserror::Error)]
pub(super) enum Trouble {
    #[error("there is no room for offsets past 2^31 elements")]
    NoRoom,
    #[error("{0}")]
    IllegalAddress(String),
}

/// Something that runs the kernels of one file.
pub(super) trait Machine: Send {
    /// The bytes of poison around each buffer. A machine that checks every access needs none.
    const CANARY: usize;

    fn device(&self) -> Device;
    /// Frees the last call's buffers.
    fn begin_call(&mut self, call: &Call);
    /// Gives the buffer's address on the device.
    fn upload(&mut self, name: &str, bytes: Vec<u8>) -> Result<u64>;
    /// Like `upload`, with the slabs placed `pitch` bytes apart. Such a buffer is never downloaded.
    fn upload_apart(&mut self, name: &str, slabs: std::slice::Chunks<u8>, pitch: usize) -> Result<u64>;
    fn download(&self, address: u64) -> Result<Cow<'_, [u8]>>;
    fn launch(&mut self, dtype: Dtype, kernel: &str, launch: Launch, params: &Params) -> Result<()>;

    /// An outcome that the machine itself has seen, which overrules the host's. `traced` is [`Call::traced`]'s address.
    fn end_call(&mut self, _traced: Option<u64>) -> Option<Outcome> {
        None
    }

    fn inside(&mut self) -> Option<&mut Inside> {
        None
    }
}

pub(super) struct Host<M> {
    machine: M,
    kernels: Vec<String>,
    description: Description,
    has_erred: bool,
}

impl<M: Machine> Host<M> {
    pub fn new(machine: M, file: &KernelFile) -> Result<Self> {
        let (mut declarations, is_virtual) = (file.declarations.clone(), machine.device().is_virtual());
        for (_, declaration) in &mut declarations {
            ensure!(declaration.parameters.is_empty(), "`parameters` reach only Python and Rust functions");
            (declaration.accelerator, declaration.scheduled) = (!is_virtual, is_virtual);
        }
        let mut description = Description::new(&declarations, machine.device())?;
        description.code.own = file.digest();
        Ok(Host { machine, kernels: file.kernels.clone(), description, has_erred: false })
    }
}

impl<M: Machine> Backend for Host<M> {
    fn description(&self) -> &Description {
        &self.description
    }

    fn run(&mut self, call: &Call) -> Result<Outcome> {
        self.machine.begin_call(call);
        let mut session = Session { machine: &mut self.machine, buffers: Vec::new() };
        let outcome = session.run(call, &self.kernels);
        self.has_erred = outcome.as_ref().is_err_and(|error| !matches!(error.downcast_ref(), Some(Trouble::NoRoom)));
        let outcome = outcome.unwrap_or_else(|error| match error.downcast_ref() {
            Some(trouble @ Trouble::NoRoom) => Outcome::Unsupported(trouble.to_string()),
            Some(Trouble::IllegalAddress(_)) => Outcome::faulted(Kind::OutOfBounds, format!("{error:#}")),
            None => Outcome::faulted(Kind::Error, format!("{error:#}")),
        });
        let traced = session.traced_address(call);
        Ok(self.machine.end_call(traced).unwrap_or(outcome))
    }

    /// A CUDA error stays with its process, but a write to a canary does no harm.
    fn is_spoiled(&self) -> bool {
        self.has_erred && !self.description.device.is_virtual()
    }

    fn inside(&mut self) -> Option<&mut Inside> {
        self.machine.inside()
    }
}

/// Uploads a call's buffers, and launches nothing.
pub(super) fn upload(machine: &mut impl Machine, call: &Call) -> Result<Params> {
    Session { machine, buffers: Vec::new() }.params(call)
}

enum Buffer {
    /// With all its bytes as they were uploaded.
    Input(String, Vec<u8>),
    Far,
    /// A result, or the workspace, and its length in bytes.
    Output(Option<Part>, usize),
}

fn output_name(part: Option<Part>) -> String {
    part.map_or("the workspace".to_string(), |part| part.to_string())
}

/// The buffers of one call, with their addresses.
struct Session<'a, M> {
    machine: &'a mut M,
    buffers: Vec<(u64, Buffer)>,
}

impl<M: Machine> Session<'_, M> {
    fn input(&mut self, name: &str, bytes: &[u8]) -> Result<u64> {
        let canary = vec![POISON; M::CANARY];
        let whole = [&canary, bytes, &canary].concat();
        let address = self.machine.upload(name, whole.clone())?;
        self.buffers.push((address, Buffer::Input(name.to_string(), whole)));
        Ok(address + M::CANARY as u64)
    }

    fn tensor(&mut self, name: Input, array: &Array) -> Result<u64> {
        let Some(far) = array.far else { return self.input(&name.to_string(), &array.bytes) };
        let size = array.element.size();
        let slabs = array.bytes.chunks(array.strides[far.axis] * size);
        let address = self.machine.upload_apart(&name.to_string(), slabs, far.stride * size)?;
        self.buffers.push((address, Buffer::Far));
        Ok(address)
    }

    fn output(&mut self, part: Option<Part>, length: usize) -> Result<u64> {
        // A long canary lets a stray row be reported without a crash.
        let address = self.machine.upload(&output_name(part), vec![POISON; M::CANARY + length + 16 * M::CANARY])?;
        self.buffers.push((address, Buffer::Output(part, length)));
        Ok(address + M::CANARY as u64)
    }

    fn traced_address(&self, call: &Call) -> Option<u64> {
        let (part, position) = call.traced?;
        let is_traced = |buffer: &Buffer| matches!(buffer, Buffer::Output(own, _) if *own == Some(part));
        let (address, _) = self.buffers.iter().find(|(_, buffer)| is_traced(buffer))?;
        Some(address + (M::CANARY + position * call.results[&part].element.size()) as u64)
    }

    fn params(&mut self, call: &Call) -> Result<Params> {
        let (shape, options) = (call.shape, &call.options);
        let view = |address: u64, array: &Array| View {
            data: address + (array.offset * array.element.size()) as u64,
            strides: array.given_strides().map(|stride| stride as i64),
        };
        // The inputs are the first buffers, in order.
        let (mut inputs, mut results) = (BTreeMap::new(), [View::default(); 5]);
        for (&name, array) in &call.inputs {
            inputs.insert(name, view(self.tensor(name, array)?, array));
        }
        for (&part, array) in &call.results {
            let length = array.dims.iter().product::<usize>() * array.element.size();
            results[part as usize] = view(self.output(Some(part), length)?, array);
        }
        let (input, [out, lse, dv, dq, dk]) = (|name| inputs.get(&name).copied().unwrap_or_default(), results);
        let ([q, k, v, d_out], given_bias) =
            ([Input::Q, Input::K, Input::V, Input::DOut].map(input), call.inputs.get(&Input::Bias));
        let broadcast = |name| {
            let (mut view, array) = (input(name), call.inputs.get(&name));
            let is_single = |&axis: &usize| {
                array.is_some_and(|it| it.dims[axis] == 1 && (name == Input::Bias || !it.axes.contains(&ROW)))
            };
            (0..4).filter(is_single).for_each(|axis| view.strides[axis] = 0);
            view
        };
        let [bias, k_descale, v_descale, q_descale] =
            [Input::Bias, Input::KDescale, Input::VDescale, Input::QDescale].map(broadcast);
        let mut integers = |name, values: &[i32]| self.input(name, bytemuck::cast_slice(values));
        let flags: Vec<i32> = options.causal_per_sequence.iter().map(|&flag| flag.into()).collect();
        let listed = options.kv_indices.concat();
        let side = |side: Option<i64>| side.unwrap_or(-1) as i32;
        Ok(Params {
            views: [
                q,
                k,
                if call.shared_kv { k } else { v },
                out,
                bias,
                d_out,
                dq,
                dk,
                dv,
                lse,
                k_descale,
                v_descale,
                q_descale,
            ],
            kv_dtype: if let Encoding::Code(code) = call.k().element { code as i32 + 1 } else { 0 },
            chunk: options.chunk.unwrap_or(0) as i32,
            mask: input(Input::Mask).data,
            alibi_slopes: input(Input::AlibiSlopes).data,
            sinks: input(Input::Sinks).data,
            bias_is_f32: given_bias.is_some_and(|bias| bias.element == Encoding::F32).into(),
            q_offset: integers("q_offset", &options.q_offset)?,
            kv_start: integers("kv_start", &options.kv_start)?,
            kv_end: integers("kv_end", &options.kv_end)?,
            cu_seqlens_q: integers("cu_seqlens_q", &options.cu_seqlens_q)?,
            cu_seqlens_k: integers("cu_seqlens_k", &options.cu_seqlens_k)?,
            block_table: integers("block_table", &options.block_table.concat())?,
            spans: if options.spans.is_empty() { 0 } else { integers("spans", options.spans.concat().as_flattened())? },
            causal_per_sequence: if flags.is_empty() { 0 } else { integers("causal_per_sequence", &flags)? },
            kv_indices: if listed.is_empty() { 0 } else { integers("kv_indices", &listed.concat())? },
            index_count: listed.first().map_or(0, Vec::len) as i32,
            q_end: if options.q_end.is_empty() { 0 } else { integers("q_end", &options.q_end)? },
            packed_tokens: call.q().dims[ROW] as i32,
            span_count: options.spans.first().map_or(0, Vec::len) as i32,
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

    fn run(&mut self, call: &Call, kernels: &[String]) -> Result<Outcome> {
        let dtype =
            Dtype::ALL.into_iter().find(|&dtype| Encoding::from(dtype) == call.out().element).unwrap_or(Dtype::F32);
        let mut params = self.params(call)?;
        params.plan = self.machine.upload("the plan", vec![0; size_of::<Plan>()])?;
        self.machine.launch(dtype, "plan", Launch::new([1; 3], [1; 3], 0), &params)?;
        let plan: Plan = bytemuck::pod_read_unaligned(&self.machine.download(params.plan)?);
        if !(0..=MAX_WORKSPACE_FLOATS).contains(&plan.workspace_floats) {
            return Ok(Outcome::Unsupported("its workspace would be over 8 GiB".to_string()));
        }
        (params.plan, params.workspace) = (0, self.output(None, plan.workspace_floats as usize * 4)?);
        let planned = kernels.iter().zip(plan.launches).filter(|(_, launch)| *launch != params::Launch::default());
        for (kernel, launch) in planned.map(|(kernel, launch)| (kernel, Launch::from(launch))) {
            let too_large = (launch.shared_bytes > MAX_SHARED_BYTES).then_some("over 48 KiB of shared memory");
            if let Some(violation) = launch.violation().or(too_large) {
                return Ok(Outcome::faulted(Kind::Error, format!("`{kernel}` is launched with {violation}")));
            }
            self.machine.launch(dtype, kernel, launch, &params)?;
        }
        self.collect(call)
    }

    fn collect(&self, call: &Call) -> Result<Outcome> {
        let mut returned = Vec::new();
        for (index, &(address, ref buffer)) in self.buffers.iter().enumerate() {
            match buffer {
                Buffer::Far => {}
                Buffer::Input(name, original) => {
                    let bytes = self.machine.download(address)?;
                    if *original != *bytes {
                        let byte = original.iter().zip(&*bytes).position(|(a, b)| a != b).unwrap_or(0);
                        let of_option = Outcome::faulted(Kind::InputModified, format!("it changed its input {name}"));
                        let is_tensor = index < call.inputs.len();
                        return Ok(if is_tensor {
                            modified(call, index, byte as i64 - M::CANARY as i64)
                        } else {
                            of_option
                        });
                    }
                }
                &Buffer::Output(part, length) => {
                    let bytes = self.machine.download(address)?;
                    let (before, (inside, after)) = (&bytes[..M::CANARY], bytes[M::CANARY..].split_at(length));
                    if before.iter().chain(after).fold(POISON, |all, byte| all & byte) != POISON {
                        let name = output_name(part);
                        return Ok(Outcome::faulted(Kind::OutOfBounds, format!("it wrote to memory beside {name}")));
                    }
                    returned.extend(part.map(|part| Returned::new(call, part, inside.to_vec())));
                }
            }
        }
        Ok(Outcome::Finished(returned))
    }
}
