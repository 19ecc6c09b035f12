//! The tuned oracle and the judge's shortcuts, held to the scalar one.

use crate::{everything, scalar};
use attnfuzz::backend::Kind;
use attnfuzz::case::{Case, Dtype, Part, Precision, Promises, Tensor, mix};
use attnfuzz::generate;
use attnfuzz::judge::{self, Verdict};
use attnfuzz::options::Feature;
use attnfuzz::oracle::{Gradients, Reference, RowBound};

fn cases(count: usize, most_work: usize) -> impl Iterator<Item = Case> {
    let limits = everything();
    (0..)
        .map(move |index| generate::seeded(&limits, 11, index))
        .filter(move |case| case.shape().work() < most_work)
        .take(count)
}

fn verdict(case: &Case, reference: &Reference, output: &Tensor) -> Verdict {
    judge::compare(case, reference, output, Promises::default()).verdict
}

#[test]
fn the_blocked_oracle_and_the_bounds_own_sum_agree_with_the_scalar_one() {
    let served =
        itertools::iproduct!(crate::serving(), 0..150).map(|(route, index)| generate::seeded(&route, 11, index));
    for case in cases(600, 1 << 21).chain(served.filter(|case| case.shape().work() < 1 << 20)) {
        let (reference, roundings) = (Reference::new(&case), Precision::F32Throughout.roundings(Dtype::F32));
        let tolerance = 1e-14 * (1e3 + case.reach().score) * f64::from(case.v.largest());
        for index in reference.rows(&case) {
            let Some((values, lse)) = scalar::row(&case, index, None) else {
                assert!(reference.visible_keys(index) == 0 && reference.row(index).iter().all(|&x| x == 0.0), "{case}");
                continue;
            };
            let direct = RowBound::new(&case, index, Precision::Default).values;
            for (right, blocked, direct) in itertools::izip!(values, reference.row(index), direct) {
                assert!((blocked - right).abs().max((direct - right).abs()) <= tolerance, "{case}, row {index:?}");
            }
            let direct = RowBound::of_lse(&case, index, Precision::Default, Dtype::F32).values[0];
            assert!((reference.lse(index, &roundings).0 - lse).abs().max((direct - lse).abs()) < 1e-9, "{case}");
        }
    }
}

#[test]
fn a_floor_is_never_above_its_bound() {
    for (case, precision) in cases(500, 1 << 19).zip(Precision::USUAL.into_iter().chain(Precision::WIDE).cycle()) {
        let (reference, roundings) = (Reference::new(&case), precision.roundings_in(&case));
        for row in reference.rows(&case).filter(|&row| reference.visible_keys(row) > 0) {
            let bounds = RowBound::new(&case, row, precision).bounds;
            assert!(reference.floors(row, &roundings).zip(bounds).all(|(floor, bound)| floor <= bound), "{case}");
            assert!(reference.lse(row, &roundings).1 <= RowBound::of_lse(&case, row, precision, Dtype::F32).bounds[0]);
        }
    }
}

#[test]
fn one_element_fails_just_past_its_bound_and_passes_just_within() {
    for (number, case) in (0..).zip(cases(500, 1 << 20).filter(|case| case.out_dtype() != Dtype::F32)) {
        let reference = Reference::new(&case);
        let live: Vec<_> = reference.rows(&case).filter(|&row| reference.visible_keys(row) > 0).collect();
        let Some(&row @ [b, h, i]) = live.get(mix(number) as usize % live.len().max(1)) else { continue };
        let (RowBound { values, bounds }, right) =
            (RowBound::new(&case, row, Precision::Default), reference.rounded(&case));
        let with = |value: f64| {
            Tensor::from_fn(right.dims(), Dtype::F32, |index| {
                if index == [b, h, i, 0] { value as f32 } else { right.at(index) }
            })
        };
        // A row that sees only keys with a bias of -1e9 has a bound past the range of f32.
        if bounds[0] > 1e30 {
            continue;
        }
        assert!(verdict(&case, &reference, &with(values[0] + 0.98 * bounds[0])).failure().is_none(), "{case}");
        let past = verdict(&case, &reference, &with(values[0] - 1.02 * bounds[0]));
        assert_eq!(
            past.failure().and_then(|failure| failure.worst).map(|worst| worst.index),
            Some([b, h, i, 0]),
            "{case}"
        );
        assert_eq!(verdict(&case, &reference, &with(f64::NAN)).failure().unwrap().symptom.kind, Kind::NonFinite);
    }
}

