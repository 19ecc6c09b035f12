//! Measures a back end's conventions with a few designed cases.
//!
//! The cases go past what the back end has declared, since the point is to
//! find out. In each, Q is zero or has one live coordinate, so that the output
//! can be read directly.

mod bench;

use crate::backend::Backend;
use crate::case::{
    Align, COLUMN, Case, Causal, Dtype, Garbage, HEAD, Lengths, Limits, LseBase, Precision, Promises, ROW, Recipe,
    Scales, Window, Windows,
};
use crate::judge::{self, Verdict};
use crate::oracle::Reference;
use crate::text::number;
use anyhow::Result;
use bench::Bench;
use itertools::Itertools;
use serde::Serialize;

/// Stands where a back end has no way to be asked.
const NOT_OFFERED: &str = "-";

#[derive(Clone, Debug, Serialize)]
pub struct Conventions {
    pub default_scale: String,
    pub causal_alignment: String,
    pub left_window_edge: String,
    pub right_window_edge: String,
    pub gqa_pairing: String,
    pub empty_row: String,
    pub nan_in_padding: String,
    pub lse_base: String,
    pub empty_lse: String,
    /// For each dtype that runs, the tightest model that fits; `None` if no model does.
    pub precision: Vec<(Dtype, Option<Precision>)>,
}

pub fn probe(backend: &mut dyn Backend) -> Result<Conventions> {
    let mut precision = Vec::new();
    for dtype in Dtype::ALL {
        precision.extend(tightest_model(&mut Bench::new(backend, dtype))?.map(|model| (dtype, model)));
    }
    let bench = &mut Bench::new(backend, precision.first().map_or(Dtype::F32, |(dtype, _)| *dtype));
    let causal_alignment = causal_alignment(bench)?;
    let (is_bottom_right, (lse_routes, lse_base)) = (causal_alignment == "bottom-right", lse_base(bench)?);
    let every_route = bench.routes(|_| true);
    Ok(Conventions {
        default_scale: default_scale(bench)?,
        left_window_edge: window_edge(bench, true)?,
        right_window_edge: window_edge(bench, false)?,
        gqa_pairing: gqa_pairing(bench)?,
        empty_row: empty_row(bench, every_route, is_bottom_right, false)?,
        empty_lse: empty_row(bench, lse_routes, is_bottom_right, true)?,
        lse_base,
        causal_alignment,
        nan_in_padding: nan_in_padding(bench)?,
        precision,
    })
}

fn reading(result: Option<Result<String, String>>) -> String {
    result.map_or(NOT_OFFERED.to_string(), |result| result.unwrap_or_else(|_| "refused".to_string()))
}

/// Key 0 scores 2 before scaling and the others 0, so its weight gives the scale away.
fn default_scale(bench: &mut Bench) -> Result<String> {
    let Some((route, mut case)) = bench.case(|_| true, 4, 4) else { return Ok(reading(None)) };
    if bench.limits(route).scales != Scales::Default && !bench.has_default_scale() {
        return Ok("must be given".to_string());
    }
    case.q = case.q.rebuilt(case.q.dims(), |index| f32::from(index[COLUMN] == 0));
    case.k = case.k.rebuilt(case.k.dims(), |index| 2.0 * f32::from(index[COLUMN] == 0 && index[ROW] == 0));
    case.v = case.v.rebuilt(case.v.dims(), |index| f32::from(index[ROW] == 0));
    let (shape, last) = (case.shape(), case.shape().q_len - 1);
    let output = bench.run(route, &case, |call| call.options.scale = None)?;
    Ok(reading(Some(output.map(|output| {
        let weight = f64::from(output.at([0, 0, last, 0]));
        let scale = (weight / (1.0 - weight) * (case.span(0, last).len() - 1) as f64).ln() / 2.0;
        let known = [(case.default_scale(), "1/sqrt(D)"), (1.0, "1"), (1.0 / shape.head_dim as f64, "1/D")];
        known
            .into_iter()
            .find(|(value, _)| (scale / value - 1.0).abs() < 0.1)
            .map_or(number(scale), |(_, name)| name.to_string())
    }))))
}

