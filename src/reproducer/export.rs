//! A case as a Python script that needs no attnfuzz, for an upstream bug report.

use super::Reproducer;
use crate::backend::{Description, Kind, PythonSource};
use crate::case::{Array, AxisOrder, Call, Case, EmptyRows, Keyword, KvLayout, Promises, Storage, Tensor};
use crate::oracle::RowBound;
use crate::text;
use anyhow::{Result, ensure};
use itertools::Itertools;
use minijinja::value::Serde;
use minijinja::{Environment, context};

const MOST_VALUES: usize = 200_000;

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
    format!(
        "strided({}, {:?}, {strides:?}, {})",
        array(&lowered.values(), &[lowered.length]),
        lowered.shape(),
        lowered.offset
    )
}

fn argument(keyword: Keyword, call: &Call) -> String {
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
        Keyword::Mask => {
            let dims = call.shape.mask_dims();
            let shown = call.mask.as_ref().map_or(vec![1.0; dims.iter().product()], Array::values);
            format!("mask=tensor({} > 0)", array(&shown, &dims))
        }
    }
}

/// Each element's bound, rounded up to three digits. A row that is not judged has an infinite one.
fn bounds(case: &Case, promises: Promises) -> Vec<f32> {
    let [batch, heads, rows, width] = case.shape().out_dims();
    let of_row = |(b, h, row): (usize, usize, usize)| {
        let judged = row < case.sequences[b].q_len
            && (promises.empty_rows == EmptyRows::Zero || case.visible_keys(b, h, row).next().is_some());
        let short = |bound: f64| format!("{:.2e}", bound * 1.01).parse().unwrap_or(f32::INFINITY);
        if judged {
            RowBound::new(case, [b, h, row], promises.precision).bounds.into_iter().map(short).collect()
        } else {
            vec![f32::INFINITY; width]
        }
    };
    itertools::iproduct!(0..batch, 0..heads, 0..rows).flat_map(of_row).collect()
}

/// The visibility rule with only the terms that the case uses.
fn visibility(case: &Case) -> Vec<String> {
    let each = |field: fn(&crate::case::Sequence) -> i64| {
        format!("np.array({:?})[:, None, None, None]", case.sequences.iter().map(field).collect_vec())
    };
    let has = |feature: crate::case::Feature| feature.is_in(case);
    let mut lines = Vec::new();
    if case.is_positional() {
        let offset =
            if has(crate::case::Feature::Offset) { format!(" + {}", each(|s| s.q_offset)) } else { String::new() };
        lines.push(format!("position = np.arange({})[:, None]{offset}", case.shape().q_len));
    }
    lines.extend(case.causal.then(|| "visible &= key <= position".to_string()));
    lines.extend(case.window.left.map(|left| format!("visible &= key >= position - {left}")));
    lines.extend(case.window.right.map(|right| format!("visible &= key <= position + {right}")));
    lines.extend(
        has(crate::case::Feature::LeftPadding).then(|| format!("visible &= key >= {}", each(|s| s.kv_start as i64))),
    );
    lines.extend(
        has(crate::case::Feature::RightPadding).then(|| format!("visible &= key < {}", each(|s| s.kv_end as i64))),
    );
    lines.extend(case.mask.as_ref().map(|mask| format!("visible &= {} > 0", array(mask.values(), &mask.dims()))));
    lines
}

impl Export<'_> {
    fn versions(&self) -> String {
        self.description.versions.iter().map(|(name, version)| format!("{name} {version}")).join(", ")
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
        let size = call.inputs().map(|(_, array)| array.length).sum::<usize>() + call.out.length;
        ensure!(
            size <= MOST_VALUES,
            "the case has {size} values, too many for a script; run `attnfuzz shrink` on it first"
        );
        let (k, v) = (
            case.with_garbage(&case.k, case.garbage.map(|g| g.key())),
            case.with_garbage(&case.v, case.garbage.map(|g| g.value())),
        );
        let dense = case.layout.kv == KvLayout::Dense;
        let inputs = [
            given("q", &case.q, &call.q, !case.layout.packed_q),
            given("k", &case.k, &call.k, dense),
            given("v", &case.v, &call.v, dense),
        ];
        let arguments = self
            .source
            .keywords
            .iter()
            .map(|&keyword| argument(keyword, &call))
            .chain(self.source.fixed.iter().cloned());
        let finding = self.reproducer.finding.as_ref();
        let heading = [format!("{}: {case}", self.backend)]
            .into_iter()
            .chain(self.detail())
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
            bound => array(&bounds(&case, route.promises), &case.shape().out_dims()),
            strided => inputs.iter().any(|input| input.starts_with("strided")),
            inputs => inputs.to_vec(),
            arguments => arguments.collect_vec(),
            out_shape => format!("{:?}", call.out.shape()),
            starts => case.layout.packed_q.then(|| format!("{:?}", call.options.cu_seqlens_q)),
            out_axes => (call.out.axes != AxisOrder::Bhsd.axes()).then(|| format!("{:?}", (0..4).map(|axis| call.out.axes.iter().position(|&named| named == axis).unwrap_or(0)).collect_vec())),
            runs => if finding.is_some_and(|finding| finding.intermittent) { 64 } else { 1 },
            isolate => finding.is_some_and(|finding| matches!(finding.kind, Kind::Crash | Kind::Hang)),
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
