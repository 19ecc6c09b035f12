//! Fuzzes a Rust function: `cargo run --release --example rust_backend`.

use attnfuzz::backend::RustFunction;
use attnfuzz::campaign::{self, Entrant, Plan};
use attnfuzz::case::{Align, Call, Declaration, Keyword, indices};
use attnfuzz::report::{Record, terminal};
use std::process::ExitCode;

fn attention(call: &Call, out: &mut [f32]) {
    let (shape, scale) = (call.shape, call.options.scale.unwrap_or(1.0) as f32);
    let [q, k, v] = [call.q(), call.k(), call.v()].map(|array| {
        let values = array.values();
        move |index| values[array.position(index)]
    });
    for [b, h, row, _] in indices([shape.batch, shape.q_heads, shape.q_len, 1]) {
        let keys = if call.options.causal { shape.kv_len.min(row + 1) } else { shape.kv_len };
        let score = |key| scale * (0..shape.head_dim).map(|d| q([b, h, row, d]) * k([b, h, key, d])).sum::<f32>();
        let scores: Vec<f32> = (0..keys).map(score).collect();
        let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let weights: Vec<f32> = scores.iter().map(|score| (score - top).exp()).collect();
        let total: f32 = weights.iter().sum();
        for c in 0..shape.value_dim {
            let sum: f32 = weights.iter().enumerate().map(|(key, weight)| weight * v([b, h, key, c])).sum();
            out[call.out().position([b, h, row, c])] = sum / total;
        }
    }
}

fn main() -> anyhow::Result<ExitCode> {
    let keywords = vec![Keyword::Scale, Keyword::Causal];
    let declaration = Declaration { keywords, align: Some(Align::TopLeft), ..Declaration::default() };
    let entrant = Entrant::own("my-attention", RustFunction::new(declaration, attention)?);
    let plan = Plan { cases: Some(500), time: None, ..Plan::new(campaign::CORPUS) };
    let record = campaign::run(vec![entrant], &plan, Record::new(), &|_| Ok(()));
    println!("{}", terminal::summary(&record));
    Ok(record.exit_status().into())
}
