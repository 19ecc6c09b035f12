//! `cp.async`: what is copied, and when it lands.

use crate::harness::{Probe, Random, bytes, probe, words};
use vgpu::{FaultKind, Schedule};

const STALE: u32 = 0x5555_5555;

/// `%r8` is the address of the thread's four words of shared memory, which end up in the output.
fn copying(body: &str) -> Probe {
    let body = format!(
        ".shared .align 16 .b8 tile[512]; mov.u32 %r8, tile; mad.lo.u32 %r8, %t, 16, %r8;
        st.shared.v4.b32 [%r8], {{{STALE}, {STALE}, {STALE}, {STALE}}}; {body}
        ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%r8]; st.global.v4.b32 [%to], {{%r0, %r1, %r2, %r3}};"
    );
    probe(body).words(4).input(0..128)
}

fn copy_word(word: u32) -> String {
    format!("cp.async.ca.shared.global [%r8+{0}], [%from+{0}], 4;", 4 * word)
}

#[test]
fn zeros_follow_the_bytes_that_are_read() {
    let input = Random(1).words(128);
    for (cache, size) in [("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)] {
        for limit in ["", ", %r0", ", %p0", ", 3"] {
            let body = format!(
                "rem.u32 %r0, %t, {}; setp.lt.u32 %p0, %t, 5;
                cp.async.{cache}.shared.global.L2::128B [%r8], [%from], {size}{limit}; cp.async.wait_all;",
                size + 1,
            );
            let mut expected = bytes(&input);
            for (lane, own) in expected.chunks_mut(16).enumerate() {
                let read = match limit {
                    ", %r0" => lane % (size + 1),
                    ", %p0" if lane < 5 => 0,
                    ", 3" => 3,
                    _ => size,
                };
                own[read..size].fill(0);
                own[size..].fill(STALE as u8);
            }
            assert_eq!(copying(&body).input(input.clone()).run(), words(&expected), "{body}");
        }
    }
}

#[test]
fn a_wait_lands_all_but_the_latest_groups() {
    let [a, b, c, uncommitted] = [0, 1, 2, 3].map(copy_word);
    let commit = "cp.async.commit_group;";
    let waits = [("", 0), ("cp.async.wait_group 3;", 0), ("cp.async.wait_group 2;", 1), ("cp.async.wait_group 0;", 3)];
    for (wait, landed) in waits.into_iter().chain([("cp.async.wait_all;", 4), ("bar.sync 0;", 0)]) {
        copying(&format!("{a} {commit} {b} {commit} {c} {commit} {uncommitted} {wait}"))
            .gives(|word| if word % 4 < landed { word } else { STALE });
    }
}

#[test]
fn groups_are_counted_for_each_thread_even_when_empty() {
    let body = format!(
        "{} cp.async.commit_group; setp.lt.u32 %p0, %t, 7; @%p0 cp.async.commit_group; cp.async.wait_group 1;",
        copy_word(0)
    );
    copying(&body).gives(|word| if word % 4 == 0 && word / 4 < 7 { word } else { STALE });
}

#[test]
fn another_schedule_lands_copies_at_once() {
    let early = Schedule(0).with_other_copies().next().unwrap();
    copying(&copy_word(1)).schedule(early).gives(|word| if word % 4 == 1 { word } else { STALE });
}

#[test]
fn a_copy_that_is_never_waited_for_does_not_land_in_the_next_block() {
    let body = "cp.async.wait_all; cp.async.ca.shared.global [%r8], [%in], 4; cp.async.commit_group;";
    copying(body).grid(3, 32).gives(|_| STALE);
}

#[test]
fn only_the_bytes_that_are_read_must_exist() {
    let copy = |operands: &str| copying(&format!("cp.async.cg.shared.global {operands};")).input(0..125);
    assert!(copy("[%r8], [%from], 16, 4").outcome().is_ok());
    assert!(copy("[%r8], [%from+4096], 16, 0").outcome().is_ok());
    for (operands, message) in [
        ("[%r8], [%from], 16, 6", "reads 6 bytes reaching 2 bytes past the end of input"),
        ("[%r8], [%in+8], 16, 4", "reads 4 bytes at a misaligned address, byte 8 of input"),
        ("[%r8+16], [%in], 16, 0", "writes 16 bytes reaching 16 bytes past the end of shared memory"),
    ] {
        assert_eq!(copy(operands).fault(FaultKind::OutOfBounds).message, format!("`probe` {message}"));
    }
}
