//! Whether a failure is only coarser arithmetic than the back end has declared.

use super::engine::{CONFIRMATIONS, Grounds};
use super::explain::Inquiry;
use crate::case::{Case, Part, Shape};
use crate::limits::Causal;
use crate::options::Rule;
use crate::oracle::Precision;
use anyhow::Result;
use itertools::Itertools;

/// A 16-bit sum of equal terms has stopped growing by this many.
const KEYS_OF_A_LONG_SUM: usize = 2050;
/// Large scores that bf16 holds exactly, and how far off their weights must be for more than rounding to be at work.
const EXACT_SCORES: [f32; 3] = [96.0, 95.0, 89.0];
const WRONG_WEIGHT: f32 = 0.3;

impl Inquiry<'_, '_> {
    /// A wide model accepts many faults, so it is claimed only where the keys are right and exact inputs pass.
    /// It must also accept fresh failures on which it can still tell right from wrong: with large scores it accepts anything.
    pub(super) fn lower_precision(&mut self, grounds: &Grounds) -> Result<Option<Precision>> {
        // No experiment shows that the other parts see the right keys. Rounding would at least spare some dtype.
        let may_be_rounding =
            self.part() == Part::Out || self.needs.dtypes.len() < self.lab.subject.limits().dtypes.len();
        if !self.wrong_rows().is_empty() || self.constant_values_fail(1, 1.0)? || !may_be_rounding {
            return Ok(None);
        }
        let fresh = || grounds.fresh.iter().chain(&self.designed);
        let fits = |&model: &Precision| {
            [&grounds.own].into_iter().chain(fresh()).all(|wrong| wrong.explained_by(&Rule::Precision(model)).is_some())
                && fresh().filter(|wrong| wrong.is_sharp_under(model)).nth(CONFIRMATIONS - 1).is_some()
        };
        let fitting = self.lab.subject.promises().precision.wider().filter(fits).collect_vec();
        // With equal weights and equal values, only the summing can go wrong.
        let mut long_sum_fails = |value| self.constant_values_fail(KEYS_OF_A_LONG_SUM, value);
        if fitting.contains(&Precision::NarrowSums) && long_sum_fails(1.0)? && long_sum_fails(1.37)? {
            return Ok(Some(Precision::NarrowSums));
        }
        if fitting.contains(&Precision::Fp8Weights) && self.rounds_a_weight_to_fp8()? {
            return Ok(Some(Precision::Fp8Weights));
        }
        let model = fitting.into_iter().find(|model| ![Precision::NarrowSums, Precision::Fp8Weights].contains(model));
        let rounds_operands = matches!(model, Some(Precision::Default | Precision::Tf32 | Precision::Bf16Compute));
        Ok(if rounds_operands && self.exact_scores_go_wrong()? { None } else { model })
    }

    fn level_case(&self, wish: Shape, value: f32) -> Case {
        let (old, limits) = (&self.shrunk.case, self.lab.subject.limits());
        let level = Case::level(limits.fitted(wish, false), old.out_dtype(), value);
        let (quantised, parameters) = (old.quantised, old.parameters.clone());
        limits.restored(&Case { execution: old.execution, quantised, parameters, ..level })
    }

    /// The weights that the back end gives to three keys with these scores, which are computed exactly.
    fn weights_under(&mut self, scores: [f32; 3]) -> Result<Option<Vec<f32>>> {
        let wish = Shape { q_len: 3, kv_len: 3, head_dim: 16, value_dim: 16, ..self.shrunk.case.shape() };
        let mut case = Case { scale: Some(0.25), ..self.level_case(wish, 0.0) };
        let score = |key: usize| scores.get(key).copied().unwrap_or(0.0);
        case.q = case.q.rebuilt(case.q.dims(), |[.., column]| if column == 0 { 4.0 } else { 0.0 });
        case.k = case.k.rebuilt(case.k.dims(), |[.., key, column]| if column == 0 { score(key) } else { 0.0 });
        case.v = case.v.rebuilt(case.v.dims(), |[.., key, column]| f32::from(key == column));
        let Shape { q_len, kv_len, .. } = case.shape();
        let causal = self.lab.subject.limits().causal == Causal::Always;
        let Some(case) = self.lab.subject.limits().admit_near(&Case { causal, ..case }) else { return Ok(None) };
        let output = self.lab.subject.attempt(&case)?.results.remove(&Part::Out);
        Ok(output.map(|output| output.row(0, 0, q_len - 1).iter().copied().take(kv_len.min(3)).collect()))
    }

    /// Exact scores leave only the weights to round. Clamping or dropping shows in full.
    fn exact_scores_go_wrong(&mut self) -> Result<bool> {
        let Some(got) = self.weights_under(EXACT_SCORES)? else { return Ok(false) };
        let weights = EXACT_SCORES.iter().take(got.len()).map(|score| (score - EXACT_SCORES[0]).exp());
        let total: f32 = weights.clone().sum();
        Ok(weights.zip(got).any(|(weight, got)| (got * total / weight - 1.0).abs() > WRONG_WEIGHT))
    }

    /// Both kinds of fp8 round 1/e up to 0.375, which is 2% more.
    fn rounds_a_weight_to_fp8(&mut self) -> Result<bool> {
        let weights = self.weights_under([1.0, 0.0, 0.0])?.unwrap_or_default();
        Ok(matches!(weights[..], [first, second, ..] if (second / first / 0.375 - 1.0).abs() < 0.009))
    }

    fn constant_values_fail(&mut self, kv_len: usize, value: f32) -> Result<bool> {
        let plain = self.level_case(Shape { q_len: 1, kv_len, ..self.shrunk.case.shape() }, value);
        let admitted = |causal| self.lab.subject.limits().admit_near(&Case { causal, ..plain.clone() });
        let Some(case) = admitted(false).or_else(|| admitted(true)) else { return Ok(false) };
        Ok(self.lab.fails(&case)?.is_some())
    }
}
