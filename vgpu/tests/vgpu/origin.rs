//! Tracing a NaN or an infinity in the output to the line that made it.

use crate::harness::{Probe, probe, words};
use vgpu::{Arch, Device, Launch, Origin, Session, Simd};

/// The lines are numbered from 1. `%r0` starts as the input and ends as the output.
fn numbered(lines: &[&str]) -> Probe {
    let lines = ["ld.global.b32 %r0, [%from];"].iter().chain(lines).chain(&["st.global.b32 [%to], %r0;"]);
    let body: String =
        lines.enumerate().map(|(at, line)| format!(".loc 1 {} 0\n{line}\n", if at == 0 { 100 } else { at })).collect();
    probe(format!(".shared .align 16 .b8 tile[512];\n{body}")).input((0..32).map(|lane| (lane as f32).to_bits()))
}

/// The origin of each lane's output. Tracing must not change the output.
fn origins(probe: &Probe) -> Vec<Option<Origin>> {
    let mut all = Simd::available().into_iter().map(|simd| {
        let mut device = Device::new(Arch::Sm80);
        device.trace_non_finite(true);
        let output = probe.launch_on(&mut device, &mut probe.kernel(simd).unwrap()).unwrap();
        assert_eq!(words(device.memory.contents(output).unwrap()), probe.run());
        (0..32).map(|lane| device.origin(output + 4 * lane).cloned()).collect::<Vec<_>>()
    });
    let first = all.next().unwrap();
    assert!(all.all(|other| other == first));
    first
}

fn made_at(line: u32, was_loaded: bool) -> Option<Origin> {
    Some(Origin { kernel: "probe".into(), source: Some(format!("probe.py:{line}")), was_loaded })
}

fn only_in(lanes: impl Fn(usize) -> bool, origin: Option<Origin>) -> Vec<Option<Origin>> {
    (0..32).map(|lane| origin.clone().filter(|_| lanes(lane))).collect()
}

/// It is NaN in lane 0 alone.
const ZERO_OVER_ZERO: &str = "div.rn.f32 %r0, %r0, %r0;";

#[test]
fn a_nan_keeps_its_origin_through_arithmetic_conversions_shuffles_and_memory() {
    let probe = numbered(&[
        ZERO_OVER_ZERO,
        "fma.rn.f32 %r0, %r0, %r0, 1.0; ex2.approx.f32 %r0, %r0;",
        "cvt.rn.f16.f32 %h0, %r0; cvt.f32.f16 %r0, %h0;",
        "shfl.sync.bfly.b32 %r0, %r0, 5, 31, -1;",
        "mov.u32 %r8, tile; mad.lo.u32 %r8, %t, 4, %r8; st.shared.b32 [%r8], %r0; bar.sync 0;",
        "xor.b32 %r8, %r8, 64; ld.shared.b32 %r0, [%r8];",
    ]);
    assert_eq!(origins(&probe), only_in(|lane| lane == 5 ^ 16, made_at(1, false)));
}

#[test]
fn a_nan_from_infinities_begins_where_they_meet() {
    let infinite = ["rcp.rn.f32 %r0, %r0;", "add.f32 %r0, %r0, 1.0;"];
    assert_eq!(origins(&numbered(&infinite)), only_in(|lane| lane == 0, made_at(1, false)));
    let met = numbered(&[infinite[0], infinite[1], "sub.f32 %r0, %r0, %r0;", infinite[1]]);
    assert_eq!(origins(&met), only_in(|lane| lane == 0, made_at(3, false)));
}

#[test]
fn a_nan_that_is_masked_away_leaves_no_trace() {
    for mask in ["max.f32 %r0, %r0, 0.0;", "setp.nan.f32 %p0, %r0, %r0; selp.f32 %r0, 0.0, %r0, %p0;"] {
        assert_eq!(origins(&numbered(&[ZERO_OVER_ZERO, mask])), vec![None; 32], "{mask}");
    }
}

#[test]
fn a_nan_from_an_input_or_from_unwritten_memory_is_said_to_be_loaded() {
    let input = (0..32).map(|lane| if lane == 9 { f32::NAN.to_bits() } else { 0 });
    assert_eq!(origins(&numbered(&["neg.f32 %r0, %r0;"]).input(input)), only_in(|lane| lane == 9, made_at(100, true)));
    let unwritten = numbered(&["ld.shared.b32 %r1, [tile];", "add.f32 %r0, %r0, %r1;"]);
    assert_eq!(origins(&unwritten), only_in(|_| true, made_at(1, true)));
}

#[test]
fn a_nan_in_a_matrix_keeps_its_origin_along_its_row() {
    let probe = numbered(&[
        ZERO_OVER_ZERO,
        "cvt.rn.f16x2.f32 %r1, %r0, %r0; mov.b32 %r2, 0;",
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32
            {%r0, %r3, %r4, %r5}, {%r1, %r2}, {%r2}, {%r2, %r2, %r2, %r2};",
    ]);
    assert_eq!(origins(&probe), only_in(|lane| lane < 4, made_at(1, false)));
}

#[test]
fn a_session_follows_a_nan_from_one_launch_to_the_next_only_if_asked() {
    let mut session = Session::new(Arch::Sm80);
    let kernels = [&["mov.b32 %r1, 0;", ZERO_OVER_ZERO][..], &["abs.f32 %r0, %r0;"]]
        .map(|lines| session.add(numbered(lines).kernel(Simd::widest())));
    let tensors = ["a", "b", "c"].map(|name| session.device.memory.allocate(name, vec![0; 4]));
    // The last address stands for a copy that the host has made.
    for (traces, address, source) in [(true, 2, Some("probe.py:2")), (false, 2, None), (true, 0, Some("probe.py:2"))] {
        session.begin_call(0, Device::BUDGET, traces);
        for (at, kernel) in kernels.into_iter().enumerate() {
            let arguments = [&tensors[at].to_le_bytes()[..], &tensors[at + 1].to_le_bytes()];
            assert!(session.launch(kernel, Launch::new([1; 3], [1; 3], 0), &arguments));
        }
        let report = session.end_call(Some(tensors[address]));
        assert_eq!((report.source.as_deref(), report.was_loaded, report.launches), (source, false, 2));
    }
}
