//! The ordinary cases that two back ends both take: normal values, no padding, and a model's head size.

use crate::case::{Case, Dtype, Shape, Tensor, mix};
use crate::generate::ordinary_values;
use crate::limits::{Limits, Narrowing};
use itertools::Itertools;

/// Queries, keys, and whether they are causal: a prompt, a longer context, a chunk of a long one, and decoding.
/// Errors grow with the keys, and decoding often has a kernel of its own.
const LENGTHS: [(usize, usize, bool); 4] = [(64, 64, true), (64, 512, false), (32, 4096, false), (1, 4096, false)];
/// Where a back end takes only as many queries as keys.
const LONGEST_SQUARE: usize = 1024;
/// Gradients cost several times as much.
const MOST_WORK_WITH_GRADIENTS: usize = 1 << 24;
const MOST_WORK: usize = 1 << 31;

pub(super) struct Kind {
    pub outline: Case,
    /// OLD's and NEW's.
    pub routes: [usize; 2],
    limits: [Limits; 2],
}

impl Kind {
    pub fn case(&self, seed: u64, number: usize) -> Case {
        let case = ordinary_values(&self.outline, (mix(mix(seed) + number as u64) >> 35) as u32);
        // A quantised cache moves the values to its codes, and both must then be given those.
        self.limits[0].restored(&self.limits[1].restored(&case))
    }

    /// `None` unless both take it as the same problem.
    fn new(wish: &Case, routes: [&(usize, Limits); 2]) -> Option<Kind> {
        let [(_, first), (_, second)] = routes;
        let outline = first.admit_near(wish).filter(|case| case.emptiness().all(|is_empty| !is_empty))?;
        let kind = Kind { outline, routes: routes.map(|it| it.0), limits: [first.clone(), second.clone()] };
        let [a, b] = [first, second].map(|limits| limits.admit(&kind.case(0, 0)).ok());
        let (a, b) = a.zip(b)?;
        a.inputs().iter().zip(b.inputs()).all(|(a, b)| a.values() == b.values()).then_some(kind)
    }
}

/// The cases to try for one dtype and length, the most wanted first.
fn wishes(dtype: Dtype, (q_len, kv_len, causal): (usize, usize, bool), limits: [&Limits; 2]) -> Vec<Case> {
    let shape = |q_len, kv_len| {
        let (q_heads, kv_heads) = if q_len == 1 { (8, 2) } else { (2, 1) };
        let wish = Shape { batch: 1, q_heads, kv_heads, q_len, kv_len, head_dim: 64, value_dim: 64 };
        let fitted =
            |order: [usize; 2]| order.iter().fold(wish, |shape, &side| limits[side].fitted(shape, q_len == kv_len));
        [fitted([0, 1]), fitted([1, 0])]
    };
    let square = kv_len.min(LONGEST_SQUARE);
    let shapes = [shape(q_len, kv_len), shape(square, square)].concat().into_iter().unique();
    let shapes = shapes.filter(|shape| shape.work() <= MOST_WORK);
    let case = |(shape, causal): (Shape, bool)| {
        let has_gradients = limits.iter().all(|it| it.backward) && shape.work() <= MOST_WORK_WITH_GRADIENTS;
        let d_out = has_gradients.then(|| Tensor::from_fn(shape.out_dims(), dtype, |_| 1.0));
        let level = Case { causal, d_out, ..Case::level(shape, dtype, 1.0) };
        level.with_sequences(|sequence| {
            sequence.q_offset = if causal { shape.kv_len as i64 - shape.q_len as i64 } else { 0 }
        })
    };
    shapes.cartesian_product([causal, !causal]).map(case).collect()
}

/// With a note on each dtype that only one of them takes.
pub(super) fn in_common(routes: &[Vec<(usize, Limits)>; 2], narrowing: &Narrowing) -> (Vec<Kind>, Vec<String>) {
    let (mut kinds, mut notes) = (Vec::new(), Vec::new());
    for dtype in Dtype::ALL.into_iter().filter(|it| narrowing.dtypes.as_ref().is_none_or(|only| only.contains(it))) {
        let takers =
            routes.each_ref().map(|routes| routes.iter().filter(|(_, it)| it.dtypes.contains(&dtype)).collect_vec());
        let kind = |lengths @ (q_len, kv_len, _): (usize, usize, bool)| {
            let pairs = takers[0].iter().cartesian_product(&takers[1]).map(|(&a, &b)| [a, b]);
            let usable = pairs.filter_map(|pair| {
                wishes(dtype, lengths, pair.map(|it| &it.1)).iter().find_map(|wish| Kind::new(wish, pair))
            });
            usable.min_by_key(|kind| {
                let (case, shape) = (&kind.outline, kind.outline.shape());
                let distance = shape.q_len.abs_diff(q_len) + shape.kv_len.abs_diff(kv_len);
                (case.quantised.is_some(), distance, case.d_out.is_none())
            })
        };
        let before = kinds.len();
        kinds.extend(LENGTHS.into_iter().filter_map(kind).unique_by(|kind| kind.outline.shape()));
        if kinds.len() == before && takers.iter().any(|routes| !routes.is_empty()) {
            notes.push(format!("{dtype} is left out, since they take no such case in common"));
        }
    }
    (kinds, notes)
}
