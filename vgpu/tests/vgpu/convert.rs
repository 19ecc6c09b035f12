//! `cvt`, between every pair of types.

use crate::lanewise::{Case, cases, check_bits, check_values, check_whole, evaluate};
use crate::number::{Exact, Float, ROUNDINGS, clamp_to, mask, saturate, values_in, whole, width};

const INTEGERS: [&str; 8] = ["s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64"];

fn to_whole(x: f64, rounding: &str) -> f64 {
    match rounding {
        "rn" => x.round_ties_even(),
        "rz" => x.trunc(),
        "rm" => x.floor(),
        _ => x.ceil(),
    }
}

/// A destination that is wider than its type is extended, so the narrow types are checked in a whole word.
fn register_for(ty: &str) -> &str {
    if width(ty) < 32 { "b32" } else { ty }
}

#[test]
fn integers_are_extended_chopped_or_clamped() {
    for (to, from) in INTEGERS.into_iter().flat_map(|to| INTEGERS.map(|from| (to, from))) {
        check_whole(&format!("cvt.{to}.{from}"), register_for(to), &[from], |[a, ..]| whole(to, a as u64));
        if [i128::MIN, i128::MAX].map(|end| clamp_to(from, end)).iter().any(|&end| clamp_to(to, end) != end) {
            check_whole(&format!("cvt.sat.{to}.{from}"), register_for(to), &[from], |[a, ..]| clamp_to(to, a));
        }
    }
    check_whole("cvt.s32.s8", "b64", &["b32"], |[a, ..]| whole("s8", a as u64));
    check_whole("cvt.u16.s32", "b64", &["b64"], |[a, ..]| a & 0xffff);
}

#[test]
fn floats_become_integers_by_rounding_and_clamping() {
    for (from, to) in ["f16", "f32", "f64"].into_iter().flat_map(|from| INTEGERS.map(|to| (from, to))) {
        for rounding in ROUNDINGS {
            check_bits(&format!("cvt.{rounding}i.{to}.{from}"), register_for(to), &[from], |[a, ..]| {
                let number = match Float::named(from).value(a) {
                    x if x.is_nan() && (from == "f64" || width(to) == 64) => whole(to, 1 << (width(to) - 1)),
                    x => clamp_to(to, to_whole(x, rounding) as i128),
                };
                Some(number as u64)
            });
        }
    }
    let float = Float::named("f32");
    check_bits(
        "cvt.rpi.ftz.s32.f32",
        "s32",
        &["f32"],
        |[a, ..]| Some(float.flush(float.value(a)).ceil() as i32 as u64),
    );
}

#[test]
fn integers_become_floats_by_one_rounding() {
    for (to, from) in ["f16", "bf16", "f32", "f64"].into_iter().flat_map(|to| INTEGERS.map(|from| (to, from))) {
        // Just past a tie, by less than f64 keeps.
        let near_ties = [(1 << 62) + (1 << 38) + 1, (1 << 62) + (1 << 54) + 1, (1 << 30) + (1 << 22) + 1];
        let cases = [cases(&[from]), near_ties.map(|bits| [bits & mask(width(from)), 0, 0, 0]).to_vec()].concat();
        // PTX has no conversion from a byte to bf16.
        let modes = match (to, width(from)) {
            ("bf16", 8) => 0,
            ("f64", _) | (_, 8) => 1,
            _ => 4,
        };
        for rounding in &ROUNDINGS[..modes] {
            check_values(&format!("cvt.{rounding}.{to}.{from}"), to, &[from], &cases, |[a, ..], _| {
                let a = whole(from, a);
                Float::named(to).round(Exact(a as f64, (a - a as f64 as i128) as f64), rounding)
            });
        }
    }
}

#[test]
fn floats_round_to_whole_numbers_in_their_own_type() {
    for (ty, rounding) in ["f16", "f32", "f64"].into_iter().flat_map(|ty| ROUNDINGS.map(|mode| (ty, mode))) {
        check_values(&format!("cvt.{rounding}i.{ty}.{ty}"), ty, &[ty], &cases(&[ty]), |[a, ..], _| {
            to_whole(Float::named(ty).value(a), rounding)
        });
    }
}

