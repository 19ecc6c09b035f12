//! Matrices that carry a second one of sizes or errors, so that a product and its bound are computed alike.

use super::products::{matrix, matrix_mut};
use ndarray::ArrayView2;
use ndarray::linalg::general_mat_mul;
use std::ops::Range;

/// Row-major. Each of the `sizes` is the magnitude of its value, or a bound on that value's error.
pub(super) struct Paired {
    pub values: Vec<f64>,
    pub sizes: Vec<f64>,
    pub width: usize,
}

/// Some of the rows of a [`Paired`], or their transpose.
#[derive(Clone, Copy)]
pub(super) struct View<'a>([ArrayView2<'a, f64>; 2]);

impl View<'_> {
    pub fn transposed(self) -> Self {
        View(self.0.map(ArrayView2::reversed_axes))
    }
}

impl Paired {
    pub fn zeros(rows: usize, width: usize) -> Paired {
        Paired { values: vec![0.0; rows * width], sizes: vec![0.0; rows * width], width }
    }

    #[inline(always)]
    pub fn of_rows<'a>(rows: impl ExactSizeIterator<Item = &'a [f32]>, width: usize) -> Paired {
        let mut paired = Paired::zeros(rows.len(), width);
        for (index, row) in rows.enumerate() {
            let (values, sizes) = paired.row_mut(index);
            for (value, size, &x) in itertools::izip!(values, sizes, row) {
                (*value, *size) = (x.into(), x.abs().into());
            }
        }
        paired
    }

    /// The products of each row of `a` with each row of `b`.
    pub fn of_products(a: View, b: View) -> Paired {
        let mut products = Paired::zeros(a.0[0].nrows(), b.0[0].nrows());
        products.add_product(0, a, b.transposed());
        products
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> (&[f64], &[f64]) {
        (&self.values[index * self.width..][..self.width], &self.sizes[index * self.width..][..self.width])
    }

    #[inline(always)]
    pub fn row_mut(&mut self, index: usize) -> (&mut [f64], &mut [f64]) {
        (&mut self.values[index * self.width..][..self.width], &mut self.sizes[index * self.width..][..self.width])
    }

    pub fn view(&self, rows: Range<usize>) -> View<'_> {
        View(
            [&self.values, &self.sizes]
                .map(|it| matrix(&it[rows.start * self.width..rows.end * self.width], self.width)),
        )
    }

    pub fn whole(&self) -> View<'_> {
        self.view(0..self.values.len() / self.width)
    }

    /// Adds `a * b` to the rows from `first` on.
    pub fn add_product(&mut self, first: usize, a: View, b: View) {
        for (sums, a, b) in itertools::izip!([&mut self.values, &mut self.sizes], a.0, b.0) {
            let sums = &mut sums[first * self.width..][..a.nrows() * self.width];
            general_mat_mul(1.0, &a, &b, 1.0, &mut matrix_mut(sums, self.width));
        }
    }
}
