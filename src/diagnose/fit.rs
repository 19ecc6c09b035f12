//! Finds the value of one parameter under which an output is right.

use super::{Observation, Parameter, Rule};
use crate::case::{BATCH, Case, Feature, HEAD, Sequence};
use crate::judge::{self, Verdict};
use crate::oracle::{Reference, RowBound, RowIndex};
use itertools::Itertools;

/// Up to this far from the true value every integer is tried; beyond it, only round numbers.
const NEAR: i64 = 160;

pub(super) const SAMPLED_ROWS: usize = 12;

impl Parameter {
    pub const ALL: [Parameter; 8] = [
        Parameter::Scale,
        Parameter::Softcap,
        Parameter::Heads,
        Parameter::LeftWindow,
        Parameter::RightWindow,
        Parameter::Offset,
        Parameter::KvEnd,
        Parameter::KvStart,
    ];

    /// Whether the case sets this parameter at all.
    pub fn is_set_in(self, case: &Case) -> bool {
        match self {
            Parameter::LeftWindow => Feature::LeftWindow.is_in(case),
            Parameter::RightWindow => Feature::RightWindow.is_in(case),
            Parameter::Offset => case.is_positional(),
            Parameter::KvStart => Feature::LeftPadding.is_in(case),
            Parameter::KvEnd => Feature::RightPadding.is_in(case),
            Parameter::Heads => case.shape().kv_heads > 1,
            Parameter::Scale => true,
            Parameter::Softcap => Feature::Softcap.is_in(case),
        }
    }

    pub(super) fn fit(self, seen: &Observation) -> Option<Case> {
        let (case, kv_len) = (&seen.case, seen.case.shape().kv_len as i64);
        let reach = kv_len + case.shape().q_len as i64;
        let [batch, _, row] = seen.suspects[0];
        let position = row as i64 + case.sequences[batch].q_offset;
        let whole = |current: i64, widest: i64, set: &dyn Fn(&mut Case, i64)| {
            let mut changed = near(current.min(widest), 0, widest).map(|value| case.with(|case| set(case, value)));
            changed.find(|changed| seen.is_told_by(changed) && seen.is_right_for(changed))
        };
        match self {
            Parameter::LeftWindow => {
                whole(case.window.left.unwrap_or(0), position.max(0) + case.shape().q_len as i64, &|case, n| {
                    case.window.left = Some(n)
                })
            }
            Parameter::RightWindow => {
                whole(case.window.right.unwrap_or(0), 2 * reach, &|case, n| case.window.right = Some(n))
            }
            Parameter::Offset => for_each_sequence(seen, |s| {
                near(s.q_offset, -reach, reach).map(|q_offset| Sequence { q_offset, ..s }).collect()
            }),
            Parameter::KvStart => for_each_sequence(seen, |s| {
                near(s.kv_start as i64, 0, kv_len).map(|n| Sequence { kv_start: n as usize, ..s }).collect()
            }),
            Parameter::KvEnd => for_each_sequence(seen, |s| {
                near(s.kv_end as i64, 0, kv_len).map(|n| Sequence { kv_end: n as usize, ..s }).collect()
            }),
            Parameter::Heads => head_pairing(seen)
                .map(|pairing| case.ungrouped(|head| pairing[head]))
                .filter(|changed| seen.unexplained.is_none() || seen.is_right_for(changed)),
            Parameter::Scale => {
                {
                    // A change as small as the dtype's own steps is rounding, not another scale.
                    let is_other = |scale: &f64| {
                        (scale - case.effective_scale()).abs() > 4.0 * case.dtype().unit_roundoff() * scale.abs()
                    };
                    let changed = Some(best_scale(seen, SAMPLED_ROWS))
                        .filter(is_other)
                        .map(|scale| case.with(|case| case.scale = Some(scale)));
                    changed.filter(|changed| seen.is_right_for(changed))
                }
            }
            Parameter::Softcap => {
                let rows = sample(seen, SAMPLED_ROWS);
                let with = |cap: f64| case.with(|case| case.softcap = Some(cap));
                Some(with(minimise((-8..24).map(|step| 1.5f64.powi(step)).collect(), |cap| {
                    residual(seen, &rows, &with(cap))
                })))
                .filter(|changed| seen.is_right_for(changed))
            }
        }
    }
}

/// Integers from `low` to `high`, the nearest to `current` first.
fn near(current: i64, low: i64, high: i64) -> impl Iterator<Item = i64> {
    let round = (0..20).flat_map(|exponent| [-1, 0, 1].map(|step| (1 << exponent) + step)).chain([0, low, high]);
    let all = (current - NEAR..=current + NEAR).chain(round).filter(move |value| (low..=high).contains(value));
    all.sorted_by_key(|value| (value.abs_diff(current), *value)).dedup()
}

/// `None` if the output is right.
fn worst_element(seen: &Observation) -> Option<judge::Element> {
    match judge::compare(&seen.case, &Reference::new(&seen.case), &seen.output, seen.promises).verdict {
        Verdict::Fail(failure) => failure.worst,
        _ => None,
    }
}

