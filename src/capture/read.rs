//! Reads named tensors from safetensors, `.npz` and `torch.save` files.

use super::Reading;
use crate::backend::python_command;
use crate::case::{AxisOrder, Dims, Dtype, Element, Tensor};
use crate::files;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use ndarray::{ArrayViewD, IxDyn};
use std::collections::BTreeMap;
use std::io::{Cursor, Read};
use std::path::Path;

const MAX_BYTES: u64 = 8 << 30;
const MAX_ELEMENTS: usize = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stored {
    Float(Dtype),
    F64,
    Bool,
    /// Of this many bytes.
    Integer(usize),
}

/// A tensor as a file holds it. f32 is exact for every dtype that we judge, and for any index below 2^24.
pub struct Raw {
    pub(super) stored: Stored,
    pub(super) shape: Vec<usize>,
    pub(super) values: Vec<f32>,
}

pub type Tensors = BTreeMap<String, Raw>;

impl Stored {
    fn size(self) -> usize {
        match self {
            Stored::Float(dtype) => Element::from(dtype).size(),
            Stored::F64 => 8,
            Stored::Bool => 1,
            Stored::Integer(size) => size,
        }
    }
}

fn element_count(shape: &[usize]) -> Result<usize> {
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    count
        .filter(|&count| count <= MAX_ELEMENTS)
        .with_context(|| format!("it is too large: {shape:?} is past the limit of 2^28 elements"))
}

impl Raw {
    /// From little-endian bytes in row-major order.
    fn new(stored: Stored, shape: Vec<usize>, bytes: &[u8]) -> Result<Raw> {
        ensure!(bytes.len() == element_count(&shape)? * stored.size(), "it is truncated");
        let values = match stored {
            Stored::Float(dtype) => Element::from(dtype).decode(bytes),
            Stored::Bool => Element::Bool.decode(bytes),
            Stored::F64 => bytes.as_chunks().0.iter().map(|&word| f64::from_le_bytes(word) as f32).collect(),
            Stored::Integer(size) => {
                let widened = |bytes: &[u8]| {
                    bytes
                        .iter()
                        .rev()
                        .skip(1)
                        .fold(i64::from(bytes[size - 1] as i8), |high, &low| high << 8 | i64::from(low))
                };
                bytes.chunks(size).map(|bytes| widened(bytes) as f32).collect()
            }
        };
        Ok(Raw { stored, shape, values })
    }

    pub(super) fn float_dtype(&self) -> Option<Dtype> {
        match self.stored {
            Stored::Float(dtype) => Some(dtype),
            Stored::F64 => Some(Dtype::F32),
            Stored::Bool | Stored::Integer(_) => None,
        }
    }

    /// The values seen as `shape`, whose axes are in `order`, brought to batch, head, row and column.
    fn reordered(&self, shape: &[usize], order: AxisOrder, dtype: Dtype) -> Result<Tensor> {
        let source = [0, 1, 2, 3].map(|axis| order.axes().iter().position(|&named| named == axis).unwrap_or(axis));
        let view = ArrayViewD::from_shape(IxDyn(shape), &self.values)?.permuted_axes(IxDyn(&source));
        let values = view.as_slice().map_or_else(|| view.iter().copied().collect(), <[f32]>::to_vec);
        Ok(Tensor::new(source.map(|axis| shape[axis]), dtype, values))
    }

    /// A tensor of three axes is one sequence, without its batch axis.
    pub(super) fn tensor(&self, order: AxisOrder, dtype: Dtype) -> Result<Tensor> {
        let mut shape = self.shape.clone();
        if shape.len() == 3 {
            shape.insert(usize::from(order == AxisOrder::Sbhd), 1);
        }
        ensure!(shape.len() == 4, "its shape is {:?}, but it needs the four axes {order}", self.shape);
        self.reordered(&shape, order, dtype)
    }

    /// An output may also have its heads merged, as models return it: `[batch, length, heads * size]`.
    pub(super) fn output(&self, order: AxisOrder, expected: Dims) -> Result<Tensor> {
        let dtype = self.float_dtype().unwrap_or(Dtype::F32);
        let merged = if order == AxisOrder::Sbhd { AxisOrder::Sbhd } else { AxisOrder::Bshd };
        let split = merged.axes().map(|axis| expected[axis]);
        if self.shape == [split[0], split[1], split[2] * split[3]] {
            return self.reordered(&split, merged, dtype);
        }
        let wanted = order.axes().map(|axis| expected[axis]);
        let tensor = self.tensor(order, dtype).ok().filter(|tensor| tensor.dims() == expected);
        tensor.with_context(|| {
            format!("its shape is {:?}, but q and v call for the shape {wanted:?} ({order})", self.shape)
        })
    }

