//! `ld` and `st` of every width, in every state space.

use crate::harness::{HEAD, Random, bytes, probe, words};
use crate::number::whole;
use vgpu::{Arch, Device, Launch, Module};

/// Each leaves in `%d7` the address of 16 bytes that are the thread's own, with the suffix that goes with it.
const SPACES: [(&str, &str); 6] = [
    (".global", "mov.u64 %d7, %from;"),
    ("", "cvta.global.u64 %d7, %from;"),
    (".shared", "mov.u64 %d7, tile; mad.wide.u32 %d7, %t, 16, %d7;"),
    ("", "cvta.shared.u64 %d7, tile; mad.wide.u32 %d7, %t, 16, %d7;"),
    (".local", "mov.u64 %d7, frame;"),
    ("", "mov.u64 %d7, frame; cvta.local.u64 %d7, %d7;"),
];
const VARIABLES: &str = ".shared .align 16 .b8 tile[1024]; .local .align 16 .b8 frame[16];";

#[test]
fn each_width_moves_its_own_bytes_and_no_others() {
    let input = Random(1).words(64 * 4);
    let shapes = [1, 2, 4, 8].into_iter().flat_map(|size| [1, 2, 4].map(|count| (size, count)));
    for (size, count) in shapes.filter(|(size, count)| size * count <= 16) {
        let (total, prefix) = (size * count, ["%h", "%h", "%r", "%d"][usize::ilog2(size) as usize]);
        let vector = if count > 1 { format!(".v{count}") } else { String::new() };
        // The pieces are loaded from the start and stored at the end, in the opposite order.
        let names: Vec<String> = (0..count).map(|at| format!("{prefix}{at}")).collect();
        let (forwards, backwards) = (names.join(", "), names.iter().rev().cloned().collect::<Vec<_>>().join(", "));
        let mut expected = bytes(&input);
        for own in expected.chunks_mut(16) {
            let reversed: Vec<u8> = own[..total].chunks(size).rev().flatten().copied().collect();
            own[16 - total..].copy_from_slice(&reversed);
        }
        for (space, address) in SPACES {
            let (suffixes, all) = (format!("{space}{vector}.b{}", 8 * size), "{%r4, %r5, %r6, %r7}");
            let body = format!(
                "{VARIABLES} {address} ld.global.v4.b32 {all}, [%from]; st{space}.v4.b32 [%d7], {all};
                ld{suffixes} {{{forwards}}}, [%d7]; st{suffixes} [%d7+{}], {{{backwards}}};
                ld{space}.v4.b32 {all}, [%d7]; st.global.v4.b32 [%to], {all};",
                16 - total,
            );
            assert_eq!(probe(&body).grid(1, 64).words(4).input(input.clone()).run(), words(&expected), "{body}");
        }
    }
}

#[test]
fn a_narrow_load_is_extended_by_its_type() {
    let input = Random(2).words(64);
    for ty in ["s8", "u8", "b8", "s16", "u16", "b16", "s32", "u32", "b32"] {
        let value = |word: u32| whole(ty, input[word as usize & !1].into());
        let run = |body: String| probe(body).words(2).input(input.clone());
        run(format!("ld.global.{ty} %d0, [%from]; st.global.b64 [%to], %d0;"))
            .gives(|word| (value(word) >> (word % 2 * 32)) as u32);
        run(format!("ld.global.{ty} %r0, [%from]; st.global.v2.b32 [%to], {{%r0, %r0}};"))
            .gives(|word| value(word) as u32);
    }
}

#[test]
fn lanes_may_read_in_any_pattern() {
    let input = Random(3).words(256);
    for (step, start) in [(0, 5), (1, 0), (1, 224), (-1, 31), (7, 3), (33, 250)] {
        let body = format!(
            "mad.lo.s32 %r0, %t, {step}, {start}; and.b32 %r0, %r0, 255; mad.wide.u32 %d0, %r0, 4, %in;
            ld.global.nc.L1::evict_last.L2::128B.b32 %r0, [%d0]; st.global.cs.b32 [%to], %r0;"
        );
        probe(body).input(input.clone()).gives(|lane| input[(lane as i32 * step + start) as usize & 255]);
    }
}

