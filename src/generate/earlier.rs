//! Makes the call that comes just before a case's own: the same one, with something changed.

use super::regrow::ordinary_values;
use crate::case::*;
use crate::dice::{Dice, one_of};
use crate::options::{Along, Feature};
use itertools::Itertools;
use strum::VariantArray;

const PERCENT_AFTER_ANOTHER: usize = 9;
/// It doubles the cost of a case, and a stale plan shows as well in a small one.
const MOST_WORK: usize = 1 << 21;

pub(super) fn draw(dice: &mut Dice, Route { limits, search, .. }: &Route, case: &Case) -> Earlier {
    if !dice.chance(PERCENT_AFTER_ANOTHER) || case.shape().work() > MOST_WORK || search.large_indices {
        return Earlier::None;
    }
    let wanted = match search.compiles() {
        true => dice.pick(&[Change::Values, Change::Lengths, Change::Pages]),
        false => one_of!(dice, 1 => Change::Everything, 2 => dice.pick(Change::VARIANTS)),
    };
    match changed(case, wanted, limits) {
        // Only here are the limits those that the run is narrowed to, so other sizes and dtypes are settled now.
        Some(other) if matches!(wanted, Change::Dtype | Change::Longer | Change::Shorter) => {
            Earlier::These(vec![other])
        }
        Some(_) => Earlier::Like(wanted),
        None => Earlier::Like(Change::Values),
    }
}

/// Those that give another call which the limits admit.
pub fn changes(case: &Case, limits: &Limits) -> Vec<Change> {
    Change::VARIANTS.iter().copied().filter(|&change| changed(case, change, limits).is_some()).collect()
}

/// The cases to run before this one, as the limits admit them.
pub fn earlier_calls(case: &Case, limits: &Limits) -> Vec<Case> {
    match &case.earlier {
        Earlier::None => Vec::new(),
        Earlier::Like(change) => Vec::from_iter(changed(case, *change, limits)),
        Earlier::These(cases) => cases.iter().filter_map(|case| limits.admit(case).ok()).collect(),
    }
}

fn changed(case: &Case, change: Change, limits: &Limits) -> Option<Case> {
    let case = Case { earlier: Earlier::None, pooled: false, ..case.clone() };
    let Shape { q_len, kv_len, .. } = case.shape();
    let other = match change {
        Change::Everything => {
            let single = Change::VARIANTS
                .iter()
                .filter(|it| (Change::Values as u8..=Change::Pages as u8).contains(&(**it as u8)));
            single.rev().fold(case.clone(), |case, &change| changed(&case, change, limits).unwrap_or(case))
        }
        Change::Values => ordinary_values(&case, 1 << 20),
        Change::Scale => Case {
            scale: Some(if case.scale == Some(0.0) { 0.5 } else { case.effective_scale() / 4.0 }),
            ..case.clone()
        },
        Change::Softcap => Case { softcap: case.softcap.xor(Some(1.0)), ..case.clone() },
        Change::Causal => Case { causal: !case.causal, ..case.clone() },
        Change::Window if case.window != Window::OPEN => Case { window: Window::OPEN, ..case.clone() },
        Change::Window => {
            case.with(|it| it.window = Window { left: Some(0), right: limits.windows.needs_both_sides().then_some(0) })
        }
        Change::Lengths => with_other_lengths(&case, limits),
        Change::Offsets => case.with_sequences(|sequence| sequence.q_offset += 1),
        Change::Mask if case.mask.is_some() => Case { mask: None, ..case.clone() },
        Change::Mask => case.with(|it| {
            it.mask = Some(Tensor::from_fn(case.shape().mask_dims(), Dtype::F32, |at| f32::from(at[COLUMN] == 0)))
        }),
        Change::Addends => case.with_tensors(|input, own| input.definition().is_addend.then(|| own.map(|_| 0.0))),
        Change::Pages => case.with(|case| {
            if let KvLayout::Paged(paging) = &mut case.layout.kv {
                paging.shuffle = Some(paging.shuffle.map_or(0, |seed| seed.wrapping_add(1)));
            }
        }),
        Change::Strides => limits.without(&case, Feature::Strided)?,
        Change::Dtype => case.cast(*limits.dtypes.iter().rfind(|&&dtype| dtype != case.out_dtype())?),
        Change::Longer => with_lengths(&ordinary_values(&case, 1 << 20), 2 * q_len, 2 * kv_len, limits),
        Change::Shorter => with_lengths(&case, q_len.div_ceil(2), kv_len.div_ceil(2), limits),
    };
    limits.admit_near(&other.tidied()).filter(|other| *other != case)
}

/// Packed sequences change places, which keeps the shapes of their tensors. Others lose or regain their padding.
fn with_other_lengths(case: &Case, limits: &Limits) -> Case {
    if limits.packed_q || limits.packed_kv {
        return case.keep_sequences(&(0..case.shape().batch).rev().collect_vec());
    }
    let kv_len = case.shape().kv_len;
    case.with_sequences(|s| {
        (s.kv_start, s.kv_end) = (0, if s.keys().len() == kv_len { kv_len.div_ceil(2) } else { kv_len })
    })
}

fn with_lengths(case: &Case, q_len: usize, kv_len: usize, limits: &Limits) -> Case {
    let old = case.shape();
    let new = limits.fitted(Shape { q_len, kv_len, ..old }, old.q_len == old.kv_len);
    let repeated = |new: usize, old: usize| (0..new).map(|at| at % old).collect_vec();
    let resized = case.select(Along::Queries, &repeated(new.q_len, old.q_len));
    resized
        .select(Along::Keys, &repeated(new.kv_len, old.kv_len))
        .with_sequences(|s| *s = Sequence::whole(new.q_len, new.kv_len))
}
