//! The lanes of one warp on their way through a program.
//!
//! Lanes that are at the same step run it together. After a branch parts them, the group at the earliest step goes
//! first, which brings them together again where their paths meet.

use super::context::{Context, Outcome, Stop};
use super::origin::Tracer;
use crate::compile::{Action, Control, Program};
use crate::lanes::{Mask, first};
use crate::{Error, FaultKind};

/// A warp that polls memory this often in one turn is taken to be waiting for another.
const POLLS_IN_A_TURN: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Ready,
    /// At a step for several lanes, some of which have not come.
    Converging,
    /// It has polled, so the warp's other lanes go first.
    Resting,
    AtWarpBarrier {
        members: Mask,
    },
    AtBarrier,
}

#[derive(Clone, Copy)]
struct Group {
    at: usize,
    lanes: Mask,
    state: State,
}

/// Why a warp's turn is over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Exited,
    /// Every lane that has not exited is at a barrier of the block.
    AtBarrier,
    Deferred,
    Polled,
}

/// An error, and the step at which it came.
pub(super) type Failure = (usize, Error);

#[derive(Default)]
pub(super) struct Warp {
    groups: Vec<Group>,
    pub live: Mask,
    pub executed: u64,
    polls: u32,
}

/// What a turn needs beside the context.
pub(super) struct Course<'a, 'b> {
    pub program: &'a Program,
    pub edges: &'a mut [u8],
    pub budget: u64,
    pub tracer: Option<&'a mut Tracer<'b>>,
}

impl Warp {
    pub fn start(&mut self, lanes: Mask) {
        self.groups.clear();
        (self.live, self.executed, self.polls) = (lanes, 0, 0);
        self.park(0, lanes, State::Ready);
    }

    /// The lanes that wait at a barrier of the block, each group with its step.
    pub fn at_barrier(&self) -> impl Iterator<Item = (usize, Mask)> {
        self.groups.iter().map(|group| (group.at, group.lanes))
    }

    pub fn pass_barrier(&mut self) {
        self.release(|_| true);
    }

    /// Sends the chosen groups on to the step after theirs.
    fn release(&mut self, chosen: impl Fn(&Group) -> bool) {
        if let [only] = &mut self.groups[..]
            && chosen(only)
        {
            return (only.at, only.state) = (only.at + 1, State::Ready);
        }
        let released: Vec<Group> = self.groups.extract_if(.., |group| chosen(group)).collect();
        released.into_iter().for_each(|group| self.park(group.at + 1, group.lanes, State::Ready));
    }

    fn park(&mut self, at: usize, lanes: Mask, state: State) {
        let can_join = |state| matches!(state, State::Ready | State::Converging);
        match self.groups.iter_mut().find(|group| group.at == at && can_join(group.state) && can_join(state)) {
            _ if lanes == 0 => {}
            Some(group) => (group.lanes, group.state) = (group.lanes | lanes, State::Ready),
            None => self.groups.push(Group { at, lanes, state }),
        }
    }

    fn wake(&mut self, state: State) -> bool {
        let woken: Vec<Group> = self.groups.extract_if(.., |group| group.state == state).collect();
        woken.iter().for_each(|group| self.park(group.at, group.lanes, State::Ready));
        !woken.is_empty()
    }

    fn release_warp_barriers(&mut self) {
        let is_waiting = |group: &&Group| matches!(group.state, State::AtWarpBarrier { .. });
        let missing = self.groups.iter().filter(is_waiting).fold(self.live, |missing, group| missing & !group.lanes);
        self.release(|group| matches!(group.state, State::AtWarpBarrier { members } if members & missing == 0));
    }

    /// Runs until no lane can go on without another warp.
    pub fn take_turn(&mut self, context: &mut Context, course: &mut Course) -> Result<Turn, Failure> {
        loop {
            let ready = self.groups.iter().enumerate().filter(|(_, group)| group.state == State::Ready);
            let Some((index, _)) = ready.min_by_key(|(_, group)| group.at) else { return self.end_turn() };
            let group = self.groups.swap_remove(index);
            let ahead = self.groups.iter().filter(|other| other.state == State::Ready);
            let meeting = ahead.map(|other| other.at).min().unwrap_or(usize::MAX);
            context.live = self.live;
            let is_deferred = match course.tracer {
                None => self.run::<false>(group, meeting, context, course)?,
                Some(_) => self.run::<true>(group, meeting, context, course)?,
            };
            if is_deferred {
                return Ok(Turn::Deferred);
            }
        }
    }

