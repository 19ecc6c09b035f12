//! `ldmatrix`, `stmatrix` and `movmatrix`, against the manual's layout of an 8 x 8 matrix.

use crate::harness::probe;
use vgpu::FaultKind;

/// Lane `l` gives the address of line `5l mod 32` of the tile.
const LINES: &str = ".shared .align 16 .b8 tile[512]; mov.u32 %r8, tile; mad.lo.u32 %r9, %t, 16, %r8;
    mul.lo.u32 %r10, %t, 5; and.b32 %r10, %r10, 31; mad.lo.u32 %r10, %r10, 16, %r8;";

/// The row and the column of one half of a lane's register.
fn element(lane: u32, half: u32, transposes: bool) -> (u32, u32) {
    if transposes { (lane % 4 * 2 + half, lane / 4) } else { (lane / 4, lane % 4 * 2 + half) }
}

/// Each 16-bit value is its own index.
fn numbered(words: u32) -> impl Iterator<Item = u32> {
    (0..words).map(|word| (2 * word) | (2 * word + 1) << 16)
}

fn forms() -> impl Iterator<Item = (u32, bool, String)> {
    [1, 2, 4].into_iter().flat_map(|count| {
        let suffixes = move |trans| format!("sync.aligned.m8n8.x{count}{trans}.shared.b16");
        [(count, false, suffixes("")), (count, true, suffixes(".trans"))]
    })
}

fn registers(count: u32) -> String {
    format!("{{{}}}", ["%r0", "%r1", "%r2", "%r3"][..count as usize].join(", "))
}

#[test]
fn ldmatrix_takes_each_row_from_one_lanes_address() {
    for (count, transposes, suffixes) in forms() {
        let all = registers(4);
        let body = format!(
            "{LINES} ld.global.v4.b32 {all}, [%from]; st.shared.v4.b32 [%r9], {all}; bar.sync 0;
            ldmatrix.{suffixes} {0}, [%r10]; st.global{1}.b32 [%to], {0};",
            registers(count),
            if count > 1 { format!(".v{count}") } else { String::new() },
        );
        probe(body).words(4).input(numbered(128)).gives(|word| {
            let (lane, matrix) = (word / 4, word % 4);
            let [low, high] = [0, 1].map(|half| {
                let (row, column) = element(lane, half, transposes);
                (8 * matrix + row) * 5 % 32 * 8 + column
            });
            if matrix < count { low | high << 16 } else { 0 }
        });
    }
}

#[test]
fn stmatrix_puts_each_row_at_one_lanes_address() {
    for (count, transposes, suffixes) in forms() {
        let (all, mut tile) = (registers(4), [0; 256]);
        let body = format!(
            "{LINES} st.shared.v4.b32 [%r9], {{0, 0, 0, 0}}; bar.sync 0; ld.global.v4.b32 {all}, [%from];
            stmatrix.{suffixes} [%r10], {}; bar.sync 0; ld.shared.v4.b32 {all}, [%r9]; st.global.v4.b32 [%to], {all};",
            registers(count),
        );
        for value in (0..256).filter(|value| value / 2 % 4 < count) {
            let (row, column) = element(value / 8, value % 2, transposes);
            tile[((value / 2 % 4 * 8 + row) * 5 % 32 * 8 + column) as usize] = value;
        }
        probe(body)
            .words(4)
            .input(numbered(128))
            .gives(|word| tile[2 * word as usize] | tile[2 * word as usize + 1] << 16);
    }
}

#[test]
fn movmatrix_transposes() {
    let body = "ld.global.b32 %r0, [%from]; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r0; st.global.b32 [%to], %r0;";
    probe(body).input(numbered(32)).gives(|lane| {
        let [low, high] = [0, 1].map(|half| element(lane, half, true)).map(|(row, column)| 8 * row + column);
        low | high << 16
    });
}

#[test]
fn only_the_addresses_that_name_a_row_are_checked() {
    let load = |count, offset| {
        probe(format!("{LINES} ldmatrix.sync.aligned.m8n8.x{count}.shared.b16 {}, [%r9+{offset}];", registers(count)))
    };
    assert!(load(2, 256).outcome().is_ok());
    let message = |count, offset| load(count, offset).fault(FaultKind::OutOfBounds).message;
    assert_eq!(message(4, 16), "`probe` reads 16 bytes reaching 16 bytes past the end of shared memory");
    assert_eq!(message(1, 8), "`probe` reads 16 bytes at a misaligned address, byte 8 of shared memory");
}
