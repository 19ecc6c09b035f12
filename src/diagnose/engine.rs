//! Finds the rule that explains a wrong result. A back end and a capture differ only in how much there is to explain.

use super::{WrongResult, fit};
use crate::case::{Case, Part};
use crate::options::ScaleRule::{ScaleIs, ScaleTimes};
use crate::options::{Parameter, Rule};
use itertools::Itertools;

/// A rule must explain this many fresh failures before it is claimed.
pub(super) const CONFIRMATIONS: usize = 3;
/// And this share of them. A rule with a fitted number fits more by chance.
const SHARE_IF_FIXED: f64 = 0.8;
const SHARE_IF_FITTED: f64 = 0.9;
/// Numbers are fitted to this many results.
const FITTED_TO: usize = 3;

pub(super) struct Grounds {
    /// The shrunk case's result, or the captured one.
    pub own: WrongResult,
    /// Larger failures with ordinary values. A misread option would not need others.
    pub fresh: Vec<WrongResult>,
    /// Failures of several tiles, which decide between rules that the smaller ones leave open.
    pub long: Vec<WrongResult>,
    /// Faults that were found earlier, and may be at work too.
    pub known: Vec<Rule>,
    /// Nothing can be run again, so `own` is held to real rounding and has to do alone.
    pub is_capture: bool,
}

impl Grounds {
    pub fn of_capture(own: WrongResult) -> Grounds {
        Grounds { own, fresh: Vec::new(), long: Vec::new(), known: Vec::new(), is_capture: true }
    }

    /// The rule, and the problem that was solved in place of the given one.
    pub fn best_rule(&self, is_plausible: impl Fn(&Rule) -> bool) -> Option<(Rule, Case)> {
        self.most_supported(Rule::fixed().filter(is_plausible), SHARE_IF_FIXED)
            .or_else(|| self.most_supported(self.constant_scales(), SHARE_IF_FITTED))
            .or_else(|| self.most_supported(self.parameters().map(Rule::Fitted), SHARE_IF_FITTED))
            .or_else(|| self.most_supported(self.gains(), SHARE_IF_FITTED))
    }

    /// Of the rules that explain `own` and at least `share` of the fresh failures, the first that misses the fewest.
    fn most_supported(&self, rules: impl Iterator<Item = Rule>, share: f64) -> Option<(Rule, Case)> {
        let mut best: Option<(usize, Rule, Case)> = None;
        for rule in rules {
            let Some(changed) = self.own.explained_beside(&rule, &self.known) else { continue };
            let misses =
                if self.is_capture { self.own.is_told_by(&changed).then_some(0) } else { self.misses(rule, share) };
            match misses {
                Some(0) => return Some((rule, changed)),
                Some(misses) => best = best.filter(|best| best.0 <= misses).or(Some((misses, rule, changed))),
                None => {}
            }
        }
        best.map(|(_, rule, changed)| (rule, changed))
    }

    /// How many failures a rule leaves unexplained; `None` if that is too many, or if too few speak for it.
    fn misses(&self, rule: Rule, share: f64) -> Option<usize> {
        let (allowed, mut misses, mut telling) = (((1.0 - share) * self.fresh.len() as f64) as usize, 0, 0);
        for wrong in &self.fresh {
            // A wrong row that sees no key is explained only by a rule under which it sees some.
            let is_explained = |changed: &Case| wrong.is_told_by(&wrong.case) || wrong.is_told_by(changed);
            match wrong.explained_beside(&rule, &self.known).filter(is_explained) {
                Some(changed) => telling += usize::from(wrong.is_told_by(&changed)),
                None if misses == allowed => return None,
                None => misses += 1,
            }
        }
        (telling >= CONFIRMATIONS).then(|| misses + self.long_misses(rule))
    }

    pub fn long_misses(&self, rule: Rule) -> usize {
        self.long.iter().filter(|wrong| wrong.explained_beside(&rule, &self.known).is_none()).count()
    }

    /// Those that the case sets, and then those that whoever made a capture may have left out.
    fn parameters(&self) -> impl Iterator<Item = Parameter> {
        let is_set = |parameter: &Parameter| (parameter.definition().is_set_in)(&self.own.case);
        let unstated = Parameter::all().filter(|parameter| self.is_capture && parameter.definition().may_be_unstated);
        Parameter::all().filter(is_set).chain(unstated).unique()
    }

    fn most_precise(&self) -> impl Iterator<Item = &WrongResult> {
        self.fresh.iter().sorted_by_key(|wrong| wrong.case.out_dtype().unit_roundoff().to_bits())
    }

    /// Factors and constants that the scale of fresh failures was fitted to, roundest first.
    fn constant_scales(&self) -> impl Iterator<Item = Rule> {
        let outputs = self.most_precise().filter(|wrong| wrong.part == Part::Out).take(FITTED_TO);
        let fits = outputs.map(|wrong| (fit::best_scale(wrong, fit::SAMPLED_ROWS), wrong.case.effective_scale()));
        let rules = [1, 2, 3, 7].into_iter().cartesian_product(fits.collect_vec()).map(|(digits, (fitted, given))| {
            [rounded(fitted / given, digits).map(ScaleTimes), rounded(fitted, digits).map(ScaleIs)]
        });
        rules.flatten().flatten().map(Rule::from)
    }

    /// Likewise for a factor on the whole result.
    fn gains(&self) -> impl Iterator<Item = Rule> {
        let results = self.most_precise().take(FITTED_TO).chain(self.is_capture.then_some(&self.own));
        let gains = results.filter_map(WrongResult::fitted_gain);
        gains.flat_map(|gain| (0..8).filter_map(move |digits| rounded(gain, digits)).dedup()).map(Rule::Gain)
    }
}

fn rounded(x: f64, digits: usize) -> Option<f64> {
    format!("{x:.digits$e}").parse().ok().filter(|x: &f64| x.is_finite())
}
