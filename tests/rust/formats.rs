//! What is written to files, and read back.

use crate::everything;
use attnfuzz::case::{Case, Dtype, Earlier, Pattern, Recipe, Sizes, Tensor};
use attnfuzz::generate;
use attnfuzz::report::Record;
use attnfuzz::reproducer::{self, Reproducer, SavedBackend};
use itertools::Itertools;
use serde_json::Value;

#[test]
fn a_reproducer_holds_its_case_exactly() {
    let folder = tempfile::tempdir().unwrap();
    let drawn = itertools::iproduct!([everything()], 0..300).chain(itertools::iproduct!(crate::serving(), 0..25));
    let cases = drawn.map(|(route, index)| {
        let case = generate::seeded(&route, 2, index);
        let calls = generate::earlier_calls(&case, &route.limits);
        Case { earlier: if calls.is_empty() { Earlier::None } else { Earlier::These(calls) }, ..case }
    });
    for case in cases.filter(|case| case.k.values().len() < 1 << 18) {
        let backend = SavedBackend { name: "flash".into(), route: None, device: None, versions: Default::default() };
        let saved = Reproducer { note: None, backend, finding: None, case };
        let path = saved.save_in(folder.path()).unwrap();
        assert_eq!(Reproducer::load(&path).unwrap().case.fingerprint(), saved.case.fingerprint(), "{}", saved.case);
        assert_eq!(saved.save_in(folder.path()).unwrap(), path);
    }
}

#[test]
fn every_file_in_the_corpus_opens() {
    let paths = reproducer::find(&["corpus/field".into(), "corpus/libraries".into()]).unwrap();
    assert!(paths.len() > 5);
    paths.iter().for_each(|path| drop(Reproducer::load(path).unwrap()));
}

/// The places at which `now` lacks something that `stored` has.
fn lost(stored: &Value, now: &Value, place: &str) -> Vec<String> {
    match stored {
        Value::Object(map) => map.iter().flat_map(|(key, it)| lost(it, &now[key], &format!("{place}.{key}"))).collect(),
        Value::Array(list) => {
            list.iter().zip(0..).flat_map(|(it, i)| lost(it, &now[i], &format!("{place}.{i}"))).collect()
        }
        _ => Vec::from_iter((stored != now).then(|| format!("{place}: {stored} became {now}"))),
    }
}

/// Four back ends of a campaign that release 0.1.0 recorded.
#[test]
fn a_stored_run_opens_whole() {
    let stored: Value = serde_json::from_str(include_str!("stored/run.json")).unwrap();
    let record = Record::load("tests/rust/stored".as_ref()).unwrap();
    assert_eq!((record.backends.len(), record.findings.len()), (4, 3));
    assert_eq!(lost(&stored, &serde_json::to_value(&record).unwrap(), "run"), [""; 0]);
}

/// Saved files depend on these values: add a pattern, never change one.
#[test]
fn recipes_give_the_values_that_they_always_have() {
    let patterns = [
        Pattern::Constant { value: 1.5 },
        Pattern::Normal { mean: 1.0, spread: 2.0 },
        Pattern::Outliers { spread: 1.0 },
        Pattern::Steps { step: 0.5, levels: 4 },
        Pattern::Ramp { start: -1.0, step: 0.25 },
        Pattern::OneHot { period: 5 },
        Pattern::Holes { spread: 1.0, density: 0.25 },
        Pattern::Blocks { size: 2, density: 0.5 },
        Pattern::Spike { first: 2, rows: 3, value: 9.0 },
    ];
    let checksum = |pattern| Tensor::from_recipe([2, 3, 7, 19], Dtype::F16, Recipe::new(pattern, 9)).checksum() as u16;
    assert_eq!(patterns.map(checksum), [32009, 42243, 12799, 54465, 48159, 58041, 10698, 60822, 36296]);
}

#[test]
fn an_intersection_of_sizes_holds_exactly_the_common_members() {
    let sets =
        ["1-", "8-256/8", "1-128,256-/128", "3-100/7", "64,96", "12-/6"].map(|text| text.parse::<Sizes>().unwrap());
    for (a, b) in sets.iter().cartesian_product(&sets) {
        let both = a.intersect(b);
        assert!((0..1000).all(|n| both.contains(n) == (a.contains(n) && b.contains(n))), "{a} and {b}");
        assert_eq!(a.to_string().parse::<Sizes>().as_ref(), Ok(a));
    }
}

#[test]
fn zero_and_backward_ranges_of_sizes_are_refused() {
    for text in ["0", "9-3", "1-8/0", "", "many"] {
        assert!(text.parse::<Sizes>().is_err(), "{text}");
    }
}
