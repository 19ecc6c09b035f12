//! `wgmma`, with its operands placed in shared memory as the manual's canonical layouts say.

use crate::harness::{Random, probe};
use crate::number::Float;
use vgpu::{Arch, FaultKind};

const COLUMNS: usize = 24;
const SHARED: usize = 16 << 10;
const LEADING: usize = 2048;
const STRIDE: usize = 1024;

/// The bytes in a swizzled line, and whether lines run along M or N and not along K.
#[derive(Clone, Copy, Debug)]
struct Layout(usize, bool);

impl Layout {
    /// The byte at which an f16 lies. `line` counts along M or N.
    fn place(self, start: usize, line: usize, k: usize) -> usize {
        let in_a_line = self.0 / 2;
        let offset = match self {
            Layout(16, false) => line % 8 * 16 + line / 8 * STRIDE + k % 8 * 2 + k / 8 * 128,
            Layout(16, true) => line % 8 * 2 + line / 8 * STRIDE + k % 8 * 16 + k / 8 * 128,
            Layout(width, false) => line % 8 * width + line / 8 * STRIDE + k * 2,
            Layout(width, true) => line % in_a_line * 2 + line / in_a_line * LEADING + k % 8 * width + k / 8 * STRIDE,
        };
        let (row, piece) = ((start + offset) / 128, (start + offset) % 128 / 16);
        128 * row + 16 * (piece ^ (row % (self.0 / 16))) + offset % 16
    }

    fn descriptor(self, start: usize) -> usize {
        let mode = [16, 128, 64, 32].iter().position(|&width| width == self.0).unwrap();
        let leading = if self.0 == 16 { 128 } else { LEADING };
        mode << 62 | (STRIDE / 16) << 32 | (leading / 16) << 16 | (start / 16)
    }
}

fn kernel(a: usize, b: usize, flags: [bool; 2], accumulates: bool) -> String {
    let sums = (0..COLUMNS / 2).map(|at| format!("%r{at}")).collect::<Vec<_>>();
    let each = |line: &dyn Fn(usize) -> String| (0..sums.len()).map(line).collect::<String>();
    format!(
        "shl.b32 %r20, %t, 2; cvt.u64.u32 %d2, %r20; add.u64 %d2, %d2, %in;
        copy: ld.global.b32 %r21, [%d2]; st.shared.b32 [%r20], %r21; add.u32 %r20, %r20, 512; add.u64 %d2, %d2, 512;
        setp.lt.u32 %p0, %r20, {SHARED}; @%p0 bra copy;
        fence.proxy.async.shared::cta; bar.sync 0; {}
        mov.u64 %d0, {a}; mov.u64 %d1, {b}; setp.eq.u32 %p1, 1, {}; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{COLUMNS}k16.f32.f16.f16 {{{}}}, %d0, %d1, %p1, 1, 1, {}, {};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {}",
        each(&|at| format!("mov.f32 %r{at}, 100.0;")),
        u8::from(accumulates),
        sums.join(", "),
        u8::from(flags[0]),
        u8::from(flags[1]),
        each(&|at| format!("st.global.b32 [%to+{}], %r{at};", 4 * at)),
    )
}

#[test]
fn every_layout_gives_the_product() {
    let mut random = Random(1);
    let layouts = [16, 32, 64, 128].into_iter().flat_map(|width| [Layout(width, false), Layout(width, true)]);
    for (layout, accumulates) in layouts.zip([true, true, false].into_iter().cycle()) {
        let mut halves = vec![u32::from(u16::MAX); SHARED / 2];
        let [a, b] = [(0, 64), (SHARED / 2, COLUMNS)].map(|(start, lines)| {
            let mut element = |line, k| {
                let value = random.below(9) as f64 - 4.0;
                halves[layout.place(start, line, k) / 2] = Float::named("f16").code(value) as u32;
                value
            };
            (0..lines).map(|line| (0..16).map(|k| element(line, k)).collect::<Vec<_>>()).collect::<Vec<_>>()
        });
        let body = kernel(layout.descriptor(0), layout.descriptor(SHARED / 2), [layout.1; 2], accumulates);
        let launch = probe(body).arch(Arch::Sm90).grid(1, 128).dynamic_shared(SHARED as u32).words(COLUMNS / 2);
        launch.input(halves.chunks(2).map(|pair| pair[0] | pair[1] << 16)).gives(|index| {
            let (thread, at) = (index as usize / (COLUMNS / 2), index as usize % (COLUMNS / 2));
            let row = thread / 32 * 16 + thread % 32 / 4 + at / 2 % 2 * 8;
            let column = at / 4 * 8 + thread % 4 * 2 + at % 2;
            let before = if accumulates { 100.0 } else { 0.0 };
            (a[row].iter().zip(&b[column]).fold(before, |sum, (a, b)| sum + a * b) as f32).to_bits()
        });
    }
}

#[test]
fn a_matrix_past_the_end_of_shared_memory_is_a_fault() {
    let [a, b] = [0, SHARED - STRIDE].map(|start| Layout(128, false).descriptor(start));
    let launch = probe(kernel(a, b, [false; 2], true)).arch(Arch::Sm90).grid(1, 128).dynamic_shared(SHARED as u32);
    let fault = launch.words(COLUMNS / 2).input(vec![0; SHARED / 4]).fault(FaultKind::OutOfBounds);
    assert!(fault.message.contains("past the end of shared memory"), "{fault:?}");
}
