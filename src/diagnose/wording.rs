//! The one plain sentence for each rule.

use super::rule::Modifier;
use super::{Observation, Parameter, Rule, fit};
use crate::case::{Case, LseBase, Part, Sequence};
use crate::judge::{Failure, Symptom};
use crate::oracle::Omission;
use crate::text::number;

/// `changed` is the problem that the back end solved when it was given the observed one.
pub(super) fn sentence(rule: &Rule, seen: &Observation, changed: &Case) -> String {
    let sentence = of_rule(rule, seen, changed);
    match seen.part {
        Part::Out => sentence,
        Part::Lse if matches!(rule, Rule::LseIn(_)) => sentence,
        Part::Lse => format!("In the log-sum-exp: {sentence}"),
        gradient => format!("In {}: {sentence}", gradient.phrase()),
    }
}

fn of_rule(rule: &Rule, seen: &Observation, changed: &Case) -> String {
    let name = |modifier: Modifier| ["The bias", "ALiBi's slope", "The sink"][modifier as usize];
    let given = &seen.case;
    let (before, after) = (given.sequences[seen.suspects[0][0]], changed.sequences[seen.suspects[0][0]]);
    let behaves = |what: &str, from: String, to: String| format!("{what}: {from} behaves as {to}.");
    let scale = |what: &str| {
        let [from, to] = told_apart(given.effective_scale(), changed.effective_scale());
        behaves(what, scale_name(given, from), scale_name(changed, to))
    };
    let window = |what: &str| behaves(what, given.window.to_string(), changed.window.to_string());
    let offset = |what: &str| behaves(what, format!("an offset of {}", before.q_offset), after.q_offset.to_string());
    let keys = |sequence: Sequence| format!("{}..{}", sequence.kv_start, sequence.kv_end);
    let padding = |what: &str| behaves(what, format!("the key range {}", keys(before)), keys(after));
    let cap = |case: &Case| case.softcap.unwrap_or(f64::INFINITY);
    match *rule {
        Rule::ScaleIs(1.0) => scale("The scores are not scaled"),
        Rule::ScaleIs(_) => scale("The scale is replaced by a constant"),
        Rule::ScaleDefault => scale("The scale is replaced by the default"),
        Rule::ScaleUnsigned => scale("The scale loses its sign"),
        Rule::ScaleTwice => scale("The scale is applied twice"),
        Rule::ScaleOnTopOfDefault => scale("The scale is applied on top of 1/sqrt(D)"),
        Rule::ScaleInverted => scale("The scores are divided by the scale"),
        Rule::ScaleOverHeadDim => scale("The scale is 1/D, without the square root"),
        Rule::ScaleOfValueDim => scale("The scale is taken from V's head size"),
        Rule::ScaleTimes(std::f64::consts::LN_2) => {
            scale("The scale lacks a factor of log2(e), as if exp2 stood for exp")
        }
        Rule::ScaleTimes(std::f64::consts::LOG2_E) => {
            scale("The scale has an extra factor of log2(e), as if exp stood for exp2")
        }
        Rule::ScaleTimes(factor) => scale(&format!("The scale is {} times what it should be", number(factor))),
        Rule::Fitted(Parameter::Scale) => scale("The scale is misread"),
        Rule::SoftcapIgnored => format!("The softcap is ignored: {} behaves as none.", number(cap(given))),
        Rule::SoftcapBeforeScale => "The softcap is applied before the scale, where it belongs after it.".to_string(),
        Rule::SoftcapNotDivided => {
            "The softcap computes cap * tanh(score), without dividing the score by the cap.".to_string()
        }
        Rule::SoftcapNotMultiplied => {
            "The softcap computes tanh(score / cap), without multiplying by the cap again.".to_string()
        }
        Rule::Fitted(Parameter::Softcap) => {
            let [from, to] = told_apart(cap(given), cap(changed));
            behaves("The softcap is misread", from, to)
        }
        Rule::WindowMoved { left, right } => window(match (left, right) {
            (-1, 0) => "The window leaves out its leftmost key",
            (0, -1) => "The window leaves out its rightmost key",
            (-1, -1) => "The window leaves out the key at each edge",
            (1, 0) => "The window takes one key too many on the left",
            (0, 1) => "The window takes one key too many on the right",
            _ => "The window takes one key too many on each side",
        }),
        Rule::WindowDropped { left: true, right: true } => window("The window is ignored"),
        Rule::WindowDropped { left: true, .. } => window("The window's left side is ignored"),
        Rule::WindowDropped { .. } => window("The window's right side is ignored"),
        Rule::WindowSwapped => window("The window's sides are swapped"),
        Rule::WindowWithoutOffset => format!(
            "The window ignores the query offset of {}, and is centred on the row's own index.",
            before.q_offset
        ),
        Rule::Fitted(Parameter::LeftWindow | Parameter::RightWindow) => window("The window is misread"),
        Rule::UnmaskedTile(edge, tile) => {
            let edge = ["window's left edge", "window's right edge", "causal diagonal"][edge as usize];
            format!("The tile of {tile} keys that holds the {edge} is not masked: a row sees all of that tile.")
        }
        Rule::CausalIgnored => "Causality is ignored: rows see later keys.".to_string(),
        Rule::CausalForced => "Causal masking is applied though it was not asked for.".to_string(),
        Rule::CausalWithoutDiagonal => {
            "The causal mask leaves out the diagonal: a row does not see its own position.".to_string()
        }
        Rule::CausalSeesNextKey => {
            "The causal mask is one key too wide: a row sees the position after its own.".to_string()
        }
        Rule::OffsetTopLeft => offset("Rows are aligned top-left"),
        Rule::OffsetBottomRight => offset("Rows are aligned bottom-right"),
        Rule::OffsetFromBufferEnd => offset("Rows are aligned to the end of the buffer, padding included"),
        Rule::OffsetMoved(_) => offset("The rows' positions are off by one"),
        Rule::OffsetOfFirst => offset("Every sequence uses the first one's offset"),
        Rule::OffsetClamped => offset("A negative offset is clamped"),
        Rule::OffsetNegated => offset("The offset has the wrong sign"),
        Rule::Fitted(Parameter::Offset) => offset("The offset is misread"),
        Rule::PaddingIgnored { start: true, end: false } => padding("Left padding gets weight"),
        Rule::PaddingIgnored { .. } if before.kv_start == 0 => padding("Unused slots past the last key get weight"),
        Rule::PaddingIgnored { .. } => padding("Padding gets weight"),
        Rule::UnusedSlotsSeen => "Unused cache slots get weight: a row sees every slot past the last key in use. \
            Mask them with a causal offset or a length for each sequence."
            .to_string(),
        Rule::PaddingMoved { .. } => padding("The edge of the padding is off by one"),
        Rule::PaddingOfFirst => padding("Every sequence uses the first one's padding"),
        Rule::PaddedToTile(0) => padding("The unused slots of the last page get weight"),
        Rule::PaddedToTile(tile) => padding(&format!("The padding that fills the last tile of {tile} gets weight")),
        Rule::Fitted(Parameter::KvStart | Parameter::KvEnd) => padding("The padding is misread"),
        Rule::Ignored(modifier) => format!("{} is ignored.", name(modifier)),
        Rule::Negated(modifier) => format!("{} has the wrong sign.", name(modifier)),
        Rule::Scaled(modifier) => format!("{} is multiplied by the scale, as if it came before it.", name(modifier)),
        Rule::WithoutLog2E(modifier) => {
            format!("{} lacks a factor of log2(e), as if exp2 stood for exp.", name(modifier))
        }
        Rule::OfFirstHead(modifier) => format!("{} of the first head is used for every head.", name(modifier)),
        Rule::AlibiSigned(origin) => format!(
            "ALiBi uses the signed distance from {}, and not minus the absolute distance from the row.",
            ["the row", "the first query", "the first key"][origin as usize]
        ),
        Rule::BiasOfFirstSequence => "Every sequence uses the first one's bias.".to_string(),
        Rule::LseIn(LseBase::Two) => "The log-sum-exp is in base 2, where the natural one is declared.".to_string(),
        Rule::LseIn(LseBase::Natural) => "The log-sum-exp is the natural one, where base 2 is declared.".to_string(),
        Rule::Omitted(Omission::Scale) => "The gradient is not multiplied by the scale.".to_string(),
        Rule::Omitted(Omission::SoftcapSlope) => "The softcap's derivative, 1 - tanh^2, is left out.".to_string(),
        Rule::Omitted(Omission::RowSum) => "rowsum(dO * O) is not subtracted from dO . V.".to_string(),
        Rule::Omitted(Omission::LaterHeads) => {
            "Only the first query head of each group counts, where all should be summed.".to_string()
        }
        Rule::Omitted(Omission::EarlierHeads) => {
            "Only the last query head of each group counts, where all should be summed.".to_string()
        }
        Rule::Gain(-1.0) => "Every value has the wrong sign.".to_string(),
        Rule::Gain(gain) => format!("Every value is {gain} times what it should be."),
        Rule::GradientScaledTwice => "The gradient is multiplied by the scale twice.".to_string(),
        Rule::HeadsAveraged => "The query heads of each group are averaged, where they should be summed.".to_string(),
        Rule::MaskIgnored => "The mask is ignored.".to_string(),
        Rule::MaskInverted => "The mask is inverted: True hides a key, where it should show it.".to_string(),
        Rule::MaskOfFirstSequence => "Every sequence uses the first one's mask.".to_string(),
        Rule::MaskOfFirstRow => "Every row uses the first row of the mask.".to_string(),
        Rule::MaskTransposed => "The mask is transposed.".to_string(),
        Rule::HeadsInterleaved => {
            "Query head h reads KV head h % kv_heads, where it should read h / (q_heads / kv_heads).".to_string()
        }
        Rule::HeadsAllFirst => "Every query head reads the first KV head.".to_string(),
        Rule::Fitted(Parameter::Heads) => {
            let shape = given.shape();
            let expected: Vec<_> = (0..shape.q_heads).map(|head| head / shape.group()).collect();
            let pairing = fit::head_pairing(seen).unwrap_or_default();
            match (0..pairing.len()).find(|&head| pairing[head] != head / shape.group()).filter(|_| shape.q_heads > 16)
            {
                Some(head) => format!(
                    "Query heads read the wrong KV heads: of {} on {}, head {head} is the first, and reads {} in place of {}.",
                    shape.q_heads, shape.kv_heads, pairing[head], expected[head]
                ),
                None => format!("Query heads read the wrong KV heads: {pairing:?} in place of {expected:?}."),
            }
        }
        Rule::Precision(precision) => format!(
            "The error is more than `{}` precision allows, but fits a back end that {} (`{precision}`).",
            seen.promises.precision,
            precision.meaning()
        ),
    }
}

