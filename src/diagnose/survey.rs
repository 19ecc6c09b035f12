//! Finds the other forms of a fault that no rule describes, among cases as the generator draws them.
//!
//! A shrunk case shows one form. It gives NaN where another case gives a wrong number, and it gets its empty row from
//! padding where another gets it from a mask. Once the fault has been accepted, only the forms that were seen here are
//! taken for it. They cannot be looked for later, when the code may have gained a second fault.

use super::needs::Needs;
use super::{Diagnosis, Lab};
use crate::case::{Case, Shape};
use crate::generate;
use crate::judge::{FailedCase, Symptom};
use crate::limits::Extent;
use crate::options::{Cause, Feature, Role};
use anyhow::Result;
use itertools::Itertools;

const MOST_DRAWN: u64 = 2000;
const MOST_RUN: usize = 128;
/// This many failures like the shrunk one show that an option which they lack is not needed.
const FEWEST_WITHOUT_A_WAY: usize = 2;
const MOST_WORK: usize = 1 << 20;

/// Adds to `needs` what its options are only one way to get, and takes those options out if other ways fail too.
/// Gives the symptoms, beside the shrunk case's own, of failures that go away with what the fault needs.
pub(super) fn survey(lab: &mut Lab, shrunk: &FailedCase, found: &Diagnosis, needs: &mut Needs) -> Result<Vec<Symptom>> {
    let needed_sizes = Extent::ALL.map(|extent| (extent, extent.of(shrunk.case.shape()))).into_iter();
    let needed_sizes = needed_sizes.filter(|&(_, size)| size > Extent::SMALL).collect_vec();
    let is_about_positions = needs.features.contains(&Feature::Offset);
    let mut route = lab.subject.route().clone();
    route.search.quick = needed_sizes.is_empty() && !is_about_positions;
    if found.rule.is_some()
        || !shrunk.failure.symptom.is_numeric()
        || lab.flaky.is_some()
        || route.search.compiles()
        || shrunk.case.shape().is_large()
    {
        return Ok(Vec::new());
    }
    let is_of_empty_rows = found.cause == Some(Cause::EmptyRow) || shrunk.is_in_empty_rows();
    let mut certain =
        needs.features.iter().copied().chain(is_of_empty_rows.then_some(Feature::EmptyRows)).collect_vec();
    let ways = certain.iter().flat_map(|&need| Feature::with_role(Role::Brings(need)));
    let ways = ways.filter(|way| needs.features.contains(way)).unique().collect_vec();
    certain.retain(|need| !ways.contains(need));
    let is_extreme = needs.ordinary == Some(false);
    let control = |case: &Case| {
        let without_need = certain.iter().find_map(|&need| route.limits.without(case, need));
        let smaller = || needed_sizes.iter().find_map(|(extent, _)| extent.least(case, &route));
        without_need.or_else(|| is_extreme.then(|| generate::ordinary_values(case, 0))).or_else(smaller)
    };
    if control(&shrunk.case).is_none() && ways.is_empty() {
        return Ok(Vec::new());
    }

    let has_sizes =
        |shape: Shape| shape.work() <= MOST_WORK && needed_sizes.iter().all(|&(extent, size)| extent.of(shape) >= size);
    let drawn = (0..MOST_DRAWN).filter(|&index| has_sizes(generate::seeded_shape(&route, 0, index)));
    let drawn = drawn.map(|index| generate::seeded(&route, 0, index));
    let fitting =
        drawn.filter(|case| needs.dtypes.contains(&case.out_dtype()) && certain.iter().all(|need| need.is_in(case)));
    let mut tried: Vec<(Case, Option<Symptom>)> = Vec::new();
    for case in fitting.take(MOST_RUN) {
        if !lab.has_time_for(&case) {
            return Ok(Vec::new());
        }
        let failure = FailedCase::new(&case, lab.subject.attempt(&case)?);
        // Another fault's crashes or hangs would make the rest of this slow.
        if failure.as_ref().is_some_and(|seen| seen.failure.symptom.kind.costs_a_worker()) {
            break;
        }
        let failure = failure.map(|seen| seen.plainest(&mut lab.subject)).transpose()?;
        let symptom = match failure.as_ref().and_then(|seen| Some((seen, control(&seen.case)?))) {
            Some((seen, control)) if !lab.subject.fails(&control)? => Some(seen.failure.symptom.clone()),
            _ => None,
        };
        tried.push((case, symptom.filter(Symptom::is_numeric)));
    }

    let is_needed = |way: &Feature| {
        let alike = tried.iter().filter(|(_, symptom)| symptom.as_ref() == Some(&shrunk.failure.symptom));
        let is_only_way = !tried.is_empty() && tried.iter().all(|(case, _)| way.is_in(case));
        !is_only_way && alike.filter(|(case, _)| !way.is_in(case)).count() < FEWEST_WITHOUT_A_WAY
    };
    needs.features = certain.iter().copied().chain(ways.into_iter().filter(is_needed)).sorted().dedup().collect();
    let with_needs = tried.into_iter().filter(|(case, _)| needs.features.iter().all(|need| need.is_in(case)));
    let symptoms = with_needs.filter_map(|(_, symptom)| symptom).unique();
    Ok(symptoms.filter(|symptom| *symptom != shrunk.failure.symptom).collect())
}
