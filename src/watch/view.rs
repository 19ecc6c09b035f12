//! A watched run, and two of them compared, as text and as pages.

use super::{Outcome, Parting, Watched};
use crate::report::plot::{Plot, Series};
use crate::report::{html, terminal};
use crate::text::{self, count};
use anyhow::Result;
use itertools::Itertools;
use minijinja::context;
use minijinja::value::Serde;

/// A longer run has several steps in a column, which shows the worst of them.
const MOST_COLUMNS: usize = 64;

impl Outcome {
    fn sign(self) -> char {
        match self {
            Outcome::Right => '.',
            Outcome::Inconclusive => '?',
            Outcome::NotJudged => '-',
            Outcome::Wrong => 'X',
        }
    }
}

impl Watched {
    fn steps(&self) -> usize {
        self.calls.last().map_or(0, |call| call.step + 1)
    }

    fn steps_in_a_column(&self) -> usize {
        self.steps().div_ceil(MOST_COLUMNS).max(1)
    }

    /// A row for each site.
    fn cells(&self) -> Vec<Vec<Option<Outcome>>> {
        let width = self.steps_in_a_column();
        let mut cells = vec![vec![None; self.steps().div_ceil(width)]; self.sites.len()];
        for call in &self.calls {
            let cell = &mut cells[call.site][call.step / width];
            *cell = Some(call.outcome).max(*cell);
        }
        cells
    }

    pub fn headline(&self) -> String {
        let all = format!("{} in {}", count(self.calls.len(), "attention call"), count(self.steps(), "step"));
        let (right, wrong) = (self.count(Outcome::Right), self.count(Outcome::Wrong));
        match self.calls.iter().find(|call| call.outcome == Outcome::Wrong) {
            Some(first) => format!("Of {all}, {wrong} went wrong, first in {}.", self.place(first)),
            None if right == self.calls.len() => format!("All {all} are within rounding."),
            None => format!("Of {all}, {right} are within rounding, and the others could not be judged."),
        }
    }

    /// Whether so much went unjudged that the run must not pass for clean.
    pub fn is_incomplete(&self) -> bool {
        self.count(Outcome::NotJudged) > 0 || 2 * self.count(Outcome::Inconclusive) > self.calls.len()
    }

    fn remark_lines(&self) -> Vec<String> {
        self.remarks.iter().map(|(remark, calls)| format!("{}: {remark}", count(calls, "call"))).collect()
    }

    pub fn table(&self) -> String {
        let row = |(site, cells): (&super::Site, Vec<Option<Outcome>>)| {
            let signs = cells.iter().map(|cell| cell.map_or(' ', Outcome::sign)).collect();
            vec![site.layer.to_string(), site.name.clone(), signs]
        };
        let steps = match (self.steps(), self.steps_in_a_column()) {
            (..=1, _) => "step 0".to_string(),
            (steps, 1) => format!("steps 0 to {}", steps - 1),
            (steps, width) => format!("steps 0 to {}, {width} in a column", steps - 1),
        };
        let table = terminal::table(&["layer", "module", &steps], self.sites.iter().zip(self.cells()).map(row), 3);
        text::printable(&format!("{table}\n(. within rounding, X wrong, ? inconclusive, - not judged)"))
    }

    /// The table is left out where it has nothing to show.
    pub fn summary(&self) -> String {
        let findings = self.findings.iter().map(terminal::finding);
        let table = (self.count(Outcome::Right) < self.calls.len()).then(|| self.table());
        let report = self.report.iter().map(|page| format!("report: {}", page.display()));
        let last_lines = self.remark_lines().into_iter().chain(report).join("\n");
        text::printable(&itertools::chain!([self.headline()], findings, table, [last_lines]).join("\n\n"))
    }

    pub(super) fn page(&self) -> Result<String> {
        let values = context! {
            headline => self.headline(),
            started => self.started.clone(),
            sites => Serde(&self.sites),
            cells => Serde(self.cells()),
            width => self.steps_in_a_column(),
            findings => Serde(&self.findings),
            remarks => self.remark_lines(),
        };
        html::render(include_str!("watch.html"), values)
    }
}

impl Parting {
    pub fn summary(&self) -> String {
        let detail = self.parted.iter().map(|parted| terminal::wrapped(&parted.detail));
        let stopped = self.stopped.iter().map(|why| format!("Later calls were not compared: {why}."));
        let report = self.report.iter().map(|page| format!("report: {}", page.display()));
        text::printable(&itertools::chain!([self.sentence.clone()], detail, stopped, report).join("\n"))
    }

    pub fn page(&self) -> Result<String> {
        let series = |name, value: fn(&super::parting::Point) -> f64| {
            Series::new(name, self.points.iter().map(|point| [value(point); 3]))
        };
        let labels = self.points.iter().map(|point| format!("step {}, layer {}", point.step, point.layer));
        let all = [
            series("Q", |point| point.drift.q),
            series("K", |point| point.drift.k),
            series("V", |point| point.drift.v),
            series("output", |point| point.drift.out),
            series("what rounding explains", |point| point.allowed),
        ];
        let plot = Plot::new("Relative difference between the runs, call by call", labels.collect(), all.into());
        html::render(
            include_str!("parting.html"),
            context! { headline => self.sentence.clone(), parting => Serde(self), plot => Serde(plot) },
        )
    }
}
