//! K and V as 8-bit codes, with the descales that give their values.

use super::terms::*;
use DescaleRule::*;
use itertools::Itertools;

/// Such a descale times any code is exact in f32.
const FRACTION_BITS: u32 = 12;
/// The codes reach at least this value, so that the plain values of a diagnosis do not saturate.
const LEAST_RANGE: f32 = 4.0;
/// Engines scale e5m2 as they do e4m3, and leave its highest codes unused.
const HIGHEST_CODE: f32 = 448.0;
const PERCENT_UNSCALED: usize = 6;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::KDescale, Form::Tensor, &["k_scale"]), (Keyword::VDescale, Form::Tensor, &["v_scale"])],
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
    rules,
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
    is_in: |case| case.descales().into_iter().flatten().any(|descale| descale.values().iter().any(|&x| x != 1.0)),
    intake: Intake::Keyword(Keyword::KDescale),
    remove: Some(|case| set_descales(case, |_, _| 1.0)),
    roles: &[Counted, Essential, Blames(Cause::Descale)],
};

/// `descale` is told 0 for K and 1 for V.
fn set_descales(case: &mut Case, mut descale: impl FnMut(usize, Dims) -> f32) {
    if let Some(dims) = case.quantised.map(|own| own.descales.dims(case.shape())) {
        [case.k_descale, case.v_descale] =
            [0, 1].map(|of| Some(Tensor::from_fn(dims, Dtype::F32, |at| descale(of, at))));
    }
}

fn choose(draw: &mut Draw, case: &mut Case) {
    let Limits { kv_dtypes, descales, .. } = draw.limits;
    case.quantised =
        (!kv_dtypes.is_empty()).then(|| Quantised { dtype: draw.dice.pick(kv_dtypes), descales: *descales });
}

/// Descales at which K and V fit their codes. Each differs from the next by up to a factor of two.
fn calibrate(dice: &mut Dice, case: &mut Case) {
    let Some(highest) = case.quantised.map(|own| own.dtype.largest().min(HIGHEST_CODE)) else { return };
    // Floating-point codes lose little by leaving most of their range unused, as a checkpoint's scales do.
    let slacks: &[f32] = if highest < HIGHEST_CODE { &[1.0] } else { &[1.0, 1.0, 8.0, 150.0] };
    let least = [&case.k, &case.v].map(|it| it.largest().max(LEAST_RANGE) / highest * dice.pick(slacks));
    let mut state = u64::from(dice.seed());
    set_descales(case, |of, _| {
        state = mix(state + 1) >> 1;
        with_fraction_bits(least[of] * (1.0 + (state % 4096) as f32 / 4096.0), FRACTION_BITS)
    });
}

fn fill(draw: &mut Draw, case: &mut Case) {
    if case.quantised.is_none() {
        return;
    }
    match draw.wants(Feature::Descale, 100 - PERCENT_UNSCALED) {
        true => calibrate(draw.dice, case),
        false => set_descales(case, |_, _| 1.0),
    }
    restore(case, draw.limits);
    // Rounding to a code can double a small value.
    for _ in 0..2 {
        if case.overflow().is_some() {
            [case.q, case.v] = [&case.q, &case.v].map(|tensor| tensor.map(|x| x / 2.0));
            *case = case.requantised();
        }
    }
}

fn regrow(dice: &mut Dice, like: &Case, case: &mut Case) {
    if Feature::Descale.is_in(like) { calibrate(dice, case) } else { set_descales(case, |_, _| 1.0) }
}

fn validate(case: &Case) -> Result<()> {
    let (Some(Quantised { dtype, descales }), Some(both)) = (case.quantised, case.descales()) else {
        let is_plain = case.quantised.is_none() && case.k_descale.is_none() && case.v_descale.is_none();
        ensure!(is_plain, "a quantised cache needs all of `quantised`, `k_descale` and `v_descale`");
        return Ok(());
    };
    let dims = descales.dims(case.shape());
    ensure!(both.iter().all(|it| it.dims() == dims), "with one for each {descales}, the descales must be {dims:?}");
    ensure!(are_usable(case), "a descale must be a positive f32");
    let nearest = case.requantised();
    for (name, own, nearest) in [("k", &case.k, &nearest.k), ("v", &case.v, &nearest.v)] {
        let stray = std::iter::zip(own.values(), nearest.values()).find(|(x, nearest)| x.is_finite() && x != nearest);
        ensure!(stray.is_none(), "{name} holds a value that is no {dtype} code times its descale");
    }
    Ok(())
}

fn are_usable(case: &Case) -> bool {
    case.descales().into_iter().flatten().flat_map(Tensor::values).all(|&x| x > 0.0 && x.is_normal())
}

fn refusal(case: &Case, limits: &Limits) -> Option<String> {
    let Some(own) = case.quantised else {
        return limits.kv_dtypes.first().map(|_| "takes only a quantised cache".to_string());
    };
    if own.descales > limits.descales {
        return Some(format!("takes only one descale for each {}", limits.descales));
    }
    (!are_usable(case)).then(|| "takes only positive descales".to_string())
}

