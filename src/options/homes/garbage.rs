//! What padding and unused cache slots hold, so that reading them shows.

use super::terms::*;

const PERCENT_NAN: usize = 35;

pub const OPTION: Definition = Definition {
    keywords: &[],
    draw: &[(Stage::Garbage, draw)],
    regrow: None,
    validate: Some(validate),
    refusal: None,
    restore: Some(|case, limits| {
        if Feature::NanPadding.is_in(case) && !limits.nan_padding {
            make_finite(case)
        }
    }),
    lower: None,
    complexity: Some(|case| match case.garbage {
        Some(Garbage::Finite { key, value }) => Complexity::of_values([1.0, key, value]),
        _ => Complexity::default(),
    }),
    simpler: &[(Pass::Values, plainer)],
    shown: |case| Feature::NanPadding.shown(case),
    script: &[],
    rules: Vec::new,
};

pub const NAN: FeatureDefinition = FeatureDefinition {
    phrase: "NaN in the padding",
    is_in: |case| case.garbage == Some(Garbage::Nan),
    intake: Intake::Follows(|it| it.nan_padding && !it.packed_kv && (it.kv_start || it.kv_end || it.mask)),
    remove: Some(make_finite),
    roles: &[Counted, Essential, RuledOutBy("nan_padding=False")],
};

fn draw(draw: &mut Draw, case: &mut Case) {
    let (dice, limits) = (&mut *draw.dice, draw.limits);
    if limits.nan_padding && dice.chance(PERCENT_NAN) {
        case.garbage = Some(Garbage::Nan);
        return;
    }
    let ceiling = if limits.values == Values::Ordinary { Values::ORDINARY_REACH } else { Garbage::LOUD.into() };
    let gain = case.reach().query_sum * case.effective_scale().abs().max(1.0);
    let key = power_of_two((ceiling / gain.max(1.0)) as f32) / dice.pick(&[1.0, 1024.0, 64.0]);
    case.garbage = Some(Garbage::Finite { key: key * dice.sign(), value: Garbage::LOUD * dice.sign() });
}

fn make_finite(case: &mut Case) {
    let value = if case.d_out.is_some() { Garbage::MILD } else { Garbage::LOUD };
    case.garbage = Some(Garbage::Finite { key: 0.0, value });
}

fn validate(case: &Case) -> Result<()> {
    if let Some(Garbage::Finite { key, value }) = case.garbage {
        for (garbage, dtype) in [(key, case.k.dtype()), (value, case.v.dtype())] {
            ensure!(dtype.round(garbage).is_finite(), "the garbage is not finite in {dtype}");
        }
    }
    Ok(())
}

fn plainer(case: &Case, _: &Limits) -> Vec<Case> {
    let choices = [None, Some(1.0), Some(1024.0)].into_iter().filter(|_| case.garbage.is_some());
    let garbage = |value| Garbage::Finite { key: 0.0, value };
    choices.map(|value| Case { garbage: value.map(garbage), ..case.clone() }).collect()
}
