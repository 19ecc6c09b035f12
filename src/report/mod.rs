//! The record of a run, and the forms that it is shown in.

mod folder;
mod record;
pub mod terminal;

pub use folder::Folder;
pub use record::{BackendRecord, Finding, Record, Shard, Status, Trigger};
