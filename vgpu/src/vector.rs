//! The inner loop of `mma`, in the CPU's own vector instructions. Compilers do not find its shuffles by themselves.
#![allow(unsafe_code)]

use crate::Simd;
use crate::lanes::{LANES, Level, Row};
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

/// What is gathered over the pairs of an element of A and one of B.
#[derive(Clone, Copy)]
pub(crate) enum Fold<'a> {
    /// The largest `a + b`, as integers, in each 16-bit half.
    LargestSum,
    /// The sum of `a * b`, as floats.
    Sum,
    /// The sum of `a * b * scale`, with each truncated to an integer. The starting value is a float, and is treated alike.
    TruncatedUnits { scales: &'a [Row; 4] },
}

/// Folds a block of a matrix product into a warp's four results.
///
/// `factors` are A's upper lines, its lower lines and B, each with a row for each value that a word packs.
/// A lane meets the four lanes of its quad in A. In B, it meets element `8 * word + 4 * (result % 2) + lane % 4`.
#[inline(always)]
pub(crate) fn fold_products<const PACKED: usize>(
    simd: Simd,
    fold: Fold,
    factors: &[[Row; PACKED]; 3],
    results: &mut [Row; 4],
) {
    // SAFETY: a `Simd` holds only a level that the CPU has.
    unsafe {
        match simd.level() {
            Level::Portable => fold_with::<[u32; 4], PACKED>(fold, factors, results),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => fold_with::<__m256i, PACKED>(fold, factors, results),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => fold_with::<__m512i, PACKED>(fold, factors, results),
        }
    }
}

/// The lower and the upper f16 of each lane, as f32, if the CPU has an instruction for that.
#[inline(always)]
pub(crate) fn widen_halves(simd: Simd, words: &Row) -> Option<[Row; 2]> {
    match simd.level() {
        Level::Portable => None,
        #[cfg(target_arch = "x86_64")]
        // SAFETY: both levels include these instructions.
        Level::Avx2 | Level::Avx512 => unsafe {
            let order =
                _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
            let mut rows = [Row::ZERO; 2];
            for start in (0..LANES).step_by(8) {
                let sorted = _mm256_permute4x64_epi64::<0xd8>(_mm256_shuffle_epi8(__m256i::load(words, start), order));
                _mm256_castps_si256(_mm256_cvtph_ps(_mm256_castsi256_si128(sorted))).store(&mut rows[0], start);
                _mm256_castps_si256(_mm256_cvtph_ps(_mm256_extracti128_si256::<1>(sorted))).store(&mut rows[1], start);
            }
            Some(rows)
        },
    }
}

/// # Safety
/// The CPU must have `V`'s instructions.
#[inline(always)]
unsafe fn fold_with<V: Vector, const PACKED: usize>(
    fold: Fold,
    [upper, lower, b]: &[[Row; PACKED]; 3],
    results: &mut [Row; 4],
) {
    // SAFETY: the caller has checked the CPU.
    unsafe {
        for start in (0..LANES).step_by(V::WIDTH) {
            let mut totals = [V::load(&results[0], start); 4];
            let mut scales = totals;
            for result in 0..4 {
                totals[result] = V::load(&results[result], start);
                if let Fold::TruncatedUnits { scales: rows } = fold {
                    scales[result] = V::load(&rows[result], start);
                    totals[result] = totals[result].multiply(scales[result]).truncate();
                }
            }
            for part in 0..PACKED {
                let quads = [V::load(&upper[part], start).spread(), V::load(&lower[part], start).spread()];
                for (word, columns) in b[part].0.as_chunks::<8>().0.iter().enumerate() {
                    for (result, total) in totals.iter_mut().enumerate() {
                        let (a, b) = (quads[result / 2][word], V::repeat(&columns.as_chunks().0[result % 2]));
                        *total = match fold {
                            Fold::LargestSum => total.max_halves(a.add_halves(b)),
                            Fold::Sum => total.add_floats(a.multiply(b)),
                            Fold::TruncatedUnits { .. } => total.add(a.multiply(b).multiply(scales[result]).truncate()),
                        };
                    }
                }
            }
            for (result, total) in results.iter_mut().zip(totals) {
                total.store(result, start);
            }
        }
    }
}

/// Some lanes of a row. Each method that is unsafe needs the CPU to have the type's instructions.
trait Vector: Copy {
    const WIDTH: usize = size_of::<Self>() / 4;

