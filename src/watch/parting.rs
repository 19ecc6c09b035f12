//! Finds where two runs of a model first part by more than rounding explains.
//!
//! No bound covers a whole model. But rounding sets two runs apart gradually, and a fault does so at once. So a call's
//! inputs may differ by a few times what any tensor has differed by before. Inside attention the oracle decides.

use super::drift::{CallPair, Drift, RowPair, apart, apart_by};
use super::{Call, Loaded, Outcome, RECORD, Watched, kept_file, rotary};
use crate::case::Case;
use crate::diagnose::Judgement;
use crate::options::Cause;
use crate::text::{list, number, percent};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::Serialize;
use std::path::{Path, PathBuf};

/// How many times the largest difference so far a call's inputs may have. Correct runs have reached about 2.
const GROWTH: f64 = 5.0;
/// In unit roundoffs: the difference that there is taken to be from the start. Sums in f32 err by many of theirs.
const FIRST_DIFFERENCE: [f64; 2] = [1.5, 100.0];
/// Q and K may be turned or permuted together with no effect. The outputs then differ this many times less.
const NO_EFFECT: f64 = 10.0;

#[derive(Clone, Debug, Serialize)]
pub struct Point {
    pub step: usize,
    pub layer: usize,
    #[serde(flatten)]
    pub drift: Drift,
    pub allowed: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Parted {
    pub step: usize,
    pub layer: usize,
    pub name: String,
    /// Those of `q`, `k` and `v` that differ already. With none, the runs part inside attention.
    pub inputs: Vec<&'static str>,
    pub cause: Option<Cause>,
    pub is_rotary: bool,
    pub detail: String,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Parting {
    pub sentence: String,
    pub parted: Option<Parted>,
    /// Why the later calls were not compared, if there are any.
    pub stopped: Option<String>,
    /// One for each call that was compared.
    pub points: Vec<Point>,
    pub report: Option<PathBuf>,
}

struct Run {
    folder: PathBuf,
    watched: Watched,
}

impl Run {
    fn open(folder: &Path) -> Result<Run> {
        let record = std::fs::read(folder.join(RECORD)).context("a run is compared once its `with` block has ended")?;
        Ok(Run { folder: folder.into(), watched: serde_json::from_slice(&record)? })
    }

    fn load(&self, number: usize) -> Result<Loaded> {
        Loaded::read(&kept_file(&self.folder, number), &self.watched.kept[number].flags)
    }

    /// Its cause and sentence, if a call is wrong.
    fn fault(&self, number: usize) -> Option<(Option<Cause>, &str)> {
        let Call { outcome, finding, .. } = self.watched.calls[number];
        let found = finding.map(|finding| &self.watched.findings[finding]);
        let told =
            found.map_or((None, "Its cause was not looked for."), |it| (it.cause, it.diagnosis.sentence.as_str()));
        (outcome == Outcome::Wrong).then_some(told)
    }
}

/// Calls are paired in order, so the steps that both runs have must have as many calls.
fn check_pairing([a, b]: [&Watched; 2]) -> Result<()> {
    let steps = |run: &Watched| run.calls.iter().map(|call| call.step).dedup_with_count().collect_vec();
    let Some(((first, step), (second, own))) = steps(a).into_iter().zip(steps(b)).find(|(a, b)| a != b) else {
        return Ok(());
    };
    bail!(
        "the runs do not make the same calls: one has {first} in step {step} where the other has {second} in step {own}. \
         Do they have the same layers, and were they watched with the same `steps` and `layers`?"
    )
}

/// Why a call cannot be set beside the other run's.
fn obstacle(runs: &[Run; 2], number: usize) -> Result<Option<String>> {
    let [a, b] = runs.each_ref().map(|run| &run.watched);
    if number >= a.calls.len().min(b.calls.len()) {
        return Ok(Some("one run has no more steps".to_string()));
    }
    if let Some(run) = [a, b].iter().find(|run| run.calls[number].outcome == Outcome::NotJudged) {
        let why = run.remarks.keys().filter(|remark| remark.starts_with("not judged")).join("; ");
        bail!("the runs cannot be compared from {} on, which was {why}", run.place(&run.calls[number]));
    }
    let (Some(first), Some(second)) = (a.kept.get(number), b.kept.get(number)) else {
        return Ok(Some("no more were kept; raise `keep`".to_string()));
    };
    let differ = first.tokens.as_ref().zip(second.tokens.as_ref()).is_some_and(|(first, second)| first != second);
    Ok(differ.then(|| format!("the runs were given other tokens in step {}", a.calls[number].step)))
}

impl Parting {
    fn at(mut self, run: &Watched, number: usize, found: Parted) -> Parting {
        let (call, site) = (run.calls[number], &run.sites[run.calls[number].site]);
        let side = match &found.inputs[..] {
            [] => "inside attention".to_string(),
            inputs => format!("before attention, in its {}", list(inputs.iter().map(|it| it.to_uppercase()))),
        };
        self.sentence = format!("The runs first part in {}, {side}.", run.place(&call));
        self.parted = Some(Parted { step: call.step, layer: site.layer, name: site.name.clone(), ..found });
        self
    }
}

pub fn parting(folders: [&Path; 2]) -> Result<Parting> {
    let runs = [Run::open(folders[0])?, Run::open(folders[1])?];
    let (mut parting, mut largest, first) = (Parting::default(), 0f64, &runs[0].watched);
    check_pairing([first, &runs[1].watched])?;
    let lengths = runs.each_ref().map(|run| run.watched.calls.len());
    let (common, all) = (lengths[0].min(lengths[1]), lengths[0].max(lengths[1]));
    for number in 0..all {
        if let Some(why) = obstacle(&runs, number)? {
            ensure!(number > 0, "the runs cannot be compared: {why}");
            // Each later call has still been judged by itself.
            if let Some((number, found)) = (number..common).find_map(|at| Some((at, by_a_fault(&runs, at, false)?))) {
                return Ok(parting.at(first, number, found));
            }
            parting.stopped = Some(why);
            break;
        }
        let (call, site) = (first.calls[number], &first.sites[first.calls[number].site]);
        let found = match [0, 1].map(|run| runs[run].load(number)) {
            [Ok(a), Ok(b)] => {
                let pair = CallPair { cases: [&a, &b].map(|it| &it.capture.case), outputs: [&a, &b].map(output) };
                if !pair.is_comparable() {
                    let ([a, b], place) = (pair.cases.map(|case| case.q.dims()), first.place(&call));
                    bail!("the runs do not make the same calls: in {place}, q is {a:?} in one and {b:?} in the other");
                }
                let (drift, allowed) = (pair.drift(), GROWTH * largest.max(first_difference(pair.cases)));
                parting.points.push(Point { step: call.step, layer: site.layer, drift, allowed });
                let within = [drift.q, drift.k, drift.v].into_iter().filter(|&apart| apart <= allowed);
                largest = within.fold(largest.max(drift.out), f64::max);
                let inputs = in_the_inputs(&pair, drift, allowed);
                inputs.or_else(|| by_a_fault(&runs, number, drift.out > allowed)).or_else(|| by_options(&a, &b))
            }
            [Err(error), _] | [_, Err(error)] => Some(by_a_fault(&runs, number, true).ok_or(error)?),
        };
        if let Some(found) = found {
            return Ok(parting.at(first, number, found));
        }
    }
    let calls = crate::text::count(all, "attention call");
    let compared =
        if parting.stopped.is_some() { format!("the first {} of {calls}", parting.points.len()) } else { calls };
    let most = percent(largest);
    parting.sentence = format!("The runs agree within rounding in {compared}, and differ by {most} at most.");
    Ok(parting)
}

fn output(loaded: &Loaded) -> &crate::case::Tensor {
    &loaded.capture.outputs[0].1
}

fn first_difference(cases: [&Case; 2]) -> f64 {
    let of_case = |case: &Case| {
        let dtype = case.out_dtype();
        FIRST_DIFFERENCE[usize::from(dtype == crate::case::Dtype::F32)] * dtype.unit_roundoff()
    };
    of_case(cases[0]).max(of_case(cases[1]))
}

/// Its place is filled in by the caller.
fn parted(inputs: Vec<&'static str>, cause: Option<Cause>, detail: String) -> Parted {
    Parted { step: 0, layer: 0, name: String::new(), inputs, cause, is_rotary: false, detail }
}

fn in_the_inputs(pair: &CallPair, drift: Drift, allowed: f64) -> Option<Parted> {
    let matters = |apart: f64| drift.out > allowed || apart < NO_EFFECT * drift.out;
    let inputs = [("q", drift.q, matters(drift.q)), ("k", drift.k, matters(drift.k)), ("v", drift.v, true)];
    let inputs = inputs.into_iter().filter(|&(_, apart, matters)| apart > allowed && matters).collect_vec();
    let rows = match inputs.first()?.0 {
        "q" => pair.query_rows(pair.cases.map(|case| &case.q)),
        "k" => pair.key_rows(|case| &case.k, usize::MAX),
        _ => pair.key_rows(|case| &case.v, usize::MAX),
    };
    let sizes =
        list(inputs.iter().map(|(name, apart, _)| format!("{} differs by {}", name.to_uppercase(), percent(*apart))));
    let rotary = rotary::difference(&rows).filter(|_| drift.v <= allowed);
    let how = rotary.map(String::from).or_else(|| by_a_factor(&rows, inputs[0].0));
    let detail = itertools::chain!(how, [format!("{sizes}, where rounding explains {}.", percent(allowed))]).join(" ");
    Some(Parted { is_rotary: rotary.is_some(), ..parted(inputs.iter().map(|it| it.0).collect(), None, detail) })
}

fn by_a_factor(rows: &[RowPair], name: &str) -> Option<String> {
    let products = |i: usize, j: usize| -> f64 {
        rows.iter().flat_map(|pair| pair.rows[i].iter().zip(pair.rows[j])).map(|(&a, &b)| f64::from(a * b)).sum()
    };
    let factor = products(0, 1) / products(0, 0);
    let left_over = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).map(|(&a, &b)| (factor * f64::from(a) - f64::from(b)).powi(2)).sum::<f64>()
    };
    let (name, times) = (name.to_uppercase(), number((factor * 1000.0).round() / 1000.0));
    (apart_by(rows, left_over) < apart(rows) / 3.0)
        .then(|| format!("The second run's {name} is {times} times the first's."))
}

