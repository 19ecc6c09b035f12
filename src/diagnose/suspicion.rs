//! Finds a fault that is too small for a worst-case bound.
//!
//! On real bf16 activations the bound of eager code is a tenth of the output or
//! more. But rounding errors point anywhere, while a fault's error points from
//! the reference straight at what the faulty rule would give. So the error is
//! projected on that direction: near 0 for correct code, near 1 for the fault.

use super::{Diagnosis, WrongResult, fingerprint, fit};
use crate::case::{BATCH, Case, Dtype, HEAD, Part, RowIndex, Tensor};
use crate::judge::Output;
use crate::limits::{EmptyRows, Promises};
use crate::options::{PaddingRule, Rule, ScaleRule};
use crate::oracle::Reference;
use crate::text::number;
use itertools::Itertools;
use std::borrow::Cow;

/// Each rule costs a reference, so a larger capture is cut down to some of its heads.
const MOST_WORK: usize = 1 << 30;
/// Eager code rounds its scale and its products, which can shift it by a percent.
const LEAST_SCALE_ERROR: f64 = 0.02;
/// The denominator and the output may each round the same way in every row.
const LEAST_GAIN_ERROR: f64 = 0.012;
const FEWEST_ROWS_FOR_A_FIT: usize = 12;
const ROWS_OF_A_FIT: usize = 96;
const PROJECTIONS: std::ops::RangeInclusive<f64> = 0.8..=1.2;
const SHARE_OF_ROUNDING: f64 = 0.4;

struct Match {
    projection: f64,
    /// The squared error that the rule accounts for.
    gain: f64,
    /// The whole squared error.
    error: f64,
    strongest: RowIndex,
}

/// The first sequence and KV head, which faults copy from, and those with the largest errors.
fn sampled(case: &Case, reference: &Reference, output: &Tensor) -> (Case, Tensor) {
    let shape = case.shape();
    let room = MOST_WORK / (shape.work() / shape.kv_heads / shape.batch);
    let (mut of_sequences, mut of_heads) = (vec![0.0; shape.batch], vec![0.0; shape.kv_heads]);
    for row @ [b, h, i] in reference.rows(case).filter(|&row| reference.visible_keys(row) > 0) {
        let size: f64 = reference.row(row).iter().map(|right| right * right).sum();
        let error = fit::squared_error(reference.row(row), output.row(b, h, i)) / (size + 1e-30);
        of_sequences[b] += error;
        of_heads[h / shape.group()] += error;
    }
    let worst = |errors: Vec<f64>, count: usize| {
        let ranked = (0..errors.len()).sorted_by(|&a, &b| errors[b].total_cmp(&errors[a]));
        ranked.take(count).chain([0]).unique().sorted().collect_vec()
    };
    // Sequences differ in their padding, so they are the last to go.
    let sequences = worst(of_sequences, room.max(2));
    let kv_heads = worst(of_heads, (room / sequences.len()).max(1));
    let members = (0..shape.group()).collect_vec();
    let q_heads = case.query_heads(&kv_heads, &members);
    let output = output.select(BATCH, &sequences).select(HEAD, &q_heads);
    (case.keep_sequences(&sequences).keep_heads(&kv_heads, &members), output)
}

fn matched(case: &Case, reference: &Reference, output: &Tensor, changed: &Case) -> Option<Match> {
    let other = Reference::new(changed);
    let (mut along, mut along_squared, mut length, mut votes, mut vetoes) = (0.0, 0.0, 0.0, 0, 0);
    let (mut strongest, mut whole_error, mut steps) = ((0.0, [0; 3]), 0.0, Vec::new());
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
        whole_error += error;
        steps.push((step, row));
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
    let found = Match { projection, gain: 2.0 * along - length, error: whole_error, strongest: strongest.1 };
    (PROJECTIONS.contains(&projection) && is_clear && !rounding_would_do(case, reference, &other, steps))
        .then_some(found)
}

