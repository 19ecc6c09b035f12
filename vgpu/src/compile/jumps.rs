//! Shortens the jumps that a compiler leaves for its assembler to clean up.

use super::{Draft, Work};

/// `@p bra A; bra B; A:` becomes `@!p bra B; A:`, and a jump to the very next step goes.
pub(super) fn shorten(drafts: &mut Vec<Draft>) {
    let mut kept: Vec<Draft> = Vec::with_capacity(drafts.len());
    for draft in drafts.drain(..) {
        if let Work::Label(here) = draft.work {
            let jumps_here = |draft: &Draft| matches!(draft.work, Work::Jump(label) if label == here);
            match &mut kept[..] {
                [.., last] if jumps_here(last) && last.guard.is_none() => drop(kept.pop()),
                [.., first, Draft { work: Work::Jump(other), guard: None, .. }] if jumps_here(first) => {
                    if let Some((predicate, is_negated)) = first.guard {
                        (first.work, first.guard) = (Work::Jump(*other), Some((predicate, !is_negated)));
                        kept.pop();
                    }
                }
                _ => {}
            }
        }
        kept.push(draft);
    }
    *drafts = kept;
}
