//! Every case is valid and within its limits by construction.

use crate::everything;
use attnfuzz::call::Call;
use attnfuzz::dice::Dice;
use attnfuzz::generate;
use attnfuzz::limits::{Declaration, Extent, Route};
use attnfuzz::options::Feature;
use itertools::Itertools;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Limits like those of real libraries, joint ones among them.
pub fn routes() -> Vec<Route> {
    let declarations = [
        r#"keywords = []"#,
        r#"keywords = ["scale", "causal", "window", "softcap", "sinks", "alibi_slopes", "cu_seqlens_q", "kv_end", "block_table"]
           align = "bottom-right"
           windows = "symmetric"
           gqa = true
           compiles_for = ["dtype", "head_dim", "heads", "page_size", "strides", "softcap", "causal", "window", "modifiers"]"#,
        r#"keywords = ["causal", "window", "alibi_slopes"]"#,
        r#"keywords = ["scale", "causal", "mask", "bias"]
           align = "top-left"
           bias_broadcast = false
           finite_bias = true
           values = "ordinary""#,
        r#"keywords = ["scale", "window", "kv_end", "d_out", "softcap"]
           always_causal = true
           windows = "left"
           align = "bottom-right"
           lengths = "q-at-most-kv"
           dtypes = ["f16"]
           head_dims = "8-256/8"
           empty_sequences = false"#,
        r#"keywords = ["causal", "cu_seqlens_q", "cu_seqlens_k", "sinks", "d_out"]
           gqa = true
           strides = "aligned""#,
        r#"keywords = ["causal", "q_offset", "block_table", "kv_end", "cu_seqlens_q"]
           page_sizes = "16-/16"
           groups = [1, 3, 7]
           align = "shared""#,
        r#"keywords = ["causal", "kv_start"]
           length_multiple = 128
           lengths = "equal"
           layout = "sbhd""#,
    ];
    let parse = |text: &str| toml::from_str::<Declaration>(text).unwrap().route("main").unwrap();
    declarations.into_iter().map(parse).chain([everything()]).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_bytes_give_a_case_that_its_limits_admit(bytes in prop::collection::vec(any::<u8>(), 0..160), large_indices in prop::bool::weighted(0.05), quick in any::<bool>()) {
        for mut route in routes().into_iter().chain(crate::serving()) {
            (route.search.large_indices, route.search.quick) = (large_indices, quick);
            let (case, limits) = (generate::from_bytes(&mut Dice::new(&bytes), &route), route.limits);
            prop_assert!(case.validate().is_ok(), "{case}: {:?}", case.validate());
            prop_assert_eq!(limits.admit(&case).map(|admitted| admitted == case), Ok(true), "{}", case);
            let call = Call::new(&case, &limits, 0);
            prop_assert!(call.inputs.values().all(|array| array.bytes.len() == array.length * array.element.size()));
        }
    }
}

#[test]
fn every_feature_that_the_limits_offer_is_reached() {
    for route in routes() {
        let mut missing: Vec<_> = Feature::all().filter(|feature| feature.is_drawn_for(&route)).collect();
        for case in (0..1500).map(|index| generate::seeded(&route, 0, index)) {
            assert!(route.limits.admit(&case).is_ok(), "{case}");
            missing.retain(|feature| !feature.is_in(&case));
        }
        assert_eq!(missing, [], "{route:?}");
    }
}

#[test]
fn the_sizes_of_real_callers_are_reached() {
    let route = Declaration { gqa: true, ..Declaration::default() }.route("main").unwrap();
    let shapes = (0..2000).map(|index| generate::seeded(&route, 0, index).shape()).collect_vec();
    let reached = [(Extent::Group, 127), (Extent::Batch, 256), (Extent::KvLen, 65_536), (Extent::QLen, 32_768)];
    for (extent, size) in reached {
        assert!(shapes.iter().any(|&shape| extent.of(shape) > size), "{extent:?}");
    }
}

#[test]
fn a_case_depends_on_its_seed_and_number_alone() {
    let case = |seed, index| generate::seeded(&everything(), seed, index);
    assert!(case(3, 70) == case(3, 70) && case(3, 70) != case(3, 71) && case(3, 70) != case(4, 70));
}

#[test]
fn a_shape_is_reused_for_as_long_as_asked() {
    let mut route = everything();
    route.search.reuse_shape = 8;
    let cases: Vec<_> = (8..17).map(|index| generate::seeded(&route, 0, index)).collect();
    assert!(cases[1..8].iter().all(|case| case.shape() == cases[0].shape() && *case != cases[0]));
    assert_ne!(cases[8].shape(), cases[0].shape());
}

#[test]
fn an_epoch_holds_what_makes_a_back_end_compile_and_varies_the_rest() {
    let mut route = routes().swap_remove(1);
    route.search.tuned = true;
    let cases: Vec<_> = (0..1000).map(|index| generate::seeded(&route, 0, index)).collect();
    let variants = cases.iter().map(|case| case.variant(&route.search.compiles_for)).unique().count();
    assert!((20..50).contains(&variants), "{variants}");
    assert!(cases.iter().map(|case| (case.shape().q_len, case.shape().kv_len)).unique().count() > 400);
    assert_eq!(cases.iter().map(|case| case.execution.tuning % 36).unique().count(), 36);
}
