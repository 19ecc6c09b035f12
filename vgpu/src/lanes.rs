//! One value for each lane of a warp, and the CPU's vector instructions that work on all of them.
//!
//! Most instructions are plain loops over a [`Row`], which the compiler vectorises. [`Simd::compile`] builds each
//! such loop once for every level of vector instructions, and picks one at run time.
#![allow(unsafe_code)]

use crate::run::{Context, Handler, Operands, Outcome};
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

pub(crate) const LANES: usize = 32;
/// A set of lanes, one bit for each.
pub(crate) type Mask = u32;
pub(crate) const ALL: Mask = u32::MAX;

/// A 32-bit register in every lane. A 64-bit register is two rows, and a predicate is a [`Mask`] in the first word.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Row(pub [u32; LANES]);

impl Row {
    pub const ZERO: Row = Row::splat(0);

    #[inline(always)]
    pub const fn splat(value: u32) -> Row {
        Row([value; LANES])
    }

    /// Changes each 16-bit half of each lane.
    #[inline(always)]
    pub fn map_halves(&self, change: impl Fn(u16) -> u16) -> Row {
        let mut row = *self;
        for half in bytemuck::cast_slice_mut::<u32, u16>(&mut row.0) {
            *half = change(*half);
        }
        row
    }

    #[inline(always)]
    pub fn from_fn(mut value: impl FnMut(usize) -> u32) -> Row {
        let mut row = Row::ZERO;
        for lane in 0..LANES {
            row.0[lane] = value(lane);
        }
        row
    }
}

/// Builds a row from an expression, which is always inlined so that it is vectorised.
macro_rules! row {
    (|$lane:ident| $value:expr) => {{
        let mut row = $crate::lanes::Row::ZERO;
        for $lane in 0..$crate::lanes::LANES {
            row.0[$lane] = $value;
        }
        row
    }};
}
pub(crate) use row;

impl std::ops::Index<usize> for Row {
    type Output = u32;

    #[inline(always)]
    fn index(&self, lane: usize) -> &u32 {
        &self.0[lane]
    }
}

/// The lanes of a mask, in order.
#[inline(always)]
pub(crate) fn each(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = mask.trailing_zeros() as usize % LANES;
        (mask != 0).then(|| mask &= mask - 1).map(|()| lane)
    })
}