/// Whoever has changed K or V gets the nearest codes, and so another right answer. A valid case keeps its own.
fn restore(case: &mut Case, limits: &Limits) {
    let Some(&first) = limits.kv_dtypes.first() else { return };
    case.quantised =
        Some(Quantised { dtype: case.quantised.map_or(first, |own| own.dtype), descales: limits.descales });
    let old = case.descales().map(|both| both.map(Tensor::clone));
    set_descales(case, |of, at| old.as_ref().map_or(1.0, |old| old[of].broadcast_at(at)));
    // A margin of 8 codes is only half of the 16 bytes that such a route aligns its rows to.
    let is_askew = |it: Storage| !(it.before[COLUMN] | it.after[COLUMN]).is_multiple_of(16);
    for tensor in [&mut case.k, &mut case.v].into_iter().filter(|_| limits.strides == Strides::Aligned) {
        tensor.storage = if is_askew(tensor.storage) { Storage::default() } else { tensor.storage };
    }
    *case = case.requantised();
}

fn shown(case: &Case) -> Vec<String> {
    let cache = case.quantised.map(|own| format!("{} cache", own.dtype));
    let descales = case.quantised.filter(|_| Feature::Descale.is_in(case));
    cache.into_iter().chain(descales.map(|own| format!("descaled by {}", own.descales))).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Of {
    K,
    V,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DescaleRule {
    DescaleIgnored(Of),
    DescaleInverted(Of),
    DescaleTwice(Of),
    DescaleOfTheOther(Of),
    DescaleOfFirstHead(Of),
    DescaleOfFirstSequence(Of),
    DescaleOfFirstToken(Of),
    DescaleAfterSoftcap,
}

fn rules() -> Vec<(Rank, Rule)> {
    let of_one = [DescaleOfFirstHead, DescaleOfFirstSequence, DescaleOfFirstToken, DescaleOfTheOther];
    let all = [DescaleIgnored, DescaleInverted, DescaleTwice].into_iter().chain(of_one);
    let of_each = all.flat_map(|rule| [Of::K, Of::V, Of::Both].map(rule));
    Rank::OfAnAddend.of(of_each.chain([DescaleAfterSoftcap]))
}

impl Of {
    /// `sentence` has `{}` for the descale's name. `used` is given that descale and the other tensor's.
    fn misread(self, sentence: &str, used: fn(&Tensor, &Tensor) -> Tensor) -> Entry {
        let name = ["K's descale", "V's descale", "Each descale"][self as usize];
        Entry::changing(Cause::Descale, sentence.replace("{}", name), move |case| {
            let [of_k, of_v] = case.descales()?;
            let rescaled = |values: &Tensor, own: &Tensor, other| {
                values.with_descale(&used(own, other).with_descale(own, |used, own| used / own), |x, ratio| x * ratio)
            };
            let k = if self == Of::V { case.k.clone() } else { rescaled(&case.k, of_k, of_v) };
            let v = if self == Of::K { case.v.clone() } else { rescaled(&case.v, of_v, of_k) };
            Some(Case { k, v, ..case.clone() })
        })
    }
}

impl DescaleRule {
    pub fn entry(self) -> Entry {
        const LATE: &str = "K's descale is applied after the softcap, where it belongs before it.";
        match self {
            DescaleIgnored(of) => of.misread("{} is ignored.", |own, _| own.map(|_| 1.0)),
            DescaleInverted(of) => {
                of.misread("{} divides the codes, where it should multiply them.", |own, _| own.map(f32::recip))
            }
            DescaleTwice(of) => of.misread("{} is applied twice.", |own, _| own.map(|x| x * x)),
            DescaleOfTheOther(Of::Both) => {
                Of::Both.misread("The descales of K and V are swapped.", |_, other| other.clone())
            }
            DescaleOfTheOther(of) => of.misread("{} is taken from the other tensor.", |_, other| other.clone()),
            DescaleOfFirstHead(of) => of.misread("{} is taken from the first head.", |own, _| own.first_along(HEAD)),
            DescaleOfFirstSequence(of) => {
                of.misread("{} is taken from the first sequence.", |own, _| own.first_along(BATCH))
            }
            DescaleOfFirstToken(of) => of.misread("{} is taken from the first token.", |own, _| own.first_along(ROW)),
            // d * cap * tanh(score / d / cap) is the usual form with a cap of d * cap, which all keys must share.
            DescaleAfterSoftcap => Entry::changing(Cause::Descale, LATE, |case| {
                let descale = case.k_descale.as_ref()?.values().iter().all_equal_value().ok()?;
                Some(Case { softcap: Some(case.softcap? * f64::from(*descale)), ..case.clone() })
            }),
        }
    }
}
