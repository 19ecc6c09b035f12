//! Chooses a run's first cases so that they cover the pairs and triples of options and sizes early.
//!
//! Chance alone meets a triple of rare options only after thousands of cases. So each of the first cases is the one,
//! among several candidates, that has the most triples which no case before it had.

use super::{Streams, outline};
use crate::case::Case;
use crate::limits::{Extent, Route};
use crate::options::{Feature, Role};
use itertools::Itertools;
use std::collections::HashSet;

const CHOSEN_CASES: usize = 400;
const CANDIDATES: u64 = 6;
/// Far past any case's own number.
const STREAMS_APART: u64 = 1 << 48;
/// The chosen cases would otherwise all be the largest, which have the most to cover.
const MOST_WORK: usize = 1 << 23;

/// The choices for one route and seed so far. Each depends only on those before it.
#[derive(Default)]
pub struct Spread {
    chosen: Vec<Streams>,
    covered: HashSet<[u16; 3]>,
}

/// What is known of a case before it has values: its options, its dtype, and a class for each size.
fn traits(outline: &Case) -> Vec<u16> {
    let is_known = |it: &Feature| it.roles().any(|role| matches!(role, Role::Turn(_))) || OTHERS.contains(it);
    const OTHERS: [Feature; 7] = {
        use Feature::*;
        [Scale, NonPositiveScale, Bias, Gradients, Chunk, MoreQueriesThanKeys, Expanded]
    };
    let features = Feature::all().filter(is_known).filter(|feature| feature.is_in(outline)).map(|it| it as u16);
    let class = |extent: Extent| {
        let size = extent.of(outline.shape());
        let edges: &[usize] = if extent.is_count() { &[1, 8] } else { &[1, 16, 64, 256, 1024] };
        256 + 8 * extent as u16 + edges.iter().filter(|&&edge| size > edge).count() as u16
    };
    features.chain([128 + outline.out_dtype() as u16]).chain(Extent::ALL.map(class)).collect()
}

impl Spread {
    /// For case `index`, which is this route's `turn`th. Every `turn` must go with the same `index` each time.
    pub fn streams(&mut self, route: &Route, seed: u64, index: u64, turn: usize) -> Streams {
        let own = Streams::of(&route.search, index);
        // A back end that compiles has too few variants to choose among, and those take turns with the options.
        if turn >= CHOSEN_CASES || route.search.compiles() || route.search.large_indices {
            return own;
        }
        while self.chosen.len() <= turn {
            let number = self.chosen.len() as u64;
            let candidate = |attempt: u64| {
                let stream = (1 + attempt) * STREAMS_APART + number;
                let streams = Streams { frame: stream, options: stream, filling: 0 };
                let case = outline(route, seed, 0, streams).case;
                let triples = traits(&case).into_iter().array_combinations().filter(|it| !self.covered.contains(it));
                (attempt == 0 || case.shape().work() <= MOST_WORK).then(|| (streams, triples.collect_vec()))
            };
            // Every other case is left to chance, so that plain ones come as early as they would.
            let candidates = (0..if number.is_multiple_of(2) { 1 } else { CANDIDATES }).rev().filter_map(candidate);
            let Some((streams, triples)) = candidates.max_by_key(|(_, triples)| triples.len()) else { return own };
            self.chosen.push(streams);
            self.covered.extend(triples);
        }
        Streams { filling: index, ..self.chosen[turn] }
    }
}

#[test]
fn the_chosen_cases_cover_more_triples_than_chance_does() {
    let declared = "keywords = ['scale', 'causal', 'q_offset', 'window', 'softcap', 'bias', 'sinks', 'alibi_slopes']";
    let route = toml::from_str::<crate::limits::Declaration>(declared).unwrap().route("main").unwrap();
    let covered = |streams: &mut dyn FnMut(u64) -> Streams| {
        let traits = (0..200).map(|index| traits(&outline(&route, 0, index, streams(index)).case));
        traits.flat_map(|traits| traits.into_iter().array_combinations::<3>()).unique().count()
    };
    let mut spread = Spread::default();
    let by_choice = covered(&mut |index| spread.streams(&route, 0, index, index as usize));
    let by_chance = covered(&mut |index| Streams::of(&route.search, index));
    assert!(100 * by_choice > 105 * by_chance, "{by_choice} and {by_chance}");
}
