fn main() {
    // CUDA extensions will not load without a library of this name. Once ours is loaded, they take it for that one.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
    }
}
