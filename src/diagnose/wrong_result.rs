//! A case and a wrong tensor that it got, ready to be tested against other rules.

use super::{Diagnosis, Picture, fit};
use crate::case::{BATCH, COLUMN, Case, Dims, Dtype, Part, RowIndex, Tensor};
use crate::judge::{self, Element};
use crate::limits::{EmptyLse, EmptyRows, Promises};
use crate::options::{Cause, Effect, Rule, Told};
use crate::oracle::{Backward, Gradients, Omission, Precision, Reference, RowBound};

#[derive(Clone, Debug)]
pub struct WrongResult {
    /// As the back end was told it: see `Limits::as_given`.
    pub case: Case,
    pub part: Part,
    pub output: Tensor,
    pub promises: Promises,
    /// Query rows that are known to be wrong, worst first. Never empty.
    pub suspects: Vec<RowIndex>,
    /// `None` where the output is within its bound, and only suspected.
    pub worst: Option<Element>,
    /// For a capture, the squared error that a rule has to account for: of the worst row, or of the whole gradient.
    /// A rule for a back end is tried on fresh cases instead.
    pub unexplained: Option<f64>,
}

/// A rule accounts for an error if it leaves no more than this share of its square.
const LEFT_OVER: f64 = 0.25;
/// One factor must account for this share. Rounding would scatter the error instead.
const SHARE_OF_A_GAIN: f64 = 0.9;

/// A change that merely blurs the bound, as a huge scale does, explains nothing.
fn is_sharp(worst: Element, bound: f64) -> bool {
    let error = worst.got.map_or(f64::INFINITY, |got| (f64::from(got) - worst.expected).abs());
    bound <= (3.0 * worst.bound).max(error / 2.0) || worst.bound == 0.0
}

impl WrongResult {
    pub fn new(case: Case, output: Tensor, promises: Promises, worst: &Element) -> WrongResult {
        let (part, [batch, head, row, _]) = (worst.part, worst.focus(&case));
        // A changed rule may empty a row, and what the back end does then is not the point.
        let empty_rows = if part.is_gradient() { promises.empty_rows } else { EmptyRows::Any };
        let promises = Promises { empty_rows, empty_lse: EmptyLse::Any, ..promises };
        let suspects = vec![[batch, head, row]];
        WrongResult { case, part, output, promises, suspects, worst: Some(*worst), unexplained: None }
    }

    /// From now on a rule must remove most of the error, and leave no more than rounding really gives.
    pub(super) fn held_to_rounding(self) -> WrongResult {
        let unexplained = match Gradients::for_part(&self.case, self.part, self.promises.precision) {
            Some(gradients) => self.gradient_error(&gradients),
            None if self.part == Part::Out => fit::residual(&self, &self.suspects[..1], &self.case),
            // Of the log-sum-exp, only what a rule leaves is looked at.
            None => f64::MAX,
        };
        WrongResult { unexplained: Some(unexplained).filter(|error| error.is_finite()), ..self }
    }

    fn gradient_error(&self, gradients: &Gradients) -> f64 {
        let judged = judge::judged_gradient(&self.case, self.part, gradients, self.promises);
        judged.map(|(index, right, _)| (f64::from(self.output.at(index)) - right).powi(2)).sum()
    }

