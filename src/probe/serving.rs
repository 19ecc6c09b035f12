//! The conventions of the options that inference engines use.

use super::Answer::{self, *};
use super::bench::Bench;
use super::{Convention, shown};
use crate::case::{COLUMN, Case, Dtype, Listing, Tensor};
use crate::limits::{Keyword, Limits, LseBase};
use crate::options::Input;
use anyhow::Result;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Serving {
    pub descale: Convention,
    pub chunk_origin: Convention,
    pub span_end: Convention,
    pub index_minus_one: Convention,
    pub sink_in_lse: Convention,
}

impl Serving {
    pub const HEADER: [&str; 5] = ["descale", "chunks start at", "span's last key", "index -1", "sink in LSE"];

    pub(super) fn measure(bench: &mut Bench) -> Result<Serving> {
        let mut ask = |keyword, lengths: [usize; 2], question: Question| -> Result<Convention> {
            let wanted = |limits: &Limits| limits.takes(keyword) && (keyword != Keyword::Sinks || limits.lse);
            let found = bench.case(wanted, lengths[0], lengths[1]).or_else(|| bench.case(wanted, 1, lengths[1]));
            let answer = found.map(|(route, case)| question(bench, route, case)).transpose()?;
            Ok(Convention(Vec::from_iter(answer.flatten())))
        };
        Ok(Serving {
            descale: ask(Keyword::VDescale, [4, 4], descale)?,
            chunk_origin: ask(Keyword::Chunk, [2, 7], chunk_origin)?,
            span_end: ask(Keyword::Spans, [9, 9], span_end)?,
            index_minus_one: ask(Keyword::KvIndices, [4, 4], index_minus_one)?,
            sink_in_lse: ask(Keyword::Sinks, [4, 4], sink_in_lse)?,
        })
    }

    /// In the order of [`Serving::HEADER`]. `None` if the back end has none of these options.
    pub fn row(&self) -> Option<[String; 5]> {
        let all = [&self.descale, &self.chunk_origin, &self.span_end, &self.index_minus_one, &self.sink_in_lse];
        all.iter().any(|convention| !convention.0.is_empty()).then(|| all.map(ToString::to_string))
    }
}

/// It gives `None` where the route's limits leave no way to ask.
type Question = fn(&mut Bench, usize, Case) -> Result<Option<Answer>>;

/// Every code of V is 1, and its descale is 2.
fn descale(bench: &mut Bench, route: usize, case: Case) -> Result<Option<Answer>> {
    let mut case = bench.limits(route).restored(&case);
    (case.k_descale, case.v) = (case.k_descale.map(|it| it.map(|_| 2.0)), case.v.map(|_| 2.0));
    case.v_descale = case.k_descale.clone();
    Ok(Some(shown(bench.run(route, &case, |_| {})?, |output| match (2.0 * output.at([0; 4])).round() {
        4.0 => Described("multiplies"),
        2.0 => Described("ignored"),
        1.0 => Described("divides"),
        _ => Other,
    })))
}

/// The first row stands in the middle of a chunk of 4.
fn chunk_origin(bench: &mut Bench, route: usize, case: Case) -> Result<Option<Answer>> {
    let corner = (case.shape().kv_len - case.shape().q_len) as i64;
    let case = bench.limits(route).realign(&Case { chunk: Some(4), ..case.with_sequences(|s| s.q_offset = corner) });
    let position = case.sequences[0].q_offset as usize;
    if position < 4 || position.is_multiple_of(4) {
        return Ok(None);
    }
    let first = position / 4 * 4;
    Ok(Some(shown(bench.sees(route, &case, 0, &[first - 1, first, position])?, |seen| match seen[..] {
        [false, true, true] => Described("key 0"),
        [false, false, true] => Described("the first query"),
        _ => Other,
    })))
}

fn span_end(bench: &mut Bench, route: usize, case: Case) -> Result<Option<Answer>> {
    let case = bench.limits(route).realign(&Case { causal: true, spans: vec![vec![[0, 5]]], ..case });
    if case.sequences[0].q_offset > 3 {
        return Ok(None);
    }
    Ok(Some(shown(bench.sees(route, &case, 0, &[4, 5, 6])?, |seen| match seen[..] {
        [true, true, false] => Described("included"),
        [true, false, false] => Described("excluded"),
        _ => Other,
    })))
}

/// Each row lists key 1 and then -1.
fn index_minus_one(bench: &mut Bench, route: usize, mut case: Case) -> Result<Option<Answer>> {
    let shape = case.shape();
    case.mask = Some(Tensor::from_fn(shape.mask_dims(), Dtype::F32, |index| f32::from(index[COLUMN] == 1)));
    case.kv_indices = Some(Listing { spare: 1, ..Listing::default() });
    let case = bench.limits(route).realign(&case);
    Ok(Some(shown(bench.sees(route, &case, shape.q_len - 1, &[0, 1, shape.kv_len - 1])?, |seen| match seen[..] {
        [false, true, false] => Described("no key"),
        [true, true, false] => Described("key 0"),
        [false, true, true] => Described("the last key"),
        _ => Other,
    })))
}

/// A sink of 20 outweighs all of the keys, in any base.
fn sink_in_lse(bench: &mut Bench, route: usize, mut case: Case) -> Result<Option<Answer>> {
    const SINK: f32 = 20.0;
    (case.sinks, case.lse) = (Some(Tensor::from_fn(Input::Sinks.full_dims(case.shape()), Dtype::F32, |_| SINK)), true);
    let (case, last) = (bench.limits(route).realign(&case), [0, 0, case.shape().q_len - 1, 0]);
    let counted = SINK - 1.0..SINK * LseBase::Two.factor() as f32 + 1.0;
    Ok(Some(shown(bench.run(route, &case, |_| {})?, |lse| match lse.at(last) {
        x if counted.contains(&x) => Described("counted"),
        x if x < counted.start => LeftOut,
        _ => Other,
    })))
}
