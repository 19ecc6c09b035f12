//! A tensor as a file holds it, and the ways to read its axes.

use crate::call::Encoding;
use crate::case::{AxisOrder, BATCH, COLUMN, Code, Dims, Dtype, HEAD, MAX_ELEMENTS, Tensor};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use ndarray::{ArrayViewD, IxDyn};

/// An element is held as read, as a tensor in its own order, and beside the oracle's terms.
pub(super) const BYTES_PER_ELEMENT: f64 = 12.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stored {
    Float(Dtype),
    Code(Code),
    F64,
    Bool,
    /// Of this many bytes.
    Integer(usize),
}

/// A tensor as a file holds it. f32 is exact for every dtype that we judge, and for any index below 2^24.
pub(super) struct Raw {
    pub name: String,
    pub stored: Stored,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Stored {
    pub(super) fn size(self) -> usize {
        match self {
            Stored::Float(dtype) => Encoding::from(dtype).size(),
            Stored::F64 => 8,
            Stored::Bool | Stored::Code(_) => 1,
            Stored::Integer(size) => size,
        }
    }
}

pub(super) fn element_count(shape: &[usize]) -> Result<usize> {
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    let count = count.filter(|&count| count as f64 <= MAX_ELEMENTS);
    count.with_context(|| format!("it is too large: {shape:?} is past the limit of 2^28 elements"))
}

fn signed(little_endian: &[u8]) -> i64 {
    let sign = -i64::from(little_endian.last().is_some_and(|&top| top >= 0x80));
    little_endian.iter().rev().fold(sign, |high, &low| high << 8 | i64::from(low))
}

impl Raw {
    /// From little-endian bytes in row-major order.
    pub(super) fn new(name: &str, stored: Stored, shape: Vec<usize>, bytes: &[u8]) -> Result<Raw> {
        ensure!(bytes.len() == element_count(&shape)? * stored.size(), "it is truncated");
        let values = match stored {
            Stored::Float(dtype) => Encoding::from(dtype).decode(bytes),
            Stored::Code(code) => Encoding::Code(code).decode(bytes),
            Stored::Bool => Encoding::Bool.decode(bytes),
            Stored::F64 => bytes.as_chunks().0.iter().map(|&word| f64::from_le_bytes(word) as f32).collect(),
            Stored::Integer(size) => bytes.chunks(size).map(|bytes| signed(bytes) as f32).collect(),
        };
        Ok(Raw { name: name.to_string(), stored, shape, values })
    }

    /// From text such as `0.125`, `True` or `(128, 0)`.
    pub(super) fn from_text(name: &str, text: &str) -> Result<Raw> {
        let number = |word: &str| match word.trim().to_lowercase().as_str() {
            "true" => Ok(1.0),
            "false" => Ok(0.0),
            "none" | "null" => Ok(-1.0),
            word => word.parse().with_context(|| format!("`{word}` is not a number")),
        };
        let values: Vec<f32> = text.trim().trim_matches(['(', ')', '[', ']']).split(',').map(number).try_collect()?;
        Ok(Raw { name: name.to_string(), stored: Stored::F64, shape: vec![values.len()], values })
    }

    /// Reads it, and names it in any error.
    pub(super) fn read<T>(&self, convert: impl FnOnce(&Raw) -> Result<T>) -> Result<T> {
        convert(self).with_context(|| format!("`{}`", self.name))
    }

    pub(super) fn numbers<const N: usize>(&self) -> Result<[f32; N]> {
        let wrong = || format!("its shape is {:?}, but it must hold {}", self.shape, crate::text::count(N, "number"));
        self.values.as_slice().try_into().ok().with_context(wrong)
    }

    pub(super) fn is_integer(&self) -> bool {
        matches!(self.stored, Stored::Integer(_) | Stored::Code(Code::Int8))
    }

    pub(super) fn floats(&self) -> Result<Dtype> {
        self.float_dtype().context("it must hold floating-point numbers")
    }