    /// Whether a model's bound is narrow enough, where the output is wrong, to tell right from wrong.
    /// Neither zeros nor another weighting of the same values may fit under it.
    pub(super) fn is_sharp_under(&self, model: Precision) -> bool {
        let Some(worst) = self.worst else { return false };
        let promises = Promises { precision: model, ..self.promises };
        match Gradients::for_part(&self.case, self.part, model) {
            Some(gradients) => {
                let row = judge::judged_gradient(&self.case, self.part, &gradients, promises)
                    .filter(|(index, ..)| index[..COLUMN] == worst.index[..COLUMN]);
                row.map(|(_, right, bound)| right.abs() - bound).sum::<f64>() > 0.0
            }
            None if self.part == Part::Lse => {
                judge::lse_bound(&self.case, worst.row(), &self.output, promises).is_some_and(|(_, bound)| bound < 0.5)
            }
            None => {
                let [batch, head, row] = worst.row();
                let RowBound { values, bounds } = RowBound::new(&self.case, worst.row(), model);
                let distance =
                    |v: &[f32]| v.iter().zip(&values).map(|(&v, right)| (f64::from(v) - right).abs()).sum::<f64>();
                let (keys, kv_head) = (self.case.visible_keys(batch, head, row), head / self.case.shape().group());
                let furthest = keys.map(|key| distance(self.case.v.row(batch, kv_head, key))).fold(0.0, f64::max);
                let (bound, size) = (bounds.iter().sum::<f64>(), values.iter().map(|x| x.abs()).sum::<f64>());
                // Where all values are equal, the weights make no difference.
                bound < 0.5 * size && (bound < 0.25 * furthest || furthest < 1e-9 * size)
            }
        }
    }

    pub fn is_right_for(&self, case: &Case) -> bool {
        match self.part {
            Part::Out => self.is_output_of(case),
            Part::Lse => self.is_lse_of(case),
            // A backward pass may use what the right forward pass saved, or start over with its own mistake.
            _ => [&self.case, case].iter().any(|forward| self.is_gradient_of(forward, case, None)),
        }
    }

    fn is_output_of(&self, case: &Case) -> bool {
        let (output, model) = (&self.output, self.promises.precision);
        let bound = |worst: Element| RowBound::new(case, worst.row(), model).bounds[worst.index[COLUMN]];
        self.unexplained.is_none_or(|error| fit::residual(self, &self.suspects[..1], case) <= LEFT_OVER * error)
            && judge::explains(case, output, self.promises, &self.suspects)
            && self.worst.is_none_or(|worst| is_sharp(worst, bound(worst)))
            && (self.unexplained.is_none()
                || judge::error_size(case, &Reference::new(case), output, model).is_rounding())
    }

    fn is_lse_of(&self, case: &Case) -> bool {
        let (reference, lse, promises) = (Reference::new(case), &self.output, self.promises);
        let bound = |worst: Element| judge::lse_bound(case, worst.row(), lse, promises).map_or(0.0, |(_, bound)| bound);
        judge::compare_lse(case, &reference, lse, promises).failure().is_none()
            && (self.unexplained.is_none() || judge::lse_error_size(case, &reference, lse, promises).is_rounding())
            && self.worst.is_none_or(|worst| is_sharp(worst, bound(worst)))
    }

    fn is_gradient_of(&self, forward: &Case, backward: &Case, omission: Option<Omission>) -> bool {
        let fits = self.part.is_gradient() && backward.shape() == self.case.shape();
        let Some(d_out) = self.case.d_out.as_ref().filter(|_| fits) else { return false };
        let gradients = Gradients::of(Backward { forward, backward, omission }, d_out, self.promises.arithmetic());
        let judged = || judge::judged_gradient(&self.case, self.part, &gradients, self.promises);
        let covers = |worst: Element| judged().any(|(index, _, bound)| index == worst.index && is_sharp(worst, bound));
        judge::compare_gradient(&self.case, &gradients, self.part, &self.output, self.promises).failure().is_none()
            && self.worst.is_none_or(covers)
            && self.unexplained.is_none_or(|error| self.gradient_error(&gradients) <= LEFT_OVER * error)
    }

    /// Whether the tensor is right once it is divided by `gain`.
    fn is_right_over(&self, gain: f64) -> bool {
        let values = self.output.values().iter().map(|&x| (f64::from(x) / gain) as f32).collect();
        let undone = WrongResult { output: Tensor::exact(self.output.dims(), Dtype::F32, values), ..self.clone() };
        gain != 1.0 && undone.is_right_for(&self.case)
    }

    pub fn fitted_gain(&self) -> Option<f64> {
        let (gain, share) = self.gain();
        (share > SHARE_OF_A_GAIN).then_some(gain)
    }