/// With more digits where the usual four are the same.
fn told_apart(a: f64, b: f64) -> [String; 2] {
    [a, b].map(|x| if number(a) == number(b) { (x as f32).to_string() } else { number(x) })
}

fn scale_name(case: &Case, value: String) -> String {
    let head_dim = case.shape().head_dim;
    if case.has_default_scale() && head_dim > 1 { format!("1/sqrt({head_dim}) = {value}") } else { value }
}

/// Completes "the tensor is ...".
pub(super) fn wrongness(worst: Option<crate::judge::Element>) -> String {
    match worst {
        Some(worst) if worst.got.is_some() && worst.bound < 1e-30 => "not zero where it must be".to_string(),
        Some(worst) if worst.got.is_some() => format!("off by {} times its rounding bound", number(worst.ratio())),
        _ => "not finite".to_string(),
    }
}

/// Like [`wrongness`], for a capture, whose error may be too large though it is within its bound.
pub(super) fn of_failure(failure: &Failure) -> String {
    match failure.worst.filter(|_| failure.symptom.gist == Symptom::WITHIN_BOUND) {
        Some(worst) => format!(
            "within its worst-case bound, but off by {} times what rounding really gives",
            number((worst.ratio() * 10.0).round() / 10.0)
        ),
        None => wrongness(failure.worst),
    }
}
