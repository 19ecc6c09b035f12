//! What rows that see no key leave open, and what they are still held to.
//!
//! A softmax of nothing is undefined. Some libraries give such a row zeros, and others spread its weight over the
//! hidden keys, so its values are judged only where zeros are promised. NaN and infinity are another matter: they
//! spread through every later layer, and are a finding unless the back end declares them.

use crate::case::{Case, Dims, Part, RowIndex, Tensor, indices};
use crate::limits::{EmptyLse, EmptyRows, Promises};
use itertools::Itertools;

/// Values in this many columns do not all cancel to exactly zero, unless they are copies of each other.
const TELLING_COLUMNS: usize = 4;

impl Promises {
    /// Whether this is an allowed log-sum-exp for a row that sees no key.
    pub(super) fn allows_empty_lse(self, case: &Case, got: f32) -> bool {
        match (self.empty_lse, self.empty_lse.value()) {
            (EmptyLse::Any, _) => true,
            (EmptyLse::Usual, _) if self.empty_rows == EmptyRows::Any => true,
            (_, Some(declared)) if f64::from(got) == declared => true,
            // With a sink, libraries differ on whether such a row is empty.
            (_, Some(_)) if case.sinks.is_none() => false,
            _ => got < f32::INFINITY,
        }
    }

    /// Whether an element of a result has to be finite, whatever else is known of it.
    pub fn needs_finite(self, case: &Case, part: Part, index: Dims) -> bool {
        self.empty_rows != EmptyRows::Any || empty_rows_behind(case, part, index).next().is_none()
    }

    /// Whether the right value of a gradient's element is known. An empty row's share of dK and dV reaches every key
    /// of its head, unless its dO is zero.
    pub fn defines_gradient(self, case: &Case, part: Part, index: Dims) -> bool {
        let is_zero = |[b, h, row]: RowIndex| case.d_out.iter().all(|it| it.row(b, h, row).iter().all(|&x| x == 0.0));
        let is_silent = |row| part.follows_keys() && is_zero(row);
        self.empty_rows == EmptyRows::Zero || empty_rows_behind(case, part, index).all(is_silent)
    }

    /// These promises, and that of zeros too if the output proves that no empty row gave weight to any key.
    /// Such rows are constant, so they must add nothing to the gradients.
    pub fn shown_by(self, case: &Case, output: &Tensor) -> Promises {
        let [batch, kv_heads, ..] = case.v.dims();
        let is_weightless = |head: Dims| {
            let mut rows = empty_rows_behind(case, Part::Dv, head).peekable();
            rows.peek().is_none()
                || (rows.all(|[b, h, row]| output.row(b, h, row).iter().all(|&x| x == 0.0)) && weight_shows(case, head))
        };
        let is_shown = self.empty_rows == EmptyRows::Finite
            && case.d_out.is_some()
            && indices([batch, kv_heads, 1, 1]).all(is_weightless);
        if is_shown { Promises { empty_rows: EmptyRows::Zero, ..self } } else { self }
    }
}

/// The empty rows that an element of a result is computed from: its own row or, in dK and dV, those of its head.
fn empty_rows_behind(case: &Case, part: Part, [b, head, row, _]: Dims) -> impl Iterator<Item = RowIndex> + '_ {
    let (group, q_len) = (case.shape().group(), case.sequences[b].q_len);
    let (heads, rows) = match part.follows_keys() {
        true => (head * group..(head + 1) * group, 0..q_len),
        false => (head..head + 1, row..q_len.min(row + 1)),
    };
    heads.cartesian_product(rows).map(move |(h, row)| [b, h, row]).filter(|&row| case.is_empty_row(row))
}

/// Whether any weight on the keys of this head would show in the output: V has a column of one sign, or varied values.
fn weight_shows(case: &Case, [b, head, ..]: Dims) -> bool {
    let [.., keys, width] = case.v.dims();
    let is_padded = case.sequences[b].keys().len() < keys;
    let garbage = case.garbage.filter(|_| is_padded).map(|garbage| garbage.value());
    let has_one_sign = |column: usize| {
        let first = case.v.at([b, head, 0, column]);
        (0..keys).map(|key| case.v.at([b, head, key, column])).chain(garbage).all(|x| x * first > 0.0)
    };
    let is_varied = |key: usize| {
        let sizes = case.v.row(b, head, key).iter().filter(|&&x| x != 0.0).map(|x| x.abs().to_bits());
        sizes.unique().nth(TELLING_COLUMNS - 1).is_some()
    };
    (0..width).any(has_one_sign) || (garbage != Some(0.0) && (0..keys).all(is_varied))
}
