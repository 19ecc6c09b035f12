//! Whether a failure is only coarser arithmetic than the back end has declared.

use super::engine::{CONFIRMATIONS, Grounds};
use super::explain::Inquiry;
use crate::case::{Case, Dtype, Part, Shape};
use crate::limits::Causal;
use crate::options::Rule;
use crate::oracle::Precision;
use anyhow::Result;
use itertools::Itertools;

/// A 16-bit sum of equal terms has stopped growing by this many.
const KEYS_OF_A_LONG_SUM: usize = 2050;
/// Large scores that bf16 holds exactly, and how far off their weights must be for more than rounding to be at work.
const EXACT_SCORES: [f32; 3] = [96.0, 95.0, 89.0];
const LARGEST_EPSILON: f64 = 0.01;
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
        let is_refuted = rounds_operands && self.exact_scores_go_wrong()?;
        // Out of time, the controls above have not run.
        Ok(model.filter(|_| !is_refuted && self.lab.has_time()))
    }

    /// An epsilon in the denominator or headroom under the maximum, if one is measured and accounts for every failure.
    pub(super) fn term_to_declare(&mut self) -> Result<Option<Rule>> {
        let has_values = self.shrunk.failure.worst.is_some_and(|worst| worst.part == Part::Out && worst.got.is_some());
        if !has_values || self.lab.flaky.is_some() {
            return Ok(None);
        }
        let measured = [self.epsilon()?.map(Rule::Epsilon), self.headroom()?.map(Rule::Headroom)];
        let Some(grounds) = &self.grounds else { return Ok(None) };
        let failures = || [&grounds.own].into_iter().chain(&grounds.fresh).chain(&self.designed);
        Ok(measured.into_iter().flatten().find(|rule| failures().all(|wrong| wrong.explained_by(rule).is_some())))
    }

    /// With `n` equal weights on a V of ones, the output is `n / (n + epsilon)`. A gain would not fade as `n` grows.
    fn epsilon(&mut self) -> Result<Option<f32>> {
        let mut deficit = |kv_len: usize| -> Result<Option<(f64, f64)>> {
            let case = self.level_case(Shape { q_len: 1, kv_len, ..self.shrunk.case.shape() }, 1.0);
            let keys = case.shape().kv_len as f64;
            Ok(self.last_row(case)?.map(|row| (1.0 / f64::from(row[0]) - 1.0, keys)))
        };
        let (Some((of_few, keys)), Some((of_many, _))) = (deficit(1)?, deficit(16)?) else { return Ok(None) };
        let round = (-7..-1).flat_map(|exponent| [1, 2, 5].map(|digit| format!("{digit}e{exponent}").parse::<f32>()));
        let epsilon = round
            .flatten()
            .find(|&round| f64::from(round) >= 0.9 * of_few * keys && f64::from(round) <= LARGEST_EPSILON);
        Ok(epsilon.filter(|_| of_few > 0.0 && of_many.abs() <= of_few / 4.0))
    }

    /// In f16, a weight that is kept `h` times below 1 rounds to zero that much sooner.
    fn headroom(&mut self) -> Result<Option<u16>> {
        if self.shrunk.case.out_dtype() != Dtype::F16 {
            return Ok(None);
        }
        for factor in (0..=8).map(|exponent| 1u16 << exponent) {
            let score = (0.75 * f32::from(factor) / (1 << 24) as f32).ln();
            match self.weights_under([0.0, score, -60.0], 1024.0)?.as_deref() {
                Some([_, 0.0, ..]) => {}
                Some([_, _, ..]) => return Ok(Some(factor).filter(|&factor| factor > 1)),
                _ => break,
            }
        }
        Ok(None)
    }

    /// Of the first head, in a case that is made causal if it must be.
    fn last_row(&mut self, case: Case) -> Result<Option<Vec<f32>>> {
        let (causal, last) = (self.lab.subject.limits().causal == Causal::Always, case.shape().q_len - 1);
        let Some(case) = self.lab.subject.limits().admit_near(&Case { causal, ..case }) else { return Ok(None) };
        Ok(self.lab.subject.attempt(&case)?.results.remove(&Part::Out).map(|output| output.row(0, 0, last).to_vec()))
    }

    fn level_case(&self, wish: Shape, value: f32) -> Case {
        let (old, limits) = (&self.shrunk.case, self.lab.subject.limits());
        let level = Case::level(limits.fitted(wish, false), old.out_dtype(), value);
        let (quantised, parameters) = (old.quantised, old.parameters.clone());
        limits.restored(&Case { execution: old.execution, quantised, parameters, ..level })
    }

    /// The weights that the back end gives to three keys with these scores, which are computed exactly, times `value`.
    fn weights_under(&mut self, scores: [f32; 3], value: f32) -> Result<Option<Vec<f32>>> {
        let wish = Shape { q_len: 3, kv_len: 3, head_dim: 16, value_dim: 16, ..self.shrunk.case.shape() };
        let mut case = Case { scale: Some(0.25), ..self.level_case(wish, 0.0) };
        let score = |key: usize| scores.get(key).copied().unwrap_or(0.0);
        case.q = case.q.rebuilt(case.q.dims(), |[.., column]| if column == 0 { 4.0 } else { 0.0 });
        case.k = case.k.rebuilt(case.k.dims(), |[.., key, column]| if column == 0 { score(key) } else { 0.0 });
        case.v = case.v.rebuilt(case.v.dims(), |[.., key, column]| value * f32::from(key == column));
        let keys = case.shape().kv_len.min(3);
        Ok(self.last_row(case)?.map(|row| row.into_iter().take(keys).collect()))
    }

    /// Exact scores leave only the weights to round. Clamping or dropping shows in full.
    fn exact_scores_go_wrong(&mut self) -> Result<bool> {
        let Some(got) = self.weights_under(EXACT_SCORES, 1.0)? else { return Ok(false) };
        let weights = EXACT_SCORES.iter().take(got.len()).map(|score| (score - EXACT_SCORES[0]).exp());
        let total: f32 = weights.clone().sum();
        Ok(weights.zip(got).any(|(weight, got)| (got * total / weight - 1.0).abs() > WRONG_WEIGHT))
    }

    /// Both kinds of fp8 round 1/e up to 0.375, which is 2% more.
    fn rounds_a_weight_to_fp8(&mut self) -> Result<bool> {
        let weights = self.weights_under([1.0, 0.0, 0.0], 1.0)?.unwrap_or_default();
        Ok(matches!(weights[..], [first, second, ..] if (second / first / 0.375 - 1.0).abs() < 0.009))
    }

    fn constant_values_fail(&mut self, kv_len: usize, value: f32) -> Result<bool> {
        let plain = self.level_case(Shape { q_len: 1, kv_len, ..self.shrunk.case.shape() }, value);
        let admitted = |causal| self.lab.subject.limits().admit_near(&Case { causal, ..plain.clone() });
        let Some(case) = admitted(false).or_else(|| admitted(true)) else { return Ok(false) };
        Ok(self.lab.fails(&case)?.is_some())
    }
}
