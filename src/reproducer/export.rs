//! A case as a Python script that needs no attnfuzz, for an upstream bug report.

use super::Reproducer;
use crate::backend::{Description, Kind, PythonSource};
use crate::case::{
    Array, AxisOrder, BATCH, Call, Case, Dtype, Element, EmptyLse, EmptyRows, Feature, Input, Keyword, KvLayout, Part,
    Promises, Storage, Tensor,
};
use crate::diagnose::Cause;
use crate::judge;
use crate::oracle::{Gradients, RowBound};
use crate::text;
use anyhow::{Result, ensure};
use itertools::Itertools;
use minijinja::value::Serde;
use minijinja::{Environment, context};

const MOST_VALUES: usize = 600_000;

pub struct Export<'a> {
    pub reproducer: &'a Reproducer,
    pub backend: &'a str,
    pub description: &'a Description,
    pub route: usize,
    pub source: PythonSource,
}

fn literal(x: f32) -> String {
    match x {
        _ if x.is_nan() => "np.nan".to_string(),
        f32::INFINITY => "np.inf".to_string(),
        f32::NEG_INFINITY => "-np.inf".to_string(),
        _ if x.fract() == 0.0 && x.abs() < 1e7 => format!("{}", x as i64),
        _ => format!("{x:?}"),
    }
}

/// A NumPy expression for f32 values of some shape.
fn array(values: &[f32], shape: &[usize]) -> String {
    if values.len() > 1 && values.iter().map(|x| x.to_bits()).all_equal() {
        return format!("np.full({shape:?}, {}, np.float32)", literal(values[0]));
    }
    let list = values.iter().map(|&x| literal(x)).join(", ");
    let list =
        if list.len() > 70 { format!("\n{}\n", textwrap::indent(&textwrap::fill(&list, 110), "    ")) } else { list };
    format!("np.array([{list}], np.float32).reshape({shape:?})")
}

fn python<T: ToString>(value: Option<T>) -> String {
    value.map_or("None".to_string(), |value| value.to_string())
}

/// What the function is given for one input: the tensor itself, or a view of the buffer that it lies in.
fn given(name: &str, tensor: &Tensor, lowered: &Array, plain: bool) -> String {
    if plain && tensor.storage == Storage::default() {
        let axes = &lowered.axes;
        return if *axes == AxisOrder::Bhsd.axes() {
            format!("tensor({name})")
        } else {
            format!("tensor({name}.transpose({axes:?}))")
        };
    }
    let strides = lowered.axes.iter().map(|&axis| lowered.strides[axis]).collect_vec();
    let view = format!(
        "strided({}, {:?}, {strides:?}, {})",
        array(&lowered.values(), &[lowered.length]),
        lowered.shape(),
        lowered.offset
    );
    let far = lowered.axes.iter().map(|&axis| lowered.given_strides()[axis]).collect_vec();
    if far == strides { view } else { format!("spread({view}, {far:?})") }
}

fn argument(keyword: Keyword, call: &Call) -> String {
    let if_given = |input: Input, value: &str| {
        format!("{input}={}", if call.inputs.contains_key(&input) { value } else { "None" })
    };
    let (options, window) = (&call.options, call.options.window);
    let integers = |name: &str, values: &dyn std::fmt::Debug, bits: u8| {
        format!("{name}=tensor(np.array({values:?}, np.int{bits}))")
    };
    match keyword {
        Keyword::Scale => "scale=scale".to_string(),
        Keyword::Causal => format!("causal={}", if options.causal { "True" } else { "False" }),
        Keyword::Window if window == crate::case::Window::OPEN => "window=None".to_string(),
        Keyword::Window => format!("window=({}, {})", python(window.left), python(window.right)),
        Keyword::Softcap => format!("softcap={}", python(options.softcap.map(|cap| format!("{cap:?}")))),
        Keyword::QOffset => integers("q_offset", &options.q_offset, 64),
        Keyword::KvStart => integers("kv_start", &options.kv_start, 64),
        Keyword::KvEnd => integers("kv_end", &options.kv_end, 64),
        Keyword::CuSeqlensQ => integers("cu_seqlens_q", &options.cu_seqlens_q, 32),
        Keyword::CuSeqlensK => integers("cu_seqlens_k", &options.cu_seqlens_k, 32),
        Keyword::BlockTable => integers("block_table", &options.block_table, 32),
        Keyword::MaxSeqlenQ => format!("max_seqlen_q={}", options.max_seqlen_q),
        Keyword::MaxSeqlenK => format!("max_seqlen_k={}", options.max_seqlen_k),
        Keyword::Bias => {
            let is_f32 = call.inputs.get(&Input::Bias).is_some_and(|bias| bias.element == Element::F32);
            if_given(Input::Bias, if is_f32 { "tensor(bias, cast=False)" } else { "tensor(bias)" })
        }
        Keyword::AlibiSlopes => if_given(Input::AlibiSlopes, "tensor(alibi_slopes.ravel(), cast=False)"),
        Keyword::Sinks => if_given(Input::Sinks, "tensor(sinks.ravel(), cast=False)"),
        Keyword::DOut => if_given(Input::DOut, "given_d_out"),
        Keyword::Mask => {
            let dims = call.shape.mask_dims();
            let shown = call.inputs.get(&Input::Mask).map_or(vec![1.0; dims.iter().product()], Array::values);
            format!("mask=tensor({} > 0)", array(&shown, &dims))
        }
    }
}

