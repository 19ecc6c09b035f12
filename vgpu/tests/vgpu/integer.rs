//! Integer arithmetic, against i128.

use crate::harness::probe;
use crate::lanewise::{check_bits, check_whole};
use crate::number::{clamp_to, whole, width};
use vgpu::{Arch, Device, Error, FaultKind, Simd};

const TYPES: [&str; 6] = ["s16", "u16", "s32", "u32", "s64", "u64"];

#[test]
fn sums_wrap_unless_they_saturate() {
    for ty in TYPES {
        check_whole(&format!("add.{ty}"), ty, &[ty, ty], |[a, b, ..]| a + b);
        check_whole(&format!("sub.{ty}"), ty, &[ty, ty], |[a, b, ..]| a - b);
        check_whole(&format!("add.{ty} $0, $1, -3"), ty, &[ty], |[a, ..]| a - 3);
    }
    check_whole("add.sat.s32", "s32", &["s32"; 2], |[a, b, ..]| clamp_to("s32", a + b));
    check_whole("min.relu.s32", "s32", &["s32"; 2], |[a, b, ..]| a.min(b).max(0));
    check_whole("max.relu.s32", "s32", &["s32"; 2], |[a, b, ..]| a.max(b).max(0));
    check_whole("sub.sat.s32", "s32", &["s32"; 2], |[a, b, ..]| clamp_to("s32", a - b));
}

#[test]
fn products_give_their_low_half_their_high_half_or_both() {
    for ty in TYPES {
        let wide = format!("{}{}", &ty[..1], 2 * width(ty));
        for (part, to, shift) in [("lo", ty, 0), ("hi", ty, width(ty)), ("wide", &wide, 0)] {
            if width(to) <= 64 {
                let product = |a: i128, b: i128| a.wrapping_mul(b) >> shift;
                check_whole(&format!("mul.{part}.{ty}"), to, &[ty, ty], |[a, b, ..]| product(a, b));
                check_whole(&format!("mad.{part}.{ty}"), to, &[ty, ty, to], |[a, b, c, _]| {
                    product(a, b).wrapping_add(c)
                });
            }
        }
    }
}

#[test]
fn division_rounds_towards_zero() {
    for ty in TYPES {
        for (opcode, definition) in [("div", i128::checked_div as fn(_, _) -> _), ("rem", i128::checked_rem)] {
            check_bits(&format!("{opcode}.{ty}"), ty, &[ty, ty], |[a, b, ..]| {
                definition(whole(ty, a), whole(ty, b)).map(|result| result as u64)
            });
        }
    }
}

#[test]
fn division_by_zero_is_a_fault_only_on_request_and_in_a_lane_that_runs() {
    for division in ["div.s32 %r0, 7, %t", "rem.u32 %r0, 7, %t", "div.u64 %d0, 7, %d1", "rem.s64 %d0, 7, %d1"] {
        for (guard, is_strict, fails) in [("", false, false), ("", true, true), ("@%p0", true, false)] {
            let probe = probe(format!("cvt.u64.u32 %d1, %t; setp.ne.u32 %p0, %t, 0; {guard} {division};"));
            let mut device = Device::new(Arch::Sm80);
            device.division_by_zero_fails = is_strict;
            match probe.launch_on(&mut device, &mut probe.kernel(Simd::widest()).unwrap()) {
                Err(Error::Fault(fault)) if fails => {
                    assert_eq!((fault.kind, &*fault.message), (FaultKind::Error, "`probe` divides an integer by zero"));
                }
                other => assert!(other.is_ok() && !fails, "{guard} {division}: {other:?}"),
            }
        }
    }
}

#[test]
fn order_and_sign_follow_the_type() {
    for ty in TYPES {
        check_whole(&format!("min.{ty}"), ty, &[ty, ty], |[a, b, ..]| a.min(b));
        check_whole(&format!("max.{ty}"), ty, &[ty, ty], |[a, b, ..]| a.max(b));
    }
    for ty in ["s16", "s32", "s64"] {
        check_whole(&format!("neg.{ty}"), ty, &[ty], |[a, ..]| -a);
        check_whole(&format!("abs.{ty}"), ty, &[ty], |[a, ..]| a.abs());
    }
}

#[test]
fn dp4a_extends_each_operands_bytes_by_its_own_type() {
    for (left, right) in [("u", "u"), ("u", "s"), ("s", "u"), ("s", "s")] {
        let byte = |kind: &str, word: i128, at: u32| whole(&format!("{kind}8"), (word >> (8 * at)) as u64);
        check_whole(&format!("dp4a.{left}32.{right}32"), "b32", &["b32"; 3], |[a, b, c, _]| {
            c + (0..4).map(|at| byte(left, a, at) * byte(right, b, at)).sum::<i128>()
        });
    }
}
