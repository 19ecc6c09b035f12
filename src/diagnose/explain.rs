//! Weighs the evidence for a back end that can be run again.

use super::evidence::{self, Evidence};
use super::needs::{self, Needs};
use super::readout::Readout;
use super::{
    Cause, Diagnosis, Extent, Lab, Observation, Parameter, Picture, Rule, Seen, fit, hints, race, resize, survey,
    wording,
};
use crate::backend::Kind;
use crate::case::{BATCH, Case, EmptyRows, Feature, HEAD, Part, Precision, Recipe, Shape};
use crate::generate;
use anyhow::Result;
use itertools::Itertools;

/// A rule must explain this many fresh failures before it is claimed.
pub(super) const CONFIRMATIONS: usize = 3;

pub(super) struct Inquiry<'a, 'b> {
    pub(super) lab: &'a mut Lab<'b>,
    pub(super) shrunk: &'a Seen,
    pub(super) evidence: Evidence,
    pub(super) needs: Needs,
    /// Of the shrunk case, and of the fresh ones whose outputs are finite.
    pub(super) own: Option<Observation>,
    fresh: Vec<Observation>,
    /// Fresh failures whose values are not ordinary. A misread option would not need such values.
    designed: Vec<Observation>,
    /// Failures of several tiles, which decide between rules that the smaller ones leave open.
    long: Vec<Observation>,
    pub(super) readout: Option<Readout>,
}

/// Works out why `shrunk` fails. The sentence quotes the numbers of `example` where it can.
pub fn diagnose(lab: &mut Lab, shrunk: &Seen, example: &Seen) -> Result<Diagnosis> {
    let race = race::find(lab, shrunk)?;
    let evidence = evidence::gather(lab, shrunk)?;
    let needs = needs::measure(lab, shrunk, &evidence)?;
    let own = shrunk.observation(&lab.subject);
    let observations = |wanted: bool| {
        let chosen = evidence
            .failing
            .iter()
            .zip(&evidence.ordinary)
            .filter(|(seen, ordinary)| **ordinary == wanted && seen.failure.symptom.kind == Kind::Mismatch);
        chosen.filter_map(|(seen, _)| seen.observation(&lab.subject)).collect()
    };
    let (fresh, designed) = (observations(true), observations(false));
    let steady = own.as_ref().is_some_and(|own| own.part == Part::Out) && lab.flaky.is_none();
    let readout =
        if steady { Readout::measure(lab, &shrunk.case, shrunk.focus()[BATCH], shrunk.focus()[HEAD])? } else { None };
    let has_wrong_values = own.is_some() && lab.flaky.is_none() && !Feature::ManyBlocks.is_in(&shrunk.case);
    let long = if has_wrong_values { evidence::long_failures(lab, &shrunk.case)? } else { Vec::new() };
    let long = long.iter().filter(|seen| seen.failure.symptom.kind == Kind::Mismatch);
    let long = long.filter_map(|seen| seen.observation(&lab.subject)).collect();
    let mut inquiry = Inquiry { lab, shrunk, evidence, needs, own, fresh, designed, long, readout };

    let (cause, rule, sentence) = match race {
        Some(sentence) => (Some(Cause::Race), None, sentence),
        None => inquiry.conclude(example)?,
    };
    let picture = inquiry.picture(rule.is_some())?;
    let Inquiry { lab, mut needs, evidence, .. } = inquiry;
    let other_symptoms = if rule.is_none() { survey::survey(lab, shrunk, cause, &mut needs)? } else { Vec::new() };
    let errors = evidence.failing.iter().chain([shrunk, example]).filter_map(Seen::relative_error);
    let shapes = evidence.failing.iter().map(|seen| seen.case.shape());
    let longest = shapes.max_by_key(|shape| shape.q_len * shape.kv_len).unwrap_or(shrunk.case.shape());
    // Every experiment passes if the failure never comes back, which says nothing of what it needs.
    let came_back =
        lab.flaky.is_none_or(|(failed, _)| failed > 1) || shrunk.case != example.case || !evidence.failing.is_empty();
    let (hints, mut conditions) = if came_back {
        (
            hints::hints(lab, shrunk, longest, &needs, cause, rule)?,
            needs.describe(shrunk, lab.subject.limits(), lab.is_minimal),
        )
    } else {
        (Vec::new(), "What it needs is not known.".to_string())
    };
    if let Some((failed, runs)) = lab.flaky {
        conditions = format!("It failed {failed} of {runs} runs of one case. {conditions}");
    }
    let is_cheap =
        lab.has_time() && !lab.is_costly() && !lab.subject.limits().compiles() && shrunk.case.shape().cells() < 1 << 14;
    // A rule tells its own failures from others at any length.
    let extents = if rule.is_some() { &[Extent::HeadDim][..] } else { &Extent::ALL };
    let extents = if is_cheap && lab.flaky.is_none() { extents } else { &[] };
    let passing_sizes = resize::passing_sizes(lab, shrunk, &needs.features, extents)?;
    Ok(Diagnosis {
        passing_sizes,
        other_symptoms,
        cause,
        sentence,
        rule,
        needs: needs.features,
        dtypes: needs.dtypes,
        extreme: needs.ordinary == Some(false),
        largest_error: errors.reduce(f64::max),
        needs_earlier_calls: false,
        conditions,
        hints,
        picture,
    })
}