#[test]
fn zeros_never_pass_for_an_answer_that_is_not_zero() {
    for case in cases(1000, 1 << 20) {
        let reference = Reference::new(&case);
        let zeros = reference.rounded(&case).map(|_| 0.0);
        let is_zero = reference.rows(&case).all(|row| reference.row(row).iter().all(|&x| x == 0.0));
        assert!(is_zero || !matches!(verdict(&case, &reference, &zeros), Verdict::Pass { .. }), "{case}");
    }
}

#[test]
fn the_bound_does_not_collapse_when_one_weight_dominates() {
    let tensor = |values: &[f32]| Tensor::new([1, 1, values.len(), 1], Dtype::Bf16, values.to_vec());
    let case = Case::plain(tensor(&[1.0]), tensor(&[2048.0, 1984.0]), tensor(&[1.0, 3.0]));
    assert!(RowBound::new(&case, [0; 3], Precision::Default).bounds[0] > 2.0);
    assert!(RowBound::new(&case, [0; 3], Precision::F32Scores).bounds[0] < 0.02);
}

#[test]
fn a_sampled_reference_judges_its_rows_and_scans_the_others() {
    let plain = |case: &Case| case.shape().q_len > 8 && !Feature::EmptyRows.is_in(case) && case.bias.is_none();
    for case in cases(300, 1 << 20).filter(plain).map(|case| generate::ordinary_values(&case, 0)) {
        let (whole, sampled) = (Reference::new(&case), Reference::of_rows(&case, Some(vec![0, 3, 8])));
        assert!(
            sampled.rows(&case).all(|row| sampled
                .row(row)
                .iter()
                .zip(whole.row(row))
                .all(|(a, b)| (a - b).abs() < 1e-12))
        );
        let right = whole.rounded(&case);
        let fails = |row, value| {
            let output = right.rebuilt(right.dims(), |index| if index[2] == row { value } else { right.at(index) });
            verdict(&case, &sampled, &output).failure().is_some()
        };
        assert!(fails(3, 50.0) && fails(4, f32::NAN) && !fails(4, 50.0), "{case}");
    }
}

#[test]
fn gradients_agree_with_finite_differences() {
    let mut nonzero = 0;
    for (number, case) in (0..).zip(cases(300, 1 << 14).map(|case| generate::ordinary_values(&case, 1))) {
        // Beside a bias of -1e9, float64 cannot hold a nudge.
        let is_huge = |x: &f32| x.is_finite() && x.abs() > 1e3;
        let drowns_nudges = case.bias.as_ref().is_some_and(|bias| bias.values().iter().any(is_huge));
        let (Some(d_out), false) = (&case.d_out, drowns_nudges) else { continue };
        let (gradients, reference) = (Gradients::new(&case, d_out, Precision::Default), Reference::new(&case));
        let loss = |nudge| {
            let of_row = |row @ [b, h, i]: [usize; 3]| {
                let values = scalar::row(&case, row, nudge)?.0;
                Some(values.iter().zip(d_out.row(b, h, i)).map(|(x, &pull)| x * f64::from(pull)).sum::<f64>())
            };
            reference.rows(&case).filter_map(of_row).sum::<f64>()
        };
        for (input, part) in [Part::Dq, Part::Dk, Part::Dv].into_iter().enumerate() {
            let gradient = gradients.get(part);
            let flat = mix(number) as usize % gradient.values.len();
            let index = attnfuzz::case::indices(gradient.dims).nth(flat).unwrap();
            let slope = (loss(Some((input, index, 1e-5))) - loss(Some((input, index, -1e-5)))) / 2e-5;
            assert!((slope - gradient.values[flat]).abs() < 1e-6 * (1.0 + slope.abs()), "{part}{index:?} of {case}");
            nonzero += usize::from(slope.abs() > 1e-3);
        }
    }
    assert!(nonzero > 200);
}