    #[inline(always)]
    fn load(row: &Row, start: usize) -> Self {
        // SAFETY: the slice is as long as a vector, for which any bits are a value.
        unsafe { row.0[start..start + Self::WIDTH].as_ptr().cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    fn store(self, row: &mut Row, start: usize) {
        // SAFETY: the slice is as long as a vector.
        unsafe { row.0[start..start + Self::WIDTH].as_mut_ptr().cast::<Self>().write_unaligned(self) }
    }

    /// The same four values in every quad.
    unsafe fn repeat(quad: &[u32; 4]) -> Self;
    /// For each place in a quad, a vector in which each quad is filled with its own value at that place.
    unsafe fn spread(self) -> [Self; 4];
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn add_halves(self, other: Self) -> Self;
    unsafe fn max_halves(self, other: Self) -> Self;
    unsafe fn add_floats(self, other: Self) -> Self;
    unsafe fn multiply(self, other: Self) -> Self;
    /// A float that is out of range gives any value.
    unsafe fn truncate(self) -> Self;
}

#[inline(always)]
fn zip(a: [u32; 4], b: [u32; 4], combine: impl Fn(u32, u32) -> u32) -> [u32; 4] {
    std::array::from_fn(|lane| combine(a[lane], b[lane]))
}

#[inline(always)]
fn zip_halves(a: [u32; 4], b: [u32; 4], combine: impl Fn(i16, i16) -> i16) -> [u32; 4] {
    let [a, b]: [[i16; 8]; 2] = bytemuck::cast([a, b]);
    bytemuck::cast::<[i16; 8], _>(std::array::from_fn(|half| combine(a[half], b[half])))
}

impl Vector for [u32; 4] {
    unsafe fn repeat(quad: &[u32; 4]) -> Self {
        *quad
    }

    unsafe fn spread(self) -> [Self; 4] {
        self.map(|value| [value; 4])
    }

    unsafe fn add(self, other: Self) -> Self {
        zip(self, other, u32::wrapping_add)
    }

    unsafe fn add_halves(self, other: Self) -> Self {
        zip_halves(self, other, i16::wrapping_add)
    }

    unsafe fn max_halves(self, other: Self) -> Self {
        zip_halves(self, other, i16::max)
    }

    unsafe fn add_floats(self, other: Self) -> Self {
        zip(self, other, |a, b| (f32::from_bits(a) + f32::from_bits(b)).to_bits())
    }

    unsafe fn multiply(self, other: Self) -> Self {
        zip(self, other, |a, b| (f32::from_bits(a) * f32::from_bits(b)).to_bits())
    }

    unsafe fn truncate(self) -> Self {
        self.map(|bits| f32::from_bits(bits) as i32 as u32)
    }
}

#[cfg(target_arch = "x86_64")]
macro_rules! x86_vector {
    ($ty:ty: $repeat:ident $shuffle:ident $add:ident $add_halves:ident $max_halves:ident $add_floats:ident
     $multiply:ident $truncate:ident $to_floats:ident $to_bits:ident) => {
        // Each body is one instruction, which the caller has checked the CPU for.
        #[allow(unsafe_op_in_unsafe_fn)]
        impl Vector for $ty {
            #[inline(always)]
            unsafe fn repeat(quad: &[u32; 4]) -> Self {
                $repeat(_mm_loadu_si128(quad.as_ptr().cast()))
            }

            #[inline(always)]
            unsafe fn spread(self) -> [Self; 4] {
                [$shuffle::<0x00>(self), $shuffle::<0x55>(self), $shuffle::<0xaa>(self), $shuffle::<0xff>(self)]
            }

            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                $add(self, other)
            }

            #[inline(always)]
            unsafe fn add_halves(self, other: Self) -> Self {
                $add_halves(self, other)
            }

            #[inline(always)]
            unsafe fn max_halves(self, other: Self) -> Self {
                $max_halves(self, other)
            }

            #[inline(always)]
            unsafe fn add_floats(self, other: Self) -> Self {
                $to_bits($add_floats($to_floats(self), $to_floats(other)))
            }

            #[inline(always)]
            unsafe fn multiply(self, other: Self) -> Self {
                $to_bits($multiply($to_floats(self), $to_floats(other)))
            }

            #[inline(always)]
            unsafe fn truncate(self) -> Self {
                $truncate($to_floats(self))
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
x86_vector!(__m256i: _mm256_broadcastsi128_si256 _mm256_shuffle_epi32 _mm256_add_epi32 _mm256_add_epi16 _mm256_max_epi16
    _mm256_add_ps _mm256_mul_ps _mm256_cvttps_epi32 _mm256_castsi256_ps _mm256_castps_si256);
#[cfg(target_arch = "x86_64")]
x86_vector!(__m512i: _mm512_broadcast_i32x4 _mm512_shuffle_epi32 _mm512_add_epi32 _mm512_add_epi16 _mm512_max_epi16
    _mm512_add_ps _mm512_mul_ps _mm512_cvttps_epi32 _mm512_castsi512_ps _mm512_castps_si512);