    /// One integer for each sequence; a single one stands for all.
    pub(super) fn integers(&self, batch: usize) -> Result<Vec<i64>> {
        ensure!(
            [1, batch].contains(&self.values.len()),
            "its shape is {:?}, but the batch has {batch} sequences",
            self.shape
        );
        ensure!(
            self.values.iter().all(|x| x.fract() == 0.0 && x.abs() < 16_777_216.0),
            "it must hold whole numbers below 2^24"
        );
        Ok(self.values.iter().cycle().take(batch).map(|&x| x as i64).collect())
    }
}

/// Reads the tensors that `reading` uses. The format is told by the contents, whatever the file is called.
pub fn read(path: &Path, reading: &Reading, python: &Path) -> Result<Tensors> {
    let bytes = files::read(path, MAX_BYTES)?;
    let tensors = if bytes.get(8) == Some(&b'{') {
        safetensors(&bytes, reading)
    } else if bytes.starts_with(b"PK") || bytes.starts_with(b"\x80\x02") {
        match zip::ZipArchive::new(Cursor::new(&bytes)) {
            Ok(archive) if archive.file_names().flatten().all(|name| name.ends_with(".npy")) => npz(archive, reading),
            Err(error) if bytes.starts_with(b"PK") => Err(error).context("it is truncated or damaged"),
            _ => torch(path, reading, python),
        }
    } else {
        Err(anyhow::anyhow!("it is not a safetensors, .npz or torch.save file"))
    };
    tensors.with_context(|| path.display().to_string())
}

fn safetensors(bytes: &[u8], reading: &Reading) -> Result<Tensors> {
    use safetensors::Dtype as Theirs;
    let file = safetensors::SafeTensors::deserialize(bytes).context("it is truncated or damaged")?;
    let load = |name: &str| {
        let view = file.tensor(name)?;
        let stored = match view.dtype() {
            Theirs::F32 => Stored::Float(Dtype::F32),
            Theirs::F16 => Stored::Float(Dtype::F16),
            Theirs::BF16 => Stored::Float(Dtype::Bf16),
            Theirs::F64 => Stored::F64,
            Theirs::BOOL => Stored::Bool,
            Theirs::U8 | Theirs::I8 | Theirs::I16 | Theirs::I32 | Theirs::U32 | Theirs::I64 | Theirs::U64 => {
                Stored::Integer(view.dtype().bitsize() / 8)
            }
            other => bail!("its dtype {other} is not supported"),
        };
        Raw::new(stored, view.shape().to_vec(), view.data())
    };
    let wanted = reading.wanted(&file.names().into_iter().sorted().collect_vec())?;
    wanted.into_iter().map(|name| Ok((name.clone(), load(&name).with_context(|| format!("`{name}`"))?))).collect()
}

fn npz(mut archive: zip::ZipArchive<Cursor<&Vec<u8>>>, reading: &Reading) -> Result<Tensors> {
    let names =
        archive.file_names().flatten().map(|name| name.trim_end_matches(".npy").to_string()).sorted().collect_vec();
    let mut load = |name: &str| {
        let mut entry = archive.by_name(&format!("{name}.npy"))?;
        let header = npyz::NpyHeader::from_reader(&mut entry)?;
        let stored = match header.dtype().descr().trim_matches('\'') {
            "<f4" => Stored::Float(Dtype::F32),
            "<f2" => Stored::Float(Dtype::F16),
            // NumPy has no bf16 of its own, and saves that of ml_dtypes as two raw bytes.
            "<V2" | "|V2" => Stored::Float(Dtype::Bf16),
            "<f8" => Stored::F64,
            "|b1" => Stored::Bool,
            "|u1" | "|i1" => Stored::Integer(1),
            "<i2" => Stored::Integer(2),
            "<i4" | "<u4" => Stored::Integer(4),
            "<i8" | "<u8" => Stored::Integer(8),
            other => bail!("its dtype {other} is not supported"),
        };
        let shape = header.shape().iter().map(|&size| size as usize).collect_vec();
        let mut bytes = Vec::new();
        entry.take((element_count(&shape)? * stored.size()) as u64).read_to_end(&mut bytes)?;
        let mut raw = Raw::new(stored, shape, &bytes)?;
        if header.order() == npyz::Order::Fortran {
            let reversed = raw.shape.iter().rev().copied().collect_vec();
            raw.values = ArrayViewD::from_shape(IxDyn(&reversed), &raw.values)?.t().iter().copied().collect();
        }
        Ok(raw)
    };
    let wanted = reading.wanted(&names.iter().map(String::as_str).collect_vec())?;
    wanted.into_iter().map(|name| Ok((name.clone(), load(&name).with_context(|| format!("`{name}`"))?))).collect()
}

/// Only PyTorch can read its pickles. It is told to load weights alone, so the file can run no code.
fn torch(path: &Path, reading: &Reading, python: &Path) -> Result<Tensors> {
    let converted = tempfile::NamedTempFile::new()?;
    let output = python_command(python, "capture")?.arg(path).arg(converted.path()).output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim().lines().last().unwrap_or("Python could not read it")
    );
    safetensors(&files::read(converted.path(), MAX_BYTES)?, reading)
}
