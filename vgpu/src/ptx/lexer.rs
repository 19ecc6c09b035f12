//! Cuts PTX into words, and turns a position into a line and column.

use crate::error::quoted;
use crate::{Error, Result};

/// Letters, digits and the marks that PTX allows in a name. With the dot, `ld.global.f32` and `%tid.x` are one word.
const IN_WORD: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0);
    while byte < 128 {
        table[byte as usize] = matches!(byte, b'_' | b'$' | b'%' | b'.') || byte.is_ascii_alphanumeric();
        byte += 1;
    }
    table
};

#[derive(Clone)]
pub(crate) struct Lexer<'a> {
    text: &'a str,
    pub at: usize,
    /// It is between the comments that a compiler puts around inline assembly.
    pub is_in_inline_asm: bool,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str, at: usize) -> Lexer<'a> {
        Lexer { text, at, is_in_inline_asm: false }
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    /// Adds the place to an error that has none yet.
    pub fn place(&self, at: usize, error: Error) -> Error {
        let Error::Malformed(what) = error else { return error };
        let before = &self.text.as_bytes()[..at];
        let line = 1 + memchr::memchr_iter(b'\n', before).count();
        let column = at - memchr::memrchr(b'\n', before).map_or(0, |newline| newline + 1) + 1;
        Error::Malformed(format!("PTX line {line}, column {column}: {what}"))
    }

    pub fn skip_blanks(&mut self) {
        loop {
            let rest = self.rest();
            self.at += match rest {
                [byte, ..] if byte.is_ascii_whitespace() => 1,
                [b'/', b'/', comment @ ..] => {
                    self.is_in_inline_asm |= comment.starts_with(b" begin inline asm");
                    self.is_in_inline_asm &= !comment.starts_with(b" end inline asm");
                    memchr::memchr(b'\n', rest).unwrap_or(rest.len())
                }
                [b'/', b'*', comment @ ..] => memchr::memmem::find(comment, b"*/").map_or(rest.len(), |end| end + 4),
                _ => return,
            };
        }
    }

    /// A word, a string with its quotes, or one mark. It is empty at the end of the text.
    pub fn token(&mut self) -> &'a str {
        self.skip_blanks();
        let (start, rest) = (self.at, self.rest());
        self.at += match rest.first() {
            None => 0,
            Some(b'"') => string_length(rest),
            Some(&byte) if IN_WORD[usize::from(byte)] => word_length(rest),
            Some(_) => self.text[start..].chars().next().map_or(1, char::len_utf8),
        };
        &self.text[start..self.at]
    }

    pub fn peek(&self) -> &'a str {
        self.clone().token()
    }

    /// Takes the next token if it is this mark.
    pub fn takes(&mut self, mark: u8) -> bool {
        self.skip_blanks();
        let found = self.rest().first() == Some(&mark);
        self.at += usize::from(found);
        found
    }

    pub fn unexpected(&self, wanted: &str) -> Error {
        let found = self.peek();
        let found = if found.is_empty() { "the end of the text".to_string() } else { quoted(found) };
        Error::Malformed(format!("expected {wanted}, found {found}"))
    }

    pub fn expect(&mut self, mark: u8) -> Result<()> {
        if self.takes(mark) { Ok(()) } else { Err(self.unexpected(&format!("`{}`", char::from(mark)))) }
    }

    pub fn name(&mut self) -> Result<&'a str> {
        self.skip_blanks();
        match self.rest().first() {
            Some(&byte) if IN_WORD[usize::from(byte)] && !byte.is_ascii_digit() && byte != b'.' => Ok(self.token()),
            _ => Err(self.unexpected("a name")),
        }
    }

    pub fn integer(&mut self) -> Result<u64> {
        let number = integer(self.peek()).ok_or_else(|| self.unexpected("a whole number"))?;
        self.token();
        Ok(number)
    }

    pub fn string(&mut self) -> Result<String> {
        let inside = self.peek().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let inside = inside.ok_or_else(|| self.unexpected("a string"))?;
        self.token();
        Ok(unescaped(inside))
    }

    /// Goes past the next `;`.
    pub fn skip_statement(&mut self) -> Result<()> {
        loop {
            match self.token() {
                ";" => return Ok(()),
                "" => return Err(self.unexpected("`;`")),
                _ => {}
            }
        }
    }

    /// Goes past the brace that closes the one just taken. Most of a module is only ever read by this.
    pub fn skip_braces(&mut self) -> Result<()> {
        let mut depth = 1usize;
        while depth > 0 {
            let rest = self.rest();
            self.at += rest.iter().position(|byte| matches!(byte, b'{' | b'}' | b'/' | b'"')).unwrap_or(rest.len());
            match self.token() {
                "" => return Err(self.unexpected("`}`")),
                "{" => depth += 1,
                "}" => depth -= 1,
                _ => {}
            }
        }
        Ok(())
    }
}

fn word_length(text: &[u8]) -> usize {
    let mut length = 0;
    loop {
        length += match &text[length..] {
            [byte, ..] if IN_WORD[usize::from(*byte)] => 1,
            // As in `shared::cta`.
            [b':', b':', ..] => 2,
            // The sign of an exponent, as in `1.5e-3`.
            [b'+' | b'-', ..] if is_before_exponent(&text[..length]) => 1,
            _ => return length,
        };
    }
}

fn is_before_exponent(word: &[u8]) -> bool {
    matches!(word, [mantissa @ .., b'e' | b'E']
        if !mantissa.is_empty() && mantissa.iter().all(|byte| byte.is_ascii_digit() || *byte == b'.'))
}

fn string_length(text: &[u8]) -> usize {
    let mut length = 1;
    loop {
        length += match &text[length..] {
            [] => return length,
            [b'"', ..] => return length + 1,
            [b'\\', b'"' | b'\\', ..] => 2,
            _ => 1,
        };
    }
}

/// Compilers write the bytes of a file's name that are not ASCII as octal escapes.
fn unescaped(text: &str) -> String {
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::new());
    loop {
        let (byte, after) = match rest {
            [] => return String::from_utf8_lossy(&bytes).into_owned(),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', after @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), after)
            }
            [b'\\', byte, after @ ..] | [byte, after @ ..] => (*byte, after),
        };
        bytes.push(byte);
        rest = after;
    }
}

pub(super) fn integer(word: &str) -> Option<u64> {
    let digits = word.strip_suffix('U').unwrap_or(word);
    match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16).ok(),
        [b'0', b'b' | b'B', ..] => u64::from_str_radix(&digits[2..], 2).ok(),
        [b'0', ..] => u64::from_str_radix(digits, 8).ok(),
        _ => digits.parse().ok(),
    }
}
