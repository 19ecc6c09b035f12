//! A case and the wrong output that it got, ready to be tested against other rules.

use super::Rule;
use crate::case::{COLUMN, Case, EmptyRows, Promises, Tensor};
use crate::judge::{self, Element};
use crate::oracle::{RowBound, RowIndex};

#[derive(Clone, Debug)]
pub struct Observation {
    /// As the back end was told it: see `Limits::as_given`.
    pub case: Case,
    pub output: Tensor,
    pub promises: Promises,
    /// Rows that are known to be wrong, worst first. Never empty.
    pub suspects: Vec<RowIndex>,
    /// `None` where the output is within its bound, and only suspected.
    pub worst: Option<Element>,
}

impl Observation {
    pub fn new(case: Case, output: Tensor, promises: Promises, worst: &Element) -> Observation {
        // A changed rule may empty a row, and what the back end does then is not the point.
        Observation {
            case,
            output,
            promises: Promises { empty_rows: EmptyRows::Any, ..promises },
            suspects: vec![worst.row()],
            worst: Some(*worst),
        }
    }

    pub fn is_right_for(&self, case: &Case) -> bool {
        // A change that merely blurs the bound, as a huge scale does, explains nothing.
        let is_sharp = |worst: Element| {
            let bound = RowBound::new(case, worst.row(), self.promises.precision).bounds[worst.index[COLUMN]];
            let error = worst.got.map_or(f64::INFINITY, |got| (f64::from(got) - worst.expected).abs());
            bound <= (3.0 * worst.bound).max(error / 2.0) || worst.bound == 0.0
        };
        judge::explains(case, &self.output, self.promises, &self.suspects) && self.worst.is_none_or(is_sharp)
    }

    /// The problem that the back end solved, if it is what `rule` makes of the case.
    pub fn explained_by(&self, rule: &Rule) -> Option<Case> {
        match *rule {
            Rule::Precision(precision) => {
                let promises = Promises { precision, ..self.promises };
                judge::explains(&self.case, &self.output, promises, &self.suspects).then(|| self.case.clone())
            }
            Rule::Fitted(parameter) => parameter.fit(self),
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
            let mut bases = known.iter().filter(|other| *other != rule).filter_map(|other| other.apply(&self.case));
            bases.find_map(|case| Observation { case, ..self.clone() }.explained_by(rule))
        })
    }

    /// Whether an explanation says anything: the worst row must still see a key under it.
    pub fn is_told_by(&self, changed: &Case) -> bool {
        let [batch, head, row] = self.suspects[0];
        changed.visible_keys(batch, head, row).next().is_some()
    }
}
