//! Floating-point arithmetic that is rounded once, in every format.

use crate::lanewise::{check_float, evaluate};
use crate::number::{Exact, Float, ROUNDINGS, saturate};

const HALVES: [&str; 4] = ["f16", "f16x2", "bf16", "bf16x2"];

/// For operands of up to 32 bits, whose products f64 holds exactly.
fn exact(opcode: &str, [a, b, c, _]: [f64; 4], rounding: &str) -> Exact {
    let quotient = |a: f64, b: f64| Exact(a / b, (a / b).mul_add(-b, a) * b.signum());
    match opcode {
        "add" => Exact::sum(a, b, rounding),
        "sub" => Exact::sum(a, -b, rounding),
        "mul" => Exact(a * b, 0.0),
        "fma" | "mad" => Exact::sum(a * b, c, rounding),
        "div" => quotient(a, b),
        "rcp" => quotient(1.0, a),
        _ => Exact(a.sqrt(), a.sqrt().mul_add(-a.sqrt(), a)),
    }
}

/// The rounding and the other suffixes are read from the instruction's name.
fn check_rounded(name: &str) {
    let words: Vec<&str> = name.split('.').collect();
    let (opcode, ty) = (words[0], words[words.len() - 1]);
    let rounding = ROUNDINGS.into_iter().find(|mode| words.contains(mode)).unwrap_or("rn");
    let (float, [ftz, sat, relu]) = (Float::named(ty), ["ftz", "sat", "relu"].map(|suffix| words.contains(&suffix)));
    let flush = |x| if ftz { float.flush(x) } else { x };
    let operands = match opcode {
        "rcp" | "sqrt" => 1,
        "fma" | "mad" => 3,
        _ => 2,
    };
    check_float(name, ty, operands, |values| {
        match flush(float.round(exact(opcode, values.map(flush), rounding), rounding)) {
            x if sat => saturate(x),
            x if relu && x <= 0.0 => 0.0,
            x => x,
        }
    });
}

#[test]
fn f32_rounds_in_each_mode_with_and_without_subnormals() {
    for opcode in ["add", "sub", "mul", "fma", "div", "rcp", "sqrt"] {
        for rounding in ROUNDINGS {
            check_rounded(&format!("{opcode}.{rounding}.f32"));
            check_rounded(&format!("{opcode}.{rounding}.ftz.f32"));
        }
    }
    ["add.f32", "sub.f32", "mul.f32", "mad.rn.f32"].into_iter().for_each(check_rounded);
}

#[test]
fn sat_clamps_to_the_unit_interval_and_turns_nan_into_zero() {
    ["add.sat.f32", "sub.rz.sat.f32", "mul.rp.ftz.sat.f32", "fma.rn.sat.f32"].into_iter().for_each(check_rounded);
    ["add.sat.f16", "mul.ftz.sat.f16x2", "fma.rn.sat.f16x2"].into_iter().for_each(check_rounded);
}

#[test]
fn halves_round_once_alone_or_in_pairs() {
    for ty in HALVES {
        for opcode in ["add", "sub", "mul.rn", "fma.rn", "fma.rn.relu"] {
            check_rounded(&format!("{opcode}.{ty}"));
        }
    }
    ["add.ftz.f16", "mul.ftz.f16x2", "fma.rn.ftz.f16"].into_iter().for_each(check_rounded);
}

#[test]
fn fma_does_not_round_twice() {
    // The product is halfway between two floats, and the addend is too small for f64 to keep.
    let case = |c: f32| [4097f32, 4097.0, c, 0.0].map(|x| u64::from(x.to_bits()));
    for (name, expected) in [("fma.rn.f32", [16_785_410f32, 16_785_408.0]), ("fma.rp.f32", [16_785_410.0; 2])] {
        let results = evaluate(name, "f32", &["f32"; 3], &[case(1e-30), case(-1e-30)]);
        assert_eq!(results, expected.map(|x| u64::from(x.to_bits())), "{name}");
    }
}

#[test]
fn f64_is_what_the_cpu_gives() {
    check_float("add.f64", "f64", 2, |[a, b, ..]| a + b);
    check_float("sub.rn.f64", "f64", 2, |[a, b, ..]| a - b);
    check_float("mul.f64", "f64", 2, |[a, b, ..]| a * b);
    check_float("fma.rn.f64", "f64", 3, |[a, b, c, _]| a.mul_add(b, c));
    check_float("div.rn.f64", "f64", 2, |[a, b, ..]| a / b);
    check_float("rcp.rn.f64", "f64", 1, |[a, ..]| 1.0 / a);
    check_float("sqrt.rn.f64", "f64", 1, |[a, ..]| a.sqrt());
}

#[test]
fn min_and_max_skip_a_nan_unless_told_to_keep_it() {
    let plain = HALVES.into_iter().chain(["f32"]).flat_map(|ty| [("", ty), (".NaN", ty)]);
    for (suffix, ty) in plain.chain([("", "f64"), (".ftz", "f32"), (".ftz", "f16x2")]) {
        for opcode in ["min", "max"] {
            check_float(&format!("{opcode}{suffix}.{ty}"), ty, 2, |values| {
                let [a, b, ..] = values.map(|x| if suffix == ".ftz" { Float::named(ty).flush(x) } else { x });
                match (a.is_nan(), b.is_nan()) {
                    (true, _) | (_, true) if suffix == ".NaN" => f64::NAN,
                    (true, _) => b,
                    (_, true) => a,
                    // -0 is less than +0.
                    _ if a.total_cmp(&b).is_lt() == (opcode == "min") => a,
                    _ => b,
                }
            });
        }
    }
}

#[test]
fn signs_change_and_nothing_else() {
    for ty in HALVES.into_iter().chain(["f32", "f64"]) {
        check_float(&format!("abs.{ty}"), ty, 1, |[a, ..]| a.abs());
        check_float(&format!("neg.{ty}"), ty, 1, |[a, ..]| -a);
    }
    for ty in ["f32", "f16"] {
        check_float(&format!("abs.ftz.{ty}"), ty, 1, |[a, ..]| Float::named(ty).flush(a).abs());
        check_float(&format!("neg.ftz.{ty}"), ty, 1, |[a, ..]| -Float::named(ty).flush(a));
    }
    for ty in ["f32", "f64"] {
        check_float(&format!("copysign.{ty}"), ty, 2, |[a, b, ..]| b.copysign(a));
    }
}

#[test]
fn each_half_of_a_pair_is_its_own_f32() {
    let body = "cvt.rn.f32.u32 %r0, %t; mov.b64 %d0, {%r0, 0f40000000}; mov.b64 %d1, {0f3F000000, %r0};
        fma.rn.f32x2 %d2, %d0, %d1, %d0; sub.f32x2 %d2, %d2, %d1; st.global.b64 [%to], %d2;";
    crate::harness::probe(body).words(2).gives(|index| {
        let lane = (index / 2) as f32;
        (if index % 2 == 0 { 1.5 * lane - 0.5 } else { lane + 2.0 }).to_bits()
    });
}

#[test]
fn halves_are_multiplied_exactly_and_added_in_f32() {
    // 0x3c01 is 1 + 2^-10, whose square f16 cannot hold.
    let body = "cvt.rn.f32.u32 %r0, %t; mov.b16 %h0, 0x3c01; fma.rn.f32.f16 %r1, %h0, %h0, %r0;
        sub.rn.f32.f16 %r1, %h0, %r1; st.global.b32 [%to], %r1;";
    let half = 1.0 + 2f32.powi(-10);
    crate::harness::probe(body).gives(|lane| (half - half.mul_add(half, lane as f32)).to_bits());
}