/// The lowest lane of a mask that is not empty.
#[inline(always)]
pub(crate) fn first(mask: Mask) -> usize {
    mask.trailing_zeros() as usize % LANES
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// A level of vector instructions that this CPU has. Results have the same bits at every level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd(Level);

impl Simd {
    pub(crate) const PORTABLE: Simd = Simd(Level::Portable);

    /// From the narrowest to the widest.
    pub fn available() -> Vec<Simd> {
        let mut levels = vec![Simd(Level::Portable)];
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") && has!("f16c") && has!("bmi1") && has!("bmi2") && has!("popcnt") {
                levels.push(Simd(Level::Avx2));
                if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
                    levels.push(Simd(Level::Avx512));
                }
            }
        }
        levels
    }

    pub fn widest() -> Simd {
        Simd::available().pop().unwrap_or(Simd(Level::Portable))
    }

    #[inline(always)]
    pub(crate) fn level(self) -> Level {
        self.0
    }

    /// `body` must be `#[inline(always)]`, and is then given its level as a constant.
    pub(crate) fn compile<F>(self, body: F) -> Handler
    where
        F: Fn(Simd, &mut Context, &Operands, Mask) -> Outcome + Send + Sync + 'static,
    {
        // A closure takes on the target features of the function that it is written in.
        macro_rules! level {
            ($level:ident, $features:literal) => {{
                #[target_feature(enable = $features)]
                fn build<F>(body: F) -> Handler
                where
                    F: Fn(Simd, &mut Context, &Operands, Mask) -> Outcome + Send + Sync + 'static,
                {
                    Box::new(move |context, operands, on| body(Simd(Level::$level), context, operands, on))
                }
                // SAFETY: a `Simd` holds only a level whose features `available` has found.
                unsafe { build(body) }
            }};
        }
        match self.0 {
            Level::Portable => {
                Box::new(move |context, operands, on| body(Simd(Level::Portable), context, operands, on))
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => level!(Avx2, "avx2,fma,f16c,bmi1,bmi2,popcnt"),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => level!(Avx512, "avx2,fma,f16c,bmi1,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl"),
        }
    }

    /// The lanes whose value has its top bit set.
    #[inline(always)]
    pub(crate) fn signs(self, row: &Row) -> Mask {
        match self.0 {
            Level::Portable => (0..LANES).fold(0, |mask, lane| mask | row[lane] >> 31 << lane),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the CPU has this level, and a row is exactly four such vectors.
            Level::Avx2 => unsafe {
                let [a, b, c, d]: [__m256; 4] = std::mem::transmute(*row);
                let low = _mm256_movemask_ps(a) | _mm256_movemask_ps(b) << 8;
                (low | _mm256_movemask_ps(c) << 16 | _mm256_movemask_ps(d) << 24) as u32
            },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the CPU has this level, and a row is exactly two such vectors.
            Level::Avx512 => unsafe {
                let [low, high]: [__m512i; 2] = std::mem::transmute(*row);
                u32::from(_mm512_movepi32_mask(low)) | u32::from(_mm512_movepi32_mask(high)) << 16
            },
        }
    }

    /// `chosen` in the lanes of the mask, and `others` in the rest.
    #[inline(always)]
    pub(crate) fn select(self, mask: Mask, chosen: &Row, others: &Row) -> Row {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the CPU has this level, and a row is exactly two such vectors.
            Level::Avx512 => unsafe {
                let [[a, b], [c, d]]: [[__m512i; 2]; 2] = std::mem::transmute([*others, *chosen]);
                let halves =
                    [_mm512_mask_blend_epi32(mask as u16, a, c), _mm512_mask_blend_epi32((mask >> 16) as u16, b, d)];
                std::mem::transmute::<[__m512i; 2], Row>(halves)
            },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the CPU has this level, and a row is exactly four such vectors.
            Level::Avx2 => unsafe {
                let [mut parts, chosen, flags]: [[__m256i; 4]; 3] =
                    std::mem::transmute([*others, *chosen, flags_of(mask)]);
                for part in 0..4 {
                    let changes = _mm256_and_si256(_mm256_xor_si256(parts[part], chosen[part]), flags[part]);
                    parts[part] = _mm256_xor_si256(parts[part], changes);
                }
                std::mem::transmute::<[__m256i; 4], Row>(parts)
            },
            Level::Portable => {
                let flags = flags_of(mask);
                row!(|lane| others[lane] ^ (others[lane] ^ chosen[lane]) & flags[lane])
            }
        }
    }

    /// Whether no bit is set in any of the mask's lanes.
    #[inline(always)]
    pub(crate) fn is_zero(self, row: &Row, mask: Mask) -> bool {
        let row = self.select(mask, row, &Row::ZERO);
        match self.0 {
            Level::Portable => row.0.iter().fold(0, |all, bits| all | bits) == 0,
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the CPU has this level, and a row is exactly four such vectors.
            Level::Avx2 => unsafe {
                let [a, b, c, d]: [__m256i; 4] = std::mem::transmute(row);
                let all = _mm256_or_si256(_mm256_or_si256(a, b), _mm256_or_si256(c, d));
                _mm256_testz_si256(all, all) == 1
            },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the CPU has this level, and a row is exactly two such vectors.
            Level::Avx512 => unsafe {
                let [low, high]: [__m512i; 2] = std::mem::transmute(row);
                let all = _mm512_or_si512(low, high);
                _mm512_test_epi32_mask(all, all) == 0
            },
        }
    }

    /// Each lane takes the value of the lane that `sources` names.
    #[inline(always)]
    pub(crate) fn permute(self, row: &Row, sources: &Row) -> Row {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the CPU has this level, and a row is exactly two such vectors.
            Level::Avx512 => unsafe {
                let [[low, high], [a, b]]: [[__m512i; 2]; 2] = std::mem::transmute([*row, *sources]);
                let halves = [_mm512_permutex2var_epi32(low, a, high), _mm512_permutex2var_epi32(low, b, high)];
                std::mem::transmute::<[__m512i; 2], Row>(halves)
            },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the CPU has this level, and a row is exactly four such vectors.
            Level::Avx2 => unsafe {
                let [a, b, c, d]: [__m256; 4] = std::mem::transmute(*row);
                let mut parts: [__m256i; 4] = std::mem::transmute(*sources);
                for part in &mut parts {
                    let is_odd = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(*part));
                    let is_upper = _mm256_castsi256_ps(_mm256_slli_epi32::<27>(*part));
                    let lower = _mm256_blendv_ps(
                        _mm256_permutevar8x32_ps(a, *part),
                        _mm256_permutevar8x32_ps(b, *part),
                        is_odd,
                    );
                    let upper = _mm256_blendv_ps(
                        _mm256_permutevar8x32_ps(c, *part),
                        _mm256_permutevar8x32_ps(d, *part),
                        is_odd,
                    );
                    *part = _mm256_castps_si256(_mm256_blendv_ps(lower, upper, is_upper));
                }
                std::mem::transmute::<[__m256i; 4], Row>(parts)
            },
            Level::Portable => row!(|lane| row[sources[lane] as usize % LANES]),
        }
    }
}

