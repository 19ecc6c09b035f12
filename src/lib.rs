//! A differential fuzzer for attention kernels.
//!
//! `ARCHITECTURE.md` maps the modules, and `examples/rust_backend.rs` fuzzes a Rust function.

pub mod accuracy;
mod activity;
pub mod backend;
mod budget;
pub mod call;
pub mod campaign;
pub mod capture;
pub mod case;
pub mod cli;
pub mod diagnose;
pub mod dice;
pub mod files;
pub mod fuzz_target;
pub mod generate;
pub mod history;
pub mod interrupt;
pub mod judge;
pub mod limits;
pub mod options;
pub mod oracle;
pub mod probe;
pub mod replay;
pub mod report;
pub mod reproducer;
pub mod settings;
pub mod shrink;
mod simd;
pub mod text;
pub mod triage;
pub mod watch;
