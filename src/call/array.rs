//! A strided view of raw bytes: what crosses to a back end and comes back.

use crate::case::{AxisOrder, COLUMN, Code, Dims, Dtype, ROW, Storage, Tensor, bf16_bits, indices};
use bytemuck::cast_slice;
use half::f16;
use half::slice::HalfFloatSliceExt;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// How a value is written as bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Encoding {
    F32,
    F16,
    Bf16,
    Bool,
    #[serde(untagged)]
    #[strum(transparent)]
    Code(Code),
}

impl From<Dtype> for Encoding {
    fn from(dtype: Dtype) -> Encoding {
        match dtype {
            Dtype::F32 => Encoding::F32,
            Dtype::F16 => Encoding::F16,
            Dtype::Bf16 => Encoding::Bf16,
        }
    }
}

impl Encoding {
    pub fn size(self) -> usize {
        match self {
            Encoding::F32 => 4,
            Encoding::F16 | Encoding::Bf16 => 2,
            Encoding::Bool | Encoding::Code(_) => 1,
        }
    }

    /// Appends values in native byte order.
    pub fn encode(self, values: &[f32], bytes: &mut Vec<u8>) {
        match self {
            Encoding::F32 => bytes.extend_from_slice(cast_slice(values)),
            Encoding::Bf16 => bytes.extend_from_slice(cast_slice(&values.iter().map(|&x| bf16_bits(x)).collect_vec())),
            Encoding::Bool => bytes.extend(values.iter().map(|&x| u8::from(x != 0.0))),
            Encoding::Code(code) => bytes.extend(values.iter().map(|&x| code.byte(x))),
            Encoding::F16 => {
                let mut halves = vec![f16::ZERO; values.len()];
                halves.convert_from_f32_slice(values);
                bytes.extend_from_slice(cast_slice(halves.reinterpret_cast()));
            }
        }
    }

    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let pairs = || bytes.as_chunks().0.iter().copied();
        match self {
            Encoding::F32 => bytes.as_chunks().0.iter().map(|&word| f32::from_ne_bytes(word)).collect(),
            Encoding::F16 => pairs().map(f16::from_ne_bytes).collect::<Vec<_>>().to_f32_vec(),
            Encoding::Bf16 => pairs().map(|pair| f32::from_bits(u32::from(u16::from_ne_bytes(pair)) << 16)).collect(),
            Encoding::Code(code) => bytes.iter().map(|&byte| code.value(byte)).collect(),
            Encoding::Bool => bytes.iter().map(|&byte| f32::from(byte != 0)).collect(),
        }
    }
}

/// The bytes are slabs of `Array::strides[axis]` elements, which the back end must be given `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Far {
    pub axis: usize,
    pub stride: usize,
}

/// Sizes and strides are along batch, head, row and column, counted in
/// elements. In a paged cache the batch axis counts pages; a packed tensor has
/// a batch of one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Array {
    pub element: Encoding,
    pub dims: Dims,
    pub strides: Dims,
    pub offset: usize,
    /// The axes as the back end names them, outermost first.
    pub axes: Vec<usize>,
    /// The length of the whole buffer, in elements.
    pub length: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub far: Option<Far>,
    #[serde(skip)]
    pub bytes: Vec<u8>,
}

impl Array {
    /// An array with no bytes yet. A `packed` one has no batch axis.
    pub fn placed(element: Encoding, dims: Dims, storage: Storage, order: AxisOrder, packed: bool) -> Array {
        let mut storage = storage;
        let far = storage.far.map(|axis| axis as usize).filter(|&axis| dims[axis] > 1);
        far.into_iter().for_each(|axis| (storage.before[axis], storage.after[axis]) = (0, 0));
        let (strides, offset, length) = storage.place(dims, order);
        let stride = |axis: usize| (1usize << 31).div_ceil(dims[axis] - 1).max(strides[axis]).next_multiple_of(64);
        let far = far.map(|axis| Far { axis, stride: stride(axis) });
        let axes = order.axes()[usize::from(packed)..].to_vec();
        Array { element, dims, strides, offset, axes, length, far, bytes: Vec::new() }
    }

    pub(super) fn contiguous(element: Encoding, dims: Dims) -> Array {
        Array::placed(element, dims, Storage::default(), AxisOrder::Bhsd, false)
    }

    /// Filled, and contiguous unless it is expanded. The axes that are not listed have a size of 1.
    pub(super) fn whole(tensor: &Tensor, axes: Vec<usize>) -> Array {
        let mut array = Array::placed(tensor.dtype().into(), tensor.dims(), tensor.storage, AxisOrder::Bhsd, false);
        let expanded = (0..4).filter(|&axis| tensor.storage.expanded[axis]);
        let stored = expanded.fold(tensor.clone(), |tensor, axis| tensor.select(axis, &[0]));
        array.axes = axes;
        array.element.encode(stored.values(), &mut array.bytes);
        array
    }

    /// The shape as the back end sees it.
    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|&axis| self.dims[axis]).collect()
    }

    /// The strides that the back end is given.
    pub fn given_strides(&self) -> Dims {
        std::array::from_fn(|axis| self.far.filter(|far| far.axis == axis).map_or(self.strides[axis], |far| far.stride))
    }

    /// Where an element lies in `bytes`.
    #[inline]
    pub fn position(&self, index: Dims) -> usize {
        self.offset + (0..4).map(|axis| index[axis] * self.strides[axis]).sum::<usize>()
    }

    /// The whole buffer as f32, to be indexed by [`Array::position`].
    pub fn values(&self) -> Vec<f32> {
        self.element.decode(&self.bytes)
    }

    /// Fills the buffer: `fill` within the view, and outside it NaN, which nothing may read.
    pub(super) fn allocate(&mut self, fill: Option<f32>) {
        let mut nan = Vec::new();
        self.element.encode(&[f32::NAN], &mut nan);
        self.bytes = nan.repeat(self.length);
        if let Some(fill) = fill {
            let values = vec![fill; self.dims[ROW] * self.dims[COLUMN]];
            indices([self.dims[0], self.dims[1], 1, 1]).for_each(|start| self.write_rows(start, &values));
        }
    }

    /// Writes whole rows of one head, from `start` on.
    pub(super) fn write_rows(&mut self, start: Dims, values: &[f32]) {
        let (size, width) = (self.element.size(), self.dims[COLUMN]);
        let mut encoded = Vec::with_capacity(values.len() * size);
        self.element.encode(values, &mut encoded);
        let first = self.position(start);
        if self.strides[COLUMN] == 1 && self.strides[ROW] == width && !encoded.is_empty() {
            return self.bytes[first * size..][..encoded.len()].copy_from_slice(&encoded);
        }
        for (row, bytes) in encoded.chunks(width * size).enumerate() {
            let at = first + row * self.strides[ROW];
            if self.strides[COLUMN] == 1 {
                self.bytes[at * size..][..bytes.len()].copy_from_slice(bytes);
            } else {
                for (column, value) in bytes.chunks(size).enumerate() {
                    self.bytes[(at + column * self.strides[COLUMN]) * size..][..size].copy_from_slice(value);
                }
            }
        }
    }

    /// Whether a byte of the buffer belongs to the view.
    pub fn covers(&self, byte: usize) -> bool {
        indices(self.dims).any(|index| self.position(index) == byte / self.element.size())
    }
}