fn for_each_sequence(seen: &Observation, choices: impl Fn(Sequence) -> Vec<Sequence>) -> Option<Case> {
    let mut fitted = seen.case.clone();
    for (b, sequence) in fitted.sequences.iter_mut().enumerate() {
        let mut alone = Observation {
            case: seen.case.keep_sequences(&[b]),
            output: seen.output.select(BATCH, &[b]),
            ..seen.clone()
        };
        let Some(worst) = worst_element(&alone) else { continue };
        (alone.suspects, alone.worst) = (vec![worst.row()], Some(worst));
        if alone.unexplained.is_some() {
            alone = alone.held_to_rounding();
        }
        let fits = |choice: &Sequence| {
            let changed = alone.case.with(|case| case.sequences[0] = *choice);
            alone.is_told_by(&changed) && alone.is_right_for(&changed)
        };
        *sequence = choices(*sequence).into_iter().find(fits)?;
    }
    (fitted.sequences != seen.case.sequences).then_some(fitted)
}

/// The KV head that each query head really read.
pub(super) fn head_pairing(seen: &Observation) -> Option<Vec<usize>> {
    let shape = seen.case.shape();
    let source = |head: usize| {
        let (own, output) = (head / shape.group(), seen.output.select(HEAD, &[head]));
        let alone = seen.case.keep_heads(&[own], &[head % shape.group()]);
        let suspects = seen.suspects.iter().map(|&[b, _, row]| [b, 0, row]).collect_vec();
        std::iter::once(own).chain(0..shape.kv_heads).find(|&kv_head| {
            let paired = alone.with(|case| {
                (case.k, case.v) = (seen.case.k.select(HEAD, &[kv_head]), seen.case.v.select(HEAD, &[kv_head]))
            });
            judge::explains(&paired, &output, seen.promises, &suspects)
        })
    };
    (0..shape.q_heads).map(source).collect()
}

/// Up to `count` rows that see a key, spread over the sequences, heads and positions.
pub(super) fn spread_rows(case: &Case, count: usize) -> Vec<RowIndex> {
    let (rows, heads) = (case.rows().collect_vec(), case.shape().q_heads);
    let spread = (0..count).map(|i| (rows[(2 * i + 1) * rows.len() / (2 * count)], i % heads));
    spread.map(|((b, row), head)| [b, head, row]).filter(|&row| !case.is_empty_row(row)).unique().collect()
}

/// The suspects and `more` other rows.
fn sample(seen: &Observation, more: usize) -> Vec<RowIndex> {
    seen.suspects.iter().copied().take(4).chain(spread_rows(&seen.case, more)).unique().collect()
}

/// The squared distance from the output to the answer for `case`, over some rows.
pub(super) fn residual(seen: &Observation, rows: &[RowIndex], case: &Case) -> f64 {
    let of_row = |row @ [b, h, i]: RowIndex| {
        let values = RowBound::new(case, row, seen.promises.precision).values;
        values
            .iter()
            .zip(seen.output.row(b, h, i))
            .map(|(expected, &got)| (f64::from(got) - expected).powi(2))
            .sum::<f64>()
    };
    rows.iter().copied().map(of_row).sum()
}

/// The best of an ascending grid, refined between its neighbours by golden section.
fn minimise(grid: Vec<f64>, cost: impl Fn(f64) -> f64) -> f64 {
    let best = grid.iter().map(|&x| cost(x)).position_min_by(f64::total_cmp).unwrap_or(0);
    let (mut outer, mut inner, mut far) =
        (grid[best.saturating_sub(1)], grid[best], grid[(best + 1).min(grid.len() - 1)]);
    let mut least = cost(inner);
    for _ in 0..40 {
        if (far - inner).abs() < (inner - outer).abs() {
            std::mem::swap(&mut outer, &mut far);
        }
        let probe = inner + 0.381_966 * (far - inner);
        match cost(probe) {
            lower if lower < least => (outer, inner, least) = (inner, probe, lower),
            _ => far = probe,
        }
    }
    inner
}

pub(super) fn best_scale(seen: &Observation, rows: usize) -> f64 {
    let rows = sample(seen, rows);
    let given = seen.case.effective_scale();
    let unit = if given == 0.0 { seen.case.default_scale() } else { given.abs() };
    let positive = (-14..=14).map(|step| unit * 1.6f64.powi(step));
    let grid = positive.clone().rev().map(|x| -x).chain([0.0]).chain(positive).collect();
    minimise(grid, |scale| residual(seen, &rows, &seen.case.with(|case| case.scale = Some(scale))))
}

/// Rules for the gain that fits an observation, roundest first.
pub(super) fn gains(seen: &Observation) -> Vec<Rule> {
    let rounded = |gain: f64, digits: usize| format!("{gain:.digits$e}").parse().ok().map(Rule::Gain);
    seen.fitted_gain().map_or(Vec::new(), |gain| (0..8).filter_map(|digits| rounded(gain, digits)).dedup().collect())
}
