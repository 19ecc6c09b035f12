//! Q, K and V, and the features that follow from their dtypes, sizes and values.

use super::terms::*;
use itertools::Itertools;

/// Scores that stay below this count as ordinary.
pub const ORDINARY_SCORE: f64 = 1000.0;
const SPLIT: usize = 2048;
/// The most blocks that CUDA allows along a grid's second and third axes.
const GRID: usize = 65_535;

pub const Q: TensorDefinition = TensorDefinition {
    field: Field::Always(0),
    axes: [Along::Batch, Along::QHeads, Along::Queries, Along::HeadDim],
    broadcast: &[],
    holds: Holds::OutDtype,
    placement: Placement::Queries,
    is_addend: false,
    ordinary_mean: None,
};
pub const K: TensorDefinition = TensorDefinition {
    field: Field::Always(1),
    axes: [Along::Batch, Along::KvHeads, Along::Keys, Along::HeadDim],
    placement: Placement::Cache(Garbage::key),
    ..Q
};
pub const V: TensorDefinition = TensorDefinition {
    field: Field::Always(2),
    axes: [Along::Batch, Along::KvHeads, Along::Keys, Along::ValueDim],
    placement: Placement::Cache(Garbage::value),
    ..K
};

pub const F32: FeatureDefinition = dtype::<0>("f32");
pub const F16: FeatureDefinition = dtype::<1>("f16");
pub const BF16: FeatureDefinition = dtype::<2>("bf16");

const fn dtype<const INDEX: usize>(phrase: &'static str) -> FeatureDefinition {
    let intake = Intake::Follows(|limits| limits.dtypes.contains(&Dtype::ALL[INDEX]));
    let roles = &[TestedBy("dtypes")];
    FeatureDefinition { phrase, is_in: |case| case.out_dtype() == Dtype::ALL[INDEX], intake, remove: None, roles }
}

pub const SEQUENCES: FeatureDefinition = FeatureDefinition {
    phrase: "more than one sequence",
    is_in: |case| case.shape().batch > 1,
    intake: Intake::Follows(|limits| limits.batches.largest() > 1),
    remove: None,
    roles: &[KnownByCount, LeftByShrinking, TestedBy("batches")],
};
pub const ONE_QUERY: FeatureDefinition = FeatureDefinition {
    phrase: "one query",
    is_in: |case| case.shape().q_len == 1,
    intake: Intake::Follows(|limits| limits.feasible_q_lens().contains(1)),
    remove: Some(double_the_query),
    roles: &[Arranges, TestedBy("q_lens")],
};
pub const MORE_QUERIES_THAN_KEYS: FeatureDefinition = FeatureDefinition {
    phrase: "more queries than keys",
    is_in: |case| case.shape().q_len > case.shape().kv_len,
    intake: Intake::Follows(Limits::takes_more_queries_than_keys),
    remove: None,
    roles: &[Arranges, KnownByCount, EMPTIES],
};
pub const LONG_KEYS: FeatureDefinition = FeatureDefinition {
    phrase: "over 2048 keys",
    is_in: |case| case.shape().kv_len > SPLIT,
    intake: Intake::Follows(|limits| limits.kv_lens.largest() > SPLIT),
    remove: None,
    roles: &[KnownByCount, LeftByShrinking, TestedBy("kv_lens")],
};
pub const VALUE_DIM: FeatureDefinition = FeatureDefinition {
    phrase: "a V head size unlike Q's",
    is_in: |case| case.shape().value_dim != case.shape().head_dim,
    intake: Intake::Follows(|limits| {
        limits.value_dims.as_ref().is_some_and(|dims| dims.list(1).is_none() || *dims != limits.head_dims)
    }),
    remove: Some(widen_the_narrower_side),
    roles: &[Turn(8), TestedBy("value_dims"), RuledOutBy("same_value_dim=True")],
};
pub const MANY_BLOCKS: FeatureDefinition = FeatureDefinition {
    phrase: "over 65,535 sequences or heads",
    is_in: |case| case.shape().batch.max(case.shape().q_heads) > GRID,
    intake: Intake::Follows(|limits| limits.batches.largest().max(limits.q_heads.largest()) > GRID),
    remove: None,
    roles: &[LargeIndices, KnownByCount, LeftByShrinking, Refines(Feature::Batch), Refines(Feature::Heads)],
};
pub const EMPTY_ROWS: FeatureDefinition = FeatureDefinition {
    phrase: "a row that sees no key",
    is_in: |case| case.emptiness().any(|empty| empty),
    intake: Intake::Follows(|limits| {
        let may_have_no_key = (limits.kv_start || limits.may_end_early()) && limits.empty_sequences;
        limits.mask || may_have_no_key || Feature::NegativeOffset.is_offered_by(limits)
    }),
    remove: None,
    roles: &[],
};
pub const LARGE_SCORES: FeatureDefinition = FeatureDefinition {
    phrase: "very large scores",
    is_in: has_large_scores,
    intake: Intake::Follows(|limits| limits.values == Values::Any),
    remove: None,
    roles: &[KnownByCount, TestedBy("values")],
};
pub const PAST_F16: FeatureDefinition = FeatureDefinition {
    phrase: "products or sums past the range of f16",
    is_in: |case| case.out_dtype() == Dtype::F16 && case.overflow().is_some(),
    intake: Intake::Follows(|it| it.is_fused && it.dtypes.contains(&Dtype::F16)),
    remove: Some(bring_within_f16),
    roles: &[Refines(Feature::LargeScores), RuledOutBy("precision=\"default\"")],
};

/// With values that are only just small enough, so that little else changes.
fn bring_within_f16(case: &mut Case) {
    let halve = |tensor: &mut Tensor| *tensor = tensor.map(|x| x / 2.0);
    while f64::from(case.v.largest()) * case.shape().kv_len as f64 > Dtype::F16.ceiling() {
        halve(&mut case.v);
    }
    while case.overflow().is_some() && case.q.largest() > 0.0 {
        halve(&mut case.q);
    }
}

fn has_large_scores(case: &Case) -> bool {
    let crude = f64::from(case.q.largest() * case.k.largest()) * case.shape().head_dim as f64;
    crude * case.effective_scale().abs() > ORDINARY_SCORE
        && case.with(|case| case.garbage = None).reach().score > ORDINARY_SCORE
}

fn double_the_query(case: &mut Case) {
    let doubled = case.select(Along::Queries, &[0, 0]);
    *case = doubled.with_sequences(|s| (s.q_len, s.q_offset) = (2 * s.q_len, s.q_offset - 1));
}

/// Not the other way round, since the failure may need the width that it has.
fn widen_the_narrower_side(case: &mut Case) {
    let Shape { head_dim, value_dim, .. } = case.shape();
    if value_dim <= head_dim {
        *case = case.select(Along::ValueDim, &(0..head_dim).map(|column| column % value_dim).collect_vec());
        return;
    }
    let gain = if case.scale.is_none() { (value_dim as f32 / head_dim as f32).sqrt() } else { 1.0 };
    for (tensor, gain) in [(&mut case.q, gain), (&mut case.k, 1.0)] {
        let [batch, heads, rows, _] = tensor.dims();
        let value = |index: Dims| if index[COLUMN] < head_dim { gain * tensor.at(index) } else { 0.0 };
        *tensor = tensor.rebuilt([batch, heads, rows, value_dim], value);
    }
}
