//! What a failing case is: an accepted fault, another sight of a finding, or a new one to shrink, diagnose and save.

mod accepted;
pub mod condition;
pub mod grouping;
mod investigate;
pub mod known;
mod stateful;

pub use accepted::{Accepted, Triage, owner_once_diagnosed, triage};
pub use investigate::{Findings, Investigated, SHRINK_TIME, investigate, investigate_beside};
pub use stateful::History;
