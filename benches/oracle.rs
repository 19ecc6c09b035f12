//! Times the oracle and verdict on saved cases, for `benches/compare.py`. Prints the best of nine, in seconds.

use attnfuzz::case::Promises;
use attnfuzz::judge;
use attnfuzz::oracle::Reference;
use attnfuzz::reproducer::Reproducer;
use std::time::Instant;

// As in the command.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> anyhow::Result<()> {
    for path in std::env::args().skip(1).filter(|argument| !argument.starts_with("--")) {
        let case = Reproducer::load(path.as_ref())?.case;
        let output = Reference::new(&case).rounded(&case);
        let time = |_| {
            let start = Instant::now();
            let comparison = judge::compare(&case, &Reference::new(&case), &output, Promises::default());
            assert!(comparison.verdict.failure().is_none());
            start.elapsed().as_secs_f64()
        };
        println!("{}", (0..9).map(time).fold(f64::INFINITY, f64::min));
    }
    Ok(())
}
