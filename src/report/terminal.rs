//! A run's summary as plain text.

use super::{BackendRecord, Finding, INCOMPLETE, Record, Reruns, Status};
use crate::case::Part;
use crate::diagnose::Picture;
use crate::limits::Extent;
use crate::text::{self, count, list};
use comfy_table::{CellAlignment, Table, presets};
use itertools::Itertools;

const WIDTH: usize = 100;

/// Columns without rules. Those from `first_number` on are right-aligned.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>, first_number: usize) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 1));
        if index >= first_number {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

pub fn wrapped(paragraph: &str) -> String {
    let options = textwrap::Options::new(WIDTH).initial_indent("  ").subsequent_indent("  ");
    textwrap::fill(paragraph, options.break_words(false))
}

/// Expected against observed visibility, side by side, where they differ.
pub fn grid(picture: &Picture) -> Option<String> {
    let width = picture.expected.first().filter(|_| picture.shows_difference())?.len().max(8);
    let legend = format!("from key {} on (# seen, - lost, + gained) in {}", picture.first_key, picture.case);
    let header = format!("  {:>6}  {:width$}  observed", "row", "expected");
    let rows = itertools::izip!(picture.first_row.., &picture.expected, &picture.observed);
    let rows = rows.map(|(row, expected, observed)| format!("  {row:>6}  {expected:width$}  {observed}"));
    Some([header].into_iter().chain(rows).chain([wrapped(&legend)]).join("\n"))
}

pub fn title(finding: &Finding) -> String {
    let cause = finding.cause.map_or(String::new(), |cause| format!(" ({cause})"));
    let age = if finding.seen_before && finding.is_new() { ", as in the previous run" } else { "" };
    let place = finding.tensor.filter(|&part| part != Part::Out);
    let place = place.map_or(String::new(), |part| format!(" in {}", part.phrase()));
    format!("{}: {}{place}{cause}{age}", finding.backend, finding.kind)
}

fn field(name: &str, value: &str) -> Option<String> {
    let lines = value.lines().take(12).join("\n              ");
    (!value.is_empty()).then(|| format!("  {name:<11} {lines}"))
}

/// What is wrong and what to run next come first, and a library's stack trace last.
pub fn finding(finding: &Finding) -> String {
    let (result, trace) = finding.message.split_once('\n').unwrap_or((&finding.message, ""));
    let realistic = finding.diagnosis.realistic.as_ref().map(|it| format!("{}\n{}", it.case, it.outcome));
    let lines = [
        Some(format!("FINDING {}", title(finding))),
        Some(wrapped(&finding.detail)),
        field("replay", finding.commands.first().map_or("", String::as_str)),
        Some(String::new()),
        finding.diagnosis.picture.as_ref().and_then(grid).map(|grid| grid + "\n"),
        field("case", &finding.case),
        field("result", result),
        field("in a model", &realistic.unwrap_or_default()),
        field("source", finding.site.source.as_deref().unwrap_or_default()),
        field("autotuned", finding.site.configuration.as_deref().unwrap_or_default()),
        field("seen in", &if finding.hits > 1 { count(finding.hits, "case") } else { String::new() }),
        field("passes on", &list(&finding.passes_on)),
        field("also fails", &list(&finding.fails_on)),
        field("details", trace.trim()),
    ];
    text::printable(&lines.into_iter().flatten().join("\n"))
}

/// What a reader should know about how far a back end was tested.
pub fn remarks(backend: &BackendRecord) -> Vec<String> {
    let mut remarks = backend.notes.clone();
    let reasons = backend.skip_reasons.iter().sorted_by_key(|(_, times)| std::cmp::Reverse(**times)).take(4);
    remarks.extend(reasons.map(|(reason, times)| format!("skipped {}: {reason}", count(times, "case"))));
    let never = backend.exercised.iter().filter(|(_, times)| **times == 0);
    let (explored, unexercised) = (&backend.explored, never.map(|(feature, _)| feature).join(", "));
    let (large, empty_rows) = (count(backend.sampled, "large case"), list(&backend.empty_rows));
    let replaced = count(backend.replaced, "case");
    let calls = count(explored.calls_without_kernel, "call");
    let untried = explored.configurations.values().filter(|has_run| !**has_run).count();
    let configurations = count(explored.configurations.len(), "autotune configuration");
    let missed: usize = explored.lines.values().map(|lines| lines.never_executed.len()).sum();
    let lines = missed + explored.lines.values().map(|lines| lines.executed.len()).sum::<usize>();
    let sampling = "only chosen rows were judged in full, and the rest scanned for NaN and infinity";
    let (Reruns { made, differed }, rerun) = (backend.reruns, count(backend.reruns.made, "case"));
    let range = |(extent, [least, largest]): (&Extent, &[usize; 2])| {
        extent.phrase(if least == largest { least.to_string() } else { format!("{least} to {largest}") })
    };
    let others = [
        (!backend.reached.is_empty(), format!("reached {}", list(backend.reached.iter().map(range)))),
        (made > 0 && differed == 0, format!("reruns of {rerun} gave the same bits")),
        (
            differed > 0,
            format!("reruns gave other bits in {differed} of {rerun}; declare deterministic=True to find out where"),
        ),
        (
            backend.replaced > 0,
            format!("it is slow, so {replaced} gave way to smaller ones; a longer --timeout allows larger cases"),
        ),
        (explored.compile_seconds >= 5.0, format!("about {:.0} s went to compiling", explored.compile_seconds)),
        (backend.sampled > 0, format!("in {large}, {sampling}")),
        (!empty_rows.is_empty(), format!("the values of rows that see no key are not judged; they gave {empty_rows}")),
        (!unexercised.is_empty() && backend.failed == 0, format!("not exercised: {unexercised}")),
        (explored.calls_without_kernel > 0, format!("{calls} launched no kernel, and so ran on the CPU alone")),
        (untried > 0, format!("{untried} of {configurations} did not run; the report lists them")),
        (missed > 0, format!("{missed} of {lines} compiled lines were never executed; the report lists them")),
    ];
    remarks.extend(others.into_iter().filter_map(|(applies, remark)| applies.then_some(remark)));
    remarks
}

pub fn all_remarks(record: &Record) -> Vec<String> {
    let of_backends = record.backends.iter().flat_map(|backend| {
        let absent = backend.error.as_ref().filter(|_| record.problem_of(backend).is_none());
        let absent = absent.map(|error| format!("not run: {}", text::first_line(error)));
        remarks(backend).into_iter().chain(absent).map(|remark| format!("{}: {remark}", backend.name))
    });
    of_backends.chain(record.notes.iter().cloned()).collect()
}

pub const OUTCOMES: [&str; 7] = ["back end", "ran on", "passed", "failed", "skipped", "inconclusive", "error/bound"];

pub fn outcomes(backend: &BackendRecord) -> Vec<String> {
    let device = backend.device.as_ref().map_or("not run".to_string(), ToString::to_string);
    let counts = [backend.passed, backend.failed, backend.skipped, backend.inconclusive].map(|n| n.to_string());
    [backend.name.clone(), device].into_iter().chain(counts).chain([format!("{:.2}", backend.nearness)]).collect()
}

pub fn known(finding: &Finding) -> String {
    let reason = if let Status::Known(reason) = &finding.status { reason } else { "" };
    format!("{}. {} Accepted: {reason}", title(finding), finding.diagnosis.sentence)
}

pub fn headline(record: &Record) -> String {
    let (new, all) = (record.new_findings().count(), record.findings.len());
    let findings = match (new, all - new) {
        (0, 0) => "No findings".to_string(),
        (new, 0) => count(new, "finding"),
        (new, known) => format!("{} and {known} known", count(new, "new finding")),
    };
    // "No findings" must not be read as a pass.
    let findings = if record.exit_status() == INCOMPLETE { format!("Incomplete. {findings}") } else { findings };
    let seed = record.seed.map_or(String::new(), |seed| format!(", seed {seed}"));
    let stopped = if record.finished { "" } else { ", stopped early" };
    format!("{findings} in {} ({:.1} s{seed}{stopped})", count(record.cases, "case"), record.seconds)
}

pub fn summary(record: &Record) -> String {
    let mut parts = record.new_findings().map(finding).collect_vec();
    let known = record.findings.iter().filter(|finding| !finding.is_new());
    let known = known.map(|finding| format!("known: {}", self::known(finding)));
    let history = known.chain(record.fixed.iter().map(|fixed| format!("fixed: {fixed}")));
    parts.push(history.chain(record.version_changes.iter().map(|change| format!("changed: {change}"))).join("\n"));
    let started = record.backends.iter().filter(|backend| backend.device.is_some()).map(outcomes).collect_vec();
    if !started.is_empty() {
        parts.push(table(&OUTCOMES, started, 2));
    }
    parts.push(all_remarks(record).join("\n"));
    parts.push(if record.cases > 0 { headline(record) } else { String::new() });
    text::printable(&parts.into_iter().filter(|part| !part.is_empty()).join("\n\n"))
}