/// A [`flag`] for each lane. It is looked up, since a compiler that sees through it picks masked stores, which are slow.
#[inline(always)]
fn flags_of(mask: Mask) -> Row {
    #[repr(align(32))]
    struct Table([[u32; 8]; 256]);
    static FLAGS: Table = {
        let (mut table, mut index) = ([[0; 8]; 256], 0);
        while index < 256 * 8 {
            table[index / 8][index % 8] = ((index as u32 / 8) >> (index % 8) & 1).wrapping_neg();
            index += 1;
        }
        Table(table)
    };
    let mut row = Row::ZERO;
    for (part, byte) in row.0.as_chunks_mut().0.iter_mut().zip(mask.to_le_bytes()) {
        *part = FLAGS.0[usize::from(byte)];
    }
    row
}

/// All ones or all zeros, as vector comparisons give.
#[inline(always)]
pub(crate) fn flag(condition: bool) -> u32 {
    u32::from(condition).wrapping_neg()
}

/// The lanes in which a condition holds.
macro_rules! lanes_where {
    ($simd:expr, |$lane:ident| $condition:expr) => {
        $simd.signs(&$crate::lanes::row!(|$lane| $crate::lanes::flag($condition)))
    };
}
pub(crate) use lanes_where;

/// What one lane holds, in one row or two.
pub(crate) trait Value: Copy {
    const ROWS: usize;

    fn from_words(low: u32, high: u32) -> Self;
    fn words(self) -> [u32; 2];
}

macro_rules! values {
    ($($ty:ty, $rows:literal, |$low:ident, $high:ident| $from:expr, |$x:ident| $bits:expr;)*) => {$(
        impl Value for $ty {
            const ROWS: usize = $rows;

            #[inline(always)]
            fn from_words($low: u32, $high: u32) -> $ty {
                $from
            }

            #[inline(always)]
            fn words(self) -> [u32; 2] {
                let $x = self;
                $bits
            }
        }
    )*};
}

values! {
    u32, 1, |low, _high| low, |x| [x, 0];
    i32, 1, |low, _high| low as i32, |x| [x as u32, 0];
    f32, 1, |low, _high| f32::from_bits(low), |x| [x.to_bits(), 0];
    [u32; 2], 2, |low, high| [low, high], |x| x;
    u64, 2, |low, high| u64::from(low) | u64::from(high) << 32, |x| [x as u32, (x >> 32) as u32];
    i64, 2, |low, high| u64::from_words(low, high) as i64, |x| (x as u64).words();
    f64, 2, |low, high| f64::from_bits(u64::from_words(low, high)), |x| x.to_bits().words();
}
