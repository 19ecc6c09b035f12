//! A case and a wrong tensor that it got, ready to be tested against other rules.

use super::{Rule, fit};
use crate::case::{COLUMN, Case, Dtype, EmptyLse, EmptyRows, Part, Precision, Promises, Tensor};
use crate::judge::{self, Element, ErrorSize, Verdict};
use crate::oracle::{Backward, Gradients, Omission, Reference, RowBound, RowIndex};

#[derive(Clone, Debug)]
pub struct Observation {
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

/// A change that merely blurs the bound, as a huge scale does, explains nothing.
fn is_sharp(worst: Element, bound: f64) -> bool {
    let error = worst.got.map_or(f64::INFINITY, |got| (f64::from(got) - worst.expected).abs());
    bound <= (3.0 * worst.bound).max(error / 2.0) || worst.bound == 0.0
}

impl Observation {
    pub fn new(case: Case, output: Tensor, promises: Promises, worst: &Element) -> Observation {
        let (part, [batch, head, row, _]) = (worst.part, worst.focus(&case));
        // A changed rule may empty a row, and what the back end does then is not the point.
        let empty_rows = if part.is_gradient() { promises.empty_rows } else { EmptyRows::Any };
        let promises = Promises { empty_rows, empty_lse: EmptyLse::Any, ..promises };
        Observation {
            case,
            part,
            output,
            promises,
            suspects: vec![[batch, head, row]],
            worst: Some(*worst),
            unexplained: None,
        }
    }

    /// From now on a rule must remove most of the error, and leave no more than rounding really gives.
    pub(super) fn held_to_rounding(self) -> Observation {
        let unexplained = match self.case.d_out.as_ref().filter(|_| self.part.is_gradient()) {
            Some(d_out) => self.gradient_error(&Gradients::new(&self.case, d_out, self.promises.precision)),
            None if self.part == Part::Out => fit::residual(&self, &self.suspects[..1], &self.case),
            // Of the log-sum-exp, only what a rule leaves is looked at.
            None => f64::MAX,
        };
        Observation { unexplained: Some(unexplained).filter(|error| error.is_finite()), ..self }
    }

    fn gradient_error(&self, gradients: &Gradients) -> f64 {
        let judged = judge::judged_gradient(&self.case, self.part, gradients.get(self.part), self.promises);
        judged.map(|(index, right, _)| (f64::from(self.output.at(index)) - right).powi(2)).sum()
    }

    /// Whether a model's bound is narrow enough, where the output is wrong, to tell right from wrong.
    /// Neither zeros nor another weighting of the same values may fit under it.
    pub(super) fn is_sharp_under(&self, model: Precision) -> bool {
        let Some(worst) = self.worst else { return false };
        let promises = Promises { precision: model, ..self.promises };
        match self.case.d_out.as_ref().filter(|_| self.part.is_gradient()) {
            Some(d_out) => {
                let gradients = Gradients::new(&self.case, d_out, model);
                let row = judge::judged_gradient(&self.case, self.part, gradients.get(self.part), promises)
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
                let keys = self.case.visible_keys(batch, head, row);
                let furthest = keys
                    .map(|key| distance(self.case.v.row(batch, head / self.case.shape().group(), key)))
                    .fold(0.0, f64::max);
                let (bound, size) = (bounds.iter().sum::<f64>(), values.iter().map(|x| x.abs()).sum::<f64>());
                // Where all values are equal, the weights make no difference.
                bound < 0.5 * size && (bound < 0.25 * furthest || furthest < 1e-9 * size)
            }
        }
    }

    pub fn is_right_for(&self, case: &Case) -> bool {
        let sharp = |bound: &dyn Fn(Element) -> f64| self.worst.is_none_or(|worst| is_sharp(worst, bound(worst)));
        match self.part {
            Part::Out => {
                let is_rounding = || {
                    let size = judge::error_size(case, &Reference::new(case), &self.output, self.promises.precision);
                    matches!(size, ErrorSize::Rounding)
                };
                self.unexplained.is_none_or(|error| fit::residual(self, &self.suspects[..1], case) <= LEFT_OVER * error)
                    && judge::explains(case, &self.output, self.promises, &self.suspects)
                    && sharp(&|worst| {
                        RowBound::new(case, worst.row(), self.promises.precision).bounds[worst.index[COLUMN]]
                    })
                    && (self.unexplained.is_none() || is_rounding())
            }
            Part::Lse => {
                let reference = Reference::new(case);
                let is_rounding = || {
                    matches!(judge::lse_error_size(case, &reference, &self.output, self.promises), ErrorSize::Rounding)
                };
                judge::compare_lse(case, &reference, &self.output, self.promises).failure().is_none()
                    && (self.unexplained.is_none() || is_rounding())
                    && sharp(&|worst| {
                        judge::lse_bound(case, worst.row(), &self.output, self.promises).map_or(0.0, |(_, bound)| bound)
                    })
            }
            // A backward pass may use what the right forward pass saved, or start over with its own mistake.
            _ => {
                case.shape() == self.case.shape()
                    && [&self.case, case]
                        .into_iter()
                        .any(|forward| self.is_gradient_of(Backward { forward, backward: case, omission: None }))
            }
        }
    }