/// Each element's bound, rounded up to three digits. It is the largest f32 where any finite value will do,
/// and infinite where nothing is judged.
fn bounds(case: &Case, part: Part, promises: Promises) -> Vec<f32> {
    let dims = case.dims_of(part);
    let mut bounds = ndarray::Array4::from_elem(dims, f32::INFINITY);
    let mut set = |index: [usize; 4], bound: f64| {
        bounds[index] = format!("{:.2e}", bound * 1.01).parse().map_or(f32::MAX, |bound: f32| bound.min(f32::MAX))
    };
    let must_be_finite = promises.empty_rows == EmptyRows::Finite;
    let rows = case.rows().cartesian_product(0..dims[1]).map(|((b, row), h)| [b, h, row]);
    match (part, &case.d_out) {
        (Part::Lse, _) => {
            // A back end may return it in the input dtype; the script adds that rounding.
            let stored = Tensor::exact([1; 4], Dtype::F32, vec![0.0]);
            rows.filter_map(|row| Some((row, judge::lse_bound(case, row, &stored, promises)?.1)))
                .for_each(|([b, h, row], bound)| set([b, h, row, 0], bound));
        }
        (Part::Out, _) | (_, None) => {
            for index @ [b, h, row] in rows {
                let is_covered = promises.covers(case, index);
                let bounds = RowBound::new(case, index, promises.precision).bounds;
                for (c, bound) in bounds.into_iter().enumerate().filter(|_| is_covered || must_be_finite) {
                    set([b, h, row, c], if is_covered { bound } else { f64::INFINITY });
                }
            }
        }
        (_, Some(d_out)) => {
            let gradients = Gradients::new(case, d_out, promises.precision);
            judge::judged_gradient(case, part, gradients.get(part), promises)
                .for_each(|(index, _, bound)| set(index, bound));
            judge::open_gradient(case, part, gradients.get(part), promises)
                .filter(|_| must_be_finite)
                .for_each(|(index, ..)| set(index, f64::INFINITY));
        }
    }
    bounds.into_iter().collect()
}

/// How the script compares one result.
#[derive(serde::Serialize)]
struct Compared {
    name: String,
    shape: String,
    bound: String,
    /// Python that brings `got` to batch, head, row and column.
    ordered: String,
}

impl Compared {
    fn new(case: &Case, call: &Call, part: Part, promises: Promises) -> Compared {
        let (layout, dims) = (&call.results[&part], case.dims_of(part));
        let starts = if part.follows_keys() { &call.options.cu_seqlens_k } else { &call.options.cu_seqlens_q };
        let place = |axis| layout.axes.iter().position(|&named| named == axis).unwrap_or(0);
        let ordered = match (part, layout.axes.contains(&BATCH)) {
            (Part::Lse, true) => "got[..., None]".to_string(),
            (Part::Lse, false) => format!("unpacked(got.T[..., None], {starts:?}, {dims:?})"),
            (_, false) => format!("unpacked(got, {starts:?}, {dims:?})"),
            _ if layout.axes.is_sorted() => "got".to_string(),
            _ => format!("got.transpose({:?})", [0, 1, 2, 3].map(place)),
        };
        Compared {
            name: part.to_string(),
            shape: format!("{:?}", layout.shape()),
            bound: array(&bounds(case, part, promises), &dims),
            ordered,
        }
    }
}

