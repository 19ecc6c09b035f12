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
        "de604652c387351b",
        "fc9ca7c561dfb44f",
        "3c71662c8b5220f1",
        "b576b8fd03461689",
        "7179b881a4d4d1d1",
        "83b5c47236def50e",
        "0e1817d5694ce8b6",
        "239f27e106b3ab3c",
        "0ac71a55417e35c3",
    ];
    assert_eq!(routes().iter().map(digest_of_cases).collect::<Vec<_>>(), pinned);
}
