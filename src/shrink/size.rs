//! What "smaller" means.

use crate::case::{Case, Dtype};
use crate::options::{Complexity, Feature, Holds, OPTIONS, Role};

/// Compared field by field, from the top.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size {
    cells: usize,
    queries: usize,
    head_sizes: usize,
    complexity: Complexity,
}

impl Size {
    pub fn of(case: &Case) -> Size {
        let features = Feature::with_role(Role::Counted).filter(|feature| feature.is_in(case)).count();
        let mut complexity =
            Complexity { switches: features + usize::from(case.out_dtype() != Dtype::F32), ..Complexity::default() };
        // The plainest mask hides nothing.
        let of_tensors = case.tensors().map(|(input, tensor)| match input.definition().holds {
            Holds::Truths => Complexity::of_values(tensor.values().iter().map(|&shown| f32::from(shown == 0.0))),
            _ => Complexity::of_values(tensor.values().iter().copied()),
        });
        for part in OPTIONS.iter().filter_map(|option| Some(option.complexity?(case))).chain(of_tensors) {
            complexity.switches += part.switches;
            complexity.numbers += part.numbers;
            complexity.values += part.values;
        }
        let shape = case.shape();
        Size { cells: shape.cells(), queries: shape.q_len, head_sizes: shape.head_dim + shape.value_dim, complexity }
    }
}
