//! A capture's score modifiers, log-sum-exp and gradients.

use super::names::Role;
use super::raw::Raw;
use super::{Reading, Tensors};
use crate::case::{Case, Dims, Dtype, Part, Tensor};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;

fn per_head(raw: &Raw, dims: Dims) -> Result<Tensor> {
    ensure!(
        raw.values.len() == dims[1],
        "its shape is {:?}, but it needs one value for each of {} heads",
        raw.shape,
        dims[1]
    );
    Ok(Tensor::new(dims, Dtype::F32, raw.values.clone()))
}

/// Missing axes are taken to be leading ones, as NumPy broadcasts.
pub(super) fn bias(raw: &Raw) -> Result<Tensor> {
    ensure!(
        raw.shape.len() <= 4 && !raw.values.is_empty(),
        "its shape {:?} does not broadcast to the scores",
        raw.shape
    );
    let mut dims = [1; 4];
    dims[4 - raw.shape.len()..].copy_from_slice(&raw.shape);
    let dtype = raw.float_dtype().context("it must hold floating-point numbers")?;
    // A bias often carries the mask too, as the dtype's minimum.
    let hidden = if dtype == Dtype::F16 { -60_000.0 } else { -1e30 };
    Ok(Tensor::new(dims, dtype, raw.values.iter().map(|&x| if x < hidden { f32::NEG_INFINITY } else { x }).collect()))
}

fn lse(raw: &Raw, dims: Dims) -> Result<Tensor> {
    let sizes = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    ensure!(
        sizes(&raw.shape) == sizes(&dims),
        "its shape is {:?}, but it needs {:?} (batch, heads, length)",
        raw.shape,
        &dims[..3]
    );
    Ok(Tensor::new(dims, raw.float_dtype().context("it must hold floating-point numbers")?, raw.values.clone()))
}

impl Reading {
    /// Puts the modifiers and dO in the case, and returns the results beside the output.
    pub(super) fn add_extras(&self, case: &mut Case, tensors: &Tensors) -> Result<BTreeMap<Part, Tensor>> {
        let read = |role: Role, convert: &dyn Fn(&Raw) -> Result<Tensor>| tensors.read(role, convert);
        let (heads, out_dims, dtype) = (case.per_head_dims(), case.shape().out_dims(), case.dtype());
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
        ensure!(
            case.d_out.is_none() || parts.keys().any(|part| part.is_gradient()),
            "there is a `d_out`, but no `dq`, `dk` or `dv` to judge; add one, or leave it out with --ignore"
        );
        case.validate_extras()?;
        Ok(parts)
    }
}