impl Inquiry<'_, '_> {
    pub(super) fn part(&self) -> Part {
        self.shrunk.failure.symptom.part
    }

    pub(super) fn needs(&self, feature: Feature) -> bool {
        self.needs.features.contains(&feature)
    }

    fn conclude(&mut self, example: &Seen) -> Result<(Option<Cause>, Option<Rule>, String)> {
        let message = self.shrunk.failure.message.lines().next().unwrap_or_default().trim_end_matches('.');
        let strided = self.needs(Feature::Strided);
        if let Some(large) = [Feature::FarOffsets, Feature::ManyBlocks].into_iter().find(|&feature| self.needs(feature))
        {
            return Ok((
                Some(Cause::Index),
                None,
                format!("An index does not reach far enough: it fails only with {}.", large.phrase()),
            ));
        }
        if self.own.is_none() {
            let sentence = match self.shrunk.failure.symptom.kind {
                Kind::Error if !message.starts_with('`') => {
                    format!("It fails with {}.", crate::text::abridged(message))
                }
                Kind::Hang => format!("It hangs: {message}."),
                Kind::BadOutput if Part::GRADIENTS.iter().any(|part| message.starts_with(part.phrase())) => {
                    format!("{message}.")
                }
                _ => format!(
                    "{}{}.",
                    message.chars().take(1).collect::<String>().to_uppercase(),
                    message.chars().skip(1).collect::<String>()
                ),
            };
            return Ok((strided.then_some(Cause::Layout), None, sentence));
        }
        if self.lab.flaky.is_some() {
            return Ok((
                None,
                None,
                "Runs of the same case differ by more than rounding allows, as with a race or uninitialised memory."
                    .to_string(),
            ));
        }
        if strided {
            return Ok((
                Some(Cause::Layout),
                None,
                "Strides are misread: the same values give the right answer when they are contiguous.".to_string(),
            ));
        }
        if let Some(rule) = self.best_rule()? {
            return Ok((Some(rule.cause()), Some(rule), self.sentence(&rule, example)));
        }
        let (cause, sentence) = if self.part() == Part::Out { self.by_experiment()? } else { self.of_other_parts() };
        Ok((cause, None, sentence))
    }

    fn best_rule(&mut self) -> Result<Option<Rule>> {
        let Some(own) = self.own.as_ref().filter(|_| self.fresh.len() + self.designed.len() >= CONFIRMATIONS) else {
            return Ok(None);
        };
        let padded = [Parameter::KvStart, Parameter::KvEnd].iter().any(|parameter| parameter.is_set_in(&own.case));
        // Without padding, a key lost at the end is the padding's fault only if it is lost at every length.
        let always = |rule: &Rule| {
            self.lab.subject.limits().kv_end
                && self.evidence.passing.iter().filter(|case| rule.apply(case).is_some()).count() * 3 < self.fresh.len()
        };
        let fixed = Rule::fixed()
            .into_iter()
            .filter(|rule| padded || !matches!(rule, Rule::PaddingMoved { .. }) || always(rule));
        let fitted = Parameter::ALL.into_iter().filter(|parameter| parameter.is_set_in(&own.case)).map(Rule::Fitted);
        let found = self.most_supported(fixed, 0.8).or_else(|| self.most_supported(self.constant_scales(), 0.9));
        let gains = || self.most_precise().take(3).flat_map(fit::gains);
        match found.or_else(|| self.most_supported(gains(), 0.9)).or_else(|| self.most_supported(fitted, 0.9)) {
            Some(rule) => Ok(Some(rule)),
            None => self.lower_precision(),
        }
    }

