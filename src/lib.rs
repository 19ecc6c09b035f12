//! A differential fuzzer for attention kernels.
//!
//! `ARCHITECTURE.md` maps the modules, and `examples/rust_backend.rs` fuzzes a Rust function.

pub mod backend;
pub mod campaign;
pub mod capture;
pub mod case;
pub mod cli;
pub mod diagnose;
pub mod files;
pub mod generate;
pub mod interrupt;
pub mod judge;
pub mod oracle;
pub mod probe;
pub mod report;
pub mod reproducer;
pub mod shrink;
mod simd;
pub mod text;
