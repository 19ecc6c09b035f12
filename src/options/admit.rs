//! Whether a back end takes a case. Every feature says how it gets there, so none can slip through unasked.

use super::feature::Intake;
use super::{Feature, OPTIONS, Role};
use crate::case::{Case, Window};
use crate::limits::{Limits, Values};

impl Limits {
    /// The same problem in a storage that the back end takes, or why it takes none.
    pub fn admit(&self, case: &Case) -> Result<Case, String> {
        self.check_shape(case)?;
        if let Some(refusal) = self.refusal(case) {
            return Err(refusal);
        }
        let case = self.restored(case);
        if let Some(overflow) = self.overflow(&case) {
            return Err(overflow.to_string());
        }
        if self.values == Values::Ordinary && case.reach().score > super::homes::shape::ORDINARY_SCORE {
            return Err("takes ordinary values only".to_string());
        }
        Ok(case)
    }

    fn refusal(&self, case: &Case) -> Option<String> {
        let must_be_offered = Feature::all()
            .filter(|feature| matches!(feature.definition().intake, Intake::Keyword(_) | Intake::Declared(_)));
        let mut lacking = must_be_offered.filter(|feature| !feature.is_offered_by(self) && feature.is_in(case));
        let unexpressed = || self.folded(case).next().filter(|_| !self.mask);
        (lacking.next().map(|feature| format!("does not take {}", feature.phrase())))
            .or_else(|| OPTIONS.iter().find_map(|option| option.refusal?(case, self)))
            .or_else(|| unexpressed().map(|feature| format!("has no way to express this case's {feature}")))
    }

    /// The features of a case that can reach the back end only through a mask.
    pub fn folded(&self, case: &Case) -> impl Iterator<Item = Feature> {
        let native = self.native(case);
        Feature::all().filter(move |feature| match feature.definition().intake {
            Intake::Foldable(_, is_native) => !is_native(self, native) && feature.is_in(case),
            _ => false,
        })
    }

    /// The case in a storage that the back end takes.
    pub fn restored(&self, case: &Case) -> Case {
        case.with(|case| OPTIONS.iter().filter_map(|option| option.restore).for_each(|restore| restore(case, self)))
    }

    /// Like [`Limits::admit`], but moves the rows to the back end's alignment if it must.
    pub fn admit_near(&self, case: &Case) -> Option<Case> {
        case.rows().next()?;
        self.admit(case).or_else(|_| self.admit(&self.realign(case))).ok().map(Case::tidied)
    }

    /// The case without a feature, realigned if need be, where the limits still admit it.
    pub fn without(&self, case: &Case, feature: Feature) -> Option<Case> {
        if feature == Feature::EmptyRows {
            return self.without_empty_rows(case.clone());
        }
        let mut lacking = case.with(feature.definition().remove?).tidied();
        if self.windows.needs_both_sides() && !self.windows.allow(lacking.window) {
            lacking = Case { window: Window::OPEN, ..lacking }.tidied();
        }
        self.admit_near(&lacking).filter(|case| !feature.is_in(case))
    }

    /// Takes out what may empty a row, the most special first, until none is empty.
    fn without_empty_rows(&self, mut case: Case) -> Option<Case> {
        for way in Feature::with_role(Role::Brings(Feature::EmptyRows)).rev() {
            if way.is_in(&case) && Feature::EmptyRows.is_in(&case) {
                case = self.without(&case, way).unwrap_or(case);
            }
        }
        Some(case).filter(|case| !Feature::EmptyRows.is_in(case))
    }
}
