//! A virtual NVIDIA GPU. It executes PTX on a CPU, checks every access, and repeats exactly.
//!
//! A [`Module`] is PTX text, from a compiler or out of a [`fatbin`]. A [`Kernel`] is one of its entries, compiled
//! to steps that each work on all 32 lanes of a warp. A [`Device`] holds the memory and runs launches.
//!
//! ```
//! use vgpu::{Arch, Device, Launch, Module};
//!
//! let ptx = ".version 8.0 .target sm_80 .address_size 64
//!     .entry answer(.param .u64 out) {
//!         .reg .b64 %rd<1>;
//!         ld.param.u64 %rd0, [out];
//!         st.global.u32 [%rd0], 42;
//!     }";
//! let mut kernel = Module::parse(ptx.into())?.kernel("answer")?;
//! let mut device = Device::new(Arch::Sm80);
//! let out = device.memory.allocate("out", vec![0; 4]);
//! device.launch(&mut kernel, Launch::new([1; 3], [1; 3], 0), &[&out.to_le_bytes()])?;
//! assert_eq!(device.memory.contents(out), Some(&[42, 0, 0, 0][..]));
//! # Ok::<(), vgpu::Error>(())
//! ```

mod arch;
mod compile;
mod coverage;
mod error;
pub mod fatbin;
mod instructions;
mod lanes;
mod memory;
mod ptx;
mod run;
mod vector;

pub use arch::Arch;
pub use compile::Kernel;
pub use coverage::{Coverage, EDGES, Lines};
pub use error::{Error, Fault, FaultKind, Result};
pub use lanes::Simd;
pub use memory::Memory;
pub use ptx::Module;
pub use run::{Device, Launch, Origin, Report, Schedule, Session};