/// Whether eager code's own rounding goes much of the way to `other`. `steps` has each row's squared distance to it.
fn rounding_would_do(case: &Case, reference: &Reference, other: &Reference, steps: Vec<(f64, RowIndex)>) -> bool {
    let furthest = steps.into_iter().sorted_by(|a, b| b.0.total_cmp(&a.0)).take(ROWS_OF_A_FIT).collect_vec();
    let rows = furthest.iter().map(|&(_, row)| (row, reference.row(row).to_vec())).collect_vec();
    let whole_way: f64 = furthest.iter().map(|(step, _)| step).sum();
    fingerprint::rounding_errors(case, &rows).iter().any(|errors| {
        let terms =
            rows.iter().zip(errors).flat_map(|((row, right), error)| itertools::izip!(other.row(*row), right, error));
        terms.map(|(wrong, right, error)| (wrong - right) * error).sum::<f64>() > SHARE_OF_ROUNDING * whole_way
    })
}

/// In a KV cache, the slots past the last row's position are unused, whether or not a length says so.
pub(super) fn with_unused_slots_marked(case: &Case) -> Case {
    case.with_sequences(|s| {
        if case.causal && s.q_offset > 0 {
            s.kv_end = s.kv_end.min(s.q_offset as usize + s.q_len).max(s.kv_start);
        }
    })
}

fn with_gain(case: &Case, gain: f64) -> Option<(Rule, Case)> {
    let values = case.v.values().iter().map(|&v| v * gain as f32).collect();
    gain.is_finite()
        .then(|| (Rule::Gain(gain), case.with(|case| case.v = Tensor::exact(case.v.dims(), Dtype::F32, values))))
}

/// An output that is `past_its_bound` is wrong for certain, and a rule must then account for nearly all of its error.
pub(super) fn search(captured: Output, promises: Promises, past_its_bound: bool) -> Option<Diagnosis> {
    let Output { case, reference: whole, got: output } = captured;
    let whole_shape = case.shape();
    let (case, output) = sampled(case, whole, output);
    let reference = if case.shape() == whole_shape { Cow::Borrowed(whole) } else { Cow::Owned(Reference::new(&case)) };
    let promises = Promises { empty_rows: EmptyRows::Any, ..promises };
    let suspects = fit::spread_rows(&case, 4);
    let mut seen = WrongResult { suspects, case, part: Part::Out, output, promises, worst: None, unexplained: None };
    let factor = fit::best_scale(&seen, ROWS_OF_A_FIT) / seen.case.effective_scale();
    // A scale can be fitted to the rounding errors of a few rows.
    let is_telling = past_its_bound || seen.case.rows().count() * seen.case.shape().q_heads >= FEWEST_ROWS_FOR_A_FIT;
    let scaled = (is_telling && factor.is_finite() && (factor - 1.0).abs() > LEAST_SCALE_ERROR)
        .then(|| ScaleRule::ScaleTimes((factor * 100.0).round() / 100.0).into());
    let unused_slots = Rule::from(PaddingRule::UnusedSlotsSeen);
    let in_cache = unused_slots.apply(&with_unused_slots_marked(&seen.case)).map(|changed| (unused_slots, changed));
    let candidates = Rule::fixed().chain(scaled).filter_map(|rule| Some((rule, rule.apply(&seen.case)?)));
    // A gain looks much like another scale, so it must be among the rivals.
    let gain = (seen.gain().0 * 1000.0).round() / 1000.0;
    let candidates = candidates.chain(in_cache).chain(with_gain(&seen.case, gain));
    let matches =
        candidates.filter_map(|(rule, it)| Some((matched(&seen.case, &reference, &seen.output, &it)?, rule, it)));
    // The first of those that do about equally well is the likeliest.
    let (best, rule, changed) =
        matches.reduce(|best, next| if next.0.gain > 1.02 * best.0.gain { next } else { best })?;
    let is_slight_gain = matches!(rule, Rule::Gain(gain) if (gain - 1.0).abs() < LEAST_GAIN_ERROR);
    if is_slight_gain || (past_its_bound && best.gain < 0.95 * best.error) {
        return None;
    }
    let [batch, head, row] = best.strongest;
    seen.suspects = vec![best.strongest];
    let mut diagnosis = seen.diagnosis(rule, &changed, [batch, head, row, 0]);
    diagnosis.sentence = format!("Suspected: {}", diagnosis.sentence);
    diagnosis.conditions = format!(
        "The error points at what that fault would give: its projection is {}, where rounding gives about 0 and the fault 1.{}",
        number((best.projection * 100.0).round() / 100.0),
        if past_its_bound { "" } else { " The bound alone does not prove it; capturing in f32 would." }
    );
    Some(diagnosis)
}
