//! A comparison as a sentence, a table and a page.

use super::{Comparison, Errors, Estimate, FEWEST_CASES, Figures, Group, Ratio};
use crate::case::{Case, Part, Shape, Tensor};
use crate::oracle::Reference;
use crate::report::plot::{Plot, Series};
use crate::report::{html, terminal};
use crate::text::{self, count, number};
use anyhow::Result;
use itertools::Itertools;
use minijinja::context;
use minijinja::value::Serde;

const FIGURES: [&str; 5] = ["RMS error", "worst error", "bias", "RMS ratio", "same bits"];
const LEGEND: &str = "Errors are against float64, and relative to the RMS of the exact result. A negative bias leans toward \
    zero. Intervals are at 99%.";
/// The rows of one capture are dealt into this many samples.
const SAMPLES: usize = 12;

pub(super) fn lengths(shape: Shape) -> String {
    format!("{} x {}", shape.q_len, shape.kv_len)
}

fn ratio(Estimate { value, low, high }: Estimate) -> String {
    format!("{value:.2} ({low:.2} to {high:.2})")
}

/// One row of a table. The first of the results that are compared has no ratio.
fn cells(Figures { rms, worst, bias }: Figures, beside: Option<Ratio>) -> Vec<String> {
    let size = |it: Estimate| format!("{:.2e} ±{:.0}%", it.value, 100.0 * (it.high / it.value - 1.0));
    let same = |share: f64| if share == 1.0 { "all".to_string() } else { format!("{}%", (100.0 * share).floor()) };
    let own = [size(rms), size(worst), format!("{:+.1e} ±{:.0e}", bias.value, bias.high - bias.value)];
    own.into_iter()
        .chain(beside.map_or_else(Default::default, |it| [ratio(it.rms_ratio), same(it.same_bits)]))
        .collect()
}

impl Group {
    fn place(&self) -> String {
        let tensor = if self.tensor == Part::Out { String::new() } else { format!("{} in ", self.tensor.phrase()) };
        format!(
            "{tensor}{} with {} and {}",
            self.dtype,
            count(self.shape.q_len, "query"),
            count(self.shape.kv_len, "key")
        )
    }
}

impl Comparison {
    pub(super) fn conclusion(&self) -> String {
        let (old, new, margin) = (&self.old.name, &self.new.name, number(100.0 * self.margin));
        let by_ratio = |a: &&Group, b: &&Group| a.ratio.rms_ratio.value.total_cmp(&b.ratio.rms_ratio.value);
        let worst = self.groups.iter().filter(|group| group.is_less_accurate).max_by(by_ratio);
        let (Some(worst), None) = (worst.or(self.groups.iter().max_by(by_ratio)), &self.failure) else {
            return format!("{new} is wrong where {old} is not: {}.", self.failure.as_deref().unwrap_or_default());
        };
        let times = format!("{} times as large, for {}", ratio(worst.ratio.rms_ratio), worst.place());
        if worst.is_less_accurate {
            let (bias, is_biased) = (worst.new.bias.value, worst.ratio.added_bias.low > self.margin);
            let way = if bias < 0.0 { "toward" } else { "away from" };
            let bias = is_biased.then(|| format!(", and it leans {way} zero by {:.1e}", bias.abs()));
            format!("{new} is less accurate than {old}: its RMS error is {times}{}.", bias.unwrap_or_default())
        } else if self.groups.iter().all(|group| group.ratio.same_bits == 1.0) {
            format!("{new} gives the same bits as {old} in every case.")
        } else if self.groups.iter().all(|group| group.ratio.rms_ratio.high < 1.0) {
            format!("{new} is more accurate than {old}: at worst, its RMS error is {times}.")
        } else {
            let verdict = format!("{new} is no less accurate than {old}, beyond chance and a margin of {margin}%");
            format!("{verdict}: at worst, its RMS error is {times}.")
        }
    }

