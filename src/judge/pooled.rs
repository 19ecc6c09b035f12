//! Finds a bias that lies under the bound.
//!
//! The bound allows every rounding its worst at once. On random values, though, rounding to nearest errs as often one way
//! as the other. So the errors of all rows are regressed on the directions in which faults move an output, and a slope
//! that neither chance nor the model's own systematic roundings explain is a failure. `docs/bound.md` has the terms.

use super::{FailedCase, Failure, Gist, Symptom};
use crate::backend::Kind;
use crate::case::{Case, Part, Tensor};
use crate::limits::Promises;
use crate::options::Cause;
use crate::oracle::Reference;
use crate::text::number;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::f64::consts::LOG2_E;

const FEWEST_ROWS: usize = 64;
/// A slope must lie this many standard errors past its allowance.
const STANDARD_ERRORS: f64 = 7.0;
/// In unit roundoffs: what is allowed beyond the named roundings, for effects of the second order.
const SLACK: f64 = 0.1;
/// The relative change of the scale by which its direction is measured.
const NUDGE: f64 = 1.0 / 4096.0;
/// In unit roundoffs: what cutting off the bits of random values loses on average, and how near to that a gain must be.
const LOST_BY_CUTTING: f64 = 0.72;
const NEAR: f64 = 0.15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    /// Along the output itself.
    Gain,
    /// The way the output goes when the scale grows.
    Scale,
    /// Along the output's absolute value: up or down, whatever its sign.
    Sign,
    /// A gain a little below 1.
    TowardZero,
}

impl Direction {
    pub const FITTED: [Direction; 3] = [Direction::Gain, Direction::Scale, Direction::Sign];

    pub fn cause(self) -> Option<Cause> {
        match self {
            Direction::Gain => Some(Cause::Gain),
            Direction::Scale => Some(Cause::Scale),
            Direction::TowardZero => Some(Cause::Precision),
            Direction::Sign => None,
        }
    }
}

/// The slope along one direction, and the most that a correct back end could show.
struct Slope {
    direction: Direction,
    slope: f64,
    limit: f64,
    /// The part of the limit that is for chance.
    chance: f64,
}

/// What a correct back end may show with any number of rows.
pub fn allowance(case: &Case, promises: Promises, direction: Direction) -> f64 {
    let (r, shape, dtype) = (promises.arithmetic().roundings_in(case), case.shape(), case.out_dtype());
    // A constant is rounded once, and so moves every score the same way.
    let of_constant = |x: f64| (f64::from(dtype.round(x as f32)) / x - 1.0).abs();
    let scale = case.effective_scale();
    let of_scale = [of_constant(scale), of_constant(1.0 / scale), 2.0 * of_constant(scale.abs().sqrt())];
    let of_constants = of_scale.into_iter().fold(0.0, f64::max) + of_constant(LOG2_E).max(of_constant(scale * LOG2_E));
    // Tensor cores truncate each addition.
    let own = match direction {
        Direction::Scale if r.score >= dtype.unit_roundoff() => of_constants + shape.head_dim as f64 * r.addition,
        Direction::Scale => shape.head_dim as f64 * r.addition,
        _ => shape.kv_len as f64 * r.addition + r.epsilon,
    };
    own + r.polynomial + SLACK * dtype.unit_roundoff()
}

fn dot(a: [f64; 3], b: [f64; 3]) -> f64 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

/// Of a symmetric matrix.
fn inverse([a, b, c]: [[f64; 3]; 3]) -> [[f64; 3]; 3] {
    let cross =
        |x: [f64; 3], y: [f64; 3]| [0, 1, 2].map(|i| x[(i + 1) % 3] * y[(i + 2) % 3] - x[(i + 2) % 3] * y[(i + 1) % 3]);
    [cross(b, c), cross(c, a), cross(a, b)].map(|row| row.map(|x| x / dot(a, cross(b, c))))
}

