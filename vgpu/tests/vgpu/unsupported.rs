//! What the virtual GPU lacks is named, and never guessed at.

use crate::harness::{Probe, probe};
use vgpu::{Arch, Device, Error, Simd};

#[track_caller]
fn lacks(probe: Probe, what: &str) {
    let outcome = probe.outcome();
    assert!(matches!(&outcome, Err(Error::Unsupported(lacking)) if lacking.contains(what)), "{what}: {outcome:?}");
}

#[test]
fn an_unknown_opcode_or_suffix_is_named_once_a_lane_reaches_it() {
    for instruction in [
        "frobnicate.b32 %r0, %r1",
        "add.frobnicate.s32 %r0, %r1, %r2",
        "add.s32.s32 %r0, %r1, %r2",
        "add.rn.rz.f32 %r0, %r1, %r2",
        "add.cc.u32 %r0, %r1, %r2",
        "add.s16x2 %r0, %r1, %r2",
        "add.rz.f64 %d0, %d1, %d2",
        "mad.hi.sat.s32 %r0, %r1, %r2, %r3",
        "min.relu.u32 %r0, %r1, %r2",
        "max.xorsign.abs.f32 %r0, %r1, %r2",
        "prmt.b32.f4e %r0, %r1, %r2, %r3",
        "setp.lt.f16x2 %p0|%p1, %r1, %r2",
        "cvt.rz.f64.s64 %d0, %d1",
        "cvt.pack.sat.u16.s32 %r0, %r1, %r2",
        "match.any.sync.b32 %r0, %r1, -1",
        "ld.global.frobnicate.b32 %r0, [%in]",
        "ld.shared::cluster.b32 %r0, [%r1]",
        "mbarrier.init.shared.b64 [%r0], 1",
        "wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%r0, %r1, %r2, %r3}, %d0, %d1, 1",
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r6}, {%r0, %r1, %r2, %r3}",
        "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%d0, %d1}, {%d2}, {%d3}, {%d0, %d1}",
    ] {
        let guarded = |lane| probe(format!("setp.eq.u32 %p7, %t, {lane}; @%p7 {instruction};"));
        lacks(guarded(3), &format!("`{}`", instruction.split(' ').next().unwrap()));
        assert!(guarded(32).outcome().is_ok(), "{instruction}");
    }
}

#[test]
fn other_features_are_named_too() {
    lacks(probe("mov.u32 %r0, %clock;"), "`%clock`");
    lacks(probe("add.u32 %r0, %r1, 2*3;"), "arithmetic in an operand");
    lacks(probe("call f;").top(".func f() { call f; }"), "recursion");
    lacks(probe("call malloc;").top(".extern .func malloc();"), "`malloc`");
    lacks(probe("mov.u64 %d0, f;").top(".func f() { ret; }"), "pointers to functions");
    lacks(probe(".reg .v2 .b32 %pair;"), "vector registers");
    lacks(probe("movmatrix.sync.aligned.m8n8.trans.b16 %r0, %t;").grid(1, 16), "fewer than 32 threads");
}

#[test]
fn ptx_for_a_newer_card_is_refused() {
    let newer = probe("").arch(Arch::Sm89);
    let outcome = newer.launch_on(&mut Device::new(Arch::Sm80), &mut newer.kernel(Simd::widest()).unwrap());
    assert_eq!(outcome.unwrap_err().to_string(), "the virtual GPU lacks sm_89: it is set to sm_80");
}
