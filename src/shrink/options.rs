//! Candidates with fewer options, or smaller numbers in them.

use super::shapes::targets;
use super::{Candidates, Failing};
use crate::case::{Case, Dtype, Feature, KvLayout, Limits, Paging, Sizes, Storage, Window};

pub(super) fn dropped<'a>(best: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    let case = &best.case;
    let mut candidates =
        vec![case.with(|case| case.execution.schedule = 0), case.with(|case| case.execution.tuning = 0)];
    // The tighter bound of f32 lets a fault show in less.
    candidates.extend([case.forward_only(), case.cast(Dtype::F32), case.with(|case| case.scale = None)]);
    candidates.push(case.with(|case| (case.causal, case.window) = (false, Window::OPEN)).tidied());
    candidates.extend(
        Feature::all().filter(|feature| feature.is_in(case)).filter_map(|feature| limits.without(case, feature)),
    );
    // The same scores under the default scale.
    let gain = (case.effective_scale() / case.default_scale()) as f32;
    candidates.extend(case.scale.map(|_| case.with(|case| (case.scale, case.q) = (None, case.q.map(|x| x * gain)))));
    candidates.extend((0..3).map(|input| {
        case.with(|case| {
            case.inputs_mut()[input].storage = Storage { far: case.inputs()[input].storage.far, ..Storage::default() }
        })
    }));
    if let KvLayout::Paged(paging) = case.layout.kv {
        let simpler = [Paging { share: false, ..paging }, Paging { shuffle: None, ..paging }];
        candidates.extend(simpler.map(|paging| case.with(|case| case.layout.kv = KvLayout::Paged(paging))));
    }
    Box::new(candidates.into_iter())
}

/// Zero, and then the sizes on the way up to `current`.
fn below(current: usize) -> impl Iterator<Item = usize> {
    std::iter::once(0).chain(targets(current, &Sizes::any())).filter(move |&size| size < current)
}

pub(super) fn lowered<'a>(best: &'a Failing, limits: &'a Limits) -> Candidates<'a> {
    let (case, kv_len) = (&best.case, best.case.shape().kv_len);
    let mut candidates: Vec<Case> = Vec::new();
    let mut offer = |current: usize, set: &dyn Fn(&mut Case, usize)| {
        candidates.extend(below(current).map(|n| case.with(|case| set(case, n))))
    };
    let (left, right) = (case.window.left.unwrap_or(0), case.window.right.unwrap_or(0));
    offer(left as usize, &|case, n| case.window.left = Some(n as i64));
    offer(right as usize, &|case, n| case.window.right = Some(n as i64));
    // A side and the offsets in step, which leaves that edge on the same key.
    let shift = |case: &mut Case, by: i64| case.sequences.iter_mut().for_each(|s| s.q_offset += by);
    offer(left as usize, &|case, n| {
        case.window.left = Some(n as i64);
        shift(case, n as i64 - left);
    });
    offer(right as usize, &|case, n| {
        case.window.right = Some(n as i64);
        shift(case, right - n as i64);
    });
    for (b, sequence) in case.sequences.iter().enumerate().take(8) {
        offer(sequence.q_offset.unsigned_abs() as usize, &|case, n| {
            case.sequences[b].q_offset = sequence.q_offset.signum() * n as i64
        });
        offer(sequence.kv_start, &|case, n| case.sequences[b].kv_start = n);
        offer(kv_len - sequence.kv_end, &|case, n| case.sequences[b].kv_end = kv_len - n);
    }
    for (input, tensor) in case.inputs().into_iter().enumerate() {
        offer(usize::from(tensor.storage.order.is_some()), &|case, _| case.inputs_mut()[input].storage.order = None);
        for axis in 0..4 {
            offer(tensor.storage.before[axis], &|case, n| case.inputs_mut()[input].storage.before[axis] = n);
            offer(tensor.storage.after[axis], &|case, n| case.inputs_mut()[input].storage.after[axis] = n);
        }
    }
    if let (KvLayout::Paged(paging), Some(allowed)) = (case.layout.kv, &limits.page_sizes) {
        let smaller = targets(paging.page_size, allowed)
            .into_iter()
            .map(|page_size| KvLayout::Paged(Paging { page_size, ..paging }));
        candidates.extend(smaller.map(|kv| case.with(|case| case.layout.kv = kv)));
    }
    Box::new(candidates.into_iter())
}
