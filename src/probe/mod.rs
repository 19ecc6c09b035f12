//! Measures a back end's conventions with a few designed cases.
//!
//! The cases go past what the back end has declared, since the point is to
//! find out. In each, Q is zero or has one live coordinate, so that the output
//! can be read directly.

mod bench;
mod serving;

pub use serving::Serving;

use crate::backend::Backend;
use crate::case::{AxisOrder, COLUMN, Case, Descales, Dtype, Garbage, HEAD, Pattern, ROW, Recipe, Tensor, Window};
use crate::judge;
use crate::limits::{Align, Causal, Lengths, Limits, LseBase, Promises, Route, Scales, Windows};
use crate::oracle::{Precision, Reference};
use crate::text::{number, python};
use Answer::*;
use anyhow::Result;
use bench::Bench;
use itertools::Itertools;
use serde::Serialize;
use serde_json::json;
use std::fmt;

/// What a probe may show.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum Answer {
    Refused,
    Other,
    #[strum(to_string = "{0}")]
    Described(&'static str),
    TopLeft,
    BottomRight,
    #[strum(to_string = "h / group")]
    ByGroup,
    Zeros,
    Zero,
    #[strum(to_string = "{0}")]
    Value(f32),
    NonZero,
    Leaks,
    Contained,
    #[strum(to_string = "left out")]
    LeftOut,
    Natural,
    #[strum(to_string = "base-2")]
    BaseTwo,
}

/// What each route has shown. It is empty where a back end has no way to be asked.
#[derive(Clone, Debug, Default)]
pub struct Convention(Vec<Answer>);

impl Convention {
    fn is(&self, answer: Answer) -> bool {
        !self.0.is_empty() && self.0.iter().all(|&own| own == answer)
    }

    fn has_value(&self, test: fn(f32) -> bool) -> bool {
        self.0.iter().any(|answer| matches!(*answer, Value(x) if test(x)))
    }
}

impl fmt::Display for Convention {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&if self.0.is_empty() {
            "-".into()
        } else {
            self.0.iter().map(Answer::to_string).unique().join(" or ")
        })
    }
}

impl Serialize for Convention {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Conventions {
    pub default_scale: Convention,
    pub causal_alignment: Convention,
    pub left_window_edge: Convention,
    pub right_window_edge: Convention,
    pub gqa_pairing: Convention,
    pub empty_row: Convention,
    pub nan_in_padding: Convention,
    pub lse_base: Convention,
    pub empty_lse: Convention,
    #[serde(flatten)]
    pub serving: Serving,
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
    let (is_bottom_right, (lse_routes, lse_base)) = (causal_alignment.is(BottomRight), lse_base(bench)?);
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
        serving: Serving::measure(bench)?,
        precision,
    })
}

/// What `read` makes of a result, if there was one.
fn shown<T>(result: Option<T>, read: impl FnOnce(T) -> Answer) -> Answer {
    result.map_or(Refused, read)
}

/// Key 0 scores 2 before scaling and the others 0, so its weight gives the scale away.
fn default_scale(bench: &mut Bench) -> Result<Convention> {
    let Some((route, mut case)) = bench.case(|_| true, 4, 4) else { return Ok(Convention::default()) };
    if bench.limits(route).scales != Scales::Default && !bench.has_default_scale() {
        return Ok(Convention(vec![Described("must be given")]));
    }
    case.q = case.q.rebuilt(case.q.dims(), |index| 2.0 * f32::from(index[COLUMN] == 0));
    case.k = case.k.rebuilt(case.k.dims(), |index| f32::from(index[COLUMN] == 0 && index[ROW] == 0));
    case.v = case.v.rebuilt(case.v.dims(), |index| f32::from(index[ROW] == 0));
    let (shape, last) = (case.shape(), case.shape().q_len - 1);
    Ok(Convention(vec![shown(bench.run(route, &case, |call| call.options.scale = None)?, |output| {
        let weight = f64::from(output.at([0, 0, last, 0]));
        let scale = (weight / (1.0 - weight) * (case.span(0, last).len() - 1) as f64).ln() / 2.0;
        let known = [(case.default_scale(), "1/sqrt(D)"), (1.0, "1"), (1.0 / shape.head_dim as f64, "1/D")];
        let known = known.into_iter().find(|(value, _)| (scale / value - 1.0).abs() < 0.1);
        known.map_or(Value(number(scale).parse().unwrap_or(f32::NAN)), |(_, name)| Described(name))
    })]))
}

