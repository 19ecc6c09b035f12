//! Reads a kernel's statements into drafts. Calls are inlined, so a program has no stack.

use super::symbols::{self, Registers, Scope, Symbol};
use super::{Class, Constant, Control, Data, Decoder, Draft, Global, Layout, Place, Register, Sources, Work};
use crate::error::quoted;
use crate::ptx::{Function, Instruction, Lexer, Operand, Space, Statement, Variable};
use crate::{Error, Module, Result, Simd, instructions};

/// Limits that keep time and memory bounded whatever the text is. Real kernels are far below them.
const MOST_STEPS: usize = 1_000_000;
const MOST_TEXT: usize = 1 << 28;
const MOST_SCOPES: usize = 64;
const MOST_SHARED: usize = 1 << 20;
const MOST_FRAME: usize = 1 << 17;
const MOST_PARAMETERS: usize = 1 << 15;
const MOST_GLOBAL: usize = 1 << 28;

pub(super) struct Built {
    pub drafts: Vec<Draft>,
    pub classes: Vec<Class>,
    pub labels: usize,
    pub layout: Layout,
    pub sources: Sources,
}

pub(super) struct Builder<'a> {
    module: &'a Module,
    pub simd: Simd,
    pub drafts: Vec<Draft>,
    pub registers: Registers,
    pub layout: Layout,
    pub place: Place,
    sources: Sources,
    labels: usize,
    /// The module's variables that have been named so far.
    module_scope: Scope<'a>,
    scopes: Vec<Scope<'a>>,
    /// For each function that is being read: its name, its first scope, and the label at its end.
    calls: Vec<(&'a str, usize, usize)>,
    /// How much has been read, counting a function once for each call.
    text_read: usize,
    global_bytes: usize,
    /// Dynamic shared memory starts at a multiple of this.
    dynamic_align: usize,
}

pub(super) fn build<'a>(module: &'a Module, entry: Function<'a>, simd: Simd) -> Result<Built> {
    let mut builder = Builder {
        module,
        simd,
        drafts: Vec::new(),
        registers: Registers::new(),
        layout: Layout {
            module: module.id,
            target: module.target,
            most_threads: entry.most_threads,
            required_block: entry.required_block,
            ..Layout::default()
        },
        place: 0,
        sources: Sources::new(&module.files),
        labels: 0,
        module_scope: Scope::default(),
        scopes: Vec::new(),
        calls: Vec::new(),
        text_read: 0,
        global_bytes: 0,
        dynamic_align: 1,
    };
    let (mut parameters, mut end) = (Scope::default(), 0);
    for parameter in &entry.parameters {
        let (offset, size) = reserve(&mut end, parameter, MOST_PARAMETERS, "arguments")?;
        builder.layout.parameters.push(offset..end);
        parameters.symbols.insert(parameter.name, Symbol::Variable { space: Space::Param, offset, size });
    }
    builder.read_function(entry, parameters)?;
    builder.place = 0;
    builder.push(Work::Control(Control::Exit), None);
    builder.layout.shared = builder.layout.shared.next_multiple_of(builder.dynamic_align);
    builder.layout.frame = builder.layout.frame.next_multiple_of(16);
    let Builder { drafts, registers, labels, layout, sources, .. } = builder;
    Ok(Built { drafts, classes: registers.classes, labels, layout, sources })
}

/// Makes room for a variable at `end`, and gives its offset and size.
fn reserve(end: &mut usize, variable: &Variable, limit: usize, what: &str) -> Result<(usize, usize)> {
    let (offset, size) = (end.next_multiple_of(variable.align), variable.size.unwrap_or(0));
    *end = offset + size;
    if *end > limit {
        return Err(Error::unsupported(format!("room for over {} KiB of {what}", limit >> 10)));
    }
    Ok((offset, size))
}

impl<'a> Builder<'a> {
    /// Adds a draft that has no operands.
    pub fn push(&mut self, work: Work, guard: Option<(Register, bool)>) {
        let (outputs, inputs) = (Vec::new(), Vec::new());
        self.drafts.push(Draft { work, guard, outputs, inputs, place: self.place, data: Data::Tests });
    }

    fn new_label(&mut self) -> usize {
        self.labels += 1;
        self.labels - 1
    }

    fn read_function(&mut self, function: Function<'a>, parameters: Scope<'a>) -> Result<()> {
        let lacking = || Error::unsupported(format!("the function {}", quoted(function.name)));
        let (mut lexer, end, depth) = (function.body.ok_or_else(lacking)?, self.new_label(), self.scopes.len());
        self.calls.push((function.name, depth, end));
        self.scopes.push(parameters);
        while self.scopes.len() > depth {
            lexer.skip_blanks();
            let start = lexer.at;
            let statement = Statement::parse(&mut lexer).map_err(|error| lexer.place(lexer.at, error))?;
            self.text_read += lexer.at - start + 16;
            if self.drafts.len() > MOST_STEPS || self.text_read > MOST_TEXT || self.scopes.len() > MOST_SCOPES {
                return Err(Error::unsupported("room for a kernel that is so long or so deeply nested"));
            }
            self.read_statement(statement, &lexer, start)?;
        }
        self.calls.pop();
        self.push(Work::Label(end), None);
        Ok(())
    }