    fn header() -> Vec<&'static str> {
        [&["dtype", "queries x keys", "tensor", ""][..], &FIGURES, &[""]].concat()
    }

    /// Two for each group.
    fn rows(&self) -> Vec<Vec<String>> {
        let rows = |group: &Group| {
            let place = [group.dtype.to_string(), lengths(group.shape), group.tensor.to_string(), "old".to_string()];
            let (blank, verdict) =
                (["", "", "", "new"].map(String::from), if group.is_less_accurate { "worse" } else { "" });
            [
                [&place[..], &cells(group.old, None), &[String::new()]].concat(),
                [&blank[..], &cells(group.new, Some(group.ratio)), &[verdict.to_string()]].concat(),
            ]
        };
        self.groups.iter().flat_map(rows).collect()
    }

    fn footnotes(&self) -> Vec<String> {
        let side = |(label, side): (&str, &super::Side)| format!("{label}: {}, on {}", side.name, side.ran_on);
        let sides = [("old", &self.old), ("new", &self.new)].map(side);
        itertools::chain!([LEGEND.to_string()], sides, self.notes.iter().cloned()).collect()
    }

    pub fn summary(&self) -> String {
        let table = (!self.groups.is_empty()).then(|| terminal::table(&Comparison::header(), self.rows(), 4));
        text::printable(&itertools::chain!([self.sentence.clone()], table, [self.footnotes().join("\n")]).join("\n\n"))
    }

    pub fn page(&self) -> Result<String> {
        let plot = |((dtype, tensor), groups): ((_, Part), Vec<&Group>)| {
            let series = |name, figures: fn(&Group) -> Figures| {
                Series::new(name, groups.iter().map(|it| figures(it).rms).map(|rms| [rms.value, rms.low, rms.high]))
            };
            let title = format!("RMS error of {} in {dtype}, by queries x keys", tensor.phrase());
            let labels = groups.iter().map(|group| lengths(group.shape)).collect();
            Plot::new(&title, labels, vec![series("old", |it| it.old), series("new", |it| it.new)])
        };
        let by_plot = self.groups.iter().into_group_map_by(|group| (group.dtype, group.tensor));
        let plots = by_plot.into_iter().sorted_by_key(|&((dtype, tensor), _)| (tensor, dtype as usize)).map(plot);
        let values = context! {
            headline => if self.is_worse() { "less accurate" } else { "no less accurate" },
            sentence => self.sentence.clone(),
            plots => Serde(plots.collect_vec()),
            header => Comparison::header(),
            rows => self.rows(),
            notes => self.footnotes(),
        };
        html::render(include_str!("compare.html"), values)
    }
}

/// The same figures for several outputs of one case, each beside the first. `None` if they are too small to tell.
pub fn table_of_outputs(case: &Case, outputs: &[(String, Tensor)]) -> Option<(String, serde_json::Value)> {
    let [(_, first), _, ..] = outputs else { return None };
    let reference = Reference::new(case);
    let is_finite =
        |&[b, h, i]: &[usize; 3]| outputs.iter().all(|(_, it)| it.row(b, h, i).iter().all(|x| x.is_finite()));
    let rows = reference.rows(case).filter(|&row| reference.visible_keys(row) > 0).filter(is_finite).collect_vec();
    let samples = Some(SAMPLES.min(rows.len())).filter(|&samples| samples >= FEWEST_CASES)?;
    let measured = |(index, (name, output)): (usize, &(String, Tensor))| {
        let sample = |sample: usize| {
            let rows = || rows.iter().skip(sample).step_by(samples);
            let exact = rows().flat_map(|&row| reference.row(row)).copied().collect_vec();
            let [first, own] =
                [first, output].map(|it| rows().flat_map(|&[b, h, i]| it.row(b, h, i)).copied().collect_vec());
            Errors::of_both(&exact, [&first, &own])
        };
        let pairs = (0..samples).map(sample).collect_vec();
        let figures = Figures::of(&pairs.iter().map(|pair| pair[1]).collect_vec());
        (name.clone(), figures, (index > 0).then(|| Ratio::of(&pairs)))
    };
    let measured = outputs.iter().enumerate().map(measured).collect_vec();
    let rows = measured.iter().map(|(name, figures, beside)| [vec![name.clone()], cells(*figures, *beside)].concat());
    let table = terminal::table(&[&["output"][..], &FIGURES].concat(), rows, 1);
    let json = measured.iter().map(
        |(name, figures, beside)| serde_json::json!({ "output": name, "figures": figures, "beside_the_first": beside }),
    );
    Some((format!("{table}\n{LEGEND}"), json.collect()))
}
