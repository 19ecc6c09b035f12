//! Barriers of a block and of a warp, and the ways they deadlock.

use crate::harness::probe;
use vgpu::FaultKind;

/// Each thread writes its number plus one, and after `between` reads that of the thread `t ^ partner`.
pub fn exchange(between: &str, partner: u32) -> String {
    format!(
        ".shared .align 4 .b8 tile[512]; mov.u32 %r8, tile; mad.lo.u32 %r9, %t, 4, %r8;
        add.u32 %r0, %g, 1; st.shared.b32 [%r9], %r0; {between}
        xor.b32 %r1, %t, {partner}; mad.lo.u32 %r9, %r1, 4, %r8; ld.shared.b32 %r0, [%r9]; st.global.b32 [%to], %r0;"
    )
}

#[test]
fn a_barrier_orders_shared_memory_under_every_schedule() {
    let divergent = "and.b32 %r2, %t, 1; setp.eq.u32 %p0, %r2, 0; @%p0 bra EVEN; barrier.sync 1; bra JOIN;
        EVEN: barrier.sync 1; JOIN:";
    for barrier in ["bar.sync 0;", "barrier.cta.sync.aligned 15, 128;", divergent] {
        probe(exchange(barrier, 127)).grid(2, 128).always_gives(|thread| (thread ^ 127) + 1);
    }
}

#[test]
fn named_barriers_join_only_the_warps_that_they_count() {
    let pairs = "shr.u32 %r2, %t, 6; add.u32 %r2, %r2, 1; bar.sync %r2, 64;";
    probe(exchange(pairs, 32)).grid(1, 128).always_gives(|thread| (thread ^ 32) + 1);
    let producer = "setp.ge.u32 %p0, %t, 32; @%p0 bar.arrive 2, 64; @%p0 ret; bar.sync 2, 64;";
    probe(exchange(producer, 32)).grid(1, 64).always_gives(|thread| if thread < 32 { thread + 33 } else { 0 });
}

#[test]
fn a_barrier_does_not_wait_for_threads_that_have_exited() {
    probe(exchange("setp.ge.u32 %p0, %t, 40; @%p0 exit; bar.sync 0;", 32))
        .grid(1, 96)
        .always_gives(|thread| if thread < 40 { (thread ^ 32) + 1 } else { 0 });
}

#[test]
fn a_warp_barrier_joins_lanes_on_different_paths() {
    let body = "setp.lt.u32 %p0, %t, 16; @%p0 bra LATE;
        bar.warp.sync -1; ld.global.b32 %r0, [%in]; st.global.b32 [%to], %r0; ret;
        LATE: st.global.b32 [%in], 9; bar.warp.sync -1;";
    probe(body).gives(|lane| if lane < 16 { 0 } else { 9 });
}

#[test]
fn reducing_barriers_poll_the_whole_block() {
    for yes in [0, 1, 70, 96] {
        let body = format!(
            "setp.lt.u32 %p0, %t, {yes}; bar.red.popc.u32 %r0, 0, %p0; bar.red.popc.u32 %r1, 0, !%p0;
            bar.red.and.pred %p1, 1, %p0; bar.red.or.pred %p2, 1, 96, %p0;
            selp.b32 %r2, 1, 0, %p1; selp.b32 %r3, 1, 0, %p2; st.global.v4.b32 [%to], {{%r0, %r1, %r2, %r3}};"
        );
        let expected = [yes, 96 - yes, u32::from(yes == 96), u32::from(yes > 0)];
        probe(body).grid(2, 96).words(4).gives(|word| expected[word as usize % 4]);
    }
}

#[test]
fn a_barrier_that_cannot_fill_is_a_hang_at_its_line() {
    for barrier in ["shr.u32 %r0, %t, 5; bar.sync %r0;", "bar.sync 0, 96;", "@%p0 bar.warp.sync -1; bar.sync 0;"] {
        let body = format!("setp.lt.u32 %p0, %t, 5;\n.loc 1 12 0\n{barrier}\n.loc 1 13 0\n");
        let fault = probe(body).grid(1, 64).fault(FaultKind::Hang);
        assert!(fault.message.starts_with("`probe` deadlocks"), "{fault:?}");
        assert_eq!(fault.source.as_deref(), Some("probe.py:12"));
    }
}

#[test]
fn a_barrier_that_the_hardware_lacks_is_an_error() {
    for (number, threads) in [(16, 32), (0, 33)] {
        let body = format!("mov.u32 %r0, {number}; mov.u32 %r1, {threads}; bar.sync %r0, %r1;");
        assert_eq!(
            probe(body).fault(FaultKind::Error).message,
            format!("`probe` waits at barrier {number} for {threads} threads")
        );
    }
}
