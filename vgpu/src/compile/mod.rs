//! Turns a function's statements into a [`Program`]: a flat list of steps over numbered rows.
//!
//! `builder` reads the statements and inlines calls, `decoder` gives each instruction's operands to the code in
//! `instructions/`, `copies` drops needless moves, and `registers` packs the rest into few enough rows to stay in cache.

mod arguments;
mod builder;
mod copies;
mod decoder;
mod jumps;
mod registers;
mod sources;
mod symbols;

pub(crate) use arguments::Role;
pub(crate) use decoder::{Address, Decoder};
pub(crate) use sources::{Place, Sources};

use crate::coverage::Edges;
use crate::lanes::Mask;
use crate::ptx::{Function, Type};
use crate::run::{Handler, Operands};
use crate::{Module, Result, Simd};
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::ops::Range;

/// One entry of a module, ready to launch.
pub struct Kernel {
    /// As a person would write it, without namespaces or template arguments.
    pub(crate) name: String,
    pub(crate) id: u64,
    pub(crate) program: Program,
    pub(crate) edges: Edges,
}

impl Kernel {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size of each argument, in bytes.
    pub fn parameter_sizes(&self) -> impl Iterator<Item = usize> {
        self.program.layout.parameters.iter().map(Range::len)
    }
}

pub(crate) struct Program {
    pub steps: Vec<Step>,
    /// One for each step. They are apart so that the steps stay small.
    pub notes: Vec<Note>,
    pub sources: Sources,
    pub layout: Layout,
    /// The first rows hold these.
    pub constants: Vec<Constant>,
    pub rows: usize,
    /// The rows that may be read before they are written.
    pub undefined: Vec<u16>,
}

/// What a kernel needs of a launch.
#[derive(Default)]
pub(crate) struct Layout {
    pub module: u64,
    pub target: u32,
    pub parameters: Vec<Range<usize>>,
    /// Bytes of shared memory, before the dynamic part.
    pub shared: usize,
    /// Bytes of local memory for each thread.
    pub frame: usize,
    pub globals: Vec<Global>,
    pub most_threads: Option<u64>,
    pub required_block: Option<[u64; 3]>,
}

/// A module's variable in global or constant memory.
pub(crate) struct Global {
    pub name: String,
    pub size: usize,
    pub initial: Vec<u8>,
}

pub(crate) struct Step {
    pub action: Action,
    /// The outputs' rows, and then the inputs'.
    pub operands: Operands,
    /// A predicate's row. Row 0 is true in every lane.
    pub guard: u16,
    /// All ones if the guard is negated.
    pub inverts: Mask,
}

impl Step {
    pub fn control(&self) -> Option<&Control> {
        match &self.action {
            Action::Control(control) => Some(control),
            Action::Run(_) => None,
        }
    }
}

pub(crate) enum Action {
    Run(Handler),
    Control(Control),
}

/// The steps that the scheduler carries out itself.
#[derive(Clone, Copy)]
pub(crate) enum Control {
    /// It counts `edge` if it is taken, and the next one if it is not.
    Branch {
        target: u32,
        edge: u32,
    },
    /// Its operands are a result, the barrier's number, a count of threads or 0, and a predicate.
    Barrier(Barrier),
    /// Its operand is the member mask.
    WarpBarrier,
    Exit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Barrier {
    Sync,
    Arrive,
    Count,
    All,
    Any,
}

pub(crate) struct Note {
    pub place: Place,
    pub data: Data,
    pub outputs: u8,
    pub inputs: u8,
}

/// What a step does to the values that pass through it, for tracing a NaN to where it was made.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Data {
    /// It moves bits and does not look at them. `controls` marks the inputs that say where to, one bit for each.
    Moves { controls: u16 },
    /// Likewise, from memory.
    Loads { controls: u16 },
    /// Floating-point arithmetic.
    Computes { from: Type, to: Type },
    /// A product of matrices, with this many rows of A and of B.
    Multiplies { from: Type, to: Type, a_rows: u8, b_rows: u8 },
    /// Integer arithmetic, which may be how a float is converted.
    Mixes,
    /// Its results are predicates.
    Tests,
}

/// A row whose values are known before a block starts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Constant {
    Literal(u32),
    /// Up to four bytes of the arguments.
    Parameter {
        offset: usize,
        size: usize,
        is_signed: bool,
    },
    /// The upper half of the address of one of [`Layout::globals`]. The lower half is 0.
    Global(usize),
    /// The start of dynamic shared memory, plus this.
    DynamicShared(u32),
    Special(Special),
}