/// By least squares, in the order of [`Direction::FITTED`]. Each row counts alike, and the errors of one row may go
/// together, as those of its denominator do. It is empty if there are too few rows.
fn slopes(case: &Case, reference: &Reference, output: &Tensor, promises: Promises) -> Vec<Slope> {
    let nudged = reference.of_same_rows(&case.with(|it| it.scale = Some(case.effective_scale() * (1.0 + NUDGE))));
    let elements = |row @ [b, h, i]: [usize; 3]| {
        let size = reference.row(row).iter().map(|x| x * x).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
        let terms = itertools::izip!(reference.row(row), nudged.row(row), output.row(b, h, i));
        let element = |(&right, moved, &got): (&f64, &f64, &f32)| {
            ([right, (moved - right) / NUDGE, right.abs()].map(|x| x / size), (f64::from(got) - right) / size)
        };
        terms.map(element).collect_vec()
    };
    let rows = reference.rows(case).filter(|&row| reference.visible_keys(row) > 0).map(elements).collect_vec();
    if rows.len() < FEWEST_ROWS {
        return Vec::new();
    }
    let all = || rows.iter().flatten();
    let inverse = inverse([0, 1, 2].map(|i| [0, 1, 2].map(|j| all().map(|(x, _)| x[i] * x[j]).sum())));
    let slopes = inverse.map(|of_one| all().map(|&(x, error)| dot(of_one, x) * error).sum());
    let slope = |(index, direction): (usize, Direction)| {
        let pull = |row: &Vec<([f64; 3], f64)>| -> f64 {
            row.iter().map(|&(x, error)| dot(inverse[index], x) * (error - dot(slopes, x))).sum()
        };
        let standard_error = rows.iter().map(|row| pull(row).powi(2)).sum::<f64>().sqrt();
        let chance = STANDARD_ERRORS * standard_error;
        Slope { direction, slope: slopes[index], limit: allowance(case, promises, direction) + chance, chance }
    };
    Direction::FITTED.into_iter().enumerate().map(slope).collect()
}

/// For an output that is within its bound.
pub(super) fn judge(case: &Case, reference: &Reference, output: &Tensor, promises: Promises) -> Option<Failure> {
    let beyond = slopes(case, reference, output, promises).into_iter().filter(|it| it.slope.abs() > it.limit);
    let Slope { direction, slope, limit, .. } =
        beyond.max_by(|a, b| (a.slope / a.limit).abs().total_cmp(&(b.slope / b.limit).abs()))?;
    let roundoffs = slope / case.out_dtype().unit_roundoff();
    let is_cut = direction == Direction::Gain
        && [1.0, 2.0].iter().any(|times| (roundoffs + times * LOST_BY_CUTTING).abs() < NEAR);
    let direction = if is_cut { Direction::TowardZero } else { direction };
    let [amount, most] = [slope.abs(), limit].map(|x| number((x * 1e5).round() / 1e3));
    let what = match (direction, slope > 0.0) {
        (Direction::TowardZero, _) => {
            format!("toward zero by {amount}%, as if weights or outputs were cut off and not rounded")
        }
        (Direction::Gain, is_up) => format!("{} zero by {amount}%", if is_up { "away from" } else { "toward" }),
        (Direction::Scale, is_up) => {
            format!("as if the scale were {amount}% too {}", if is_up { "large" } else { "small" })
        }
        (Direction::Sign, is_up) => format!("{} by {amount}% of each value", if is_up { "upward" } else { "downward" }),
    };
    let message = format!("the output is biased {what}; chance and the declared roundings explain {most}% at most");
    Some(Failure {
        symptom: Symptom { kind: Kind::Mismatch, gist: Gist::Biased(direction), part: Part::Out },
        message,
        worst: None,
    })
}

impl FailedCase {
    fn own_slopes(&self) -> Vec<Slope> {
        let output = self.output.as_ref().filter(|_| self.failure.symptom.is_bias());
        output.map_or(Vec::new(), |output| slopes(&self.case, &Reference::new(&self.case), output, self.promises))
    }

    /// In unit roundoffs, along each of [`Direction::FITTED`]. It is empty unless the failure is a bias.
    pub fn bias(&self) -> Vec<f64> {
        self.own_slopes().iter().map(|it| it.slope / self.case.out_dtype().unit_roundoff()).collect()
    }

    /// Whether chance explains how far it is from another [`FailedCase::bias`], in every direction.
    pub fn has_bias(&self, other: &[f64]) -> bool {
        let (own, unit) = (self.own_slopes(), self.case.out_dtype().unit_roundoff());
        let is_near = |(own, other): (&Slope, &f64)| {
            (own.slope - other * unit).abs() <= own.chance + (SLACK + NEAR * other.abs()) * unit
        };
        !own.is_empty() && own.len() == other.len() && own.iter().zip(other).all(is_near)
    }
}
