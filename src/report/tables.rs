//! A run as CSV and as JUnit XML.

use super::{Finding, Record, Status, terminal};
use crate::text::{printable, versions};
use anyhow::Result;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

fn csv(header: &str, rows: impl Iterator<Item = Vec<String>>) -> Result<Vec<u8>> {
    // A spreadsheet would run a cell that starts like a formula.
    let as_text =
        |cell: String| if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell };
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header.split(' '))?;
    for row in rows {
        writer.write_record(row.iter().map(|cell| as_text(printable(cell))))?;
    }
    Ok(writer.into_inner()?)
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or(String::new(), |value| value.to_string())
}

pub fn findings_csv(record: &Record) -> Result<Vec<u8>> {
    let rows = record.findings.iter().map(|found @ Finding { shape, site, .. }| {
        let who = [found.backend.clone(), if found.is_new() { "new" } else { "known" }.into(), found.kind.to_string()];
        let what = [cell(found.cause), cell(found.tensor), found.detail.clone(), found.hits.to_string()];
        let sizes = [shape.batch, shape.q_heads, shape.kv_heads, shape.q_len, shape.kv_len, shape.head_dim];
        let place =
            [cell(Some(found.reproducer.display())), cell(site.source.as_ref()), cell(site.configuration.as_ref())];
        itertools::chain!(who, what, sizes.map(|size| size.to_string()), place).collect()
    });
    let sizes = "batch q_heads kv_heads q_len kv_len head_dim";
    csv(&format!("backend status kind cause tensor detail hits {sizes} reproducer source configuration"), rows)
}

pub fn backends_csv(record: &Record) -> Result<Vec<u8>> {
    let rows = record.backends.iter().map(|backend| {
        let rest = [format!("{:.1}", backend.seconds), versions(&backend.versions), cell(backend.error.as_ref())];
        terminal::outcomes(backend).into_iter().chain(rest).collect()
    });
    csv("backend ran_on passed failed skipped inconclusive error_over_bound seconds versions error", rows)
}

/// One suite for each back end: a test for its search, and one for each finding. Known findings are skipped tests.
pub fn junit(record: &Record) -> Result<String> {
    let test = |name: String, mut status: TestCaseStatus, message: &str| {
        status.set_message(printable(message));
        TestCase::new(name, status)
    };
    let (mut report, error) = (Report::new("attnfuzz"), || TestCaseStatus::non_success(NonSuccessKind::Error));
    for backend in &record.backends {
        let mut suite = TestSuite::new(backend.name.as_str());
        suite.set_time(std::time::Duration::try_from_secs_f64(backend.seconds).unwrap_or_default());
        suite.add_test_case(match (record.problem_of(backend), &backend.error) {
            (Some(problem), _) => test("search".into(), error(), &problem),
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
        suite.add_test_case(test("set-up".into(), error(), &record.problems().join("; ")));
        report.add_test_suite(suite);
    }
    Ok(report.to_string()?)
}
