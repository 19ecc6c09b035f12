//! Draws what goes beyond plain attention's output: score modifiers, the log-sum-exp and dO.

use super::Dice;
use super::frame::Frame;
use crate::case::{Bias, BiasDtypes, Case, Dims, Dtype, Garbage, Limits, Pattern, Recipe, Tensor};

/// Which of them a case has. A compiling back end specialises on this, but not on their values.
pub(super) struct Extras {
    bias: Option<(Dims, Dtype)>,
    pub alibi: bool,
    pub sinks: bool,
    pub lse: bool,
    gradients: bool,
}

/// `can_align` is whether the back end will know where the rows stand.
pub(super) fn choose(dice: &mut Dice, limits: &Limits, frame: &Frame, can_align: bool) -> Extras {
    let bias = limits.bias.filter(|_| dice.chance(30)).map(|Bias { dtypes, broadcast, .. }| {
        // One value for all keys changes only the log-sum-exp, so it is rare.
        let mut chances = [35, 35, 25, 3].into_iter();
        let dims = frame
            .shape
            .score_dims()
            .map(|size| if broadcast && dice.chance(chances.next().unwrap_or(0)) { 1 } else { size });
        let is_f32 = dtypes == BiasDtypes::F32 || (dtypes == BiasDtypes::Any && dice.chance(50));
        (dims, if is_f32 { Dtype::F32 } else { frame.dtype })
    });
    Extras {
        bias,
        alibi: limits.alibi && can_align && dice.chance(20),
        sinks: limits.sinks && dice.chance(20),
        lse: limits.lse && dice.chance(75),
        gradients: limits.backward && dice.chance(75),
    }
}

impl Extras {
    /// ALiBi comes before the offsets are drawn, since it makes them matter.
    pub fn slopes(&self, dice: &mut Dice, case: &Case) -> Option<Tensor> {
        self.alibi.then(|| {
            let gain = dice.pick(&[1.0, 1.0, 0.125, 2.0]);
            // Halving from head to head, as in the paper, but over again after seven so that every head has some.
            Tensor::from_fn(case.per_head_dims(), Dtype::F32, |[_, head, ..]| gain / (2 << (head % 7)) as f32)
        })
    }

    pub fn fill(&self, dice: &mut Dice, limits: &Limits, mut case: Case) -> Case {
        case.lse = self.lse;
        case.bias = self.bias.map(|(dims, dtype)| {
            let holes = if limits.bias.is_some_and(|bias| bias.infinite) { 4 } else { 0 };
            let hidden = dice.pick(&[0.25, 0.05, 0.7]);
            let pattern = dice.weighted(&[
                (4, Pattern::Normal { mean: 0.0, spread: 1.0 }),
                (2, Pattern::Steps { step: 0.5, levels: 6 }),
                (1, Pattern::Normal { mean: -20.0, spread: 4.0 }),
                (holes, Pattern::Holes { spread: 1.0, density: hidden }),
            ]);
            Tensor::from_recipe(dims, dtype, Recipe::new(pattern, dice.seed()))
        });
        case.sinks = self.sinks.then(|| {
            // A sink shows only if it is a fair share of the denominator. 100 overflows exp where it is not the maximum.
            let mean =
                dice.weighted(&[(8, case.shape().kv_len.ilog2() as f32 * 0.75), (5, 0.0), (1, -20.0), (1, 100.0)]);
            let recipe = Recipe::new(Pattern::Normal { mean, spread: 1.0 }, dice.seed());
            Tensor::from_recipe(case.per_head_dims(), Dtype::F32, recipe).in_precision_of(case.dtype())
        });
        let has_modifiers = case.adds_to_scores() || case.sinks.is_some();
        if has_modifiers && case.overflow().is_some() {
            (case.bias, case.alibi_slopes, case.sinks) = (None, None, None);
        }
        // Rounding such scores to 16 bits leaves little to say about their gradients, so most of those cases go without.
        let is_blurred = |case: &Case| case.dtype() != Dtype::F32 && case.reach().score > 100.0;
        if self.gradients && (!is_blurred(&case) || dice.chance(20)) { with_d_out(dice, case) } else { case }
    }
}

fn with_d_out(dice: &mut Dice, mut case: Case) -> Case {
    let (dims, dtype) = (case.shape().out_dims(), case.dtype());
    let pattern = dice.weighted(&[
        (10, Pattern::Normal { mean: 0.0, spread: 1.0 }),
        (4, Pattern::OneHot { period: dims[3] }),
        // Most rows are zero, so that one row's share of dK and dV stands out.
        (4, Pattern::OneHot { period: dims[3].max(dims[2]) }),
        (2, Pattern::Constant { value: 1.0 }),
        (1, Pattern::Constant { value: 0.0 }),
    ]);
    let mut recipe = Recipe::new(pattern, dice.seed() * 4 + 3);
    // dO . v is computed for hidden keys too, and 0 times its overflow would be NaN.
    if let (Some(Garbage::Finite { value, .. }), Dtype::F16) = (&mut case.garbage, dtype) {
        *value = value.signum() * 8.0;
    }
    loop {
        case.d_out = Some(Tensor::from_recipe(dims, dtype, recipe.clone()));
        if case.overflow().is_none() {
            // Half the time, so that dK and dV are known whatever a back end makes of such rows.
            return if dice.chance(50) { case.with_silent_empty_rows() } else { case };
        }
        recipe =
            if recipe.fill.times(0.5) == recipe.fill { Recipe::normal(0.25, recipe.seed) } else { recipe.times(0.25) };
    }
}
