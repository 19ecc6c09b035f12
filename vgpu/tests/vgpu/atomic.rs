//! `atom` and `red`.

use crate::harness::{probe, schedules};
use crate::lanewise::{cases, check_bits, evaluate};
use crate::number::{Exact, Float, is_same, values_in, whole, width};

/// Puts the first operand in a cell of the thread's own, and applies an instruction to it. `then` gives the result.
fn on_cell(space: &str, ty: &str, instruction: &str, then: &str) -> String {
    let address = match space {
        "shared" => "mov.u64 %d6, cells; mul.wide.u32 %d7, %t, 8; add.u64 %d6, %d6, %d7;",
        _ => "add.u64 %d6, %to, 16;",
    };
    let bits = width(ty);
    format!(
        "{{ .shared .align 8 .b8 cells[512]; .reg .b{bits} %old, %new; {address}
        st.{space}.b{bits} [%d6], $1; {instruction}; ld.{space}.b{bits} %new, [%d6]; $? mov.b{bits} $0, {then}; }}"
    )
}

#[test]
fn integer_operations_give_the_old_value_and_store_the_new() {
    let table: [(&str, &[&str]); 10] = [
        ("add", &["u32", "s32", "u64"]),
        ("min", &["u32", "s32", "u64", "s64"]),
        ("max", &["u32", "s32", "u64", "s64"]),
        ("and", &["b32", "b64"]),
        ("or", &["b32", "b64"]),
        ("xor", &["b32", "b64"]),
        ("inc", &["u32"]),
        ("dec", &["u32"]),
        ("exch", &["b32", "b64"]),
        ("cas", &["b16", "b32", "b64"]),
    ];
    for (operation, ty) in table.into_iter().flat_map(|(operation, types)| types.iter().map(move |&ty| (operation, ty)))
    {
        let new = |case: [u64; 4]| {
            let [old, b, c, _] = case.map(|bits| whole(ty, bits));
            Some(match operation {
                "add" => old + b,
                "min" => old.min(b),
                "max" => old.max(b),
                "and" => old & b,
                "or" => old | b,
                "xor" => old ^ b,
                "inc" if old >= b => 0,
                "inc" => old + 1,
                "dec" if old == 0 || old > b => b,
                "dec" => old - 1,
                "cas" if old == b => c,
                "cas" => old,
                _ => b,
            } as u64)
        };
        let (from, values) = if operation == "cas" { (&[ty; 3][..], "$2, $3") } else { (&[ty; 2][..], "$2") };
        for space in ["global", "shared"] {
            let atom = format!("atom.{space}.{operation}.{ty} %old, [%d6], {values}");
            check_bits(&on_cell(space, ty, &atom, "%new"), ty, from, new);
            check_bits(&on_cell(space, ty, &atom, "%old"), ty, from, |[old, ..]| Some(old));
            if !["exch", "cas"].contains(&operation) {
                check_bits(
                    &on_cell(space, ty, &format!("red.{space}.{operation}.{ty} [%d6], $2"), "%new"),
                    ty,
                    from,
                    new,
                );
            }
        }
    }
}

#[test]
fn only_f32_sums_in_global_memory_flush_subnormals() {
    for (space, ty) in
        ["global", "shared"].into_iter().flat_map(|space| ["f32", "f64", "f16", "f16x2"].map(|ty| (space, ty)))
    {
        let (float, cases) = (Float::named(ty), cases(&[ty, ty]));
        let atom = format!("atom.{space}.add{}.{ty} %old, [%d6], $2", if float.bits() == 16 { ".noftz" } else { "" });
        let flush = |x| if (space, ty) == ("global", "f32") { float.flush(x) } else { x };
        for (case, result) in cases.iter().zip(evaluate(&on_cell(space, ty, &atom, "%new"), ty, &[ty, ty], &cases)) {
            for shift in (0..values_in(ty)).map(|half| 16 * half) {
                let [a, b, ..] = case.map(|bits| flush(float.value(bits >> shift)));
                let (sum, expected) = (float.value(result >> shift), flush(float.round(Exact::sum(a, b, "rn"), "rn")));
                assert!(is_same(sum, expected), "{atom} of {a:e}, {b:e} gives {sum:e}, not {expected:e}");
            }
        }
    }
}

#[test]
fn threads_that_share_a_counter_each_draw_their_own_ticket() {
    let counting = probe("atom.relaxed.gpu.add.u32 %r0, [%in], 1; st.global.b32 [%to], %r0;").grid(3, 70);
    for schedule in schedules() {
        let mut tickets = counting.clone().schedule(schedule).run();
        tickets.sort();
        assert_eq!(tickets, Vec::from_iter(0..210), "{schedule:?}");
    }
}

#[test]
fn a_spin_lock_lets_every_thread_through_even_within_a_warp() {
    let body = "LOCK: atom.acquire.gpu.global.cas.b32 %r0, [%in], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra LOCK;
        ld.global.u32 %r1, [%out]; add.u32 %r1, %r1, 1; st.global.u32 [%out], %r1;
        atom.release.gpu.global.exch.b32 %r0, [%in], 0;";
    probe(body).grid(2, 34).always_gives(|word| if word == 0 { 68 } else { 0 });
}
