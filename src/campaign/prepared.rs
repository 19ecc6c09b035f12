//! Cases with their references, shared between back ends that have the same limits.

use super::lane::Space;
use super::sampling::chosen_rows;
use crate::case::Case;
use crate::generate::{self, Spread, Streams};
use crate::limits::Route;
use crate::oracle::Reference;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// How many tensor elements are kept for back ends that have yet to reach them: about 64 MiB.
const KEPT_ELEMENTS: usize = 1 << 23;

pub(super) struct Prepared {
    pub case: Case,
    pub streams: Streams,
    /// The rows that are judged in full, unless all are.
    pub chosen_rows: Option<Vec<usize>>,
    reference: OnceLock<Reference>,
}

impl Prepared {
    pub fn reference(&self) -> &Reference {
        self.reference.get_or_init(|| Reference::of_rows(&self.case, self.chosen_rows.clone()))
    }

    fn elements(&self) -> usize {
        self.case.tensors().map(|(_, tensor)| tensor.values().len()).sum::<usize>() + 256
    }
}

type Key = (Arc<Route>, u64, Streams);

#[derive(Default)]
struct Shelf {
    cases: HashMap<Key, Arc<Prepared>>,
    oldest_first: VecDeque<Key>,
    elements: usize,
}

pub(super) struct Cases {
    seed: u64,
    shelf: Mutex<Shelf>,
    spreads: Mutex<HashMap<Arc<Route>, Spread>>,
}

impl Cases {
    pub fn new(seed: u64) -> Cases {
        Cases { seed, shelf: Mutex::default(), spreads: Mutex::default() }
    }

    /// The case of a back end that has this number, and its route.
    pub fn at(&self, spaces: &[Space], number: u64) -> (usize, Arc<Prepared>) {
        self.steered(spaces, number, |_| None)
    }

    /// Likewise, but drawn from other streams where `steer` has some for its space.
    pub fn steered(
        &self,
        spaces: &[Space],
        number: u64,
        steer: impl Fn(&Space) -> Option<Streams>,
    ) -> (usize, Arc<Prepared>) {
        let space = &spaces[generate::turn(spaces.iter().map(|space| &*space.route), number)];
        let streams = steer(space).unwrap_or_else(|| {
            let mut spreads = self.spreads.lock().unwrap_or_else(PoisonError::into_inner);
            let turn = (number / spaces.len() as u64) as usize;
            spreads.entry(Arc::clone(&space.route)).or_default().streams(&space.route, self.seed, number, turn)
        });
        (space.index, self.get(&space.route, number, streams, space.shared))
    }

    /// A small case of the same route, for a back end that is too slow for the usual one.
    pub fn small(&self, spaces: &[Space], number: u64) -> Arc<Prepared> {
        let mut route = Route::clone(&spaces[generate::turn(spaces.iter().map(|space| &*space.route), number)].route);
        route.search.quick = true;
        let streams = Streams::of(&route.search, number);
        self.get(&Arc::new(route), number, streams, false)
    }

    /// A `shared` case is kept for a while, since another back end will ask for it.
    fn get(&self, route: &Arc<Route>, index: u64, streams: Streams, shared: bool) -> Arc<Prepared> {
        let draw = || {
            let case = generate::from_streams(route, self.seed, index, streams);
            Arc::new(Prepared {
                chosen_rows: chosen_rows(&case, &route.search),
                case,
                streams,
                reference: OnceLock::new(),
            })
        };
        if !shared {
            return draw();
        }
        let (key, shelf) =
            ((Arc::clone(route), index, streams), || self.shelf.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(prepared) = shelf().cases.get(&key) {
            return Arc::clone(prepared);
        }
        let prepared = draw();
        let mut shelf = shelf();
        if shelf.cases.insert(key.clone(), Arc::clone(&prepared)).is_none() {
            shelf.oldest_first.push_back(key);
            shelf.elements += prepared.elements();
        }
        while shelf.elements > KEPT_ELEMENTS {
            let oldest = shelf.oldest_first.pop_front().and_then(|key| shelf.cases.remove(&key));
            shelf.elements -= oldest.map_or(shelf.elements, |prepared| prepared.elements());
        }
        prepared
    }
}
