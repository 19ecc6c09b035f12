//! The `.approx` instructions stay within the manual's limits, and use enough of them to expose a wrong bound.

use crate::harness::Random;
use crate::lanewise::{Case, cases, evaluate};
use crate::number::{Exact, Float, is_same, two_to, values_in};
use std::f64::consts::PI;

#[derive(Clone, Copy)]
enum Limit {
    /// Those of the correctly rounded result.
    Ulps(f64),
    /// Each as a power of two.
    Relative(f64),
    Absolute(f64),
}

/// The usual cases that lie in the domain or are not finite, and a thousand that are spread evenly over `dense`.
fn check(name: &str, exact: fn(f64, f64) -> f64, limit: Limit, dense: [f64; 2], is_in_domain: fn(f64, f64) -> bool) {
    let ty = name.rsplit('.').next().unwrap();
    let (float, mut random) = (Float::named(ty), Random(3));
    let from = &[ty; 2][..if name.starts_with("div") { 2 } else { 1 }];
    let mut spread = || {
        let code = float.code(dense[0] + (dense[1] - dense[0]) * random.below(1 << 40) as f64 / two_to(40));
        if values_in(ty) == 2 { code << 16 | code ^ 1 } else { code }
    };
    let cases: Vec<Case> = cases(from).into_iter().chain((0..1000).map(|_| [spread(), spread(), 0, 0])).collect();
    let flush = |x| if name.contains("ftz") { float.flush(x) } else { x };
    let (mut misrounded, mut worst) = (0, 0f64);
    for (case, result) in cases.iter().zip(evaluate(name, ty, from, &cases)) {
        for shift in (0..values_in(ty)).map(|half| 16 * half) {
            let [a, b, ..] = case.map(|bits| flush(float.value(bits >> shift)));
            let (value, exact) = (float.value(result >> shift), exact(a, b));
            let nearest = flush(float.round(Exact(exact, 0.0), "rn"));
            if !is_in_domain(a, b) {
                continue;
            }
            // The manual's tables of special cases, and results past either end of the range.
            if !nearest.is_finite() || !a.is_normal() || flush(exact) != exact && nearest == 0.0 {
                assert!(is_same(value, nearest), "{name} of {a:e}, {b:e} gives {value:e}, not {nearest:e}");
                continue;
            }
            let allowed = match limit {
                Limit::Ulps(count) => count * float.ulp(nearest),
                Limit::Relative(power) => (exact.abs() * power.exp2()).max(float.ulp(0.0)),
                Limit::Absolute(power) => power.exp2(),
            };
            assert!((value - exact).abs() <= allowed, "{name} of {a:e}, {b:e} gives {value:e}, not {exact:e}");
            misrounded += usize::from(value != nearest);
            worst = worst.max((value - exact).abs() / allowed);
        }
    }
    assert!(misrounded > 100 && worst > 0.5, "{name} misrounds {misrounded} cases, and uses {worst} of its limit");
}

const EVERYWHERE: fn(f64, f64) -> bool = |_, _| true;

#[test]
fn roots_reciprocals_and_powers() {
    for ftz in ["", ".ftz"] {
        let name = |opcode| format!("{opcode}.approx{ftz}.f32");
        check(&name("rcp"), |a, _| 1.0 / a, Limit::Ulps(1.0), [-4.0, 4.0], EVERYWHERE);
        check(&name("sqrt"), |a, _| a.sqrt(), Limit::Relative(-23.0), [0.0, 16.0], EVERYWHERE);
        check(&name("rsqrt"), |a, _| 1.0 / a.sqrt(), Limit::Relative(-22.9), [0.0, 16.0], EVERYWHERE);
        check(&name("ex2"), |a, _| a.exp2(), Limit::Ulps(2.0), [-152.0, 129.0], EVERYWHERE);
    }
}

