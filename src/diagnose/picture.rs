//! A small window onto a failure, as data that the terminal and the HTML report both draw.

use super::readout::Readout;
use crate::case::{Case, Promises, Tensor};
use crate::judge;
use crate::oracle::RowIndex;
use serde::{Deserialize, Serialize};
use std::ops::Range;

const ROWS: usize = 12;
const KEYS: usize = 32;
const COLUMNS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Picture {
    /// The case that is drawn, in one line.
    pub case: String,
    pub first_row: usize,
    pub first_key: usize,
    /// One string for each row: `#` is a key that it sees and `.` one that it does not.
    pub expected: Vec<String>,
    /// Likewise, with `-` for a lost key, `+` for a gained one and `?` for no answer. Empty if it was not measured.
    pub observed: Vec<String>,
    pub first_column: usize,
    /// Error over bound for each row and output column, at most [`Picture::HOTTEST`].
    pub errors: Vec<Vec<f32>>,
}

fn around(centre: usize, most: usize, length: usize) -> Range<usize> {
    let start = centre.saturating_sub(most / 2).min(length.saturating_sub(most));
    start..length.min(start + most)
}

impl Picture {
    /// Stands for any larger error, and for one that is not finite.
    pub const HOTTEST: f32 = 1e6;

    /// Centred on `worst`. `observed` says whether the back end's row sees a key, where that is known.
    pub(super) fn new(
        case: &Case,
        output: &Tensor,
        promises: Promises,
        [batch, head, row, column]: [usize; 4],
        observed: Option<&dyn Fn(usize, usize) -> Option<bool>>,
    ) -> Picture {
        let (shape, rows) = (case.shape(), around(row, ROWS, case.sequences[batch].q_len));
        let expected = |row, key| case.sees(batch, head, row, key);
        let differs = |key: &usize| observed.is_some_and(|observed| observed(row, *key) != Some(expected(row, *key)));
        let keys = around((0..shape.kv_len).find(differs).unwrap_or(case.span(batch, row).end), KEYS, shape.kv_len);
        let grid = |cell: &dyn Fn(usize, usize) -> char| {
            rows.clone().map(|row| keys.clone().map(|key| cell(row, key)).collect()).collect()
        };
        let columns = around(column, COLUMNS, shape.value_dim);
        let errors = |row: RowIndex| {
            let judged = promises.empty_rows == crate::case::EmptyRows::Zero
                || case.visible_keys(batch, head, row[2]).next().is_some();
            let ratios = judge::error_ratios(case, output, row, promises);
            ratios[columns.clone()]
                .iter()
                .map(|&ratio| if judged { ((ratio * 100.0).round() as f32 / 100.0).min(Picture::HOTTEST) } else { 0.0 })
                .collect()
        };
        Picture {
            case: case.to_string(),
            first_row: rows.start,
            first_key: keys.start,
            expected: grid(&|row, key| if expected(row, key) { '#' } else { '.' }),
            observed: observed.map_or(Vec::new(), |observed| {
                grid(&|row, key| match (expected(row, key), observed(row, key)) {
                    (true, Some(true)) => '#',
                    (false, Some(false)) => '.',
                    (true, Some(false)) => '-',
                    (false, Some(true)) => '+',
                    (_, None) => '?',
                })
            }),
            first_column: columns.start,
            errors: rows.clone().map(|row| errors([batch, head, row])).collect(),
        }
    }

    pub(super) fn of_readout(readout: &Readout, output: &Tensor, promises: Promises, focus: [usize; 4]) -> Picture {
        Picture::new(&readout.case, output, promises, focus, Some(&|row, key| readout.observed(row, key)))
    }

    /// Whether the two masks differ anywhere in the window.
    pub fn shows_difference(&self) -> bool {
        self.observed.iter().any(|row| row.contains(['-', '+']))
    }
}
