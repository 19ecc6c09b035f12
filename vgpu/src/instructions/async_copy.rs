//! `cp.async`: copies from global to shared memory that a thread starts, and later waits for.
//!
//! A copy reads its source at once, and lands only when the thread waits for its group. Until then shared memory keeps
//! its old contents, so a missing wait gives a wrong number on every run.

use super::access::{Access, take_cache_hints};
use crate::compile::{Data, Decoder};
use crate::lanes::{LANES, Mask, Row, each, lanes_where, row};
use crate::ptx::{Operand, Space, Type};
use crate::run::{Context, Handler};
use crate::{Result, Simd};
use std::collections::VecDeque;

/// Past this many, a warp's oldest copy lands unasked, so that a loop of them takes bounded memory.
const MOST_PENDING: usize = 1024;

/// One warp's copies that have not landed.
pub(crate) struct Copies {
    pending: VecDeque<Pending>,
    /// How many groups each lane has committed.
    committed: Row,
}

struct Pending {
    bytes: [[u8; 16]; LANES],
    size: usize,
    /// Into shared memory. They have been checked.
    offsets: Row,
    /// The number of the group that each lane's copy is in.
    group: Row,
    lanes: Mask,
}

impl Default for Copies {
    fn default() -> Copies {
        Copies { pending: VecDeque::new(), committed: Row::ZERO }
    }
}

impl Copies {
    pub fn clear(&mut self) {
        self.pending.clear();
        self.committed = Row::ZERO;
    }
}

impl Pending {
    #[inline(always)]
    fn land(&mut self, shared: &mut [u8], lanes: Mask) {
        for lane in each(lanes & self.lanes) {
            let to = &mut shared[self.offsets[lane] as usize..];
            match self.size {
                16 => to[..16].copy_from_slice(&self.bytes[lane]),
                size => to[..size].copy_from_slice(&self.bytes[lane][..size]),
            }
        }
        self.lanes &= !lanes;
    }
}

pub(super) fn decode(d: &mut Decoder) -> Result<()> {
    let is_async = d.has("async");
    d.require(is_async)?;
    let simd = d.simd();
    let (commits, most_pending) = match (d.one_of(&["commit_group", "wait_group", "wait_all"]), d.operands) {
        (None, _) => return start(d),
        (Some("commit_group"), []) => (true, None),
        (Some("wait_group"), &[Operand::Integer(count)]) => (false, Some(count.min(u32::MAX.into()) as u32)),
        (Some("wait_all"), []) => (true, Some(0)),
        _ => return Err(d.lacking()),
    };
    let handler = simd.compile(
        #[inline(always)]
        move |simd, context, _, on| {
            if commits {
                let committed = &mut context.copies.committed;
                *committed = simd.select(on, &row!(|lane| committed[lane].wrapping_add(1)), committed);
            }
            if let Some(most_pending) = most_pending {
                wait(simd, context, most_pending, on);
            }
            Ok(())
        },
    );
    d.run(handler, Vec::new(), Vec::new(), Data::Moves { controls: 0 });
    Ok(())
}

/// Lands all but each lane's latest few groups.
#[inline(always)]
fn wait(simd: Simd, context: &mut Context, most_pending: u32, on: Mask) {
    let (shared, Copies { pending, committed }) = context.shared_and_copies();
    for copy in pending.iter_mut() {
        copy.land(
            shared,
            on & lanes_where!(simd, |lane| committed[lane].wrapping_sub(copy.group[lane]) > most_pending),
        );
    }
    while pending.front().is_some_and(|copy| copy.lanes == 0) {
        pending.pop_front();
    }
}

fn start(d: &mut Decoder) -> Result<()> {
    let has_policy = take_cache_hints(d);
    let spaces = [d.space(), d.space()];
    d.require(spaces == [Space::Shared, Space::Global])?;
    let operands = &d.operands[..d.operands.len().saturating_sub(has_policy.into())];
    let (to, from, size, limit) = match operands {
        [to, from, Operand::Integer(size @ (4 | 8 | 16))] => (to, from, *size as usize, &operands[2]),
        [to, from, Operand::Integer(size @ (4 | 8 | 16)), limit] => (to, from, *size as usize, limit),
        _ => return Err(d.lacking()),
    };
    let (to, from) = (d.address(to, Space::Shared)?, d.address(from, Space::Global)?);
    d.require(to.space == Space::Shared)?;
    // The last operand is how many bytes to read, or a predicate that says to read none. Zeros fill the rest.
    let ignores_source = d.is_predicate(limit);
    let limit = d.word(limit, if ignores_source { Type::Pred } else { Type::B32 })?;
    let handler =
        starter(d.simd(), Access::new(&to, size, "writes"), Access::new(&from, size, "reads"), ignores_source);
    d.run(handler, Vec::new(), vec![to.low, to.high, from.low, from.high, limit], Data::Moves { controls: 0b11111 });
    Ok(())
}

fn starter(simd: Simd, to: Access, from: Access, ignores_source: bool) -> Handler {
    simd.compile(
        #[inline(always)]
        move |simd, context, operands, on| {
            let limits = match ignores_source {
                true => simd.select(context.predicate(operands[4]), &Row::ZERO, &Row::splat(from.size)),
                false => *context.row(operands[4]),
            };
            let [mut offsets, mut sources] = [Row::ZERO; 2];
            to.check(simd, context, operands, on, &mut offsets)?;
            let group = context.copies.committed;
            let mut copy = Pending { bytes: [[0; 16]; LANES], size: to.size as usize, offsets, group, lanes: on };
            let mut remaining = on & lanes_where!(simd, |lane| limits[lane] != 0);
            while let Some(leader) = each(remaining).next() {
                let alike = remaining & lanes_where!(simd, |lane| limits[lane] == limits[leader]);
                let mut from = from;
                from.size = from.size.min(limits[leader]);
                let mut places = from.check(simd, context, &operands[2..], alike, &mut sources)?;
                for lane in each(places.lanes) {
                    match from.size {
                        16 => copy.bytes[lane] = places.read(lane),
                        size => copy.bytes[lane][..size as usize].copy_from_slice(places.bytes(lane)),
                    }
                }
                remaining &= !places.lanes;
            }
            let most_pending = if context.rules.copies_land_at_once { 0 } else { MOST_PENDING };
            let (shared, copies) = context.shared_and_copies();
            copies.pending.push_back(copy);
            if copies.pending.len() > most_pending
                && let Some(mut oldest) = copies.pending.pop_front()
            {
                oldest.land(shared, Mask::MAX);
            }
            Ok(())
        },
    )
}
