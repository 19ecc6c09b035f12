//! The backward pass: dO goes in, and dQ, dK and dV come out.

use super::expanded;
use super::terms::*;
use crate::oracle::Omission;
use GradientRule::*;

const PERCENT_WITH_GRADIENTS: usize = 75;
/// Rounding scores above this to 16 bits leaves little to say about their gradients, so few such cases get any.
const BLURRED_SCORE: f64 = 100.0;
const PERCENT_THOUGH_BLURRED: usize = 20;
/// With a dO of zero in empty rows, dK and dV are known whatever a back end makes of those.
const PERCENT_SILENT: usize = 50;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::DOut, Form::Tensor, &["grad_out"])],
    draw: &[(Stage::Modifiers, choose), (Stage::Gradients, fill)],
    regrow: Some(|_, like, case| case.silence_empty_rows_like(like)),
    validate: None,
    refusal: None,
    restore: None,
    lower: None,
    complexity: None,
    simpler: &[],
    shown: |case| Feature::Gradients.shown(case),
    script: &[],
    rules,
};

pub const TENSOR: TensorDefinition = TensorDefinition {
    field: Field::Optional(|case| &case.d_out, |case| &mut case.d_out),
    axes: [Along::Batch, Along::QHeads, Along::Queries, Along::ValueDim],
    placement: Placement::Output,
    ordinary_mean: Some(|_| 0.0),
    ..super::shape::Q
};

pub const GRADIENTS: FeatureDefinition = FeatureDefinition {
    phrase: "a backward pass",
    is_in: |case| case.d_out.is_some(),
    intake: Intake::Declared(|limits| limits.backward),
    remove: Some(|case| case.d_out = None),
    roles: &[Counted, TestedBy("backward=True")],
};

fn choose(draw: &mut Draw, case: &mut Case) {
    case.d_out = draw
        .wants(Feature::Gradients, PERCENT_WITH_GRADIENTS)
        .then(|| Tensor::default().stored_as(expanded::choose(draw)));
}

fn fill(draw: &mut Draw, case: &mut Case) {
    let (dice, dims, dtype) = (&mut *draw.dice, case.shape().out_dims(), case.out_dtype());
    let is_blurred = || dtype != Dtype::F32 && case.reach().score > BLURRED_SCORE;
    let Some(storage) = draw.outline.d_out.as_ref().map(|outline| outline.storage) else { return };
    if case.overflow().is_some() || (is_blurred() && !dice.chance(PERCENT_THOUGH_BLURRED)) {
        return;
    }
    let pattern = one_of!(dice,
        10 => Pattern::Normal { mean: 0.0, spread: 1.0 },
        4 => Pattern::OneHot { period: dims[COLUMN] },
        // Most rows are zero, so that one row's share of dK and dV stands out.
        4 => Pattern::OneHot { period: dims[COLUMN].max(dims[ROW]) },
        2 => Pattern::Constant { value: 1.0 },
        1 => Pattern::Constant { value: 0.0 },
    );
    let mut recipe = Recipe::new(pattern, dice.seed() * 4 + 3);
    // dO . v is computed for hidden keys too, and 0 times its overflow would be NaN.
    if let (Some(Garbage::Finite { value, .. }), Dtype::F16) = (&mut case.garbage, dtype) {
        *value = value.signum() * Garbage::MILD;
    }
    case.d_out = Some(Tensor::from_recipe(dims, dtype, recipe.clone()));
    while case.overflow().is_some() {
        recipe = recipe.smaller();
        case.d_out = Some(Tensor::from_recipe(dims, dtype, recipe.clone()));
    }
    if dice.chance(PERCENT_SILENT) {
        case.silence_empty_rows();
    }
    case.d_out = case.d_out.take().map(|d_out| d_out.stored_as(storage));
}

impl Case {
    /// Does so if `like` has rows that see no key, and a dO that is zero in all of them.
    pub fn silence_empty_rows_like(&mut self, like: &Case) {
        let Some(d_out) = like.d_out.as_ref().filter(|_| like.empty_rows().next().is_some()) else { return };
        if like.empty_rows().all(|[b, head, row]| d_out.row(b, head, row).iter().all(|&x| x == 0.0)) {
            self.silence_empty_rows();
        }
    }

    /// Sets dO to zero in the rows that see no key, as a loss that ignores padding does.
    fn silence_empty_rows(&mut self) {
        if let Some(d_out) = self.d_out.as_ref().filter(|_| self.empty_rows().next().is_some()) {
            self.d_out = Some(d_out.with_rows(self.empty_rows(), |_, _| 0.0));
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GradientRule {
    Omitted(Omission),
    GradientScaledTwice,
    HeadsAveraged,
}

fn rules() -> Vec<(Rank, Rule)> {
    let omissions =
        [Omission::Scale, Omission::SoftcapSlope, Omission::RowSum, Omission::LaterHeads, Omission::EarlierHeads];
    Rank::OfOneResult.of(omissions.map(Omitted).into_iter().chain([GradientScaledTwice, HeadsAveraged]))
}

impl GradientRule {
    pub fn entry(self) -> Entry {
        match self {
            Omitted(omission) => {
                let only = |one| format!("Only the {one} query head of each group counts, where all should be summed.");
                let (cause, sentence) = match omission {
                    Omission::Scale => (Cause::Scale, "The gradient is not multiplied by the scale."),
                    Omission::SoftcapSlope => (Cause::Softcap, "The softcap's derivative, 1 - tanh^2, is left out."),
                    Omission::RowSum => (Cause::Backward, "rowsum(dO * O) is not subtracted from dO . V."),
                    Omission::LaterHeads => (Cause::Heads, &*only("first")),
                    Omission::EarlierHeads => (Cause::Heads, &*only("last")),
                };
                Entry::new(cause, sentence, Effect::Omits(omission))
            }
            GradientScaledTwice => {
                let factor = |case: &Case, part| matches!(part, Part::Dq | Part::Dk).then(|| case.effective_scale());
                let sentence = "The gradient is multiplied by the scale twice.";
                Entry::new(Cause::Scale, sentence, Effect::Multiplies(Box::new(factor)))
            }
            HeadsAveraged => {
                let factor = |case: &Case, part: Part| part.follows_keys().then(|| 1.0 / case.shape().group() as f64);
                let sentence = "The query heads of each group are averaged, where they should be summed.";
                Entry::new(Cause::Heads, sentence, Effect::Multiplies(Box::new(factor)))
            }
        }
    }
}
