//! Which keys each query row sees. The rule is written here and nowhere else.

use super::{Case, HEAD, Tensor};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Range;

/// How far a row sees to each side of its own position, inclusive. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    pub left: Option<i64>,
    pub right: Option<i64>,
}

impl Window {
    pub const OPEN: Window = Window { left: None, right: None };
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let side = |side: Option<i64>| side.map_or("none".to_string(), |n| n.to_string());
        write!(f, "({}, {})", side(self.left), side(self.right))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sequence {
    /// Query rows past this many do not exist and are not judged.
    pub q_len: usize,
    /// Row `i` stands at key column `i + q_offset`.
    pub q_offset: i64,
    pub kv_start: usize,
    pub kv_end: usize,
    /// It is not causal, though its case is.
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub bidirectional: bool,
}

impl Sequence {
    pub fn whole(q_len: usize, kv_len: usize) -> Sequence {
        Sequence { q_len, q_offset: 0, kv_start: 0, kv_end: kv_len, bidirectional: false }
    }

    pub fn keys(&self) -> Range<usize> {
        self.kv_start..self.kv_end
    }

    /// The keys that padding, causality and the window leave to a row.
    #[inline]
    pub fn span(&self, row: usize, causal: bool, window: Window) -> Range<usize> {
        let position = row as i64 + self.q_offset;
        let mut start = self.kv_start as i64;
        let mut end = self.kv_end as i64;
        if causal && !self.bidirectional {
            end = end.min(position + 1);
        }
        if let Some(left) = window.left {
            start = start.max(position - left);
        }
        if let Some(right) = window.right {
            end = end.min(position + right + 1);
        }
        if start < end { start as usize..end as usize } else { 0..0 }
    }
}

impl Case {
    /// Whether a row's position matters to what it sees.
    pub fn is_positional(&self) -> bool {
        self.causal || self.window != Window::OPEN || self.chunk.is_some() || self.alibi_slopes.is_some()
    }

    /// Whether a back end may have keys to hide, which it may do with the lowest value of the dtype.
    pub fn may_hide_keys(&self) -> bool {
        let is_padded = self.sequences.iter().any(|sequence| sequence.keys().len() < self.shape().kv_len);
        self.is_positional() || is_padded || self.mask.is_some() || self.kv_indices.is_some()
    }

    /// What keeps a row to nearby keys. A back end that compiles for its window compiles for all of this.
    pub fn locality(&self) -> impl std::hash::Hash {
        (self.window, self.chunk)
    }

    /// Takes that from another case. A case that has no chunks may be one that cannot have any.
    pub fn hold_locality(&mut self, held: &Case) {
        (self.window, self.chunk) = (held.window, self.chunk.and(held.chunk));
    }

    /// The keys that a row sees before the mask is applied.
    #[inline]
    pub fn span(&self, batch: usize, row: usize) -> Range<usize> {
        let (sequence, mut window) = (self.sequences[batch], self.window);
        let position = row as i64 + sequence.q_offset;
        if let Some(size) = self.chunk.map(|size| size as i64) {
            let before = position.rem_euclid(size);
            let within = |side: Option<i64>, room: i64| Some(side.map_or(room, |side| side.min(room)));
            window = Window { left: within(window.left, before), right: within(window.right, size - 1 - before) };
        }
        let mut seen = sequence.span(row, self.causal, window);
        // Like the window, each of these holds the row's position, so together they are one run of keys.
        for span in self.spans_of(batch).iter().map(|span| span.map(i64::from)) {
            let around = Window { left: Some(position - span[0]), right: Some(span[1] - position) };
            let keys =
                if span[0] <= position && position <= span[1] { sequence.span(row, false, around) } else { 0..0 };
            if !keys.is_empty() {
                seen = if seen.is_empty() { keys } else { seen.start.min(keys.start)..seen.end.max(keys.end) };
            }
        }
        seen
    }

    #[inline]
    pub fn spans_of(&self, batch: usize) -> &[[i32; 2]] {
        self.spans.get(batch).map_or(&[], Vec::as_slice)
    }

    #[inline]
    pub fn mask_row(&self, batch: usize, head: usize, row: usize) -> Option<&[f32]> {
        self.mask.as_ref().map(|mask| mask.row(batch, head % mask.dims()[HEAD], row))
    }

    /// Whether the mask and the bias leave a key to a row.
    #[inline(always)]
    fn shows(&self, batch: usize, head: usize, row: usize) -> impl Fn(usize) -> bool {
        let (mask, modifiers) = (self.mask_row(batch, head, row), self.modifiers(batch, head, row));
        move |key| mask.is_none_or(|mask| mask[key] != 0.0) && modifiers.bias(key) != f64::NEG_INFINITY
    }

    #[inline(always)]
    pub fn visible_keys(&self, batch: usize, head: usize, row: usize) -> impl Iterator<Item = usize> {
        let shows = self.shows(batch, head, row);
        self.span(batch, row).filter(move |&key| shows(key))
    }

    /// The [`Case::visible_keys`]. Most cases hide none within the span, and then a list is far quicker to make.
    pub fn listed_keys(&self, [batch, head, row]: [usize; 3]) -> Vec<usize> {
        if self.mask.is_none() && self.bias.is_none() {
            return self.span(batch, row).collect();
        }
        self.visible_keys(batch, head, row).collect()
    }

    pub fn is_empty_row(&self, [batch, head, row]: [usize; 3]) -> bool {
        self.visible_keys(batch, head, row).next().is_none()
    }

    pub fn sees(&self, batch: usize, head: usize, row: usize, key: usize) -> bool {
        self.span(batch, row).contains(&key) && self.shows(batch, head, row)(key)
    }

    /// Every row, in every head, that sees no key.
    pub fn empty_rows(&self) -> impl Iterator<Item = [usize; 3]> {
        let rows = self.rows().cartesian_product(0..self.shape().q_heads);
        rows.map(|((b, row), head)| [b, head, row]).filter(|&row| self.is_empty_row(row))
    }

    /// Every `(batch, row)` that exists.
    pub fn rows(&self) -> impl Iterator<Item = (usize, usize)> {
        self.sequences.iter().enumerate().flat_map(|(b, sequence)| (0..sequence.q_len).map(move |row| (b, row)))
    }

    /// For each of [`Case::rows`], whether it sees nothing in some head.
    pub fn emptiness(&self) -> impl Iterator<Item = bool> {
        let heads = [&self.mask, &self.bias].into_iter().flatten().map(|tensor| tensor.dims()[HEAD]).max().unwrap_or(1);
        self.rows().map(move |(batch, row)| (0..heads).any(|head| self.is_empty_row([batch, head, row])))
    }

    /// K or V as a back end finds it in a buffer of `length` keys, with the garbage in its padding.
    pub fn with_garbage(&self, tensor: &Tensor, length: usize, fill: Option<f32>) -> Tensor {
        let (Some(fill), [batches, heads, _, width]) = (fill, tensor.dims()) else { return tensor.clone() };
        tensor.rebuilt([batches, heads, length, width], |index @ [batch, _, key, _]| {
            if self.sequences[batch].keys().contains(&key) { tensor.at(index) } else { fill }
        })
    }
}