fn causal_alignment(bench: &mut Bench) -> Result<Convention> {
    let mut found = Vec::new();
    for route in bench.routes(|limits| limits.causal != Causal::Never) {
        let Some(mut case) = bench.case_on(route, 2, 5).filter(|_| bench.limits(route).lengths != Lengths::Equal)
        else {
            found.push(Described("Lq = Lk only"));
            continue;
        };
        let is_told = matches!(bench.limits(route).align, Align::Any | Align::Shared);
        (case.causal, case.sequences[0].q_offset) = (true, is_told.into());
        let corner = case.shape().kv_len - case.shape().q_len;
        found.push(shown(bench.sees(route, &case, 0, &[0, 1, 2, corner, corner + 1])?, |seen| match seen[..] {
            [true, true, false, ..] if is_told => Described("by q_offset"),
            [true, false, ..] => TopLeft,
            [true, .., true, false] => BottomRight,
            _ => Other,
        }));
    }
    Ok(Convention(found))
}

fn window_edge(bench: &mut Bench, left: bool) -> Result<Convention> {
    let has_right = |limits: &Limits| limits.windows != Windows::Left && limits.causal != Causal::Always;
    let offered = |limits: &Limits| limits.windows != Windows::None && (left || has_right(limits));
    let Some((route, mut case)) = bench.case(offered, 9, 9) else { return Ok(Convention::default()) };
    case.window = Window { left: Some(2), right: (bench.limits(route).windows != Windows::Left).then_some(2) };
    let keys = if left { [3, 2, 1] } else { [5, 6, 7] };
    Ok(Convention(vec![shown(bench.sees(route, &case, 4, &keys)?, |seen| match seen[..] {
        [true, true, false] => Described("included"),
        [true, false, false] => Described("excluded"),
        [true, true, true] => Described("passed over"),
        _ => Other,
    })]))
}

fn gqa_pairing(bench: &mut Bench) -> Result<Convention> {
    let found = bench.case(|limits| limits.groups.contains(2), 4, 4).or_else(|| bench.case(|_| true, 4, 4));
    let Some((route, case)) = found else { return Ok(Convention::default()) };
    let mut case = case.keep_heads(&[0, 0], &[0, 0]);
    case.v = case.v.rebuilt(case.v.dims(), |index| index[HEAD] as f32 + 1.0);
    let sources = bench.run(route, &case, |_| {})?.map(|out| [0, 1, 2, 3].map(|h| out.at([0, h, 0, 0]).round() as i32));
    Ok(Convention(Vec::from_iter(sources.map(|sources| match sources {
        [1, 1, 2, 2] => ByGroup,
        [1, 2, 1, 2] => Described("h % kv_heads"),
        _ => Other,
    }))))
}

/// The routes that return a log-sum-exp, and its base. With equal scores of 0 it is the log of the number of keys.
fn lse_base(bench: &mut Bench) -> Result<(Vec<usize>, Convention)> {
    let (mut routes, mut found) = (Vec::new(), Vec::new());
    let declared = bench.routes(|limits| limits.lse);
    for route in if declared.is_empty() { bench.routes(|_| true).into_iter().take(1).collect() } else { declared } {
        let Some(case) = bench.case_on(route, 8, 8) else { continue };
        let (case, last) = (bench.limits(route).realign(&case), case.shape().q_len - 1);
        let lse = bench.run(route, &case.with(|case| case.lse = true), |_| {})?;
        let ratio = lse.map(|lse| f64::from(lse.at([0, 0, last, 0])) / (case.span(0, last).len() as f64).ln());
        // A kernel file that has none leaves the buffer as it was.
        let Some(ratio) = ratio.filter(|ratio| !ratio.is_nan()) else { continue };
        let mut bases = [(LseBase::Natural, Natural), (LseBase::Two, BaseTwo)].into_iter();
        found.push(bases.find(|(base, _)| (ratio / base.factor() - 1.0).abs() < 0.02).map_or(Other, |(_, name)| name));
        routes.push(route);
    }
    Ok((routes, Convention(found)))
}

