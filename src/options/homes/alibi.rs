//! A score falls by its head's slope for each column between the row and the key.

use super::addend::Addend;
use super::offset::refusal_if_misplaced;
use super::terms::*;

const PERCENT_WITH_ALIBI: usize = 20;
/// Slopes halve from head to head, as in the paper, but start over after this many so that every head has some.
const PERIOD: usize = 7;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::AlibiSlopes, Form::Tensor, &[])],
    draw: &[(Stage::Modifiers, choose), (Stage::Positions, fill)],
    regrow: Some(|_, _, case| {
        case.alibi_slopes = case.alibi_slopes.as_ref().map(|_| slopes(case, |head| 0.5 / (1 + head) as f32))
    }),
    validate: None,
    refusal: Some(|case, limits| refusal_if_misplaced(Feature::Alibi, case, limits)),
    restore: None,
    lower: None,
    complexity: None,
    simpler: &[],
    shown: |case| Feature::Alibi.shown(case),
    script: &[(Feature::Alibi, |_| "scores -= alibi_slopes * np.abs(position - key)".into())],
    rules: || {
        let signed = [Origin::OwnRow, Origin::FirstRow, Origin::FirstKey].map(AlibiRule::AlibiSigned);
        [Addend::Alibi.rules(), Rank::OfAnAddend.of(signed)].concat()
    },
};

pub const TENSOR: TensorDefinition = TensorDefinition {
    field: Field::Optional(|case| &case.alibi_slopes, |case| &mut case.alibi_slopes),
    axes: [Along::Nothing, Along::QHeads, Along::Nothing, Along::Nothing],
    broadcast: &[],
    holds: Holds::F32,
    placement: Placement::Whole,
    is_addend: true,
    ordinary_mean: None,
};

pub const ALIBI: FeatureDefinition = FeatureDefinition {
    phrase: "ALiBi",
    is_in: |case| case.alibi_slopes.is_some(),
    intake: Intake::Keyword(Keyword::AlibiSlopes),
    remove: Some(|case| case.alibi_slopes = None),
    roles: &[Counted, Essential, Turn(5), Blames(Cause::Alibi)],
};

fn choose(draw: &mut Draw, case: &mut Case) {
    case.alibi_slopes = (draw.knows_rows(case) && draw.wants(Feature::Alibi, PERCENT_WITH_ALIBI)).then(Tensor::default);
}

fn fill(draw: &mut Draw, case: &mut Case) {
    if Feature::Alibi.is_in(draw.outline) {
        let gain = draw.dice.pick(&[1.0, 1.0, 0.125, 2.0]);
        case.alibi_slopes = Some(slopes(case, |head| gain / (2 << head) as f32));
    }
}

fn slopes(case: &Case, slope: impl Fn(usize) -> f32) -> Tensor {
    Tensor::from_fn(Input::AlibiSlopes.full_dims(case.shape()), Dtype::F32, |index| slope(index[HEAD] % PERIOD))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AlibiRule {
    /// The slope times a distance that keeps its sign. In a plain causal softmax that does no harm.
    AlibiSigned(Origin),
}

/// The column that a distance is counted from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    OwnRow,
    FirstRow,
    FirstKey,
}

impl AlibiRule {
    pub fn entry(self) -> Entry {
        let (name, origin): (_, fn(Sequence, usize) -> i64) = match self {
            AlibiRule::AlibiSigned(Origin::OwnRow) => ("the row", |s, row| s.q_offset + row as i64),
            AlibiRule::AlibiSigned(Origin::FirstRow) => ("the first query", |s, _| s.q_offset),
            AlibiRule::AlibiSigned(Origin::FirstKey) => ("the first key", |s, _| s.kv_start as i64),
        };
        let sentence =
            format!("ALiBi uses the signed distance from {name}, and not minus the absolute distance from the row.");
        Entry::changing(Cause::Alibi, sentence, move |case| {
            let slopes = case.alibi_slopes.as_ref()?.values();
            let bias = Tensor::from_fn(case.shape().score_dims(), Dtype::F32, |index @ [b, head, row, key]| {
                let distance = key as i64 - origin(case.sequences[b], row);
                case.bias.as_ref().map_or(0.0, |bias| bias.broadcast_at(index)) + slopes[head] * distance as f32
            });
            Some(Case { bias: Some(bias), alibi_slopes: None, ..case.clone() })
        })
    }
}
