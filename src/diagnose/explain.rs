//! Weighs the evidence for a back end that can be run again.

use super::engine::{CONFIRMATIONS, Grounds};
use super::evidence::Evidence;
use super::needs::Needs;
use super::readout::Readout;
use super::{Diagnosis, Lab, Picture, WrongResult, evidence, hints, needs, parameters, race, resize, survey};
use crate::backend::Kind;
use crate::case::Part;
use crate::judge::{FailedCase, Failure, Subject};
use crate::limits::EmptyRows;
use crate::options::{Cause, Feature, PaddingRule, Role, Rule};
use anyhow::Result;

pub(super) type Conclusion = (Option<Cause>, String);

pub(super) struct Inquiry<'a, 'b> {
    pub lab: &'a mut Lab<'b>,
    pub shrunk: &'a FailedCase,
    pub evidence: Evidence,
    pub needs: Needs,
    /// `None` unless the failure is one of wrong values.
    pub grounds: Option<Grounds>,
    /// Fresh failures whose values are not ordinary.
    pub designed: Vec<WrongResult>,
    pub readout: Option<Readout>,
}

/// Works out why `shrunk` fails. The sentence quotes the numbers of `example` where it can.
pub fn diagnose(lab: &mut Lab, shrunk: &FailedCase, example: &FailedCase) -> Result<Diagnosis> {
    let race = race::find(lab, shrunk)?;
    let mut inquiry = Inquiry::new(lab, shrunk)?;
    let (rule, (cause, sentence)) = match race.map(|race| (Some(Cause::Race), race)).or(inquiry.plain_to_see()) {
        Some(conclusion) => (None, conclusion),
        None => inquiry.of_wrong_values(example)?,
    };
    let mut found =
        Diagnosis { cause, sentence, rule, picture: inquiry.picture(rule.is_some())?, ..Diagnosis::default() };
    let Inquiry { lab, mut needs, evidence, .. } = inquiry;
    found.other_symptoms = survey::survey(lab, shrunk, &found, &mut needs)?;
    found.conditions = "What it needs is not known.".to_string();
    // Every experiment passes if the failure never comes back, which says nothing of what it needs.
    let failed_again = lab.flaky.is_none_or(|(failed, _)| failed > 1);
    if failed_again || shrunk.case != example.case || !evidence.failing.is_empty() {
        found.hints = hints::hints(lab, shrunk, &needs, &found)?;
        found.conditions = needs.describe(shrunk, lab.subject.limits(), lab.is_minimal);
        let failing = [shrunk, example].into_iter().chain(evidence.failing.iter().take(CONFIRMATIONS));
        let (passing, sentences) = parameters::measure(lab, &failing.map(|seen| &seen.case).collect::<Vec<_>>())?;
        (found.passing_parameters, found.conditions) = (passing, found.conditions + &sentences);
    }
    if let Some((failed, runs)) = lab.flaky {
        found.conditions = format!("It failed {failed} of {runs} runs of one case. {}", found.conditions);
    }
    let errors = evidence.failing.iter().chain([shrunk, example]).filter_map(FailedCase::relative_error);
    (found.largest_error, found.extreme) = (errors.reduce(f64::max), needs.ordinary == Some(false));
    (found.needs, found.dtypes) = (needs.features, needs.dtypes);
    Ok(Diagnosis { passing_sizes: resize::passing_sizes(lab, shrunk, &found)?, ..found })
}

/// The results of those failures whose values are finite.
fn mismatches<'a>(subject: &Subject, failures: impl Iterator<Item = &'a FailedCase>) -> Vec<WrongResult> {
    let finite = failures.filter(|seen| seen.failure.symptom.kind == Kind::Mismatch);
    finite.filter_map(|seen| seen.wrong_result(subject)).collect()
}

impl<'a, 'b> Inquiry<'a, 'b> {
    fn new(lab: &'a mut Lab<'b>, shrunk: &'a FailedCase) -> Result<Inquiry<'a, 'b>> {
        let evidence = evidence::gather(lab, shrunk)?;
        let needs = needs::measure(lab, shrunk, &evidence)?;
        let own = shrunk.wrong_result(&lab.subject);
        let steady = own.as_ref().filter(|_| lab.flaky.is_none());
        let readout =
            if steady.is_some_and(|own| own.part == Part::Out) { Readout::measure(lab, shrunk)? } else { None };
        let can_grow = steady.is_some() && !Feature::ManyBlocks.is_in(&shrunk.case);
        let long = if can_grow { evidence::long_failures(lab, &shrunk.case)? } else { Vec::new() };
        let [fresh, designed] = [true, false].map(|ordinary| mismatches(&lab.subject, evidence.with_values(ordinary)));
        let (long, known) = (mismatches(&lab.subject, long.iter()), lab.known.clone());
        let grounds = own.map(|own| Grounds { own, fresh, long, known, is_capture: false });
        Ok(Inquiry { lab, shrunk, evidence, needs, grounds, designed, readout })
    }

    pub fn part(&self) -> Part {
        self.shrunk.failure.symptom.part
    }

    pub fn needs(&self, feature: Feature) -> bool {
        self.needs.features.contains(&feature)
    }

