//! What padding and unused cache slots hold, so that reading them shows.

use super::terms::*;

const PERCENT_NAN: usize = 35;
const PERCENT_NAN_PAGES: usize = 50;

pub const OPTION: Definition = Definition {
    keywords: &[],
    draw: &[(Stage::Garbage, draw)],
    regrow: None,
    validate: Some(validate),
    refusal: None,
    restore: Some(restore),
    lower: None,
    complexity: Some(|case| match case.garbage {
        Some(Garbage::Finite { key, value }) => Complexity::of_values([1.0, key, value]),
        _ => Complexity::default(),
    }),
    simpler: &[(Pass::Values, plainer)],
    shown: |case| [Feature::NanPadding, Feature::NanPages].map(|feature| feature.shown(case)).concat(),
    script: &[],
    rules: Vec::new,
};

pub const NAN: FeatureDefinition = FeatureDefinition {
    phrase: "NaN in the padding",
    is_in: |case| case.garbage == Some(Garbage::Nan),
    intake: Intake::Follows(|it| {
        let has_padding = !it.packed_kv && (it.kv_start || it.kv_end || it.mask);
        it.nan_padding && (has_padding || it.graph_padding)
    }),
    remove: Some(make_finite),
    roles: &[Counted, Essential, RuledOutBy("nan_padding=False")],
};
pub const NAN_PAGES: FeatureDefinition = FeatureDefinition {
    phrase: "NaN in the unused pages",
    is_in: |case| case.layout.paging().is_some_and(|paging| paging.nan_pages),
    intake: Intake::Follows(|limits| limits.nan_pages),
    remove: Some(|case| set_nan_pages(case, false)),
    roles: &[Counted, Essential, RuledOutBy("nan_pages=False")],
};

fn set_nan_pages(case: &mut Case, nan_pages: bool) {
    if let KvLayout::Paged(paging) = &mut case.layout.kv {
        paging.nan_pages = nan_pages;
    }
}

fn restore(case: &mut Case, limits: &Limits) {
    if Feature::NanPadding.is_in(case) && !limits.nan_padding {
        make_finite(case);
    }
    if !limits.nan_pages && !limits.nan_padding {
        set_nan_pages(case, false);
    }
}

fn draw(draw: &mut Draw, case: &mut Case) {
    set_nan_pages(case, draw.wants(Feature::NanPages, PERCENT_NAN_PAGES));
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
