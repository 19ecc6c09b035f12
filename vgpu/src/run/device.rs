//! The virtual GPU as a host sees it: memory, settings and launches.

use super::block::{Block, Grid, Progress};
use super::context::Rules;
use super::origin::Origins;
use super::warp::{Failure, out_of_budget};
use super::{Origin, Schedule};
use crate::compile::{Layout, Program};
use crate::lanes::{LANES, Row};
use crate::{Arch, Error, Fault, FaultKind, Kernel, Memory, Result};
use std::collections::HashMap;

/// A whole launch may take this many times a warp's budget.
const WARPS_IN_A_BUDGET: u64 = 1024;
/// The most memory that the registers of waiting blocks may take.
const RESIDENT_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Of dynamic shared memory.
    pub shared_bytes: u32,
}

impl Launch {
    pub fn new(grid: [u32; 3], block: [u32; 3], shared_bytes: u32) -> Launch {
        Launch { grid, block, shared_bytes }
    }

    pub(super) fn threads(&self) -> u128 {
        self.block.iter().map(|&size| u128::from(size)).product()
    }

    /// Names the limit of CUDA's that the launch breaks, whatever the kernel and the card.
    pub fn violation(&self) -> Option<&'static str> {
        let Launch { grid, block, .. } = *self;
        [
            (grid.contains(&0) || block.contains(&0), "an empty grid or block"),
            (grid[0] > i32::MAX as u32 || grid[1].max(grid[2]) > 65_535, "a grid past CUDA's limits"),
            (self.threads() > 1024 || block[2] > 64, "a block of over 1024 threads"),
        ]
        .into_iter()
        .find_map(|(is_broken, what)| is_broken.then_some(what))
    }

    fn misfit(&self, layout: &Layout, arch: Arch) -> Option<&'static str> {
        let is_too_wide = layout.most_threads.is_some_and(|most| self.threads() > most.into());
        if is_too_wide || layout.required_block.is_some_and(|required| required != self.block.map(u64::from)) {
            return Some("a block that its launch bounds rule out");
        }
        let is_too_large = layout.shared + self.shared_bytes as usize > arch.shared_per_block() as usize;
        is_too_large.then_some("more shared memory than the card has")
    }
}

pub struct Device {
    pub arch: Arch,
    pub memory: Memory,
    pub schedule: Schedule,
    /// A warp that executes more instructions than this has hung.
    pub budget: u64,
    /// A GPU gives an unspecified result instead.
    pub division_by_zero_fails: bool,
    /// The addresses of the modules' variables, by module and name.
    globals: HashMap<(u64, String), u64>,
    origins: Option<Origins>,
    /// Kept between launches for the sake of their buffers.
    blocks: Vec<Block>,
}

impl Device {
    /// Enough for any kernel's fixed costs.
    pub const BUDGET: u64 = 1 << 22;

    pub fn new(arch: Arch) -> Device {
        Device {
            arch,
            memory: Memory::default(),
            schedule: Schedule::default(),
            budget: Device::BUDGET,
            division_by_zero_fails: false,
            globals: HashMap::new(),
            origins: None,
            blocks: Vec::new(),
        }
    }

    /// Starts afresh, or stops, following every NaN and infinity from where it is made. Launches are then far slower.
    pub fn trace_non_finite(&mut self, is_on: bool) {
        self.origins = is_on.then(Origins::default);
    }

    /// Where the NaN or infinity at an address was made. `None` if no traced launch has stored one there.
    pub fn origin(&self, address: u64) -> Option<&Origin> {
        self.origins.as_ref()?.at(address)
    }

    /// For a value that the host has copied since: the origin of those in memory, if they were all computed in one place.
    pub fn only_origin(&self) -> Option<&Origin> {
        self.origins.as_ref()?.only()
    }

