fn main() {
    // `include_dir!` does not notice a file that is added to the embedded package.
    println!("cargo::rerun-if-changed=python/attnfuzz");
}
