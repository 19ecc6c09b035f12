//! Finds a fault that is too small for a worst-case bound.
//!
//! On real bf16 activations the bound of eager code is a tenth of the output or
//! more. But rounding errors point anywhere, while a fault's error points from
//! the reference straight at what the faulty rule would give. So the error is
//! projected on that direction: near 0 for correct code, near 1 for the fault.

use super::{Diagnosis, Observation, Rule, capture, fit};
use crate::case::{BATCH, Case, EmptyRows, HEAD, Part, Promises, Tensor};
use crate::oracle::{Reference, RowIndex};
use crate::text::number;
use itertools::Itertools;

/// Each rule costs a reference, so a larger capture is cut down to some of its heads.
const MOST_WORK: usize = 1 << 30;
/// Eager code rounds its scale and its products, which can shift it by a percent.
const LEAST_SCALE_ERROR: f64 = 0.02;

struct Match {
    projection: f64,
    /// The squared error that the rule accounts for.
    gain: f64,
    strongest: RowIndex,
}

fn sampled(case: &Case, output: &Tensor) -> (Case, Tensor) {
    let shape = case.shape();
    let room = MOST_WORK / (shape.work() / shape.kv_heads / shape.batch);
    // Sequences differ in their padding, so they are the last to go.
    let sequences = (0..shape.batch.min(room.max(2))).collect_vec();
    let count = (room / sequences.len()).clamp(1, shape.kv_heads);
    let kv_heads = (0..count).map(|i| i * shape.kv_heads / count).collect_vec();
    let members = (0..shape.group()).collect_vec();
    let q_heads = kv_heads
        .iter()
        .cartesian_product(&members)
        .map(|(kv_head, member)| kv_head * shape.group() + member)
        .collect_vec();
    (
        case.keep_sequences(&sequences).keep_heads(&kv_heads, &members),
        output.select(BATCH, &sequences).select(HEAD, &q_heads),
    )
}

fn matched(case: &Case, reference: &Reference, output: &Tensor, changed: &Case) -> Option<Match> {
    let other = Reference::new(changed);
    let (mut along, mut along_squared, mut length, mut votes, mut vetoes) = (0.0, 0.0, 0.0, 0, 0);
    let mut strongest = (0.0, [0; 3]);
    for ((b, i), h) in case.rows().cartesian_product(0..case.shape().q_heads) {
        let row = [b, h, i];
        if reference.visible_keys(row) == 0 || other.visible_keys(row) == 0 {
            continue;
        }
        let (mut dot, mut step, mut error) = (0.0, 0.0, 0.0);
        for (right, wrong, &got) in itertools::izip!(reference.row(row), other.row(row), output.row(b, h, i)) {
            let (towards, off) = (wrong - right, f64::from(got) - right);
            (dot, step, error) = (dot + towards * off, step + towards * towards, error + off * off);
        }
        let left_over = error - 2.0 * dot + step;
        votes += usize::from(4.0 * left_over < error);
        vetoes += usize::from(4.0 * error < left_over);
        (along, along_squared, length) = (along + dot, along_squared + dot * dot, length + step);
        strongest = if dot > strongest.0 { (dot, row) } else { strongest };
    }
    let projection = along / length;
    // Either a few rows follow the rule closely, or very many lean towards it. One row may do so by chance.
    let is_clear =
        (votes >= 3 && votes >= 10 * vetoes) || (along / along_squared.sqrt() >= 6.0 && vetoes <= votes / 10);
    ((0.8..=1.2).contains(&projection) && is_clear).then_some(Match {
        projection,
        gain: 2.0 * along - length,
        strongest: strongest.1,
    })
}

pub(super) fn search(case: &Case, output: &Tensor, promises: Promises) -> Option<Diagnosis> {
    let (case, output) = sampled(case, output);
    let reference = Reference::new(&case);
    let promises = Promises { empty_rows: EmptyRows::Any, ..promises };
    let mut seen =
        Observation { suspects: fit::spread_rows(&case, 4), case, part: Part::Out, output, promises, worst: None };
    let factor = fit::best_scale(&seen, 96) / seen.case.effective_scale();
    let scaled = (factor.is_finite() && (factor - 1.0).abs() > LEAST_SCALE_ERROR)
        .then(|| Rule::ScaleTimes((factor * 100.0).round() / 100.0));
    let in_cache = Rule::UnusedSlotsSeen
        .apply(&capture::with_unused_slots_marked(&seen.case))
        .map(|changed| (Rule::UnusedSlotsSeen, changed));
    let candidates = Rule::fixed().into_iter().chain(scaled).filter_map(|rule| Some((rule, rule.apply(&seen.case)?)));
    let matches = candidates
        .chain(in_cache)
        .filter_map(|(rule, changed)| Some((matched(&seen.case, &reference, &seen.output, &changed)?, rule, changed)));
    // The first of those that do about equally well is the likeliest.
    let (best, rule, changed) =
        matches.reduce(|best, next| if next.0.gain > 1.02 * best.0.gain { next } else { best })?;
    let [batch, head, row] = best.strongest;
    seen.suspects = vec![best.strongest];
    let mut diagnosis = capture::explained(rule, &seen, &changed, [batch, head, row, 0]);
    diagnosis.sentence = format!("Suspected: {}", diagnosis.sentence);
    diagnosis.conditions = format!(
        "The error points at what that fault would give: its projection is {}, where rounding gives about 0 and the fault 1. \
         The bound alone does not prove it; capturing in f32 would.",
        number((best.projection * 100.0).round() / 100.0)
    );
    Some(diagnosis)
}
