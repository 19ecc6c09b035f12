//! Branch-free float64 functions that the compiler can vectorise.

/// Within 2 ulp of `e^x`. Gives 0 below -700 and saturates above 700.
#[inline(always)]
pub fn exp(x: f64) -> f64 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f64 = 6_755_399_441_055_744.0;
    const LN2_HIGH: f64 = 0.693_147_180_369_123_8;
    const LN2_LOW: f64 = 1.908_214_929_270_587_7e-10;
    let clamped = if x < -700.0 { -700.0 } else { x };
    let clamped = if clamped > 700.0 { 700.0 } else { clamped };
    let shifted = clamped * std::f64::consts::LOG2_E + ROUNDER;
    let whole = shifted - ROUNDER;
    let r = (clamped - whole * LN2_HIGH) - whole * LN2_LOW;
    // The Taylor series to r^13, in pairs, which keeps the chain of dependent steps short.
    let (r2, pair) = (r * r, |low: f64, high: f64| 1.0 / low + r * (1.0 / high));
    let r4 = r2 * r2;
    let low = pair(2.0, 6.0) + r2 * pair(24.0, 120.0);
    let middle = pair(720.0, 5040.0) + r2 * pair(40_320.0, 362_880.0);
    let high = pair(3_628_800.0, 39_916_800.0) + r2 * pair(479_001_600.0, 6_227_020_800.0);
    let series = 1.0 + (r + r2 * (low + r4 * (middle + r4 * high)));
    let power = f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52);
    if x < -700.0 { 0.0 } else { series * power }
}

/// Within 3e-16 of `tanh x`, and within a few ulp near zero, where a huge softcap puts every score.
#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    let x2 = x * x;
    let series = x * (1.0 + x2 * (-1.0 / 3.0 + x2 * (2.0 / 15.0 - x2 * (17.0 / 315.0))));
    if x2 < 1e-4 { series } else { 1.0 - 2.0 / (exp(2.0 * x) + 1.0) }
}

#[inline(always)]
pub fn max(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}

#[inline(always)]
pub fn min(a: f64, b: f64) -> f64 {
    if a < b { a } else { b }
}

/// Folds in eight independent lanes, since float operations may not be reordered for us.
#[inline(always)]
pub fn fold(values: &[f64], start: f64, combine: impl Fn(f64, f64) -> f64) -> f64 {
    let (chunks, rest) = values.as_chunks::<8>();
    let mut lanes = [start; 8];
    for chunk in chunks {
        for lane in 0..8 {
            lanes[lane] = combine(lanes[lane], chunk[lane]);
        }
    }
    lanes.iter().chain(rest).fold(start, |total, &x| combine(total, x))
}

#[inline(always)]
pub fn sum(values: &[f64]) -> f64 {
    fold(values, 0.0, |a, b| a + b)
}
