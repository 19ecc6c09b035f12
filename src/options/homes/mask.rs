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
    rules: || {
        let of_another =
            [MaskOfFirstSequence, MaskOfLastSequence, MaskOfNextSequence, MaskOfPreviousSequence, MaskByHead];
        Rank::Last.of(itertools::chain!([MaskIgnored, MaskInverted], of_another, [MaskOfFirstRow, MaskTransposed]))
    },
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
    roles: &[Counted, Essential, Arranges, EMPTIES, Blames(Cause::Mask)],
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
    MaskOfLastSequence,
    MaskOfNextSequence,
    MaskOfPreviousSequence,
    MaskByHead,
}

impl MaskRule {
    pub fn entry(self) -> Entry {
        const BY_HEAD: &str =
            "Heads use other sequences' masks: the mask is tiled over the heads, where it should be repeated.";
        let (sentence, used): (_, fn(&Tensor) -> Option<Tensor>) = match self {
            MaskOfLastSequence => {
                ("Every sequence uses the last one's mask.", |mask| Some(of_sequence(mask, |_, n| n - 1)))
            }
            MaskOfNextSequence => {
                ("Each sequence uses the next one's mask.", |mask| Some(of_sequence(mask, |b, n| (b + 1) % n)))
            }
            MaskOfPreviousSequence => ("Each sequence uses the mask of the one before it.", |mask| {
                Some(of_sequence(mask, |b, n| (b + n - 1) % n))
            }),
            MaskByHead => return Entry::changing(Cause::Mask, BY_HEAD, with_mask_tiled_over_heads),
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

/// `source` is given a sequence and their number.
fn of_sequence(mask: &Tensor, source: fn(usize, usize) -> usize) -> Tensor {
    let batch = mask.dims()[BATCH];
    mask.select(BATCH, &Vec::from_iter((0..batch).map(|b| source(b, batch))))
}

/// As `repeat` gives in place of `repeat_interleave`, once sequences and heads are one axis.
fn with_mask_tiled_over_heads(case: &Case) -> Option<Case> {
    let (Shape { batch, q_heads, .. }, dims) = (case.shape(), case.shape().score_dims());
    let mask = case.mask.as_ref().filter(|_| batch > 1 && q_heads > 1 && count_elements(dims) < MOST_CELLS)?;
    let tiled = mask.rebuilt(dims, |[b, h, row, key]| mask.at([(b * q_heads + h) % batch, 0, row, key]));
    Feature::Mask.is_in(case).then(|| Case { mask: Some(tiled), ..case.clone() })
}
