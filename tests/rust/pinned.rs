//! A seed gives the same cases on every machine, and other ones only after a change that is meant to do that.

use crate::generator::routes;
use attnfuzz::case::{Call, Case, Favoured, Limits, Route, Search};
use attnfuzz::dice::{Dice, Stream};
use attnfuzz::files::digest;
use attnfuzz::generate;
use attnfuzz::reproducer::{Reproducer, SavedBackend};

/// Of the case as it is stored, and of all that a back end is given for it.
fn digest_of(case: Case, limits: &Limits) -> String {
    let call = Call::new(&case, limits, 0);
    let backend = SavedBackend { name: "flash".into(), route: None, device: None, versions: Default::default() };
    let stored = Reproducer { note: None, backend, finding: None, case }.to_json().unwrap();
    let stored: serde_json::Value = serde_json::from_str(&stored).unwrap();
    let layouts = call.inputs.values().chain(call.results.values());
    let layouts: Vec<_> = layouts.map(|array| (array.shape(), array.given_strides(), array.offset)).collect();
    let described = serde_json::json!([stored["case"], call.options, layouts]).to_string();
    digest(call.inputs.values().map(|array| array.bytes.as_slice()).chain([described.as_bytes()]))
}

fn digest_of_cases(route: &Route) -> String {
    let favoured = Favoured { left_window: Some(7), softcap: Some(30f32.to_bits()), scale: Some(0.5f32.to_bits()) };
    let (with, own) = (|search| Route { search, ..route.clone() }, || route.search.clone());
    let like_a_model = with(Search { favoured, scheduled: true, tuned: true, ..own() });
    let (far, quick) = (with(Search { large_indices: true, ..own() }), with(Search { quick: true, ..own() }));
    let mut cases = Vec::new();
    for (route, count) in [(route, 300), (&like_a_model, 60), (&far, 8)] {
        cases.extend((0..count).map(|index| digest_of(generate::seeded(route, 5, 7 * index), &route.limits)));
    }
    for bytes in (0..100).map(|index| Stream::Frame.bytes(5, index)) {
        cases.push(digest_of(generate::from_bytes(&mut Dice::new(&bytes), &quick), &route.limits));
    }
    digest(cases.iter().map(String::as_bytes))
}

/// A new option must draw nothing for a back end that does not take it.
#[test]
fn a_seed_gives_the_cases_that_it_always_has() {
    let pinned = [
        "6b2f8eb41977eec4",
        "bc7b578295e82026",
        "c48a92151a5a2c67",
        "0085068a7dd9c11f",
        "33fc45bd75b16b84",
        "95ee7a63fb4b888d",
        "5f65e066acfc45b3",
        "acce9a5679cb759c",
        "4cbb71d9ad404b1d",
    ];
    assert_eq!(routes().iter().map(digest_of_cases).collect::<Vec<_>>(), pinned);
}
