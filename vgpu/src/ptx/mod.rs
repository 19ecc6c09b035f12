//! Reads PTX. A module is only indexed, since a launch needs one or two of its many entries;
//! a function's statements are parsed when it is compiled.

mod declaration;
mod lexer;
mod module;
mod operand;
mod statement;

pub(crate) use declaration::{Space, Type, Variable};
pub(crate) use lexer::Lexer;
pub use module::Module;
pub(crate) use module::{Function, LARGEST};
pub(crate) use operand::Operand;
pub(crate) use statement::{Instruction, Location, Statement};
