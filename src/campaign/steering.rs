//! Lets a kernel's coverage steer a seeded run: a case that took new branches is drawn again, with one part changed.
//!
//! Cases come in generations, and each is steered only by the generations before it, in the order of their positions.
//! So the cases do not depend on the number of threads or on the clock.

use super::lane::Space;
use crate::dice::{Dice, Stream, one_of};
use crate::generate::Streams;
use std::collections::HashSet;

const GENERATION: u64 = 256;
const PERCENT_STEERED: usize = 25;

/// A branch, and how often it was taken.
pub(super) type Edges = Vec<(u16, u8)>;

struct Favourite {
    position: u64,
    route: usize,
    streams: Streams,
}

#[derive(Default)]
pub(super) struct Steering {
    /// With the logarithm of their counts.
    seen: HashSet<(u16, u32)>,
    favourites: Vec<Favourite>,
}

impl Steering {
    /// No case from here on may be drawn until all before it have been noted.
    pub fn horizon(&self, done: u64) -> u64 {
        if done > 0 && self.seen.is_empty() { u64::MAX } else { (done / GENERATION + 1) * GENERATION }
    }

    pub fn note(&mut self, position: u64, route: usize, streams: Streams, edges: &Edges) {
        let before = self.seen.len();
        self.seen.extend(edges.iter().map(|&(edge, count)| (edge, count.max(1).ilog2())));
        if self.seen.len() > before {
            self.favourites.push(Favourite { position, route, streams });
        }
    }

    /// The streams of the case at `position`, which has this `number`, if it is one that is steered.
    pub fn streams(&self, space: &Space, seed: u64, position: u64, number: u64) -> Option<Streams> {
        let is_usable = |it: &&Favourite| it.route == space.index && it.position < position / GENERATION * GENERATION;
        let usable: Vec<_> = self.favourites.iter().filter(is_usable).collect();
        // Under a back end that compiles, new branches say only that another kernel has been built.
        if usable.is_empty() || space.route.search.compiles() {
            return None;
        }
        let bytes = Stream::Steering.bytes(seed, number);
        let dice = &mut Dice::new(&bytes);
        // The later a favourite came, the rarer its branches are.
        let old = usable[dice.between(0, usable.len() - 1).max(dice.between(0, usable.len() - 1))].streams;
        dice.chance(PERCENT_STEERED).then(|| {
            one_of!(dice,
                2 => Streams { options: number, ..old },
                2 => Streams { filling: number, ..old },
                1 => Streams { frame: number, ..old },
            )
        })
    }
}

#[test]
fn only_earlier_generations_steer() {
    let route = crate::limits::Declaration::default().route("main").unwrap();
    let (space, mut steering) = (Space { index: 0, route: route.into(), shared: false }, Steering::default());
    let [rare, usual] = [7, 8].map(|stream| Streams { frame: stream, options: stream, filling: stream });
    steering.note(3, 0, rare, &vec![(1, 1)]);
    steering.note(4, 0, usual, &vec![(1, 1)]);
    let steered =
        |from: u64| -> Vec<_> { (from..from + 200).filter_map(|at| steering.streams(&space, 0, at, at)).collect() };
    assert_eq!(steered(10), []);
    assert!(steered(GENERATION).len() > 20 && steered(GENERATION).iter().all(|it| it.frame == 7 || it.options == 7));
}
