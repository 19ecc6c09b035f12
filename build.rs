//! Builds `vgpu/runtime` as a shared library for the binary to embed, since `cargo install` delivers only a binary.

use std::path::PathBuf;
use std::process::Command;

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn main() {
    // `include_dir!` does not notice a file that is added to an embedded folder.
    for watched in ["python/attnfuzz", "kernels/ptx", "vgpu/src", "vgpu/runtime", "vgpu/Cargo.toml"] {
        println!("cargo::rerun-if-changed={watched}");
    }
    // `.cargo/config.toml` names one folder for every profile, lint and fuzz target, so that it is built only once.
    let folder = PathBuf::from(std::env::var("ATTNFUZZ_RUNTIME_BUILD").unwrap_or_else(|_| variable("OUT_DIR")));
    let target = variable("TARGET");
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--release", "--package", "attnfuzz-vgpu-runtime", "--target", &target, "--target-dir"]);
    cargo.arg(&folder);
    // These hold the lints, the instrumentation or the profile of the outer build.
    let outer =
        ["CARGO_ENCODED_RUSTFLAGS", "RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER", "CARGO_BUILD_BUILD_DIR", "CARGO_PROFILE_"];
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| outer.iter().any(|outer| name.to_string_lossy().starts_with(outer)))
    {
        cargo.env_remove(name);
    }
    cargo.env("CARGO_PROFILE_RELEASE_STRIP", "true");
    assert!(cargo.status().expect("cargo can be run").success(), "vgpu/runtime did not build");
    let extension = if variable("CARGO_CFG_TARGET_OS") == "macos" { "dylib" } else { "so" };
    let library = folder.join(target).join(format!("release/libvgpu_runtime.{extension}"));
    std::fs::copy(library, PathBuf::from(variable("OUT_DIR")).join("runtime")).expect("the library was just built");
}
