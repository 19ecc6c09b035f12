//! One block of threads: its warps' registers, its shared memory and its barriers.

use super::Launch;
use super::context::{Context, Rules};
use super::origin::{Origins, Tracer};
use super::warp::{Course, Failure, Turn, Warp};
use crate::compile::{Barrier, Constant, Control, Program, Special};
use crate::instructions::{Copies, extend};
use crate::lanes::{ALL, LANES, Row, each, first};
use crate::memory::Region;
use crate::ptx::Type;
use crate::{Arch, Error, FaultKind, Memory};

/// Every byte of memory that nothing has written. It is NaN in each float format.
pub(super) const POISON: u8 = 0xff;
const BARRIERS: usize = 16;

/// What all the blocks of a launch have in common.
pub(super) struct Grid<'a> {
    pub program: &'a Program,
    pub launch: Launch,
    pub arch: Arch,
    pub memory: &'a Memory,
    pub parameters: Vec<u8>,
    /// The address of each of the program's global variables.
    pub globals: Vec<u64>,
    pub warp_order: Vec<usize>,
    pub rules: Rules,
    /// For each warp.
    pub budget: u64,
    pub edges: &'a mut [u8],
    pub origins: Option<&'a mut Origins>,
}

/// The values of a block. While NaN is being traced, a second one holds their tags.
#[derive(Default)]
struct Storage {
    rows: Vec<Row>,
    shared: Vec<u8>,
    local: Vec<u8>,
    copies: Vec<Copies>,
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Runnable,
    AtBarrier(usize),
    Exited,
}

#[derive(Clone, Copy, Default)]
struct Arrivals {
    warps: u32,
    /// 0 stands for every thread that has not exited.
    expected_threads: u32,
    yes_votes: u32,
    no_votes: u32,
}

#[derive(Default)]
pub(super) struct Block {
    values: Storage,
    tags: Storage,
    warps: Vec<(Warp, Status)>,
    barriers: [Arrivals; BARRIERS],
}

/// Why a block's turn is over.
#[derive(PartialEq)]
pub(super) enum Progress {
    Finished,
    Deferred,
    Polled,
}

impl Storage {
    /// Rows keep what an earlier launch left, since a program writes each before it reads it, or lists it as undefined.
    fn reset(&mut self, grid: &Grid, fill: u8) {
        let (layout, warps) = (&grid.program.layout, grid.warp_order.len());
        self.rows.resize(self.rows.len().max(warps * grid.program.rows), Row::ZERO);
        self.shared.clear();
        self.shared.resize(layout.shared + grid.launch.shared_bytes as usize, fill);
        self.local.clear();
        self.local.resize(warps * LANES * layout.frame, fill);
        self.copies.resize_with(warps, Copies::default);
        self.copies.iter_mut().for_each(Copies::clear);
    }

    fn context<'a>(&'a mut self, warp: usize, program: &Program, memory: &'a Memory, rules: Rules) -> Context<'a> {
        let frames = LANES * program.layout.frame;
        Context {
            rows: &mut self.rows[warp * program.rows..][..program.rows],
            live: ALL,
            memory,
            shared: Region::of(&mut self.shared),
            local: Region::of(&mut self.local[warp * frames..][..frames]),
            parameters: Region::EMPTY,
            copies: &mut self.copies[warp],
            rules,
            has_loaded: false,
            error: None,
        }
    }
}

/// A position along one axis, from a position in the whole.
fn coordinate(index: u64, sizes: [u32; 3], axis: usize) -> u32 {
    let below: u64 = sizes[..axis].iter().map(|&size| u64::from(size)).product();
    (index / below % u64::from(sizes[axis])) as u32
}

