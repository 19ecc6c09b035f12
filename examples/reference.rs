//! Prints the oracle's answers for saved cases, one JSON object a line: `cargo run --example reference FILE...`.

use attnfuzz::case::{Part, Precision};
use attnfuzz::oracle::{Gradients, Reference};
use attnfuzz::reproducer::Reproducer;
use std::collections::BTreeMap;

fn main() -> anyhow::Result<()> {
    for path in std::env::args_os().skip(1) {
        let case = Reproducer::load(path.as_ref())?.case;
        let (reference, roundings) = (Reference::new(&case), Precision::Default.roundings_in(&case));
        let mut answers: BTreeMap<Part, Vec<f64>> = BTreeMap::from([
            (Part::Out, reference.rows(&case).flat_map(|row| reference.row(row)).copied().collect()),
            (Part::Lse, reference.rows(&case).map(|row| reference.lse(row, &roundings).0).collect()),
        ]);
        if let Some(d_out) = &case.d_out {
            let gradients = Gradients::new(&case, d_out, Precision::Default);
            answers.extend(Part::GRADIENTS.map(|part| (part, gradients.get(part).values.clone())));
        }
        println!("{}", serde_json::to_string(&answers)?);
    }
    Ok(())
}
