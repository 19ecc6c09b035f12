//! The edges and the lines that launches are reported to have executed.

use crate::harness::{Probe, probe};
use std::collections::BTreeSet;
use vgpu::{Arch, Coverage, Device, Kernel, Lines, Simd};

/// Line 3 runs as often as the thread's input says, and line 5 only if that is over 1000.
fn looping() -> Probe {
    probe(
        ".loc 1 1 0\n ld.global.u32 %r0, [%from]; mov.u32 %r1, 0;
        .loc 1 2 0\n LOOP: setp.ge.u32 %p0, %r1, %r0; @%p0 bra DONE;
        .loc 1 3 0\n add.u32 %r1, %r1, 1; bra LOOP;
        .loc 1 4 0\n DONE: setp.le.u32 %p0, %r1, 1000; @%p0 bra END;
        .loc 1 5 0\n add.u32 %r1, %r1, 5;
        .loc 1 6 0\n END: st.global.u32 [%to], %r1;",
    )
}

/// Only the last lane loops.
fn covered(kernel: &mut Kernel, rounds: u32) -> Coverage {
    let input = (0..32).map(|lane| if lane == 31 { rounds } else { 0 });
    looping().input(input).launch_on(&mut Device::new(Arch::Sm80), kernel).unwrap();
    let mut coverage = Coverage::default();
    kernel.collect_coverage(&mut coverage);
    coverage
}

fn lines(executed: &[u64], never_executed: &[u64]) -> Lines {
    Lines { executed: executed.iter().copied().collect(), never_executed: never_executed.iter().copied().collect() }
}

#[test]
fn lines_are_reported_whenever_a_new_edge_is_taken() {
    let mut kernel = looping().kernel(Simd::widest()).unwrap();
    assert_eq!(covered(&mut kernel, 0).lines["probe.py"], lines(&[1, 2, 4, 6], &[3, 5]));
    assert_eq!(covered(&mut kernel, 2).lines["probe.py"], lines(&[1, 2, 3, 4, 6], &[5]));
    assert!(covered(&mut kernel, 3).lines.is_empty());
    assert_eq!(covered(&mut kernel, 1001).lines["probe.py"], lines(&[1, 2, 3, 4, 5, 6], &[]));
}

#[test]
fn edges_are_counted_up_to_255_and_start_afresh_once_collected() {
    let mut kernel = looping().kernel(Simd::widest()).unwrap();
    let [none, few, many, again] = [0, 7, 300, 7].map(|rounds| covered(&mut kernel, rounds).edges);
    let numbers = |edges: &[(u16, u8)]| edges.iter().map(|edge| edge.0).collect::<BTreeSet<_>>();
    assert!(numbers(&none).is_subset(&numbers(&few)) && none.len() < few.len());
    assert_eq!([&none, &few, &many].map(|edges| edges.iter().map(|edge| edge.1).max()), [1, 7, 255].map(Some));
    assert_eq!(few, again);
    assert_eq!(few, covered(&mut looping().kernel(Simd::widest()).unwrap(), 7).edges);

    let mut idle = Coverage::default();
    kernel.collect_coverage(&mut idle);
    assert!(idle.edges.is_empty() && idle.lines.is_empty());
}

#[test]
fn kernels_of_one_name_in_different_modules_have_different_edges() {
    let [one, other] =
        ["", "// another"].map(|top| covered(&mut looping().top(top).kernel(Simd::widest()).unwrap(), 1));
    assert_eq!(one.edges.len(), other.edges.len());
    assert_ne!(one.edges, other.edges);
}

#[test]
fn a_line_that_either_side_executed_is_executed_after_a_merge() {
    let mut merged = lines(&[1], &[2, 3]);
    merged.merge(&lines(&[2], &[1, 4]));
    assert_eq!(merged, lines(&[1, 2], &[3, 4]));
}
