//! Where a back end takes its rows to stand, and so which of a case's options it can be told.

use super::{Align, Causal, Keyword, Limits, Windows};
use crate::case::{Case, Sequence, Shape, Window};

/// The parts of a case's visibility that go through a back end's own options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Native {
    /// The rows stand where the back end assumes.
    pub positions: bool,
    pub causal: bool,
    pub window: bool,
}

impl Limits {
    /// Whether some option of its own depends on where a row stands.
    pub fn has_positions(&self) -> bool {
        self.causal != Causal::Never
            || self.windows != Windows::None
            || Keyword::POSITIONAL.iter().any(|&it| self.takes(it))
    }

    /// Whether it has such options and declares no alignment, so that they have a meaning only in a square case.
    pub fn is_unaligned(&self) -> bool {
        self.align == Align::Square && self.has_positions()
    }

    /// Whether its own options have a meaning for these lengths.
    pub fn can_align(&self, shape: Shape) -> bool {
        self.align != Align::Square || shape.q_len == shape.kv_len
    }

    /// The lengths of one sequence as the back end knows them.
    pub(super) fn known_lengths(&self, case: &Case, sequence: &Sequence) -> (usize, usize) {
        let shape = case.shape();
        let q_len = if self.packed_q { sequence.q_len } else { shape.q_len };
        (q_len, if self.kv_end { sequence.kv_end } else { shape.kv_len })
    }

    /// The offset that the back end will use for a sequence.
    fn assumed_offset(&self, case: &Case, sequence: &Sequence) -> i64 {
        let (q_len, kv_len) = self.known_lengths(case, sequence);
        match self.align {
            Align::Square | Align::TopLeft => 0,
            Align::BottomRight => kv_len as i64 - q_len as i64,
            Align::Shared => case.sequences[0].q_offset.max(0),
            Align::Any => sequence.q_offset,
        }
    }

    /// The case with the offsets that the back end will use, and with a right side to match the left if it must.
    pub fn realign(&self, case: &Case) -> Case {
        let right = if self.windows == Windows::Symmetric { case.window.left } else { case.window.right };
        let offset = |sequence: &Sequence| if case.is_positional() { self.assumed_offset(case, sequence) } else { 0 };
        Case { window: Window { right, ..case.window }, ..case.with_sequences(|s| s.q_offset = offset(s)) }
    }

    pub fn native(&self, case: &Case) -> Native {
        let aligned = case.sequences.iter().all(|sequence| {
            let (q_len, kv_len) = self.known_lengths(case, sequence);
            let square = q_len == kv_len && (self.packed_q || kv_len == case.shape().kv_len);
            sequence.q_offset == self.assumed_offset(case, sequence) && (self.align != Align::Square || square)
        });
        let (causal, window) = (aligned && self.causal != Causal::Never, aligned && self.windows.allow(case.window));
        Native { positions: aligned, causal, window }
    }
}
