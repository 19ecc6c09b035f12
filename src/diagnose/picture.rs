//! A small window onto a failure, as data that the terminal and the HTML report both draw.

use crate::case::{Case, Dims, Part, ROW, RowIndex, Shape, Tensor};
use crate::judge::{self, Element};
use crate::limits::Promises;
use crate::oracle::Gradients;
use serde::{Deserialize, Serialize};
use std::ops::Range;

const ROWS: usize = 12;
const KEYS: usize = 32;
const COLUMNS: usize = 16;

/// Whether the back end's row sees a key, where that is known.
type Observed<'a> = Option<&'a dyn Fn(usize, usize) -> Option<bool>>;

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
    /// The tensor whose errors are drawn. Those of dK and dV have a row for each key, from `first_key` on.
    pub tensor: Part,
    pub first_column: usize,
    /// Error over bound for each row and output column, at most [`Picture::HOTTEST`].
    pub errors: Vec<Vec<f32>>,
}

fn around(centre: usize, most: usize, length: usize) -> Range<usize> {
    let start = centre.saturating_sub(most / 2).min(length.saturating_sub(most));
    start..length.min(start + most)
}

fn heat(ratio: f64) -> f32 {
    ((ratio * 100.0).round() as f32 / 100.0).min(Picture::HOTTEST)
}

impl Picture {
    /// Stands for any larger error, and for one that is not finite.
    pub const HOTTEST: f32 = 1e6;

    /// The masks of some rows and keys of one head, with no errors yet.
    fn of_masks(case: &Case, [batch, head, ..]: Dims, [rows, keys]: [Range<usize>; 2], observed: Observed) -> Picture {
        let expected = |row, key| case.sees(batch, head, row, key);
        let grid = |cell: &dyn Fn(usize, usize) -> char| {
            rows.clone().map(|row| keys.clone().map(|key| cell(row, key)).collect()).collect()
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
            ..Picture::default()
        }
    }

    /// Centred on the given element of the output.
    pub(super) fn new(case: &Case, output: &Tensor, promises: Promises, focus: Dims, observed: Observed) -> Picture {
        let [batch, head, row, column] = focus;
        let (shape, rows) = (case.shape(), around(row, ROWS, case.sequences[batch].q_len));
        let differs = |&key: &usize| observed.is_some_and(|it| it(row, key) != Some(case.sees(batch, head, row, key)));
        let keys = around((0..shape.kv_len).find(differs).unwrap_or(case.span(batch, row).end), KEYS, shape.kv_len);
        let columns = around(column, COLUMNS, shape.value_dim);
        let errors = |row: RowIndex| {
            let (judged, ratios) = (promises.covers(case, row), judge::error_ratios(case, output, row, promises));
            ratios[columns.clone()].iter().map(|&ratio| if judged { heat(ratio) } else { 0.0 }).collect()
        };
        Picture {
            first_column: columns.start,
            errors: rows.clone().map(|row| errors([batch, head, row])).collect(),
            ..Picture::of_masks(case, focus, [rows, keys], observed)
        }
    }

    /// For a wrong log-sum-exp or gradient.
    pub(super) fn of_part(case: &Case, got: &Tensor, promises: Promises, worst: Element) -> Picture {
        let (part, [batch, head, row, column]) = (worst.part, worst.index);
        let (focus, kv_len, of_keys) = (worst.focus(case), case.shape().kv_len, part.follows_keys());
        let queries = around(focus[ROW], ROWS, case.sequences[batch].q_len);
        let keys =
            if of_keys { around(row, ROWS, kv_len) } else { around(case.span(batch, focus[ROW]).end, KEYS, kv_len) };
        let rows = if of_keys { keys.clone() } else { queries.clone() };
        let picture = Picture::of_masks(case, focus, [queries, keys], None);
        let columns = around(column, COLUMNS, got.dims()[3]);
        let mut errors = vec![vec![0.0; columns.len()]; rows.len()];
        let mut draw = |(index @ [b, h, i, c], expected, bound): (Dims, f64, f64)| {
            let is_drawn = (b, h) == (batch, head) && rows.contains(&i) && columns.contains(&c);
            if is_drawn && f64::from(got.at(index)) != expected {
                errors[i - rows.start][c - columns.start] = heat((f64::from(got.at(index)) - expected).abs() / bound);
            }
        };
        if let Some(gradients) = Gradients::for_part(case, part, promises.arithmetic()) {
            judge::judged_gradient(case, part, &gradients, promises).for_each(draw);
        } else {
            let of_row = |i| {
                judge::lse_bound(case, [batch, head, i], got, promises)
                    .map(|(x, bound)| ([batch, head, i, 0], x, bound))
            };
            rows.clone().filter_map(of_row).for_each(&mut draw);
        }
        Picture { tensor: part, first_column: columns.start, errors, ..picture }
    }

    /// The least that shows a pattern.
    pub(super) fn shape_for(shape: Shape) -> Shape {
        Shape { q_len: shape.q_len.max(ROWS / 2), kv_len: shape.kv_len.max(ROWS), ..shape }
    }

    /// How much of the window a case fills.
    pub(super) fn area(shape: Shape) -> usize {
        shape.q_len.min(ROWS) * shape.kv_len.min(KEYS)
    }

    /// Whether the two masks differ anywhere in the window.
    pub fn shows_difference(&self) -> bool {
        self.observed.iter().any(|row| row.contains(['-', '+']))
    }
}
