//! What each kind of record gives as its exit status.

use attnfuzz::backend::Kind;
use attnfuzz::case::{Case, Dtype, Recipe, Tensor};
use attnfuzz::report::{BackendRecord, Finding, Record, Status};

fn backend(name: &str, passed: u64, skipped: u64) -> BackendRecord {
    let mut record = BackendRecord { name: name.to_string(), passed, ..BackendRecord::default() };
    (skipped > 0).then(|| record.skip("no kernel", skipped));
    record
}

fn not_started(name: &str) -> BackendRecord {
    BackendRecord { error: Some("not installed".to_string()), ..backend(name, 0, 0) }
}

fn finding(backend: &str, status: Status) -> Finding {
    let one = Tensor::from_recipe([1; 4], Dtype::F32, Recipe::constant(0.0));
    let case = Case::plain(one.clone(), one.clone(), one);
    Finding { status, ..Finding::new(backend, Kind::Mismatch, &case, Default::default(), "a.json".into()) }
}

fn run(backends: &[BackendRecord], findings: &[Finding]) -> Record {
    Record { backends: backends.to_vec(), findings: findings.to_vec(), finished: true, ..Record::new() }
}

#[test]
fn half_of_the_cases_is_the_least_that_is_clean() {
    assert_eq!(run(&[backend("a", 50, 50)], &[]).exit_status(), 0);
    assert_eq!(run(&[backend("a", 49, 50)], &[]).exit_status(), 2);
    assert_eq!(run(&[BackendRecord { inconclusive: 50, ..backend("a", 49, 0) }], &[]).exit_status(), 2);
    assert!(run(&[backend("a", 49, 50)], &[]).problems()[0].contains("no kernel"));
}

#[test]
fn accepted_faults_may_not_spoil_every_case() {
    let spoiled = |passed| BackendRecord { failed: 800, excused: 800, ..backend("a", passed, 0) };
    assert_eq!(run(&[spoiled(0)], &[]).exit_status(), 2);
    assert_eq!(run(&[spoiled(200)], &[]).exit_status(), 0);
}

#[test]
fn only_a_new_finding_is_red() {
    let tested = [backend("a", 9, 0)];
    assert_eq!(run(&tested, &[finding("a", Status::New)]).exit_status(), 1);
    assert_eq!(run(&tested, &[finding("a", Status::Known("reported".to_string()))]).exit_status(), 0);
}

#[test]
fn what_one_back_end_found_does_not_excuse_another() {
    let backends = [backend("a", 9, 0), backend("b", 1, 9)];
    assert_eq!(run(&backends, &[finding("a", Status::New)]).exit_status(), 2);
    assert_eq!(run(&backends, &[finding("b", Status::Known("reported".to_string()))]).exit_status(), 2);
    assert_eq!(run(&backends, &[finding("b", Status::New)]).exit_status(), 1);
}

#[test]
fn a_back_end_may_be_absent_only_if_nobody_counted_on_it() {
    let beside_one_that_ran = |other: BackendRecord| run(&[backend("a", 9, 0), other], &[]).exit_status();
    assert_eq!(beside_one_that_ran(not_started("b")), 0);
    assert_eq!(beside_one_that_ran(BackendRecord { required: true, ..not_started("b") }), 2);
    assert_eq!(beside_one_that_ran(BackendRecord { tested_before: true, ..not_started("b") }), 2);
    assert_eq!(beside_one_that_ran(BackendRecord { passed: 900, ..not_started("b") }), 2);
    assert_eq!(beside_one_that_ran(backend("b", 0, 0)), 2);
    assert_eq!(run(&[not_started("b")], &[]).exit_status(), 2);
    assert_eq!(run(&[], &[]).exit_status(), 2);
}

#[test]
fn a_run_that_did_not_finish_or_lost_a_file_is_incomplete_whatever_it_found() {
    for findings in [vec![], vec![finding("a", Status::New)]] {
        let whole = run(&[backend("a", 9, 0)], &findings);
        assert_eq!(Record { finished: false, ..whole.clone() }.exit_status(), 2);
        assert_eq!(Record { errors: vec!["cannot read a.json".to_string()], ..whole }.exit_status(), 2);
    }
}

#[test]
fn stopping_at_the_first_finding_leaves_the_others_untried_on_purpose() {
    let record = run(&[backend("a", 9, 0), backend("b", 0, 0)], &[finding("a", Status::New)]);
    assert_eq!(Record { failed_fast: true, ..record }.exit_status(), 1);
}
