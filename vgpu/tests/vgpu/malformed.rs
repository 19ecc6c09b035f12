//! PTX that is broken or absurd gives an error that names the place, in little memory.

use crate::allocator::within_mebibytes;
use crate::harness::{HEAD, Random, probe};
use vgpu::{Arch, Device, Error, Launch, Module, Result};

/// Parses, compiles and launches the first kernel.
fn run(text: &[u8]) -> Result<u64> {
    let module = Module::parse(text.to_vec())?;
    let mut kernel = module.kernel(module.entries().next().unwrap_or("k"))?;
    let mut device = Device::new(Arch::Sm80);
    device.budget = 1000;
    let address = device.memory.allocate("tensor", vec![0; 4096]).to_le_bytes();
    let arguments = vec![&address[..]; kernel.parameter_sizes().count()];
    device.launch(&mut kernel, Launch::new([1; 3], [32, 1, 1], 0), &arguments)
}

/// The body starts on line 6.
fn kernel(body: &str) -> String {
    format!("{HEAD}.entry k() {{\n.reg .b32 %r<4>; .reg .b64 %d<4>; .reg .pred %p;\n{body}\n}}")
}

#[track_caller]
fn refusal(text: &str, mebibytes: isize) -> String {
    match within_mebibytes(mebibytes, || run(text.as_bytes())) {
        Err(Error::Malformed(what) | Error::Unsupported(what)) if what.len() < 300 => what,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_column() {
    for (body, column, what) in [
        ("  add.u32 %r0, %r1;", 3, "takes 3 operands, not 2"),
        ("add.u32 %r0, %r1, %r4;", 1, "`%r4` is not declared"),
        ("add.u32 %r0, %r1 %r2;", 18, "found `%r2`"),
        ("add.u64 %d0, %d1, %r2;", 1, "64 bits wide"),
        ("add.u32 %r0, %r1, %p;", 1, "other than a predicate"),
        ("mov.u32 7, %r1;", 1, "must be a register"),
        ("mov.u32 %tid.x, %r1;", 1, "must be a register"),
        ("mov.u32 %r0, 99999999999999999999;", 14, "expected an operand"),
        ("ld.global.v2.b32 {%r0}, [%d0];", 1, "a vector of 2"),
        ("ld.global.b32 %r0, %d0;", 1, "an address in brackets"),
        ("ld.global.b32 %r0, [%d0;", 24, "expected `]`"),
        ("@%r0 ret;", 1, "not a predicate"),
        ("ret; bra NOWHERE;", 6, "no label `NOWHERE`"),
        ("A: A:", 4, "defined twice"),
        (".shared .align 3 .b8 x;", 21, "3 is not an alignment"),
        (".global .b8 x[1] = {1, 2};", 26, "more initial values than room"),
        ("é", 1, "found `é`"),
    ] {
        let refusal = refusal(&kernel(body), 1);
        assert!(
            refusal.starts_with(&format!("PTX line 6, column {column}: ")) && refusal.contains(what),
            "{body}: {refusal}"
        );
    }
}

#[test]
fn text_that_is_not_ptx_is_refused_at_its_start() {
    for text in ["", "\u{7f}ELF\0\0", "__global__ void k() {}", &"x".repeat(100_000)] {
        assert!(refusal(text, 1).starts_with("PTX line 1, column 1: expected `.version`"));
    }
    assert_eq!(refusal(HEAD, 1), "the PTX has no kernel `k`");
}

#[test]
fn comments_may_hold_anything() {
    let text = kernel("// } \" ?\n/* { ?\n*/ ret;")
        .bytes()
        .map(|byte| if byte == b'?' { 0xff } else { byte })
        .collect::<Vec<_>>();
    assert!(run(&text).is_ok());
}

/// It has most kinds of statement, and it runs.
fn varied() -> String {
    let top = ".const .align 4 .b32 table[2] = {1, 2}; .func (.param .b32 y) f() { st.param.b32 [y], 3; ret; }";
    let body = ".shared .align 16 .b8 tile[512]; /* a comment */ .loc 1 2 3\n mov.u32 %r8, tile;
        cp.async.cg.shared.global [%r8], [%in], 16, 8; cp.async.wait_all; bar.sync 0, 32;
        ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r0, %r1}, [%r8]; ld.const.b32 %r2, [table+4];
        mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r0, %r1}, {%r0, %r1}, {%r2}, {%r0, %r1};
        { .param .b32 y; call (y), f, (); ld.param.b32 %r3, [y]; } mov.b32 {%h0, %h1}, %r0;
        AGAIN: sub.s32 %r3, %r3, 1; setp.gt.s32 %p0|%p1, %r3, 0; @!%p1 bra AGAIN;
        shfl.sync.idx.b32 %r0|%p0, %r0, 0, 31, -1; cvt.rn.f16.f32 %h0, 0f3F800000; atom.global.add.u32 %r0, [%to], 1;";
    probe(body).top(top).text().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn every_truncation_is_refused() {
    let text = varied();
    assert!(run(text.as_bytes()).is_ok());
    for length in 0..text.len() {
        let refusal = refusal(&text[..length], 1);
        assert!(refusal.starts_with("PTX line 1, column ") || refusal.contains("no kernel"), "{length}: {refusal}");
    }
}

#[test]
fn random_edits_never_panic_and_malformed_ones_have_a_place() {
    let (text, mut random, mut ran) = (varied(), Random(1), 0);
    let pieces: Vec<&str> = text.split_inclusive([' ', '.', '[', '{', ',', '+', '<']).collect();
    let extremes = ["0 ", "-1 ", "4294967295 ", "9223372036854775807 ", "_ ", "pred ", "b8 ", "f64 ", "} ", "] ", ""];
    for _ in 0..2500 {
        let mut edited = pieces.clone();
        let from = random.pick(&[&pieces[..], &extremes]);
        edited[random.below(pieces.len() as u64) as usize] = random.pick(from);
        let edited = edited.concat();
        match within_mebibytes(2, || run(edited.as_bytes())) {
            Err(Error::Malformed(what)) => {
                assert!(what.starts_with("PTX line") || what.contains("no kernel"), "{what}")
            }
            _ => ran += 1,
        }
    }
    assert!(ran > 200, "only {ran} edits got past the parser");
}

#[test]
fn huge_declared_sizes_cost_no_memory() {
    for declaration in [
        ".shared .b8 x[18446744073709551615];",
        ".shared .b64 x[4294967296][4294967296];",
        ".shared .b8 x[200000000];",
        ".local .b8 x[200000000];",
        ".global .b8 x[200000000]; .global .b8 y[200000000];",
    ] {
        assert!(refusal(&kernel(declaration), 1).starts_with("room for"), "{declaration}");
    }
    assert!(refusal(&format!("{HEAD}.entry k(.param .b8 x[200000000]) {{ }}"), 1).starts_with("room for"));
    let registers = kernel(".reg .b32 %x<18446744073709551615>; mov.u32 %x18446744073709551614, 1;");
    assert!(within_mebibytes(1, || run(registers.as_bytes())).is_ok());
}

#[test]
fn deep_nesting_and_long_lists_do_not_overflow_the_stack() {
    let nested = |open: &str, close: &str| open.repeat(100_000) + &close.repeat(100_000);
    for (body, what) in [
        (nested("{", "}"), "deeply nested"),
        (nested("{", ""), "expected `}`"),
        (format!("mov.b32 %r0, {};", nested("{", "}")), "expected an operand"),
        (format!("mov.b32 %r0, {};", nested("(", ")")), "arithmetic in an operand"),
        (format!(".global .b8 x[1] = {};", nested("{", "}")), "nested lists"),
        (format!("mov.b32 {}%r0;", nested("%r0, ", "")), "over 1024 operands"),
        (format!("add{} %r0;", nested(".rn", "")), "the instruction `add.rn.rn"),
    ] {
        let refusal = refusal(&kernel(&body), 2);
        assert!(refusal.contains(what), "{what}: {refusal}");
    }
}

#[test]
fn calls_that_nest_too_deeply_or_multiply_are_cut_off() {
    for (levels, calls, mebibytes) in [(5000, 1, 2), (40, 2, 256)] {
        let function =
            |level: u32| format!(".func f{level}() {{ {} }}\n", format!("call f{};", level + 1).repeat(calls));
        let text =
            kernel("call f0;") + &(0..levels).map(function).collect::<String>() + &format!(".func f{levels}() {{ }}");
        assert!(refusal(&text, mebibytes).contains("so long or so deeply nested"));
    }
}
