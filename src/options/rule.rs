//! What every rule has to say: its cause, its effect and its sentence. The homes hold the table.

use super::{Cause, OPTIONS, Rule};
use crate::case::{Case, Part, Sequence, Shape};
use crate::limits::Promises;
use crate::oracle::{Omission, Precision};
use crate::text::number;
use itertools::Itertools;
use std::sync::LazyLock;

pub struct Entry {
    pub cause: Cause,
    pub effect: Effect,
    pub sentence: Box<dyn Fn(&Told) -> String>,
    /// The declaration under which such a back end would be right.
    pub declaration: Option<String>,
}

/// What a back end with the fault gives.
pub enum Effect {
    /// The right answer to another case. Where there are several, any may be the one, and the first is the usual.
    Changes(Vec<Box<dyn Change>>),
    /// The right answer times some factor; `None` for a part that the fault leaves alone.
    Multiplies(Box<Factor>),
    Omits(Omission),
    /// The right answer under looser promises.
    Rounds(Box<dyn Fn(Promises) -> Promises>),
    /// The right log-sum-exp under other promises.
    LseUnder(Box<dyn Fn(Promises) -> Promises>),
    Fitted(Fitting),
}

pub trait Change: Fn(&Case) -> Option<Case> + 'static {}
impl<F: Fn(&Case) -> Option<Case> + 'static> Change for F {}
type Factor = dyn Fn(&Case, Part) -> Option<f64>;

/// What a sentence may quote.
pub struct Told<'a> {
    pub given: &'a Case,
    /// The problem that the back end solved in its place.
    pub changed: &'a Case,
    /// The sequence that is most wrong.
    pub batch: usize,
    pub precision: Precision,
}

/// Where two rules explain the same outputs, the one of the earlier rank is claimed. The narrowest come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    OfOneResult,
    OfAnAddend,
    OfScores,
    OfAnEdge,
    OfAlignment,
    OffByOne,
    Unusual,
    Rare,
    /// Such a rule can mimic many others.
    Last,
}

impl Rank {
    pub(super) fn of(self, rules: impl IntoIterator<Item = impl Into<Rule>>) -> Vec<(Rank, Rule)> {
        rules.into_iter().map(|rule| (self, rule.into())).collect()
    }
}

pub struct ParameterDefinition {
    pub cause: Cause,
    /// Whether a case sets it at all.
    pub is_set_in: fn(&Case) -> bool,
    /// Whoever made a capture may have left it out, though it was in force.
    pub may_be_unstated: bool,
    pub fitting: Fitting,
    pub sentence: fn(&Told) -> String,
}

/// How the value that a back end really used is searched for.
#[derive(Clone, Copy)]
pub enum Fitting {
    Scale,
    Softcap,
    /// The KV head of each query head.
    Pairing,
    /// One integer: its present and its largest value, given the worst row's position, and how to set it.
    Integer(fn(&Case, i64) -> [i64; 2], fn(&mut Case, i64)),
    /// One for each sequence, and how to set it.
    OfEachSequence(SequenceRange, fn(&mut Sequence, i64)),
}

/// The present, least and largest value.
pub type SequenceRange = fn(Shape, Sequence) -> [i64; 3];

impl Entry {
    pub(super) fn new(cause: Cause, sentence: impl Into<String>, effect: Effect) -> Entry {
        let sentence = sentence.into();
        Entry { cause, effect, sentence: Box::new(move |_| sentence.clone()), declaration: None }
    }

    pub(super) fn changing(cause: Cause, sentence: impl Into<String>, change: impl Change) -> Entry {
        Entry::new(cause, sentence, Effect::Changes(vec![Box::new(change)]))
    }

    /// Goes on with "...: A behaves as B.", in the words of `values`.
    pub(super) fn quoting(self, values: fn(&Told) -> [String; 2]) -> Entry {
        Entry { sentence: Box::new(move |told| behaves(&(self.sentence)(told), values(told))), ..self }
    }

    pub(super) fn saying(self, sentence: impl Fn(&Told) -> String + 'static) -> Entry {
        Entry { sentence: Box::new(sentence), ..self }
    }

    pub(super) fn or_declare(self, option: &str, value: impl std::fmt::Display) -> Entry {
        Entry { declaration: Some(format!("{option}=\"{value}\"")), ..self }
    }
}

pub(super) fn behaves(what: &str, [given, changed]: [String; 2]) -> String {
    format!("{what}: {given} behaves as {changed}.")
}

/// With more digits where the usual four are the same.
pub(super) fn told_apart(a: f64, b: f64) -> [String; 2] {
    [a, b].map(|x| if number(a) == number(b) { (x as f32).to_string() } else { number(x) })
}

pub(super) fn gain(gain: f64) -> Entry {
    let how = if gain == -1.0 { "has the wrong sign".into() } else { format!("is {gain} times what it should be") };
    let effect = Effect::Multiplies(Box::new(move |_, part| (part != Part::Lse).then_some(gain)));
    Entry::new(Cause::Gain, format!("Every value {how}."), effect)
}

pub(super) fn precision(model: Precision) -> Entry {
    Entry::new(Cause::Precision, "", Effect::Rounds(Box::new(move |own| Promises { precision: model, ..own })))
        .or_declare("precision", model)
        .saying(move |told| {
            let (declared, meaning) = (told.precision, model.meaning());
            format!(
                "The error is more than `{declared}` precision allows, but fits a back end that {meaning} (`{model}`)."
            )
        })
}

pub(super) fn epsilon(epsilon: f32) -> Entry {
    let sentence = format!("An epsilon of about {epsilon:e} is added to the softmax's denominator.");
    let effect = Effect::Rounds(Box::new(move |own| Promises { epsilon: epsilon.into(), ..own }));
    Entry { declaration: Some(format!("epsilon={epsilon:e}")), ..Entry::new(Cause::Precision, sentence, effect) }
}

pub(super) fn headroom(factor: u16) -> Entry {
    let sentence = format!("The weights are kept {factor} times below 1 for headroom, so small ones underflow sooner.");
    let effect = Effect::Rounds(Box::new(move |own| Promises { headroom: Some(factor), ..own }));
    Entry { declaration: Some(format!("headroom={factor}")), ..Entry::new(Cause::Precision, sentence, effect) }
}

pub(super) fn fitted(parameter: &ParameterDefinition) -> Entry {
    Entry::new(parameter.cause, "", Effect::Fitted(parameter.fitting)).saying(parameter.sentence)
}

impl Rule {
    /// The rules that have no number to fit, the likeliest first.
    pub fn fixed() -> impl Iterator<Item = Rule> {
        static RANKED: LazyLock<Vec<(Rank, Rule)>> = LazyLock::new(|| {
            OPTIONS.iter().flat_map(|option| (option.rules)()).sorted_by_key(|&(rank, _)| rank).collect()
        });
        RANKED.iter().map(|&(_, rule)| rule)
    }

    pub fn cause(self) -> Cause {
        self.entry().cause
    }

    /// The ways in which a back end with this fault may read a case, leaving out any that is no different.
    pub fn readings(self, case: &Case) -> impl Iterator<Item = Case> {
        let changes = if let Effect::Changes(changes) = self.entry().effect { changes } else { Vec::new() };
        let is_different = |changed: &Case| {
            changed.effective_scale() != case.effective_scale() || changed.with(|same| same.scale = case.scale) != *case
        };
        changes.into_iter().filter_map(|change| change(case)).filter(is_different)
    }

    pub fn apply(self, case: &Case) -> Option<Case> {
        self.readings(case).next()
    }
}
