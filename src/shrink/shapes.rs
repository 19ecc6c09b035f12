//! Candidates with fewer sequences, heads, rows, keys or columns.

use super::{Candidates, Failing};
use crate::case::{BATCH, COLUMN, Case, HEAD, ROW, Shape};
use crate::dice::{Dice, Stream};
use crate::generate;
use crate::limits::{Limits, Sizes};
use itertools::Itertools;
use std::ops::Range;

const MOST_CANDIDATES: usize = 160;
/// Only a few choices of each size are tried, so that the larger sizes get their turn.
const HEADS_OF_A_SIZE: usize = 6;
/// Fresh cases are shared out among the smaller shapes.
const REGROWN_IN_ALL: usize = 96;
const MOST_REGROWN_CELLS: usize = 1 << 12;

/// A candidate with more rows or keys than this is slow to run, so few of each size are tried.
const LONG: usize = 512;

fn tries_at(size: usize) -> usize {
    if size > LONG { 2 } else { usize::MAX }
}

/// Runs of `count` out of `length`: ending at the focus, starting at it, first and last.
fn runs(length: usize, count: usize, focus: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = [(focus + 1).saturating_sub(count), focus, 0, length];
    let starts = starts.into_iter().map(move |start| start.min(length - count)).unique();
    starts.take(tries_at(count)).map(move |start| start..start + count)
}

/// Subsets of `0..length`, smallest first.
fn subsets(length: usize, focus: usize) -> Vec<Vec<usize>> {
    let singles = std::iter::once(focus).chain(0..length.min(8)).map(|index| vec![index]);
    let pairs = (0..focus.min(4)).map(|first| vec![first, focus]);
    // Such a case takes seconds, and what is special about it is the 16 bits that it does not fit in.
    let counts = if length >= 1 << 16 { vec![2, 256, 1 << 16] } else { Sizes::any().worth_trying_below(length) };
    let longer = counts.into_iter().flat_map(|count| runs(length, count, focus)).map(Vec::from_iter);
    singles.chain(pairs).chain(longer).chain([(0..length).collect()]).unique().collect()
}

pub(super) fn sequences<'a>(best: &'a Failing, _: &'a Limits) -> Candidates<'a> {
    Box::new(
        subsets(best.case.shape().batch, best.focus[BATCH]).into_iter().map(|kept| best.case.keep_sequences(&kept)),
    )
}

pub(super) fn heads<'a>(best: &'a Failing, _: &'a Limits) -> Candidates<'a> {
    let (shape, head) = (best.case.shape(), best.focus[HEAD]);
    let members = subsets(shape.group(), head % shape.group());
    let choices = subsets(shape.kv_heads, head / shape.group()).into_iter().cartesian_product(members);
    let choices = choices.into_group_map_by(|(kv_heads, members)| (kv_heads.len() * members.len(), members.len()));
    let by_size = choices.into_iter().sorted_by_key(|(size, _)| *size);
    let choices = by_size.flat_map(|(_, alike)| alike.into_iter().take(HEADS_OF_A_SIZE));
    Box::new(choices.take(MOST_CANDIDATES).map(|(kv_heads, members)| best.case.keep_heads(&kv_heads, &members)))
}

pub(super) fn rows<'a>(best: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    let q_len = best.case.shape().q_len;
    let kept =
        limits.q_lens.worth_trying_below(q_len).into_iter().flat_map(move |count| runs(q_len, count, best.focus[ROW]));
    Box::new(kept.flat_map(|rows| {
        let sliced = best.case.keep_rows(rows.clone());
        // The rows may also stay where the first ones stood.
        let unmoved = sliced.with(|case| case.sequences.iter_mut().for_each(|s| s.q_offset -= rows.start as i64));
        [sliced, unmoved.tidied()]
    }))
}

fn keep_keys(case: &Case, kept: Range<usize>, anchor: (usize, usize)) -> Case {
    case.cut_keys(kept.end..case.shape().kv_len, anchor).cut_keys(0..kept.start, anchor)
}

