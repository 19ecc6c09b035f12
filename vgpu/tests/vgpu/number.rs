//! What the bits of each PTX type mean, and rounding by a search among a format's values.

use half::{bf16, f16};
use std::cmp::Ordering;

pub const ROUNDINGS: [&str; 4] = ["rn", "rz", "rm", "rp"];

pub fn width(ty: &str) -> u32 {
    match (ty, Float::of(ty)) {
        ("pred", _) => 1,
        ("count", _) => 32,
        (_, Some(float)) => float.bits() * values_in(ty),
        _ => ty[1..].parse().unwrap(),
    }
}

pub fn values_in(ty: &str) -> u32 {
    if ty.ends_with("x2") { 2 } else { 1 }
}

pub fn mask(width: u32) -> u64 {
    u64::MAX >> (64 - width)
}

/// The number that the low bits stand for in an integer type.
pub fn whole(ty: &str, bits: u64) -> i128 {
    let (width, unsigned) = (width(ty), i128::from(bits & mask(width(ty))));
    if ty.starts_with('s') && unsigned >> (width - 1) == 1 { unsigned - (1 << width) } else { unsigned }
}

pub fn clamp_to(ty: &str, number: i128) -> i128 {
    let count = 1 << width(ty);
    if ty.starts_with('s') { number.clamp(-count / 2, count / 2 - 1) } else { number.clamp(0, count - 1) }
}

/// `.sat`
pub fn saturate(x: f64) -> f64 {
    if x.is_nan() || x <= 0.0 { 0.0 } else { x.min(1.0) }
}

/// Zeros differ by their sign, and all NaNs are alike.
pub fn is_same(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

pub fn two_to(exponent: i32) -> f64 {
    f64::from(exponent).exp2()
}

/// A real number: the nearest f64, and the sign of what that leaves out.
#[derive(Clone, Copy)]
pub struct Exact(pub f64, pub f64);

impl Exact {
    pub fn sum(a: f64, b: f64, rounding: &str) -> Exact {
        let (large, small) = if a.abs() >= b.abs() { (a, b) } else { (b, a) };
        if a + b == 0.0 && a.is_sign_negative() != b.is_sign_negative() {
            return Exact(if rounding == "rm" { -0.0 } else { 0.0 }, 0.0);
        }
        Exact(a + b, small - ((a + b) - large))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Float {
    pub exponent: u32,
    pub fraction: u32,
    /// Low bits that are not part of the value.
    pub unused: u32,
}

impl Float {
    /// For a packed type, the format of each half.
    pub fn of(ty: &str) -> Option<Float> {
        let (exponent, fraction, unused) = match ty.strip_suffix("x2").unwrap_or(ty) {
            "e4m3" => (4, 3, 0),
            "e5m2" => (5, 2, 0),
            "f16" => (5, 10, 0),
            "bf16" => (8, 7, 0),
            "tf32" => (8, 10, 13),
            "f32" => (8, 23, 0),
            "f64" => (11, 52, 0),
            _ => return None,
        };
        Some(Float { exponent, fraction, unused })
    }

    pub fn named(ty: &str) -> Float {
        Float::of(ty).unwrap()
    }

    pub fn bits(self) -> u32 {
        1 + self.exponent + self.fraction + self.unused
    }

    pub fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    /// The code after that of the largest finite number. In e4m3 it is NaN, and elsewhere infinity.
    pub fn top(self) -> u64 {
        if self.exponent == 4 { 0x7f } else { mask(self.exponent) << self.fraction }
    }

    pub fn largest(self) -> f64 {
        self.magnitude(self.top() - 1)
    }

    pub fn least_normal(self) -> f64 {
        two_to(1 - self.bias())
    }

    /// The value of a code without a sign, as if no exponent were reserved.
    fn magnitude(self, code: u64) -> f64 {
        let (field, one) = ((code >> self.fraction) as i32, 1u64 << self.fraction);
        let fraction = (code % one) as f64 / one as f64;
        if field == 0 { fraction * self.least_normal() } else { (1.0 + fraction) * two_to(field - self.bias()) }
    }

    pub fn value(self, bits: u64) -> f64 {
        let code = bits >> self.unused & mask(self.exponent + self.fraction);
        let size = match code.cmp(&self.top()) {
            Ordering::Less => self.magnitude(code),
            Ordering::Equal if self.exponent != 4 => f64::INFINITY,
            _ => f64::NAN,
        };
        if bits >> (self.bits() - 1) & 1 == 1 { -size } else { size }
    }

    /// The greatest code, up to the top one, whose magnitude is at most this.
    fn floor(self, Exact(size, rest): Exact) -> u64 {
        (0..self.exponent + self.fraction).rev().fold(0, |code, bit| {
            let (next, value) = (code | 1 << bit, self.magnitude(code | 1 << bit));
            if next <= self.top() && (value < size || value == size && rest >= 0.0) { next } else { code }
        })
    }

    /// The bits of a value that the format has.
    pub fn code(self, x: f64) -> u64 {
        u64::from(x.is_sign_negative()) << (self.bits() - 1) | self.floor(Exact(x.abs(), 0.0)) << self.unused
    }

    /// What overflows is infinite, even in e4m3.
    pub fn round(self, Exact(x, rest): Exact, rounding: &str) -> f64 {
        if !x.is_finite() || x == 0.0 || self.bits() == 64 {
            return x;
        }
        let (size, rest) = (x.abs(), rest * x.signum());
        let below = self.floor(Exact(size, rest)).min(self.top() - 1);
        let (low, high) = (self.magnitude(below), self.magnitude(below + 1));
        let side = (size, rest).partial_cmp(&((low + high) / 2.0, 0.0)).unwrap();
        let goes_up = match rounding {
            _ if (size, rest) == (low, 0.0) => false,
            "rn" => side.is_gt() || side.is_eq() && below % 2 == 1,
            "rna" => side.is_ge(),
            "rz" => false,
            "rm" => x < 0.0,
            _ => x > 0.0,
        };
        let rounded = if goes_up { high } else { low };
        (if rounded > self.largest() { f64::INFINITY } else { rounded }).copysign(x)
    }

    /// `.ftz`
    pub fn flush(self, x: f64) -> f64 {
        if x.abs() < self.least_normal() { 0f64.copysign(x) } else { x }
    }

    /// The distance between neighbours at a value.
    pub fn ulp(self, x: f64) -> f64 {
        two_to(x.abs().max(self.least_normal()).log2().floor() as i32 - self.fraction as i32)
    }
}

#[test]
fn these_definitions_agree_with_the_cpu_and_the_half_crate() {
    let mut random = crate::harness::Random(1);
    for _ in 0..4000 {
        let bits = random.bits() as u32 & u32::MAX << random.below(20);
        let (x, wide) = (f32::from_bits(bits), f64::from(f32::from_bits(bits)));
        let nearest = |ty, x| Float::named(ty).round(Exact(x, 0.0), "rn");
        assert!(is_same(Float::named("f32").value(bits.into()), wide));
        assert!(is_same(Float::named("f16").value(bits.into()), f16::from_bits(bits as u16).to_f64()));
        assert!(is_same(nearest("f16", wide), f16::from_f32(x).to_f64()), "{x:e}");
        assert!(is_same(nearest("bf16", wide), bf16::from_f32(x).to_f64()), "{x:e}");
        assert!(is_same(nearest("f32", wide * 1.1), f64::from((wide * 1.1) as f32)), "{x:e}");
    }
    assert_eq!(["e4m3", "e5m2"].map(|ty| Float::named(ty).largest()), [448.0, 57344.0]);
}
