// Each case takes and frees buffers of a few hundred kilobytes, which glibc would hand back to the system every time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    attnfuzz::cli::main()
}
