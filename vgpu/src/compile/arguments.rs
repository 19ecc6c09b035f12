//! Turns a load of an argument through a register into a constant, where that register never changes.
//!
//! nvcc reads most fields of a struct argument in this way.

use super::{Class, Constant, Data, Draft, Register, Work};
use std::collections::HashMap;

/// What this pass must know of a step, whose handler says nothing.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// An integer `add`.
    Adds,
    /// An `ld.param` whose address is in a register. Each of its outputs takes `size` bytes.
    LoadsArgument { offset: i64, size: usize, is_signed: bool },
}

/// `length` is the number of bytes in all the arguments.
pub(super) fn resolve(drafts: &mut Vec<Draft>, classes: &mut Vec<Class>, length: usize) {
    let values = fixed_values(drafts, classes);
    let mut made: HashMap<Constant, Register> = HashMap::new();
    for draft in std::mem::take(drafts) {
        let Some(arguments) = arguments_of(&draft, &values, length) else {
            drafts.push(draft);
            continue;
        };
        for (&output, argument) in draft.outputs.iter().zip(arguments) {
            let constant = *made.entry(argument).or_insert_with(|| {
                classes.push(Class::Constant(argument));
                classes.len() as Register - 1
            });
            let (outputs, inputs, data) = (vec![output], vec![constant], Data::Moves { controls: 0 });
            drafts.push(Draft { work: Work::Copy, outputs, inputs, data, ..draft });
        }
    }
}

/// For each register that is written once, with a sum of literals: its value.
fn fixed_values(drafts: &[Draft], classes: &[Class]) -> Vec<Option<u32>> {
    let literal = |class: &Class| if let Class::Constant(Constant::Literal(bits)) = class { Some(*bits) } else { None };
    let (mut values, writes): (Vec<_>, _) = (classes.iter().map(literal).collect(), super::writes(drafts, classes));
    for draft in drafts.iter().filter(|draft| draft.guard.is_none()) {
        let input = |index: usize| values[draft.inputs[index] as usize];
        let value = match draft.work {
            Work::Copy => input(0),
            // Of a 64-bit sum, only the lower half is wanted.
            Work::Known(_, Role::Adds) => input(0).zip(input(draft.inputs.len() / 2)).map(|(a, b)| a.wrapping_add(b)),
            _ => continue,
        };
        let output = draft.outputs[0] as usize;
        values[output] = value.filter(|_| writes[output] == 1);
    }
    values
}

/// A load that would fault is left to do so.
fn arguments_of(
    draft: &Draft,
    values: &[Option<u32>],
    length: usize,
) -> Option<impl Iterator<Item = Constant> + use<>> {
    let Work::Known(_, Role::LoadsArgument { offset, size, is_signed }) = draft.work else { return None };
    let start = usize::try_from(offset.checked_add(values[draft.inputs[0] as usize]?.into())?).ok()?;
    let total = size * draft.outputs.len();
    let constants = (start..).step_by(size).map(move |offset| Constant::Parameter { offset, size, is_signed });
    (start.checked_add(total)? <= length && start.is_multiple_of(total)).then_some(constants)
}
