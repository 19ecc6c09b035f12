//! What every tensor of a case has to say, and what is done to them all alike.

use super::Input;
use crate::case::{Case, Dims, Dtype, Garbage, Quantised, Recipe, Shape, Tensor};
use std::hash::{DefaultHasher, Hash, Hasher};

pub struct TensorDefinition {
    pub field: Field,
    pub axes: [Along; 4],
    /// The axes that may have a size of 1, which then stands for every position.
    pub broadcast: &'static [usize],
    pub holds: Holds,
    pub placement: Placement,
    /// It is added to the scores, or stands beside them.
    pub is_addend: bool,
    /// The mean of ordinary values, for a tensor that gets fresh ones whenever Q, K and V do.
    pub ordinary_mean: Option<fn(Shape) -> f32>,
}

pub enum Field {
    /// Its place in [`Case::inputs`].
    Always(usize),
    Optional(fn(&Case) -> &Option<Tensor>, fn(&mut Case) -> &mut Option<Tensor>),
}

/// The size of a case that one axis of a tensor follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Along {
    Batch,
    QHeads,
    KvHeads,
    Queries,
    Keys,
    HeadDim,
    ValueDim,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    /// Finite values in the output's dtype, or in f32 if they are codes times a descale.
    OutDtype,
    /// Finite values in f32.
    F32,
    /// Likewise, but only those that the output's dtype holds too, since a library may convert them.
    RoundedF32,
    /// In either dtype, with -inf to hide a key.
    Scores,
    /// Zeros and ones.
    Truths,
}

/// How a tensor is laid out for a back end.
#[derive(Clone, Copy)]
pub enum Placement {
    /// Dense or packed, as the queries are.
    Queries,
    /// Likewise, with zeros in the rows that do not exist.
    Output,
    /// Dense, packed or paged, as the keys are, with this part of the garbage around it.
    Cache(fn(Garbage) -> f32),
    /// As one number, as one for each head of each sequence, or as the keys are but without their last axis.
    Descale,
    /// Likewise, by KV head or as the queries are.
    QueryDescale,
    /// Contiguous, and without the axes that follow nothing.
    Whole,
    /// Together with all that the back end has no keyword for.
    Folded,
}

impl Along {
    pub fn size(self, shape: Shape) -> usize {
        let Shape { batch, q_heads, kv_heads, q_len, kv_len, head_dim, value_dim } = shape;
        [batch, q_heads, kv_heads, q_len, kv_len, head_dim, value_dim, 1][self as usize]
    }
}

impl TensorDefinition {
    pub fn given_axes(&self) -> Vec<usize> {
        (0..4).filter(|&axis| self.axes[axis] != Along::Nothing).collect()
    }
}

impl Input {
    pub fn is_optional(self) -> bool {
        matches!(self.definition().field, Field::Optional(..))
    }

    /// With no axis broadcast.
    pub fn full_dims(self, shape: Shape) -> Dims {
        self.definition().axes.map(|along| along.size(shape))
    }

    /// As it is drawn, and as a file has it unless it says otherwise: all heads share a mask.
    pub fn usual_dims(self, shape: Shape) -> Dims {
        if self.definition().holds == Holds::Truths { shape.mask_dims() } else { self.full_dims(shape) }
    }
}

impl Case {
    pub fn tensor(&self, input: Input) -> Option<&Tensor> {
        match input.definition().field {
            Field::Always(index) => Some(self.inputs()[index]),
            Field::Optional(field, _) => field(self).as_ref(),
        }
    }

    pub fn tensors(&self) -> impl DoubleEndedIterator<Item = (Input, &Tensor)> + Clone {
        Input::all().filter_map(|input| Some((input, self.tensor(input)?)))
    }

    /// Whether a back end gets it as 8-bit codes.
    pub fn is_coded(&self, input: Input) -> bool {
        match input {
            Input::Q => self.has_coded_queries(),
            Input::K | Input::V => self.quantised.is_some(),
            _ => false,
        }
    }

    pub fn set_tensor(&mut self, input: Input, tensor: Tensor) {
        match input.definition().field {
            Field::Always(index) => *self.inputs_mut()[index] = tensor,
            Field::Optional(_, field) => *field(self) = Some(tensor),
        }
    }

    /// Without the optional tensors that `is_dropped` picks.
    pub fn without_tensors(mut self, is_dropped: impl Fn(Input) -> bool) -> Case {
        for input in Input::all().filter(|&input| is_dropped(input)) {
            if let Field::Optional(_, field) = input.definition().field {
                *field(&mut self) = None;
            }
        }
        self
    }

    /// With each tensor replaced for which `change` gives another.
    pub fn with_tensors(&self, mut change: impl FnMut(Input, &Tensor) -> Option<Tensor>) -> Case {
        let changed = self.tensors().filter_map(|(input, tensor)| Some((input, change(input, tensor)?)));
        self.with(|case| changed.for_each(|(input, tensor)| case.set_tensor(input, tensor)))
    }

    /// The listed positions along one size, in every tensor that follows it. An axis that is broadcast stays so.
    pub fn select(&self, along: Along, kept: &[usize]) -> Case {
        self.with_tensors(|input, tensor| {
            let axis = input.definition().axes.iter().position(|&own| own == along)?;
            (tensor.dims()[axis] == along.size(self.shape())).then(|| tensor.select(axis, kept))
        })
    }

    /// With another dtype for the output, and for the tensors that go with it.
    pub fn cast(&self, dtype: Dtype) -> Case {
        let cast = self.with_tensors(|input, tensor| match input.definition().holds {
            _ if self.is_coded(input) => None,
            Holds::OutDtype => Some(tensor.cast(dtype)),
            Holds::Scores => (tensor.dtype() == self.out_dtype()).then(|| tensor.cast(dtype)),
            Holds::RoundedF32 => Some(tensor.in_precision_of(dtype)),
            Holds::F32 | Holds::Truths => None,
        });
        let quantised = self.quantised.map(|own| Quantised { output: own.output.and(Some(dtype)), ..own });
        Case { quantised, ..cast }
    }

    /// Every key that a row sees gets the same weight, and so does its sink.
    pub fn with_equal_scores(&self) -> Case {
        self.with_tensors(|input, tensor| match input {
            Input::Q => Some(tensor.refilled(tensor.dims(), Recipe::constant(0.0))),
            _ => input.definition().is_addend.then(|| tensor.map(|x| if x.is_finite() { 0.0 } else { x })),
        })
    }

    /// Equal for equal cases, within one run of the program.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        serde_json::to_vec(self).ok().hash(&mut hasher);
        for (input, tensor) in self.tensors() {
            (input, tensor.dims(), tensor.dtype(), tensor.storage, tensor.checksum()).hash(&mut hasher);
        }
        hasher.finish()
    }
}
