//! Compiles on spare cores what the search will soon need.
//!
//! A further worker runs the cases of later epochs, whose kernels Triton then has in its cache on disk. Nothing that it
//! returns is judged, so the run's cases and findings are the same with it and without.

use super::Plan;
use super::lane::Space;
use crate::backend::Backend;
use crate::call::Call;
use crate::generate;
use anyhow::Result;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

/// Each holds its own copy of the libraries in memory.
pub(super) const MOST_HELPERS: usize = 6;

pub(super) type Start = Box<dyn FnOnce() -> Result<Box<dyn Backend>> + Send>;

/// The search's position, for the helpers. They stop when it is dropped.
pub(super) struct Ahead(Arc<AtomicU64>);

impl Ahead {
    /// The search and the helpers take the epochs in turn.
    pub fn start(helpers: Vec<Start>, spaces: &[Space], plan: &Plan, position: u64) -> Ahead {
        let (reached, turns) = (Arc::new(AtomicU64::new(position)), helpers.len() as u64 + 1);
        let current = generate::epoch(plan.case_number(position));
        for (turn, start) in (1..).zip(helpers) {
            let (spaces, plan, reached) = (spaces.to_vec(), plan.clone(), Arc::downgrade(&reached));
            let is_own = move |epoch: u64| (epoch - current) % turns == turn;
            // It is not waited for, since a compile cannot be cut short. Its failure costs only speed.
            std::thread::spawn(move || help(start, &spaces, &plan, position, &reached, is_own));
        }
        Ahead(reached)
    }

    pub fn follow(&self, position: u64) {
        self.0.store(position, Ordering::Relaxed);
    }
}

fn help(
    start: Start,
    spaces: &[Space],
    plan: &Plan,
    first: u64,
    reached: &Weak<AtomicU64>,
    is_own: impl Fn(u64) -> bool,
) -> Result<()> {
    let mut backend = start()?;
    for position in (first..).take_while(|&position| plan.has_case_at(position)) {
        let Some(search) = reached.upgrade().map(|reached| reached.load(Ordering::Relaxed)) else { break };
        let number = plan.case_number(position);
        if position > search && is_own(generate::epoch(number)) {
            let space = &spaces[generate::turn(spaces.iter().map(|space| &*space.route), number)];
            let case = generate::seeded(&space.route, plan.seed, number);
            backend.run(&Call::new(&case, &backend.description().routes[space.index].limits, space.index))?;
        }
    }
    Ok(())
}
