//! Packs a kernel's registers into rows.
//!
//! PTX never reuses a register, so a kernel may name 20,000, and a row for each would not fit in any cache.
//! Two registers share a row if no thread needs both at once. That holds when a warp's lanes diverge too,
//! since a step writes only its own lanes. Predicates keep all lanes in one word, so they share only with each other.

use super::{Class, Constant, Draft, Register, Work};
use crate::{Error, Result};

/// After this much work on liveness, the remaining registers are taken to be live everywhere.
const EFFORT: usize = 1 << 26;

pub(super) struct Packed {
    pub row_of: Vec<u16>,
    pub constants: Vec<Constant>,
    pub rows: usize,
    pub undefined: Vec<u16>,
}

/// Drafts that run one after another.
struct Block {
    first: usize,
    last: usize,
    predecessors: Vec<usize>,
}

/// The first and last drafts at which a register may matter.
#[derive(Clone, Copy)]
struct Span {
    first: usize,
    last: usize,
    may_be_undefined: bool,
}

impl Span {
    const UNUSED: Span = Span { first: usize::MAX, last: 0, may_be_undefined: false };

    fn cover(&mut self, position: usize) {
        (self.first, self.last) = (self.first.min(position), self.last.max(position));
    }
}

fn blocks(drafts: &[Draft], labels: usize) -> Vec<Block> {
    let (mut blocks, mut block_of) = (Vec::<Block>::new(), vec![0; labels]);
    for (position, draft) in drafts.iter().enumerate() {
        let before = position.checked_sub(1).map(|before| &drafts[before]);
        let after_jump = before.filter(|before| matches!(before.work, Work::Jump(_)));
        match blocks.last_mut() {
            Some(block) if after_jump.is_none() && !matches!(draft.work, Work::Label(_)) => block.last = position,
            _ => {
                let falls_in = after_jump.is_none_or(|jump| jump.guard.is_some());
                let predecessors = blocks.len().checked_sub(1).filter(|_| falls_in).into_iter().collect();
                blocks.push(Block { first: position, last: position, predecessors });
            }
        }
        if let Work::Label(label) = draft.work {
            block_of[label] = blocks.len() - 1;
        }
    }
    for from in 0..blocks.len() {
        if let Work::Jump(label) = drafts[blocks[from].last].work {
            blocks[block_of[label]].predecessors.push(from);
        }
    }
    blocks
}

fn spans(drafts: &[Draft], classes: &[Class], blocks: &[Block]) -> Vec<Span> {
    let mut spans = vec![Span::UNUSED; classes.len()];
    // For each register: the blocks that overwrite it in every lane, and those that read it before they do.
    let (mut overwriting, mut reading) = (vec![Vec::new(); classes.len()], vec![Vec::new(); classes.len()]);
    for (index, block) in blocks.iter().enumerate() {
        for (position, draft) in (block.first..).zip(&drafts[block.first..=block.last]) {
            for register in draft.reads().map(|register| register as usize) {
                spans[register].cover(position);
                if overwriting[register].last() != Some(&index) && reading[register].last() != Some(&index) {
                    reading[register].push(index);
                }
            }
            for register in draft.outputs.iter().map(|&register| register as usize) {
                spans[register].cover(position);
                overwriting[register].extend(draft.guard.is_none().then_some(index));
            }
        }
    }
    // A value is live back from where it is read to where it is overwritten. The marks are by register.
    let (mut overwrites, mut is_live_in, mut effort) =
        (vec![usize::MAX; blocks.len()], vec![usize::MAX; blocks.len()], 0);
    for (register, (span, mut pending)) in spans.iter_mut().zip(reading).enumerate() {
        if matches!(classes[register], Class::Constant(_)) {
            continue;
        }
        if effort > EFFORT && !pending.is_empty() {
            *span = Span { first: 0, last: drafts.len(), may_be_undefined: true };
            continue;
        }
        overwriting[register].iter().for_each(|&block| overwrites[block] = register);
        while let Some(index) = pending.pop() {
            if std::mem::replace(&mut is_live_in[index], register) == register {
                continue;
            }
            span.cover(blocks[index].first);
            span.may_be_undefined |= index == 0;
            for &before in &blocks[index].predecessors {
                span.cover(blocks[before].last);
                pending.extend((overwrites[before] != register).then_some(before));
                effort += 1;
            }
        }
    }
    spans
}

pub(super) fn pack(drafts: &[Draft], classes: &[Class], labels: usize) -> Result<Packed> {
    let spans = spans(drafts, classes, &blocks(drafts, labels));
    let (mut row_of, mut constants, mut starting) = (vec![0; classes.len()], Vec::new(), Vec::<Register>::new());
    for (register, class) in classes.iter().enumerate() {
        match class {
            _ if register > 0 && spans[register].first == usize::MAX => {}
            Class::Constant(constant) => {
                row_of[register] = constants.len();
                constants.push(*constant);
            }
            Class::Row | Class::Predicate => starting.push(register as Register),
        }
    }
    let mut ending = starting.clone();
    starting.sort_by_key(|&register| spans[register as usize].first);
    ending.sort_by_key(|&register| spans[register as usize].last);

    // The row that was freed last is the likeliest to be in cache.
    let (mut free, mut rows, mut ending) = ([Vec::new(), Vec::new()], constants.len(), ending.into_iter().peekable());
    let pool = |register: Register| usize::from(classes[register as usize] == Class::Predicate);
    let mut undefined = Vec::new();
    for register in starting {
        let span = spans[register as usize];
        while let Some(ended) = ending.next_if(|&other| spans[other as usize].last < span.first) {
            free[pool(ended)].push(row_of[ended as usize]);
        }
        let row = free[pool(register)].pop().unwrap_or(rows);
        (row_of[register as usize], rows) = (row, rows.max(row + 1));
        undefined.extend(span.may_be_undefined.then_some(row as u16));
    }
    if rows > u16::MAX.into() {
        return Err(Error::unsupported("room for over 65,535 live registers"));
    }
    Ok(Packed { row_of: row_of.into_iter().map(|row| row as u16).collect(), constants, rows, undefined })
}