    /// The rule that explains the shrunk case and the most fresh ones, if that is at least `share` of them.
    fn most_supported(&self, rules: impl IntoIterator<Item = Rule>, share: f64) -> Option<Rule> {
        let explain = |rule: &Rule, seen: &Observation| {
            seen.explained_beside(rule, &self.lab.known).map(|changed| seen.is_told_by(&changed))
        };
        let allowed_misses = ((1.0 - share) * self.fresh.len() as f64) as usize;
        let mut best: Option<(usize, Rule)> = None;
        for rule in rules.into_iter().filter(|rule| self.own.as_ref().is_some_and(|own| explain(rule, own).is_some())) {
            let (mut misses, mut telling) = (0, 0);
            for seen in &self.fresh {
                match explain(&rule, seen) {
                    Some(tells) => telling += usize::from(tells),
                    None if misses > allowed_misses => break,
                    None => misses += 1,
                }
            }
            if misses <= allowed_misses && telling >= CONFIRMATIONS {
                let misses = misses + self.long_misses(&rule);
                best = best.filter(|&(fewest, _)| fewest <= misses).or(Some((misses, rule)));
            }
        }
        best.map(|(_, rule)| rule)
    }

    fn long_misses(&self, rule: &Rule) -> usize {
        self.long.iter().filter(|seen| seen.explained_beside(rule, &self.lab.known).is_none()).count()
    }

    fn most_precise(&self) -> impl Iterator<Item = &Observation> {
        self.fresh.iter().sorted_by(|a, b| a.case.dtype().unit_roundoff().total_cmp(&b.case.dtype().unit_roundoff()))
    }

    /// Factors and constants that the scale was fitted to, roundest first.
    fn constant_scales(&self) -> Vec<Rule> {
        let fits = self
            .most_precise()
            .filter(|seen| seen.part == Part::Out)
            .take(3)
            .map(|seen| (fit::best_scale(seen, fit::SAMPLED_ROWS), seen.case.effective_scale()))
            .collect_vec();
        let rounded = |x: f64, digits: usize| format!("{x:.digits$e}").parse().ok().filter(|x: &f64| x.is_finite());
        let rules = [1, 2, 3, 7].into_iter().cartesian_product(fits);
        rules
            .flat_map(|(digits, (fitted, given))| {
                [rounded(fitted / given, digits).map(Rule::ScaleTimes), rounded(fitted, digits).map(Rule::ScaleIs)]
            })
            .flatten()
            .collect()
    }

    /// A wide model accepts many faults, so it is claimed only where the keys are right and exact inputs pass.
    /// It must also accept fresh failures on which it can still tell right from wrong: with large scores it accepts anything.
    fn lower_precision(&mut self) -> Result<Option<Rule>> {
        // No experiment shows that the other parts see the right keys. Rounding would at least spare some dtype.
        let spares_a_dtype = self.needs.dtypes.len() < self.lab.subject.limits().dtypes.len();
        if !self.wrong_rows().is_empty()
            || self.constant_values_fail(1, 1.0)?
            || (self.part() != Part::Out && !spares_a_dtype)
        {
            return Ok(None);
        }
        let wider = self.lab.subject.promises().precision.wider();
        let accepts_all = |&model: &Precision| {
            self.own
                .iter()
                .chain(&self.fresh)
                .chain(&self.designed)
                .all(|seen| seen.explained_by(&Rule::Precision(model)).is_some())
        };
        let is_telling = |&model: &Precision| {
            let fresh = self.fresh.iter().chain(&self.designed);
            fresh.filter(|seen| seen.is_sharp_under(model)).nth(CONFIRMATIONS - 1).is_some()
        };
        let accepting = wider.filter(accepts_all).filter(is_telling).collect_vec();
        // With equal weights and equal values, only the summing can go wrong.
        let sums_are_narrow = accepting.contains(&Precision::NarrowSums)
            && self.constant_values_fail(2050, 1.0)?
            && self.constant_values_fail(2050, 1.37)?;
        let model = if sums_are_narrow {
            Some(Precision::NarrowSums)
        } else {
            accepting.into_iter().find(|&model| model != Precision::NarrowSums)
        };
        let rounds_operands = matches!(model, Some(Precision::Default | Precision::Tf32 | Precision::Bf16Compute));
        Ok(if rounds_operands && self.exact_scores_go_wrong()? { None } else { model.map(Rule::Precision) })
    }

