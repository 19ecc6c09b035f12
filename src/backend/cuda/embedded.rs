//! The built-in kernels' PTX, so that they run on a machine that has no NVRTC.
//!
//! Each file is named for the source that it came from, so a stale one is never used.
//! `cargo run --example embed_ptx` writes them.

use super::KernelFile;
use crate::case::Dtype;
use crate::files;
use include_dir::{Dir, include_dir};

static PTX: Dir = include_dir!("$CARGO_MANIFEST_DIR/kernels/ptx");

impl KernelFile {
    pub fn embedded_name(&self, dtype: Dtype) -> String {
        format!("{}.ptx.zst", files::digest([self.source(dtype).as_bytes()]))
    }

    pub fn embedded_ptx(&self, dtype: Dtype) -> Option<Vec<u8>> {
        zstd::decode_all(PTX.get_file(self.embedded_name(dtype))?.contents()).ok()
    }
}
