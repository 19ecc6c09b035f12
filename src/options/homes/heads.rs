//! Which KV head each query head reads. Their numbers are part of a case's shape, and are drawn and shrunk with it.

use super::terms::*;

pub const OPTION: Definition = Definition {
    keywords: &[],
    draw: &[],
    regrow: None,
    validate: None,
    refusal: None,
    restore: None,
    lower: None,
    complexity: None,
    simpler: &[],
    shown: show_shapes,
    script: &[],
    rules: || Rank::OfScores.of([HeadsRule::HeadsInterleaved, HeadsRule::HeadsAllFirst]),
};

pub const HEADS: FeatureDefinition = FeatureDefinition {
    phrase: "more than one head",
    is_in: |case| case.shape().q_heads > 1,
    intake: Intake::Follows(|limits| limits.q_heads.largest() > 1),
    remove: None,
    roles: &[KnownByCount, LeftByShrinking],
};
const OF_HEADS: Role = Refines(Feature::Heads);
pub const GQA: FeatureDefinition = FeatureDefinition {
    phrase: "grouped heads",
    is_in: |case| case.shape().group() > 1,
    intake: Intake::Follows(|limits| limits.groups.largest() > 1),
    remove: Some(|case| *case = case.ungrouped(|head| head / case.shape().group())),
    roles: &[
        Counted,
        Essential,
        Mentioned,
        OF_HEADS,
        Turn(2),
        TestedBy("gqa=True"),
        RuledOutBy("gqa=False"),
        Blames(Cause::Heads),
    ],
};

pub const FITTED: ParameterDefinition = ParameterDefinition {
    cause: Cause::Heads,
    is_set_in: |case| case.shape().kv_heads > 1,
    may_be_unstated: false,
    fitting: Fitting::Pairing,
    sentence: tell_the_pairing,
};

fn show_shapes(case: &Case) -> Vec<String> {
    let v = Feature::ValueDim.is_in(case).then(|| format!("v {:?}", case.v.dims()));
    [format!("{}, q {:?}, k {:?}", case.out_dtype(), case.q.dims(), case.k.dims())].into_iter().chain(v).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HeadsRule {
    HeadsInterleaved,
    HeadsAllFirst,
}

impl HeadsRule {
    pub fn entry(self) -> Entry {
        let (sentence, pairing): (_, fn(usize, usize) -> usize) = match self {
            HeadsRule::HeadsInterleaved => (
                "Query head h reads KV head h % kv_heads, where it should read h / (q_heads / kv_heads).",
                |head, kv_heads| head % kv_heads,
            ),
            HeadsRule::HeadsAllFirst => ("Every query head reads the first KV head.", |_, _| 0),
        };
        Entry::changing(Cause::Heads, sentence, move |case| {
            let kv_heads = case.shape().kv_heads;
            (kv_heads > 1 && Feature::Gqa.is_in(case)).then(|| case.ungrouped(|head| pairing(head, kv_heads)))
        })
    }
}

/// In the changed case, each query head has a copy of the KV head that it really read.
fn tell_the_pairing(told: &Told) -> String {
    const MOST_LISTED: usize = 16;
    let contents = |case: &Case| -> Vec<_> {
        let of_head = |head| [&case.k, &case.v].map(|tensor| tensor.select(HEAD, &[head]).checksum());
        (0..case.shape().kv_heads).map(of_head).collect()
    };
    let (Shape { q_heads, kv_heads, .. }, given) = (told.given.shape(), contents(told.given));
    let expected: Vec<_> = (0..q_heads).map(|head| head / (q_heads / kv_heads)).collect();
    let source = |(copy, &own)| [own].into_iter().chain(0..kv_heads).find(|&head| given[head] == copy).unwrap_or(own);
    let pairing: Vec<_> = contents(told.changed).into_iter().zip(&expected).map(source).collect();
    match (0..pairing.len()).find(|&head| pairing[head] != expected[head]).filter(|_| q_heads > MOST_LISTED) {
        Some(head) => format!(
            "Query heads read the wrong KV heads: of {q_heads} on {kv_heads}, head {head} is the first, and reads {} in place of {}.",
            pairing[head], expected[head]
        ),
        None => format!("Query heads read the wrong KV heads: {pairing:?} in place of {expected:?}."),
    }
}