fn empty_row(bench: &mut Bench, routes: Vec<usize>, is_bottom_right: bool, lse: bool) -> Result<Convention> {
    let mut found = Vec::new();
    for route in routes {
        let limits = bench.limits(route).clone();
        let (is_free, has_causal) = (limits.lengths == Lengths::Any, limits.causal != Causal::Never);
        let Some(mut case) = bench.case_on(route, 4, if is_free { 2 } else { 4 }) else { continue };
        let shape = case.shape();
        if limits.mask {
            case.mask = Some(Tensor::from_fn(shape.mask_dims(), Dtype::F32, |index| f32::from(index[ROW] > 0)));
        } else if has_causal && limits.kv_start {
            (case.causal, case.sequences[0].kv_start) = (true, 1);
        } else if has_causal && (is_bottom_right || limits.align == Align::Any) && shape.q_len > shape.kv_len {
            (case.causal, case.sequences[0].q_offset) = (true, shape.kv_len as i64 - shape.q_len as i64);
        } else if limits.kv_end && limits.empty_sequences && is_free && !limits.packed_kv {
            case.sequences[0].kv_end = 0;
        }
        let case = Case { lse, ..if limits.align == Align::Square { case } else { limits.realign(&case) } };
        if case.is_empty_row([0, 0, 0]) {
            found.push(shown(bench.run(route, &case, |_| {})?, |output| match output.at([0, 0, 0, 0]) {
                0.0 if lse => Zero,
                0.0 => Zeros,
                x if x.is_finite() => NonZero,
                x => Value(x),
            }));
        }
    }
    Ok(Convention(found))
}

fn nan_in_padding(bench: &mut Bench) -> Result<Convention> {
    let mut found = Vec::new();
    for route in bench.routes(|limits| !limits.packed_kv && (limits.kv_end || limits.kv_start || limits.mask)) {
        let Some(mut case) = bench.case_on(route, 2, 6) else { continue };
        let (limits, last_row) = (bench.limits(route), [0, 0, case.shape().q_len - 1, 0]);
        match limits.kv_end || !limits.kv_start {
            true => case.sequences[0].kv_end -= 1,
            false => case.sequences[0].kv_start = 1,
        }
        let case = limits.realign(&Case { garbage: Some(Garbage::Nan), ..case });
        let is_finite = bench.run(route, &case, |_| {})?.map(|output| output.at(last_row).is_finite());
        found.push(shown(is_finite, |is_finite| if is_finite { Contained } else { Leaks }));
    }
    Ok(Convention(found))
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
        case.v = case.v.refilled(case.v.dims(), Recipe::new(Pattern::Normal { mean, spread: 1.0 }, 3));
        let case = bench.limits(route).restored(&bench.limits(route).realign(&case));
        let Some(output) = bench.run(route, &case, |_| {})? else { continue };
        let (reference, promises) = (Reference::new(&case), |precision| Promises { precision, ..Promises::default() });
        models.retain(|&model| judge::compare(&case, &reference, &output, promises(model)).verdict.failure().is_none());
        ran = true;
    }
    // The loosest model accepts nearly anything, so an ordinary case must also have been close.
    Ok(ran.then(|| models.first().copied()))
}

impl Conventions {
    /// Such as "f32-scores", or "f16: default, bf16: f32-scores" where the dtypes differ.
    pub fn precision_summary(&self) -> String {
        let name = |model: Option<Precision>| model.map_or("none fits".to_string(), |model| model.to_string());
        // In f32 the usual models are all but the same.
        let is_usual = |model: &Option<Precision>| model.is_some_and(|model| Precision::USUAL.contains(&model));
        let telling =
            self.precision.iter().filter(|(dtype, model)| *dtype != Dtype::F32 || !is_usual(model)).collect_vec();
        match telling.iter().map(|(_, model)| *model).all_equal_value() {
            Ok(model) if telling.iter().any(|(dtype, _)| *dtype != Dtype::F32) => name(model),
            _ if telling.is_empty() => self.precision.first().map_or("-".to_string(), |(_, model)| name(*model)),
            _ => telling.iter().map(|(dtype, model)| format!("{dtype}: {}", name(*model))).join(", "),
        }
    }