impl Grid<'_> {
    fn value(&self, constant: Constant, block: u64, warp: usize) -> Row {
        let Launch { grid, block: threads, shared_bytes } = self.launch;
        Row::splat(match constant {
            Constant::Literal(bits) => bits,
            Constant::Parameter { offset, size, is_signed } => {
                let bits =
                    self.parameters[offset..][..size].iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
                extend(bits, if is_signed { Type::Signed(8 * size as u32) } else { Type::B32 })
            }
            Constant::Global(index) => (self.globals[index] >> 32) as u32,
            Constant::DynamicShared(offset) => offset.wrapping_add(self.program.layout.shared as u32),
            Constant::Special(special) => match special {
                Special::Thread(axis) => {
                    return Row::from_fn(|lane| coordinate((warp * LANES + lane) as u64, threads, axis));
                }
                Special::Lane => return Row::from_fn(|lane| lane as u32),
                Special::LaneMask { below, own, above } => {
                    let part = |wanted: bool, lanes: u32| if wanted { lanes } else { 0 };
                    return Row::from_fn(|lane| {
                        part(below, (1 << lane) - 1) | part(own, 1 << lane) | part(above, !1 << lane)
                    });
                }
                Special::BlockSize(axis) => threads[axis],
                Special::Block(axis) => coordinate(block, grid, axis),
                Special::GridSize(axis) => grid[axis],
                Special::Warp => warp as u32,
                Special::Multiprocessor => (block % u64::from(self.arch.multiprocessors())) as u32,
                Special::Multiprocessors => self.arch.multiprocessors(),
                Special::DynamicSharedSize => shared_bytes,
            },
        })
    }
}

impl Block {
    /// `is_first_use` is false if it has already run a block of this launch, so most constants are in place.
    pub fn start(&mut self, grid: &Grid, index: u64, is_first_use: bool) {
        let (program, threads) = (grid.program, grid.launch.threads() as usize);
        self.values.reset(grid, POISON);
        if grid.origins.is_some() {
            self.tags.rows.clear();
            self.tags.reset(grid, 0);
        }
        self.barriers = Default::default();
        self.warps.resize_with(grid.warp_order.len(), || (Warp::default(), Status::Runnable));
        for (number, ((warp, status), rows)) in
            self.warps.iter_mut().zip(self.values.rows.chunks_mut(program.rows)).enumerate()
        {
            warp.start(ALL >> LANES.saturating_sub(threads - number * LANES));
            *status = Status::Runnable;
            for (row, &constant) in rows.iter_mut().zip(&program.constants) {
                if is_first_use || matches!(constant, Constant::Special(Special::Block(_) | Special::Multiprocessor)) {
                    *row = grid.value(constant, index, number);
                }
            }
            program.undefined.iter().for_each(|&row| rows[usize::from(row)] = Row::splat(u32::MAX));
        }
    }

    pub fn executed(&self) -> u64 {
        self.warps.iter().map(|(warp, _)| warp.executed).sum()
    }

    pub fn take_turn(&mut self, grid: &mut Grid) -> Result<Progress, Failure> {
        loop {
            let (mut has_run, mut pause) = (false, None);
            for position in 0..grid.warp_order.len() {
                let warp = grid.warp_order[position];
                if self.warps[warp].1 != Status::Runnable {
                    continue;
                }
                has_run = true;
                match self.run_warp(warp, grid)? {
                    Turn::Exited => {
                        self.warps[warp].1 = Status::Exited;
                        (0..BARRIERS).for_each(|barrier| self.release_if_full(barrier, grid.program));
                    }
                    Turn::AtBarrier => self.arrive(warp, grid.program)?,
                    Turn::Deferred => pause = pause.or(Some(Progress::Deferred)),
                    Turn::Polled => pause = Some(Progress::Polled),
                }
            }
            match (pause, self.warps.iter().find(|(_, status)| *status != Status::Exited)) {
                (_, None) => return Ok(Progress::Finished),
                (Some(pause), _) => return Ok(pause),
                (None, Some((stuck, _))) if !has_run => return Err(deadlock(stuck)),
                (None, Some(_)) => {}
            }
        }
    }