/// PTX's special registers. Some have an axis.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    Warp,
    /// The lanes below this one, itself, and those above it.
    LaneMask {
        below: bool,
        own: bool,
        above: bool,
    },
    Multiprocessor,
    Multiprocessors,
    DynamicSharedSize,
}

/// A row before the rows are packed.
pub(crate) type Register = u32;

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Row,
    Predicate,
    Constant(Constant),
}

/// A step whose operands are still registers, and whose target is still a label.
struct Draft {
    work: Work,
    /// With whether it is negated.
    guard: Option<(Register, bool)>,
    outputs: Vec<Register>,
    inputs: Vec<Register>,
    place: Place,
    data: Data,
}

impl Draft {
    fn reads(&self) -> impl Iterator<Item = Register> {
        self.inputs.iter().copied().chain(self.guard.map(|(predicate, _)| predicate))
    }
}

/// How many drafts write each register.
fn writes(drafts: &[Draft], classes: &[Class]) -> Vec<u32> {
    let mut writes = vec![0; classes.len()];
    drafts.iter().flat_map(|draft| &draft.outputs).for_each(|&register| writes[register as usize] += 1);
    writes
}

pub(crate) enum Work {
    Run(Handler),
    /// Like `Run`, for a step that may turn out to be constant.
    Known(Handler, Role),
    /// One row to another.
    Copy,
    Label(usize),
    Jump(usize),
    Control(Control),
}

impl Module {
    /// Like [`Module::kernel`], for a chosen level of vector instructions.
    pub fn kernel_with(&self, name: &str, simd: Simd) -> Result<Kernel> {
        compile(self, self.entry(name)?, simd)
    }

    /// Compiles one of its kernels. An instruction that is not supported is an error only once it is executed.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        self.kernel_with(name, Simd::widest())
    }
}

fn compile(module: &Module, entry: Function, simd: Simd) -> Result<Kernel> {
    let name = entry.name;
    let builder::Built { mut drafts, mut classes, labels, layout, sources } = builder::build(module, entry, simd)?;
    jumps::shorten(&mut drafts);
    arguments::resolve(&mut drafts, &mut classes, layout.parameters.last().map_or(0, |last| last.end));
    copies::remove(&mut drafts, &classes);
    let packed = registers::pack(&drafts, &classes, labels)?;

    let (mut targets, mut position) = (vec![0; labels], 0);
    for draft in &drafts {
        match draft.work {
            Work::Label(label) => targets[label] = position,
            _ => position += 1,
        }
    }
    let (mut steps, mut notes, mut edges) = (Vec::new(), Vec::new(), 1);
    for Draft { work, guard, outputs, inputs, place, data } in drafts {
        let action = match work {
            Work::Label(_) => continue,
            Work::Run(handler) | Work::Known(handler, _) => Action::Run(handler),
            Work::Copy => Action::Run(crate::instructions::copy(simd)),
            Work::Control(control) => Action::Control(control),
            Work::Jump(label) => {
                edges += 2;
                Action::Control(Control::Branch { target: targets[label], edge: edges - 2 })
            }
        };
        let mut operands = Operands::default();
        for (operand, &register) in operands.iter_mut().zip(outputs.iter().chain(&inputs)) {
            *operand = packed.row_of[register as usize];
        }
        let (guard, is_negated) = guard.map_or((0, false), |(predicate, not)| (packed.row_of[predicate as usize], not));
        assert!(operands.iter().chain([&guard]).all(|&row| usize::from(row) < packed.rows), "steps run unchecked");
        steps.push(Step { action, operands, guard, inverts: crate::lanes::flag(is_negated) });
        notes.push(Note { place, data, outputs: outputs.len() as u8, inputs: inputs.len() as u8 });
    }
    let registers::Packed { constants, rows, undefined, .. } = packed;
    Ok(Kernel {
        name: short_name(name),
        id: FxBuildHasher.hash_one((module.id, name)),
        program: Program { steps, notes, sources, layout, constants, rows, undefined },
        edges: Edges::new(edges as usize),
    })
}

fn short_name(mangled: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let symbol = Some(mangled).filter(|name| name.starts_with("_Z") && name.len() < 4096);
    let demangled = symbol.and_then(|name| cpp_demangle::Symbol::new(name).ok()?.demangle_with_options(&options).ok());
    let name = demangled.as_deref().unwrap_or(mangled);
    let name = name.split('<').next().unwrap_or(name);
    name.rsplit("::").next().unwrap_or(name).to_string()
}
