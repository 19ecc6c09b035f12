//! Accesses that are out of bounds or misaligned, and what the fault says of them.

use crate::harness::probe;
use vgpu::{Arch, Device, Error, FaultKind, Launch, Simd};

const VARIABLES: &str = ".shared .align 16 .b8 tile[64]; .local .align 16 .b8 frame[32];";

#[test]
fn a_fault_names_the_kernel_the_tensor_and_the_distance() {
    for (access, message) in [
        ("ld.global.b32 %r0, [%from+4]", "reads 4 bytes reaching 4 bytes past the end of input"),
        ("st.global.b32 [%to+-4], 0", "writes 4 bytes starting 4 bytes before the start of output"),
        ("st.b8 [%out+131], 0", "writes 1 byte reaching 4 bytes past the end of output"),
        ("atom.global.add.u32 %r0, [%out+128], 1", "updates 4 bytes reaching 4 bytes past the end of output"),
        ("ld.global.b16 %h0, [%in+1]", "reads 2 bytes at a misaligned address, byte 1 of input"),
        ("ld.global.v2.b64 {%d0, %d1}, [%in+8]", "reads 16 bytes at a misaligned address, byte 8 of input"),
        ("mov.u64 %d0, 0; ld.global.b32 %r0, [%d0+16]", "reads 4 bytes at offset 16 from a null pointer"),
        // An index that has overflowed 32 bits.
        (
            "add.u64 %d0, %in, 0x100000000; ld.global.b32 %r0, [%d0]",
            "reads 4 bytes reaching 4294967172 bytes past the end of input",
        ),
        (
            "sub.u64 %d0, %out, 0x100000000; ld.global.b32 %r0, [%d0]",
            "reads 4 bytes starting 4294967296 bytes before the start of output",
        ),
        ("ld.shared.b64 %d0, [tile+64]", "reads 8 bytes reaching 8 bytes past the end of shared memory"),
        ("st.shared.b32 [tile+-4], 0", "writes 4 bytes starting 4 bytes before the start of shared memory"),
        ("st.shared.b32 [tile+2], 0", "writes 4 bytes at a misaligned address, byte 2 of shared memory"),
        (
            "cvta.shared.u64 %d0, tile; st.b32 [%d0+64], 0",
            "writes 4 bytes reaching 4 bytes past the end of shared memory",
        ),
        (
            "cvta.shared.u64 %d0, tile; st.b32 [%d0+-4], 0",
            "writes 4 bytes starting 4 bytes before the start of shared memory",
        ),
        ("st.local.b32 [frame+32], 0", "writes 4 bytes reaching 4 bytes past the end of local memory"),
        ("ld.local.b32 %r0, [frame+-8]", "reads 4 bytes starting 8 bytes before the start of local memory"),
        ("ld.local.b64 %d0, [frame+4]", "reads 8 bytes at a misaligned address, byte 4 of local memory"),
        (
            "cvta.local.u64 %d0, frame; ld.b32 %r0, [%d0+-8]",
            "reads 4 bytes starting 8 bytes before the start of local memory",
        ),
        ("ld.param.b32 %r0, [output+8]", "reads 4 bytes reaching 4 bytes past the end of its arguments"),
    ] {
        let fault = probe(format!("{VARIABLES} {access};")).fault(FaultKind::OutOfBounds);
        assert_eq!((fault.message, fault.source), (format!("`probe` {message}"), None), "{access}");
    }
}

#[test]
fn a_vector_must_lie_wholly_inside() {
    let fault = probe("ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%in];").input(0..3).fault(FaultKind::OutOfBounds);
    assert_eq!(fault.message, "`probe` reads 16 bytes reaching 4 bytes past the end of input");
    let fault = probe("ld.global.b32 %r0, [%in];").input([]).fault(FaultKind::OutOfBounds);
    assert_eq!(fault.message, "`probe` reads 4 bytes reaching 4 bytes past the end of input");
}

#[test]
fn each_lane_is_checked_unless_it_is_switched_off() {
    let accesses = ["ld.global.b32 %r0, [%d0]", "st.global.b32 [%d0], 0", "red.global.add.u32 [%d0], 1"];
    for (access, lane) in accesses.into_iter().flat_map(|access| [0, 13, 31].map(|lane| (access, lane))) {
        for stray in ["128", "-4096", "2", "0x7000000000000000"] {
            let start = format!("setp.eq.u32 %p0, %t, {lane}; selp.b64 %d0, {stray}, 0, %p0; add.u64 %d0, %d0, %from;");
            probe(format!("{start} {access};")).fault(FaultKind::OutOfBounds);
            assert!(probe(format!("{start} @!%p0 {access}; @%p0 bra END; {access}; END:")).outcome().is_ok());
        }
    }
}

#[test]
fn an_offset_may_bring_an_address_back_inside() {
    let body =
        "sub.u64 %d0, %from, 4096; ld.global.b32 %r0, [%d0+4096]; add.u64 %d0, %to, 64; st.global.b32 [%d0+-64], %r0;";
    probe(body).gives(|lane| lane);
}

#[test]
fn the_source_is_the_innermost_line_that_is_not_a_toolkits() {
    let files =
        ".file 2 \"helper.py\"\n.file 3 \"/usr/local/cuda/include/cuda_fp16.hpp\"\n.section .debug_str { f: .b8 0 }";
    for (places, source) in [
        (".loc 1 10 0\n.loc 1 11 4", Some("probe.py:11")),
        (".loc 1 10 0\n.loc 2 5 0, function_name f, inlined_at 1 10 0", Some("helper.py:5")),
        (".loc 1 10 0\n.loc 3 5 0, function_name f, inlined_at 1 10 0", Some("probe.py:10")),
        (".loc 1 0 0", None),
    ] {
        let body = format!("{places}\nst.global.b32 [%out+128], 0;\n.loc 1 99 0\n");
        assert_eq!(probe(body).top(files).fault(FaultKind::OutOfBounds).source.as_deref(), source, "{places}");
    }
}

#[test]
fn freed_memory_stays_out_of_bounds_after_other_allocations() {
    let mut kernel = probe("ld.global.b32 %r0, [%in];").kernel(Simd::widest()).unwrap();
    let mut device = Device::new(Arch::Sm80);
    let address = device.memory.allocate("buffer", vec![0; 4]);
    let mut launch = |device: &mut Device| {
        device.launch(&mut kernel, Launch::new([1; 3], [1; 3], 0), &[&address.to_le_bytes(), &[0; 8]])
    };
    assert!(launch(&mut device).is_ok());
    device.memory.rename(address, "k_cache");
    device.memory.free(address);
    assert_ne!(device.memory.allocate("another", vec![0; 4]), address);
    assert_eq!(device.memory.contents(address), None);
    let Err(Error::Fault(fault)) = launch(&mut device) else { panic!("freed memory was read") };
    assert_eq!(
        (fault.kind, &*fault.message),
        (FaultKind::OutOfBounds, "`probe` reads 4 bytes in k_cache, which has been freed")
    );
}
