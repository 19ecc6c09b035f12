fn main() -> std::process::ExitCode {
    attnfuzz::cli::main()
}
