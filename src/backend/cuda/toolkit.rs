//! Finds NVRTC and CUDA's headers, in a toolkit or in a Python environment's wheels.

use crate::backend::python_command;
use anyhow::{Context, Result};
use itertools::Itertools;
use std::path::{Path, PathBuf};

const MISSING: &str = "this needs NVRTC, CUDA's compiler: run `pip install nvidia-cuda-nvrtc nvidia-cuda-runtime` \
                       (for the Python that --python names), or install the CUDA toolkit";

pub struct Toolkit {
    pub(super) nvrtc: PathBuf,
    /// NVRTC opens this by its bare name, which works only if it is loaded already.
    pub(super) builtins: Option<PathBuf>,
    pub(super) header_folders: Vec<PathBuf>,
}

impl Toolkit {
    pub fn find(python: &Path) -> Result<Toolkit> {
        let roots = wheels(python).into_iter().chain(toolkits()).collect_vec();
        let on_library_path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let in_roots =
            roots.iter().cartesian_product(["lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"]);
        let folders = std::env::split_paths(&on_library_path).filter(|folder| folder.is_absolute());
        let mut folders = folders.chain(in_roots.map(|(root, folder)| root.join(folder)));
        let (nvrtc, folder) = folders.find_map(|it| Some((library_in(&it, "libnvrtc.so.")?, it))).context(MISSING)?;
        // Before CUDA 13, the headers come in wheels apart from NVRTC's.
        let includes =
            folder.parent().into_iter().chain(roots.iter().map(PathBuf::as_path)).map(|root| root.join("include"));
        let has_headers =
            |folder: &PathBuf| ["cuda_fp16.h", "crt", "nv", "cccl"].iter().any(|name| folder.join(name).exists());
        let header_folders = includes.filter(has_headers).flat_map(|folder| [folder.join("cccl"), folder]);
        let header_folders = header_folders.filter(|folder| folder.is_dir()).unique().collect();
        Ok(Toolkit { nvrtc, builtins: library_in(&folder, "libnvrtc-builtins.so."), header_folders })
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).sorted()
}

fn library_in(folder: &Path, prefix: &str) -> Option<PathBuf> {
    entries(folder).filter(|it| it.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))).last()
}

/// The folder of each of NVIDIA's wheels. There are none without a Python.
fn wheels(python: &Path) -> Vec<PathBuf> {
    let output = python_command(python, "nvidia_wheels").ok().and_then(|mut command| command.output().ok());
    let printed = output.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&printed).lines().flat_map(|folder| entries(folder.as_ref())).collect()
}

fn toolkits() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let of_nvcc = which::which("nvcc").ok().and_then(|nvcc| Some(nvcc.canonicalize().ok()?.parent()?.parent()?.into()));
    let roots = named.chain(of_nvcc).chain(["/usr/local/cuda", "/opt/cuda", "/usr"].map(PathBuf::from));
    // Conda keeps its headers under `targets`.
    roots.flat_map(|root| entries(&root.join("targets")).chain([root])).collect()
}
