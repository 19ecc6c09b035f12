//! The virtual GPU inside another program's process.
//!
//! `python` is what `attnfuzz.virtual` calls. The other modules each stand in for one host of a compiled extension.
//! This library is loaded before PyTorch, so the extension's calls bind to those and not to the real ones.
#![allow(unsafe_code)]

mod cudart;
mod cute;
mod python;
mod session;
mod torch;