    fn end_turn(&mut self) -> Result<Turn, Failure> {
        if self.groups.iter().all(|group| group.state == State::AtBarrier) {
            return Ok(if self.live == 0 { Turn::Exited } else { Turn::AtBarrier });
        }
        if self.wake(State::Resting) {
            return Ok(Turn::Polled);
        }
        let mut stuck = self.groups.iter().filter(|group| group.state != State::AtBarrier);
        let at = stuck.next().map_or(0, |group| group.at);
        if self.groups.iter().filter(|group| group.state == State::Converging).count() > 1 {
            return Err((at, Error::unsupported("warp-wide instructions that lanes reach on different paths")));
        }
        Err((at, Error::fault(FaultKind::Hang, "deadlocks: some lanes of a warp wait for others that never come")))
    }

    /// Runs one group until it parts, waits, or comes to the step where another group is. Says whether it deferred.
    fn run<const TRACED: bool>(
        &mut self,
        group: Group,
        meeting: usize,
        context: &mut Context,
        course: &mut Course,
    ) -> Result<bool, Failure> {
        let Group { mut at, lanes, .. } = group;
        let steps = &course.program.steps[..meeting.min(course.program.steps.len())];
        while let Some(step) = steps.get(at) {
            let on = lanes & (context.predicate(step.guard) ^ step.inverts);
            self.executed += 1;
            let outcome: Outcome = match &step.action {
                Action::Run(_) if on == 0 => Ok(()),
                Action::Run(handler) => match &mut course.tracer {
                    Some(tracer) if TRACED => tracer.step(course.program, at, handler, context, on),
                    _ => handler(context, &step.operands, on),
                },
                &Action::Control(Control::Branch { target, edge }) => {
                    if self.executed > course.budget {
                        return Err((at, out_of_budget()));
                    }
                    for (edge, lanes) in [(edge, on), (edge + 1, lanes & !on)] {
                        let count = &mut course.edges[edge as usize];
                        *count = count.saturating_add(u8::from(lanes != 0));
                    }
                    if on == lanes {
                        at = target as usize;
                        continue;
                    }
                    if on != 0 {
                        self.park(target as usize, on, State::Ready);
                        self.park(at + 1, lanes & !on, State::Ready);
                        return Ok(false);
                    }
                    Ok(())
                }
                Action::Control(_) if on == 0 => Ok(()),
                Action::Control(Control::WarpBarrier) => {
                    let members = context.row(step.operands[0])[first(on)];
                    if context.converge(members, on).is_err() {
                        self.hold(at, lanes, on, State::AtWarpBarrier { members });
                        self.release_warp_barriers();
                        return Ok(false);
                    }
                    Ok(())
                }
                Action::Control(Control::Barrier(_)) => {
                    self.hold(at, lanes, on, State::AtBarrier);
                    return Ok(false);
                }
                Action::Control(Control::Exit) => {
                    self.exit(lanes);
                    return Ok(false);
                }
            };
            match outcome {
                Ok(()) => {}
                Err(Stop::Poll) if !self.has_polled_enough() => {}
                Err(stop) => return self.stop(stop, at, lanes, on, context),
            }
            at += 1;
        }
        self.park(at, lanes, State::Ready);
        Ok(false)
    }

    /// Keeps the lanes that are `on` at this step, and lets the rest pass it.
    fn hold(&mut self, at: usize, lanes: Mask, on: Mask, state: State) {
        self.park(at, on, state);
        self.park(at + 1, lanes & !on, State::Ready);
    }

    /// Nobody waits for a lane that has exited.
    fn exit(&mut self, lanes: Mask) {
        self.live &= !lanes;
        if !self.groups.is_empty() {
            self.wake(State::Converging);
            self.release_warp_barriers();
        }
    }

    fn has_polled_enough(&mut self) -> bool {
        self.polls = (self.polls + 1) % POLLS_IN_A_TURN;
        self.polls == 0
    }

    fn stop(&mut self, stop: Stop, at: usize, lanes: Mask, on: Mask, context: &mut Context) -> Result<bool, Failure> {
        match stop {
            Stop::Converge => self.hold(at, lanes, on, State::Converging),
            Stop::Defer => self.park(at, lanes, State::Ready),
            Stop::Poll => self.park(at + 1, lanes, State::Resting),
            Stop::Failed => {
                return Err((at, context.error.take().unwrap_or_else(|| Error::unsupported("a step's error"))));
            }
        }
        Ok(stop == Stop::Defer)
    }
}

pub(super) fn out_of_budget() -> Error {
    Error::fault(FaultKind::Hang, "does not end within its budget of instructions")
}
