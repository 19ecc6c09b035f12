//! Drops the moves that a compiler leaves for its assembler to clean up. They are a tenth of some kernels.

use super::{Class, Draft, Register, Work};

pub(super) fn remove(drafts: &mut Vec<Draft>, classes: &[Class]) {
    // The second round sees through a move of a move of a constant.
    for _ in 0..2 {
        forward_constants(drafts, classes);
        forward_within_blocks(drafts, classes.len());
    }
    let mut is_read = vec![false; classes.len()];
    drafts.iter().flat_map(Draft::reads).for_each(|register| is_read[register as usize] = true);
    drafts.retain(|draft| !matches!(draft.work, Work::Copy) || is_read[draft.outputs[0] as usize]);
}

/// What a draft copies, and to where, if it does so in every lane that reaches it.
fn copy_of(draft: &Draft) -> Option<(usize, Register)> {
    (matches!(draft.work, Work::Copy) && draft.guard.is_none()).then(|| (draft.outputs[0] as usize, draft.inputs[0]))
}

/// A register that is only ever given one constant is that constant.
fn forward_constants(drafts: &mut [Draft], classes: &[Class]) {
    let writes = super::writes(drafts, classes);
    let mut stand_in: Vec<Register> = (0..classes.len() as Register).collect();
    for (to, from) in drafts.iter().filter_map(copy_of) {
        let from = stand_in[from as usize];
        if writes[to] == 1 && matches!(classes[from as usize], Class::Constant(_)) {
            stand_in[to] = from;
        }
    }
    for input in drafts.iter_mut().flat_map(|draft| &mut draft.inputs) {
        *input = stand_in[*input as usize];
    }
}

/// Until the next label, a copy can be read from its source, if neither has been written since.
fn forward_within_blocks(drafts: &mut [Draft], registers: usize) {
    // Positions count from 1, so that 0 is never.
    let (mut written_at, mut source, mut block_start) = (vec![0; registers], vec![None; registers], 0);
    for (position, draft) in (1..).zip(drafts) {
        if matches!(draft.work, Work::Label(_)) {
            block_start = position;
        }
        for input in &mut draft.inputs {
            let copied_at = written_at[*input as usize];
            let is_current = |from: &Register| copied_at > block_start && written_at[*from as usize] < copied_at;
            *input = source[*input as usize].filter(is_current).unwrap_or(*input);
        }
        for &output in &draft.outputs {
            (written_at[output as usize], source[output as usize]) = (position, copy_of(draft).map(|(_, from)| from));
        }
    }
}
