//! A dense mask, into which a back end that takes one also gets whatever it has no keyword for.

use super::terms::*;
use MaskRule::*;

const PERCENT_MASKED: usize = 22;
/// One pattern for the whole batch, which a library may be given as a broadcast.
const PERCENT_SHARED: usize = 30;
const PERCENT_TREES: usize = 30;
const MOST_DRAFTS: usize = 72;
/// A rule that would need a larger mask is not tried.
pub const MOST_CELLS: f64 = (1 << 24) as f64;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::Mask, Form::Mask, &["attention_mask", "attn_mask"])],
    draw: &[(Stage::Masks, draw)],
    regrow: Some(regrow),
    validate: None,
    refusal: None,
    restore: None,
    lower: None,
    complexity: None,
    simpler: &[],
    shown: |case| Feature::Mask.shown(case),
    script: &[(Feature::Mask, |_| "visible &= mask > 0".into())],
    rules: || Rank::Last.of([MaskIgnored, MaskInverted, MaskOfFirstSequence, MaskOfFirstRow, MaskTransposed]),
};

pub const TENSOR: TensorDefinition = TensorDefinition {
    field: Field::Optional(|case| &case.mask, |case| &mut case.mask),
    axes: [Along::Batch, Along::QHeads, Along::Queries, Along::Keys],
    broadcast: &[HEAD],
    holds: Holds::Truths,
    placement: Placement::Folded,
    is_addend: false,
    ordinary_mean: None,
};

pub const MASK: FeatureDefinition = FeatureDefinition {
    phrase: "a mask",
    is_in: |case| case.mask.is_some() && case.kv_indices.is_none(),
    intake: Intake::Foldable(|_| false, |_, _| false),
    remove: Some(|case| case.mask = None),
    roles: &[Counted, Essential, Arranges, EMPTIES],
};

fn draw(draw: &mut Draw, case: &mut Case) {
    if draw.wants(Feature::Mask, PERCENT_MASKED) {
        let (dice, dims) = (&mut *draw.dice, case.shape().mask_dims());
        let (size, density) = (dice.pick(&[1, 1, 1, 2, 16, 64]), dice.pick(&[0.5, 0.9, 0.7, 0.15]));
        let mut recipe = Recipe::new(Pattern::Blocks { size, density }, dice.seed());
        recipe.shared_rows = if dice.chance(PERCENT_SHARED) { dims[ROW] } else { 0 };
        let could_be_drafts = (2..=MOST_DRAFTS.min(dims[COLUMN])).contains(&dims[ROW]);
        let is_tree = could_be_drafts && dice.chance(PERCENT_TREES);
        case.mask = Some(if is_tree { tree(dice, case) } else { Tensor::from_recipe(dims, Dtype::F32, recipe) });
    }
}

/// As speculative decoding verifies its drafts: the queries are each sequence's last tokens, and each sees all earlier
/// tokens, itself and its ancestors among the drafts.
fn tree(dice: &mut Dice, case: &Case) -> Tensor {
    let (seed, reach) = (u64::from(dice.seed()), dice.pick(&[4, 2, MOST_DRAFTS]));
    Tensor::from_fn(case.shape().mask_dims(), Dtype::F32, |[b, _, row, key]| {
        let parent = |&node: &usize| {
            let back = 1 + mix(mix(seed + b as u64) ^ node as u64) as usize % reach.min(node.max(1));
            node.checked_sub(back)
        };
        let Sequence { kv_end, q_len, .. } = case.sequences[b];
        let draft = (key + q_len).checked_sub(kv_end);
        f32::from(draft.is_none_or(|draft| std::iter::successors(Some(row), parent).any(|node| node == draft)))
    })
}

fn regrow(dice: &mut Dice, like: &Case, case: &mut Case) {
    let blocks = Recipe::new(Pattern::Blocks { size: 1, density: 0.6 }, dice.seed());
    case.mask = like.mask.as_ref().map(|_| Tensor::from_recipe(case.shape().mask_dims(), Dtype::F32, blocks));
}

/// With only the keys that `shown(batch, row, key)` leaves as well. `None` if such a mask would be too large.
pub fn masked(case: &Case, shown: impl Fn(usize, usize, usize) -> bool) -> Option<Case> {
    let dims = case.mask.as_ref().map_or(case.shape().mask_dims(), Tensor::dims);
    let both = |[b, h, i, j]: Dims| f32::from(shown(b, i, j) && case.mask_row(b, h, i).is_none_or(|it| it[j] != 0.0));
    (count_elements(dims) < MOST_CELLS)
        .then(|| Case { mask: Some(Tensor::from_fn(dims, Dtype::F32, both)), ..case.clone() })
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MaskRule {
    MaskIgnored,
    MaskInverted,
    MaskOfFirstSequence,
    MaskOfFirstRow,
    MaskTransposed,
}

impl MaskRule {
    pub fn entry(self) -> Entry {
        let (sentence, used): (_, fn(&Tensor) -> Option<Tensor>) = match self {
            MaskIgnored => ("The mask is ignored.", |_| None),
            MaskInverted => ("The mask is inverted: True hides a key, where it should show it.", |mask| {
                Some(mask.map(|shown| f32::from(shown == 0.0)))
            }),
            MaskOfFirstSequence => ("Every sequence uses the first one's mask.", |mask| Some(mask.first_along(BATCH))),
            MaskOfFirstRow => ("Every row uses the first row of the mask.", |mask| Some(mask.first_along(ROW))),
            MaskTransposed => ("The mask is transposed.", |mask| match mask.dims() {
                dims if dims[ROW] == dims[COLUMN] => Some(mask.rebuilt(dims, |[b, h, i, j]| mask.at([b, h, j, i]))),
                _ => Some(mask.clone()),
            }),
        };
        let change = move |case: &Case| {
            let mask = case.mask.as_ref().filter(|_| Feature::Mask.is_in(case))?;
            Some(Case { mask: used(mask), ..case.clone() })
        };
        Entry::changing(Cause::Mask, sentence, change)
    }
}
