//! Reads a back end's effective mask out: with Q = 0 every seen key gets the
//! same weight, and a one-hot V puts each key's weight in a column of its own.

use super::Lab;
use crate::case::{COLUMN, Case, Part, ROW, Recipe, Shape};
use crate::judge::FailedCase;
use crate::options::{Holds, Input};
use crate::text::{count, list};
use anyhow::Result;
use itertools::Itertools;

const MOST_RUNS: usize = 160;
const MOST_CELLS: usize = 1 << 22;

/// The weights of one head of one sequence, `[row][key]`.
pub(super) struct Readout {
    pub case: Case,
    pub batch: usize,
    pub head: usize,
    pub weights: Vec<Vec<f32>>,
}

impl Readout {
    /// `None` if the back end gives no output for the probes, or too many would be needed.
    pub fn measure(lab: &mut Lab, failed: &FailedCase) -> Result<Option<Readout>> {
        let (case, mut shape, [batch, head, ..]) = (&failed.case, failed.case.shape(), failed.focus());
        if shape.kv_len > MOST_RUNS * shape.value_dim {
            shape = lab.subject.limits().fitted(Shape { head_dim: 64, value_dim: 64, ..shape }, false);
        }
        if shape.kv_len > MOST_RUNS * shape.value_dim || shape.cells() > MOST_CELLS {
            return Ok(None);
        }
        // An addend that cannot hide a key has no bearing on which are seen.
        let is_idle = |input: Input| input.definition().is_addend && input.definition().holds != Holds::Scores;
        let mut probe = Case { garbage: None, ..case.forward_only().with_equal_scores().without_tensors(is_idle) };
        probe.q = case.q.refilled(shape.q_dims(), Recipe::constant(0.0));
        probe.k = case.k.refilled(shape.k_dims(), Recipe::constant(0.0));
        let mut weights = vec![Vec::new(); case.sequences[batch].q_len];
        for first in (0..shape.kv_len).step_by(shape.value_dim) {
            probe.v = case.v.rebuilt(shape.v_dims(), |index| f32::from(index[ROW] == first + index[COLUMN]));
            let attempt = lab.has_time_for(&probe).then(|| lab.subject.attempt(&probe)).transpose()?;
            let Some(output) = attempt.and_then(|mut attempt| attempt.results.remove(&Part::Out)) else {
                return Ok(None);
            };
            let width = shape.value_dim.min(shape.kv_len - first);
            (0..weights.len()).for_each(|row| weights[row].extend(&output.row(batch, head, row)[..width]));
        }
        Ok(Some(Readout { case: case.clone(), batch, head, weights }))
    }

    /// `None` where the output was not a number.
    pub fn observed(&self, row: usize, key: usize) -> Option<bool> {
        Some(self.weights[row][key]).filter(|weight| weight.abs() < 1e30).map(|weight| weight != 0.0)
    }

    fn keys_where(&self, row: usize, observed: bool) -> Vec<usize> {
        let unexpected =
            (0..self.weights[row].len()).filter(|&key| self.case.sees(self.batch, self.head, row, key) != observed);
        unexpected.filter(|&key| self.observed(row, key) == Some(observed)).collect()
    }

    /// The rows that lose or gain keys. An empty row counts only if it is held to zeros.
    pub fn wrong_rows(&self, empty_rows_count: bool) -> Vec<usize> {
        let counts = |&row: &usize| empty_rows_count || !self.case.is_empty_row([self.batch, self.head, row]);
        let is_wrong = |&row: &usize| !self.keys_where(row, true).is_empty() || !self.keys_where(row, false).is_empty();
        (0..self.weights.len()).filter(counts).filter(is_wrong).collect()
    }

    /// Whether hidden keys weigh what they would with a score of `-softcap`.
    pub fn shows_softcap_after_mask(&self, row: usize) -> bool {
        let (Some(cap), gained) = (self.case.softcap, self.keys_where(row, true)) else { return false };
        let Some(seen) = self.case.visible_keys(self.batch, self.head, row).next() else { return false };
        let ratio = |key: usize| f64::from(self.weights[row][key] / self.weights[row][seen]);
        !gained.is_empty() && gained.iter().all(|&key| (ratio(key) / (-cap).exp() - 1.0).abs() < 0.1)
    }

    /// Whether the keys that are missing from a row still have their share of its denominator. Then it is their values
    /// that are lost: a lost weight would go to the other keys.
    pub fn only_zeroes_values(&self, row: usize) -> bool {
        let (lost, seen) =
            (self.keys_where(row, false).len(), self.case.visible_keys(self.batch, self.head, row).count());
        let missing = 1.0 - f64::from(self.weights[row].iter().sum::<f32>());
        let is_its_share = (missing * seen as f64 / lost as f64 - 1.0).abs() < 0.3;
        lost > 0 && lost < seen && is_its_share && self.keys_where(row, true).is_empty()
    }

    /// Such as "row 0 loses key 64, the only one in the last tile of 64".
    pub fn describe(&self, row: usize) -> String {
        let (lost, gained) = (self.keys_where(row, false), self.keys_where(row, true));
        let end = self.case.span(self.batch, row).end;
        let is_last = |&tile: &usize| lost.first().is_some_and(|&key| key > 0 && key % tile == 0 && end - key < tile);
        let tile = [256, 128, 64, 32, 16, 8].into_iter().find(is_last);
        let place = match tile.filter(|_| lost.iter().copied().eq(lost[0]..end)) {
            Some(tile) if lost.len() == 1 => format!(", the only one in the last tile of {tile}"),
            Some(tile) => format!(", all of the last, partial tile of {tile}"),
            None => String::new(),
        };
        let loses = (!lost.is_empty()).then(|| match self.only_zeroes_values(row) {
            true => format!("reads zeros for the value of {}{place}, though the weight stays", keys(&lost)),
            false => format!("loses {}{place}", keys(&lost)),
        });
        let gains = (!gained.is_empty()).then(|| format!("gives weight to hidden {}", keys(&gained)));
        format!("with {}, row {row} {}", count(self.weights[row].len(), "key"), list(loses.into_iter().chain(gains)))
    }
}

fn keys(sorted: &[usize]) -> String {
    let runs = sorted.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first} to {last}"),
        _ => run[0].to_string(),
    });
    let mut runs = runs.collect_vec();
    if runs.len() > 4 {
        runs.splice(3.., ["others".to_string()]);
    }
    format!("{} {}", if sorted.len() == 1 { "key" } else { "keys" }, list(runs))
}