    fn run_warp(&mut self, warp: usize, grid: &mut Grid) -> Result<Turn, Failure> {
        let (program, rules) = (grid.program, grid.rules);
        let mut context = self.values.context(warp, program, grid.memory, rules);
        context.parameters = Region::of(&mut grid.parameters);
        let mut tracer = grid.origins.as_deref_mut().map(|Origins { memory, parameters, tags }| {
            let rules = Rules { is_shadow: true, stores_defer: false, ..rules };
            let shadow =
                Context { parameters: Region::of(parameters), ..self.tags.context(warp, program, memory, rules) };
            Tracer { shadow, tags }
        });
        let mut course = Course { program, edges: grid.edges, budget: grid.budget, tracer: tracer.as_mut() };
        self.warps[warp].0.take_turn(&mut context, &mut course)
    }

    /// A barrier counts whole warps, however many of their lanes have exited.
    fn arrive(&mut self, warp: usize, program: &Program) -> Result<(), Failure> {
        let rows = &self.values.rows[warp * program.rows..];
        let (mut chosen, mut waits) = (None, true);
        for (at, lanes) in self.warps[warp].0.at_barrier() {
            let step = &program.steps[at];
            let [number, threads, votes] = [1, 2, 3].map(|operand| &rows[usize::from(step.operands[operand])]);
            let (number, threads) = (number[first(lanes)] as usize, threads[first(lanes)]);
            if number >= BARRIERS || !threads.is_multiple_of(32) {
                return Err((
                    at,
                    Error::fault(FaultKind::Error, format!("waits at barrier {number} for {threads} threads")),
                ));
            }
            if *chosen.get_or_insert(number) != number {
                return Err(deadlock(&self.warps[warp].0));
            }
            let arrivals = &mut self.barriers[number];
            arrivals.expected_threads = threads;
            arrivals.yes_votes += (votes[0] & lanes).count_ones();
            arrivals.no_votes += (!votes[0] & lanes).count_ones();
            waits = !matches!(step.control(), Some(Control::Barrier(Barrier::Arrive)));
        }
        let number = chosen.unwrap_or(0);
        self.barriers[number].warps += 1;
        if waits {
            self.warps[warp].1 = Status::AtBarrier(number);
        } else {
            self.warps[warp].0.pass_barrier();
        }
        self.release_if_full(number, program);
        Ok(())
    }

    fn release_if_full(&mut self, number: usize, program: &Program) {
        let arrivals = self.barriers[number];
        if arrivals.warps == 0 {
            return;
        }
        let running = self.warps.iter().filter(|(_, status)| *status != Status::Exited).count() as u32;
        // A barrier that names every thread of the block is not held up by those that have exited, either.
        let is_for_all = [0, (self.warps.len() * LANES) as u32].contains(&arrivals.expected_threads);
        let waiting = self.warps.iter().filter(|(_, status)| *status == Status::AtBarrier(number)).count() as u32;
        if !(arrivals.warps * 32 == arrivals.expected_threads || (is_for_all && waiting == running)) {
            return;
        }
        self.barriers[number] = Arrivals::default();
        for ((warp, status), rows) in self.warps.iter_mut().zip(self.values.rows.chunks_mut(program.rows)) {
            if *status != Status::AtBarrier(number) {
                continue;
            }
            for (at, lanes) in warp.at_barrier() {
                let step = &program.steps[at];
                let result = &mut rows[usize::from(step.operands[0])].0;
                let verdict = |is_true: bool| result[0] & !lanes | if is_true { lanes } else { 0 };
                match step.control() {
                    Some(Control::Barrier(Barrier::Count)) => {
                        each(lanes).for_each(|lane| result[lane] = arrivals.yes_votes)
                    }
                    Some(Control::Barrier(Barrier::All)) => result[0] = verdict(arrivals.no_votes == 0),
                    Some(Control::Barrier(Barrier::Any)) => result[0] = verdict(arrivals.yes_votes > 0),
                    _ => {}
                }
            }
            warp.pass_barrier();
            *status = Status::Runnable;
        }
    }
}

fn deadlock(warp: &Warp) -> Failure {
    let at = warp.at_barrier().next().map_or(0, |(at, _)| at);
    (at, Error::fault(FaultKind::Hang, "deadlocks: a barrier waits for threads that never come"))
}