pub(super) fn keys<'a>(best: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    let (case, anchor) = (&best.case, (best.focus[BATCH], best.focus[ROW]));
    let (kv_len, span) = (case.shape().kv_len, case.span(anchor.0, anchor.1));
    Box::new(limits.kv_lens.worth_trying_below(kv_len).into_iter().flat_map(move |count| {
        // Around each edge of what the failing row sees, with and without the key beyond it.
        let ends = [span.end, span.end + 1].map(|end| end.saturating_sub(count));
        let starts = [0, kv_len, span.start, span.start.saturating_sub(1)].into_iter().chain(ends);
        let slices = starts.map(move |start| start.min(kv_len - count)).unique().take(tries_at(count));
        let slices = slices.map(move |start| keep_keys(case, start..start + count, anchor));
        // Or both edges stay, and the middle goes.
        let cuts = [span.start + 1, (span.start + span.end).saturating_sub(kv_len - count) / 2, count / 2, count - 1];
        let cuts = cuts.into_iter().map(move |start| start.min(count)).unique().take(tries_at(count) - 1);
        slices.chain(cuts.map(move |start| case.cut_keys(start..start + kv_len - count, anchor)))
    }))
}

/// Both at once, which keeps a square case square and an aligned one aligned.
pub(super) fn rows_and_keys<'a>(best: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    let (case, Shape { q_len, kv_len, .. }) = (&best.case, best.case.shape());
    let offset = case.sequences[best.focus[BATCH]].q_offset;
    let kept =
        limits.q_lens.worth_trying_below(q_len).into_iter().flat_map(move |count| runs(q_len, count, best.focus[ROW]));
    Box::new(kept.flat_map(move |rows| {
        let anchor = (best.focus[BATCH], best.focus[ROW].clamp(rows.start, rows.end - 1) - rows.start);
        let column = |row: usize| (row as i64 + offset).clamp(0, kv_len as i64) as usize;
        let sliced = case.keep_rows(rows.clone());
        let same_corner = rows.start..(kv_len + rows.end).saturating_sub(q_len);
        let choices = [same_corner, column(rows.start)..column(rows.end), 0..column(rows.end), 0..rows.len()];
        let choices = choices
            .into_iter()
            .filter(move |keys| !keys.is_empty() && keys.end <= kv_len)
            .unique()
            .take(tries_at(rows.len()) - 1);
        choices.map(move |keys| keep_keys(&sliced, keys, anchor))
    }))
}

pub(super) fn columns<'a>(best: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    let (case, Shape { head_dim, value_dim, .. }) = (&best.case, best.case.shape());
    let query = case.q.row(best.focus[BATCH], best.focus[HEAD], best.focus[ROW]);
    let live = query.iter().position_max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(0);
    let around_focus = move |count| runs(value_dim, count, best.focus[COLUMN]);
    let of_values =
        limits.value_dims.iter().flat_map(move |allowed| allowed.worth_trying_below(value_dim)).flat_map(around_focus);
    let of_values = of_values.map(move |kept| case.keep_columns(&(0..head_dim).collect_vec(), &kept.collect_vec()));
    let of_keys =
        limits.head_dims.worth_trying_below(head_dim).into_iter().flat_map(move |count| runs(head_dim, count, live));
    let of_keys = of_keys.flat_map(move |kept| {
        let in_step = around_focus(kept.len().min(value_dim)).take(1).chain(std::iter::once(0..value_dim));
        in_step.map(move |values| case.keep_columns(&kept.clone().collect_vec(), &values.collect_vec()))
    });
    Box::new(of_keys.chain(of_values))
}

/// Fresh small cases with the same options, which get out of a local minimum
/// where the values or positions at hand happen not to show the fault.
pub(super) fn regrown<'a>(best: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    let (case, shape) = (&best.case, best.case.shape());
    let up_to = |size: usize, allowed: &Sizes| allowed.worth_trying_below(size).into_iter().chain([size]);
    // A second key or row may be what lets the other length fall.
    let lengths =
        up_to(shape.q_len.max(2), &limits.q_lens).cartesian_product(up_to(shape.kv_len.max(2), &limits.kv_lens));
    let batches = [limits.batches.smallest(), shape.batch].into_iter().dedup().collect_vec();
    let shapes =
        lengths.cartesian_product(batches).map(|((q_len, kv_len), batch)| Shape { batch, q_len, kv_len, ..shape });
    let shapes = shapes
        .filter(|smaller| smaller.cells() < shape.cells().min(MOST_REGROWN_CELLS))
        .sorted_by_key(Shape::cells)
        .collect_vec();
    let tries = (REGROWN_IN_ALL / shapes.len().max(1)).clamp(2, 24) as u64;
    Box::new(shapes.into_iter().take(MOST_CANDIDATES).cartesian_product(0..tries).map(move |(shape, attempt)| {
        let bytes = Stream::Shrinking.bytes(shape.cells() as u64, attempt);
        let fresh = generate::regrown(&mut Dice::new(&bytes), case, shape);
        if attempt % 3 == 1 { fresh } else { generate::ordinary_values(&fresh, attempt as u32) }
    }))
}
