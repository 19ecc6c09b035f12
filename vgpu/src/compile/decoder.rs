//! One instruction as it is being decoded: its suffixes, its operands as registers, and the steps that it becomes.
//!
//! The code for an opcode takes each suffix that it understands. One that is left over makes the instruction
//! unsupported, so a suffix is never ignored by accident.

use super::builder::Builder;
use super::symbols::Symbol;
use super::{Class, Constant, Data, Draft, Register, Role, Special, Work};
use crate::error::quoted;
use crate::ptx::{Operand, Space, Type};
use crate::run::Handler;
use crate::{Error, Result, Simd, instructions};

pub(crate) struct Decoder<'a, 'b> {
    builder: &'b mut Builder<'a>,
    name: &'a str,
    pub opcode: &'a str,
    suffixes: Vec<&'a str>,
    pub operands: &'b [Operand<'a>],
    guard: Option<(Register, bool)>,
    /// Results that went into the lower half of a 64-bit register: both halves, and whether the value is signed.
    to_extend: Vec<(Register, Register, bool)>,
}

/// An operand in brackets.
pub(crate) struct Address {
    pub space: Space,
    pub low: Register,
    pub high: Register,
    pub offset: i64,
}

impl<'a, 'b> Decoder<'a, 'b> {
    pub(super) fn new(
        builder: &'b mut Builder<'a>,
        name: &'a str,
        operands: &'b [Operand<'a>],
        guard: Option<(Register, bool)>,
    ) -> Self {
        let mut words = name.split('.');
        let opcode = words.next().unwrap_or_default();
        Decoder { builder, name, opcode, suffixes: words.take(32).collect(), operands, guard, to_extend: Vec::new() }
    }

    pub(super) fn decode(mut self) -> Result<()> {
        let decoded = instructions::decode(&mut self);
        if !self.suffixes.is_empty() {
            return Err(self.lacking());
        }
        decoded?;
        for (low, high, is_signed) in std::mem::take(&mut self.to_extend) {
            self.extend_to(high, low, is_signed);
        }
        Ok(())
    }

    pub fn simd(&self) -> Simd {
        self.builder.simd
    }

    pub fn lacking(&self) -> Error {
        Error::unsupported(format!("the instruction {}", quoted(self.name)))
    }

    /// Unsupported unless the condition holds.
    pub fn require(&self, condition: bool) -> Result<()> {
        if condition { Ok(()) } else { Err(self.lacking()) }
    }

    /// Takes the first suffix that `read` understands.
    pub fn take<T>(&mut self, read: impl Fn(&str) -> Option<T>) -> Option<T> {
        let (index, value) =
            self.suffixes.iter().enumerate().find_map(|(index, suffix)| Some((index, read(suffix)?)))?;
        self.suffixes.remove(index);
        Some(value)
    }

    pub fn has(&mut self, suffix: &str) -> bool {
        self.one_of(&[suffix]).is_some()
    }

    pub fn one_of<'c>(&mut self, suffixes: &[&'c str]) -> Option<&'c str> {
        self.take(|suffix| suffixes.iter().copied().find(|&each| each == suffix))
    }

    pub fn ty(&mut self) -> Result<Type> {
        self.take(Type::named).ok_or_else(|| self.lacking())
    }

    pub fn space(&mut self) -> Space {
        self.take(|suffix| Space::named(suffix).filter(|&space| space != Space::Register)).unwrap_or(Space::Generic)
    }

    /// The operands, which must be exactly this many.
    pub fn exactly<const COUNT: usize>(&self) -> Result<&'b [Operand<'a>; COUNT]> {
        self.operands.try_into().map_err(|_| self.miscounted(COUNT))
    }

    fn miscounted(&self, wanted: usize) -> Error {
        Error::malformed(format!("{} takes {wanted} operands, not {}", quoted(self.name), self.operands.len()))
    }

    fn misfit(&self, what: &str) -> Error {
        Error::malformed(format!("an operand of {} must be {what}", quoted(self.name)))
    }

    pub fn literal(&mut self, bits: u32) -> Register {
        self.builder.registers.literal(bits)
    }

    pub fn warp_number(&mut self) -> Register {
        self.builder.registers.constant(Constant::Special(Special::Warp))
    }

    pub fn temporary(&mut self, ty: Type) -> Register {
        self.builder.registers.fresh(if ty == Type::Pred { Class::Predicate } else { Class::Row })
    }

    fn class(&self, register: Register) -> Class {
        self.builder.registers.classes[register as usize]
    }

    pub fn is_predicate(&mut self, operand: &Operand<'a>) -> bool {
        let (Operand::Name(name, _) | Operand::Not(name)) = *operand else { return false };
        matches!(self.builder.symbol(name), Ok(Symbol::Register { low, .. }) if self.class(low) == Class::Predicate)
    }

    /// A value's row, or its two rows.
    pub fn input(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Vec<Register>> {
        let (low, high) = match *operand {
            Operand::Name(name, offset) => self.value_of(name, offset, ty)?,
            Operand::Not(name) if ty == Type::Pred => {
                let (negated, (predicate, _)) = (self.temporary(ty), self.value_of(name, 0, ty)?);
                self.prepare(instructions::negation(), negated, predicate, Data::Tests);
                (negated, None)
            }
            Operand::Integer(_) | Operand::Single(_) | Operand::Double(_) => {
                let bits = operand.literal(ty).ok_or_else(|| self.lacking())?;
                (self.literal(bits as u32), (ty.bits() == 64).then(|| self.literal((bits >> 32) as u32)))
            }
            _ => return Err(self.misfit("a register or a number")),
        };
        if ty.bits() < 64 { Ok(vec![low]) } else { Ok(vec![low, high.ok_or_else(|| self.misfit("64 bits wide"))?]) }
    }

    /// A value of up to 32 bits.
    pub fn word(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Register> {
        Ok(self.input(operand, ty)?[0])
    }

    /// Like [`Decoder::input`], with a narrow integer extended to its whole row. The upper bits of a narrow register are junk.
    pub fn extended(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Vec<Register>> {
        let rows = self.input(operand, ty)?;
        if !ty.is_integer() || ty.bits() >= 32 {
            return Ok(rows);
        }
        if let Class::Constant(Constant::Literal(bits)) = self.class(rows[0]) {
            return Ok(vec![self.literal(instructions::extend(bits, ty))]);
        }
        let whole = self.temporary(ty);
        self.prepare(instructions::extension(self.simd(), ty), whole, rows[0], Data::Moves { controls: 0 });
        Ok(vec![whole])
    }

    /// A register's rows, or a variable's address in its own state space.
    fn value_of(&mut self, name: &'a str, offset: i64, ty: Type) -> Result<(Register, Option<Register>)> {
        let symbol = self.builder.symbol(name)?;
        let is_predicate = matches!(symbol, Symbol::Register { low, .. } if self.class(low) == Class::Predicate);
        if is_predicate != (ty == Type::Pred) {
            return Err(self.misfit(if is_predicate { "other than a predicate" } else { "a predicate" }));
        }
        let (zero, registers) = (self.literal(0), &mut self.builder.registers);
        match (symbol, u32::try_from(offset)) {
            (Symbol::Register { low, high }, Ok(0)) => Ok((low, high)),
            (Symbol::Variable { offset, .. }, Ok(more)) => {
                Ok((registers.literal(more.wrapping_add(offset as u32)), Some(zero)))
            }
            (Symbol::DynamicShared, Ok(more)) => Ok((registers.constant(Constant::DynamicShared(more)), Some(zero))),
            (Symbol::Global(index), Ok(more)) if ty.bits() == 64 => {
                Ok((registers.literal(more), Some(registers.constant(Constant::Global(index)))))
            }
            _ => Err(self.lacking()),
        }
    }

    pub fn output(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Vec<Register>> {
        let wanted = if ty == Type::Pred { Class::Predicate } else { Class::Row };
        let symbol = match *operand {
            Operand::Name("_", 0) => self.builder.registers.of_type(ty),
            Operand::Name(name, 0) => self.builder.symbol(name)?,
            _ => return Err(self.misfit("a register")),
        };
        match (symbol, ty.bits() == 64) {
            (Symbol::Register { low, high: Some(high) }, true) => Ok(vec![low, high]),
            (Symbol::Register { low, high }, false) if self.class(low) == wanted => {
                self.to_extend.extend(high.map(|high| (low, high, ty.is_signed())));
                Ok(vec![low])
            }
            _ => Err(self.misfit("a register of its result's type")),
        }
    }

    /// `d` or `d|p`: the result's row and, if it is named, the predicate's.
    pub fn output_and_predicate(&mut self, operand: &Operand<'a>, ty: Type) -> Result<(Register, Option<Register>)> {
        let &Operand::Both(result, predicate) = operand else { return Ok((self.output(operand, ty)?[0], None)) };
        let result = self.output(&Operand::Name(result, 0), ty)?[0];
        Ok((result, Some(self.output(&Operand::Name(predicate, 0), Type::Pred)?[0])))
    }

    /// The parts of `{a, b}`, or a lone operand as a vector of one.
    pub fn vector<'c>(&self, operand: &'c Operand<'a>, length: usize) -> Result<&'c [Operand<'a>]> {
        let parts = if let Operand::Vector(parts) = operand { parts } else { std::slice::from_ref(operand) };
        if parts.len() == length { Ok(parts) } else { Err(self.misfit(&format!("a vector of {length}"))) }
    }

    pub fn inputs(&mut self, operand: &Operand<'a>, length: usize, ty: Type) -> Result<Vec<Register>> {
        Ok(self.vector(operand, length)?.iter().map(|part| self.input(part, ty)).collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn outputs(&mut self, operand: &Operand<'a>, length: usize, ty: Type) -> Result<Vec<Register>> {
        Ok(self.vector(operand, length)?.iter().map(|part| self.output(part, ty)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// A variable that is named here lends the address its own state space.
    pub fn address(&mut self, operand: &Operand<'a>, space: Space) -> Result<Address> {
        let &Operand::Address(base, offset) = operand else { return Err(self.misfit("an address in brackets")) };
        let zero = self.literal(0);
        let Some(base) = base else { return Ok(Address { space, low: zero, high: zero, offset }) };
        let (space, ty) = match self.builder.symbol(base)? {
            Symbol::Variable { space, .. } => (space, Type::B32),
            Symbol::DynamicShared => (Space::Shared, Type::B32),
            Symbol::Global(_) => (Space::Global, Type::B64),
            Symbol::Register { .. } => (space, Type::B32),
        };
        let (low, high) = self.value_of(base, 0, ty)?;
        Ok(Address { space, low, high: high.unwrap_or(zero), offset })
    }

    /// The rows that hold `count` values at a fixed place in the kernel's arguments, if the operand names one.
    pub fn arguments(&mut self, operand: &Operand<'a>, ty: Type, count: usize) -> Result<Option<Vec<Register>>> {
        let &Operand::Address(Some(base), within) = operand else { return Ok(None) };
        let Symbol::Variable { space: Space::Param, offset, size } = self.builder.symbol(base)? else {
            return Ok(None);
        };
        let total = count * ty.bytes();
        let Some(within) = usize::try_from(within).ok().filter(|within| within + total <= size) else {
            return Ok(None);
        };
        let (size, is_signed) = (ty.bytes().min(4), ty.is_signed());
        let offsets = (offset + within..offset + within + total).step_by(size);
        Ok(Some(
            offsets
                .map(|offset| self.builder.registers.constant(Constant::Parameter { offset, size, is_signed }))
                .collect(),
        ))
    }

    pub fn emit(&mut self, work: Work, outputs: Vec<Register>, inputs: Vec<Register>, data: Data) {
        self.builder.drafts.push(Draft { work, guard: self.guard, outputs, inputs, place: self.builder.place, data });
    }

    pub fn run(&mut self, handler: Handler, outputs: Vec<Register>, inputs: Vec<Register>, data: Data) {
        self.emit(Work::Run(handler), outputs, inputs, data);
    }

    /// Says what the step that was just emitted does.
    pub fn mark(&mut self, role: Role) {
        if let Some(draft) = self.builder.drafts.last_mut() {
            draft.work = match std::mem::replace(&mut draft.work, Work::Copy) {
                Work::Run(handler) => Work::Known(handler, role),
                other => other,
            };
        }
    }

    /// A step that fills a temporary. It needs no guard, and with one the temporary would seem to be live from the start.
    fn prepare(&mut self, handler: Handler, output: Register, input: Register, data: Data) {
        let guard = self.guard.take();
        self.run(handler, vec![output], vec![input], data);
        self.guard = guard;
    }

    pub fn copy(&mut self, to: Register, from: Register) {
        self.emit(Work::Copy, vec![to], vec![from], Data::Moves { controls: 0 });
    }

    /// Fills the upper half of a 64-bit value from its lower half.
    pub fn extend_to(&mut self, high: Register, low: Register, is_signed: bool) {
        if is_signed {
            self.run(instructions::sign_word(self.simd()), vec![high], vec![low], Data::Mixes);
        } else {
            let zero = self.literal(0);
            self.copy(high, zero);
        }
    }

    /// The usual instruction: a result, and then an operand of each of these types.
    pub fn compute(&mut self, to: Type, from: &[Type], handler: Handler) -> Result<()> {
        let Some((result, sources)) = self.operands.split_first().filter(|(_, sources)| sources.len() == from.len())
        else {
            return Err(self.miscounted(from.len() + 1));
        };
        let inputs =
            sources.iter().zip(from).map(|(source, &ty)| self.extended(source, ty)).collect::<Result<Vec<_>>>()?;
        let data = match to {
            Type::Pred => Data::Tests,
            _ if to.is_integer() || to == Type::F64 => Data::Mixes,
            _ => Data::Computes { from: from.first().copied().unwrap_or(to), to },
        };
        let outputs = self.output(result, to)?;
        self.run(handler, outputs, inputs.concat(), data);
        Ok(())
    }
}
