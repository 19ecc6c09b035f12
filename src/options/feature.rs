//! What every feature has to say, and the questions that follow from that.

use super::{Cause, Feature};
use crate::case::Case;
use crate::limits::{Keyword, Limits, Native, Route};

pub struct FeatureDefinition {
    /// Completes "the failure needs ...".
    pub phrase: &'static str,
    pub is_in: fn(&Case) -> bool,
    pub intake: Intake,
    /// Makes the nearest case that lacks it, where there is an obvious one.
    pub remove: Option<fn(&mut Case)>,
    pub roles: &'static [Role],
}

/// How a feature gets to a back end. Each function says whether a case within some limits can have it.
#[derive(Clone, Copy)]
pub enum Intake {
    /// By this keyword or not at all.
    Keyword(Keyword),
    /// Likewise, by a declaration.
    Declared(fn(&Limits) -> bool),
    /// By the back end's own options where the second function says so, and otherwise through its mask.
    Foldable(fn(&Limits) -> bool, fn(&Limits, Native) -> bool),
    /// It follows from sizes, values or other features, and those are what is admitted.
    Follows(fn(&Limits) -> bool),
}

/// What the search, the shrinker and the diagnosis make of a feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A case is simpler without it.
    Counted,
    /// Shrinking drops it if it can, so a shrunk case that has it needs it.
    Essential,
    /// It is one of the ways to arrange which keys a row sees, of which one fault may show under any.
    Arranges,
    /// A diagnosis says so if a failure shows both with and without it.
    Mentioned,
    /// It has no one way to be taken out, so it counts as needed if many cases without it pass.
    KnownByCount,
    /// Likewise, and also if these limits would have let shrinking remove it.
    LeftByShrinking,
    /// It is drawn only under `--large-indices`.
    LargeIndices,
    /// A failure that needs it is not also said to need this more general one.
    Refines(Feature),
    /// It is one of the ways to get that one.
    Brings(Feature),
    /// A compiling back end's variants are too few to leave it to chance, so they take turns to have it.
    Turn(u8),
    /// A failure that needs it, and has no other explanation, is given this cause.
    Blames(Cause),
    /// Real callers pass it, so a summary says when this declaration or keyword is missing.
    TestedBy(&'static str),
    /// The declaration that keeps it away.
    RuledOutBy(&'static str),
}

impl Feature {
    pub fn with_role(role: Role) -> impl DoubleEndedIterator<Item = Feature> + Clone {
        Feature::all().filter(move |feature| feature.has_role(role))
    }

    pub fn roles(self) -> impl Iterator<Item = Role> {
        self.definition().roles.iter().copied()
    }

    pub fn has_role(self, role: Role) -> bool {
        self.definition().roles.contains(&role)
    }

    pub fn phrase(self) -> &'static str {
        self.definition().phrase
    }

    pub fn is_in(self, case: &Case) -> bool {
        (self.definition().is_in)(case)
    }

    pub fn is_offered_by(self, limits: &Limits) -> bool {
        match self.definition().intake {
            Intake::Keyword(keyword) => limits.takes(keyword),
            Intake::Foldable(is_offered, _) => limits.mask || is_offered(limits),
            Intake::Declared(is_offered) | Intake::Follows(is_offered) => is_offered(limits),
        }
    }

    pub fn is_drawn_for(self, route: &Route) -> bool {
        self.is_offered_by(&route.limits) && (route.search.large_indices || !self.has_role(Role::LargeIndices))
    }

    /// Its name, if the case has it.
    pub(super) fn shown(self, case: &Case) -> Vec<String> {
        Vec::from_iter(self.is_in(case).then(|| self.to_string()))
    }
}
