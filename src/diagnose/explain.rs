//! Weighs the evidence for a back end that can be run again.

use super::engine::{CONFIRMATIONS, Grounds};
use super::evidence::Evidence;
use super::needs::Needs;
use super::readout::Readout;
use super::{
    Diagnosis, Lab, Picture, WrongResult, blame, evidence, hints, needs, parameters, race, realistic, resize, sizes,
    survey,
};
use crate::backend::Kind;
use crate::case::{Dtype, Part};
use crate::judge::pooled::Direction;
use crate::judge::{FailedCase, Failure, Subject};
use crate::limits::{EmptyRows, Extent};
use crate::options::{Cause, Feature, PaddingRule, Role, Rule};
use anyhow::Result;

const UNSTEADY: &str =
    "Runs of the same case differ by more than rounding allows, as with a race or uninitialised memory.";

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
    /// The failure that the picture is of, and the weights that the back end gives in it.
    pub shown: FailedCase,
    pub readout: Option<Readout>,
}

/// Works out why `shrunk` fails. `example` is the failure that it was shrunk from.
pub fn diagnose(lab: &mut Lab, shrunk: &FailedCase, example: &FailedCase) -> Result<Diagnosis> {
    let race = race::find(lab, shrunk)?;
    let mut inquiry = Inquiry::new(lab, shrunk)?;
    inquiry.choose_what_to_show()?;
    let (rule, (cause, sentence)) = match race.map(|race| (Some(Cause::Race), race)).or(inquiry.plain_to_see()) {
        Some(conclusion) => (None, conclusion),
        None => inquiry.of_wrong_values()?,
    };
    let mut found = Diagnosis { cause, sentence, rule, picture: inquiry.picture(), ..Diagnosis::default() };
    let Inquiry { lab, mut needs, evidence, .. } = inquiry;
    found.other_symptoms = survey::survey(lab, shrunk, &found, &mut needs)?;
    if found.cause.is_none()
        && let Some(cause) = blame::option_at_fault(lab, shrunk, &needs)?
    {
        (found.cause, found.sentence) = (Some(cause.0), blame::sentence(cause.1, &found.sentence));
    }
    found.hints = hints::hints(lab, shrunk, &needs, &found)?;
    let sizes = sizes::conditions(lab, shrunk, &needs.features, &evidence.failing)?;
    found.conditions = needs.describe(shrunk, lab.subject.limits(), sizes);
    let failing = [shrunk, example].into_iter().chain(evidence.failing.iter().take(CONFIRMATIONS));
    let (passing, sentences) = parameters::measure(lab, &failing.map(|seen| &seen.case).collect::<Vec<_>>())?;
    (found.passing_parameters, found.conditions) = (passing, found.conditions + &sentences);
    if let Some(one_in) = lab.one_in {
        let how_often = if one_in > 1 { format!("about 1 call in {one_in}") } else { "nearly every call".to_string() };
        (found.one_in, found.conditions) = (Some(one_in), format!("It fails {how_often}. {}", found.conditions));
    }
    let errors = evidence.failing.iter().chain([shrunk, example]).filter_map(FailedCase::relative_error);
    (found.largest_error, found.extreme) = (errors.reduce(f64::max), needs.ordinary == Some(false));
    (found.needs, found.dtypes) = (needs.features, needs.dtypes);
    found.realistic = realistic::measure(lab, shrunk, &found)?;
    Ok(Diagnosis { passing_sizes: resize::passing_sizes(lab, shrunk, &found)?, ..found })
}

/// For a failure that shows `one_in` so many calls whatever their case or, with `None`, one that never came back.
pub fn of_rare_failure(seen: &FailedCase, one_in: Option<u32>) -> Diagnosis {
    let sentence = if seen.failure.symptom.is_numeric() { UNSTEADY.to_string() } else { as_sentence(&seen.failure) };
    let conditions = match one_in.map(|one_in| format!("{:.1e}", f64::from(one_in)).parse().unwrap_or(0.0)) {
        Some(one_in) => format!("It fails about 1 call in {one_in}, whatever the case."),
        None => {
            "It seldom or never failed again, so nothing is known of what it needs, and its case is not shrunk.".into()
        }
    };
    Diagnosis {
        sentence,
        conditions,
        one_in,
        dtypes: Dtype::ALL.into_iter().filter(|_| one_in.is_some()).collect(),
        ..Diagnosis::default()
    }
}

