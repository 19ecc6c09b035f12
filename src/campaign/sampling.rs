//! Chooses the rows of a large case that the search judges in full.
//!
//! An accelerator finishes such a case long before the oracle could. Faults sit
//! at edges, so those rows are taken, with some others; the rest are only scanned
//! for values that are not finite. Shrinking, `replay` and `check` judge every row.

use crate::case::{Case, mix};
use crate::limits::Search;
use itertools::Itertools;

const RANDOM_ROWS: u64 = 16;
/// In multiply-adds.
const LARGE_ON_A_GPU: usize = 1 << 25;
const LARGE: usize = 1 << 32;

/// `None` if the case is small enough to be judged whole. A gradient needs every row.
pub(super) fn chosen_rows(case: &Case, search: &Search) -> Option<Vec<usize>> {
    let shape = case.shape();
    if shape.work() < if search.accelerator { LARGE_ON_A_GPU } else { LARGE } || case.d_out.is_some() {
        return None;
    }
    let (rows, seed) = (shape.q_len as i64, case.q.recipe().map_or(0, |recipe| recipe.seed.into()));
    let random = (0..RANDOM_ROWS).map(|draw| (mix(mix(seed) + draw) % rows as u64) as i64);
    // Each edge is the first row on its far side.
    let tiles = [16, 32, 64, 128, 256].into_iter().flat_map(|tile| [tile, (rows - 1) / tile * tile]);
    let of_sequences = case.sequences.iter().unique().flat_map(|sequence| {
        let (start, end) = (sequence.kv_start as i64, sequence.kv_end as i64);
        let sides = [Some(0), case.window.left, case.window.right.map(|right| -right)].into_iter().flatten();
        let meetings = sides.flat_map(move |side| [start + side, start + side + 1, end + side]);
        let rows = meetings.filter(|_| case.is_positional()).map(|column| column - sequence.q_offset);
        rows.chain([sequence.q_len as i64])
    });
    let beside_edges = tiles.chain(of_sequences).chain([0]).flat_map(|edge| [edge - 1, edge]);
    let chosen = beside_edges.chain(random).filter(|row| (0..rows).contains(row)).map(|row| row as usize);
    Some(chosen.sorted().dedup().collect_vec()).filter(|chosen| 2 * chosen.len() < shape.q_len)
}

#[test]
fn the_rows_at_every_edge_of_a_large_case_are_chosen() {
    let ones = |rows| crate::case::Tensor::new([1, 1, rows, 16], Default::default(), vec![1.0; rows * 16]);
    let mut case = Case::plain(ones(3000), ones(3000), ones(3000));
    (case.window.left, case.sequences[0].kv_end) = (Some(700), 2000);
    let chosen = chosen_rows(&case, &Search { accelerator: true, ..Search::default() }).unwrap();
    assert!(chosen.len() < 100 && [0, 63, 64, 700, 701, 1999, 2699, 2700, 2999].iter().all(|row| chosen.contains(row)));
    assert_eq!(chosen_rows(&case, &Search::default()), None);
}
