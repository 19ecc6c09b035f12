//! Names the declarations that would rule a failure out, for when it is a limit and not a fault.

use super::needs::Needs;
use super::{Cause, Lab, Rule, Seen};
use crate::case::{Align, Feature, LseBase, Part, Shape, Values};
use crate::generate::{self, Dice};
use anyhow::Result;
use itertools::Itertools;

/// `longest` is the shape of the longest failure that was seen.
pub(super) fn hints(
    lab: &mut Lab,
    shrunk: &Seen,
    longest: Shape,
    needs: &Needs,
    cause: Option<Cause>,
    rule: Option<Rule>,
) -> Result<Vec<String>> {
    let limits = lab.subject.limits().clone();
    let needed = |feature| needs.features.contains(&feature);
    let others = limits
        .dtypes
        .iter()
        .filter(|dtype| !needs.dtypes.contains(dtype))
        .map(|dtype| format!("\"{dtype}\""))
        .join(", ");
    let extreme = limits.values == Values::Any
        && needs.ordinary == Some(false)
        && cause != Some(Cause::Precision)
        && shrunk.failure.worst.is_some();
    let negative = shrunk.case.with(|case| case.scale = Some(-0.5));
    let only_zero = shrunk.case.scale == Some(0.0) && lab.fails(&negative)?.is_none();
    let declared = limits.align != Align::Any;
    let mut hints = [
        (!others.is_empty(), format!("dtypes=[{others}]")),
        (needed(Feature::Strided), "contiguous=True".to_string()),
        (needed(Feature::Gqa), "gqa=False".to_string()),
        (needed(Feature::ValueDim), "same_value_dim=True".to_string()),
        (needed(Feature::NonPositiveScale), format!("scales=\"{}\"", if only_zero { "nonzero" } else { "positive" })),
        (needed(Feature::NanPadding), "nan_padding=False".to_string()),
        (extreme, "values=\"ordinary\"".to_string()),
        (needed(Feature::HidingBias), "finite_bias=True".to_string()),
        (rule == Some(Rule::LseIn(LseBase::Two)), "lse=\"base-2\"".to_string()),
        (rule == Some(Rule::LseIn(LseBase::Natural)), "lse=\"natural\"".to_string()),
        (declared && rule == Some(Rule::OffsetTopLeft), "align=\"top-left\"".to_string()),
        (
            declared && matches!(rule, Some(Rule::OffsetBottomRight | Rule::OffsetFromBufferEnd)),
            "align=\"bottom-right\"".to_string(),
        ),
    ]
    .into_iter()
    .filter_map(|(applies, hint)| applies.then_some(hint))
    .collect_vec();
    hints.extend(of_empty_rows(shrunk).filter(|_| cause == Some(Cause::EmptyRow)).map(String::from));
    if let Some(Rule::Precision(precision)) = rule {
        hints.insert(0, format!("precision=\"{precision}\""));
    }
    if needs.ordinary == Some(true) && needs.features.is_empty() && matches!(cause, None | Some(Cause::Padding)) {
        hints.extend(round_sizes(lab, shrunk, longest)?);
    }
    Ok(hints)
}

/// The least that would allow what an empty row gave. Nothing is offered for gradients, since no caller can mask those.
fn of_empty_rows(shrunk: &Seen) -> Option<&'static str> {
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

/// Whether the failure stays away from the head sizes and lengths that kernels like.
fn round_sizes(lab: &mut Lab, shrunk: &Seen, longest: Shape) -> Result<Option<String>> {
    let (limits, old) = (lab.subject.limits().clone(), shrunk.case.shape());
    let mut passes = |shapes: [Shape; 2]| {
        for (attempt, shape) in (0..4).cartesian_product(shapes) {
            let case = generate::regrown(&mut Dice::new(&generate::stream(0, 5, attempt)), &shrunk.case, shape);
            let Some(case) = limits.admit_near(&generate::ordinary_values(&case, attempt as u32)) else {
                return Ok(false);
            };
            if !lab.has_time() || lab.fails(&case)?.is_some() {
                return Ok(false);
            }
        }
        anyhow::Ok(true)
    };
    let with_round_heads = |shape: Shape| [64, 128].map(|size| Shape { head_dim: size, value_dim: size, ..shape });
    if passes(with_round_heads(old))? && passes(with_round_heads(longest))? {
        return Ok(Some("head_dims=[64, 128]".to_string()));
    }
    for multiple in [16, 32, 64, 128] {
        let rounded = |extra: usize| Shape {
            q_len: old.q_len.next_multiple_of(multiple) + extra,
            kv_len: old.kv_len.next_multiple_of(multiple) + extra,
            ..old
        };
        if passes([rounded(0), rounded(multiple)])? {
            return Ok(Some(format!("length_multiple={multiple}")));
        }
    }
    Ok(None)
}
