//! Lets a kernel's coverage steer a seeded run: a case that took new branches is drawn again, with one part changed.
//!
//! Only a seed's first cases steer, and each shard and each resumed run tries all of those for itself. So the later cases
//! depend on the seed and the kernel, and not on the threads, the clock or how the run is divided.

use super::lane::Space;
use super::prepared::Cases;
use crate::backend::{Backend, Outcome};
use crate::call::Call;
use crate::dice::{Dice, Stream, one_of};
use crate::generate::Streams;
use crate::interrupt;
use anyhow::Result;
use itertools::Itertools;
use std::collections::HashSet;

/// The cases before this one steer, and those from it on may be steered.
const FIRST_STEERED: u64 = 256;
const PERCENT_STEERED: usize = 25;
const MOST_WORK_OF_A_FAVOURITE: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Steering {
    is_due: bool,
    /// The routes and streams of the cases that took a branch first, or took it far more often.
    favourites: Vec<(usize, Streams)>,
}

impl Steering {
    /// For a back end that reports its branches. Under one that compiles, they would say only that it has done so.
    pub fn due() -> Steering {
        Steering { is_due: true, ..Steering::default() }
    }

    /// Whether [`Steering::scout`] must come before this case is drawn.
    pub fn holds_back(&self, number: u64) -> bool {
        self.is_due && number >= FIRST_STEERED
    }

    /// Runs the first cases for their branches alone.
    pub fn scout(backend: &mut dyn Backend, cases: &Cases, spaces: &[Space]) -> Result<Steering> {
        let (mut seen, mut favourites) = (HashSet::new(), Vec::new());
        for (route, prepared) in (0..FIRST_STEERED).map(|number| cases.at(spaces, number)) {
            if interrupt::requested() {
                return Ok(Steering::due());
            } else if prepared.case.shape().work() > MOST_WORK_OF_A_FAVOURITE {
                continue;
            }
            let call = Call::new(&prepared.case, &backend.description().routes[route].limits, route);
            if matches!(backend.run(&call)?, Outcome::Faulted { kind, .. } if kind.costs_a_worker()) {
                break;
            }
            let before = seen.len();
            let edges = backend.inside().into_iter().flat_map(|inside| &inside.edges);
            seen.extend(edges.map(|&(edge, count)| (edge, count.max(1).ilog2())));
            favourites.extend((seen.len() > before).then_some((route, prepared.streams)));
        }
        Ok(Steering { is_due: false, favourites })
    }

    /// The streams of the case with this number, if it is one that is steered.
    pub fn streams(&self, space: &Space, seed: u64, number: u64) -> Option<Streams> {
        let usable = self.favourites.iter().filter(|(route, _)| *route == space.index).collect_vec();
        if usable.is_empty() || number < FIRST_STEERED {
            return None;
        }
        let bytes = Stream::Steering.bytes(seed, number);
        let dice = &mut Dice::new(&bytes);
        // The later a favourite came, the rarer its branches are.
        let &(_, old) = usable[dice.between(0, usable.len() - 1).max(dice.between(0, usable.len() - 1))];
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
fn some_of_the_later_cases_keep_a_part_of_a_favourite() {
    let route = crate::limits::Declaration::default().route("main").unwrap();
    let space = Space { index: 0, route: route.into(), shared: false };
    let steering = Steering { is_due: false, favourites: vec![(0, Streams { frame: 7, options: 7, filling: 7 })] };
    let steered = |from: u64| (from..from + 200).filter_map(|at| steering.streams(&space, 0, at)).collect_vec();
    assert_eq!(steered(10), []);
    let later = steered(FIRST_STEERED);
    assert!((20..100).contains(&later.len()) && later.iter().all(|it| it.frame == 7 || it.options == 7));
}
