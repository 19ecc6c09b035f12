//! Whether one back end is as accurate as another, on the same ordinary cases.
//!
//! Both may be well within the bound, which is a worst case. So their errors against float64 are measured, and compared
//! case by case: that takes out what the cases themselves vary by.

mod cases;
mod figures;
mod view;

pub use figures::{Errors, Estimate, Figures, Ratio};
pub use view::table_of_outputs;

use crate::backend::Backend;
use crate::case::{Case, Dtype, Part, Shape};
use crate::judge::{Attempt, Subject, Verdict};
use crate::limits::Narrowing;
use crate::oracle::{Gradients, Precision, Reference};
use crate::text::first_line;
use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::PathBuf;

/// Fewer cases than this give no useful interval.
pub const FEWEST_CASES: usize = 6;

#[derive(Clone, Debug, Serialize)]
pub struct Side {
    pub name: String,
    pub ran_on: String,
    pub versions: BTreeMap<String, String>,
    /// Which of the started back ends it is, and which of that one's routes.
    #[serde(skip)]
    pub backend: usize,
    #[serde(skip)]
    pub routes: Vec<usize>,
}

pub struct Plan {
    pub seed: u64,
    /// In each group.
    pub cases: usize,
    /// The share by which NEW's error may exceed OLD's.
    pub margin: f64,
    pub narrowing: Narrowing,
}

/// The cases of one dtype and shape, and one of their results.
#[derive(Clone, Debug, Serialize)]
pub struct Group {
    pub dtype: Dtype,
    pub shape: Shape,
    pub tensor: Part,
    pub old: Figures,
    pub new: Figures,
    #[serde(flatten)]
    pub ratio: Ratio,
    pub is_less_accurate: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    pub sentence: String,
    pub old: Side,
    pub new: Side,
    pub margin: f64,
    pub seed: u64,
    pub groups: Vec<Group>,
    /// The first case on which NEW is outright wrong and OLD is not, and what went wrong.
    pub failure: Option<String>,
    /// How many dtypes and lengths were left unmeasured, since a back end skipped them or failed.
    pub unmeasured: usize,
    /// What was left out, and what else a reader should know.
    pub notes: Vec<String>,
    pub report: Option<PathBuf>,
}

/// `progress` is told how many groups are done, and of how many.
pub fn compare(
    backends: &mut [Box<dyn Backend>],
    [old, new]: [Side; 2],
    plan: &Plan,
    progress: &dyn Fn(usize, usize),
) -> Result<Comparison> {
    let routes = [&old, &new].map(|side| {
        let all = &backends[side.backend].description().routes;
        side.routes.iter().map(|&index| (index, plan.narrowing.apply(&all[index]).limits)).collect_vec()
    });
    let (kinds, notes) = cases::in_common(&routes, &plan.narrowing);
    let advice = "`attnfuzz run` tests each by itself";
    ensure!(!kinds.is_empty(), "`{}` and `{}` take no ordinary case in common; {advice}", old.name, new.name);
    let (sentence, groups, &Plan { margin, seed, .. }) = (String::new(), Vec::new(), plan);
    let (failure, report) = (None, None);
    let mut comparison = Comparison { sentence, old, new, margin, seed, groups, failure, unmeasured: 0, notes, report };
    for (done, kind) in kinds.iter().enumerate() {
        progress(done, kinds.len());
        let before = comparison.groups.len();
        comparison.measure(backends, kind, plan)?;
        comparison.unmeasured += usize::from(comparison.groups.len() == before);
    }
    comparison.notes = comparison.notes.into_iter().unique().collect();
    let left_out = format!("{} of {} dtypes and lengths could not be compared", comparison.unmeasured, kinds.len());
    let advice = "Choose others with --dtypes, --q-lens and --kv-lens, or declare the functions' limits";
    let is_measured = 2 * comparison.unmeasured <= kinds.len() || comparison.is_worse();
    ensure!(is_measured, "{left_out}:\n{}\n{advice}", comparison.notes.join("\n"));
    comparison.sentence = comparison.conclusion();
    if comparison.unmeasured > 0 {
        comparison.sentence += &format!(" But {left_out}; the notes say why.");
    }
    Ok(comparison)
}

