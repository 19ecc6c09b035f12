//! What each name means, scope by scope, and the registers that stand for the names.

use super::{Class, Constant, Register, Special};
use crate::error::quoted;
use crate::ptx::{Space, Type};
use crate::{Error, Result};
use std::collections::HashMap;

/// Special registers that PTX has and the virtual GPU has not.
const LACKING: [&str; 12] = [
    "%clock",
    "%globaltimer",
    "%pm",
    "%envreg",
    "%gridid",
    "%nwarpid",
    "%cluster",
    "%ncluster",
    "%is_explicit_cluster",
    "%total_smem_size",
    "%reserved_smem",
    "%aggr_smem_size",
];

#[derive(Clone, Copy)]
pub(super) enum Symbol {
    /// A 64-bit register has an upper half.
    Register {
        low: Register,
        high: Option<Register>,
    },
    /// At an offset in shared, local or parameter memory.
    Variable {
        space: Space,
        offset: usize,
        size: usize,
    },
    DynamicShared,
    /// An index into the layout's globals.
    Global(usize),
}

#[derive(Default)]
pub(super) struct Scope<'a> {
    pub symbols: HashMap<&'a str, Symbol>,
    /// The prefixes of `%r<n>`. Each register is made when it is first named.
    pub numbered: HashMap<&'a str, (Type, u64)>,
    pub labels: HashMap<&'a str, usize>,
    /// Jumps to labels that this scope or an outer one may yet define: the name, the draft and the place in the text.
    pub jumps: Vec<(&'a str, usize, usize)>,
}

pub(super) struct Registers {
    pub classes: Vec<Class>,
    constants: HashMap<Constant, Register>,
}

impl Registers {
    pub fn new() -> Registers {
        let mut registers = Registers { classes: Vec::new(), constants: HashMap::new() };
        // Row 0 is the guard of every step that has none.
        registers.literal(u32::MAX);
        registers
    }

    pub fn fresh(&mut self, class: Class) -> Register {
        self.classes.push(class);
        self.classes.len() as Register - 1
    }

    pub fn of_type(&mut self, ty: Type) -> Symbol {
        let low = self.fresh(if ty == Type::Pred { Class::Predicate } else { Class::Row });
        Symbol::Register { low, high: (ty.bits() == 64).then(|| self.fresh(Class::Row)) }
    }

    pub fn constant(&mut self, constant: Constant) -> Register {
        self.constants.get(&constant).copied().unwrap_or_else(|| {
            let register = self.fresh(Class::Constant(constant));
            self.constants.insert(constant, register);
            register
        })
    }

    pub fn literal(&mut self, bits: u32) -> Register {
        self.constant(Constant::Literal(bits))
    }
}

impl<'a> Scope<'a> {
    pub fn find(&mut self, name: &'a str, registers: &mut Registers) -> Option<Symbol> {
        if let Some(symbol) = self.symbols.get(name) {
            return Some(*symbol);
        }
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let &(ty, count) = self.numbered.get(prefix)?;
        name[prefix.len()..].parse::<u64>().ok().filter(|&number| number < count)?;
        Some(*self.symbols.entry(name).or_insert_with(|| registers.of_type(ty)))
    }
}

/// A name that no declaration gives.
pub(super) fn predefined(name: &str) -> Result<Constant> {
    let mask = |below, own, above| Special::LaneMask { below, own, above };
    let (stem, axis) = name.split_once('.').unwrap_or((name, ""));
    Ok(Constant::Special(match (stem, ["x", "y", "z"].iter().position(|&each| each == axis)) {
        ("%tid", Some(axis)) => Special::Thread(axis),
        ("%ntid", Some(axis)) => Special::BlockSize(axis),
        ("%ctaid", Some(axis)) => Special::Block(axis),
        ("%nctaid", Some(axis)) => Special::GridSize(axis),
        _ => match name {
            "WARP_SZ" => return Ok(Constant::Literal(32)),
            "%laneid" => Special::Lane,
            "%warpid" => Special::Warp,
            "%smid" => Special::Multiprocessor,
            "%nsmid" => Special::Multiprocessors,
            "%dynamic_smem_size" => Special::DynamicSharedSize,
            "%lanemask_eq" => mask(false, true, false),
            "%lanemask_lt" => mask(true, false, false),
            "%lanemask_le" => mask(true, true, false),
            "%lanemask_gt" => mask(false, false, true),
            "%lanemask_ge" => mask(false, true, true),
            _ if !axis.is_empty() || LACKING.iter().any(|lacking| name.starts_with(lacking)) => {
                return Err(Error::unsupported(format!("the register {}", quoted(name))));
            }
            _ => return Err(Error::malformed(format!("{} is not declared", quoted(name)))),
        },
    }))
}