    fn is_gradient_of(&self, pass: Backward) -> bool {
        let Some(d_out) = &self.case.d_out else { return false };
        let gradients = Gradients::of(pass, d_out, self.promises.precision);
        let judged = || judge::judged_gradient(&self.case, self.part, gradients.get(self.part), self.promises);
        let verdict = judge::compare_gradient(&self.case, &gradients, self.part, &self.output, self.promises);
        let covers = |worst: Element| judged().any(|(index, _, bound)| index == worst.index && is_sharp(worst, bound));
        !matches!(verdict, Verdict::Fail(_))
            && self.worst.is_none_or(covers)
            && self.unexplained.is_none_or(|error| self.gradient_error(&gradients) <= LEFT_OVER * error)
    }

    fn omits(&self, omission: Omission) -> bool {
        self.part.is_gradient()
            && self.is_gradient_of(Backward { forward: &self.case, backward: &self.case, omission: Some(omission) })
    }

    /// The case, if the tensor is right for it once it is divided by `gain`.
    fn is_right_over(&self, gain: f64) -> Option<Case> {
        let values = self.output.values().iter().map(|&x| (f64::from(x) / gain) as f32).collect();
        let undone = Observation { output: Tensor::exact(self.output.dims(), Dtype::F32, values), ..self.clone() };
        (gain != 1.0 && undone.is_right_for(&self.case)).then(|| self.case.clone())
    }

    /// The one factor that accounts for nine tenths of the squared error. Rounding would scatter it instead.
    pub fn fitted_gain(&self) -> Option<f64> {
        let (gain, share) = self.gain();
        (share > 0.9).then_some(gain)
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
        } else if let Some(d_out) = self.case.d_out.as_ref().filter(|_| self.part.is_gradient()) {
            let gradients = Gradients::new(&self.case, d_out, self.promises.precision);
            judge::judged_gradient(&self.case, self.part, gradients.get(self.part), self.promises)
                .for_each(|(index, right, _)| add(right, self.output.at(index)));
        }
        (1.0 + along / length, along * along / length / error)
    }

    /// The problem that the back end solved, if it is what `rule` makes of the case.
    pub fn explained_by(&self, rule: &Rule) -> Option<Case> {
        let under = |promises| {
            let is_right = Observation { promises, worst: None, ..self.clone() }.is_right_for(&self.case);
            is_right.then(|| self.case.clone())
        };
        match *rule {
            Rule::Precision(precision) => under(Promises { precision, ..self.promises }),
            Rule::LseIn(lse_base) if self.part == Part::Lse => under(Promises { lse_base, ..self.promises }),
            Rule::Omitted(omission) => self.omits(omission).then(|| self.case.clone()),
            Rule::Gain(gain) if self.part != Part::Lse => self.is_right_over(gain),
            Rule::GradientScaledTwice if matches!(self.part, Part::Dq | Part::Dk) => {
                self.is_right_over(self.case.effective_scale())
            }
            Rule::HeadsAveraged if self.part.follows_keys() => {
                self.is_right_over(1.0 / self.case.shape().group() as f64)
            }
            Rule::Fitted(parameter) if self.part == Part::Out => parameter.fit(self),
            // The factor may come before a softcap or, as a temperature, after it.
            Rule::ScaleTimes(factor) => {
                let before = rule.apply(&self.case)?;
                let after =
                    before.softcap.map(|cap| before.with(|case| case.softcap = Some(cap * factor.abs().max(1e-9))));
                std::iter::once(before).chain(after).find(|changed| self.is_right_for(changed))
            }
            _ => rule.apply(&self.case).filter(|changed| self.is_right_for(changed)),
        }
    }

    /// Like [`Observation::explained_by`], with the help of one fault that is known already.
    pub fn explained_beside(&self, rule: &Rule, known: &[Rule]) -> Option<Case> {
        self.explained_by(rule).or_else(|| {
            let bases = known.iter().filter(|other| *other != rule).filter_map(|other| other.apply(&self.case));
            let mut bases = bases.filter(|base| base.dims_of(self.part) == self.output.dims());
            bases.find_map(|case| Observation { case, ..self.clone() }.explained_by(rule))
        })
    }

    /// Whether an explanation says anything: the worst row must still see a key under it.
    pub fn is_told_by(&self, changed: &Case) -> bool {
        let [batch, head, row] = self.suspects[0];
        self.part.is_gradient() || !changed.is_empty_row([batch, head, row])
    }
}
