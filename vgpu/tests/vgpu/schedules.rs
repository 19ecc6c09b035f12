//! Schedules expose races, repeat exactly, and leave correct kernels alone.

use crate::barriers::exchange;
use crate::harness::{Probe, probe, schedules};
use std::collections::BTreeSet;
use vgpu::Schedule;

/// How many results the first schedule and these others give. Each must repeat.
fn results(racy: &Probe, others: impl Iterator<Item = Schedule>) -> usize {
    let result = |schedule| {
        let [first, second] = [(); 2].map(|()| racy.clone().schedule(schedule).run());
        assert_eq!(first, second, "{schedule:?}");
        first
    };
    others.chain([Schedule(0)]).map(result).collect::<BTreeSet<_>>().len()
}

#[test]
fn a_missing_barrier_shows_on_every_run_and_varies_with_the_order_of_warps() {
    let racy = probe(exchange("", 32)).grid(2, 64);
    for schedule in schedules() {
        assert!(racy.clone().schedule(schedule).run().contains(&u32::MAX), "{schedule:?}");
    }
    assert!(results(&racy, Schedule(0).with_other_warps()) > 1);
    assert_eq!(results(&racy, Schedule(0).with_other_blocks()), 1);
}

#[test]
fn blocks_that_write_one_place_vary_with_the_order_of_blocks() {
    let racy = probe("st.global.b32 [%out], %g;").grid(7, 1);
    assert!(results(&racy, Schedule(0).with_other_blocks()) > 1);
    assert_eq!(results(&racy, Schedule(0).with_other_warps()), 1);
    assert!(results(&racy, (0..20).map(|seed| Schedule(2 | seed << 6))) > 3);
}

#[test]
fn interleaved_blocks_lose_an_update_that_is_not_atomic() {
    let racy = probe("ld.global.u32 %r0, [%out]; add.u32 %r0, %r0, 1; st.global.u32 [%out], %r0;").grid(8, 1);
    assert_eq!(racy.run()[0], 8);
    assert!(Schedule(0).with_other_blocks().any(|schedule| racy.clone().schedule(schedule).run()[0] < 8));
}

#[test]
fn every_thread_runs_exactly_once() {
    for (blocks, threads) in [(1, 1), (2, 192), (12, 33)] {
        probe("ld.global.u32 %r0, [%to]; add.u32 %r0, %r0, %g; add.u32 %r0, %r0, 1; st.global.u32 [%to], %r0;")
            .grid(blocks, threads)
            .always_gives(|thread| thread + 1);
    }
}

#[test]
fn a_thread_may_wait_for_a_flag_that_any_other_sets() {
    for setter in [0, 5, 40, 383] {
        let body = format!(
            "setp.eq.u32 %p0, %g, {setter}; @%p0 bra SET;
            WAIT: ld.acquire.gpu.global.u32 %r0, [%in]; setp.eq.u32 %p0, %r0, 0; @%p0 bra WAIT;
            st.global.u32 [%to], %r0; ret;
            SET: st.release.gpu.global.u32 [%in], 7;"
        );
        for schedule in [0, 5, 10, 15].map(Schedule) {
            probe(&body).grid(6, 64).schedule(schedule).gives(|thread| if thread == setter { 0 } else { 7 });
        }
    }
}
