//! Runs a launch: the grid's blocks, each block's warps, and each warp's lanes.

mod block;
mod context;
mod device;
mod origin;
mod schedule;
mod session;
mod warp;

pub(crate) use context::{Context, Handler, Operands, Outcome, Stop};
pub use device::{Device, Launch};
pub use origin::Origin;
pub use schedule::Schedule;
pub use session::{Report, Session};
