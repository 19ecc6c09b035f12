//! What a step can reach: its warp's rows, and memory.

use crate::instructions::Copies;
use crate::lanes::{ALL, Mask, Row};
use crate::memory::Region;
use crate::{Error, Memory, Simd};

pub(crate) type Operands = [u16; 16];
pub(crate) type Outcome = Result<(), Stop>;
/// Carries out one step in the lanes of the mask, which is never empty.
pub(crate) type Handler = Box<dyn Fn(&mut Context, &Operands, Mask) -> Outcome + Send + Sync>;

/// Why a warp does not go straight on to the next step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    /// The step is for several lanes at once, and some have not come. It has not run.
    Converge,
    /// Other warps and blocks get a turn first. It has not run.
    Defer,
    /// It has run, and seems to be waiting for another thread to change memory.
    Poll,
    /// See [`Context::error`].
    Failed,
}

/// How a launch behaves where PTX leaves it open.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rules {
    pub copies_land_at_once: bool,
    /// A warp gives way between a load from global memory and the next store to it.
    pub stores_defer: bool,
    pub division_by_zero_fails: bool,
    /// The values are the tags that trace a NaN, and not the kernel's own.
    pub is_shadow: bool,
}

pub(crate) struct Context<'a> {
    pub rows: &'a mut [Row],
    /// The lanes that have not exited.
    pub live: Mask,
    pub memory: &'a Memory,
    pub shared: Region,
    /// Every lane's frame, one after another.
    pub local: Region,
    pub parameters: Region,
    pub copies: &'a mut Copies,
    pub rules: Rules,
    /// There has been a load from global memory in this turn.
    pub has_loaded: bool,
    pub error: Option<Error>,
}

#[allow(unsafe_code)]
impl Context<'_> {
    #[inline(always)]
    pub fn row(&self, row: u16) -> &Row {
        debug_assert!(usize::from(row) < self.rows.len());
        // SAFETY: a step names only its program's rows, as `compile` asserts, and a context has them all.
        unsafe { self.rows.get_unchecked(usize::from(row)) }
    }

    #[inline(always)]
    fn row_mut(&mut self, row: u16) -> &mut Row {
        debug_assert!(usize::from(row) < self.rows.len());
        // SAFETY: as for `row`.
        unsafe { self.rows.get_unchecked_mut(usize::from(row)) }
    }

    #[inline(always)]
    pub fn set_row(&mut self, simd: Simd, row: u16, values: Row, on: Mask) {
        let row = self.row_mut(row);
        *row = if on == ALL { values } else { simd.select(on, &values, row) };
    }

    #[inline(always)]
    pub fn set_lane(&mut self, row: u16, lane: usize, value: u32) {
        self.row_mut(row).0[lane] = value;
    }

    #[inline(always)]
    pub fn predicate(&self, row: u16) -> Mask {
        self.row(row)[0]
    }

    #[inline(always)]
    pub fn set_predicate(&mut self, row: u16, values: Mask, on: Mask) {
        self.set_lane(row, 0, self.predicate(row) & !on | values & on);
    }

    #[inline(always)]
    pub fn shared_and_copies(&mut self) -> (&mut [u8], &mut Copies) {
        // SAFETY: the region is the block's own buffer, which is borrowed for as long as this context lives.
        (unsafe { std::slice::from_raw_parts_mut(self.shared.start, self.shared.length) }, self.copies)
    }

    /// Waits unless every member that has not exited is here.
    #[inline(always)]
    pub fn converge(&self, members: Mask, on: Mask) -> Outcome {
        if members & self.live & !on == 0 { Ok(()) } else { Err(Stop::Converge) }
    }

    #[cold]
    pub fn fail(&mut self, error: Error) -> Stop {
        self.error = Some(error);
        Stop::Failed
    }
}
