//! Puts the parts to work: the search loop and its budgets, duplicates, replays and shards.

mod condition;
mod crew;
pub mod differential;
mod grouping;
mod history;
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
mod start;
mod triage;
mod untested;

pub use history::{compare_with_previous, mark_what_was_tested, names_tested};
pub use investigate::{Findings, Investigated, investigate};
pub use merge::{latest_shards, merge, stale_shards};
pub use model::Model;
pub use narrowing::Narrowing;
pub use run::{Observer, Plan, run};
pub use settings::{Campaign, Overrides};
pub use start::Entrant;

/// Where findings are saved unless a folder is named.
pub const CORPUS: &str = "corpus/found";
