//! The same fault at a model's sizes and with ordinary values, and how wrong it is there.

use super::{Diagnosis, Lab, evidence};
use crate::case::{Dtype, Part, Shape};
use crate::judge::{FailedCase, error_ratios};
use crate::limits::Extent;
use crate::oracle::Reference;
use crate::text::{first_line, number};
use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// A small model, reading a prompt and then decoding.
const MODEL: Shape = Shape { batch: 2, q_heads: 8, kv_heads: 2, q_len: 24, kv_len: 120, head_dim: 64, value_dim: 64 };
const DECODING: Shape = Shape { q_len: 1, kv_len: 500, ..MODEL };
const MOST_WORK: usize = 1 << 25;
const SAMPLED_ROWS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Realistic {
    /// In one line.
    pub case: String,
    pub outcome: String,
    /// The error of the worst row over the size of that row, and 0 for a pass.
    pub error: f64,
}

impl Realistic {
    /// Stands for any larger error, and for a failure that gives no finite output.
    pub const LARGEST_ERROR: f64 = 100.0;
}

pub(super) fn measure(lab: &mut Lab, shrunk: &FailedCase, found: &Diagnosis) -> Result<Option<Realistic>> {
    let (limits, old, compiles) = (lab.subject.limits().clone(), shrunk.case.shape(), lab.subject.search().compiles());
    if lab.is_costly() || lab.flaky.is_some() {
        return Ok(None);
    }
    // A size that is large in the minimal case is one that the fault needs.
    let keeping = |model: Shape, keeps: &dyn Fn(Extent) -> bool| {
        let is_kept =
            |&extent: &Extent| keeps(extent) || extent.of(old) > Extent::SMALL.max(extent.allowed(&limits).smallest());
        let shape =
            Extent::ALL.into_iter().filter(is_kept).fold(model, |shape, extent| extent.set(shape, extent.of(old)));
        Shape {
            value_dim: if old.value_dim == old.head_dim {
                shape.head_dim
            } else {
                old.value_dim.max(shape.head_dim / 2)
            },
            ..shape
        }
    };
    let is_compiled = |extent| compiles && matches!(extent, Extent::HeadDim | Extent::KvHeads | Extent::Group);
    let needs_its_group = |extent| is_compiled(extent) || (extent == Extent::Group && old.group() > 1);
    let wishes = [
        keeping(MODEL, &is_compiled),
        keeping(DECODING, &needs_its_group),
        keeping(Shape { q_len: 4, kv_len: 40, ..MODEL }, &needs_its_group),
    ];
    let is_seen = |dtype: &Dtype| found.dtypes.contains(dtype) && !compiles;
    let dtype = [Dtype::Bf16, Dtype::F16].into_iter().find(is_seen).unwrap_or(shrunk.case.out_dtype());
    let like = shrunk.case.cast(dtype);
    let mut passing = None;
    for wish in wishes.into_iter().unique().filter(|shape| shape.work() <= MOST_WORK) {
        for case in evidence::ordinary_like(&like, wish, &limits, if compiles { 1 } else { 2 }) {
            if !lab.has_time_for(&case) {
                return Ok(None);
            } else if let Some(seen) = lab.fails(&case)? {
                return Ok(Some(described(&seen)));
            }
            passing = passing.or(Some(case));
        }
    }
    let outcome = "It is within rounding there, and in the few other such cases that were tried.".to_string();
    Ok(passing.filter(|_| lab.has_time()).map(|case| Realistic { case: case.to_string(), outcome, error: 0.0 }))
}

fn described(seen: &FailedCase) -> Realistic {
    let (case, failure) = (&seen.case, &seen.failure);
    let is_finite = failure.symptom.part == Part::Out
        && failure.worst.is_some_and(|it| it.got.is_some())
        && !seen.is_in_empty_rows();
    let Some(output) = seen.output.as_ref().filter(|_| is_finite) else {
        let relative = failure.worst.and_then(|it| Some(((f64::from(it.got?) - it.expected) / it.expected).abs()));
        let error = relative.map_or(Realistic::LARGEST_ERROR, |error| error.min(1.0));
        return Realistic { case: case.to_string(), outcome: first_line(&failure.message).to_string(), error };
    };
    let reference = Reference::new(case);
    let rows = reference.rows(case).filter(|&row| reference.visible_keys(row) > 0).collect_vec();
    let share_of = |&row @ [b, h, i]: &[usize; 3]| {
        let size: f64 = reference.row(row).iter().map(|x| x * x).sum();
        (super::fit::squared_error(reference.row(row), output.row(b, h, i)) / size.max(1e-30)).sqrt()
    };
    let error = rows.iter().map(share_of).fold(0.0, f64::max).min(Realistic::LARGEST_ERROR);
    let sample = (0..SAMPLED_ROWS).map(|draw| rows[crate::case::mix(draw as u64) as usize % rows.len()]);
    let wrong =
        sample.filter(|&row| error_ratios(case, output, row, seen.promises).iter().any(|&ratio| ratio > 1.0)).count();
    let how_many = match (10 * wrong + SAMPLED_ROWS / 2) / SAMPLED_ROWS {
        0 => "A few rows are".to_string(),
        10 => "Nearly all rows are".to_string(),
        tenths => format!("About {tenths}0% of the rows are"),
    };
    let outcome = format!("{how_many} wrong, the worst by {}% of its size.", number((1000.0 * error).round() / 10.0));
    Realistic { case: case.to_string(), outcome, error }
}
