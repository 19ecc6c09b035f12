//! Names the declarations that would rule a failure out, for when it is a limit and not a fault.

use super::needs::Needs;
use super::{Diagnosis, Lab};
use crate::case::{Case, Dtype, Part, Shape};
use crate::dice::{Dice, Stream};
use crate::generate;
use crate::judge::FailedCase;
use crate::limits::{Align, Values};
use crate::options::{Cause, Feature, Role};
use anyhow::Result;
use itertools::Itertools;

pub(super) fn hints(lab: &mut Lab, shrunk: &FailedCase, needs: &Needs, found: &Diagnosis) -> Result<Vec<String>> {
    let Diagnosis { cause, rule, .. } = *found;
    let limits = lab.subject.limits().clone();
    // A back end that is told its offsets has no alignment to declare.
    let mut hints = Vec::from_iter(rule.and_then(|rule| rule.entry().declaration));
    hints.retain(|_| cause != Some(Cause::Offset) || limits.align != Align::Any);
    let spared = limits.dtypes.iter().filter(|dtype| !needs.dtypes.contains(dtype)).map(Dtype::to_string).collect_vec();
    hints.extend((!spared.is_empty()).then(|| format!("dtypes={spared:?}")));
    let roles = needs.features.iter().flat_map(|feature| feature.roles());
    hints
        .extend(roles.filter_map(|role| if let Role::RuledOutBy(hint) = role { Some(hint.to_string()) } else { None }));
    if needs.features.contains(&Feature::NonPositiveScale) {
        let only_zero =
            shrunk.case.scale == Some(0.0) && lab.fails(&shrunk.case.with(|case| case.scale = Some(-0.5)))?.is_none();
        hints.push(format!("scales=\"{}\"", if only_zero && lab.has_time() { "nonzero" } else { "positive" }));
    }
    let is_extreme = needs.ordinary == Some(false) && cause != Some(Cause::Precision) && shrunk.failure.worst.is_some();
    hints.extend((is_extreme && limits.values == Values::Any).then(|| "values=\"ordinary\"".to_string()));
    hints.extend(of_empty_rows(shrunk).filter(|_| cause == Some(Cause::EmptyRow)).map(String::from));
    if needs.ordinary == Some(true) && needs.features.is_empty() && matches!(cause, None | Some(Cause::Padding)) {
        hints.extend(round_sizes(lab, shrunk, needs.longest)?);
    }
    Ok(hints)
}

/// The least that would allow what an empty row gave. Nothing is offered for gradients, since no caller can mask those.
fn of_empty_rows(shrunk: &FailedCase) -> Option<&'static str> {
    let got = shrunk.output.as_ref()?.at(shrunk.failure.worst?.index);
    match shrunk.failure.symptom.part {
        Part::Out if got.is_finite() => Some("empty_rows=\"finite\""),
        Part::Out => Some("empty_rows=\"any\""),
        Part::Lse if got == f32::INFINITY => Some("empty_lse=\"inf\""),
        Part::Lse if got.is_nan() => Some("empty_lse=\"any\""),
        Part::Lse => Some("empty_lse=\"usual\""),
        Part::Dv | Part::Dq | Part::Dk => None,
    }
}

fn passes_at(lab: &mut Lab, shrunk: &Case, shapes: [Shape; 2]) -> Result<bool> {
    for (attempt, shape) in (0..4).cartesian_product(shapes) {
        let case = generate::regrown(&mut Dice::new(&Stream::RoundSizes.bytes(0, attempt)), shrunk, shape);
        match lab.subject.limits().admit_near(&generate::ordinary_values(&case, attempt as u32)) {
            Some(case) if lab.fails(&case)?.is_none() && lab.has_time() => {}
            _ => return Ok(false),
        }
    }
    Ok(true)
}

/// Whether the failure stays away from the head sizes and lengths that kernels like.
fn round_sizes(lab: &mut Lab, shrunk: &FailedCase, longest: Shape) -> Result<Option<String>> {
    let (old, mut passes) = (shrunk.case.shape(), |shapes| passes_at(lab, &shrunk.case, shapes));
    let with_round_heads = |shape: Shape| [64, 128].map(|size| Shape { head_dim: size, value_dim: size, ..shape });
    if passes(with_round_heads(old))? && passes(with_round_heads(longest))? {
        return Ok(Some("head_dims=[64, 128]".to_string()));
    }
    for multiple in [16, 32, 64, 128] {
        let with_round_lengths = |shape: Shape| {
            let [q_len, kv_len] = [shape.q_len, shape.kv_len].map(|length| length.next_multiple_of(multiple));
            [0, multiple].map(|more| Shape { q_len: q_len + more, kv_len: kv_len + more, ..shape })
        };
        // Just past the size where it starts, a fault may show too seldom for a few passes to mean much.
        if passes(with_round_lengths(old))? && passes(with_round_lengths(longest))? {
            return Ok(Some(format!("length_multiple={multiple}")));
        }
    }
    Ok(None)
}