impl Comparison {
    pub fn is_worse(&self) -> bool {
        self.failure.is_some() || self.groups.iter().any(|group| group.is_less_accurate)
    }

    fn measure(&mut self, backends: &mut [Box<dyn Backend>], kind: &cases::Kind, plan: &Plan) -> Result<()> {
        let mut samples = BTreeMap::<Part, Vec<[Errors; 2]>>::new();
        for number in 0..plan.cases {
            let case = kind.case(plan.seed, number);
            let attempt = |backend: &mut Box<dyn Backend>, route| Subject::new(backend.as_mut(), route).attempt(&case);
            let (old, new) = match backends.get_disjoint_mut([self.old.backend, self.new.backend]) {
                Ok([old, new]) => rayon::join(|| attempt(old, kind.routes[0]), || attempt(new, kind.routes[1])),
                // Both are routes of the calling process.
                Err(_) => kind.routes.map(|route| attempt(&mut backends[self.old.backend], route)).into(),
            };
            let attempts = [old?, new?];
            if self.note_failures(&case, &attempts) {
                errors(&attempts).into_iter().for_each(|(part, pair)| samples.entry(part).or_default().push(pair));
            }
        }
        let (dtype, shape) = (kind.outline.out_dtype(), kind.outline.shape());
        for (tensor, pairs) in samples.into_iter().filter(|(_, pairs)| pairs.len() >= FEWEST_CASES) {
            let [old, new] = [0, 1].map(|side| Figures::of(&pairs.iter().map(|pair| pair[side]).collect_vec()));
            let ratio = Ratio::of(&pairs);
            let is_less_accurate = ratio.is_beyond(plan.margin);
            self.groups.push(Group { dtype, shape, tensor, old, new, ratio, is_less_accurate });
        }
        Ok(())
    }

    /// Whether both gave results that can be measured.
    fn note_failures(&mut self, case: &Case, attempts: &[Attempt; 2]) -> bool {
        let cases = format!("{} cases of {}", case.out_dtype(), view::lengths(case.shape()));
        for (side, attempt) in [&self.old, &self.new].into_iter().zip(attempts) {
            self.notes.extend(match &attempt.verdict {
                Verdict::Skipped(reason) => Some(format!("{} skipped {cases}: {reason}", side.name)),
                Verdict::Fail(failure) => {
                    let is_numeric = failure.worst.is_some();
                    let what =
                        if is_numeric { &failure.symptom.kind.to_string() } else { first_line(&failure.message) };
                    Some(format!("{} fails on {cases}: {what}", side.name))
                }
                _ => None,
            });
        }
        let is_measurable = attempts.each_ref().map(|attempt| {
            !attempt.results.is_empty() && attempt.results.values().all(|result| result.largest().is_finite())
        });
        let is_old_better = attempts[0].verdict.failure().is_none() || is_measurable == [true, false];
        if let Some(failure) = attempts[1].verdict.failure().filter(|_| is_old_better) {
            self.failure.get_or_insert(format!("{} on {case}", first_line(&failure.message)));
        }
        is_measurable == [true; 2]
    }
}

/// Of the output and the gradients.
fn errors(attempts: &[Attempt; 2]) -> Vec<(Part, [Errors; 2])> {
    let Some(case) = &attempts[0].as_run else { return Vec::new() };
    let (reference, outputs) = (Reference::new(case), attempts.each_ref().map(|it| &it.results[&Part::Out]));
    let exact = reference.rows(case).flat_map(|row| reference.row(row)).copied().collect_vec();
    let mut errors = vec![(Part::Out, Errors::of_both(&exact, outputs.map(|output| output.values())))];
    if let Some(gradients) = case.d_out.as_ref().map(|d_out| Gradients::new(case, d_out, Precision::Default)) {
        for part in Part::GRADIENTS {
            let got = attempts.each_ref().map(|attempt| attempt.results[&part].values());
            errors.push((part, Errors::of_both(&gradients.get(part).values, got)));
        }
    }
    errors
}