    /// Large scores that bf16 holds exactly leave only the weights to round. Clamping or dropping shows in full.
    fn exact_scores_go_wrong(&mut self) -> Result<bool> {
        const SCORES: [f32; 3] = [96.0, 95.0, 89.0];
        let (old, limits) = (&self.shrunk.case, self.lab.subject.limits());
        let shape =
            generate::fitted(Shape { q_len: 3, kv_len: 3, head_dim: 16, value_dim: 16, ..old.shape() }, limits, false);
        let in_first_column = |dims, value: &dyn Fn(usize) -> f32| {
            old.q.rebuilt(dims, |[.., row, column]| if column == 0 { value(row) } else { 0.0 })
        };
        let mut case = Case::plain(
            in_first_column(shape.q_dims(), &|_| 4.0),
            in_first_column(shape.k_dims(), &|key| SCORES.get(key).copied().unwrap_or(0.0)),
            old.q.rebuilt(shape.v_dims(), |[.., key, column]| f32::from(key == column)),
        );
        (case.scale, case.execution) = (Some(0.25), old.execution);
        let Some(output) = self.lab.subject.attempt(&case)?.results.remove(&Part::Out) else { return Ok(false) };
        let weights = SCORES.map(|score| (score - SCORES[0]).exp());
        let total: f32 = weights.iter().take(shape.kv_len).sum();
        Ok(output
            .row(0, 0, 0)
            .iter()
            .zip(weights)
            .take(shape.kv_len)
            .any(|(got, weight)| (got * total / weight - 1.0).abs() > 0.3))
    }

    fn constant_values_fail(&mut self, kv_len: usize, value: f32) -> Result<bool> {
        let (old, limits) = (&self.shrunk.case, self.lab.subject.limits());
        let shape = generate::fitted(Shape { q_len: 1, kv_len, ..old.shape() }, limits, false);
        let filled = |dims, value| old.q.refilled(dims, Recipe::constant(value));
        let plain =
            Case::plain(filled(shape.q_dims(), 0.0), filled(shape.k_dims(), 0.0), filled(shape.v_dims(), value));
        let plain = Case { execution: old.execution, ..plain };
        let Some(case) =
            limits.admit_near(&plain).or_else(|| limits.admit_near(&plain.with(|case| case.causal = true)))
        else {
            return Ok(false);
        };
        Ok(self.lab.fails(&case)?.is_some())
    }

    pub(super) fn wrong_rows(&self) -> Vec<usize> {
        self.readout
            .as_ref()
            .map_or(Vec::new(), |readout| readout.wrong_rows(self.lab.subject.promises().empty_rows == EmptyRows::Zero))
    }

    fn sentence(&self, rule: &Rule, example: &Seen) -> String {
        let example = example.observation(&self.lab.subject);
        let told = |seen: &Observation| {
            let changed = seen.explained_beside(rule, &self.lab.known)?;
            seen.is_told_by(&changed).then(|| wording::sentence(rule, seen, &changed))
        };
        let sentence = example.iter().chain(&self.fresh).chain(&self.own).find_map(told).unwrap_or_default();
        if 2 * self.long_misses(rule) > self.long.len().max(2) {
            return format!("{sentence} That holds for short sequences; longer ones go wrong in another way.");
        }
        sentence
    }

    /// A rule is best seen in a fresh case of some size; an unknown cause, in the case that the sentence speaks of.
    fn picture(&mut self, has_rule: bool) -> Result<Option<Picture>> {
        let promises = self.lab.subject.promises();
        let area = |seen: &&Seen| seen.case.shape().q_len.min(12) * seen.case.shape().kv_len.min(32);
        let larger = self.evidence.failing.iter().max_by_key(area).filter(|_| has_rule || self.wrong_rows().is_empty());
        let seen = larger.unwrap_or(self.shrunk);
        let Some(output) = &seen.output else { return Ok(None) };
        if let Some(worst) = seen.failure.worst.filter(|worst| worst.part != Part::Out) {
            return Ok(Some(Picture::of_part(&seen.case, output, promises, worst)));
        }
        let readout = match larger {
            Some(_) if self.lab.flaky.is_none() => {
                Readout::measure(self.lab, &seen.case, seen.focus()[BATCH], seen.focus()[HEAD])?
            }
            _ => self.readout.take(),
        };
        Ok(Some(match readout {
            Some(readout) => Picture::of_readout(&readout, output, promises, seen.focus()),
            None => Picture::new(&seen.case, output, promises, seen.focus(), None),
        }))
    }
}
