//! A stride of 0, as `expand` gives: one KV head for all queries, one bias for all heads, or the dO of `out.sum()`.

use super::bias::show_a_key_to_each_row;
use super::terms::*;

const PERCENT_EXPANDED: usize = 14;

pub const OPTION: Definition = Definition {
    keywords: &[],
    draw: &[(Stage::Views, finish)],
    regrow: None,
    validate: Some(validate),
    refusal: None,
    restore: Some(restore),
    lower: None,
    complexity: Some(|case| Complexity::of_numbers(expanded_axes(case).map(|_| 1))),
    simpler: &[(Pass::Numbers, |case, _| {
        expanded_axes(case).map(|(input, axis)| without(case, input, axis)).collect()
    })],
    shown: |case| expanded_axes(case).map(|(input, axis)| format!("{input} expanded along {}", AXES[axis])).collect(),
    script: &[],
    rules: Vec::new,
};

const AXES: [&str; 4] = ["sequences", "heads", "rows", "columns"];

pub const EXPANDED: FeatureDefinition = FeatureDefinition {
    phrase: "a stride of 0",
    is_in: |case| expanded_axes(case).next().is_some(),
    intake: Intake::Follows(|it| it.strides != Strides::Contiguous && it.kv_dtypes.is_empty() && !it.shared_kv),
    remove: Some(|case| {
        *case = expanded_axes(case).fold(case.clone(), |case, (input, axis)| without(&case, input, axis))
    }),
    roles: &[Counted, Essential, Refines(Feature::Strided), Blames(Cause::Layout), RuledOutBy("contiguous=True")],
};

fn expanded_axes(case: &Case) -> impl Iterator<Item = (Input, usize)> {
    case.tensors()
        .flat_map(|(input, it)| (0..4).filter(|&axis| it.storage.expanded[axis]).map(move |axis| (input, axis)))
}

fn without(case: &Case, input: Input, axis: usize) -> Case {
    case.with_tensors(|own, tensor| {
        let mut tensor = Some(tensor.clone()).filter(|_| own == input)?;
        tensor.storage.expanded[axis] = false;
        Some(tensor)
    })
}

/// The storage of a bias or of dO. Those of Q, K and V are drawn with the shape.
pub fn choose(draw: &mut Draw) -> Storage {
    let axes = [[true; 4], [true, true, false, false], [false, true, true, false], [true, false, false, false]];
    let expanded = if Feature::Expanded.is_offered_by(draw.limits) && draw.dice.chance(PERCENT_EXPANDED) {
        draw.dice.pick(&axes)
    } else {
        [false; 4]
    };
    Storage { expanded, ..Storage::default() }
}

fn finish(draw: &mut Draw, case: &mut Case) {
    restore(case, draw.limits);
    // Rows that now share their bias may have lost the one key that it showed them.
    show_a_key_to_each_row(case, draw.limits.is_fused && case.d_out.is_none());
}

/// Whether memory can be shared along an axis: not where sequences are packed, paged, or filled with garbage apart.
fn can_expand(case: &Case, input: Input, axis: usize) -> bool {
    let is_dense = match input {
        Input::Q | Input::DOut => !case.layout.packed_q && !Feature::RaggedQueries.is_in(case),
        Input::K | Input::V => case.layout.kv == KvLayout::Dense && axis == BATCH && is_padded_alike(case),
        _ => axis != COLUMN,
    };
    let is_plain = matches!(input, Input::Q | Input::K | Input::V | Input::Bias | Input::DOut) && !case.is_coded(input);
    is_plain && !case.shared_kv && (is_dense || axis == HEAD)
}

fn is_padded_alike(case: &Case) -> bool {
    case.sequences.iter().all(|sequence| sequence.keys() == case.sequences[0].keys())
}

fn is_level(tensor: &Tensor, axis: usize) -> bool {
    tensor.values() == tensor.first_along(axis).values()
}

fn validate(case: &Case) -> Result<()> {
    for (input, axis) in expanded_axes(case) {
        let is_level = case.tensor(input).is_some_and(|tensor| is_level(tensor, axis));
        ensure!(is_level, "{input} is `expanded` along its {}, so its values must be the same along them", AXES[axis]);
    }
    Ok(())
}

/// Whoever has changed such a tensor gets its first position all along, and so another right answer.
fn restore(case: &mut Case, limits: &Limits) {
    if !Feature::Expanded.is_in(case) {
        return;
    }
    *case = case.with_tensors(|input, own| {
        let mut tensor = own.clone();
        for axis in (0..4).filter(|&axis| own.storage.expanded[axis]) {
            let is_taken =
                Feature::Expanded.is_offered_by(limits) && (axis != COLUMN || limits.strides == Strides::Any);
            if !(is_taken && own.dims()[axis] > 1 && own.storage.far.is_none() && can_expand(case, input, axis)) {
                tensor.storage.expanded[axis] = false;
            } else if !is_level(&tensor, axis) {
                tensor = tensor.first_along(axis);
            }
        }
        Some(tensor)
    });
}
