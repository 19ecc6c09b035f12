//! A mask as libraries build it: bool or additive, and broadcast.

use super::raw::{Raw, Stored};
use crate::case::{Case, Dims, Dtype, HEAD, HIDING, Sequence, Tensor, Window};
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use std::ops::Range;

impl Raw {
    fn is_float(&self) -> bool {
        self.stored != Stored::Bool && !self.is_integer()
    }

    fn has_tokenizers_name(&self) -> bool {
        self.name.to_lowercase().ends_with("attention_mask")
    }

    /// Whether it is what a Hugging Face tokenizer gives: `[batch, keys]`, with 1 for a token and 0 for padding.
    pub(super) fn is_tokenizers_mask(&self, case: &Case) -> bool {
        (self.has_tokenizers_name() || self.is_integer())
            && self.shape == [case.shape().batch, case.shape().kv_len]
            && self.values.iter().all(|&x| x == 0.0 || x == 1.0)
            && (!self.is_float() || self.values.contains(&1.0))
    }

    /// Whether a mask holds more than 0, 1 and the values that hide a key, as PyTorch lets `attn_mask` do.
    pub(super) fn is_bias(&self) -> bool {
        self.is_float() && self.values.iter().any(|&x| x != 0.0 && x != 1.0 && x > HIDING)
    }
}

/// The mask's shape as batch, head, row and key.
pub(super) fn dims(raw: &Raw, case: &Case) -> Result<Dims> {
    let shape = case.shape();
    let full = [shape.batch, shape.q_heads, shape.q_len, shape.kv_len];
    // With that name and dtype it is a tokenizer's, even where its shape would fit another kind.
    let is_padding = raw.is_tokenizers_mask(case) && raw.has_tokenizers_name() && raw.is_integer();
    let dims = match *raw.shape {
        [keys] => [1, 1, 1, keys],
        [first, keys] if first == shape.batch && first == shape.q_len && first > 1 && !is_padding => {
            bail!("its shape [{first}, {keys}] could be [batch, keys] or [queries, keys]; give it four axes")
        }
        [first, keys] if first == shape.batch => [first, 1, 1, keys],
        [rows, keys] => [1, 1, rows, keys],
        [first, rows, keys] if first == shape.batch && first == shape.q_heads && differs_along_first_axis(raw) => {
            bail!("its shape [{first}, {rows}, {keys}] could start with the batch or with the heads; give it four axes")
        }
        [first, rows, keys] if first == shape.batch => [first, 1, rows, keys],
        [first, rows, keys] if first == shape.batch * shape.q_heads => [shape.batch, shape.q_heads, rows, keys],
        [heads, rows, keys] => [1, heads, rows, keys],
        [batch, heads, rows, keys] => [batch, heads, rows, keys],
        _ => [0; 4],
    };
    let fits = dims.iter().zip(full).all(|(&size, full)| size == 1 || size == full);
    ensure!(fits, "its shape {:?} does not broadcast to the scores' {full:?}", raw.shape);
    Ok(dims)
}

fn differs_along_first_axis(raw: &Raw) -> bool {
    !raw.values.chunks((raw.values.len() / raw.shape[0]).max(1)).all_equal()
}

/// The case with the mask applied and, where that has been read as options, the case with the mask as it is.
pub(super) fn applied(case: Case, raw: &Raw) -> Result<(Case, Option<Case>)> {
    let (dims, mut full) = (dims(raw, &case)?, case.shape().mask_dims());
    let additive = raw.is_float() && !raw.is_tokenizers_mask(&case);
    let is_odd = |&&x: &&f32| x != 0.0 && if additive { x > HIDING || x.is_nan() } else { x != 1.0 };
    if let Some(odd) = raw.values.iter().find(is_odd) {
        bail!(
            "it holds {odd}. A float mask is added to the scores, and may hold only 0 and large negative numbers; store a 0/1 mask as bool, and anything else as `bias`"
        );
    }
    let stored = Tensor::new(dims, Dtype::F32, raw.values.iter().map(|&x| f32::from((x == 0.0) == additive)).collect());
    let same_heads = stored.values() == stored.first_along(HEAD).values();
    full[HEAD] = if same_heads { 1 } else { dims[HEAD] };
    crate::case::check_size(case.shape(), true)?;
    crate::case::check_elements("the whole mask", full)?;
    let mask =
        Tensor::from_fn(full, Dtype::F32, |index| stored.at(std::array::from_fn(|axis| index[axis] % dims[axis])));
    let masked = Case { mask: Some(mask), ..case };
    // ALiBi depends on the offsets, which must then stay as they were given.
    Ok(match (same_heads && !masked.adds_to_scores()).then(|| as_options(&masked)).flatten() {
        Some(options) => (options, Some(masked)),
        None => (masked, None),
    })
}

/// The same visibility as padding, causality and a window, if that is what the mask was built from.
/// A diagnosis can then say which of them is wrong.
fn as_options(case: &Case) -> Option<Case> {
    let span = |b: usize, row: usize| -> Option<Range<usize>> {
        let (mut keys, count) = (case.visible_keys(b, 0, row), case.visible_keys(b, 0, row).count());
        let first = keys.next().unwrap_or(0);
        keys.last().is_none_or(|last| last + 1 - first == count).then_some(first..first + count)
    };
    let shape = case.shape();
    let spans: Vec<Vec<Range<usize>>> =
        (0..shape.batch).map(|b| (0..shape.q_len).map(|row| span(b, row)).collect()).collect::<Option<_>>()?;
    let live = |b: usize| spans[b].iter().enumerate().filter(|(_, span)| !span.is_empty());
    let mut options = Case { mask: None, ..case.clone() };
    for (b, sequence) in options.sequences.iter_mut().enumerate() {
        let kv_start = live(b).map(|(_, span)| span.start).min().unwrap_or(0);
        let kv_end = live(b).map(|(_, span)| span.end).max().unwrap_or(0);
        let q_offset = live(b).map(|(row, span)| span.end as i64 - 1 - row as i64).max().unwrap_or(0);
        *sequence = Sequence { kv_start, kv_end, q_offset, ..*sequence };
    }
    let reach = (0..shape.batch).flat_map(|b| live(b).map(move |(row, span)| (b, row, span)));
    let left = reach.map(|(b, row, span)| row as i64 + options.sequences[b].q_offset - span.start as i64).max();
    let readings = [(false, None), (true, None), (true, left)].into_iter();
    let mut readings =
        readings.map(|(causal, left)| Case { causal, window: Window { left, right: None }, ..options.clone() });
    readings.find(|reading| reading.rows().all(|(b, row)| reading.span(b, row) == spans[b][row]))
}
