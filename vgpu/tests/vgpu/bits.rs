//! Logic, shifts, fields and moves, against the manual's bit-by-bit definitions.

use crate::harness::probe;
use crate::lanewise::check_whole;
use crate::number::width;

fn bit(number: i128, at: i128) -> bool {
    number >> at & 1 == 1
}

fn from_bits(ty: &str, is_set: impl Fn(i128) -> bool) -> i128 {
    (0..i128::from(width(ty))).filter(|&at| is_set(at)).map(|at| 1 << at).sum()
}

#[test]
fn logic_works_on_words_and_predicates() {
    for ty in ["pred", "b16", "b32", "b64"] {
        check_whole(&format!("and.{ty}"), ty, &[ty, ty], |[a, b, ..]| a & b);
        check_whole(&format!("or.{ty}"), ty, &[ty, ty], |[a, b, ..]| a | b);
        check_whole(&format!("xor.{ty}"), ty, &[ty, ty], |[a, b, ..]| a ^ b);
        check_whole(&format!("not.{ty}"), ty, &[ty], |[a, ..]| !a);
        check_whole(&format!("mov.{ty}"), ty, &[ty], |[a, ..]| a);
    }
}

#[test]
fn lop3_looks_each_bit_up_in_its_table() {
    for table in [0x01, 0x02, 0x04, 0x08, 0x10, 0x20, 0x40, 0x80, 0x96, 0xea] {
        check_whole(&format!("lop3.b32 $0, $1, $2, $3, {table}"), "b32", &["b32"; 3], |[a, b, c, _]| {
            from_bits("b32", |at| bit(table, (a >> at & 1) * 4 + (b >> at & 1) * 2 + (c >> at & 1)))
        });
    }
}

#[test]
fn a_shift_past_the_width_is_clamped_to_it() {
    for ty in ["b16", "b32", "b64"] {
        check_whole(&format!("shl.{ty}"), ty, &[ty, "count"], |[a, by, ..]| a << by.min(64));
    }
    for ty in ["b16", "u16", "s16", "b32", "u32", "s32", "b64", "u64", "s64"] {
        check_whole(&format!("shr.{ty}"), ty, &[ty, "count"], |[a, by, ..]| a >> by.min(64));
    }
}

#[test]
fn funnel_shifts_wrap_or_clamp_their_count() {
    for mode in ["wrap", "clamp"] {
        let (from, count) = (["b32", "b32", "count"], |by: i128| if mode == "wrap" { by & 31 } else { by.min(32) });
        check_whole(&format!("shf.l.{mode}.b32"), "b32", &from, |[a, b, by, _]| (b << 32 | a) << count(by) >> 32);
        check_whole(&format!("shf.r.{mode}.b32"), "b32", &from, |[a, b, by, _]| (b << 32 | a) >> count(by));
    }
}

#[test]
fn prmt_picks_bytes_or_their_signs() {
    check_whole("prmt.b32", "b32", &["b32"; 3], |[a, b, selector, _]| {
        from_bits("b32", |at| {
            let nibble = selector >> (at / 8 * 4);
            bit(b << 32 | a, 8 * (nibble & 7) + if bit(nibble, 3) { 7 } else { at % 8 })
        })
    });
}

#[test]
fn fields_may_be_empty_or_run_past_the_top() {
    for ty in ["u32", "s32", "u64", "s64"] {
        let top = i128::from(width(ty)) - 1;
        check_whole(&format!("bfe.{ty}"), ty, &[ty, "count", "count"], |[a, start, length, _]| {
            let (start, length) = (start & 0xff, length & 0xff);
            let sign = ty.starts_with('s') && length > 0 && bit(a, top.min(start + length - 1));
            from_bits(ty, |at| if at < length && start + at <= top { bit(a, start + at) } else { sign })
        });
    }
    for ty in ["b32", "b64"] {
        check_whole(&format!("bfi.{ty}"), ty, &[ty, ty, "count", "count"], |[field, base, start, length]| {
            let (start, length) = (start & 0xff, length & 0xff);
            from_bits(
                ty,
                |at| if (start..start + length).contains(&at) { bit(field, at - start) } else { bit(base, at) },
            )
        });
    }
}

#[test]
fn bits_are_counted_found_and_reversed() {
    for ty in ["b32", "b64"] {
        let top = i128::from(width(ty)) - 1;
        let downwards = |a| (0..=top).rev().map(move |at| bit(a, at));
        check_whole(&format!("popc.{ty}"), "u32", &[ty], |[a, ..]| downwards(a).filter(|&set| set).count() as i128);
        check_whole(&format!("clz.{ty}"), "u32", &[ty], |[a, ..]| downwards(a).take_while(|&set| !set).count() as i128);
        check_whole(&format!("brev.{ty}"), ty, &[ty], |[a, ..]| from_bits(ty, |at| bit(a, top - at)));
    }
    for ty in ["u32", "s32", "u64", "s64"] {
        let top = i128::from(width(ty)) - 1;
        let found = |a| (0..=top).rev().find(|&at| bit(a, at) != (a < 0));
        check_whole(&format!("bfind.{ty}"), "u32", &[ty], |[a, ..]| found(a).unwrap_or(-1));
        check_whole(&format!("bfind.shiftamt.{ty}"), "u32", &[ty], |[a, ..]| found(a).map_or(-1, |at| top - at));
    }
}

#[test]
fn mov_packs_and_unpacks_from_the_low_end() {
    check_whole("mov.b32 $0, {$1, $2}", "b32", &["b16"; 2], |[a, b, ..]| a | b << 16);
    check_whole("mov.b64 $0, {$1, $2}", "b64", &["b32"; 2], |[a, b, ..]| a | b << 32);
    check_whole("mov.b64 $0, {$1, $2, $3, $4}", "b64", &["b16"; 4], |[a, b, c, d]| a | b << 16 | c << 32 | d << 48);
    check_whole("mov.b32 {_, $0}, $1", "b16", &["b32"], |[a, ..]| a >> 16);
    check_whole("mov.b64 {$0, _}, $1", "b32", &["b64"], |[a, ..]| a);
    check_whole("mov.b64 {_, $0}, $1", "b32", &["b64"], |[a, ..]| a >> 32);
    check_whole("mov.b64 {_, _, _, $0}, $1", "b16", &["b64"], |[a, ..]| a >> 48);
}

#[test]
fn literals_are_read_in_every_notation() {
    let integers = [("0x1F", 31), ("017", 15), ("0b101", 5), ("9U", 9), ("-2", !1), ("WARP_SZ", 32)];
    for (literal, value) in integers {
        probe(format!("mov.u32 %r0, {literal}; st.global.b32 [%to], %r0;")).gives(|_| value);
    }
    for (literal, value) in [("0f3FC00000", 1.5f32), ("0d4004000000000000", 2.5), ("-0.1", -0.1), ("1.5e-3", 1.5e-3)] {
        probe(format!("mov.f32 %r0, {literal}; st.global.b32 [%to], %r0;")).gives(|_| value.to_bits());
    }
}
