//! `setp`, `set`, `selp` and `testp`.

use crate::lanewise::{check_bits, check_whole};
use crate::number::{Float, values_in, whole};

const ORDERED: [&str; 6] = ["eq", "ne", "lt", "le", "gt", "ge"];
const FOR_FLOATS: [&str; 8] = ["equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan"];

fn holds<T: PartialOrd>(relation: &str, a: T, b: T) -> bool {
    let Some(order) = a.partial_cmp(&b) else { return relation == "nan" || relation.ends_with('u') };
    match &relation[..2] {
        "eq" => order.is_eq(),
        "ne" => order.is_ne(),
        "lt" | "lo" => order.is_lt(),
        "le" | "ls" => order.is_le(),
        "gt" | "hi" => order.is_gt(),
        "ge" | "hs" => order.is_ge(),
        _ => relation == "num",
    }
}

#[test]
fn integers_compare_by_their_type() {
    for ty in ["s16", "u16", "b16", "s32", "u32", "b32", "s64", "u64", "b64"] {
        let relations = match &ty[..1] {
            "b" => ORDERED[..2].to_vec(),
            "s" => ORDERED.to_vec(),
            _ => [&ORDERED[..], &["lo", "ls", "hi", "hs"]].concat(),
        };
        for relation in relations {
            check_whole(&format!("setp.{relation}.{ty}"), "pred", &[ty, ty], |[a, b, ..]| holds(relation, a, b).into());
        }
    }
}

#[test]
fn a_nan_satisfies_only_the_unordered_comparisons() {
    for (ftz, ty) in [("", "f32"), (".ftz", "f32"), ("", "f64"), ("", "f16"), ("", "bf16")] {
        let float = Float::named(ty);
        let value = |bits| if ftz.is_empty() { float.value(bits) } else { float.flush(float.value(bits)) };
        for relation in ORDERED.into_iter().chain(FOR_FLOATS) {
            check_bits(&format!("setp.{relation}{ftz}.{ty}"), "pred", &[ty, ty], |[a, b, ..]| {
                Some(holds(relation, value(a), value(b)).into())
            });
        }
    }
}

#[test]
fn setp_combines_its_result_and_the_opposite_with_a_third_predicate() {
    let from = ["s32", "s32", "pred"];
    for (name, combine) in
        [("and", (|a, b| a & b) as fn(bool, bool) -> bool), ("or", |a, b| a | b), ("xor", |a, b| a ^ b)]
    {
        check_whole(&format!("setp.lt.{name}.s32"), "pred", &from, |[a, b, c, _]| combine(a < b, c == 1).into());
        check_whole(&format!("setp.lt.{name}.s32 %p6|$0, $1, $2, !$3"), "pred", &from, |[a, b, c, _]| {
            combine(a >= b, c == 0).into()
        });
    }
    check_whole("setp.lt.s32 %p6|$0, $1, $2", "pred", &from[..2], |[a, b, ..]| (a >= b).into());
}

#[test]
fn set_gives_all_ones_in_an_integer_and_one_in_a_float() {
    for (to, truth) in [("u32", u64::MAX), ("s32", u64::MAX), ("f32", 0x3f80_0000), ("f16", 0x3c00)] {
        for ty in ["s16", "u32", "s64"] {
            check_bits(&format!("set.le.{to}.{ty}"), to, &[ty, ty], |[a, b, ..]| {
                Some(truth * u64::from(whole(ty, a) <= whole(ty, b)))
            });
        }
    }
    let floats = [("u32", "f32", u64::MAX), ("f32", "f64", 0x3f80_0000), ("f16", "f16", 0x3c00)];
    for (to, ty, truth) in floats.into_iter().chain([("u32", "f16x2", 0xffff), ("f16x2", "f16x2", 0x3c00)]) {
        for relation in ["eq", "gtu"] {
            check_bits(&format!("set.{relation}.{to}.{ty}"), to, &[ty, ty], |[a, b, ..]| {
                let value = |bits: u64, half: u32| Float::named(ty).value(bits >> (16 * half));
                let halves = (0..values_in(ty)).filter(|&half| holds(relation, value(a, half), value(b, half)));
                Some(halves.map(|half| truth << (16 * half)).sum())
            });
        }
    }
}

#[test]
fn selp_keeps_every_bit_of_what_it_chooses() {
    for ty in ["b16", "s32", "f32", "u64", "f64"] {
        check_bits(&format!("selp.{ty}"), ty, &[ty, ty, "pred"], |[a, b, c, _]| Some(if c == 1 { a } else { b }));
    }
}

#[test]
fn testp_counts_zero_as_normal() {
    for ty in ["f32", "f64"] {
        for class in ["finite", "infinite", "number", "notanumber", "normal", "subnormal"] {
            check_bits(&format!("testp.{class}.{ty}"), "pred", &[ty], |[a, ..]| {
                let (x, least) = (Float::named(ty).value(a).abs(), Float::named(ty).least_normal());
                Some(u64::from(match class {
                    "finite" => x.is_finite(),
                    "infinite" => x.is_infinite(),
                    "number" => !x.is_nan(),
                    "notanumber" => x.is_nan(),
                    "normal" => x == 0.0 || x.is_finite() && x >= least,
                    _ => x > 0.0 && x < least,
                }))
            });
        }
    }
}
