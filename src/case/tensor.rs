//! A four-axis tensor of plain numbers. Its dtype says which numbers it may hold; only `call` turns them into bytes.

use super::{Dtype, Recipe, Storage, mix};
use crate::simd::vectorised;
use itertools::Itertools;
use std::sync::Arc;

/// Sizes or an index along batch, head, row and column.
pub type Dims = [usize; 4];
/// A query row: batch entry, query head and row.
pub type RowIndex = [usize; 3];
pub const BATCH: usize = 0;
pub const HEAD: usize = 1;
pub const ROW: usize = 2;
pub const COLUMN: usize = 3;

/// Every index of a tensor, in storage order.
pub fn indices(dims: Dims) -> impl Iterator<Item = Dims> {
    let mut next = [0; 4];
    (0..dims.iter().product()).map(move |_: usize| {
        let current = next;
        for axis in (0..4).rev() {
            next[axis] += 1;
            if next[axis] < dims[axis] {
                break;
            }
            next[axis] = 0;
        }
        current
    })
}

#[derive(Clone, Debug, Default)]
pub struct Tensor {
    dims: Dims,
    dtype: Dtype,
    values: Arc<Vec<f32>>,
    /// Kept while it still gives exactly `values`, so that files stay short.
    recipe: Option<Recipe>,
    pub storage: Storage,
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Tensor) -> bool {
        (self.dims, self.dtype, self.storage, &self.recipe) == (other.dims, other.dtype, other.storage, &other.recipe)
            && (Arc::ptr_eq(&self.values, &other.values) || self.values == other.values)
    }
}

impl Tensor {
    /// It has no values yet, and stands in the outline of a case that is being drawn.
    pub fn outline(dims: Dims, dtype: Dtype) -> Tensor {
        Tensor { dims, dtype, ..Tensor::default() }
    }

    /// Rounds `values`, given in row-major order, to `dtype`.
    ///
    /// # Panics
    /// If their number is not the product of `dims`.
    pub fn new(dims: Dims, dtype: Dtype, mut values: Vec<f32>) -> Tensor {
        dtype.round_all(&mut values);
        Tensor::exact(dims, dtype, values)
    }

    /// Like [`Tensor::new`], for values that the dtype holds already.
    pub fn exact(dims: Dims, dtype: Dtype, values: Vec<f32>) -> Tensor {
        assert_eq!(values.len(), dims.iter().product::<usize>());
        Tensor { dims, dtype, values: Arc::new(values), recipe: None, storage: Storage::default() }
    }

    pub fn from_fn(dims: Dims, dtype: Dtype, value: impl FnMut(Dims) -> f32) -> Tensor {
        Tensor::new(dims, dtype, indices(dims).map(value).collect())
    }

    pub fn from_recipe(dims: Dims, dtype: Dtype, recipe: Recipe) -> Tensor {
        let mut values = vec![0.0; dims.iter().product()];
        recipe.fill(dims, &mut values);
        Tensor { recipe: Some(recipe), ..Tensor::new(dims, dtype, values) }
    }

    pub fn dims(&self) -> Dims {
        self.dims
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    pub fn recipe(&self) -> Option<&Recipe> {
        self.recipe.as_ref()
    }

    #[inline(always)]
    pub fn row(&self, batch: usize, head: usize, row: usize) -> &[f32] {
        self.rows(batch, head, row..row + 1)
    }

    #[inline(always)]
    pub fn rows(&self, batch: usize, head: usize, rows: std::ops::Range<usize>) -> &[f32] {
        let first = (batch * self.dims[HEAD] + head) * self.dims[ROW];
        &self.values[(first + rows.start) * self.dims[COLUMN]..(first + rows.end) * self.dims[COLUMN]]
    }

    pub fn at(&self, [batch, head, row, column]: Dims) -> f32 {
        self.row(batch, head, row)[column]
    }

    pub fn largest(&self) -> f32 {
        // The bits of a non-negative float order as integers, and integer maxima vectorise.
        f32::from_bits(vectorised!({
            let mut largest = 0;
            for x in self.values.iter() {
                largest = x.abs().to_bits().max(largest);
            }
            largest
        }))
    }

    pub fn checksum(&self) -> u64 {
        self.values.iter().fold(0, |sum, x| mix(sum ^ u64::from(x.to_bits())))
    }

    /// Other values, of any shape, in the same dtype and storage.
    pub fn refilled(&self, dims: Dims, recipe: Recipe) -> Tensor {
        Tensor { storage: self.storage, ..Tensor::from_recipe(dims, self.dtype, recipe) }
    }

    /// Like [`Tensor::refilled`], from a function of the index.
    pub fn rebuilt(&self, dims: Dims, value: impl FnMut(Dims) -> f32) -> Tensor {
        Tensor { storage: self.storage, ..Tensor::from_fn(dims, self.dtype, value) }
    }

    pub fn stored_as(self, storage: Storage) -> Tensor {
        Tensor { storage, ..self }
    }

    pub fn map(&self, change: impl Fn(f32) -> f32) -> Tensor {
        self.rebuilt(self.dims, |index| change(self.at(index)))
    }

    pub fn cast(&self, dtype: Dtype) -> Tensor {
        let cast = match &self.recipe {
            Some(recipe) => Tensor::from_recipe(self.dims, dtype, recipe.clone()),
            None => Tensor::new(self.dims, dtype, self.values.to_vec()),
        };
        Tensor { storage: self.storage, ..cast }
    }

    /// The same dtype, with values that `dtype` holds too.
    pub fn in_precision_of(&self, dtype: Dtype) -> Tensor {
        self.map(|x| dtype.round(x))
    }

    pub fn with_rows(&self, rows: impl Iterator<Item = RowIndex>, value: impl Fn(RowIndex, usize) -> f32) -> Tensor {
        let ([_, heads, length, width], mut values) = (self.dims, self.values.to_vec());
        for (row @ [b, h, i], column) in rows.cartesian_product(0..width) {
            values[((b * heads + h) * length + i) * width + column] = value(row, column);
        }
        Tensor::new(self.dims, self.dtype, values)
    }

    /// Longer along one axis, with `beyond` in the new positions or else the last one over again.
    pub fn extended(&self, axis: usize, length: usize, beyond: Option<f32>) -> Tensor {
        let mut dims = self.dims;
        dims[axis] = length;
        self.rebuilt(dims, |at| beyond.filter(|_| at[axis] >= self.dims[axis]).unwrap_or(self.broadcast_at(at)))
    }

    /// With its first position along one axis in place of every other.
    pub fn first_along(&self, axis: usize) -> Tensor {
        if self.dims[axis] == 1 { self.clone() } else { self.select(axis, &vec![0; self.dims[axis]]) }
    }

    /// The listed positions along one axis.
    pub fn select(&self, axis: usize, kept: &[usize]) -> Tensor {
        let mut dims = self.dims;
        dims[axis] = kept.len();
        let inner: usize = dims[axis + 1..].iter().product();
        let mut values = Vec::with_capacity(dims.iter().product());
        for outer in self.values.chunks(inner * self.dims[axis]) {
            kept.iter().for_each(|&i| values.extend_from_slice(&outer[i * inner..][..inner]));
        }
        let is_slice = kept.windows(2).all(|pair| pair[1] == pair[0] + 1);
        let mut recipe = self.recipe.clone().filter(|_| is_slice);
        if let (Some(recipe), Some(&first)) = (&mut recipe, kept.first()) {
            recipe.origin[axis] = recipe.origin[axis].wrapping_add(first);
        }
        Tensor { dims, values: Arc::new(values), recipe, ..*self }
    }
}
