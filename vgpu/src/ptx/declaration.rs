//! Types, state spaces, and the declarations of variables and registers.

use super::{Lexer, Operand};
use crate::error::quoted;
use crate::{Error, Result};

/// No variable may be larger. Shared and local ones meet far lower limits later.
const LARGEST_VARIABLE: u64 = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Pred,
    /// Each with its width in bits.
    Bits(u32),
    Unsigned(u32),
    Signed(u32),
    F16,
    F16x2,
    Bf16,
    Bf16x2,
    Tf32,
    F32,
    F64,
    E4m3,
    E4m3x2,
    E5m2,
    E5m2x2,
}

impl Type {
    pub const B32: Type = Type::Bits(32);
    pub const B64: Type = Type::Bits(64);

    pub fn named(name: &str) -> Option<Type> {
        Some(match name {
            "pred" => Type::Pred,
            "f16" => Type::F16,
            "f16x2" => Type::F16x2,
            "bf16" => Type::Bf16,
            "bf16x2" => Type::Bf16x2,
            "tf32" => Type::Tf32,
            "f32" => Type::F32,
            "f64" => Type::F64,
            "e4m3" => Type::E4m3,
            "e4m3x2" => Type::E4m3x2,
            "e5m2" => Type::E5m2,
            "e5m2x2" => Type::E5m2x2,
            _ => match name.split_at_checked(1)? {
                ("b", bits @ ("8" | "16" | "32" | "64")) => Type::Bits(bits.parse().ok()?),
                ("u", bits @ ("8" | "16" | "32" | "64")) => Type::Unsigned(bits.parse().ok()?),
                ("s", bits @ ("8" | "16" | "32" | "64")) => Type::Signed(bits.parse().ok()?),
                _ => return None,
            },
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Type::Pred => 1,
            Type::Bits(bits) | Type::Unsigned(bits) | Type::Signed(bits) => bits,
            Type::E4m3 | Type::E5m2 => 8,
            Type::F16 | Type::Bf16 | Type::E4m3x2 | Type::E5m2x2 => 16,
            Type::F16x2 | Type::Bf16x2 | Type::Tf32 | Type::F32 => 32,
            Type::F64 => 64,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Type::Bits(_) | Type::Unsigned(_) | Type::Signed(_))
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Type::Signed(_))
    }

    /// The integer type of the same kind and another width.
    pub fn resized(self, bits: u32) -> Type {
        if self.is_signed() { Type::Signed(bits) } else { Type::Unsigned(bits) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Register,
    Global,
    Const,
    Shared,
    Local,
    Param,
    /// The address itself says which space it is in.
    Generic,
}

impl Space {
    pub fn named(name: &str) -> Option<Space> {
        Some(match name {
            "reg" => Space::Register,
            "global" => Space::Global,
            "const" => Space::Const,
            "shared" | "shared::cta" => Space::Shared,
            "local" => Space::Local,
            "param" | "param::entry" | "param::func" => Space::Param,
            _ => return None,
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub element: Type,
    pub align: usize,
    /// In bytes. `None` for `name[]`, as dynamic shared memory is declared.
    pub size: Option<usize>,
    /// For `%r<n>`, which declares `%r0` to `%r(n-1)`.
    pub numbered: Option<u64>,
    /// Its first bytes.
    pub initial: Vec<u8>,
}

impl<'a> Variable<'a> {
    /// Reads a whole declaration, from its state space to its `;`.
    pub fn parse_all(lexer: &mut Lexer<'a>) -> Result<Vec<Variable<'a>>> {
        let kind = Variable::parse_kind(lexer)?;
        let mut variables = vec![kind.parse_name(lexer)?];
        while lexer.takes(b',') {
            variables.push(kind.parse_name(lexer)?);
        }
        lexer.expect(b';')?;
        Ok(variables)
    }

    /// Reads a function's parameters, if a bracket comes next.
    pub fn parse_parameters(lexer: &mut Lexer<'a>) -> Result<Vec<Variable<'a>>> {
        let mut parameters = Vec::new();
        if lexer.takes(b'(') {
            while !lexer.takes(b')') {
                if !parameters.is_empty() {
                    lexer.expect(b',')?;
                }
                parameters.push(Variable::parse_kind(lexer)?.parse_name(lexer)?);
            }
        }
        Ok(parameters)
    }

    /// What comes before the name, as a variable that has none.
    fn parse_kind(lexer: &mut Lexer<'a>) -> Result<Variable<'a>> {
        let (mut space, mut element, mut align, mut width, mut is_pointer) = (None, None, 1, 1, false);
        while lexer.peek().starts_with('.') {
            for word in lexer.token().split('.').skip(1) {
                match word {
                    // What follows `.ptr` describes the memory that it points to.
                    "ptr" => is_pointer = true,
                    "align" if is_pointer => drop(lexer.integer()?),
                    "align" => align = lexer.integer()?,
                    "v2" => width = 2,
                    "v4" => width = 4,
                    _ if Space::named(word).is_some() => space = space.or(Space::named(word)),
                    _ if Type::named(word).is_some() => element = Type::named(word),
                    _ => return Err(Error::unsupported(format!("{} in a declaration", quoted(word)))),
                }
            }
        }
        let (Some(space), Some(element)) = (space, element) else {
            return Err(lexer.unexpected("a state space and a type"));
        };
        if !align.is_power_of_two() || align > 1 << 16 {
            return Err(Error::malformed(format!("{align} is not an alignment")));
        }
        if space == Space::Register && width > 1 {
            return Err(Error::unsupported("vector registers"));
        }
        let size = element.bytes() * width;
        let align = size.max(align as usize);
        Ok(Variable { name: "", space, element, align, size: Some(size), numbered: None, initial: Vec::new() })
    }

    fn parse_name(&self, lexer: &mut Lexer<'a>) -> Result<Variable<'a>> {
        let mut variable = Variable { name: lexer.name()?, ..self.clone() };
        if lexer.takes(b'<') {
            variable.numbered = Some(lexer.integer()?);
            lexer.expect(b'>')?;
        }
        while lexer.takes(b'[') {
            if lexer.takes(b']') {
                variable.size = None;
                continue;
            }
            let size = (variable.size.unwrap_or(0) as u64).saturating_mul(lexer.integer()?);
            if size > LARGEST_VARIABLE {
                return Err(Error::unsupported(format!("room for a variable of over {} MiB", LARGEST_VARIABLE >> 20)));
            }
            variable.size = variable.size.map(|_| size as usize);
            lexer.expect(b']')?;
        }
        if lexer.takes(b'=') {
            variable.parse_initial(lexer)?;
        }
        Ok(variable)
    }

    fn parse_initial(&mut self, lexer: &mut Lexer<'a>) -> Result<()> {
        let is_list = lexer.takes(b'{');
        loop {
            if lexer.peek() == "{" {
                return Err(Error::unsupported("nested lists of initial values"));
            }
            let bits = Operand::parse_simple(lexer)?.literal(self.element);
            let bits = bits.ok_or_else(|| Error::unsupported("initial values that are addresses"))?;
            self.initial.extend(&bits.to_le_bytes()[..self.element.bytes()]);
            if !(is_list && lexer.takes(b',')) {
                break;
            }
        }
        if is_list {
            lexer.expect(b'}')?;
        }
        if self.initial.len() > *self.size.get_or_insert(self.initial.len()) {
            return Err(Error::malformed(format!("{} has more initial values than room", quoted(self.name))));
        }
        Ok(())
    }
}
