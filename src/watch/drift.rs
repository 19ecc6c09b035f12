//! How far apart the tensors of one call are in two runs, whose caches and groups may be laid out differently.

use crate::case::{Case, Tensor};
use itertools::Itertools;
use serde::Serialize;

/// The same row of a tensor in both runs.
pub(super) struct RowPair<'a> {
    pub sequence: usize,
    /// Its place among the sequence's queries or keys.
    pub position: usize,
    pub rows: [&'a [f32]; 2],
}

/// One call in both runs. They have the same queries, but for their values.
pub(super) struct CallPair<'a> {
    pub cases: [&'a Case; 2],
    pub outputs: [&'a Tensor; 2],
}

/// Each is the root mean square of the rows' relative differences, in the sequence where that is largest.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Drift {
    pub q: f64,
    pub k: f64,
    pub v: f64,
    pub out: f64,
}

impl<'a> CallPair<'a> {
    pub fn is_comparable(&self) -> bool {
        let [a, b] = self.cases;
        a.q.dims() == b.q.dims() && a.shape().value_dim == b.shape().value_dim
    }

    /// Those of Q or of the output. Padded queries hold whatever their kernel likes, and are left out.
    pub fn query_rows(&self, tensors: [&'a Tensor; 2]) -> Vec<RowPair<'a>> {
        let [a, b] = self.cases;
        let is_real = |case: &Case, sequence: usize, row: usize| {
            let own = case.sequences[sequence];
            let is_past_the_end = case.causal && own.q_offset + row as i64 >= own.kv_end as i64;
            row < own.q_len && !is_past_the_end && !case.is_empty_row([sequence, 0, row])
        };
        let rows = a.rows().filter(|&(sequence, row)| is_real(a, sequence, row) && is_real(b, sequence, row));
        let pair = |((sequence, position), head)| RowPair {
            sequence,
            position,
            rows: tensors.map(|tensor| tensor.row(sequence, head, position)),
        };
        rows.cartesian_product(0..a.shape().q_heads).map(pair).collect()
    }

    /// The last `most` rows of K or V that both runs have in use. One run may have repeated its KV heads.
    pub fn key_rows(&self, tensor: fn(&Case) -> &Tensor, most: usize) -> Vec<RowPair<'a>> {
        let (heads, mut pairs) = (self.cases.map(|case| case.shape().kv_heads), Vec::new());
        for sequence in 0..self.cases[0].shape().batch {
            let used = self.cases.map(|case| keys_in_use(case, sequence));
            let count = used[0].len().min(used[1].len()).min(most);
            for (position, head) in (0..count).cartesian_product(0..heads[0].max(heads[1])) {
                let row = |run: usize| {
                    let key = used[run][used[run].len() - count + position];
                    tensor(self.cases[run]).row(sequence, head * heads[run] / heads[0].max(heads[1]), key)
                };
                pairs.push(RowPair { sequence, position, rows: [row(0), row(1)] });
            }
        }
        pairs
    }

    pub fn drift(&self) -> Drift {
        // In decoding, one new key would be lost among the old ones.
        let of_keys = |tensor| {
            let new = self.cases[0].shape().q_len;
            apart(&self.key_rows(tensor, usize::MAX)).max(apart(&self.key_rows(tensor, new)))
        };
        Drift {
            q: apart(&self.query_rows(self.cases.map(|case| &case.q))),
            k: of_keys(|case| &case.k),
            v: of_keys(|case| &case.v),
            out: apart(&self.query_rows(self.outputs)),
        }
    }
}

/// Those that some query sees.
fn keys_in_use(case: &Case, sequence: usize) -> Vec<usize> {
    let mut is_seen = vec![false; case.shape().kv_len];
    for row in 0..case.sequences[sequence].q_len {
        case.visible_keys(sequence, 0, row).for_each(|key| is_seen[key] = true);
    }
    is_seen.into_iter().positions(|is_seen| is_seen).collect()
}

pub(super) fn squared_norm(row: &[f32]) -> f64 {
    row.iter().map(|&x| f64::from(x).powi(2)).sum()
}

/// The root mean square of a relative difference, in the sequence where it is largest. `squared` is for one pair.
pub(super) fn apart_by(pairs: &[RowPair], squared: impl Fn(&[f32], &[f32]) -> f64) -> f64 {
    let of_sequence = |pairs: &[RowPair]| {
        let size = |pair: &RowPair| (squared_norm(pair.rows[0]) + squared_norm(pair.rows[1])) / 2.0;
        // A row that is next to zero is a difference of large numbers, and says little by itself.
        let usual = pairs.iter().map(size).sum::<f64>() / pairs.len() as f64;
        let share = |pair: &RowPair| squared(pair.rows[0], pair.rows[1]) / (size(pair) + usual / 10.0).max(1e-300);
        (pairs.iter().map(share).sum::<f64>() / pairs.len() as f64).sqrt()
    };
    let of_sequences = pairs.chunk_by(|a, b| a.sequence == b.sequence).map(of_sequence);
    of_sequences.map(|share| if share.is_nan() { f64::INFINITY } else { share }).fold(0.0, f64::max)
}

pub(super) fn apart(pairs: &[RowPair]) -> f64 {
    apart_by(pairs, |a, b| a.iter().zip(b).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum())
}
