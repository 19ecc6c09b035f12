//! Named ways to fill a tensor.
//!
//! Reproducers store recipes, so **a pattern's output never changes**: add a
//! new pattern instead. Each value is a function of the seed and its own
//! index, in integer and basic float arithmetic alone, so a slice of a recipe
//! is a recipe and every machine gets the same bits.

use super::{COLUMN, Dims, indices};
use crate::simd::vectorised;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Pattern {
    /// The same value throughout.
    Constant { value: f32 },
    /// Bell-shaped, and never further than 3.5 spreads from the mean.
    Normal { mean: f32, spread: f32 },
    /// Bell-shaped, with one value in 64 made 16 times larger.
    Outliers { spread: f32 },
    /// Random whole multiples of `step`, from `-levels` to `levels`.
    Steps { step: f32, levels: u32 },
    /// Rises by `step` from each row to the next.
    Ramp { start: f32, step: f32 },
    /// Each row has a single 1, which moves one column along per row.
    OneHot { period: usize },
    /// Bell-shaped around 0, with -inf in place of a value at the given probability.
    Holes { spread: f32, density: f32 },
    /// Ones with the given probability, else zeros, in square blocks.
    Blocks { size: usize, density: f32 },
    /// `value` in a run of rows, and 0 in the others.
    Spike { first: usize, rows: usize, value: f32 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    pub fill: Pattern,
    /// Columns that follow another pattern than `fill`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<(usize, Pattern)>,
    pub seed: u32,
    /// This many leading rows are the same in every batch entry, like a shared prompt.
    #[serde(default)]
    pub shared_rows: usize,
    /// Where the tensor starts, if it was cut out of a larger one.
    #[serde(default)]
    pub origin: Dims,
}

/// The SplitMix64 finaliser: a fixed, well-mixed hash of one word.
#[inline(always)]
pub fn mix(word: u64) -> u64 {
    let z = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// The sum of four uniform 16-bit numbers, scaled to variance 1.
#[inline(always)]
fn bell(bits: u64) -> f32 {
    let pairs = (bits & 0x0000_ffff_0000_ffff) + ((bits >> 16) & 0x0000_ffff_0000_ffff);
    let sum = (pairs as u32).wrapping_add((pairs >> 32) as u32) as i32;
    (sum - 131_070) as f32 * (1.0 / 37_837.0)
}

impl Pattern {
    /// Fills `out` with the columns from `first` on, of one row of one head.
    #[inline(always)]
    fn fill_row(self, head_key: u64, row: usize, first: usize, out: &mut [f32]) {
        let row_key = |row: usize| mix(head_key.wrapping_add(row as u64));
        let key = row_key(row);
        let bits = |column: usize| mix(key.wrapping_add(column as u64));
        let slots = out.iter_mut().enumerate().map(|(c, slot)| (first.wrapping_add(c), slot));
        match self {
            Pattern::Constant { value } => out.fill(value),
            Pattern::Spike { first, rows, value } => out.fill(if row.wrapping_sub(first) < rows { value } else { 0.0 }),
            Pattern::Ramp { start, step } => out.fill(start + step * row as f32),
            Pattern::Normal { mean, spread } => slots.for_each(|(c, x)| *x = mean + spread * bell(bits(c))),
            Pattern::Outliers { spread } => slots.for_each(|(c, x)| {
                let gain = if bits(c) % 64 == 0 { 16.0 } else { 1.0 };
                *x = spread * gain * bell(bits(c));
            }),
            Pattern::Holes { spread, density } => slots.for_each(|(c, x)| {
                let is_hole = ((mix(bits(c)) >> 48) as f32) < density * 65_536.0;
                *x = if is_hole { f32::NEG_INFINITY } else { spread * bell(bits(c)) };
            }),
            Pattern::Steps { step, levels } => slots.for_each(|(c, x)| {
                let level = (bits(c) % (2 * u64::from(levels) + 1)) as i64 - i64::from(levels);
                *x = step * level as f32;
            }),
            Pattern::OneHot { period } => {
                let period = period.max(1);
                let hot = row.wrapping_add((head_key % period as u64) as usize) % period;
                slots.for_each(|(c, x)| *x = f32::from(c == hot));
            }
            Pattern::Blocks { size, density } => {
                let size = size.max(1);
                let key = row_key(row / size);
                slots.for_each(|(c, x)| {
                    let draw = (mix(key.wrapping_add((c / size) as u64)) >> 48) as f32;
                    *x = f32::from(draw < density * 65_536.0);
                });
            }
        }
    }

    /// The same pattern with every value multiplied by `gain`, where it has a magnitude.
    pub fn times(self, gain: f32) -> Pattern {
        match self {
            Pattern::Constant { value } => Pattern::Constant { value: value * gain },
            Pattern::Normal { mean, spread } => Pattern::Normal { mean: mean * gain, spread: spread * gain },
            Pattern::Outliers { spread } => Pattern::Outliers { spread: spread * gain },
            Pattern::Steps { step, levels } => Pattern::Steps { step: step * gain, levels },
            Pattern::Ramp { start, step } => Pattern::Ramp { start: start * gain, step: step * gain },
            Pattern::Holes { spread, density } => Pattern::Holes { spread: spread * gain, density },
            Pattern::Spike { first, rows, value } => Pattern::Spike { first, rows, value: value * gain },
            Pattern::OneHot { .. } | Pattern::Blocks { .. } => self,
        }
    }
}

impl Recipe {
    pub fn new(fill: Pattern, seed: u32) -> Recipe {
        Recipe { fill, columns: Vec::new(), seed, shared_rows: 0, origin: [0; 4] }
    }

    pub fn constant(value: f32) -> Recipe {
        Recipe::new(Pattern::Constant { value }, 0)
    }

    pub fn normal(spread: f32, seed: u32) -> Recipe {
        Recipe::new(Pattern::Normal { mean: 0.0, spread }, seed)
    }

    pub fn with_column(mut self, column: usize, pattern: Pattern) -> Recipe {
        self.columns.push((column, pattern));
        self
    }

    pub fn times(mut self, gain: f32) -> Recipe {
        self.fill = self.fill.times(gain);
        self.columns.iter_mut().for_each(|(_, pattern)| *pattern = pattern.times(gain));
        self
    }

    /// One-hot values have no magnitude to lower, so small random ones take their place.
    pub fn smaller(self) -> Recipe {
        if self.fill.times(0.5) == self.fill { Recipe::normal(0.25, self.seed) } else { self.times(0.25) }
    }

    pub(super) fn fill(&self, dims: Dims, values: &mut [f32]) {
        let [batch, heads, rows, width] = dims;
        let first = self.origin[COLUMN];
        let starts = indices([batch, heads, rows, 1]);
        vectorised!({
            for (index, out) in starts.zip(values.chunks_mut(width.max(1))) {
                let [b, h, row] = [0, 1, 2].map(|axis| index[axis].wrapping_add(self.origin[axis]));
                let b = if row < self.shared_rows { 0 } else { b };
                let head_key = mix(mix(mix(self.seed.into()) ^ b as u64) ^ h as u64);
                self.fill.fill_row(head_key, row, first, out);
                for &(column, pattern) in &self.columns {
                    if let Some(slot) = column.checked_sub(first).and_then(|c| out.get_mut(c..=c)) {
                        pattern.fill_row(head_key, row, column, slot);
                    }
                }
            }
        });
    }
}
