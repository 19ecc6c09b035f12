//! A capture's options, from its flags and its file, and its results beside the output.

use super::names::Role;
use super::raw::Raw;
use super::{Alignment, Reading, Tensors};
use crate::case::{Case, Dims, Dtype, Part, Sequence, Tensor, Window};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;

fn per_head(Raw { shape, values, .. }: &Raw, heads: usize) -> Result<Tensor> {
    ensure!(values.len() == heads, "its shape is {shape:?}, but it needs one value for each of {heads} heads");
    Ok(Tensor::new([1, heads, 1, 1], Dtype::F32, values.clone()))
}

/// Missing axes are taken to be leading ones, as NumPy broadcasts.
pub(super) fn bias(raw: &Raw) -> Result<Tensor> {
    let fits = raw.shape.len() <= 4 && !raw.values.is_empty();
    ensure!(fits, "its shape {:?} does not broadcast to the scores", raw.shape);
    let mut dims = [1; 4];
    dims[4 - raw.shape.len()..].copy_from_slice(&raw.shape);
    let dtype = raw.floats()?;
    // A bias often carries the mask too, as the dtype's minimum.
    let hidden = if dtype == Dtype::F16 { -60_000.0 } else { -1e30 };
    Ok(Tensor::new(dims, dtype, raw.values.iter().map(|&x| if x < hidden { f32::NEG_INFINITY } else { x }).collect()))
}

/// One that ends before it starts fills a list up, as `[-1, -1]` does.
fn spans(raw: &Raw, batch: usize) -> Result<Vec<Vec<[i32; 2]>>> {
    let fits = matches!(raw.shape[..], [sequences, count, 2] if sequences == batch && count > 0);
    ensure!(fits, "its shape is {:?}, but it must be [{batch}, spans, 2]", raw.shape);
    let ends = raw.integers(raw.values.len())?;
    let of_sequence =
        |ends: &[i64]| ends.chunks(2).filter(|it| it[0] < it[1]).map(|it| [it[0] as i32, it[1] as i32]).collect();
    Ok(ends.chunks(2 * raw.shape[1]).map(of_sequence).collect())
}

fn lse(raw: &Raw, dims: Dims) -> Result<Tensor> {
    let sizes = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    let (shape, needed) = (&raw.shape, &dims[..3]);
    ensure!(sizes(shape) == sizes(needed), "its shape is {shape:?}, but it needs {needed:?} (batch, heads, length)");
    Ok(Tensor::new(dims, raw.floats()?, raw.values.clone()))
}

impl Reading {
    /// The flags' options and, where there is no flag, the file's.
    pub(super) fn set_options(&self, case: &mut Case, tensors: &Tensors) -> Result<()> {
        let number = |role| tensors.read(role, |raw| raw.numbers().map(|[x]| f64::from(x)));
        case.scale = self.scale.or(number(Role::Scale)?);
        case.softcap = self.softcap.or(number(Role::Softcap)?).filter(|&cap| cap != 0.0);
        case.causal = self.causal || number(Role::Causal)?.is_some_and(|causal| causal != 0.0);
        if tensors.roles.contains_key(&Role::CausalPerSequence) {
            ensure!(!case.causal, "`causal_per_sequence` takes the place of `causal`; give only one of them");
            case.causal = true;
        }
        case.spans = tensors.read(Role::Spans, |raw| spans(raw, case.shape().batch))?.unwrap_or_default();
        let sides = tensors.read(Role::Window, |raw| raw.numbers().context("pass --window LEFT,RIGHT in its place"))?;
        let side = |side: f32| (side >= 0.0).then_some(side as i64);
        let stored = sides.map(|[left, right]| Window { left: side(left), right: side(right) });
        case.window = self.window.or(stored).unwrap_or(Window::OPEN);
        let chunk = number(Role::Chunk)?;
        ensure!(chunk.is_none_or(|size| size >= -1.0 && size.fract() == 0.0), "a chunk must be a whole number of keys");
        case.chunk = self.chunk.or(chunk.map(|size| size as usize)).filter(|&size| size != 0);
        if let Some(keys) = number(Role::SlidingWindow)?.filter(|&keys| keys > 0.0) {
            bail!(
                "libraries differ on whether a `sliding_window` of {keys} counts a row's own key: pass --window {},0 \
                 if it does, as in transformers, or else --window {keys},0",
                keys - 1.0
            );
        }
        ensure!(
            number(Role::Dropout)?.is_none_or(|rate| rate == 0.0),
            "it states a rate of dropout, and such an output cannot be judged; if none was applied, leave it out with --ignore"
        );
        Ok(())
    }

