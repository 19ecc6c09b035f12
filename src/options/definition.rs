//! What every option has to say. `None` and `&[]` say that it has nothing to do at that point.

use super::rule::Rank;
use super::{Feature, OPTIONS, Rule};
use crate::case::Case;
use crate::dice::Dice;
use crate::limits::{Keyword, Limits, Options, Search};
use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::fmt;
use strum::EnumCount;

pub struct Definition {
    /// How each is passed to a function, and what libraries call it.
    pub keywords: &'static [(Keyword, Form, &'static [&'static str])],
    /// A new option takes no dice for a back end that lacks it, so that such a back end's seeds keep their cases.
    pub draw: &'static [(Stage, DrawStep)],
    /// Makes the option anew in a case that is the first one at another shape. Its tensor has been repeated to fit.
    pub regrow: Option<fn(&mut Dice, &Case, &mut Case)>,
    /// For a case from a file. Its tensor's shape, dtype and values are checked already.
    pub validate: Option<fn(&Case) -> Result<()>>,
    /// Why a back end cannot take the option, beyond what its features say.
    pub refusal: Option<fn(&Case, &Limits) -> Option<String>>,
    /// Brings it into a form that a back end takes, with the same right answer.
    pub restore: Option<fn(&mut Case, &Limits)>,
    pub lower: Option<fn(&Case, &Limits, &mut Options)>,
    /// Beyond its tensor and its counted features.
    pub complexity: Option<fn(&Case) -> Complexity>,
    /// Candidates for the shrinker, beyond the removal of its features. The simplest come first.
    pub simpler: &'static [(Pass, Candidates)],
    /// Its part of the one line that describes a case.
    pub shown: fn(&Case) -> Vec<String>,
    /// Python that applies a feature to the `scores` or the `visible` keys of an exported script.
    pub script: &'static [(Feature, Python)],
    /// The misreadings that every diagnosis tries.
    pub rules: fn() -> Vec<(Rank, Rule)>,
}

type DrawStep = fn(&mut Draw, &mut Case);
type Python = fn(&Case) -> String;
type Candidates = fn(&Case, &Limits) -> Vec<Case>;

/// What a Python function is given for a keyword.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    /// A number, a truth value or `None`.
    Plain,
    /// Likewise, but left out in place of `None`, so that the function's own default shows.
    UnlessNone,
    /// A pair, or `None` if both sides are open.
    Sides,
    Int32,
    Int64,
    /// An array of truth values.
    Truths,
    /// The input of that name, or `None`.
    Tensor,
    /// Likewise, but all true in place of `None`.
    Mask,
    /// An array of NaN, for the output to be written to.
    Out,
}

/// The steps of drawing a case, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    // These choose what a back end may compile for, in an outline whose tensors have no values.
    Numbers,
    Alignment,
    Edges,
    Modifiers,
    /// In place of what was chosen, some cases get a real model's numbers.
    Favoured,
    // These fill a case that has its Q, K and V. What makes the offsets matter comes before they are drawn.
    Positions,
    Lengths,
    Offsets,
    Masks,
    Garbage,
    Addends,
    Gradients,
    /// Tensors that are views of less memory get the values that go with that.
    Views,
}

const PERCENT_IF_LARGE: usize = 40;

pub struct Draw<'a, 'b> {
    pub dice: &'a mut Dice<'b>,
    pub limits: &'a Limits,
    pub search: &'a Search,
    /// What has been chosen, for the stages that fill.
    pub outline: &'a Case,
    /// Rows must stand where the back end assumes, since no mask will say otherwise.
    pub is_native: bool,
}

impl Draw<'_, '_> {
    pub fn stages(&mut self, stages: &[Stage], case: &mut Case) {
        for stage in stages {
            let steps = OPTIONS.iter().flat_map(|option| option.draw).filter(|(own, _)| own == stage);
            steps.for_each(|(_, step)| step(self, case));
        }
    }

    /// Whether to give a case a feature: this often, if the back end takes it.
    pub(super) fn wants(&mut self, feature: Feature, percent: usize) -> bool {
        feature.is_offered_by(self.limits) && self.chance(percent)
    }

    /// Large cases are few, so each must try more options than a small one.
    pub(super) fn chance(&mut self, percent: usize) -> bool {
        self.dice.chance(if self.outline.shape().is_large() { percent.max(PERCENT_IF_LARGE) } else { percent })
    }

    /// Whether its own alignment places the rows, as an option needs that no mask can stand in for.
    pub(super) fn knows_rows(&self, case: &Case) -> bool {
        self.is_native && self.limits.can_align(case.shape())
    }

    /// Whether the back end can be told where the rows stand, by its alignment or through a mask.
    pub(super) fn can_place_rows(&self, case: &Case) -> bool {
        self.limits.can_align(case.shape()) || !self.is_native
    }
}

/// When the shrinker tries a candidate: each pass only once those before it have nothing left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Switches,
    Numbers,
    Values,
}

/// What those passes lower. It is compared field by field, from the top.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Complexity {
    pub switches: usize,
    /// The sum of window sides, offsets, padding and margins.
    pub numbers: u64,
    /// The bits that it takes to write the values: 0 for a zero, 1 for a one.
    pub values: u64,
}

impl Complexity {
    pub fn of_numbers(numbers: impl IntoIterator<Item = u64>) -> Complexity {
        Complexity { numbers: numbers.into_iter().sum(), ..Complexity::default() }
    }

    pub fn of_values(values: impl IntoIterator<Item = f32>) -> Complexity {
        let written_bits = |bits: u32| {
            let fraction = 23 - (bits | 1 << 23).trailing_zeros();
            u64::from(1 + (bits >> 31) + fraction + (bits >> 23 & 0xff).abs_diff(127))
        };
        let values = values.into_iter().filter(|&x| x != 0.0).map(|x| written_bits(x.to_bits())).sum();
        Complexity { values, ..Complexity::default() }
    }
}

pub fn keywords() -> impl Iterator<Item = (Keyword, Form, &'static [&'static str])> + Clone {
    OPTIONS.iter().flat_map(|option| option.keywords).copied()
}

const _: () = {
    let (mut index, mut count) = (0, 0);
    while index < OPTIONS.len() {
        (index, count) = (index + 1, count + OPTIONS[index].keywords.len());
    }
    assert!(count == Keyword::COUNT, "every keyword needs a home");
};

impl Limits {
    /// The keywords that it takes, each with how it is passed.
    pub fn forms(&self) -> Vec<(Keyword, Form)> {
        keywords().filter(|&(keyword, ..)| self.takes(keyword)).map(|(keyword, form, _)| (keyword, form)).collect()
    }
}

pub fn lowered(case: &Case, limits: &Limits) -> Options {
    let mut options = Options::default();
    OPTIONS.iter().filter_map(|option| option.lower).for_each(|lower| lower(case, limits, &mut options));
    options
}

/// One line, naming only what differs from plain attention.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", OPTIONS.iter().flat_map(|option| (option.shown)(self)).format(", "))
    }
}
