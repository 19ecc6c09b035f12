//! An instruction's operands, as they are written.

use super::Type;
use super::lexer::{self, Lexer};
use crate::{Error, Result};

/// More than any instruction or call has.
const MOST_OPERANDS: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Operand<'a> {
    /// A register, variable, label or function, and the number that is added to it.
    Name(&'a str, i64),
    /// `!p`
    Not(&'a str),
    /// `d|p`
    Both(&'a str, &'a str),
    Integer(u64),
    /// `0f3F800000`
    Single(u32),
    /// `0d3FF0000000000000` or `1.0`
    Double(f64),
    /// `[base+offset]`
    Address(Option<&'a str>, i64),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `(a, b)`, in a call.
    List(Vec<Operand<'a>>),
}

impl<'a> Operand<'a> {
    /// Reads operands that are parted by commas, and the mark that ends them.
    pub(super) fn parse_all(lexer: &mut Lexer<'a>, end: u8) -> Result<Vec<Operand<'a>>> {
        let mut operands = Vec::new();
        while !lexer.takes(end) {
            if !operands.is_empty() && !lexer.takes(b',') {
                return Err(Operand::unexpected(lexer, &format!("`,` or `{}`", char::from(end))));
            }
            if operands.len() == MOST_OPERANDS {
                return Err(Error::malformed(format!("there are over {MOST_OPERANDS} operands")));
            }
            operands.push(if end == b';' { Operand::parse(lexer)? } else { Operand::parse_simple(lexer)? });
        }
        Ok(operands)
    }

    fn unexpected(lexer: &Lexer, wanted: &str) -> Error {
        match lexer.peek() {
            "+" | "-" | "*" | "/" | "&" | "|" | "^" | "~" | "<" | ">" | "?" | "(" => {
                Error::unsupported("arithmetic in an operand")
            }
            _ => lexer.unexpected(wanted),
        }
    }

    fn parse(lexer: &mut Lexer<'a>) -> Result<Operand<'a>> {
        if lexer.takes(b'{') {
            return Ok(Operand::Vector(Operand::parse_all(lexer, b'}')?));
        }
        if lexer.takes(b'(') {
            return Ok(Operand::List(Operand::parse_all(lexer, b')')?));
        }
        if !lexer.takes(b'[') {
            return Operand::parse_simple(lexer);
        }
        let address = match Operand::parse_simple(lexer)? {
            Operand::Name(base, offset) => Operand::Address(Some(base), offset),
            Operand::Integer(address) => Operand::Address(None, address as i64),
            _ => return Err(Error::malformed("an address must be a name or a whole number")),
        };
        if lexer.peek() == "," {
            return Err(Error::unsupported("textures and tensor maps"));
        }
        if lexer.takes(b']') { Ok(address) } else { Err(Operand::unexpected(lexer, "`]`")) }
    }

    /// One that holds no others.
    pub(super) fn parse_simple(lexer: &mut Lexer<'a>) -> Result<Operand<'a>> {
        if lexer.takes(b'!') {
            return Ok(Operand::Not(lexer.name()?));
        }
        let is_negative = lexer.takes(b'-');
        if let Some(number) = Operand::number(lexer.peek(), is_negative) {
            lexer.token();
            return Ok(number);
        }
        let name = match lexer.name() {
            Ok(name) if !is_negative => name,
            Ok(_) => return Err(Error::unsupported("a negated register")),
            Err(_) => return Err(Operand::unexpected(lexer, "an operand")),
        };
        if lexer.takes(b'|') {
            return Ok(Operand::Both(name, lexer.name()?));
        }
        let (has_plus, has_minus) = (lexer.takes(b'+'), lexer.takes(b'-'));
        let offset = if has_plus || has_minus { lexer.integer()? as i64 } else { 0 };
        Ok(Operand::Name(name, if has_minus { offset.wrapping_neg() } else { offset }))
    }

    fn number(word: &str, is_negative: bool) -> Option<Operand<'a>> {
        let double = |x: f64| Operand::Double(if is_negative { -x } else { x });
        Some(match word.as_bytes() {
            [b'0', b'f' | b'F', digits @ ..] if digits.len() == 8 => {
                Operand::Single(u32::from_str_radix(&word[2..], 16).ok()? ^ u32::from(is_negative) << 31)
            }
            [b'0', b'd' | b'D', digits @ ..] if digits.len() == 16 => {
                double(f64::from_bits(u64::from_str_radix(&word[2..], 16).ok()?))
            }
            [b'0'..=b'9', ..] => match lexer::integer(word) {
                Some(number) => Operand::Integer(if is_negative { number.wrapping_neg() } else { number }),
                None if word.contains(['.', 'e', 'E']) => double(word.parse().ok()?),
                None => return None,
            },
            _ => return None,
        })
    }

    /// The bits of a number as a value of this type. `None` for a name, and for a pairing that has no clear meaning.
    pub fn literal(&self, ty: Type) -> Option<u64> {
        match (self, ty) {
            (Operand::Integer(0), _) => Some(0),
            (Operand::Integer(_), Type::Pred) => Some(u64::MAX),
            (&Operand::Integer(bits), _) if ty.is_integer() => Some(bits),
            (&Operand::Single(bits), Type::F32 | Type::Tf32 | Type::B32) => Some(bits.into()),
            (&Operand::Single(bits), Type::F64) => Some(f64::from(f32::from_bits(bits)).to_bits()),
            (&Operand::Double(x), Type::F32) => Some((x as f32).to_bits().into()),
            (&Operand::Double(x), Type::F64 | Type::B64) => Some(x.to_bits()),
            (Operand::Double(x), _) if x.to_bits() == 0 => Some(0),
            _ => None,
        }
    }
}
