//! Attention as its definition reads, sharing nothing with the oracle but the case.

use attnfuzz::case::{Case, Tensor};

/// One input element moved by a small step, in float64: which input, where, and by how much.
pub type Nudge = Option<(usize, [usize; 4], f64)>;

/// A row's output and natural log-sum-exp; `None` if it sees no key.
pub fn row(case: &Case, [b, h, i]: [usize; 3], nudge: Nudge) -> Option<(Vec<f64>, f64)> {
    let (shape, sequence) = (case.shape(), case.sequences[b]);
    let at = |input: usize, index: [usize; 4]| {
        let moved =
            nudge.filter(|&(nudged, place, _)| (nudged, place) == (input, index)).map_or(0.0, |(.., step)| step);
        f64::from(case.inputs()[input].at(index)) + moved
    };
    let broadcast = |tensor: &Option<Tensor>, index: [usize; 4]| {
        tensor.as_ref().map(|tensor| f64::from(tensor.at([0, 1, 2, 3].map(|axis| index[axis] % tensor.dims()[axis]))))
    };
    let (kv_head, position) = (h * shape.kv_heads / shape.q_heads, i as i64 + sequence.q_offset);
    let mut scores = Vec::new();
    for j in sequence.kv_start..sequence.kv_end {
        let (behind, index) = (position - j as i64, [b, h, i, j]);
        let dot: f64 = (0..shape.head_dim).map(|d| at(0, [b, h, i, d]) * at(1, [b, kv_head, j, d])).sum();
        let scaled = dot * case.scale.unwrap_or((shape.head_dim as f64).powf(-0.5));
        let score = case.softcap.map_or(scaled, |cap| cap * (scaled / cap).tanh())
            + broadcast(&case.bias, index).unwrap_or(0.0)
            - broadcast(&case.alibi_slopes, index).unwrap_or(0.0) * behind.abs() as f64;
        let in_a_span = case
            .spans
            .get(b)
            .into_iter()
            .flatten()
            .any(|&[first, last]| [position, j as i64].iter().all(|at| (first.into()..=last.into()).contains(at)));
        let too_far = (case.causal && !sequence.bidirectional && behind < 0)
            || case.window.left.is_some_and(|left| behind > left)
            || case.window.right.is_some_and(|right| -behind > right)
            || case.chunk.is_some_and(|size| position < 0 || position as usize / size != j / size);
        let hidden = (too_far && !in_a_span) || broadcast(&case.mask, index) == Some(0.0);
        scores.extend((!hidden && score.is_finite()).then_some((j, score)));
    }
    scores.first()?;
    let all = || scores.iter().map(|&(_, score)| score).chain(broadcast(&case.sinks, [b, h, i, 0]));
    let top = all().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = all().map(|score| (score - top).exp()).sum();
    let weights: Vec<_> = scores.iter().map(|&(j, score)| (j, (score - top).exp() / total)).collect();
    let column = |c| weights.iter().map(|&(j, weight)| weight * at(2, [b, kv_head, j, c])).sum();
    Some(((0..shape.value_dim).map(column).collect(), top + total.ln()))
}
