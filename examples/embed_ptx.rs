//! Writes `kernels/ptx/` anew. Run it from the checkout after a change to a built-in kernel or to the header.

use attnfuzz::backend::cuda::{BUILT_IN, KernelFile, Target, Toolkit};
use std::path::Path;

fn main() -> anyhow::Result<()> {
    let (toolkit, folder) = (Toolkit::find(".venv/bin/python".as_ref())?, Path::new("kernels/ptx"));
    let mut compressed = Vec::new();
    for kernel in BUILT_IN {
        let file = KernelFile::built_in(kernel.name)?;
        for dtype in file.dtypes() {
            let ptx = toolkit.compile(&file, dtype, Target::Ptx(Default::default()))?;
            compressed.push((file.embedded_name(dtype), zstd::encode_all(ptx.as_slice(), 19)?));
        }
    }
    std::fs::remove_dir_all(folder)?;
    compressed.iter().try_for_each(|(name, bytes)| attnfuzz::files::write(&folder.join(name), bytes))
}