fn causal_alignment(bench: &mut Bench) -> Result<String> {
    let mut found = Vec::new();
    for wanted in bench.routes(|limits| limits.causal != Causal::Never) {
        let align = bench.limits(wanted).align;
        let Some((route, mut case)) =
            bench.case_on(wanted, 2, 5).filter(|_| bench.limits(wanted).lengths != Lengths::Equal)
        else {
            found.push("Lq = Lk only".to_string());
            continue;
        };
        let shape = case.shape();
        let told = if matches!(align, Align::Any | Align::Shared) { 1 } else { 0 };
        (case.causal, case.sequences[0].q_offset) = (true, told);
        let bottom_right = shape.kv_len - shape.q_len;
        found.push(reading(Some(bench.sees(route, &case, 0, &[0, 1, 2, bottom_right, bottom_right + 1])?.map(
            |seen| {
                match (seen.as_slice(), told) {
                    ([true, true, false, ..], 1) => "by q_offset",
                    ([true, false, ..], _) => "top-left",
                    ([true, .., true, false], _) => "bottom-right",
                    _ => "other",
                }
                .to_string()
            },
        ))));
    }
    Ok(reading((!found.is_empty()).then(|| Ok(found.into_iter().unique().join(" or ")))))
}

fn window_edge(bench: &mut Bench, left: bool) -> Result<String> {
    let offered = |limits: &Limits| {
        limits.windows != Windows::None
            && (left || (limits.windows != Windows::Left && limits.causal != Causal::Always))
    };
    let Some((route, mut case)) = bench.case(offered, 9, 9) else { return Ok(reading(None)) };
    case.window = Window { left: Some(2), right: (bench.limits(route).windows != Windows::Left).then_some(2) };
    let keys = if left { [3, 2, 1] } else { [5, 6, 7] };
    Ok(reading(Some(bench.sees(route, &case, 4, &keys)?.map(|seen| {
        match seen.as_slice() {
            [true, true, false] => "included",
            [true, false, false] => "excluded",
            [true, true, true] => "passed over",
            _ => "other",
        }
        .to_string()
    }))))
}

fn gqa_pairing(bench: &mut Bench) -> Result<String> {
    let found = bench.case(|limits| limits.groups.contains(2), 4, 4).or_else(|| bench.case(|_| true, 4, 4));
    let Some((route, mut case)) = found else { return Ok(reading(None)) };
    let with_heads = |mut dims: [usize; 4], heads| {
        dims[HEAD] = heads;
        dims
    };
    case.q = case.q.refilled(with_heads(case.q.dims(), 4), Recipe::constant(0.0));
    case.k = case.k.refilled(with_heads(case.k.dims(), 2), Recipe::constant(0.0));
    case.v = case.v.rebuilt(with_heads(case.v.dims(), 2), |index| index[HEAD] as f32 + 1.0);
    let Ok(output) = bench.run(route, &case, |_| {})? else { return Ok(reading(None)) };
    Ok(match [0, 1, 2, 3].map(|head| output.at([0, head, 0, 0]).round() as i32) {
        [1, 1, 2, 2] => "h / group",
        [1, 2, 1, 2] => "h % kv_heads",
        _ => "other",
    }
    .to_string())
}

/// The routes that return a log-sum-exp, and its base. With equal scores of 0 it is the log of the number of keys.
fn lse_base(bench: &mut Bench) -> Result<(Vec<usize>, String)> {
    let (mut routes, mut found) = (Vec::new(), Vec::new());
    let declared = bench.routes(|limits| limits.lse);
    for wanted in if declared.is_empty() { bench.routes(|_| true).into_iter().take(1).collect() } else { declared } {
        let Some((route, case)) = bench.case_on(wanted, 8, 8) else { continue };
        let (case, last) = (bench.limits(route).realign(&case), case.shape().q_len - 1);
        let Ok(lse) = bench.run(route, &case.with(|case| case.lse = true), |_| {})? else { continue };
        let ratio = f64::from(lse.at([0, 0, last, 0])) / (case.span(0, last).len() as f64).ln();
        // A kernel file that has none leaves the buffer as it was.
        if ratio.is_nan() {
            continue;
        }
        let bases = [(LseBase::Natural, "natural"), (LseBase::Two, "base-2")];
        found.push(
            bases
                .into_iter()
                .find(|(base, _)| (ratio / base.factor() - 1.0).abs() < 0.02)
                .map_or("other", |(_, name)| name),
        );
        routes.push(route);
    }
    Ok((routes, reading((!found.is_empty()).then(|| Ok(found.into_iter().unique().join(" or "))))))
}

