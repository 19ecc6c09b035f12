//! What a launch tells its threads, the launches that CUDA refuses, and a session's report.

use crate::harness::{HEAD, probe, words};
use vgpu::{Arch, Device, Error, FaultKind, Kernel, Launch, Module, Session, Simd};

fn empty(directives: &str) -> Kernel {
    Module::parse(format!("{HEAD}.entry k() {directives} {{ ret; }}").into()).unwrap().kernel("k").unwrap()
}

#[test]
fn threads_are_numbered_with_x_fastest() {
    let (grid, block) = ([2, 3, 2], [5, 3, 4]);
    let flat = |to: &str, at: &str, size: &str| {
        ["z", "y", "x"].map(|axis| {
            format!("mov.u32 %r8, %{size}.{axis}; mov.u32 %r9, %{at}.{axis}; mad.lo.u32 {to}, {to}, %r8, %r9;")
        })
    };
    let body = format!(
        "mov.u32 %r0, 0; {} {} mad.wide.u32 %d0, %r0, 4, %out;
        mov.u32 %r1, %warpid; mov.u32 %r2, %laneid; mad.lo.u32 %r1, %r1, 100, %r2; st.global.b32 [%d0], %r1;",
        flat("%r0", "ctaid", "nctaid").concat(),
        flat("%r0", "tid", "ntid").concat(),
    );
    let (mut kernel, mut device) = (probe(body).kernel(Simd::widest()).unwrap(), Device::new(Arch::Sm80));
    let out = device.memory.allocate("out", vec![0xff; 4 * 12 * 60]);
    device.launch(&mut kernel, Launch::new(grid, block, 0), &[&[0; 8], &out.to_le_bytes()]).unwrap();
    let expected: Vec<u32> = (0..12 * 60).map(|thread| thread % 60 / 32 * 100 + thread % 60 % 32).collect();
    assert_eq!(words(device.memory.contents(out).unwrap()), expected);
}

#[test]
fn lane_masks_compare_each_lane_with_this_one() {
    for (name, holds) in
        [("eq", u32::eq as fn(&u32, &u32) -> bool), ("lt", u32::lt), ("le", u32::le), ("gt", u32::gt), ("ge", u32::ge)]
    {
        probe(format!("mov.u32 %r0, %lanemask_{name}; st.global.b32 [%to], %r0;"))
            .gives(|lane| (0..32).filter(|other| holds(other, &lane)).map(|other| 1 << other).sum());
    }
}

#[test]
fn a_launch_that_cuda_refuses_is_an_error() {
    for (directives, grid, block, shared, what) in [
        ("", [1, 0, 1], [1; 3], 0, "an empty grid or block"),
        ("", [1, 65_536, 1], [1; 3], 0, "a grid past CUDA's limits"),
        ("", [1 << 31, 1, 1], [1; 3], 0, "a grid past CUDA's limits"),
        ("", [1; 3], [33, 32, 1], 0, "a block of over 1024 threads"),
        ("", [1; 3], [u32::MAX; 3], 0, "a block of over 1024 threads"),
        (".maxntid 64, 2, 1", [1; 3], [129, 1, 1], 0, "a block that its launch bounds rule out"),
        (".reqntid 128", [1; 3], [64, 2, 1], 0, "a block that its launch bounds rule out"),
        ("", [1; 3], [1; 3], u32::MAX, "more shared memory than the card has"),
    ] {
        match Device::new(Arch::Sm80).launch(&mut empty(directives), Launch::new(grid, block, shared), &[]) {
            Err(Error::Fault(fault)) => {
                assert_eq!((fault.kind, fault.message), (FaultKind::Error, format!("`k` is launched with {what}")));
            }
            other => panic!("{what}: {other:?}"),
        }
    }
}

#[test]
fn each_card_has_its_own_limit_of_shared_memory() {
    for (arch, limit) in [(Arch::Sm80, 166_912), (Arch::Sm89, 101_376)] {
        let fits =
            |bytes| Device::new(arch).launch(&mut empty(""), Launch::new([1; 3], [1024, 1, 1], bytes), &[]).is_ok();
        assert!(fits(limit) && !fits(limit + 1), "{arch}");
    }
}

#[test]
fn arguments_must_match_the_parameters() {
    let mut kernel = probe("").kernel(Simd::widest()).unwrap();
    for sizes in [&[8][..], &[8, 4], &[8, 9], &[8, 8, 8]] {
        let arguments: Vec<&[u8]> = sizes.iter().map(|&size| &[0; 9][..size]).collect();
        let outcome = Device::new(Arch::Sm80).launch(&mut kernel, Launch::new([1; 3], [1; 3], 0), &arguments);
        assert!(matches!(outcome, Err(Error::Unsupported(what)) if what.contains("arguments")), "{sizes:?}");
    }
}

#[test]
fn a_cpp_kernel_goes_by_its_plain_name() {
    let mangled = "_ZN5flash16flash_fwd_kernelILi64EEEvPf";
    let module = Module::parse(format!("{HEAD}.entry {mangled}() {{ ret; }} .func f() {{ ret; }}").into()).unwrap();
    assert_eq!(module.entries().collect::<Vec<_>>(), [mangled]);
    assert_eq!(module.kernel(mangled).unwrap().name(), "flash_fwd_kernel");
}

#[test]
fn a_session_runs_nothing_after_a_failure_until_the_next_call() {
    let mut session = Session::new(Arch::Sm80);
    let [good, traps, lacking, unreadable] = ["", ".loc 1 4 0\ntrap;", "frobnicate;", "add.u32 %r0;"]
        .map(|body| session.add(probe(body).kernel(Simd::widest())));
    assert_eq!(session.parameter_sizes(good), [8, 8]);
    let mut call = |kernel| {
        session.begin_call(0, Device::BUDGET, false);
        let went_well =
            [good, kernel, good].map(|each| session.launch(each, Launch::new([1; 3], [1; 3], 0), &[&[0; 8], &[0; 8]]));
        assert_eq!(went_well, [true, kernel == good, kernel == good]);
        session.end_call(None)
    };
    let report = call(traps);
    assert_eq!((report.launches, report.source.as_deref(), report.unsupported), (2, Some("probe.py:4"), None));
    assert_eq!(report.fault.unwrap().message, "`probe` traps");
    for (kernel, what) in [(lacking, "`frobnicate`"), (unreadable, "cannot read PTX line"), (99, "not registered")] {
        let report = call(kernel);
        assert!(report.fault.is_none() && report.unsupported.unwrap().contains(what), "{what}");
    }
    let report = call(good);
    assert!(report.fault.is_none() && report.unsupported.is_none() && report.launches == 3);
    assert!(report.instructions > 0 && !report.coverage.edges.is_empty());
}