    /// The decorator that says what was measured.
    pub fn decorator(&self, arrays: &str, device: &str, Route { limits, promises, .. }: &Route) -> String {
        let dtypes = self.precision.iter().map(|(dtype, _)| format!("\"{dtype}\"")).collect_vec();
        let rank = |model: &Precision| Precision::tightest_first().position(|other| other == *model);
        // A few cases cannot prove that no step rounds the weights, so the tightest model is not offered.
        let loosest =
            self.precision.iter().filter_map(|(_, model)| *model).chain([Precision::F32Scores]).max_by_key(rank);
        let has_half = self.precision.iter().any(|(dtype, _)| *dtype != Dtype::F32);
        let precision =
            loosest.filter(|&model| model != Precision::Default && (has_half || model != Precision::F32Scores));
        let one_of = |option: &str, found: &Convention, answers: &[Answer]| {
            answers.iter().find(|&&answer| found.is(answer)).map(|answer| format!("{option}=\"{answer}\""))
        };
        let options = [
            (arrays != "torch").then(|| format!("arrays=\"{arrays}\"")),
            (device != "cpu").then(|| format!("device=\"{device}\"")),
            (dtypes.len() < 3).then(|| format!("dtypes=[{}]", dtypes.join(", "))),
            (!limits.kv_dtypes.is_empty()).then(|| format!("kv_dtypes={}", python(&json!(limits.kv_dtypes)))),
            (limits.descales != Descales::Tensor).then(|| format!("descales=\"{}\"", limits.descales)),
            limits.shared_kv.then(|| "shared_kv=True".to_string()),
            limits.head_dims.list(12).map(|sizes| format!("head_dims={sizes:?}")),
            limits.value_dims.as_ref().and_then(|dims| dims.list(12)).map(|sizes| format!("value_dims={sizes:?}")),
            (limits.kv_lens.smallest() > 1).then(|| format!("length_multiple={}", limits.kv_lens.smallest())),
            (limits.axes != AxisOrder::Bhsd).then(|| format!("layout=\"{}\"", limits.axes)),
            self.gqa_pairing.is(ByGroup).then(|| "gqa=True".to_string()),
            one_of("align", &self.causal_alignment, &[TopLeft, BottomRight]),
            self.empty_row.is(Zeros).then(|| "empty_rows=\"zero\"".to_string()),
            self.empty_row.has_value(|x| !x.is_finite()).then(|| "empty_rows=\"any\"".to_string()),
            self.nan_in_padding.is(Contained).then(|| "nan_padding=True".to_string()),
            one_of("lse", &self.lse_base, &[Natural, BaseTwo]),
            one_of("empty_lse", &self.empty_lse, &[Value(f32::NEG_INFINITY), Value(f32::INFINITY), Zero]),
            self.empty_lse.has_value(f32::is_nan).then(|| "empty_lse=\"any\"".to_string()),
            self.serving.sink_in_lse.is(LeftOut).then(|| "lse_without_sinks=True".to_string()),
            limits.nan_pages.then(|| "nan_pages=True".to_string()),
            limits.graph_padding.then(|| "graph_padding=True".to_string()),
            limits.backward.then(|| "backward=True".to_string()),
            (!limits.parameters.is_empty()).then(|| format!("parameters={}", python(&json!(limits.parameters)))),
            promises.deterministic.then(|| "deterministic=True".to_string()),
            promises.batch_invariant.then(|| "batch_invariant=True".to_string()),
            precision.map(|model| format!("precision=\"{model}\"")),
        ];
        format!("@attnfuzz.backend({})", options.into_iter().flatten().join(", "))
    }
}
