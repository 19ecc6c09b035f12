//! The record of a run, and the forms that it is shown in.

mod finding;
mod folder;
pub mod html;
pub mod markdown;
pub mod plot;
mod record;
mod status;
mod tables;
pub mod terminal;

pub use finding::{Finding, Fixed, Status, Trigger};
pub use folder::Folder;
pub use record::{BackendRecord, Record, Reruns, Shard};
pub use status::{CLEAN, FINDINGS, INCOMPLETE};
