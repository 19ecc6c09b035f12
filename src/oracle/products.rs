//! The matrix products of a block of query rows with a tile of keys or values. All matrices are row-major.

use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, LinalgScalar};
use pulp::{Simd, WithSimd};

/// Up to this many rows, as in decoding, copying the tile for a blocked product costs more than the product.
const FEW_ROWS: usize = 4;

/// A loop over slices, since `extend` would be compiled apart from the caller's vector instructions.
#[inline(always)]
pub fn convert<A: Copy, B: Copy + Default>(from: &[A], into: &mut Vec<B>, change: impl Fn(A) -> B) {
    into.resize(from.len(), B::default());
    for (slot, &x) in into.iter_mut().zip(from) {
        *slot = change(x);
    }
}

pub fn matrix<T>(values: &[T], columns: usize) -> ArrayView2<'_, T> {
    ArrayView2::from_shape((values.len() / columns, columns), values).expect("buffers hold whole rows")
}

pub fn matrix_mut<T>(values: &mut [T], columns: usize) -> ArrayViewMut2<'_, T> {
    ArrayViewMut2::from_shape((values.len() / columns, columns), values).expect("buffers hold whole rows")
}

/// `scores = scale * q * transpose(k)`, where `q` and `k` have `width` columns.
#[inline(always)]
pub fn score(scale: f64, q: &[f64], k: &[f32], width: usize, scores: &mut [f64], copy: &mut Vec<f64>) {
    if q.len() <= FEW_ROWS * width {
        return pulp::Arch::new().dispatch(FewScores { scale, q, k, width, scores, copy });
    }
    convert(k, copy, f64::from);
    general_mat_mul(scale, &matrix(q, width), &matrix(copy, width).t(), 0.0, &mut matrix_mut(scores, k.len() / width));
}

/// The arguments of [`score`]. The compiler vectorises dot products badly, so these name their instructions.
struct FewScores<'a> {
    scale: f64,
    q: &'a [f64],
    k: &'a [f32],
    width: usize,
    scores: &'a mut [f64],
    copy: &'a mut Vec<f64>,
}

impl WithSimd for FewScores<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // Independent sums, which keep the multipliers busy.
        const KEYS: usize = 8;
        let FewScores { scale, q, k, width, scores, copy } = self;
        let keys = k.len() / width;
        for (first, k) in (0..).step_by(KEYS).zip(k.chunks(KEYS * width)) {
            convert(k, copy, f64::from);
            copy.resize(KEYS * width, 0.0);
            for (q, scores) in q.chunks_exact(width).zip(scores.chunks_exact_mut(keys)) {
                let (q, q_rest) = S::as_simd_f64s(q);
                let k: [_; KEYS] = std::array::from_fn(|key| &S::as_simd_f64s(&copy[key * width..]).0[..q.len()]);
                let mut sums = [simd.splat_f64s(0.0); KEYS];
                for (column, &q) in q.iter().enumerate() {
                    for key in 0..KEYS {
                        sums[key] = simd.mul_add_e_f64s(q, k[key][column], sums[key]);
                    }
                }
                for (score, sum, k) in itertools::izip!(&mut scores[first..], sums, copy.chunks_exact(width)) {
                    let rest = q_rest.iter().zip(&k[width - q_rest.len()..]);
                    *score = scale * rest.fold(simd.reduce_sum_f64s(sum), |sum, (q, k)| sum + q * k);
                }
            }
        }
    }
}

/// `sums += weights * change(v)`, where `v` and `sums` have `width` columns.
#[inline(always)]
pub fn accumulate<T: LinalgScalar + Default>(
    weights: &[T],
    v: &[f32],
    change: impl Fn(f32) -> T,
    width: usize,
    sums: &mut [T],
    copy: &mut Vec<T>,
) {
    let (keys, one) = (v.len() / width, T::one());
    if sums.len() > FEW_ROWS * width {
        convert(v, copy, change);
        return general_mat_mul(one, &matrix(weights, keys), &matrix(copy, width), one, &mut matrix_mut(sums, width));
    }
    for (weights, sums) in weights.chunks_exact(keys).zip(sums.chunks_exact_mut(width)) {
        // Four keys at a time, since the sums go through memory.
        let (fours, rest) = weights.as_chunks::<4>();
        for (w, v) in fours.iter().zip(v.chunks_exact(4 * width)) {
            let [a, b, c, d] = std::array::from_fn(|key| &v[key * width..][..width]);
            for (sum, &a, &b, &c, &d) in itertools::izip!(&mut *sums, a, b, c, d) {
                *sum = *sum + ((w[0] * change(a) + w[1] * change(b)) + (w[2] * change(c) + w[3] * change(d)));
            }
        }
        for (&weight, v) in rest.iter().zip(v[4 * fours.len() * width..].chunks_exact(width)) {
            sums.iter_mut().zip(v).for_each(|(sum, &v)| *sum = *sum + weight * change(v));
        }
    }
}
