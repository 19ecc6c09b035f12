//! Turns a load of an argument through a register into a constant, where that register never changes.
//!
//! nvcc reads most fields of a struct argument in this way.

use super::{Class, Constant, Data, Draft, Register, Work};
use std::collections::HashMap;

/// An `ld.param` whose address is in a register. Each of its outputs takes `size` bytes.
#[derive(Clone, Copy)]
pub(crate) struct ArgumentLoad {
    pub offset: i64,
    pub size: usize,
    pub is_signed: bool,
}

/// `length` is the number of bytes in all the arguments.
pub(super) fn resolve(drafts: &mut Vec<Draft>, classes: &mut Vec<Class>, length: usize) {
    let mut made: HashMap<Constant, Register> = HashMap::new();
    for draft in std::mem::take(drafts) {
        let Some((start, ArgumentLoad { size, is_signed, .. })) = fixed_place(&draft, classes, length) else {
            drafts.push(draft);
            continue;
        };
        for (&output, offset) in draft.outputs.iter().zip((start..).step_by(size)) {
            let constant =
                *made.entry(Constant::Parameter { offset, size, is_signed }).or_insert_with_key(|constant| {
                    classes.push(Class::Constant(*constant));
                    classes.len() as Register - 1
                });
            let (outputs, inputs, data) = (vec![output], vec![constant], Data::Moves { controls: 0 });
            drafts.push(Draft { work: Work::Copy, outputs, inputs, data, ..draft });
        }
    }
}

/// A load that would fault is left to do so.
fn fixed_place(draft: &Draft, classes: &[Class], length: usize) -> Option<(usize, ArgumentLoad)> {
    let Work::LoadArgument(_, load) = draft.work else { return None };
    let Class::Constant(Constant::Literal(base)) = classes[draft.inputs[0] as usize] else { return None };
    let (start, total) =
        (usize::try_from(load.offset.checked_add(base.into())?).ok()?, load.size * draft.outputs.len());
    (start.checked_add(total)? <= length && start.is_multiple_of(total)).then_some((start, load))
}
