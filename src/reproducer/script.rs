//! The parts of a case as Python expressions.

use crate::call::{Array, Call, Encoding};
use crate::case::{BATCH, Case, Dtype, KvLayout, Part, Tensor};
use crate::judge::{self, pooled, pooled::Direction};
use crate::limits::{EmptyRows, Keyword, Promises};
use crate::options::{Form, Input, Placement};
use crate::oracle::{Gradients, RowBound};
use crate::text::python;
use itertools::Itertools;
use ndarray::Array4;
use serde_json::Value;
use textwrap::WordSeparator::AsciiSpace;
use textwrap::WordSplitter::NoHyphenation;

/// A few values are read more easily as they are than as a repeat.
const FEWEST_SAVED: usize = 12;

pub(super) fn literal(x: f32) -> String {
    match x {
        _ if x.is_nan() => "np.nan".to_string(),
        f32::INFINITY => "np.inf".to_string(),
        f32::NEG_INFINITY => "-np.inf".to_string(),
        _ if x.fract() == 0.0 && x.abs() < 1e7 => format!("{}", x as i64),
        _ => format!("{x:?}"),
    }
}

fn wrapped(items: impl Iterator<Item = String>) -> String {
    let list = items.format(", ").to_string();
    // Only at spaces, or a line could end within `1.2e-7`.
    let lines = textwrap::Options::new(110).word_separator(AsciiSpace).word_splitter(NoHyphenation);
    if list.len() > 70 {
        format!("[\n{}\n]", textwrap::indent(&textwrap::fill(&list, lines), "    "))
    } else {
        format!("[{list}]")
    }
}

/// The length of the shortest start that gives all of `bits` when it is repeated, by Knuth, Morris and Pratt's table.
fn period(bits: &[u32]) -> usize {
    let mut borders = vec![0; bits.len()];
    for end in 1..bits.len() {
        let mut border = borders[end - 1];
        while border > 0 && bits[end] != bits[border] {
            border = borders[border - 1];
        }
        borders[end] = border + usize::from(bits[end] == bits[border]);
    }
    bits.len() - borders.last().unwrap_or(&0)
}

/// A NumPy expression of one axis, which says each repeat once: of the whole, of rows of `width`, or of a value.
fn flat(values: &[f32], width: usize) -> String {
    let bits = values.iter().map(|x| x.to_bits()).collect_vec();
    let is_worth_it = |shorter: usize| 2 * shorter + FEWEST_SAVED <= values.len();
    let counts = |counts: Vec<usize>| match counts.iter().all_equal_value() {
        Ok(count) => count.to_string(),
        Err(_) => wrapped(counts.iter().map(usize::to_string)),
    };
    if is_worth_it(period(&bits)) {
        return format!("np.resize({}, {})", flat(&values[..period(&bits)], width), values.len());
    }
    for width in [width, 1].into_iter().filter(|&width| values.len().is_multiple_of(width)) {
        let (lengths, rows): (Vec<_>, Vec<_>) = bits.chunks(width).dedup_with_count().unzip();
        if is_worth_it(rows.len() * width) {
            let kept = flat(&rows.concat().into_iter().map(f32::from_bits).collect_vec(), 1);
            return match width {
                1 => format!("{kept}.repeat({})", counts(lengths)),
                _ => format!("{kept}.reshape(-1, {width}).repeat({}, 0).ravel()", counts(lengths)),
            };
        }
    }
    format!("np.array({}, np.float32)", wrapped(values.iter().map(|&x| literal(x))))
}

/// A NumPy expression for f32 values of some shape.
pub(super) fn array(values: &[f32], shape: &[usize]) -> String {
    if values.len() > 1 && values.iter().map(|x| x.to_bits()).all_equal() {
        return format!("np.full({shape:?}, {}, np.float32)", literal(values[0]));
    }
    format!("{}.reshape({shape:?})", flat(values, shape.last().map_or(1, |&width| width.max(1))))
}

