//! A case as a script that needs no attnfuzz, for an upstream bug report.

use super::script::{argument, array, compared, given, inputs, limits_of_bias, literal};
use super::{Reproducer, SavedFinding};
use crate::backend::cuda::KernelFile;
use crate::backend::{Description, Device, Kind, PythonSource, Target};
use crate::call::Call;
use crate::case::Case;
use crate::diagnose::Diagnosis;
use crate::limits::{EmptyLse, EmptyRows, Keyword, Promises};
use crate::options::{Cause, Feature, Input, OPTIONS, Placement};
use crate::{generate, judge, text};
use anyhow::{Result, ensure};
use itertools::Itertools;
use minijinja::value::Serde;
use minijinja::{Environment, context};
use std::collections::BTreeMap;

const MOST_VALUES: usize = 600_000;

fn dtype_name(case: &Case) -> &'static str {
    ["float32", "float16", "bfloat16"][case.out_dtype() as usize]
}

pub struct Export<'a> {
    pub reproducer: &'a Reproducer,
    pub backend: &'a Target,
    pub description: &'a Description,
    pub route: usize,
    pub code: Code,
}

/// What is under test.
pub enum Code {
    Python(PythonSource),
    Cuda(KernelFile),
}

impl Export<'_> {
    /// The saved finding, if it is about this back end.
    fn finding(&self) -> Option<&SavedFinding> {
        self.reproducer.finding.as_ref().filter(|_| self.reproducer.backend.name.target == *self.backend)
    }

    fn detail(&self) -> Option<String> {
        let Diagnosis { sentence, conditions, .. } = &self.finding()?.diagnosis;
        Some(text::printable(&format!("{sentence} {conditions}")).split_whitespace().join(" "))
    }

    /// What a reader must know to see the fault on a GPU of their own.
    fn circumstances(&self, SavedFinding { kind, diagnosis, source, configuration, .. }: &SavedFinding) -> Vec<String> {
        let device = self.reproducer.backend.device.as_ref().filter(|device| device.is_virtual());
        let on_hardware = match (kind, diagnosis.cause) {
            (Kind::OutOfBounds, _) if matches!(self.code, Code::Cuda(_)) => {
                " To see the access, run this under compute-sanitizer."
            }
            (Kind::OutOfBounds, _) => {
                " To see the access, run this with PYTORCH_NO_CUDA_MEMORY_CACHING=1 under compute-sanitizer."
            }
            (_, Some(Cause::Race)) => " A real GPU may seldom take the order that shows it.",
            _ => "",
        };
        let seen_on = device.map(|device| format!("Seen on attnfuzz's {device}, and not on hardware.{on_hardware}"));
        let is_interpreted =
            self.description.device == Device::Emulated && matches!(&self.code, Code::Python(it) if it.is_users);
        let advice = "Seen under an interpreter, and not on hardware. For Triton's, run this with TRITON_INTERPRET=1; \
                      for a GPU, change the device in `tensor`.";
        let seen_on = seen_on.or(is_interpreted.then(|| advice.to_string()));
        let tuned = configuration.iter().map(|one| format!("It failed as {one}: leave only that in @triton.autotune."));
        itertools::chain!(seen_on, source.iter().map(|source| format!("Source: {source}")), tuned).collect()
    }

    pub(super) fn heading(&self, case: &Case, comment: &str) -> String {
        let (title, versions) = (format!("{}: {case}", self.backend), &self.description.versions);
        let versions = (!versions.is_empty()).then(|| format!("Versions: {}", text::versions(versions)));
        let circumstances = self.finding().into_iter().flat_map(|finding| self.circumstances(finding));
        let lines = itertools::chain!([title], self.detail(), circumstances, versions);
        lines.map(|line| textwrap::indent(&textwrap::fill(&text::printable(&line), 110), comment)).join("\n")
    }

    /// The tensors of one call, and the expressions that give them to the function.
    fn call(&self, case: &Case, source: &PythonSource) -> minijinja::Value {
        let limits = &self.description.routes[self.route].limits;
        let call = Call::new(case, limits, self.route);
        let tensors = case.tensors().map(|(input, tensor)| {
            let garbage =
                if let Placement::Cache(part) = input.definition().placement { case.garbage.map(part) } else { None };
            (input, array(case.with_garbage(tensor, case.shape().kv_len, garbage).values(), &tensor.dims()))
        });
        let (options, by_autograd) =
            (serde_json::json!(call.options), case.d_out.is_some() && !limits.takes(Keyword::DOut));
        let arguments = limits.forms().into_iter().map(|form| argument(form, case, &call, &options));
        let own = case.parameters.iter().map(|(name, value)| format!("{name}={}", text::python(value)));
        context! {
            tensors => Serde(tensors.collect_vec()),
            dtype => dtype_name(case),
            inputs => inputs(case, &call).to_vec(),
            given_d_out => by_autograd.then(|| given(Input::DOut, case, &call)),
            arguments => arguments.chain(own).chain(source.fixed.iter().cloned()).collect_vec(),
            compared => case.parts().map(|part| compared(case, &call, part, self.promises(case))).collect_vec(),
        }
    }

    pub(super) fn is_about_bits(&self) -> bool {
        let finding = self.reproducer.finding.as_ref().filter(|found| found.worst.is_none());
        finding.is_some_and(|found| matches!(found.kind, Kind::Nondeterministic | Kind::BatchDependent))
    }

    /// How often the call must be made for the fault to show.
    pub(super) fn runs(&self, case: &Case) -> usize {
        self.finding_in(case).filter(|finding| finding.intermittent).map_or(1, |it| it.diagnosis.runs_to_see_it())
    }

    /// Those that must give the bits of the first, if the finding is that they do not.
    fn second_calls(&self, case: &Case, source: &PythonSource) -> Result<Vec<minijinja::Value>> {
        if !self.is_about_bits() {
            return Ok(Vec::new());
        }
        let seconds = judge::second_calls(case, &self.description.routes[self.route]).into_iter();
        let context = |(second, case): (judge::Second, Case)| {
            context! { sequence => second.first_sequence(), complaint => second.failure("a result").message, call => self.call(&case, source) }
        };
        Ok(seconds.map(context).collect())
    }

    /// The finding, if its worst element is still in the case.
    fn finding_in(&self, case: &Case) -> Option<&SavedFinding> {
        self.reproducer.finding.as_ref().filter(|found| found.worst.is_none_or(|at| at.lies_in(case)))
    }

    /// A gradient that failed where no promise defines it was held to the zeros that its output showed.
    pub(super) fn promises(&self, case: &Case) -> Promises {
        let declared = self.description.routes[self.route].promises;
        let worst =
            self.finding_in(case).and_then(|found| found.worst).filter(|it| it.got.is_some() && it.part.is_gradient());
        let is_undefined = worst.is_some_and(|worst| !declared.defines_gradient(case, worst.part, worst.index));
        if is_undefined { Promises { empty_rows: EmptyRows::Zero, ..declared } } else { declared }
    }

    pub fn script(&self) -> Result<String> {
        let route = &self.description.routes[self.route];
        let case = route.limits.admit(&self.reproducer.case).map_err(anyhow::Error::msg)?;
        let call = Call::new(&case, &route.limits, self.route);
        let earlier = generate::earlier_calls(&case, &route.limits);
        let size = call.inputs.values().chain(call.results.values()).map(|array| array.length).sum::<usize>()
            + earlier.iter().flat_map(Case::tensors).map(|(_, tensor)| tensor.values().len()).sum::<usize>();
        ensure!(size <= MOST_VALUES, "{size} values are too many for a script; run `attnfuzz shrink` on it first");
        match &self.code {
            Code::Python(source) => self.python_script(case, &call, &earlier, source),
            Code::Cuda(file) => self.cuda_program(&case, &call, file),
        }
    }

    fn python_script(&self, case: Case, call: &Call, earlier: &[Case], source: &PythonSource) -> Result<String> {
        let route = &self.description.routes[self.route];
        let (finding, promises) = (self.finding_in(&case), self.promises(&case));
        let offsets = case.sequences.iter().map(|s| s.q_offset);
        let steps = OPTIONS.iter().flat_map(|option| option.script).filter(|(feature, _)| feature.is_in(&case));
        let values = context! {
            heading => self.heading(&case, "# "),
            source => Serde(source),
            dtype => dtype_name(&case),
            code => case.quantised.map(|cache| ["float8_e4m3fn", "float8_e5m2", "int8"][cache.dtype as usize]),
            first => self.call(&case, source),
            seconds => self.second_calls(&case, source)?,
            writes_out => route.limits.takes(Keyword::Out),
            has => Serde(BTreeMap::from_iter(Feature::all().map(|feature| (feature, feature.is_in(&case))))),
            scale => format!("{:?}", case.effective_scale()),
            group => case.shape().group(),
            offsets => case.is_positional().then(|| format!("{:?}", offsets.collect_vec())),
            steps => steps.map(|(_, step)| step(&case)).collect_vec(),
            padded_slots => call.padded_slots(),
            lse_without_sinks => promises.case_of_lse(&case).is_some(),
            unit_roundoff => case.out_dtype().unit_roundoff(),
            lse_factor => format!("{:?}", route.promises.lse_base.factor()),
            empty_lse => route.promises.empty_lse.value().map(|value| literal(value as f32)),
            usual_lse => case.lse && promises.empty_lse == EmptyLse::Usual && promises.empty_rows != EmptyRows::Any,
            nan_gradients => case.d_out.is_some() && promises.empty_rows == EmptyRows::Any && Feature::EmptyRows.is_in(&case),
            runs => self.runs(&case),
            earlier => earlier.iter().map(|case| self.call(case, source)).collect_vec(),
            limits_of_bias => case.pooled.then(|| limits_of_bias(&case, promises)),
            has_views => [&case].into_iter().chain(earlier).any(|case| self.call(case, source).to_string().contains("strided(")),
            isolate => finding.is_some_and(|finding| finding.kind.costs_a_worker()),
            watch_inputs => finding.is_some_and(|finding| matches!(finding.kind, Kind::InputModified | Kind::OutOfBounds)),
        };
        Ok(Environment::new().render_str(include_str!("script.py.j2"), values)? + "\n")
    }

    pub fn markdown(&self) -> Result<String> {
        let script = self.script()?;
        let fence = "`".repeat(script.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
        let facts = [
            ("Back end", Some(self.backend.to_string())),
            ("Case", Some(self.reproducer.case.to_string())),
            ("Result", self.finding().map(|finding| text::first_line(&finding.message).to_string())),
            ("Versions", Some(text::versions(&self.description.versions))),
            ("Ran on", Some(self.description.device.to_string())),
        ];
        let fact = |(name, value): (_, Option<String>)| Some(format!("- **{name}:** {}", text::markdown(&value?)));
        let facts = facts.into_iter().filter_map(fact).join("\n");
        let language = if matches!(self.code, Code::Cuda(_)) { "cuda" } else { "python" };
        let detail = self.detail().map_or(String::new(), |detail| text::markdown(&detail) + "\n\n");
        Ok(format!(
            "{detail}{facts}\n\nThis script compares the output with float64, allowing for worst-case rounding:\n\n{fence}{language}\n{script}{fence}\n"
        ))
    }
}
