//! Sparse attention: each row is given a list of the only keys that it sees. The case holds those as its mask.

use super::terms::*;
use ListRule::*;

const PERCENT_LISTED: usize = 92;
const PERCENT_SHUFFLED: usize = 70;
const PERCENT_WITH_GAPS: usize = 35;
/// The lists of a large case hold about this many keys in all.
const MOST_ENTRIES: f32 = 65_536.0;
const MOST_SPARE: usize = 1 << 16;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::KvIndices, Form::Int32, &["topk_indices", "gather_kv_indices"])],
    draw: &[(Stage::Masks, draw)],
    regrow: None,
    validate: Some(validate),
    refusal: Some(refusal),
    restore: Some(|case, limits| case.kv_indices = case.kv_indices.filter(|_| limits.takes(Keyword::KvIndices))),
    lower: Some(lower),
    complexity: Some(complexity),
    simpler: &[(Pass::Switches, plainer)],
    shown: |case| Feature::KvIndices.shown(case),
    script: &[(Feature::KvIndices, |_| "visible &= mask > 0".into())],
    rules: || {
        let of_entries = [ListIgnored, NoKeyIsFirstKey, NoKeyIsLastKey, ListEndsAtNoKey, LastEntryLost];
        Rank::OfAnEdge.of(of_entries.into_iter().chain([ListOfFirstRow, ListOfFirstSequence]))
    },
};

pub const LIST: FeatureDefinition = FeatureDefinition {
    phrase: "an index list",
    is_in: |case| case.kv_indices.is_some(),
    intake: Intake::Follows(|limits| limits.takes(Keyword::KvIndices)),
    remove: Some(|case| (case.mask, case.kv_indices) = (None, None)),
    roles: &[Counted, Essential, Arranges, EMPTIES, Blames(Cause::IndexList)],
};

fn draw(draw: &mut Draw, case: &mut Case) {
    let dims = case.shape().mask_dims();
    let most = MOST_ENTRIES / count_elements(dims) as f32;
    if !draw.wants(Feature::KvIndices, if most < 1.0 { 100 } else { PERCENT_LISTED }) {
        return;
    }
    let dice = &mut *draw.dice;
    let density = most.min(dice.pick(&[0.5, 0.9, 0.2, 1.0]));
    let recipe = Recipe::new(Pattern::Blocks { size: dice.pick(&[1, 1, 1, 16]), density }, dice.seed());
    case.mask = Some(Tensor::from_recipe(dims, Dtype::F32, recipe));
    let (shuffled, gaps) = (dice.chance(PERCENT_SHUFFLED), dice.chance(PERCENT_WITH_GAPS));
    case.kv_indices = Some(Listing { shuffled, gaps, spare: dice.pick(&[0, 0, 1, 5, 64, 130]) });
}

fn validate(case: &Case) -> Result<()> {
    let Some(Listing { spare, .. }) = case.kv_indices else { return Ok(()) };
    ensure!(
        case.mask.as_ref().is_some_and(|it| it.dims()[HEAD] == 1),
        "`kv_indices` needs a mask that all heads share"
    );
    ensure!(spare <= MOST_SPARE, "a list may have {MOST_SPARE} spare entries, not {spare}");
    check_elements("`kv_indices`", [case.shape().batch, 1, case.shape().q_len, case.shape().kv_len + spare])
}

/// A back end that takes a mask can replay the case through that.
fn refusal(case: &Case, limits: &Limits) -> Option<String> {
    (case.kv_indices.is_some() && !limits.has_cells()).then(|| "does not take an index list".to_string())
}

fn lower(case: &Case, limits: &Limits, options: &mut Options) {
    if limits.takes(Keyword::KvIndices) {
        options.kv_indices = case.key_lists();
    }
}

fn complexity(case: &Case) -> Complexity {
    let Listing { shuffled, gaps, spare } = case.kv_indices.unwrap_or_default();
    Complexity { switches: usize::from(shuffled) + usize::from(gaps), numbers: spare as u64, values: 0 }
}

fn plainer(case: &Case, _: &Limits) -> Vec<Case> {
    let Some(own) = case.kv_indices else { return Vec::new() };
    let switched = [Listing { shuffled: false, ..own }, Listing { gaps: false, ..own }];
    let listings = switched.into_iter().chain(below(own.spare).map(|spare| Listing { spare, ..own }));
    listings.map(|listing| Case { kv_indices: Some(listing), ..case.clone() }).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ListRule {
    ListIgnored,
    NoKeyIsFirstKey,
    NoKeyIsLastKey,
    ListEndsAtNoKey,
    LastEntryLost,
    ListOfFirstRow,
    ListOfFirstSequence,
}

impl ListRule {
    pub fn entry(self) -> Entry {
        let sentence = match self {
            ListIgnored => "The index list is ignored: rows see keys that it does not name.",
            NoKeyIsFirstKey => "An index of -1 is read as key 0, where it should name no key.",
            NoKeyIsLastKey => "An index of -1 is read as the last key, where it should name no key.",
            ListEndsAtNoKey => "The index list is read only up to its first -1, and the keys after that are lost.",
            LastEntryLost => "The last entry of the index list is not read.",
            ListOfFirstRow => "Every row uses the first row's index list.",
            ListOfFirstSequence => "Every sequence uses the first one's index lists.",
        };
        Entry::changing(Cause::IndexList, sentence, move |case| {
            let is_small = count_elements(case.shape().score_dims()) < super::mask::MOST_CELLS;
            let lists = (case.kv_indices.is_some() && is_small).then(|| case.key_lists())?;
            let kv_len = case.shape().kv_len as i32;
            let or_else = |list: &[i32], key: i32| list.iter().map(|&own| if own < 0 { key } else { own }).collect();
            let used = |b: usize, row: usize| match (self, &lists[b][row]) {
                (ListIgnored, _) => (0..kv_len).collect(),
                (NoKeyIsFirstKey, own) => or_else(own, 0),
                (NoKeyIsLastKey, own) => or_else(own, kv_len - 1),
                (ListEndsAtNoKey, own) => own.iter().copied().take_while(|&key| key >= 0).collect(),
                (LastEntryLost, own) => own[..own.len() - 1].to_vec(),
                (ListOfFirstRow, _) => lists[b][0].clone(),
                (ListOfFirstSequence, _) => lists[0][row].clone(),
            };
            Some(with_lists(case, used))
        })
    }
}

/// A key that is named several times weighs that much more.
fn with_lists(case: &Case, list_of: impl Fn(usize, usize) -> Vec<i32>) -> Case {
    let (shape, mut counts) = (case.shape(), Vec::new());
    for [b, _, row, _] in indices([shape.batch, 1, shape.q_len, 1]) {
        let mut of_row = vec![0.0; shape.kv_len];
        list_of(b, row).into_iter().filter_map(|key| usize::try_from(key).ok()).for_each(|key| of_row[key] += 1.0);
        counts.extend(of_row);
    }
    let counts = Tensor::exact(shape.mask_dims(), Dtype::F32, counts);
    let added = |at| counts.broadcast_at(at).max(1.0).ln() + case.bias.as_ref().map_or(0.0, |it| it.broadcast_at(at));
    let bias = (counts.largest() > 1.0).then(|| Tensor::from_fn(shape.score_dims(), Dtype::F32, added));
    Case { mask: Some(counts.map(|count| count.min(1.0))), bias: bias.or(case.bias.clone()), ..case.clone() }
}