/// Two runs with the same fault do not part.
fn by_a_fault(runs: &[Run; 2], number: usize, outputs_differ: bool) -> Option<Parted> {
    let (which, (cause, sentence)) = match runs.each_ref().map(|run| run.fault(number)) {
        [Some(fault), None] => ("The first run's call is", fault),
        [None, Some(fault)] => ("The second run's call is", fault),
        [Some(_), Some(fault)] if outputs_differ => ("Both calls are", fault),
        _ => return None,
    };
    Some(parted(Vec::new(), cause, format!("{which} wrong. {sentence}")))
}

/// Each call may be right by its own lights, where the runs mean different things by it.
fn by_options(a: &Loaded, b: &Loaded) -> Option<Parted> {
    let (first, second) = (&a.capture.case, &b.capture.case);
    let (shape, own) = (first.shape(), second.shape());
    let options = |case: &Case| Case { q: first.q.clone(), k: first.k.clone(), v: first.v.clone(), ..case.clone() };
    let asked = match shape.kv_len == own.kv_len {
        true => options(second),
        // Caches of other sizes have other masks, so only the numbers can be carried over.
        false => Case { scale: second.scale, softcap: second.softcap, ..first.clone() },
    };
    // A bias or sinks are the model's own tensors, which drift as the others do.
    let asked = Case { bias: first.bias.clone(), sinks: first.sinks.clone(), ..asked };
    if asked == *first {
        return None;
    }
    let Judgement::Wrong(diagnosis, _) = a.judge_exactly(&asked, true) else { return None };
    let detail = format!("The second run asks for another attention than the first. {}", diagnosis.sentence);
    Some(parted(Vec::new(), diagnosis.cause, detail))
}
