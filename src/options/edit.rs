//! Cuts parts out of a case, moving lengths and offsets so that what remains sees what it saw before.

use super::{Along, Feature};
use crate::case::{Case, KvLayout, Slack, Window};
use itertools::Itertools;
use std::ops::Range;

/// Where a boundary between columns lies once `cut` is gone.
fn moved(boundary: i64, cut: &Range<usize>) -> i64 {
    boundary - (boundary.clamp(cut.start as i64, cut.end as i64) - cut.start as i64)
}

impl Case {
    pub fn keep_sequences(&self, kept: &[usize]) -> Case {
        let spans = kept.iter().filter_map(|&b| self.spans.get(b).cloned()).collect();
        Case { sequences: kept.iter().map(|&b| self.sequences[b]).collect(), spans, ..self.select(Along::Batch, kept) }
    }

    /// Keeps some KV heads and, of the query heads that read each, the listed `members`.
    pub fn keep_heads(&self, kv_heads: &[usize], members: &[usize]) -> Case {
        self.select(Along::QHeads, &self.query_heads(kv_heads, members)).select(Along::KvHeads, kv_heads)
    }

    /// The query heads that are these members of the groups of these KV heads.
    pub fn query_heads(&self, kv_heads: &[usize], members: &[usize]) -> Vec<usize> {
        let group = self.shape().group();
        kv_heads.iter().cartesian_product(members).map(|(kv, member)| kv * group + member).collect()
    }

    /// Gives query head `h` a KV head of its own, copied from `pairing(h)`.
    pub fn ungrouped(&self, pairing: impl Fn(usize) -> usize) -> Case {
        self.select(Along::KvHeads, &(0..self.shape().q_heads).map(pairing).collect_vec())
    }

    pub fn keep_rows(&self, rows: Range<usize>) -> Case {
        self.select(Along::Queries, &rows.clone().collect_vec()).with_sequences(|sequence| {
            sequence.q_len = sequence.q_len.clamp(rows.start, rows.end) - rows.start;
            sequence.q_offset += rows.start as i64;
        })
    }

    /// Removes a run of keys. The position and window edges of row `anchor`
    /// (a batch entry and a row) stay with the keys that they lay beside.
    pub fn cut_keys(&self, cut: Range<usize>, anchor: (usize, usize)) -> Case {
        let (kept, row) = ((0..cut.start).chain(cut.end..self.shape().kv_len).collect_vec(), anchor.1 as i64);
        let case = self.select(Along::Keys, &kept).with_sequences(|sequence| {
            sequence.kv_start = moved(sequence.kv_start as i64, &cut) as usize;
            sequence.kv_end = moved(sequence.kv_end as i64, &cut) as usize;
            sequence.q_offset = moved(row + sequence.q_offset + 1, &cut) - 1 - row;
        });
        let [old, new] = [self, &case].map(|case| row + case.sequences[anchor.0].q_offset);
        let left = self.window.left.map(|left| (new - moved(old - left, &cut)).max(0));
        let right = self.window.right.map(|right| (moved(old + right + 1, &cut) - 1 - new).max(0));
        let span = |&[first, last]: &[i32; 2]| {
            [moved(first.into(), &cut), moved(i64::from(last) + 1, &cut) - 1].map(|end| end as i32)
        };
        let spans = self.spans.iter().map(|own| own.iter().map(span).filter(|[first, last]| first < last).collect());
        Case { window: Window { left, right }, spans: spans.collect(), ..case }
    }

    /// Keeps some columns of Q and K, and some of V.
    pub fn keep_columns(&self, of_keys: &[usize], of_values: &[usize]) -> Case {
        self.select(Along::HeadDim, of_keys).select(Along::ValueDim, of_values)
    }

    /// Clears what has no effect, so that equal problems compare equal.
    pub fn tidied(mut self) -> Case {
        self.causal &= !self.sequences.iter().all(|sequence| sequence.bidirectional);
        self.sequences.iter_mut().for_each(|sequence| sequence.bidirectional &= self.causal);
        if !self.is_positional() || !Feature::Spans.is_in(&self) {
            self.spans.clear();
        }
        if !self.is_positional() {
            self.sequences.iter_mut().for_each(|sequence| sequence.q_offset = 0);
        }
        let padded = Feature::LeftPadding.is_in(&self) || Feature::RightPadding.is_in(&self);
        let has_room = match self.layout.kv {
            KvLayout::Dense => padded,
            KvLayout::Packed => false,
            KvLayout::Paged(_) => true,
        };
        self.garbage = self.garbage.filter(|_| has_room || self.layout.slack != Slack::default());
        self.kv_indices = self.kv_indices.filter(|_| self.mask.is_some());
        self
    }
}
