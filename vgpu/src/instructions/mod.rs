//! What each instruction does, a file for each family. They follow NVIDIA's PTX manual.
//!
//! A family's `decode` reads one instruction through a [`Decoder`], and emits the steps that carry it out.

mod access;
mod approximate;
mod async_copy;
mod atomic;
mod bits;
mod compare;
mod convert;
mod float;
mod format;
mod fragments;
mod integer;
mod lanewise;
mod load_store;
mod mma;
mod moves;
mod sync;
mod warpgroup;

pub(crate) use async_copy::Copies;
pub(crate) use compare::negation;
pub(crate) use convert::{extend, extension, sign_word};
pub(crate) use format::Format;
pub(crate) use moves::copy;

use crate::compile::{Data, Decoder};
use crate::error::quoted;
use crate::ptx::Type;
use crate::run::Handler;
use crate::{Error, FaultKind, Result};

pub(crate) fn decode(d: &mut Decoder) -> Result<()> {
    match d.opcode {
        "add" | "sub" | "mul" | "mad" | "fma" | "div" | "rem" | "abs" | "neg" | "min" | "max" | "copysign" | "rcp"
        | "sqrt" | "rsqrt" | "ex2" | "lg2" | "tanh" | "sin" | "cos" => arithmetic(d),
        "dp4a" => integer::dot_product(d),
        "and" | "or" | "xor" | "not" => match d.ty()? {
            Type::Pred => compare::logic(d),
            ty => bits::logic(d, ty),
        },
        "shl" | "shr" | "shf" | "lop3" | "prmt" | "bfe" | "bfi" | "popc" | "clz" | "brev" | "bfind" => bits::decode(d),
        "setp" => compare::set_predicate(d),
        "set" => compare::set(d),
        "testp" => compare::test(d),
        "selp" => moves::select(d),
        "mov" => moves::decode(d),
        "cvt" => convert::decode(d),
        "cvta" | "isspacep" => access::convert_address(d),
        "ld" | "ldu" => load_store::load(d),
        "st" => load_store::store(d),
        "cp" => async_copy::decode(d),
        "atom" | "red" => atomic::decode(d),
        "createpolicy" | "prefetch" | "membar" | "fence" => access::hint(d),
        "ldmatrix" | "stmatrix" | "movmatrix" => fragments::decode(d),
        "mma" => mma::decode(d),
        "wgmma" => warpgroup::decode(d),
        // A launch has ended before the next one starts.
        "griddepcontrol" => d.one_of(&["wait", "launch_dependents"]).map(drop).ok_or_else(|| d.lacking()),
        "shfl" | "vote" | "redux" | "activemask" | "bar" | "barrier" | "nanosleep" => sync::decode(d),
        "trap" => {
            d.exactly::<0>()?;
            d.run(failing(Error::fault(FaultKind::Error, "traps")), Vec::new(), Vec::new(), Data::Tests);
            Ok(())
        }
        _ => Err(d.lacking()),
    }
}

fn arithmetic(d: &mut Decoder) -> Result<()> {
    if d.has("f32x2") {
        return float::in_pairs(d);
    }
    let ty = d.ty()?;
    if ty.is_integer() {
        return integer::decode(d, ty);
    }
    if let Some(narrow) = d.take(Type::named) {
        return float::mixed(d, ty, narrow);
    }
    match d.one_of(&["approx", "full"]) {
        Some(accuracy) => approximate::decode(d, ty, accuracy == "full"),
        None => float::decode(d, ty),
    }
}

/// A step that ends the launch if any lane reaches it.
pub(crate) fn failing(error: Error) -> Handler {
    Box::new(move |context, _, _| Err(context.fail(error.clone())))
}

/// A function that the driver provides.
pub(crate) fn system_call(name: &str) -> Result<Handler> {
    match name {
        "__assertfail" => Ok(failing(Error::fault(FaultKind::Error, "fails an assertion"))),
        // What a kernel prints has no bearing on its results.
        "vprintf" => Ok(Box::new(|_, _, _| Ok(()))),
        _ => Err(Error::unsupported(format!("the function {}", quoted(name)))),
    }
}
