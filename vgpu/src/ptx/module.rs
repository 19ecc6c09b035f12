//! The top level of a PTX file: where each function and variable is.

use super::{Lexer, Space, Variable};
use crate::error::quoted;
use crate::{Error, Result};
use rustc_hash::FxBuildHasher;
use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;

/// The most text that a module may have, in bytes.
pub(crate) const LARGEST: usize = 256 << 20;

pub struct Module {
    text: String,
    /// The same for the same text. Kernels are told apart by this, since many share a name.
    pub(crate) id: u64,
    /// As in `sm_80`.
    pub(crate) target: u32,
    pub(crate) files: BTreeMap<u64, String>,
    /// Where each one's declaration starts.
    entries: BTreeMap<String, usize>,
    functions: HashMap<String, usize>,
    variables: HashMap<String, usize>,
}

/// A function's head.
pub(crate) struct Function<'a> {
    pub name: &'a str,
    pub results: Vec<Variable<'a>>,
    pub parameters: Vec<Variable<'a>>,
    pub most_threads: Option<u64>,
    pub required_block: Option<[u64; 3]>,
    /// In bytes of text.
    pub head_length: usize,
    /// At the first statement of the body, if there is a body.
    pub body: Option<Lexer<'a>>,
}

impl<'a> Function<'a> {
    /// Reads from after `.entry` or `.func` to the `{` or `;`.
    fn parse(lexer: &mut Lexer<'a>) -> Result<Function<'a>> {
        let start = lexer.at;
        let (results, name) = (Variable::parse_parameters(lexer)?, lexer.name()?);
        let parameters = Variable::parse_parameters(lexer)?;
        let mut function = Function {
            name,
            results,
            parameters,
            most_threads: None,
            required_block: None,
            head_length: 0,
            body: None,
        };
        while lexer.peek().starts_with('.') {
            match lexer.token() {
                ".maxntid" => function.most_threads = Some(sizes(lexer)?.into_iter().fold(1, u64::saturating_mul)),
                ".reqntid" => function.required_block = Some(sizes(lexer)?),
                ".minnctapersm" | ".maxnctapersm" | ".maxnreg" => drop(lexer.integer()?),
                ".noreturn" => {}
                ".pragma" => lexer.skip_statement()?,
                other => return Err(Error::unsupported(format!("the directive {}", quoted(other)))),
            }
        }
        if !lexer.takes(b';') {
            lexer.expect(b'{')?;
            function.body = Some(lexer.clone());
        }
        Ok(Function { head_length: lexer.at - start, ..function })
    }
}

fn sizes(lexer: &mut Lexer) -> Result<[u64; 3]> {
    let mut sizes = [lexer.integer()?, 1, 1];
    for size in &mut sizes[1..] {
        if lexer.takes(b',') {
            *size = lexer.integer()?;
        }
    }
    Ok(sizes)
}

impl Module {
    pub fn parse(bytes: Vec<u8>) -> Result<Module> {
        if bytes.len() > LARGEST {
            return Err(Error::unsupported(format!("room for over {} MiB of PTX", LARGEST >> 20)));
        }
        // Comments may quote source text in any encoding.
        let text = String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into());
        let mut module = Module {
            text: String::new(),
            id: FxBuildHasher.hash_one(&text),
            target: 0,
            files: BTreeMap::new(),
            entries: BTreeMap::new(),
            functions: HashMap::new(),
            variables: HashMap::new(),
        };
        let mut lexer = Lexer::new(&text, 0);
        module.index(&mut lexer).map_err(|error| lexer.place(lexer.at, error))?;
        Ok(Module { text, ..module })
    }

