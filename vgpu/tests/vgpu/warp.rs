//! Shuffles, votes and reductions among the lanes of a warp.

use crate::harness::{Random, probe};
use vgpu::FaultKind;

#[test]
fn shuffles_follow_the_manuals_rule_for_any_operands() {
    let mut random = Random(1);
    let mut input = random.words(8 * 32 * 4);
    // The first warps have the operands that CUDA's `width` gives.
    for (thread, words) in input.chunks_mut(4).take(4 * 32).enumerate() {
        words[2] = [0x1f, 0, 0x181f, 0x1800][thread / 32];
    }
    for mode in ["up", "down", "bfly", "idx"] {
        let body = format!(
            "ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%from]; shfl.sync.{mode}.b32 %r0|%p0, %r0, %r1, %r2, -1;
            selp.b32 %r1, 1, 0, %p0; st.global.v2.b32 [%to], {{%r0, %r1}};"
        );
        probe(body).grid(2, 128).words(4).input(input.clone()).gives(|word| {
            let (thread, lane) = (word as usize / 4, word as i32 / 4 % 32);
            let (b, c) = (input[4 * thread + 1] as i32 & 31, input[4 * thread + 2] as i32);
            let (clamp, segment) = (c & 31, c >> 8 & 31);
            let limit = lane & segment | clamp & !segment;
            let source = match mode {
                "up" => lane - b,
                "down" => lane + b,
                "bfly" => lane ^ b,
                _ => lane & segment | b & !segment,
            };
            let is_in_range = if mode == "up" { source >= limit } else { source <= limit };
            let source = thread / 32 * 32 + if is_in_range { source } else { lane } as usize;
            [input[4 * source], is_in_range.into(), 0, 0][word as usize % 4]
        });
    }
}

#[test]
fn a_shuffle_from_a_lane_that_takes_no_part_is_nan() {
    let body = "setp.lt.u32 %p0, %t, 16; @%p0 shfl.sync.down.b32 %t, %t, 1, 31, 0xffff; st.global.b32 [%to], %t;";
    let output = probe(body).run();
    assert!(output[14] == 15 && f32::from_bits(output[15]).is_nan() && output[16] == 16, "{output:?}");
}

/// Each lane's member mask is that of its own group of lanes.
const GROUPS: [(&str, u32); 2] = [("mov.b32 %r1, -1;", 32), ("and.b32 %r1, %t, 24; shl.b32 %r1, 0xff, %r1;", 8)];

#[test]
fn votes_count_only_the_members() {
    for ((members, size), votes) in GROUPS.into_iter().flat_map(|group| [0, !0, 0x00ff_5a01u32].map(|v| (group, v))) {
        for (mode, not) in ["all", "any", "uni", "ballot"].into_iter().flat_map(|mode| [(mode, ""), (mode, "!")]) {
            let vote = match mode {
                "ballot" => format!("vote.sync.ballot.b32 %r0, {not}%p0, %r1;"),
                _ => format!("vote.sync.{mode}.pred %p0, {not}%p0, %r1; selp.b32 %r0, 1, 0, %p0;"),
            };
            let body = format!("{members} bfe.u32 %r0, {votes}, %t, 1; setp.ne.u32 %p0, %r0, 0; {vote}");
            probe(body + "st.global.b32 [%to], %r0;").gives(|lane| {
                let members = u32::MAX >> (32 - size) << (lane / size * size);
                let yes = members & if not.is_empty() { votes } else { !votes };
                match mode {
                    "all" => u32::from(yes == members),
                    "any" => u32::from(yes != 0),
                    "uni" => u32::from(yes == members || yes == 0),
                    _ => yes,
                }
            });
        }
    }
}

#[test]
fn reductions_combine_only_the_members() {
    let input = Random(2).words(32);
    for (members, size) in GROUPS {
        for name in ["add.s32", "min.s32", "max.s32", "min.u32", "max.u32", "and.b32", "or.b32", "xor.b32"] {
            let body = format!("{members} ld.global.b32 %r0, [%from]; redux.sync.{name} %r0, %r0, %r1;");
            probe(body + "st.global.b32 [%to], %r0;").input(input.clone()).gives(|lane| {
                let group = input.chunks(size as usize).nth((lane / size) as usize).unwrap();
                let values = group.iter().map(|&word| crate::number::whole(&name[name.len() - 3..], word.into()));
                let combine = |a: i128, b: i128| match &name[..3] {
                    "add" => a + b,
                    "min" => a.min(b),
                    "max" => a.max(b),
                    "and" => a & b,
                    "xor" => a ^ b,
                    _ => a | b,
                };
                values.reduce(combine).unwrap() as u32
            });
        }
    }
}

#[test]
fn lanes_that_have_exited_or_never_began_are_not_waited_for() {
    let ballot = "setp.eq.u32 %p1, %t, %t; vote.sync.ballot.b32 %r0, %p1, -1; st.global.b32 [%to], %r0;";
    probe(ballot).grid(1, 37).gives(|thread| if thread < 32 { !0 } else { 0x1f });
    probe(format!("setp.ge.u32 %p0, %t, 4; @%p0 exit; {ballot}")).gives(|lane| if lane < 4 { 0xf } else { 0 });
}

#[test]
fn a_shuffle_waits_for_members_that_took_a_detour() {
    let body = "setp.lt.u32 %p0, %t, 16; @%p0 bra DETOUR;
        BACK: shfl.sync.bfly.b32 %r0, %t, 16, 31, -1; st.global.b32 [%to], %r0; ret;
        DETOUR: add.u32 %t, %t, 100; bra BACK;";
    probe(body).gives(|lane| if lane < 16 { lane + 16 } else { lane - 16 + 100 });
}

#[test]
fn a_shuffle_whose_members_wait_elsewhere_deadlocks() {
    let fault =
        probe("setp.lt.u32 %p0, %t, 16; @%p0 shfl.sync.idx.b32 %r0, %t, 0, 31, -1; bar.sync 0;").fault(FaultKind::Hang);
    assert!(fault.message.contains("deadlocks"), "{fault:?}");
}