/// What the function is given for one input: the tensor of that name, or a view of the buffer that it lies in.
pub(super) fn given(input: Input, case: &Case, call: &Call) -> String {
    let (Some(tensor), Some(lowered)) = (case.tensor(input), call.inputs.get(&input)) else { return "None".into() };
    let cast = if tensor.dtype() == case.out_dtype() { "" } else { ", cast=False" };
    let (shape, axes, offset) = (lowered.shape(), &lowered.axes, lowered.offset);
    let is_dense = match input.definition().placement {
        Placement::Whole if !tensor.storage.is_contiguous() => false,
        Placement::Whole | Placement::Folded => return format!("tensor({input}.reshape({shape:?}){cast})"),
        Placement::Queries | Placement::Output => !case.layout.packed_q && !case.is_coded(input),
        Placement::Cache(_) => case.layout.kv == KvLayout::Dense && case.quantised.is_none(),
        Placement::Descale | Placement::QueryDescale => false,
    };
    if is_dense && tensor.storage.is_contiguous() {
        let transposed = if axes.is_sorted() { String::new() } else { format!(".transpose({axes:?})") };
        return format!("tensor({input}{transposed}{cast})");
    }
    let [strides, far] =
        [lowered.strides, lowered.given_strides()].map(|all| axes.iter().map(|&axis| all[axis]).collect_vec());
    let convert = match lowered.element {
        Encoding::Code(_) => ", codes",
        _ if cast.is_empty() => "",
        _ => ", lambda x: tensor(x, cast=False)",
    };
    let buffer = array(&lowered.values(), &[lowered.length]);
    let view = format!("strided({buffer}, {shape:?}, {strides:?}, {offset}{convert})");
    if far == strides { view } else { format!("spread({view}, {far:?})") }
}

/// Q, K and V.
pub(super) fn inputs(case: &Case, call: &Call) -> [String; 3] {
    let [q, k, v] = [Input::Q, Input::K, Input::V].map(|input| given(input, case, call));
    let slices = call.v().shape().iter().map(|size| format!(":{size}")).join(", ");
    if case.shared_kv { [q, format!("(cache := {k})"), format!("cache[{slices}]")] } else { [q, k, v] }
}

/// `options` are the call's.
pub(super) fn argument((keyword, form): (Keyword, Form), case: &Case, call: &Call, options: &Value) -> String {
    let (name, dims) = (keyword.to_string(), call.shape.mask_dims());
    let (value, input) = (&options[&name], Input::all().find(|input| input.to_string() == name));
    let value = match (form, input) {
        (Form::Tensor, Some(input)) => given(input, case, call),
        (Form::Mask, Some(input)) => {
            let shown = call.inputs.get(&input).map_or(vec![1.0; dims.iter().product()], Array::values);
            format!("tensor({} > 0)", array(&shown, &dims))
        }
        (Form::Sides, _) if value["left"].is_null() && value["right"].is_null() => "None".to_string(),
        (Form::Sides, _) => format!("({}, {})", python(&value["left"]), python(&value["right"])),
        (Form::Int32, _) => format!("tensor(np.array({}, np.int32))", python(value)),
        (Form::Truths, _) => format!("tensor(np.array({}))", python(value)),
        (Form::Out, _) => format!("(written := tensor(np.full({:?}, np.nan, np.float32)))", call.out().shape()),
        (Form::Int64, _) => format!("tensor(np.array({}, np.int64))", python(value)),
        (Form::Plain | Form::UnlessNone | Form::Tensor | Form::Mask, _) => python(value),
    };
    format!("{name}={value}")
}