pub fn of_bias(seen: &FailedCase, direction: Direction) -> Diagnosis {
    let cause = direction.cause();
    let conditions = "Each value is within its bound, but the errors of many random ones do not cancel as rounding errors \
                      do. What else it needs was not looked into.";
    let (sentence, dtypes, largest_error) = (as_sentence(&seen.failure), vec![seen.case.out_dtype()], Some(0.0));
    Diagnosis {
        cause,
        sentence,
        conditions: conditions.to_string(),
        dtypes,
        largest_error,
        bias: seen.bias(),
        ..Diagnosis::default()
    }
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
        let can_grow = steady.is_some() && !shrunk.case.shape().is_large();
        let long = if can_grow { evidence::long_failures(lab, &shrunk.case)? } else { Vec::new() };
        let [fresh, designed] = [true, false].map(|ordinary| mismatches(&lab.subject, evidence.with_values(ordinary)));
        let (long, known) = (mismatches(&lab.subject, long.iter()), lab.known.clone());
        let grounds = own.map(|own| Grounds { own, fresh, long, known, is_capture: false });
        Ok(Inquiry { lab, shrunk, evidence, needs, grounds, designed, shown: shrunk.clone(), readout })
    }

    pub fn part(&self) -> Part {
        self.shrunk.failure.symptom.part
    }

    pub fn needs(&self, feature: Feature) -> bool {
        self.needs.features.contains(&feature)
    }

    /// A length that could not be shrunk below 2^15 or 2^16, and stops just there.
    fn wrapping_length(&self) -> Option<(Extent, usize)> {
        let lengths = [Extent::KvLen, Extent::QLen].map(|extent| (extent, extent.of(self.shrunk.case.shape())));
        let wraps = |&(extent, size): &(Extent, usize)| {
            let allowed = extent.allowed(self.lab.subject.limits());
            [1 << 15, 1 << 16].iter().any(|&edge| {
                allowed.smallest() < edge && (edge..=allowed.at_least(edge + 4).unwrap_or(edge)).contains(&size)
            })
        };
        lengths.into_iter().find(wraps).filter(|_| self.lab.is_minimal)
    }

    /// What follows from the symptom and the needs alone.
    fn plain_to_see(&self) -> Option<Conclusion> {
        const STRIDES: &str = "misread: the same values give the right answer when they are contiguous.";
        let layout = (self.needs(Feature::Strided) || self.needs(Feature::Expanded)).then_some(Cause::Layout);
        if let Some(large) = Feature::with_role(Role::LargeIndices).find(|&feature| self.needs(feature)) {
            let sentence = format!("An index does not reach far enough: it fails only with {}.", large.phrase());
            Some((Some(Cause::Index), sentence))
        } else if let Some((extent, size)) = self.wrapping_length() {
            let sentence = format!(
                "An index does not reach far enough: it fails with {}, past the range of 16 bits.",
                extent.phrase(size)
            );
            Some((Some(Cause::Index), sentence))
        } else if self.grounds.is_none() {
            Some((layout, as_sentence(&self.shrunk.failure)))
        } else if self.lab.flaky.is_some() {
            Some((None, UNSTEADY.to_string()))
        } else {
            let what = if self.needs(Feature::Expanded) { "A stride of 0 is" } else { "Strides are" };
            layout.map(|_| (layout, format!("{what} {STRIDES}")))
        }
    }

    fn of_wrong_values(&mut self) -> Result<(Option<Rule>, Conclusion)> {
        if let Some(rule) = self.term_to_declare()?
            && let Some(Grounds { own, .. }) = &self.grounds
        {
            return Ok((Some(rule), (Some(rule.cause()), own.sentence(rule, &own.case))));
        }
        if let Some(grounds) =
            self.grounds.take_if(|grounds| grounds.fresh.len() + self.designed.len() >= CONFIRMATIONS)
        {
            let rule = match grounds.best_rule(|rule| self.is_plausible(rule, &grounds)) {
                Some((rule, _)) => Some(rule),
                None => self.lower_precision(&grounds)?.map(Rule::Precision),
            };
            if let Some(rule) = rule {
                return Ok((Some(rule), (Some(rule.cause()), self.sentence(rule, &grounds))));
            }
            self.grounds = Some(grounds);
        }
        Ok((None, if self.part() == Part::Out { self.by_experiment()? } else { self.of_other_parts() }))
    }

    /// Without padding, a key lost at the end is the padding's fault only if it is lost at nearly every length.
    fn is_plausible(&self, rule: &Rule, Grounds { own, fresh, .. }: &Grounds) -> bool {
        let spared = || self.evidence.passing.iter().filter(|case| rule.apply(case).is_some()).count();
        // Such numbers blur the weights of a whole row, and then any other set of keys would fit.
        if self.needs(Feature::FiniteMask) && rule.cause() != Cause::Bias {
            return false;
        }
        !matches!(rule, Rule::Padding(PaddingRule::PaddingMoved { .. }))
            || [Feature::LeftPadding, Feature::RightPadding].iter().any(|padding| padding.is_in(&own.case))
            || (self.lab.subject.limits().kv_end && 3 * spared() < fresh.len())
    }

    pub fn wrong_rows(&self) -> Vec<usize> {
        let empty_rows_count = self.lab.subject.promises().empty_rows == EmptyRows::Zero;
        self.readout.as_ref().map_or(Vec::new(), |readout| readout.wrong_rows(empty_rows_count))
    }

    /// It quotes the minimal case or, if the fault leaves its wrong row no key, the one in the picture.
    fn sentence(&self, rule: Rule, grounds: &Grounds) -> String {
        let shown = self.shown.wrong_result(&self.lab.subject);
        let told = |wrong: &WrongResult| {
            let changed = wrong.explained_beside(&rule, &grounds.known)?;
            wrong.is_told_by(&changed).then(|| wrong.sentence(rule, &changed))
        };
        let sentence =
            [&grounds.own].into_iter().chain(&shown).chain(&grounds.fresh).find_map(told).unwrap_or_default();
        if 2 * grounds.long_misses(rule) > grounds.long.len().max(2) {
            return format!("{sentence} That holds for short sequences; longer ones go wrong in another way.");
        }
        sentence
    }

    /// A pattern takes some rows and keys to see. Best is the minimal case grown, whose options keep their numbers.
    fn choose_what_to_show(&mut self) -> Result<()> {
        let (is_telling, shape) = (self.shrunk.case.shape().kv_len > 2 * Extent::SMALL, self.shrunk.case.shape());
        if self.grounds.is_none()
            || self.lab.flaky.is_some()
            || shape.is_large()
            || (is_telling && !self.wrong_rows().is_empty())
        {
            return Ok(());
        }
        let grown = evidence::grown(self.lab, self.shrunk, Picture::shape_for(shape))?;
        let fresh = self.evidence.failing.iter().max_by_key(|seen| Picture::area(seen.case.shape()));
        for larger in grown.iter().chain(fresh).cloned().collect::<Vec<_>>() {
            let had_wrong_keys = !self.wrong_rows().is_empty();
            let readout = if self.part() == Part::Out { Readout::measure(self.lab, &larger)? } else { None };
            let smaller = std::mem::replace(&mut self.readout, readout);
            if !had_wrong_keys || !self.wrong_rows().is_empty() {
                self.shown = larger;
                break;
            }
            self.readout = smaller;
        }
        Ok(())
    }

    fn picture(&self) -> Option<Picture> {
        let (seen, promises) = (&self.shown, self.lab.subject.promises());
        let output = seen.output.as_ref()?;
        Some(match (seen.failure.worst.filter(|worst| worst.part != Part::Out), &self.readout) {
            (Some(worst), _) => Picture::of_part(&seen.case, output, promises, worst),
            (_, Some(read)) => {
                Picture::new(&read.case, output, promises, seen.focus(), Some(&|i, j| read.observed(i, j)))
            }
            _ => Picture::new(&seen.case, output, promises, seen.focus(), None),
        })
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