#[test]
fn lanes_of_one_generic_access_may_be_in_different_spaces() {
    let body = format!(
        "{VARIABLES} {} mov.u64 %d0, %d7; {} rem.u32 %r0, %t, 3;
        setp.eq.u32 %p0, %r0, 0; selp.b64 %d7, %d0, %d7, %p0; setp.eq.u32 %p0, %r0, 1; selp.b64 %d7, %from, %d7, %p0;
        add.u32 %r0, %t, 100; st.b32 [%d7], %r0; ld.b32 %r1, [%d7];
        isspacep.shared %p0, %d7; @%p0 add.u32 %r1, %r1, 1000; isspacep.global %p0, %d7; @%p0 add.u32 %r1, %r1, 2000;
        isspacep.local %p0, %d7; @%p0 add.u32 %r1, %r1, 3000; st.global.b32 [%to], %r1;",
        SPACES[3].1, SPACES[5].1,
    );
    probe(body).gives(|lane| 100 + lane + 1000 * (lane % 3 + 1));
}

#[test]
fn a_guard_keeps_the_register_and_the_memory() {
    let body = "setp.lt.u32 %p0, %t, 9; mov.b32 %r0, 77; @%p0 ld.global.b32 %r0, [%from+4];
        setp.ne.u32 %p0, %t, 20; @%p0 st.global.b32 [%to], %r0;";
    probe(body).gives(|lane| if lane < 9 { lane + 1 } else { 77 * u32::from(lane != 20) });
}

#[test]
fn dynamic_shared_memory_follows_the_static_part() {
    let body = ".shared .b8 odd[3]; st.shared.b8 [odd+2], 9; mov.u32 %r0, rest; mad.lo.u32 %r0, %t, 16, %r0;
        st.shared.v4.b32 [%r0], {%t, %t, %t, %t}; ld.shared.u8 %r1, [odd+2]; ld.shared.b32 %r2, [%r0+12];
        mov.u32 %r3, %dynamic_smem_size; add.u32 %r1, %r1, %r2; add.u32 %r1, %r1, %r3; st.global.b32 [%to], %r1;";
    probe(body).top(".extern .shared .align 16 .b8 rest[];").dynamic_shared(512).gives(|lane| 9 + lane + 512);
}

#[test]
fn a_modules_variables_start_as_declared_and_outlive_a_launch() {
    let counting = probe(
        "mov.u64 %d0, table; mad.wide.u32 %d0, %t, 2, %d0; ld.const.u16 %r0, [%d0];
        ld.global.u32 %r1, [count]; add.u32 %r0, %r0, %r1; st.global.b32 [%to], %r0; st.global.u32 [count], 200;",
    );
    let counting = counting.top(".const .align 2 .u16 table[3] = {5, 6}; .global .u32 count = 100;").grid(1, 3);
    let (mut device, mut kernel) = (Device::new(Arch::Sm80), counting.kernel(vgpu::Simd::widest()).unwrap());
    for expected in [[105, 106, 100], [205, 206, 200]] {
        let output = counting.launch_on(&mut device, &mut kernel).unwrap();
        assert_eq!(words(device.memory.contents(output).unwrap()), expected);
    }
}

#[test]
fn arguments_are_aligned_and_may_be_indexed() {
    let text = format!(
        "{HEAD}.entry k(.param .s8 small, .param .align 8 .b8 record[16], .param .u64 .ptr .global .align 1 out) {{
            .reg .b32 %r<4>; .reg .b64 %d<2>;
            ld.param.s8 %r0, [small]; ld.param.v2.b32 {{%r1, %r2}}, [record+8];
            mov.u64 %d1, record; ld.param.u16 %r3, [%d1+6];
            ld.param.u64 %d0, [out]; st.global.v4.b32 [%d0], {{%r0, %r1, %r2, %r3}};
        }}"
    );
    let (mut kernel, mut device) = (Module::parse(text.into()).unwrap().kernel("k").unwrap(), Device::new(Arch::Sm80));
    assert_eq!(kernel.parameter_sizes().collect::<Vec<_>>(), [1, 16, 8]);
    let out = device.memory.allocate("out", vec![0; 16]);
    let arguments: [&[u8]; 3] = [&[0xfe], &bytes(&[1, 0x8002_0003, 4, 5]), &out.to_le_bytes()];
    device.launch(&mut kernel, Launch::new([1; 3], [1; 3], 0), &arguments).unwrap();
    assert_eq!(words(device.memory.contents(out).unwrap()), [!1, 4, 5, 0x8002]);
}

#[test]
fn what_nothing_has_written_is_nan_in_every_format_and_every_block() {
    let reads = [
        "ld.shared.b32 %r0, [tile+4]; st.shared.b32 [tile+4], 0;",
        "ld.local.b32 %r0, [frame]; st.local.b32 [frame], 0;",
    ];
    for read in reads.into_iter().chain(["setp.gt.u32 %p0, %t, 99; @%p0 mov.b32 %r0, 0;"]) {
        probe(format!("{VARIABLES} {read} st.global.b32 [%to], %r0; mov.b32 %r0, 0;")).grid(3, 32).gives(|_| u32::MAX);
    }
}
