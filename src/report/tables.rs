//! A run as CSV and as JUnit XML.

use super::{Record, Status, terminal};
use crate::text::printable;
use anyhow::Result;
use itertools::Itertools;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

fn csv<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<Vec<u8>> {
    // A spreadsheet would run a cell that starts like a formula.
    let as_text =
        |cell: String| if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell };
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header)?;
    for row in rows {
        writer.write_record(row.map(|cell| as_text(printable(&cell))))?;
    }
    Ok(writer.into_inner()?)
}

pub fn findings_csv(record: &Record) -> Result<Vec<u8>> {
    let header = [
        "backend",
        "status",
        "kind",
        "cause",
        "tensor",
        "detail",
        "hits",
        "batch",
        "q_heads",
        "kv_heads",
        "q_len",
        "kv_len",
        "head_dim",
        "reproducer",
        "source",
        "configuration",
    ];
    let rows = record.findings.iter().map(|finding| {
        let shape = finding.shape;
        [
            finding.backend.clone(),
            if finding.status == Status::New { "new" } else { "known" }.to_string(),
            finding.kind.to_string(),
            finding.cause.map_or(String::new(), |cause| cause.to_string()),
            finding.tensor.map_or(String::new(), |part| part.to_string()),
            finding.detail.clone(),
            finding.hits.to_string(),
            shape.batch.to_string(),
            shape.q_heads.to_string(),
            shape.kv_heads.to_string(),
            shape.q_len.to_string(),
            shape.kv_len.to_string(),
            shape.head_dim.to_string(),
            finding.reproducer.display().to_string(),
            finding.site.source.clone().unwrap_or_default(),
            finding.site.configuration.clone().unwrap_or_default(),
        ]
    });
    csv(header, rows)
}

pub fn backends_csv(record: &Record) -> Result<Vec<u8>> {
    let header = [
        "backend",
        "ran_on",
        "passed",
        "failed",
        "skipped",
        "inconclusive",
        "error_over_bound",
        "seconds",
        "versions",
        "error",
    ];
    let rows = record.backends.iter().map(|backend| {
        let versions = backend.versions.iter().map(|(name, version)| format!("{name} {version}")).join(", ");
        let mut cells = terminal::outcomes(backend)
            .into_iter()
            .chain([format!("{:.1}", backend.seconds), versions])
            .chain(backend.error.clone());
        std::array::from_fn(|_| cells.next().unwrap_or_default())
    });
    csv(header, rows)
}

/// One suite for each back end: a test for its search, and one for each finding. Known findings are skipped tests.
pub fn junit(record: &Record) -> Result<String> {
    let test = |name: String, mut status: TestCaseStatus, message: &str| {
        status.set_message(printable(message));
        TestCase::new(name, status)
    };
    let mut report = Report::new("attnfuzz");
    for backend in &record.backends {
        let mut suite = TestSuite::new(backend.name.as_str());
        suite.set_time(std::time::Duration::try_from_secs_f64(backend.seconds).unwrap_or_default());
        suite.add_test_case(match (record.problem_of(backend), &backend.error) {
            (Some(problem), _) => test("search".into(), TestCaseStatus::non_success(NonSuccessKind::Error), &problem),
            (None, Some(error)) => test("search".into(), TestCaseStatus::skipped(), error),
            (None, None) => TestCase::new("search", TestCaseStatus::success()),
        });
        for finding in record.findings.iter().filter(|finding| finding.backend == backend.name) {
            let name = finding.reproducer.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let mut case = match &finding.status {
                Status::New => test(name, TestCaseStatus::non_success(NonSuccessKind::Failure), &finding.detail),
                Status::Known(reason) => test(name, TestCaseStatus::skipped(), reason),
            };
            case.set_classname(backend.name.as_str()).set_system_out(terminal::finding(finding));
            suite.add_test_case(case);
        }
        report.add_test_suite(suite);
    }
    if !record.problems().is_empty() {
        let mut suite = TestSuite::new("run");
        suite.add_test_case(test(
            "set-up".into(),
            TestCaseStatus::non_success(NonSuccessKind::Error),
            &record.problems().join("; "),
        ));
        report.add_test_suite(suite);
    }
    Ok(report.to_string()?)
}
