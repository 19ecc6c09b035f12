//! Scores become `cap * tanh(score / cap)`.

use super::terms::*;
use crate::text::number;
use SoftcapRule::*;

const PERCENT_CAPPED: usize = 25;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::Softcap, Form::Plain, &["logits_soft_cap"])],
    draw: &[(Stage::Numbers, draw), (Stage::Favoured, favour)],
    regrow: None,
    validate: Some(validate),
    refusal: None,
    restore: None,
    lower: Some(|case, _, options| options.softcap = case.softcap),
    complexity: Some(|case| Complexity::of_values(case.softcap.map(|cap| cap as f32))),
    simpler: &[(Pass::Values, rounder)],
    shown: |case| Vec::from_iter(case.softcap.map(|cap| format!("softcap {cap}"))),
    script: &[(Feature::Softcap, |case| {
        format!("bent = np.tanh(scores / {0:?})\nscores = {0:?} * bent", cap_of(case))
    })],
    rules: || Rank::OfScores.of([SoftcapIgnored, SoftcapBeforeScale, SoftcapNotDivided, SoftcapNotMultiplied]),
};

pub const SOFTCAP: FeatureDefinition = FeatureDefinition {
    phrase: "a softcap",
    is_in: |case| case.softcap.is_some(),
    intake: Intake::Keyword(Keyword::Softcap),
    remove: Some(|case| case.softcap = None),
    roles: &[Counted, Essential, Mentioned, Turn(3), Blames(Cause::Softcap)],
};

pub const FITTED: ParameterDefinition = ParameterDefinition {
    cause: Cause::Softcap,
    is_set_in: SOFTCAP.is_in,
    may_be_unstated: true,
    fitting: Fitting::Softcap,
    sentence: |told| behaves("The softcap is misread", told_apart(cap_of(told.given), cap_of(told.changed))),
};

fn cap_of(case: &Case) -> f64 {
    case.softcap.unwrap_or(f64::INFINITY)
}

fn draw(draw: &mut Draw, case: &mut Case) {
    let caps = [1.0, 2.0, 5.0, 10.0, 20.0, 30.0, 50.0, 1.5];
    case.softcap = draw.wants(Feature::Softcap, PERCENT_CAPPED).then(|| draw.dice.pick(&caps));
}

fn favour(draw: &mut Draw, case: &mut Case) {
    let cap = draw.search.favoured.softcap.map(|bits| f32::from_bits(bits).into());
    case.softcap = cap.filter(|_| Feature::Softcap.is_offered_by(draw.limits));
}

fn validate(case: &Case) -> Result<()> {
    let cap = case.softcap.unwrap_or(1.0);
    ensure!(cap > 0.0 && (cap as f32).is_normal(), "softcap must be a positive f32, not {cap}");
    Ok(())
}

fn rounder(case: &Case, _: &Limits) -> Vec<Case> {
    let caps = case.softcap.into_iter().flat_map(round_numbers).filter(|&cap| cap > 0.0);
    caps.map(|cap| case.with(|case| case.softcap = Some(cap))).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SoftcapRule {
    SoftcapIgnored,
    SoftcapBeforeScale,
    SoftcapNotDivided,
    SoftcapNotMultiplied,
}

impl SoftcapRule {
    pub fn entry(self) -> Entry {
        const BEFORE: &str = "The softcap is applied before the scale, where it belongs after it.";
        const NOT_DIVIDED: &str = "The softcap computes cap * tanh(score), without dividing the score by the cap.";
        const NOT_MULTIPLIED: &str = "The softcap computes tanh(score / cap), without multiplying by the cap again.";
        match self {
            SoftcapIgnored => as_if("The softcap is ignored", |scale, _| Some((scale, None)))
                .quoting(|told| [number(cap_of(told.given)), "none".to_string()]),
            // scale * cap * tanh(qk / cap) is the usual form with a cap of |scale| * cap.
            SoftcapBeforeScale => as_if(BEFORE, |scale, cap| (scale != 0.0).then(|| (scale, Some(cap * scale.abs())))),
            SoftcapNotDivided => as_if(NOT_DIVIDED, |scale, cap| Some((scale * cap, Some(cap)))),
            SoftcapNotMultiplied => as_if(NOT_MULTIPLIED, |scale, cap| Some((scale / cap, Some(1.0)))),
        }
    }
}

/// `used` gives the scale and cap that have the same effect as the fault.
fn as_if(sentence: &str, used: impl Fn(f64, f64) -> Option<(f64, Option<f64>)> + 'static) -> Entry {
    Entry::changing(Cause::Softcap, sentence, move |case| {
        let (scale, softcap) = used(case.effective_scale(), case.softcap?)?;
        Some(Case { scale: Some(scale), softcap, ..case.clone() })
    })
}