    /// Puts the modifiers and dO in the case, and returns the results beside the output.
    pub(super) fn add_tensors(&self, case: &mut Case, tensors: &Tensors) -> Result<BTreeMap<Part, Tensor>> {
        let read = |role: Role, convert: &dyn Fn(&Raw) -> Result<Tensor>| tensors.read(role, convert);
        let (heads, out_dims, dtype) = (case.shape().q_heads, case.shape().out_dims(), case.out_dtype());
        case.bias = read(Role::Bias, &bias)?;
        case.alibi_slopes = read(Role::AlibiSlopes, &|raw| per_head(raw, heads))?;
        case.sinks = read(Role::Sinks, &|raw| per_head(raw, heads))?;
        case.d_out =
            read(Role::DOut, &|raw| Ok(raw.output(self.out_layout.unwrap_or(self.layout), out_dims)?.cast(dtype)))?;
        let mut parts =
            BTreeMap::from_iter(read(Role::Lse, &|raw| lse(raw, case.dims_of(Part::Lse)))?.map(|lse| (Part::Lse, lse)));
        case.lse = !parts.is_empty();
        for (part, role) in [(Part::Dv, Role::Dv), (Part::Dq, Role::Dq), (Part::Dk, Role::Dk)] {
            let Some(gradient) = read(role, &|raw| raw.output(self.layout, case.dims_of(part)))? else {
                continue;
            };
            ensure!(case.d_out.is_some(), "`{part}` cannot be judged without `d_out`, the gradient of the output");
            parts.insert(part, gradient);
        }
        ensure!(case.d_out.is_none() || case.quantised.is_none(), "gradients of a quantised cache are not judged");
        let is_idle = case.d_out.is_some() && !parts.keys().any(|part| part.is_gradient());
        ensure!(!is_idle, "there is a `d_out`, but no `dq`, `dk` or `dv` to judge; add one, or pass --ignore for it");
        Ok(parts)
    }

    pub(super) fn sequences(&self, case: &Case, tensors: &Tensors) -> Result<Vec<Sequence>> {
        let shape = case.shape();
        let per_sequence = |role| tensors.read(role, |raw| raw.integers(shape.batch));
        let (offsets, starts, ends) =
            (per_sequence(Role::QOffset)?, per_sequence(Role::KvStart)?, per_sequence(Role::KvEnd)?);
        let flags = per_sequence(Role::CausalPerSequence)?;
        let packed = tensors.q_lens.as_ref().map_or(shape.batch, Vec::len);
        ensure!(packed == shape.batch, "`cu_seqlens_q` has {packed} sequences, but the keys have {}", shape.batch);
        let sequence = |b: usize| {
            let q_len = tensors.q_lens.as_ref().map_or(shape.q_len, |lengths| lengths[b]);
            let edge = |edges: &Option<Vec<i64>>, usual| edges.as_ref().map_or(Ok(usual), |it| usize::try_from(it[b]));
            let kv_start = edge(&starts, 0).context("`kv_start` is negative")?;
            let kv_end = edge(&ends, shape.kv_len).context("`kv_end` is negative")?;
            let keys = if tensors.q_lens.is_some() { kv_end } else { shape.kv_len };
            let q_offset = match (&offsets, self.align) {
                (Some(offsets), _) => offsets[b],
                (None, Some(Alignment::BottomRight)) => kv_end as i64 - q_len as i64,
                (None, None) if case.is_positional() && q_len != keys => bail!(
                    "there are {q_len} queries and {keys} keys, so the rows' positions are ambiguous: pass --align top-left \
                     (PyTorch's is_causal) or --align bottom-right (FlashAttention, a KV cache), or store `q_offset`"
                ),
                (None, _) => 0,
            };
            Ok(Sequence {
                q_len,
                q_offset,
                kv_start,
                kv_end,
                bidirectional: flags.as_ref().is_some_and(|it| it[b] == 0),
            })
        };
        (0..shape.batch).map(sequence).collect()
    }
}
