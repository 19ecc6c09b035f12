//! The search: back ends take turns on the cores, and draw, run and judge cases until the budget is spent.

mod ahead;
mod failures;
mod lane;
mod opening;
mod pool;
mod prepared;
mod run;
mod sampling;
mod search;
mod slowness;
mod start;
mod steering;
mod tighter;
mod untested;

pub use run::{Observer, Plan, run};
pub use start::Entrant;

/// Where findings are saved unless a folder is named.
pub const CORPUS: &str = "corpus/found";