    fn read_statement(&mut self, statement: Statement<'a>, lexer: &Lexer<'a>, start: usize) -> Result<()> {
        let placed = |error| lexer.place(start, error);
        match statement {
            Statement::Open => self.scopes.push(Scope::default()),
            Statement::Close => self.close_scope(lexer)?,
            Statement::Ignored => {}
            Statement::Location(location, inlined_at) => self.place = self.sources.add(location, inlined_at),
            Statement::Label(name) => {
                let label = self.new_label();
                self.push(Work::Label(label), None);
                if self.scope().labels.insert(name, label).is_some() {
                    return Err(placed(Error::malformed(format!("the label {} is defined twice", quoted(name)))));
                }
            }
            Statement::Variables(variables) => {
                for variable in variables {
                    if let Some(count) = variable.numbered {
                        self.scope().numbered.insert(variable.name, (variable.element, count));
                    } else {
                        let symbol = self.declare(&variable)?;
                        self.scope().symbols.insert(variable.name, symbol);
                    }
                }
            }
            Statement::Instruction(instruction) => self.read_instruction(instruction, lexer, start)?,
        }
        Ok(())
    }

    fn scope(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().unwrap_or(&mut self.module_scope)
    }

    fn close_scope(&mut self, lexer: &Lexer) -> Result<()> {
        let closed = self.scopes.pop().unwrap_or_default();
        let ends_function = self.calls.last().is_none_or(|&(_, depth, _)| depth == self.scopes.len());
        for jump @ (name, draft, at) in closed.jumps {
            match closed.labels.get(name) {
                Some(&label) => self.drafts[draft].work = Work::Jump(label),
                None if ends_function => {
                    return Err(lexer.place(at, Error::malformed(format!("there is no label {}", quoted(name)))));
                }
                None => self.scope().jumps.push(jump),
            }
        }
        Ok(())
    }

    fn declare(&mut self, variable: &Variable<'a>) -> Result<Symbol> {
        let placed = |space, (offset, size)| Symbol::Variable { space, offset, size };
        Ok(match variable.space {
            Space::Register => self.registers.of_type(variable.element),
            Space::Shared if variable.size.is_none() => {
                self.dynamic_align = self.dynamic_align.max(variable.align);
                Symbol::DynamicShared
            }
            Space::Shared => {
                placed(Space::Shared, reserve(&mut self.layout.shared, variable, MOST_SHARED, "shared memory")?)
            }
            // The arguments of a call live in the caller's frame.
            Space::Local | Space::Param => {
                placed(Space::Local, reserve(&mut self.layout.frame, variable, MOST_FRAME, "local memory")?)
            }
            Space::Global | Space::Const | Space::Generic => {
                let (_, size) = reserve(&mut self.global_bytes, variable, MOST_GLOBAL, "global variables")?;
                self.layout.globals.push(Global {
                    name: variable.name.to_string(),
                    size,
                    initial: variable.initial.clone(),
                });
                Symbol::Global(self.layout.globals.len() - 1)
            }
        })
    }

    pub fn symbol(&mut self, name: &'a str) -> Result<Symbol> {
        let depth = self.calls.last().map_or(0, |&(_, depth, _)| depth);
        let scopes = self.scopes[depth..].iter_mut().rev().chain([&mut self.module_scope]);
        if let Some(symbol) = { scopes }.find_map(|scope| scope.find(name, &mut self.registers)) {
            return Ok(symbol);
        }
        for variable in self.module.variables(name).transpose()?.unwrap_or_default() {
            let symbol = self.declare(&variable)?;
            self.module_scope.symbols.insert(variable.name, symbol);
        }
        match self.module_scope.symbols.get(name) {
            Some(symbol) => Ok(*symbol),
            None if self.module.has_function(name) => Err(Error::unsupported("pointers to functions")),
            None => {
                let constant = match name {
                    "%envreg1" => self.grid_barrier(),
                    "%envreg2" => Constant::Literal(0),
                    _ => symbols::predefined(name)?,
                };
                Ok(Symbol::Register { low: self.registers.constant(constant), high: None })
            }
        }
    }

    /// For a cooperative launch, the driver puts the address of the grid's barrier in two special registers.
    fn grid_barrier(&mut self) -> Constant {
        self.layout.globals.push(Global { name: "of the grid's barrier".to_string(), size: 8, initial: Vec::new() });
        Constant::Global(self.layout.globals.len() - 1)
    }

