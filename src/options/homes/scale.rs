//! The factor on every score.

use super::terms::*;
use crate::text::number;
use ScaleRule::*;
use std::f64::consts::{LN_2, LOG2_E};

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::Scale, Form::UnlessNone, &["softmax_scale", "sm_scale", "scaling"])],
    draw: &[(Stage::Numbers, draw), (Stage::Favoured, favour)],
    regrow: None,
    validate: Some(validate),
    refusal: Some(refusal),
    restore: None,
    lower: Some(|case, _, options| options.scale = Some(case.effective_scale())),
    complexity: Some(|case| Complexity {
        switches: case.scale.is_some().into(),
        ..Complexity::of_values(case.scale.map(|scale| scale as f32))
    }),
    simpler: &[(Pass::Switches, moved_into_q), (Pass::Values, rounder)],
    shown: |case| Vec::from_iter(case.scale.map(|scale| format!("scale {}", scale as f32))),
    script: &[],
    rules,
};

pub const SCALE: FeatureDefinition = FeatureDefinition {
    phrase: "a scale other than 1/sqrt(D)",
    is_in: |case| !case.has_default_scale(),
    intake: Intake::Follows(|limits| limits.scales != Scales::Default),
    remove: Some(|case| case.scale = None),
    roles: &[Essential, Mentioned, TestedBy("scale"), Blames(Cause::Scale)],
};
pub const NON_POSITIVE: FeatureDefinition = FeatureDefinition {
    phrase: "a scale of 0 or below",
    is_in: |case| case.effective_scale() <= 0.0,
    intake: Intake::Follows(|limits| limits.scales.allow(-1.0)),
    remove: Some(|case| match case.scale {
        Some(0.0) => case.scale = Some(0.5),
        scale => (case.scale, case.q) = (scale.map(f64::abs), case.q.map(|x| -x)),
    }),
    roles: &[Refines(Feature::Scale), Blames(Cause::Scale)],
};

pub const FITTED: ParameterDefinition = ParameterDefinition {
    cause: Cause::Scale,
    is_set_in: |_| true,
    may_be_unstated: true,
    fitting: Fitting::Scale,
    sentence: |told| behaves("The scale is misread", quoted(told)),
};

fn draw(draw: &mut Draw, case: &mut Case) {
    let dice = &mut *draw.dice;
    let scale = one_of!(dice,
        46 => None,
        16 => Some(1.0),
        26 => Some(arbitrary(dice)),
        4 => Some(0.0),
        8 => Some(-arbitrary(dice)),
    );
    case.scale = scale.filter(|&scale| draw.limits.scales.allow(scale));
}

/// Every value is exact in f32.
fn arbitrary(dice: &mut Dice) -> f64 {
    f64::from((16 + dice.between(0, 15)) as f32 / dice.pick(&[30.0, 15.0, 70.0, 200.0, 700.0]))
}

fn favour(draw: &mut Draw, case: &mut Case) {
    let scale = draw.search.favoured.scale.map(|bits| f32::from_bits(bits).into());
    case.scale = scale.filter(|&scale| draw.limits.scales.allow(scale));
}

fn validate(case: &Case) -> Result<()> {
    let scale = case.effective_scale();
    ensure!((scale as f32).is_finite(), "scale must be a finite f32, not {scale}");
    Ok(())
}

fn refusal(case: &Case, limits: &Limits) -> Option<String> {
    let scale = case.effective_scale();
    (!case.has_default_scale() && !limits.scales.allow(scale))
        .then(|| format!("does not take a scale of {}", scale as f32))
}

/// The same scores under the default scale.
fn moved_into_q(case: &Case, _: &Limits) -> Vec<Case> {
    let gain = (case.effective_scale() / case.default_scale()) as f32;
    Vec::from_iter(case.scale.map(|_| Case { scale: None, q: case.q.map(|x| x * gain), ..case.clone() }))
}

fn rounder(case: &Case, _: &Limits) -> Vec<Case> {
    case.scale.into_iter().flat_map(round_numbers).map(|scale| case.with(|case| case.scale = Some(scale))).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ScaleRule {
    ScaleIs(f64),
    ScaleDefault,
    ScaleUnsigned,
    ScaleTwice,
    ScaleOnTopOfDefault,
    ScaleInverted,
    ScaleOverHeadDim,
    ScaleOfValueDim,
    ScaleTimes(f64),
}

fn rules() -> Vec<(Rank, Rule)> {
    let replaced = [ScaleDefault, ScaleIs(1.0), ScaleUnsigned, ScaleTwice, ScaleOnTopOfDefault, ScaleInverted];
    let factors = [LN_2, LOG2_E, -1.0].map(ScaleTimes);
    Rank::OfScores.of(itertools::chain!(replaced, [ScaleOverHeadDim, ScaleOfValueDim], factors))
}

impl ScaleRule {
    pub fn entry(self) -> Entry {
        let of_value_dim = |_, case: &Case| 1.0 / (case.shape().value_dim as f64).sqrt();
        match self {
            ScaleIs(1.0) => replaced("The scores are not scaled", |_, _| 1.0),
            ScaleIs(constant) => replaced("The scale is replaced by a constant", move |_, _| constant),
            ScaleDefault => replaced("The scale is replaced by the default", |_, case| case.default_scale()),
            ScaleUnsigned => replaced("The scale loses its sign", |scale, _| scale.abs()),
            ScaleTwice => replaced("The scale is applied twice", |scale, _| scale * scale),
            ScaleOnTopOfDefault => replaced("The scale is applied on top of 1/sqrt(D)", |s, c| s * c.default_scale()),
            ScaleInverted => replaced("The scores are divided by the scale", |scale, _| 1.0 / scale),
            ScaleOverHeadDim => replaced("The scale is 1/D, without the square root", |_, c| c.default_scale().powi(2)),
            ScaleOfValueDim => replaced("The scale is taken from V's head size", of_value_dim),
            ScaleTimes(LN_2) => times("The scale lacks a factor of log2(e), as if exp2 stood for exp", LN_2),
            ScaleTimes(LOG2_E) => times("The scale has an extra factor of log2(e), as if exp stood for exp2", LOG2_E),
            ScaleTimes(factor) => times(&format!("The scale is {} times what it should be", number(factor)), factor),
        }
    }
}

fn replaced(what: &str, used: impl Fn(f64, &Case) -> f64 + 'static) -> Entry {
    let change = move |case: &Case| {
        let scale = used(case.effective_scale(), case);
        scale.is_finite().then(|| case.with(|case| case.scale = Some(scale)))
    };
    Entry::changing(Cause::Scale, what, change).quoting(quoted)
}

/// The factor may come before a softcap or, as a temperature, after it.
fn times(what: &str, factor: f64) -> Entry {
    let before = move |case: &Case| Some(Case { scale: Some(case.effective_scale() * factor), ..case.clone() });
    let after =
        move |case: &Case| Some(Case { softcap: Some(case.softcap? * factor.abs().max(1e-9)), ..before(case)? });
    Entry::new(Cause::Scale, what, Effect::Changes(vec![Box::new(before), Box::new(after)])).quoting(quoted)
}

fn quoted(told: &Told) -> [String; 2] {
    let [given, changed] = told_apart(told.given.effective_scale(), told.changed.effective_scale());
    [(told.given, given), (told.changed, changed)].map(|(case, value)| match case.shape().head_dim {
        head_dim @ 2.. if case.has_default_scale() => format!("1/sqrt({head_dim}) = {value}"),
        _ => value,
    })
}
