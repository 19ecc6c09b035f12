//! Latent attention: V is a view of the first columns of K.

use super::terms::*;
use LatentRule::*;
use itertools::Itertools;

pub const OPTION: Definition = Definition {
    keywords: &[],
    // The garbage is drawn in between.
    draw: &[(Stage::Positions, draw), (Stage::Addends, |draw, case| restore(case, draw.limits))],
    regrow: None,
    validate: Some(validate),
    refusal: Some(refusal),
    restore: Some(restore),
    lower: None,
    complexity: None,
    simpler: &[],
    shown: |case| Feature::SharedKv.shown(case),
    script: &[],
    rules: || Rank::OfScores.of([ValuesFromLastColumns, ScoresFromSharedColumns, ScoresFromOtherColumns]),
};

pub const SHARED: FeatureDefinition = FeatureDefinition {
    phrase: "a V that is a view of K",
    is_in: |case| case.shared_kv,
    intake: Intake::Follows(|limits| limits.shared_kv),
    remove: None,
    roles: &[],
};

fn is_view(case: &Case) -> bool {
    let Shape { head_dim, value_dim, .. } = case.shape();
    let mut rows = case.k.values().chunks(head_dim).zip(case.v.values().chunks(value_dim));
    rows.all(|(k, v)| k.starts_with(v))
}

/// V keeps the values that were designed for it, and Q gives way.
fn draw(draw: &mut Draw, case: &mut Case) {
    if !draw.limits.shared_kv {
        return;
    }
    restore(case, draw.limits);
    let (width, loudness) = (case.shape().value_dim, power_of_two(case.v.largest() / 2.0).max(1.0));
    case.q = case.q.rebuilt(case.q.dims(), |at| case.q.at(at) / if at[COLUMN] < width { loudness } else { 1.0 });
    while draw.limits.values.is_exceeded_by(case) || draw.limits.overflow(case).is_some() {
        case.q = case.q.map(|x| x / 2.0);
    }
}

fn validate(case: &Case) -> Result<()> {
    ensure!(!case.shared_kv || is_view(case), "with `shared_kv`, v must equal the first columns of k");
    Ok(())
}

fn refusal(case: &Case, limits: &Limits) -> Option<String> {
    let is_apart = || !is_view(case) || case.k_descale != case.v_descale;
    (limits.shared_kv && !case.shared_kv && is_apart()).then(|| "takes only a V that is a view of K".to_string())
}

/// Whoever has changed V has changed K too, and so the right answer. A valid case keeps its own.
fn restore(case: &mut Case, limits: &Limits) {
    case.shared_kv = limits.shared_kv;
    if !case.shared_kv {
        return;
    }
    if !is_view(case) {
        let width = case.shape().value_dim;
        case.k = case.k.rebuilt(case.k.dims(), |at| if at[COLUMN] < width { case.v.at(at) } else { case.k.at(at) });
    }
    case.v.storage = Storage::default();
    if let Some(Garbage::Finite { key, value }) = &mut case.garbage {
        *value = *key;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LatentRule {
    ValuesFromLastColumns,
    ScoresFromSharedColumns,
    ScoresFromOtherColumns,
}

impl LatentRule {
    pub fn entry(self) -> Entry {
        let sentence = match self {
            ValuesFromLastColumns => "V is read from the last columns of K, where it is the first ones.",
            ScoresFromSharedColumns => "The scores leave out the columns of K that V does not share.",
            ScoresFromOtherColumns => "The scores leave out the columns of K that V shares.",
        };
        Entry::changing(Cause::Layout, sentence, move |case| {
            let Shape { head_dim, value_dim, .. } = case.shape();
            let scoring = |is_shared: bool| {
                let value = |at: Dims| if (at[COLUMN] < value_dim) == is_shared { case.q.at(at) } else { 0.0 };
                Case { q: case.q.rebuilt(case.q.dims(), value), ..case.clone() }
            };
            (case.shared_kv && value_dim < head_dim).then(|| match self {
                ValuesFromLastColumns => {
                    Case { v: case.k.select(COLUMN, &(head_dim - value_dim..head_dim).collect_vec()), ..case.clone() }
                }
                ScoresFromSharedColumns => scoring(true),
                ScoresFromOtherColumns => scoring(false),
            })
        })
    }
}