    /// The factor that fits best, and the share of the squared error that it accounts for.
    pub(super) fn gain(&self) -> (f64, f64) {
        let (mut along, mut length, mut error) = (0.0, 0.0, 0.0);
        let mut add = |right: f64, got: f32| {
            let off = f64::from(got) - right;
            (along, length, error) = (along + off * right, length + right * right, error + off * off);
        };
        if self.part == Part::Out {
            let reference = Reference::new(&self.case);
            for row @ [b, h, i] in reference.rows(&self.case).filter(|&row| reference.visible_keys(row) > 0) {
                reference.row(row).iter().zip(self.output.row(b, h, i)).for_each(|(&right, &got)| add(right, got));
            }
        } else if let Some(gradients) = Gradients::for_part(&self.case, self.part, self.promises.precision) {
            judge::judged_gradient(&self.case, self.part, &gradients, self.promises)
                .for_each(|(index, right, _)| add(right, self.output.at(index)));
        }
        (1.0 + along / length, along * along / length / error)
    }

    /// The problem that the back end solved, if it is what `rule` makes of the case.
    pub fn explained_by(&self, rule: &Rule) -> Option<Case> {
        let is_right_under = |promises| WrongResult { promises, worst: None, ..self.clone() }.is_right_for(&self.case);
        let is_explained = match rule.entry().effect {
            Effect::Changes(_) => return rule.readings(&self.case).find(|changed| self.is_right_for(changed)),
            Effect::Fitted(fitting) => return (self.part == Part::Out).then(|| fit::fit(fitting, self))?,
            Effect::Multiplies(factor) => factor(&self.case, self.part).is_some_and(|gain| self.is_right_over(gain)),
            Effect::Omits(omission) => self.is_gradient_of(&self.case, &self.case, Some(omission)),
            Effect::Rounds(changed) => is_right_under(changed(self.promises)),
            Effect::LseUnder(changed) => self.part == Part::Lse && is_right_under(changed(self.promises)),
        };
        is_explained.then(|| self.case.clone())
    }

    /// `changed` is what [`WrongResult::explained_by`] gave.
    pub fn sentence(&self, rule: Rule, changed: &Case) -> String {
        let told =
            Told { given: &self.case, changed, batch: self.suspects[0][BATCH], precision: self.promises.precision };
        let (sentence, names_its_part) =
            ((rule.entry().sentence)(&told), self.part == Part::Out || rule.cause() == Cause::Lse);
        if names_its_part { sentence } else { format!("In {}: {sentence}", self.part.phrase()) }
    }

    /// For a capture, in which nothing more than the rule can be found out.
    pub fn diagnosis(&self, rule: Rule, changed: &Case, focus @ [batch, head, ..]: Dims) -> Diagnosis {
        let observed = |row, key| Some(changed.sees(batch, head, row, key));
        let picture = Some(match self.worst.filter(|_| self.part != Part::Out) {
            Some(worst) => Picture::of_part(&self.case, &self.output, self.promises, worst),
            None => Picture::new(&self.case, &self.output, self.promises, focus, Some(&observed)),
        });
        let (cause, sentence) = (Some(rule.cause()), self.sentence(rule, changed));
        Diagnosis { cause, sentence, rule: Some(rule), picture, ..Diagnosis::default() }
    }

    /// Like [`WrongResult::explained_by`], with the help of one fault that is known already.
    pub fn explained_beside(&self, rule: &Rule, known: &[Rule]) -> Option<Case> {
        self.explained_by(rule).or_else(|| {
            let bases = known.iter().filter(|other| *other != rule).filter_map(|other| other.apply(&self.case));
            let mut bases = bases.filter(|base| base.dims_of(self.part) == self.output.dims());
            bases.find_map(|case| WrongResult { case, ..self.clone() }.explained_by(rule))
        })
    }

    /// Whether an explanation says anything: the worst row must still see a key under it.
    pub fn is_told_by(&self, changed: &Case) -> bool {
        let [batch, head, row] = self.suspects[0];
        self.part.is_gradient() || !changed.is_empty_row([batch, head, row])
    }
}