#[test]
fn logarithms_err_absolutely_near_one_and_relatively_elsewhere() {
    for name in ["lg2.approx.f32", "lg2.approx.ftz.f32"] {
        check(name, |a, _| a.log2(), Limit::Absolute(-22.0), [0.5, 2.0], |a, _| a > 0.5 && a < 2.0);
        check(name, |a, _| a.log2(), Limit::Relative(-22.0), [2.0, 100.0], |a, _| !(a > 0.5 && a < 2.0));
    }
}

#[test]
fn sines_and_cosines() {
    let near_zero = |a: f64, _| !a.is_finite() || a.abs() <= 2.0 * PI;
    check("sin.approx.f32", |a, _| a.sin(), Limit::Absolute(-20.5), [-2.0 * PI, 2.0 * PI], near_zero);
    check("cos.approx.ftz.f32", |a, _| a.cos(), Limit::Absolute(-20.5), [-2.0 * PI, 2.0 * PI], near_zero);
}

#[test]
fn tanh_keeps_eleven_bits() {
    check("tanh.approx.f32", |a, _| a.tanh(), Limit::Relative(-11.0), [-10.0, 10.0], EVERYWHERE);
    check("tanh.approx.f32", |a, _| a.tanh(), Limit::Relative(-11.0), [-0.1, 0.1], EVERYWHERE);
}

#[test]
fn only_full_division_copes_with_a_huge_divisor() {
    let is_moderate = |_, b: f64| !b.is_normal() || (two_to(-126)..=two_to(126)).contains(&b.abs());
    for ftz in ["", ".ftz"] {
        check(&format!("div.full{ftz}.f32"), |a, b| a / b, Limit::Ulps(2.0), [-9.0, 9.0], EVERYWHERE);
        check(&format!("div.approx{ftz}.f32"), |a, b| a / b, Limit::Ulps(2.0), [-9.0, 9.0], is_moderate);
    }
    let cases = [1e38, f32::INFINITY].map(|a| [a, 1e38, 0.0, 0.0].map(|x| u64::from(x.to_bits())));
    let results = evaluate("div.approx.f32", "f32", &["f32"; 2], &cases);
    assert!(results[0] == 0 && f32::from_bits(results[1] as u32).is_nan(), "{results:x?}");
}

#[test]
fn halves() {
    for x2 in ["", "x2"] {
        let (power, tanh) = (|a: f64, _| a.exp2(), |a: f64, _| a.tanh());
        check(&format!("ex2.approx.f16{x2}"), power, Limit::Relative(-9.9), [-8.0, 8.0], EVERYWHERE);
        check(&format!("ex2.approx.ftz.bf16{x2}"), power, Limit::Relative(-7.0), [-8.0, 8.0], EVERYWHERE);
        check(&format!("tanh.approx.f16{x2}"), tanh, Limit::Absolute(-10.987), [-3.0, 3.0], EVERYWHERE);
        check(&format!("tanh.approx.bf16{x2}"), tanh, Limit::Absolute(-8.0), [-3.0, 3.0], EVERYWHERE);
    }
}

#[test]
fn f64_estimates_have_only_an_upper_word() {
    let operands: Vec<Case> = (1..200).map(|step| [(f64::from(step) * 0.37).to_bits(), 0, 0, 0]).collect();
    for (name, power) in [("rcp.approx.ftz.f64", -1.0), ("rsqrt.approx.ftz.f64", -0.5)] {
        for (case, result) in operands.iter().zip(evaluate(name, "f64", &["f64"], &operands)) {
            let ratio = f64::from_bits(result) / f64::from_bits(case[0]).powf(power);
            assert!(result as u32 == 0 && (ratio - 1.0).abs() < two_to(-19), "{name} of {case:x?} gives {result:x}");
        }
    }
}

/// Softmax relies on the weight of the largest score being exactly 1.
#[test]
fn whole_powers_of_two_are_exact() {
    let cases: Vec<Case> = (-126..128).map(|power| [(power as f32).to_bits().into(), 0, 0, 0]).collect();
    let powers: Vec<u64> = (1..255).map(|field| field << 23).collect();
    assert_eq!(evaluate("ex2.approx.ftz.f32", "f32", &["f32"], &cases), powers);
}
