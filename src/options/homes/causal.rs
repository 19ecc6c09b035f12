//! A row sees no key after its own position.

use super::terms::*;
use super::window::{Edge, unmasked_tiles};
use CausalRule::*;

const PERCENT_CAUSAL: usize = 50;
const PERCENT_MIXED: usize = 70;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::Causal, Form::Plain, &["is_causal"]), (Keyword::CausalPerSequence, Form::Truths, &[])],
    draw: &[(Stage::Edges, draw), (Stage::Garbage, mix)],
    regrow: None,
    validate: None,
    refusal: Some(refusal),
    restore: None,
    lower: Some(lower),
    complexity: None,
    simpler: &[],
    shown: |case| [Feature::Causal, Feature::MixedCausality].map(|feature| feature.shown(case)).concat(),
    script: &[(Feature::Causal, script)],
    rules,
};

pub const CAUSAL: FeatureDefinition = FeatureDefinition {
    phrase: "causal masking",
    is_in: |case| case.causal,
    intake: Intake::Foldable(|limits| limits.causal != Causal::Never, |_, native| native.causal),
    remove: Some(|case| case.causal = false),
    roles: &[Counted, Essential, Arranges, Mentioned, EMPTIES, Turn(0), TestedBy("causal"), Blames(Cause::Causal)],
};

pub const MIXED: FeatureDefinition = FeatureDefinition {
    phrase: "causal and other sequences in one batch",
    is_in: |case| case.causal && case.sequences.iter().any(|sequence| sequence.bidirectional),
    intake: Intake::Keyword(Keyword::CausalPerSequence),
    remove: Some(|case| case.sequences.iter_mut().for_each(|sequence| sequence.bidirectional = false)),
    roles: &[Counted, Essential, Refines(Feature::Causal), Refines(Feature::Batch), Blames(Cause::Causal)],
};

fn mix(draw: &mut Draw, case: &mut Case) {
    let is_free = case.causal && draw.limits.causal == Causal::Optional && draw.limits.native(case).causal;
    if is_free && draw.wants(Feature::MixedCausality, PERCENT_MIXED) {
        case.sequences.iter_mut().for_each(|sequence| sequence.bidirectional = draw.dice.chance(50));
    }
}

/// Whether a sequence that is made after those of `like` is exempt. Any may be, or a rule about the first would fit all.
pub fn regrown(dice: &mut Dice, like: &Case) -> bool {
    Feature::MixedCausality.is_in(like) && dice.chance(50)
}

fn lower(case: &Case, limits: &Limits, options: &mut Options) {
    options.causal = case.causal && limits.native(case).causal;
    if limits.takes(Keyword::CausalPerSequence) {
        options.causal_per_sequence = case.sequences.iter().map(|s| options.causal && !s.bidirectional).collect();
    }
}

fn script(case: &Case) -> String {
    let exempt: Vec<_> = case.sequences.iter().map(|sequence| u8::from(sequence.bidirectional)).collect();
    match Feature::MixedCausality.is_in(case) {
        true => format!("visible &= (key <= position) | np.array({exempt:?}, bool)[:, None, None, None]"),
        false => "visible &= key <= position".to_string(),
    }
}

fn draw(draw: &mut Draw, case: &mut Case) {
    case.causal = draw.limits.causal == Causal::Always
        || (draw.can_place_rows(case) && draw.wants(Feature::Causal, PERCENT_CAUSAL));
}

fn refusal(case: &Case, limits: &Limits) -> Option<String> {
    let is_told = case.causal && limits.native(case).causal;
    match limits.causal {
        Causal::Always if !is_told => Some("takes only causal cases in its own alignment".to_string()),
        Causal::Optional if case.causal && !is_told && !limits.mask => Some("aligns causal rows another way".into()),
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CausalRule {
    CausalIgnored,
    CausalForced,
    CausalWithoutDiagonal,
    CausalSeesNextKey,
    CausalOfFirstSequence,
    CausalIfAnyIs,
    CausalIfAllAre,
}

fn rules() -> Vec<(Rank, Rule)> {
    let (usual, off_by_one) = (
        Rank::OfAlignment.of([CausalIfAllAre, CausalIfAnyIs, CausalIgnored]),
        Rank::OffByOne.of([CausalWithoutDiagonal]),
    );
    let rare = [
        Rank::Unusual.of([CausalSeesNextKey, CausalOfFirstSequence]),
        Rank::Rare.of([CausalForced]),
        unmasked_tiles(Edge::Diagonal),
    ];
    [usual, off_by_one, rare.concat()].concat()
}

impl CausalRule {
    pub fn entry(self) -> Entry {
        let (sentence, change): (_, fn(&Case) -> Option<Case>) = match self {
            CausalIgnored => ("Causality is ignored: rows see later keys.", |case| Some(with_causal(case, false))),
            CausalForced => ("Causal masking is applied though it was not asked for.", |c| Some(with_causal(c, true))),
            CausalWithoutDiagonal => {
                ("The causal mask leaves out the diagonal: a row does not see its own position.", |c| {
                    diagonal_at(c, -1)
                })
            }
            CausalSeesNextKey => {
                ("The causal mask is one key too wide: a row sees the position after its own.", |c| diagonal_at(c, 1))
            }
            CausalIfAnyIs => ("Every sequence is causal if one of them is.", |case| {
                Feature::MixedCausality.is_in(case).then(|| with_causal(case, true))
            }),
            CausalIfAllAre => ("No sequence is causal unless all of them are.", |case| {
                Feature::MixedCausality.is_in(case).then(|| with_causal(case, false))
            }),
            CausalOfFirstSequence => ("Every sequence uses the first one's causal flag.", |case| {
                Some(case.with_sequences(|sequence| sequence.bidirectional = case.sequences[0].bidirectional))
            }),
        };
        Entry::changing(Cause::Causal, sentence, change)
    }
}

pub fn with_causal(case: &Case, causal: bool) -> Case {
    Case { causal, ..case.with_sequences(|sequence| sequence.bidirectional = false) }
}

fn diagonal_at(case: &Case, right: i64) -> Option<Case> {
    let right = Some(case.window.right.map_or(right, |own| own.min(right)));
    case.causal.then(|| case.with(|case| (case.causal, case.window.right) = (false, right)))
}
