//! The order in which blocks and warps run. Every schedule is one that a real GPU is allowed.

use super::context::Rules;

/// How many blocks run side by side in a schedule that interleaves them.
const INTERLEAVED_BLOCKS: usize = 4;

/// The same number gives the same order, and so the same bits.
///
/// In every schedule but the interleaved ones, a warp runs on to its next barrier before another starts.
/// That is the least forgiving order, so a missing barrier shows on every run.
///
/// | bits | meaning |
/// |---|---|
/// | 0, 1 | blocks run in order, backwards, shuffled, or interleaved at each store to global memory |
/// | 2, 3 | warps run in order, backwards, or (two values) shuffled |
/// | 4, 5 | if both are set, asynchronous copies land at once; otherwise as late as they may |
/// | the rest | seed the shuffles |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Schedule(pub u32);

impl Schedule {
    pub fn with_other_blocks(self) -> impl Iterator<Item = Schedule> {
        self.with_other(0)
    }

    pub fn with_other_warps(self) -> impl Iterator<Item = Schedule> {
        self.with_other(1)
    }

    pub fn with_other_copies(self) -> impl Iterator<Item = Schedule> {
        self.with_other(2)
            .filter(move |other| other.rules().copies_land_at_once != self.rules().copies_land_at_once)
            .take(1)
    }

    fn with_other(self, field: u32) -> impl Iterator<Item = Schedule> {
        (1..4).map(move |change| Schedule(self.0 ^ change << (2 * field)))
    }

    fn field(self, index: u32) -> u32 {
        self.0 >> (2 * index) & 3
    }

    fn interleaves(self) -> bool {
        self.field(0) == 3
    }

    pub(super) fn resident_blocks(self) -> usize {
        if self.interleaves() { INTERLEAVED_BLOCKS } else { 1 }
    }

    pub(super) fn rules(self) -> Rules {
        Rules { copies_land_at_once: self.field(2) == 3, stores_defer: self.interleaves(), ..Rules::default() }
    }

    pub(super) fn blocks(self, count: u64) -> impl Iterator<Item = u64> {
        self.order(self.field(0) % 3, count)
    }

    pub(super) fn warps(self, count: usize) -> Vec<usize> {
        self.order(self.field(1), count as u64).map(|warp| warp as usize).collect()
    }

    /// A shuffle steps by a stride that shares no factor with the count, so a grid of any size takes no memory.
    fn order(self, style: u32, count: u64) -> impl Iterator<Item = u64> {
        let hash = (u64::from(self.0 >> 6) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (start, stride) = match style {
            0 => (0, 1),
            1 => (count - 1, count - 1),
            _ => ((hash >> 40) % count, ((hash >> 8) % count..).find(|&stride| gcd(stride, count) == 1).unwrap_or(1)),
        };
        (0..count).scan(start, move |next, _| Some(std::mem::replace(next, (*next + stride) % count)))
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