/// The visibility rule with only the terms that the case uses.
fn visibility(case: &Case) -> Vec<String> {
    let each = |field: fn(&crate::case::Sequence) -> i64| {
        format!("np.array({:?})[:, None, None, None]", case.sequences.iter().map(field).collect_vec())
    };
    let has = |feature: Feature| feature.is_in(case);
    let mut lines = Vec::new();
    if case.is_positional() {
        let offset = if has(Feature::Offset) { format!(" + {}", each(|s| s.q_offset)) } else { String::new() };
        lines.push(format!("position = np.arange({})[:, None]{offset}", case.shape().q_len));
    }
    lines.extend(case.causal.then(|| "visible &= key <= position".to_string()));
    lines.extend(case.window.left.map(|left| format!("visible &= key >= position - {left}")));
    lines.extend(case.window.right.map(|right| format!("visible &= key <= position + {right}")));
    lines.extend(has(Feature::LeftPadding).then(|| format!("visible &= key >= {}", each(|s| s.kv_start as i64))));
    lines.extend(has(Feature::RightPadding).then(|| format!("visible &= key < {}", each(|s| s.kv_end as i64))));
    lines.extend(case.bias.as_ref().map(|_| "visible &= bias > -np.inf".to_string()));
    lines.extend(case.mask.as_ref().map(|mask| format!("visible &= {} > 0", array(mask.values(), &mask.dims()))));
    lines
}