    fn guard(&mut self, guard: Option<Operand<'a>>) -> Result<Option<(Register, bool)>> {
        let (name, is_negated) = match guard {
            None => return Ok(None),
            Some(Operand::Name(name, 0)) => (name, false),
            Some(Operand::Not(name)) => (name, true),
            Some(_) => return Err(Error::malformed("a guard must be a predicate")),
        };
        match self.symbol(name)? {
            Symbol::Register { low, .. } if self.registers.classes[low as usize] == Class::Predicate => {
                Ok(Some((low, is_negated)))
            }
            _ => Err(Error::malformed(format!("the guard {} is not a predicate", quoted(name)))),
        }
    }

    fn read_instruction(&mut self, instruction: Instruction<'a>, lexer: &Lexer<'a>, start: usize) -> Result<()> {
        let placed = |error| lexer.place(start, error);
        let (guard, mark) = (self.guard(instruction.guard).map_err(placed)?, self.drafts.len());
        let decoded = match (instruction.name, instruction.operands.as_deref()) {
            (_, Err(lacking)) => Err(lacking.clone()),
            ("bra" | "bra.uni", Ok(&[Operand::Name(label, 0)])) => {
                self.scope().jumps.push((label, mark, start));
                self.push(Work::Jump(0), guard);
                Ok(())
            }
            // The kernel's own end is the first label.
            ("exit", Ok([])) => {
                self.push(Work::Jump(0), guard);
                Ok(())
            }
            ("ret" | "ret.uni", Ok([])) => {
                self.push(Work::Jump(self.calls.last().map_or(0, |call| call.2)), guard);
                Ok(())
            }
            ("call" | "call.uni", Ok(operands)) => match self.prepare_call(operands, guard) {
                Ok(Some((function, parameters))) => return self.inline(function, parameters, guard),
                handled => handled.map(drop),
            },
            (name, Ok(operands)) => Decoder::new(self, name, operands, guard).decode(),
        };
        match decoded {
            // Many kernels hold code that no case reaches.
            Err(lacking @ Error::Unsupported(_)) => {
                self.drafts.truncate(mark);
                self.text_read += 256;
                self.push(Work::Run(instructions::failing(lacking)), guard);
                Ok(())
            }
            other => other.map_err(placed),
        }
    }

    /// The function to inline, with its parameters bound to the caller's. `None` for one that is built in.
    fn prepare_call(
        &mut self,
        operands: &[Operand<'a>],
        guard: Option<(Register, bool)>,
    ) -> Result<Option<(Function<'a>, Scope<'a>)>> {
        let (results, name, arguments) = match operands {
            [Operand::Name(name, 0)] => (&[][..], *name, &[][..]),
            [Operand::Name(name, 0), Operand::List(arguments)] => (&[][..], *name, &arguments[..]),
            [Operand::List(results), Operand::Name(name, 0)] => (&results[..], *name, &[][..]),
            [Operand::List(results), Operand::Name(name, 0), Operand::List(arguments)] => {
                (&results[..], *name, &arguments[..])
            }
            _ => return Err(Error::unsupported("calls through a pointer")),
        };
        if self.calls.iter().any(|&(caller, ..)| caller == name) {
            return Err(Error::unsupported("recursion"));
        }
        let Some(function) = self.module.function(name).transpose()? else {
            let handler = instructions::system_call(name)?;
            self.push(Work::Run(handler), guard);
            return Ok(None);
        };
        self.text_read += function.head_length;
        if (function.results.len(), function.parameters.len()) != (results.len(), arguments.len()) {
            return Err(Error::malformed(format!("{} is called with the wrong number of arguments", quoted(name))));
        }
        let mut parameters = Scope::default();
        for (formal, actual) in function.results.iter().chain(&function.parameters).zip(results.iter().chain(arguments))
        {
            let symbol = match actual {
                Operand::Name(actual, 0) if formal.space == Space::Param => Some(self.symbol(actual)?),
                _ => None,
            };
            let symbol = symbol.filter(|symbol| matches!(symbol, Symbol::Variable { space: Space::Local, .. }));
            parameters.symbols.insert(formal.name, symbol.ok_or_else(|| Error::unsupported("arguments in registers"))?);
        }
        Ok(Some((function, parameters)))
    }

    fn inline(&mut self, function: Function<'a>, parameters: Scope<'a>, guard: Option<(Register, bool)>) -> Result<()> {
        let (after, place) = (self.new_label(), self.place);
        if let Some((predicate, is_negated)) = guard {
            self.push(Work::Jump(after), Some((predicate, !is_negated)));
        }
        self.read_function(function, parameters)?;
        self.place = place;
        self.push(Work::Label(after), None);
        Ok(())
    }
}