fn empty_row(bench: &mut Bench, routes: Vec<usize>, is_bottom_right: bool, lse: bool) -> Result<String> {
    let mut found = Vec::new();
    for wanted in routes {
        let limits = bench.limits(wanted).clone();
        let Some((route, mut case)) = bench.case_on(wanted, 4, if limits.lengths == Lengths::Any { 2 } else { 4 })
        else {
            continue;
        };
        let shape = case.shape();
        if limits.mask {
            case.mask =
                Some(crate::case::Tensor::from_fn(shape.mask_dims(), Dtype::F32, |index| f32::from(index[ROW] > 0)));
        } else if limits.causal != Causal::Never && limits.kv_start {
            (case.causal, case.sequences[0].kv_start) = (true, 1);
        } else if limits.causal != Causal::Never
            && (is_bottom_right || limits.align == Align::Any)
            && shape.q_len > shape.kv_len
        {
            (case.causal, case.sequences[0].q_offset) = (true, shape.kv_len as i64 - shape.q_len as i64);
        } else if limits.kv_end && limits.empty_sequences && limits.lengths == Lengths::Any && !limits.packed_kv {
            case.sequences[0].kv_end = 0;
        }
        case = if limits.align == Align::Square { case } else { limits.realign(&case) };
        case.lse = lse;
        if case.is_empty_row([0, 0, 0]) {
            found.push(reading(Some(bench.run(route, &case, |_| {})?.map(|output| match output.at([0, 0, 0, 0]) {
                0.0 => if lse { "zero" } else { "zeros" }.to_string(),
                x if x.is_infinite() => x.to_string(),
                x if x.is_nan() => "NaN".to_string(),
                _ => "non-zero".to_string(),
            }))));
        }
    }
    Ok(reading((!found.is_empty()).then(|| Ok(found.into_iter().unique().join(" or ")))))
}

fn nan_in_padding(bench: &mut Bench) -> Result<String> {
    let mut found = Vec::new();
    for wanted in bench.routes(|limits| !limits.packed_kv && (limits.kv_end || limits.kv_start || limits.mask)) {
        let Some((route, mut case)) = bench.case_on(wanted, 2, 6) else { continue };
        let (limits, shape) = (bench.limits(route), case.shape());
        if limits.kv_end || !limits.kv_start {
            case.sequences[0].kv_end = shape.kv_len - 1;
        } else {
            case.sequences[0].kv_start = 1;
        }
        case.garbage = Some(Garbage::Nan);
        let case = limits.realign(&case);
        let leaks = bench.run(route, &case, |_| {})?.map(|output| !output.at([0, 0, shape.q_len - 1, 0]).is_finite());
        found.push(reading(Some(leaks.map(|leaks| if leaks { "leaks" } else { "contained" }.to_string()))));
    }
    Ok(reading((!found.is_empty()).then(|| Ok(found.into_iter().unique().join(" or ")))))
}

/// `None` if the dtype does not run. Large scores show where they are rounded, and long sums how they are kept.
fn tightest_model(bench: &mut Bench) -> Result<Option<Option<Precision>>> {
    let mut models = Precision::tightest_first().collect_vec();
    let mut ran = false;
    for (kv_len, spread, mean) in [(24, 1.0, 0.0), (24, 12.0, 0.0), (24, 12.0, 40.0), (640, 0.0, 40.0)] {
        // A decoding kernel takes few queries.
        let found = bench.case(|_| true, 24, kv_len).or_else(|| bench.case(|_| true, 1, kv_len));
        let Some((route, mut case)) = found else { return Ok(None) };
        // Not a power of two, so that scaling has something to round.
        case.scale = bench.limits(route).scales.allow(0.3).then_some(0.3f32.into());
        let gain = spread / (case.effective_scale() * (case.shape().head_dim as f64).sqrt()) as f32;
        case.q = case.q.refilled(case.q.dims(), Recipe::normal(gain, 1));
        case.k = case.k.refilled(case.k.dims(), Recipe::normal(1.0, 2));
        case.v = case.v.refilled(case.v.dims(), Recipe::new(crate::case::Pattern::Normal { mean, spread: 1.0 }, 3));
        let case: Case = bench.limits(route).realign(&case);
        let Ok(output) = bench.run(route, &case, |_| {})? else { continue };
        let reference = Reference::new(&case);
        ran = true;
        models.retain(|&precision| {
            !matches!(
                judge::compare(&case, &reference, &output, Promises { precision, ..Promises::default() }).verdict,
                Verdict::Fail(_)
            )
        });
    }
    // The loosest model accepts nearly anything, so an ordinary case must also have been close.
    Ok(ran.then(|| models.first().copied()))
}