    /// Runs a kernel to its end, and gives the number of steps that its warps executed.
    pub fn launch(&mut self, kernel: &mut Kernel, launch: Launch, arguments: &[&[u8]]) -> Result<u64> {
        let Kernel { name, program, edges, .. } = kernel;
        if program.layout.target > self.arch.number() {
            return Err(Error::unsupported(format!("sm_{}: it is set to {}", program.layout.target, self.arch)));
        }
        if let Some(violation) = launch.violation().or(launch.misfit(&program.layout, self.arch)) {
            return Err(Error::fault(FaultKind::Error, format!("`{name}` is launched with {violation}")));
        }
        let parameters = packed(&program.layout, arguments)
            .ok_or_else(|| Error::unsupported(format!("a way to pass these arguments to `{name}`")))?;
        let globals = self.globals_of(&program.layout);
        if let Some(origins) = &mut self.origins {
            origins.begin_launch(name, &self.memory, parameters.len())?;
        }
        edges.counts[0] = edges.counts[0].saturating_add(1);
        let mut grid = Grid {
            program,
            launch,
            arch: self.arch,
            memory: &self.memory,
            parameters,
            globals,
            warp_order: self.schedule.warps((launch.threads() as usize).div_ceil(LANES)),
            rules: Rules { division_by_zero_fails: self.division_by_zero_fails, ..self.schedule.rules() },
            budget: self.budget,
            edges: &mut edges.counts,
            origins: self.origins.as_mut(),
        };
        let executed = run_blocks(&mut grid, self.schedule, &mut self.blocks);
        self.blocks.truncate(8);
        if executed.is_err() {
            // They may be half way through a change, and a GPU would have lost them with its context.
            std::mem::take(&mut self.globals).into_values().for_each(|address| self.memory.free(address));
        }
        executed.map_err(|failure| explained(failure, name, program))
    }

    fn globals_of(&mut self, layout: &Layout) -> Vec<u64> {
        let addresses = layout.globals.iter().map(|global| {
            *self.globals.entry((layout.module, global.name.clone())).or_insert_with(|| {
                let mut bytes = vec![0; global.size];
                bytes[..global.initial.len()].copy_from_slice(&global.initial);
                self.memory.allocate(&format!("the variable {}", global.name), bytes)
            })
        });
        addresses.collect()
    }
}

/// The arguments at their offsets, if they fit the parameters.
fn packed(layout: &Layout, arguments: &[&[u8]]) -> Option<Vec<u8>> {
    let mut bytes = vec![0; layout.parameters.last().map_or(0, |last| last.end)];
    for (range, argument) in layout.parameters.iter().zip(arguments) {
        bytes[range.clone()].copy_from_slice(argument.get(..range.len()).filter(|part| part.len() == argument.len())?);
    }
    (arguments.len() == layout.parameters.len()).then_some(bytes)
}

/// Blocks that poll memory may be waiting for one that has not started, so each poll lets one more block in.
fn run_blocks(grid: &mut Grid, schedule: Schedule, blocks: &mut Vec<Block>) -> Result<u64, Failure> {
    let mut waiting = schedule.blocks(grid.launch.grid.iter().map(|&size| u64::from(size)).product());
    let block_bytes =
        grid.warp_order.len() * (grid.program.rows * size_of::<Row>() + LANES * grid.program.layout.frame);
    let most_resident = (RESIDENT_BYTES / block_bytes).clamp(1, 8 * grid.arch.multiprocessors() as usize);
    let (mut resident, mut executed, mut is_running) = (schedule.resident_blocks().min(most_resident), 0, Vec::new());
    loop {
        let mut has_polled = false;
        for slot in 0..resident {
            if !is_running.get(slot).is_some_and(|&is_running| is_running) {
                let Some(index) = waiting.next() else { continue };
                blocks.resize_with(blocks.len().max(slot + 1), Block::default);
                blocks[slot].start(grid, index, slot >= is_running.len());
                is_running.resize(is_running.len().max(slot + 1), true);
            }
            let before = blocks[slot].executed();
            let progress = blocks[slot].take_turn(grid)?;
            executed += blocks[slot].executed() - before;
            (is_running[slot], has_polled) =
                (progress != Progress::Finished, has_polled || progress == Progress::Polled);
            if executed > grid.budget.saturating_mul(WARPS_IN_A_BUDGET) {
                return Err((usize::MAX, out_of_budget()));
            }
        }
        if !is_running.contains(&true) && waiting.size_hint().1 == Some(0) {
            return Ok(executed);
        }
        resident = (resident + usize::from(has_polled)).min(most_resident);
    }
}

/// Adds the kernel's name and the line.
fn explained((at, error): Failure, name: &str, program: &Program) -> Error {
    let Error::Fault(Fault { kind, message, .. }) = error else { return error };
    let source = program.notes.get(at).and_then(|note| program.sources.describe(note.place));
    Error::Fault(Fault { kind, message: format!("`{name}` {message}"), source })
}