    pub(super) fn float_dtype(&self) -> Option<Dtype> {
        match self.stored {
            Stored::Float(dtype) => Some(dtype),
            Stored::F64 => Some(Dtype::F32),
            Stored::Bool | Stored::Code(_) | Stored::Integer(_) => None,
        }
    }

    /// The values seen as `shape`, whose axes are in `order`, brought to batch, head, row and column.
    fn reordered(&self, shape: &[usize], order: AxisOrder, dtype: Dtype) -> Result<Tensor> {
        let source = order.places();
        let view = ArrayViewD::from_shape(IxDyn(shape), &self.values)?.permuted_axes(IxDyn(&source));
        let values = view.as_slice().map_or_else(|| view.iter().copied().collect(), <[f32]>::to_vec);
        Ok(Tensor::new(source.map(|axis| shape[axis]), dtype, values))
    }

    /// A tensor of three axes is one sequence, without its batch axis. One of two is also a single head.
    pub(super) fn tensor(&self, order: AxisOrder, dtype: Dtype) -> Result<Tensor> {
        let mut sizes = self.shape.iter().copied();
        let left_out = &[BATCH, HEAD][..4usize.saturating_sub(self.shape.len()).min(2)];
        let shape = order.axes().map(|axis| if left_out.contains(&axis) { 1 } else { sizes.next().unwrap_or(0) });
        let own = &self.shape;
        ensure!((2..=4).contains(&own.len()), "its shape is {own:?}, but it needs the four axes {order}");
        self.reordered(&shape, order, dtype)
    }

    /// From `[batch, length, heads * size]`, or the same without the batch. In the order `sbhd` the length comes first.
    pub(super) fn split(&self, heads: usize, order: AxisOrder, dtype: Dtype) -> Result<Tensor> {
        let (shape, order) = match (self.shape.as_slice(), order) {
            (&[rows, batch, _], AxisOrder::Sbhd) => ([rows, batch], AxisOrder::Sbhd),
            (&[batch, rows, _], _) => ([batch, rows], AxisOrder::Bshd),
            (&[rows, _], _) => ([1, rows], AxisOrder::Bshd),
            _ => return self.tensor(order, dtype),
        };
        let width = self.width();
        let divides = heads > 0 && width.is_multiple_of(heads);
        ensure!(divides, "its last axis of {width} does not divide into {heads} heads");
        self.reordered(&[shape[0], shape[1], heads, width / heads], order, dtype)
    }

    /// The same values with one more axis, of size 1.
    pub(super) fn with_last_axis(&self) -> Raw {
        Raw { name: self.name.clone(), shape: [&self.shape[..], &[1]].concat(), values: self.values.clone(), ..*self }
    }

    pub(super) fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// An output may also have its heads merged, as models return it: `[batch, length, heads * size]`.
    pub(super) fn output(&self, order: AxisOrder, expected: Dims) -> Result<Tensor> {
        let dtype = self.float_dtype().unwrap_or(Dtype::F32);
        let may_be_merged = self.shape.len() < 4 && self.width() == expected[HEAD] * expected[COLUMN];
        let fitting = |tensor: Result<Tensor>| tensor.ok().filter(|tensor| tensor.dims() == expected);
        let merged = may_be_merged.then(|| self.split(expected[HEAD], order, dtype)).and_then(fitting);
        let (own, wanted) = (&self.shape, order.axes().map(|axis| expected[axis]));
        let tensor = merged.or_else(|| fitting(self.tensor(order, dtype)));
        tensor.with_context(|| format!("its shape is {own:?}, but q and v call for the shape {wanted:?} ({order})"))
    }

    /// One integer for each sequence; a single one stands for all.
    pub(super) fn integers(&self, batch: usize) -> Result<Vec<i64>> {
        let Raw { shape, values, .. } = self;
        ensure!([1, batch].contains(&values.len()), "its shape is {shape:?}, but the batch has {batch} sequences");
        ensure!(
            values.iter().all(|x| x.fract() == 0.0 && x.abs() < 16_777_216.0),
            "it must hold whole numbers below 2^24"
        );
        Ok(self.values.iter().cycle().take(batch).map(|&x| x as i64).collect())
    }
}
