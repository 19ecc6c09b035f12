//! Puts the parts to work: the search loop and its budgets, duplicates, replays and shards.

mod condition;
mod crew;
pub mod differential;
mod grouping;
mod investigate;
pub mod known;
mod lane;
mod merge;
mod model;
mod narrowing;
mod opening;
mod prepared;
pub mod replay;
mod run;
mod sampling;
mod search;
mod settings;
mod triage;

pub use investigate::{Findings, Investigated, investigate};
pub use merge::{compare_with_previous, merge};
pub use model::Model;
pub use narrowing::Narrowing;
pub use run::{Entrant, Observer, Plan, run};
pub use settings::{Campaign, Overrides};

/// Where findings are saved unless a folder is named.
pub const CORPUS: &str = "corpus/found";