    fn index(&mut self, lexer: &mut Lexer) -> Result<()> {
        if lexer.peek() != ".version" {
            return Err(lexer.unexpected("`.version`, with which PTX starts"));
        }
        loop {
            lexer.skip_blanks();
            let start = lexer.clone();
            match lexer.token() {
                "" => return Ok(()),
                ".version" => drop(lexer.token()),
                ".target" => self.read_target(lexer)?,
                ".address_size" => match lexer.integer()? {
                    64 => {}
                    32 => return Err(Error::unsupported("32-bit addresses")),
                    other => return Err(Error::malformed(format!("addresses cannot have {other} bits"))),
                },
                ".visible" | ".extern" | ".weak" | ".common" => {}
                ".file" => self.read_file(lexer)?,
                ".pragma" | ".alias" => lexer.skip_statement()?,
                ".section" => {
                    lexer.token();
                    lexer.expect(b'{')?;
                    lexer.skip_braces()?;
                }
                kind @ (".entry" | ".func") => self.read_function(lexer, kind == ".entry")?,
                word if word.split('.').nth(1).and_then(Space::named).is_some() => {
                    *lexer = start;
                    self.read_variables(lexer)?;
                }
                _ => {
                    *lexer = start;
                    return Err(lexer.unexpected("a directive"));
                }
            }
        }
    }

    fn read_target(&mut self, lexer: &mut Lexer) -> Result<()> {
        let digits = lexer.peek().strip_prefix("sm_").map(|rest| rest.trim_end_matches(['a', 'f']));
        self.target =
            digits.and_then(|digits| digits.parse().ok()).ok_or_else(|| lexer.unexpected("`sm_` and a number"))?;
        lexer.token();
        while lexer.takes(b',') {
            lexer.name()?;
        }
        Ok(())
    }

    fn read_file(&mut self, lexer: &mut Lexer) -> Result<()> {
        let (number, mut path) = (lexer.integer()?, lexer.string()?);
        // LLVM may give the folder and the name apart.
        if lexer.peek().starts_with('"') {
            path = format!("{path}/{}", lexer.string()?);
        }
        while lexer.takes(b',') {
            lexer.integer()?;
        }
        self.files.insert(number, path);
        Ok(())
    }

    /// What a head has that is not supported matters only if the function is used.
    fn read_function(&mut self, lexer: &mut Lexer, is_entry: bool) -> Result<()> {
        let start = lexer.at;
        if lexer.takes(b'(') {
            while !matches!(lexer.token(), ")" | "") {}
        }
        let name = lexer.name()?.to_string();
        loop {
            match lexer.token() {
                ".pragma" => lexer.skip_statement()?,
                ";" => return Ok(()),
                "{" => break,
                "" => return Err(lexer.unexpected("a function's body")),
                _ => {}
            }
        }
        if is_entry {
            self.entries.insert(name, start)
        } else {
            self.functions.insert(name, start)
        };
        lexer.skip_braces()
    }

    /// Likewise, a variable that is not supported matters only if it is used.
    fn read_variables(&mut self, lexer: &mut Lexer) -> Result<()> {
        let start = lexer.at;
        loop {
            match lexer.name() {
                Ok(name) => drop(self.variables.entry(name.to_string()).or_insert(start)),
                Err(_) if lexer.takes(b';') => return Ok(()),
                Err(_) if lexer.takes(b'=') => return lexer.skip_statement(),
                Err(_) if lexer.token().is_empty() => return Err(lexer.unexpected("`;`")),
                Err(_) => {}
            }
        }
    }

    /// The names of its kernels.
    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub(crate) fn entry(&self, name: &str) -> Result<Function<'_>> {
        let missing = || Error::malformed(format!("the PTX has no kernel {}", quoted(name)));
        self.parse_at(*self.entries.get(name).ok_or_else(missing)?, Function::parse)
    }

    pub(crate) fn has_function(&self, name: &str) -> bool {
        self.functions.contains_key(name) || self.entries.contains_key(name)
    }

    pub(crate) fn function(&self, name: &str) -> Option<Result<Function<'_>>> {
        self.functions.get(name).map(|&start| self.parse_at(start, Function::parse))
    }

    /// All the variables of the declaration that has this name.
    pub(crate) fn variables(&self, name: &str) -> Option<Result<Vec<Variable<'_>>>> {
        self.variables.get(name).map(|&start| self.parse_at(start, Variable::parse_all))
    }

    fn parse_at<'a, T>(&'a self, start: usize, parse: impl FnOnce(&mut Lexer<'a>) -> Result<T>) -> Result<T> {
        let mut lexer = Lexer::new(&self.text, start);
        parse(&mut lexer).map_err(|error| lexer.place(lexer.at, error))
    }
}
