//! The statements of a function's body.

use super::{Lexer, Operand, Space, Variable};
use crate::error::quoted;
use crate::{Error, Result};

/// A file's number, a line and a column.
pub(crate) type Location = [u64; 3];

pub(crate) enum Statement<'a> {
    Open,
    Close,
    Label(&'a str),
    Variables(Vec<Variable<'a>>),
    /// Where the following instructions come from, and where that code was inlined.
    Location(Location, Option<Location>),
    Instruction(Instruction<'a>),
    /// A hint to the assembler.
    Ignored,
}

pub(crate) struct Instruction<'a> {
    pub guard: Option<Operand<'a>>,
    /// The opcode with its suffixes.
    pub name: &'a str,
    /// An error here means that they are written in a way that is not supported.
    pub operands: Result<Vec<Operand<'a>>>,
}

impl<'a> Statement<'a> {
    pub fn parse(lexer: &mut Lexer<'a>) -> Result<Statement<'a>> {
        if lexer.takes(b'{') {
            return Ok(Statement::Open);
        }
        if lexer.takes(b'}') {
            return Ok(Statement::Close);
        }
        if lexer.takes(b';') {
            return Ok(Statement::Ignored);
        }
        if lexer.peek().starts_with('.') {
            return Statement::parse_directive(lexer);
        }
        let guard = lexer.takes(b'@').then(|| Operand::parse_simple(lexer)).transpose()?;
        let name = lexer.name()?;
        if guard.is_none() && lexer.takes(b':') {
            return Ok(Statement::Label(name));
        }
        let operands = match Operand::parse_all(lexer, b';') {
            Err(lacking @ Error::Unsupported(_)) => lexer.skip_statement().map(|()| Err(lacking))?,
            operands => Ok(operands?),
        };
        Ok(Statement::Instruction(Instruction { guard, name, operands }))
    }

    fn parse_directive(lexer: &mut Lexer<'a>) -> Result<Statement<'a>> {
        let word = lexer.peek();
        match word.split('.').nth(1).unwrap_or_default() {
            "loc" => Statement::parse_location(lexer),
            // The last three serve indirect jumps and calls, which are refused where they are made.
            "pragma" | "callprototype" | "calltargets" | "branchtargets" => {
                lexer.skip_statement().map(|()| Statement::Ignored)
            }
            space if Space::named(space).is_some() => Variable::parse_all(lexer).map(Statement::Variables),
            _ => Err(Error::unsupported(format!("the directive {}", quoted(word)))),
        }
    }

    fn parse_location(lexer: &mut Lexer<'a>) -> Result<Statement<'a>> {
        let triple = |lexer: &mut Lexer| Ok([lexer.integer()?, lexer.integer()?, lexer.integer()?]);
        lexer.token();
        // LLVM counts on through the lines of inline assembly, as if they were the next ones of the source.
        let is_made_up = lexer.is_in_inline_asm;
        let (own, mut inlined_at) = (triple(lexer)?, None);
        while lexer.takes(b',') {
            match lexer.name()? {
                "inlined_at" => inlined_at = Some(triple(lexer)?),
                "function_name" => drop(Operand::parse_simple(lexer)?),
                other => return Err(Error::unsupported(format!("{} in `.loc`", quoted(other)))),
            }
        }
        Ok(if is_made_up { Statement::Ignored } else { Statement::Location(own, inlined_at) })
    }
}
