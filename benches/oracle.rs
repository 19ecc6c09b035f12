//! Times the oracle and verdict on saved cases, or their gradients and bounds under `--gradients`,
//! for `benches/compare.py`. Prints the best of nine, in seconds.

use attnfuzz::case::Promises;
use attnfuzz::judge;
use attnfuzz::oracle::{Gradients, Precision, Reference};
use attnfuzz::reproducer::Reproducer;
use std::time::Instant;

// As in the command.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> anyhow::Result<()> {
    let of_gradients = std::env::args().any(|argument| argument == "--gradients");
    for path in std::env::args().skip(1).filter(|argument| !argument.starts_with("--")) {
        let case = Reproducer::load(path.as_ref())?.case;
        let output = Reference::new(&case).rounded(&case);
        let time = |_| {
            let start = Instant::now();
            if of_gradients {
                std::hint::black_box(Gradients::new(&case, &output, Precision::default()));
                return start.elapsed().as_secs_f64();
            }
            let comparison = judge::compare(&case, &Reference::new(&case), &output, Promises::default());
            assert!(comparison.verdict.failure().is_none());
            start.elapsed().as_secs_f64()
        };
        println!("{}", (0..9).map(time).fold(f64::INFINITY, f64::min));
    }
    Ok(())
}
