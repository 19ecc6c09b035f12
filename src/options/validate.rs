//! Checks that a case read from outside is consistent and of a size that can be run.

use super::{Holds, Input, OPTIONS};
use crate::case::{Case, Dtype, Storage, Tensor, check_size};
use anyhow::{Result, ensure};

impl Case {
    pub fn validate_shapes(&self) -> Result<()> {
        let (shape, [q, k, v]) = (self.shape(), self.inputs().map(Tensor::dims));
        let agree = k == shape.k_dims() && v == shape.v_dims();
        ensure!(agree, "shapes disagree: q is {q:?}, k is {k:?} and v is {v:?} (batch, heads, length, head size)");
        check_size(shape, self.mask.is_some())
    }

    /// All but the values of Q, K and V, whose padding a capture has yet to clear.
    pub fn validate_options(&self) -> Result<()> {
        Input::all().filter(|input| input.is_optional()).try_for_each(|input| self.validate_tensor(input))?;
        OPTIONS.iter().filter_map(|option| option.validate).try_for_each(|validate| validate(self))
    }

    pub fn validate(&self) -> Result<()> {
        self.validate_shapes()?;
        self.validate_options()?;
        Input::all().filter(|input| !input.is_optional()).try_for_each(|input| self.validate_tensor(input))
    }

    fn validate_tensor(&self, name: Input) -> Result<()> {
        let (Some(tensor), definition) = (self.tensor(name), name.definition()) else { return Ok(()) };
        let (dims, dtype, full) = (tensor.dims(), tensor.dtype(), name.full_dims(self.shape()));
        let fits = |axis| dims[axis] == full[axis] || (dims[axis] == 1 && definition.broadcast.contains(&axis));
        let relation = if definition.broadcast.len() == 4 { "broadcast to the scores'" } else { "fit the case's" };
        ensure!((0..4).all(fits), "{name} is {dims:?}, which does not {relation} {full:?}");
        let is_plain = Storage { expanded: [false; 4], ..tensor.storage }.is_contiguous();
        ensure!(is_plain || !name.is_optional(), "only q, k and v can have a `storage` beyond `expanded`");
        let expected = match definition.holds {
            _ if self.is_coded(name) => Dtype::F32,
            Holds::OutDtype => self.out_dtype(),
            Holds::F32 | Holds::RoundedF32 => Dtype::F32,
            Holds::Truths => return Ok(()),
            Holds::Scores => {
                ensure!(tensor.values().iter().all(|&x| x < f32::INFINITY), "the {name} holds NaN or +inf");
                return Ok(());
            }
        };
        ensure!(dtype == expected, "{name} is {dtype} but should be {expected}");
        ensure!(tensor.largest().is_finite(), "{name} holds a value that is not finite in {dtype}");
        Ok(())
    }
}