    /// What follows from the symptom and the needs alone.
    fn plain_to_see(&self) -> Option<Conclusion> {
        const UNSTEADY: &str =
            "Runs of the same case differ by more than rounding allows, as with a race or uninitialised memory.";
        const STRIDES: &str = "Strides are misread: the same values give the right answer when they are contiguous.";
        let layout = self.needs(Feature::Strided).then_some(Cause::Layout);
        if let Some(large) = Feature::with_role(Role::LargeIndices).find(|&feature| self.needs(feature)) {
            let sentence = format!("An index does not reach far enough: it fails only with {}.", large.phrase());
            Some((Some(Cause::Index), sentence))
        } else if self.grounds.is_none() {
            Some((layout, as_sentence(&self.shrunk.failure)))
        } else if self.lab.flaky.is_some() {
            Some((None, UNSTEADY.to_string()))
        } else {
            layout.map(|_| (layout, STRIDES.to_string()))
        }
    }

    fn of_wrong_values(&mut self, example: &FailedCase) -> Result<(Option<Rule>, Conclusion)> {
        if let Some(grounds) =
            self.grounds.take_if(|grounds| grounds.fresh.len() + self.designed.len() >= CONFIRMATIONS)
        {
            let rule = match grounds.best_rule(|rule| self.is_plausible(rule, &grounds)) {
                Some((rule, _)) => Some(rule),
                None => self.lower_precision(&grounds)?.map(Rule::Precision),
            };
            if let Some(rule) = rule {
                return Ok((Some(rule), (Some(rule.cause()), self.sentence(rule, &grounds, example))));
            }
            self.grounds = Some(grounds);
        }
        Ok((None, if self.part() == Part::Out { self.by_experiment()? } else { self.of_other_parts() }))
    }

    /// Without padding, a key lost at the end is the padding's fault only if it is lost at nearly every length.
    fn is_plausible(&self, rule: &Rule, Grounds { own, fresh, .. }: &Grounds) -> bool {
        let spared = || self.evidence.passing.iter().filter(|case| rule.apply(case).is_some()).count();
        !matches!(rule, Rule::Padding(PaddingRule::PaddingMoved { .. }))
            || [Feature::LeftPadding, Feature::RightPadding].iter().any(|padding| padding.is_in(&own.case))
            || (self.lab.subject.limits().kv_end && 3 * spared() < fresh.len())
    }

    pub fn wrong_rows(&self) -> Vec<usize> {
        let empty_rows_count = self.lab.subject.promises().empty_rows == EmptyRows::Zero;
        self.readout.as_ref().map_or(Vec::new(), |readout| readout.wrong_rows(empty_rows_count))
    }

    fn sentence(&self, rule: Rule, grounds: &Grounds, example: &FailedCase) -> String {
        let example = example.wrong_result(&self.lab.subject);
        let told = |wrong: &WrongResult| {
            let changed = wrong.explained_beside(&rule, &grounds.known)?;
            wrong.is_told_by(&changed).then(|| wrong.sentence(rule, &changed))
        };
        let sentence = example.iter().chain(&grounds.fresh).chain([&grounds.own]).find_map(told).unwrap_or_default();
        if 2 * grounds.long_misses(rule) > grounds.long.len().max(2) {
            return format!("{sentence} That holds for short sequences; longer ones go wrong in another way.");
        }
        sentence
    }

    /// A rule is best seen in a fresh case of some size; an unknown cause, in the case that the sentence speaks of.
    fn picture(&mut self, has_rule: bool) -> Result<Option<Picture>> {
        let promises = self.lab.subject.promises();
        let larger = self.evidence.failing.iter().max_by_key(|seen| Picture::area(seen.case.shape()));
        let larger = larger.filter(|_| has_rule || self.wrong_rows().is_empty());
        let seen = larger.unwrap_or(self.shrunk);
        let Some(output) = &seen.output else { return Ok(None) };
        if let Some(worst) = seen.failure.worst.filter(|worst| worst.part != Part::Out) {
            return Ok(Some(Picture::of_part(&seen.case, output, promises, worst)));
        }
        let is_measured_anew = larger.is_some() && self.lab.flaky.is_none();
        let readout = if is_measured_anew { Readout::measure(self.lab, seen)? } else { self.readout.take() };
        Ok(Some(match readout {
            Some(read) => Picture::new(&read.case, output, promises, seen.focus(), Some(&|i, j| read.observed(i, j))),
            None => Picture::new(&seen.case, output, promises, seen.focus(), None),
        }))
    }
}

/// For a failure that has no values to speak of.
fn as_sentence(failure: &Failure) -> String {
    let message = crate::text::first_line(&failure.message).trim_end_matches('.');
    let (first, rest) = message.split_at(message.ceil_char_boundary(1));
    match failure.symptom.kind {
        Kind::Error if first != "`" => format!("It fails with {}.", crate::text::abridged(message)),
        Kind::Hang => format!("It hangs: {message}."),
        Kind::BadOutput if Part::GRADIENTS.iter().any(|it| message.starts_with(it.phrase())) => format!("{message}."),
        _ => format!("{}{rest}.", first.to_uppercase()),
    }
}
