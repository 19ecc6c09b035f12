//! The virtual GPU against NVIDIA's PTX manual, through its public interface.
//!
//! What each instruction should give is defined again here, in scalar code that shares nothing with the crate.

mod allocator;
mod approximate;
mod async_copy;
mod atomic;
mod barriers;
mod bits;
mod bounds;
mod compare;
mod control;
mod convert;
mod coverage;
mod fatbin;
mod float;
mod fragments;
mod harness;
mod integer;
mod lanewise;
mod launch;
mod load_store;
mod malformed;
mod mma;
mod number;
mod origin;
mod schedules;
mod unsupported;
mod warp;
mod warpgroup;