/// Each element's right value, and its bound rounded up to three digits. The bound is the largest f32 where any finite
/// value will do, and infinite where nothing is judged.
pub(super) fn expected(case: &Case, part: Part, promises: Promises) -> Array4<(f64, f32)> {
    let dims = case.dims_of(part);
    let mut expected = Array4::from_elem(dims, (0.0, f32::INFINITY));
    let mut set = |(index, value, bound): ([usize; 4], f64, f64)| {
        let bound = format!("{:.2e}", bound * 1.01).parse().map_or(f32::MAX, |bound: f32| bound.min(f32::MAX));
        expected[index] = (value, bound);
    };
    let must_be_finite = promises.empty_rows == EmptyRows::Finite;
    let rows = case.rows().cartesian_product(0..dims[1]).map(|((b, row), h)| [b, h, row]);
    if let Some(gradients) = Gradients::for_part(case, part, promises.arithmetic()) {
        judge::judged_gradient(case, part, &gradients, promises).for_each(&mut set);
        let open = judge::open_gradient(case, part, &gradients, promises);
        open.filter(|_| must_be_finite).for_each(|(index, ..)| set((index, 0.0, f64::INFINITY)));
    } else if part == Part::Lse {
        // A back end may return it in the input dtype; the script adds that rounding.
        let stored = Tensor::outline([1; 4], Dtype::F32);
        let judged = rows.filter_map(|row| Some((row, judge::lse_bound(case, row, &stored, promises)?)));
        judged.for_each(|([b, h, row], (value, bound))| set(([b, h, row, 0], value, bound)));
    } else {
        for index @ [b, h, row] in rows.filter(|&row| must_be_finite || promises.covers(case, row)) {
            let RowBound { values, bounds } = RowBound::new(case, index, promises.arithmetic());
            let is_covered = promises.covers(case, index);
            for (column, (value, bound)) in values.into_iter().zip(bounds).enumerate() {
                set(([b, h, row, column], value, if is_covered { bound } else { f64::INFINITY }));
            }
        }
    }
    expected
}

/// What the slope of the errors may be along the gain, the scale and the sign, before chance is allowed for.
pub(super) fn limits_of_bias(case: &Case, promises: Promises) -> String {
    format!("{:?}", Direction::FITTED.map(|direction| pooled::allowance(case, promises, direction) as f32))
}

/// How the script compares one result. `ordered` brings `got` to batch, head, row and column.
pub(super) fn compared(case: &Case, call: &Call, part: Part, promises: Promises) -> minijinja::Value {
    let (layout, dims) = (&call.results[&part], case.dims_of(part));
    let starts = (0..dims[BATCH]).map(|b| call.packed_rows(part, b)).map(|rows| (rows.start, rows.end)).collect_vec();
    let place = |axis| layout.axes.iter().position(|&named| named == axis).unwrap_or(0);
    let ordered = match (part, layout.axes.contains(&BATCH)) {
        (Part::Lse, true) => "got[..., None]".to_string(),
        (Part::Lse, false) => format!("unpacked(got.T[..., None], {starts:?}, {dims:?})"),
        (_, false) => format!("unpacked(got, {starts:?}, {dims:?})"),
        _ if layout.axes.is_sorted() => "got".to_string(),
        _ => format!("got.transpose({:?})", [0, 1, 2, 3].map(place)),
    };
    let bounds = expected(case, part, promises).iter().map(|&(_, bound)| bound).collect_vec();
    let (shape, bound) = (format!("{:?}", layout.shape()), array(&bounds, &dims));
    minijinja::context! { name => part.to_string(), shape, bound, ordered }
}

#[test]
fn no_number_is_split_between_lines() {
    let values: Vec<f32> = (1..500).map(|i| i as f32 * 1.3e-9).collect();
    assert!(array(&values, &[499]).lines().all(|line| !line.ends_with('-')));
}

#[test]
fn repeats_are_said_once() {
    let needle = [vec![0.0; 4000], vec![7.0], vec![0.0; 95]].concat();
    assert_eq!(array(&needle, &[4096, 1]), "np.array([0, 7, 0], np.float32).repeat([4000, 1, 95]).reshape([4096, 1])");
    let rows = [1.0, 2.0, 3.0].repeat(100);
    assert_eq!(array(&rows, &[100, 3]), "np.resize(np.array([1, 2, 3], np.float32), 300).reshape([100, 3])");
}
