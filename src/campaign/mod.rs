//! Puts the parts to work: the search loop and its budgets, duplicates, replays and shards.

mod crew;
pub mod differential;
mod investigate;
mod lane;
mod narrowing;
mod prepared;
pub mod replay;
mod run;
mod triage;

pub use investigate::{Findings, Investigated, investigate};
pub use narrowing::Narrowing;
pub use run::{Entrant, Observer, Plan, run};

/// Where findings are saved unless a folder is named.
pub const CORPUS: &str = "corpus/found";
