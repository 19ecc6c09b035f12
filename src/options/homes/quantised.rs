//! K and V, and perhaps Q, as 8-bit codes, with the descales that give their values.

use super::terms::*;
use std::collections::BTreeMap;

/// Such a descale times any code is exact in f32.
const FRACTION_BITS: u32 = 12;
/// The codes reach at least this value, so that the plain values of a diagnosis do not saturate.
const LEAST_RANGE: f32 = 4.0;
/// Engines scale e5m2 as they do e4m3, and leave its highest codes unused.
const HIGHEST_CODE: f32 = 448.0;
const PERCENT_UNSCALED: usize = 6;

pub const OPTION: Definition = Definition {
    keywords: &[
        (Keyword::KDescale, Form::Tensor, &["k_scale"]),
        (Keyword::VDescale, Form::Tensor, &["v_scale"]),
        (Keyword::QDescale, Form::Tensor, &["q_scale"]),
    ],
    draw: &[(Stage::Numbers, choose), (Stage::Addends, fill)],
    regrow: Some(regrow),
    validate: Some(validate),
    refusal: Some(refusal),
    restore: Some(restore),
    lower: None,
    complexity: None,
    simpler: &[],
    shown,
    script: &[],
    rules: super::descale_rules::rules,
};

pub const K_DESCALE: TensorDefinition = TensorDefinition {
    field: Field::Optional(|case| &case.k_descale, |case| &mut case.k_descale),
    axes: [Along::Batch, Along::KvHeads, Along::Keys, Along::Nothing],
    broadcast: &[BATCH, HEAD, ROW],
    holds: Holds::F32,
    placement: Placement::Descale,
    is_addend: false,
    ordinary_mean: None,
};
pub const V_DESCALE: TensorDefinition =
    TensorDefinition { field: Field::Optional(|case| &case.v_descale, |case| &mut case.v_descale), ..K_DESCALE };
pub const Q_DESCALE: TensorDefinition = TensorDefinition {
    field: Field::Optional(|case| &case.q_descale, |case| &mut case.q_descale),
    axes: [Along::Batch, Along::QHeads, Along::Queries, Along::Nothing],
    placement: Placement::QueryDescale,
    ..K_DESCALE
};

pub const QUERIES: FeatureDefinition = FeatureDefinition {
    phrase: "quantised queries",
    is_in: Case::has_coded_queries,
    intake: Intake::Keyword(Keyword::QDescale),
    remove: None,
    roles: &[],
};

pub const E4M3: FeatureDefinition = cache::<0>("an e4m3 cache");
pub const E5M2: FeatureDefinition = cache::<1>("an e5m2 cache");
pub const INT8: FeatureDefinition = cache::<2>("an int8 cache");

const fn cache<const INDEX: usize>(phrase: &'static str) -> FeatureDefinition {
    let is_in = |case: &Case| case.quantised.is_some_and(|own| own.dtype == Code::ALL[INDEX]);
    let intake = Intake::Declared(|limits| limits.kv_dtypes.contains(&Code::ALL[INDEX]));
    // It is taken out by moving to the next kind of code, which only a route with both admits.
    let remove =
        |case: &mut Case| case.quantised.iter_mut().for_each(|own| own.dtype = Code::ALL[usize::from(INDEX == 0)]);
    FeatureDefinition { phrase, is_in, intake, remove: Some(remove), roles: if INDEX == 0 { &[] } else { &[Counted] } }
}

pub const DESCALE: FeatureDefinition = FeatureDefinition {
    phrase: "a descale other than 1",
    is_in: |case| every_descale(case).any(|x| x != 1.0),
    intake: Intake::Keyword(Keyword::KDescale),
    remove: Some(|case| set_descales(case, |_, _| 1.0)),
    roles: &[Counted, Essential, Blames(Cause::Descale)],
};

fn every_descale(case: &Case) -> impl Iterator<Item = f32> {
    [&case.q_descale, &case.k_descale, &case.v_descale].into_iter().flatten().flat_map(Tensor::values).copied()
}

/// `descale` is told whose it is to give: Q's, K's or V's.
fn set_descales(case: &mut Case, mut descale: impl FnMut(Input, Dims) -> f32) {
    let (Some(Quantised { descales, output, .. }), shape) = (case.quantised, case.shape()) else { return };
    let mut filled = |of, dims| Tensor::from_fn(dims, Dtype::F32, |at| descale(of, at));
    let [of_k, of_v] = [Input::K, Input::V].map(|of| filled(of, descales.dims(shape)));
    // One code cannot stand for two values.
    case.v_descale = Some(if case.shared_kv { of_k.clone() } else { of_v });
    case.k_descale = Some(of_k);
    case.q_descale = output.map(|_| filled(Input::Q, descales.query_dims(shape))).map(|own| match descales {
        Descales::Head => own.rebuilt(own.dims(), |[b, head, ..]| own.at([b, head - head % shape.group(), 0, 0])),
        _ => own,
    });
}

fn choose(draw: &mut Draw, case: &mut Case) {
    let Limits { kv_dtypes, descales, .. } = draw.limits;
    case.quantised = (!kv_dtypes.is_empty()).then(|| Quantised {
        dtype: draw.dice.pick(kv_dtypes),
        descales: *descales,
        output: None,
    });
}

