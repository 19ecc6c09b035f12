//! Says how two runs' queries or keys differ, where they differ as rotary embeddings can.
//!
//! A rotary embedding turns pairs of coordinates by an angle that grows with the position. Whatever its base, the first
//! pair turns by one radian from each position to the next. So the angle between two runs' first pairs tells their
//! embeddings apart.

use super::drift::{RowPair, apart, apart_by, squared_norm};
use std::collections::BTreeMap;

/// What is left of a difference must be this small a share of it, for a turn to account for it.
const LEFT_OVER: f64 = 0.15;
/// In radians.
const NEAR: f64 = 0.15;

/// The partner of a coordinate, among the first `width`, which are those that are turned.
#[derive(Clone, Copy)]
struct Pairing {
    width: usize,
    is_interleaved: bool,
}

impl Pairing {
    fn pairs(self) -> impl Iterator<Item = [usize; 2]> {
        let half = self.width / 2;
        (0..half).map(move |i| if self.is_interleaved { [2 * i, 2 * i + 1] } else { [i, i + half] })
    }

    /// The squared difference that is left once each pair may turn freely.
    fn left_over(self, a: &[f32], b: &[f32]) -> f64 {
        let length = |row: &[f32], [x, y]: [usize; 2]| f64::from(row[x].hypot(row[y]));
        let turned: f64 = self.pairs().map(|pair| (length(a, pair) - length(b, pair)).powi(2)).sum();
        turned + a.iter().zip(b).skip(self.width).map(|(&a, &b)| f64::from(a - b).powi(2)).sum::<f64>()
    }
}

/// The angle between the runs' first pairs, at each position of each sequence.
fn angles(pairs: &[RowPair], [x, y]: [usize; 2]) -> BTreeMap<(usize, usize), f64> {
    let mut sums = BTreeMap::<_, (f64, f64)>::new();
    for RowPair { sequence, position, rows: [a, b] } in pairs {
        let (cosine, sine) = sums.entry((*sequence, *position)).or_default();
        *cosine += f64::from(a[x] * b[x] + a[y] * b[y]);
        *sine += f64::from(a[x] * b[y] - a[y] * b[x]);
    }
    sums.into_iter().map(|(place, (cosine, sine))| (place, sine.atan2(cosine))).collect()
}

/// `None` unless every row keeps its length.
pub(super) fn difference(pairs: &[RowPair]) -> Option<&'static str> {
    let (whole, head_dim) = (apart(pairs), pairs.first()?.rows[0].len());
    let accounts_for_it = |left_over: &dyn Fn(&[f32], &[f32]) -> f64| apart_by(pairs, left_over) < LEFT_OVER * whole;
    let widths = (1..=head_dim / 2).rev().map(|half| 2 * half);
    let mut pairings = widths.flat_map(|width| [false, true].map(|is_interleaved| Pairing { width, is_interleaved }));
    let Some(first) = pairings.find(|it| accounts_for_it(&|a, b| it.left_over(a, b))).and_then(|it| it.pairs().next())
    else {
        let keeps_lengths = accounts_for_it(&|a, b| (squared_norm(a).sqrt() - squared_norm(b).sqrt()).powi(2));
        return keeps_lengths.then_some(
            "Each row keeps its length, as when one rotary embedding (RoPE) pairs neighbouring coordinates and the other \
             pairs the two halves.",
        );
    };
    let angles = angles(pairs, first);
    let next = |(&(sequence, position), angle): (_, &f64)| Some(angles.get(&(sequence, position + 1))? - angle);
    let steps: Vec<f64> = angles.iter().filter_map(next).collect();
    let are_near = |angles: &[f64], target: f64| {
        !angles.is_empty() && angles.iter().all(|angle| (angle - target).cos() > NEAR.cos())
    };
    Some(if are_near(&steps, 2.0) || are_near(&steps, -2.0) {
        "The sign of the rotary embedding (RoPE) is flipped: the two runs turn each pair of coordinates opposite ways."
    } else if are_near(&Vec::from_iter(angles.values().copied()), 0.0) {
        "The rotary embedding (RoPE) has other frequencies, as another `rope_theta` or scaling gives."
    } else if are_near(&steps, 1.0) || are_near(&steps, -1.0) {
        "The rotary embedding (RoPE) is missing in one run, or is applied twice."
    } else {
        "The rotary embedding (RoPE) turns them by other angles, as other positions give."
    })
}