impl Export<'_> {
    fn versions(&self) -> String {
        self.description.versions.iter().map(|(name, version)| format!("{name} {version}")).join(", ")
    }

    /// What a reader must know to see the fault on a GPU of their own.
    fn circumstances(&self) -> Vec<String> {
        let Some(finding) = self.reproducer.finding.as_ref().filter(|_| self.detail().is_some()) else {
            return Vec::new();
        };
        let device = self.reproducer.backend.device.as_ref().filter(|device| device.is_virtual());
        let on_hardware = match (finding.kind, finding.diagnosis.cause) {
            (Kind::OutOfBounds, _) => {
                " To see the access, run this with PYTORCH_NO_CUDA_MEMORY_CACHING=1 under compute-sanitizer."
            }
            (_, Some(Cause::Race)) => " A real GPU may seldom take the order that shows it.",
            _ => "",
        };
        let sentences = [
            device.map(|device| format!("Seen on attnfuzz's {device}, and not on hardware.{on_hardware}")),
            finding.source.as_ref().map(|source| format!("Source: {source}")),
            finding
                .configuration
                .as_ref()
                .map(|chosen| format!("It failed as {chosen}: leave only that in @triton.autotune.")),
        ];
        sentences.into_iter().flatten().collect()
    }

    /// The saved diagnosis, if it is about this back end.
    fn detail(&self) -> Option<String> {
        let about_this = crate::backend::Spec::split_interpreter(&self.reproducer.backend.name).0 == self.backend;
        let diagnosis = &self.reproducer.finding.as_ref().filter(|_| about_this)?.diagnosis;
        Some(text::printable(&format!("{} {}", diagnosis.sentence, diagnosis.conditions)).split_whitespace().join(" "))
    }

    pub fn script(&self) -> Result<String> {
        let route = &self.description.routes[self.route];
        let case = route.limits.admit(&self.reproducer.case).map_err(anyhow::Error::msg)?;
        let call = Call::new(&case, &route.limits, self.route);
        let size = call.inputs.values().chain(call.results.values()).map(|array| array.length).sum::<usize>();
        ensure!(
            size <= MOST_VALUES,
            "the case has {size} values, too many for a script; run `attnfuzz shrink` on it first"
        );
        let (k, v) = (
            case.with_garbage(&case.k, case.shape().kv_len, case.garbage.map(|g| g.key())),
            case.with_garbage(&case.v, case.shape().kv_len, case.garbage.map(|g| g.value())),
        );
        let dense = case.layout.kv == KvLayout::Dense;
        let inputs = [
            given("q", &case.q, call.q(), !case.layout.packed_q),
            given("k", &case.k, call.k(), dense),
            given("v", &case.v, call.v(), dense),
        ];
        let arguments = self
            .source
            .keywords
            .iter()
            .map(|&keyword| argument(keyword, &call))
            .chain(self.source.fixed.iter().cloned());
        let finding =
            self.reproducer.finding.as_ref().filter(|finding| finding.worst.is_none_or(|worst| worst.lies_in(&case)));
        // A gradient that failed where no promise defines it was held to the zeros that its output showed.
        let was_held_to_zeros = finding.and_then(|finding| finding.worst).is_some_and(|worst| {
            worst.got.is_some()
                && worst.part.is_gradient()
                && !route.promises.defines_gradient(&case, worst.part, worst.index)
        });
        let promises =
            if was_held_to_zeros { Promises { empty_rows: EmptyRows::Zero, ..route.promises } } else { route.promises };
        let heading = [format!("{}: {case}", self.backend)]
            .into_iter()
            .chain(self.detail())
            .chain(self.circumstances())
            .chain([format!("Versions: {}", self.versions())]);
        let heading =
            heading.map(|line| textwrap::indent(&textwrap::fill(&text::printable(&line), 110), "# ")).join("\n");
        let written = |tensor: &Tensor| array(tensor.values(), &tensor.dims());
        let values = context! {
            heading,
            source => Serde(&self.source),
            dtype => ["float32", "float16", "bfloat16"][case.dtype() as usize],
            q => written(&case.q),
            k => written(&k),
            v => written(&v),
            scale => format!("{:?}", case.effective_scale()),
            softcap => case.softcap.map(|cap| format!("{cap:?}")),
            group => case.shape().group(),
            nan_padding => case.garbage == Some(crate::case::Garbage::Nan),
            visibility => visibility(&case),
            bias => case.bias.as_ref().map(written),
            alibi_slopes => case.alibi_slopes.as_ref().map(written),
            sinks => case.sinks.as_ref().map(written),
            d_out => case.d_out.as_ref().map(written),
            given_d_out => case.d_out.as_ref().map(|d_out| given("d_out", d_out, &call.inputs[&Input::DOut], !case.layout.packed_q)),
            autograd => case.d_out.is_some() && !self.source.keywords.contains(&Keyword::DOut),
            lse => case.lse,
            unit_roundoff => case.dtype().unit_roundoff(),
            lse_factor => format!("{:?}", route.promises.lse_base.factor()),
            empty_lse => route.promises.empty_lse.value().map(|value| literal(value as f32)),
            usual_lse => case.lse && promises.empty_lse == EmptyLse::Usual && promises.empty_rows != EmptyRows::Any,
            nan_gradients => case.d_out.is_some() && promises.empty_rows == EmptyRows::Any && Feature::EmptyRows.is_in(&case),
            compared => Serde(case.parts().map(|part| Compared::new(&case, &call, part, promises)).collect_vec()),
            far => inputs.iter().any(|input| input.starts_with("spread")),
            packed => case.layout.packed_q || case.layout.kv == KvLayout::Packed,
            strided => inputs.iter().any(|input| input.contains("strided(")),
            inputs => inputs.to_vec(),
            arguments => arguments.collect_vec(),
            runs => if finding.is_some_and(|finding| finding.intermittent) { 64 } else { 1 },
            isolate => finding.is_some_and(|finding| finding.kind.costs_a_worker()),
            watch_inputs => finding.is_some_and(|finding| matches!(finding.kind, Kind::InputModified | Kind::OutOfBounds)),
        };
        Ok(Environment::new().render_str(include_str!("script.py.j2"), values)? + "\n")
    }

    pub fn markdown(&self) -> Result<String> {
        let script = self.script()?;
        let fence = "`".repeat(script.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
        let failure = self
            .reproducer
            .finding
            .as_ref()
            .filter(|_| self.detail().is_some())
            .map(|finding| finding.message.lines().next().unwrap_or_default());
        let facts = [
            ("Back end", Some(self.backend.to_string())),
            ("Case", Some(self.reproducer.case.to_string())),
            ("Result", failure.map(String::from)),
        ];
        let facts = facts
            .into_iter()
            .chain([("Versions", Some(self.versions())), ("Ran on", Some(self.description.device.to_string()))]);
        let facts =
            facts.filter_map(|(name, value)| Some(format!("- **{name}:** {}", text::markdown(&value?)))).join("\n");
        let detail = self.detail().map_or(String::new(), |detail| text::markdown(&detail) + "\n\n");
        Ok(format!(
            "{detail}{facts}\n\nThis script compares the output with float64, allowing for worst-case rounding:\n\n{fence}python\n{script}{fence}\n"
        ))
    }
}