/// Descales at which K and V fit their codes. Each differs from the next by up to a factor of two.
fn calibrate(dice: &mut Dice, case: &mut Case) {
    let Some(highest) = case.quantised.map(|own| own.dtype.largest().min(HIGHEST_CODE)) else { return };
    // Floating-point codes lose little by leaving most of their range unused, as a checkpoint's scales do.
    let slacks: &[f32] = if highest < HIGHEST_CODE { &[1.0] } else { &[1.0, 1.0, 8.0, 150.0] };
    let coded = Input::all().filter(|&input| case.is_coded(input)).filter_map(|it| Some((it, case.tensor(it)?)));
    let least = coded.map(|(input, it)| (input, it.largest().max(LEAST_RANGE) / highest * dice.pick(slacks)));
    let least = BTreeMap::from_iter(least);
    let mut state = u64::from(dice.seed());
    set_descales(case, |of, _| {
        state = mix(state + 1) >> 1;
        with_fraction_bits(least[&of] * (1.0 + (state % 4096) as f32 / 4096.0), FRACTION_BITS)
    });
}

fn fill(draw: &mut Draw, case: &mut Case) {
    let output = draw.limits.takes(Keyword::QDescale).then(|| case.out_dtype());
    let Some(own) = &mut case.quantised else { return };
    own.output = output;
    match draw.wants(Feature::Descale, 100 - PERCENT_UNSCALED) {
        true => calibrate(draw.dice, case),
        false => set_descales(case, |_, _| 1.0),
    }
    restore(case, draw.limits);
    // Rounding to a code can double a small value.
    for _ in 0..2 {
        if draw.limits.overflow(case).is_some() {
            [case.q, case.v] = [&case.q, &case.v].map(|tensor| tensor.map(|x| x / 2.0));
            *case = draw.limits.restored(case);
        }
    }
}

fn regrow(dice: &mut Dice, like: &Case, case: &mut Case) {
    if Feature::Descale.is_in(like) { calibrate(dice, case) } else { set_descales(case, |_, _| 1.0) }
}

fn validate(case: &Case) -> Result<()> {
    let (Some(Quantised { dtype, descales, output }), Some(both)) = (case.quantised, case.descales()) else {
        let is_plain = case.quantised.is_none() && every_descale(case).next().is_none();
        ensure!(is_plain, "a quantised cache needs all of `quantised`, `k_descale` and `v_descale`");
        return Ok(());
    };
    let dims = descales.dims(case.shape());
    ensure!(both.iter().all(|it| it.dims() == dims), "with one for each {descales}, the descales must be {dims:?}");
    let of_q = output.map(|_| descales.query_dims(case.shape()));
    let fits = case.q_descale.as_ref().map(Tensor::dims) == of_q;
    ensure!(fits, "quantised queries need an `output` in `quantised`, and a `q_descale` for each {descales}");
    ensure!(are_usable(case), "a descale must be a positive f32");
    let nearest = case.requantised();
    for (name, own, nearest) in [("q", &case.q, &nearest.q), ("k", &case.k, &nearest.k), ("v", &case.v, &nearest.v)] {
        let stray = std::iter::zip(own.values(), nearest.values()).find(|(x, nearest)| x.is_finite() && x != nearest);
        ensure!(stray.is_none(), "{name} holds a value that is no {dtype} code times its descale");
    }
    Ok(())
}

fn are_usable(case: &Case) -> bool {
    every_descale(case).all(|x| x > 0.0 && x.is_normal())
}

fn refusal(case: &Case, limits: &Limits) -> Option<String> {
    let Some(own) = case.quantised else {
        return limits.kv_dtypes.first().map(|_| "takes only a quantised cache".to_string());
    };
    if limits.takes(Keyword::QDescale) && own.output.is_none() {
        return Some("takes only quantised queries".to_string());
    }
    if own.descales > limits.descales {
        return Some(format!("takes only one descale for each {}", limits.descales));
    }
    (!are_usable(case)).then(|| "takes only positive descales".to_string())
}

/// Whoever has changed K or V gets the nearest codes, and so another right answer. A valid case keeps its own.
fn restore(case: &mut Case, limits: &Limits) {
    let Some(&first) = limits.kv_dtypes.first() else { return };
    let (dtype, old) = (case.quantised.map_or(first, |own| own.dtype), case.clone());
    let output = limits.takes(Keyword::QDescale).then(|| case.out_dtype());
    case.quantised = Some(Quantised { dtype, descales: limits.descales, output });
    let old = [old.q_descale, old.k_descale, old.v_descale];
    set_descales(case, |of, at| old[of as usize].as_ref().map_or(1.0, |old| old.broadcast_at(at)));
    // A margin of 8 codes is only half of the 16 bytes that such a route aligns its rows to.
    let is_askew = |it: Storage| !(it.before[COLUMN] | it.after[COLUMN]).is_multiple_of(16);
    for tensor in
        case.inputs_mut().into_iter().skip(usize::from(output.is_none())).filter(|_| limits.strides == Strides::Aligned)
    {
        tensor.storage = if is_askew(tensor.storage) { Storage::default() } else { tensor.storage };
    }
    *case = case.requantised();
}

fn shown(case: &Case) -> Vec<String> {
    let cache = case.quantised.map(|own| format!("{} {}cache", own.dtype, own.output.map_or("", |_| "queries and ")));
    let descales = case.quantised.filter(|_| Feature::Descale.is_in(case));
    cache.into_iter().chain(descales.map(|own| format!("descaled by {}", own.descales))).collect()
}
