fn main() {
    // The emulated kernels are loaded at run time, and report their coverage to libFuzzer's functions in this binary.
    println!("cargo::rustc-link-arg-bins=-rdynamic");
}