/// The usual cases, and those at and beside the ties at each end of the narrower format's range.
fn cases_for(to: Float, from: &[&str]) -> Vec<Case> {
    let (source, mut all) = (Float::named(from[0]), cases(from));
    if source.fraction > to.fraction {
        let (least, largest) = (to.ulp(0.0), to.largest());
        let ties = [least / 2.0, least * 1.5, to.least_normal() - least / 2.0, largest + to.ulp(largest) / 2.0];
        for code in ties.into_iter().flat_map(|tie| [source.code(tie), source.code(-tie)]) {
            all.extend([code.saturating_sub(1), code, code + 1].map(|code| [code, code, 0, 0]));
        }
    }
    all
}

/// The types, the rounding and the other suffixes are read from the instruction's name.
fn check_conversion(name: &str) {
    let words: Vec<&str> = name.split('.').collect();
    let (to, from) = (words[words.len() - 2], words[words.len() - 1]);
    let (target, source) = (Float::named(to), Float::named(from));
    let rounding = if words[1].starts_with('r') { words[1] } else { "rn" };
    let flush = |ty, x| if ty == "f32" && words.contains(&"ftz") { Float::named(ty).flush(x) } else { x };
    let operands = &[from; 2][..(values_in(to) / values_in(from)) as usize];
    check_values(name, to, operands, &cases_for(target, operands), |case, half| {
        // Of two operands, the first goes to the upper half.
        let bits = if operands.len() == 2 { case[1 - half as usize] } else { case[0] >> (half * source.bits()) };
        match flush(to, target.round(Exact(flush(from, source.value(bits)), 0.0), rounding)) {
            x if words.contains(&"sat") => saturate(x),
            x if words.contains(&"relu") && x <= 0.0 => 0.0,
            x if words.contains(&"satfinite") => x.clamp(-target.largest(), target.largest()),
            x => x,
        }
    });
}

#[test]
fn floats_narrow_in_each_mode() {
    for rounding in ROUNDINGS {
        for types in ["f32.f64", "f16.f64", "bf16.f64", "f16.f32", "bf16.f32", "ftz.f32.f64", "ftz.f16.f32"] {
            check_conversion(&format!("cvt.{rounding}.{types}"));
        }
    }
    for to in ["f16", "bf16", "f16x2", "bf16x2"] {
        for suffixes in ["rn", "rz", "rn.relu", "rz.relu", "rn.satfinite"] {
            check_conversion(&format!("cvt.{suffixes}.{to}.f32"));
        }
    }
    ["cvt.rna.tf32.f32", "cvt.rna.satfinite.tf32.f32", "cvt.rn.sat.f16.f32"].into_iter().for_each(check_conversion);
}

#[test]
fn floats_widen_exactly() {
    for types in
        ["f32.f16", "f32.bf16", "f64.f16", "f64.f32", "ftz.f64.f32", "ftz.f32.f32", "sat.f32.f32", "sat.f32.f16"]
    {
        check_conversion(&format!("cvt.{types}"));
    }
}

#[test]
fn fp8_saturates_on_the_way_down() {
    for to in ["e4m3x2", "e5m2x2"] {
        for (relu, from) in [("", "f32"), ("", "f16x2"), (".relu", "f32"), (".relu", "f16x2")] {
            check_conversion(&format!("cvt.rn.satfinite{relu}.{to}.{from}"));
        }
        let nan = evaluate(&format!("cvt.rn.satfinite.{to}.f32"), to, &["f32"; 2], &[[0xffc0_0000; 4]]);
        assert_eq!(nan, [0x7f7f]);
    }
}

#[test]
fn every_fp8_code_widens_exactly() {
    let codes: Vec<Case> = (0..256).map(|code| [code | (255 - code) << 8, 0, 0, 0]).collect();
    for from in ["e4m3x2", "e5m2x2"] {
        check_values(&format!("cvt.rn.f16x2.{from}"), "f16x2", &[from], &codes, |[a, ..], half| {
            Float::named(from).value(a >> (8 * half))
        });
    }
}