impl Conventions {
    /// Such as "f32-scores", or "f16: default, bf16: f32-scores" where the dtypes differ.
    pub fn precision_summary(&self) -> String {
        let name = |model: Option<Precision>| model.map_or("none fits".to_string(), |model| model.to_string());
        // In f32 the usual models are all but the same.
        let telling = self
            .precision
            .iter()
            .filter(|(dtype, model)| {
                *dtype != Dtype::F32 || !model.is_some_and(|model| Precision::USUAL.contains(&model))
            })
            .collect_vec();
        match telling.iter().map(|(_, model)| *model).all_equal_value() {
            Ok(model) if telling.iter().any(|(dtype, _)| *dtype != Dtype::F32) => name(model),
            _ if telling.is_empty() => {
                self.precision.first().map_or(NOT_OFFERED.to_string(), |(_, model)| name(*model))
            }
            _ => telling.iter().map(|(dtype, model)| format!("{dtype}: {}", name(*model))).join(", "),
        }
    }

    /// The decorator that says what was measured.
    pub fn decorator(&self, arrays: &str, device: &str, limits: &Limits) -> String {
        let dtypes = self.precision.iter().map(|(dtype, _)| format!("\"{dtype}\"")).collect_vec();
        let rank = |model: &Precision| Precision::tightest_first().position(|other| other == *model);
        // A few cases cannot prove that no step rounds the weights, so the tightest model is not offered.
        let loosest =
            self.precision.iter().filter_map(|(_, model)| *model).chain([Precision::F32Scores]).max_by_key(rank);
        let has_half = self.precision.iter().any(|(dtype, _)| *dtype != Dtype::F32);
        let precision =
            loosest.filter(|&model| model != Precision::Default && (has_half || model != Precision::F32Scores));
        let align = ["top-left", "bottom-right"].into_iter().find(|&align| align == self.causal_alignment);
        let options = [
            (arrays != "torch").then(|| format!("arrays=\"{arrays}\"")),
            (device != "cpu").then(|| format!("device=\"{device}\"")),
            (dtypes.len() < 3).then(|| format!("dtypes=[{}]", dtypes.join(", "))),
            limits.head_dims.list(12).map(|sizes| format!("head_dims={sizes:?}")),
            (limits.kv_lens.smallest() > 1).then(|| format!("length_multiple={}", limits.kv_lens.smallest())),
            (limits.axes != crate::case::AxisOrder::Bhsd).then(|| format!("layout=\"{}\"", limits.axes)),
            (self.gqa_pairing == "h / group").then(|| "gqa=True".to_string()),
            align.map(|align| format!("align=\"{align}\"")),
            (self.empty_row == "zeros").then(|| "empty_rows=\"zero\"".to_string()),
            (self.empty_row.contains("NaN") || self.empty_row.contains("inf"))
                .then(|| "empty_rows=\"any\"".to_string()),
            (self.nan_in_padding == "contained").then(|| "nan_padding=True".to_string()),
            ["natural", "base-2"].contains(&self.lse_base.as_str()).then(|| format!("lse=\"{}\"", self.lse_base)),
            ["-inf", "inf", "zero"]
                .contains(&self.empty_lse.as_str())
                .then(|| format!("empty_lse=\"{}\"", self.empty_lse)),
            (self.empty_lse == "NaN").then(|| "empty_lse=\"any\"".to_string()),
            limits.backward.then(|| "backward=True".to_string()),
            precision.map(|model| format!("precision=\"{model}\"")),
        ];
        format!("@attnfuzz.backend({})", options.into_iter().flatten().join(", "))
    }
}
