//! A case as one route is told it, with what the route has no keyword for folded into a mask.

use super::{Array, Encoding};
use crate::case::{Case, Dtype, Garbage, KvLayout, Tensor, Window, indices};
use crate::limits::Limits;

impl Limits {
    /// The same problem as the route is told it: garbage in place, and what it has no keyword for moved into the mask.
    pub fn as_given(&self, case: &Case) -> Case {
        let (shape, native) = (case.shape(), self.native(case));
        let paging = case.layout.paging().filter(|_| !self.mask && case.mask.is_none() && case.bias.is_none());
        let whole_pages = shape.kv_len.next_multiple_of(paging.map_or(1, |paging| paging.page_size));
        case.with(|given| {
            // Past a packed sequence there is nothing, which a kernel's tiles fill with zeros.
            let zeros = (case.layout.kv != KvLayout::Dense).then_some(Garbage::Finite { key: 0.0, value: 0.0 });
            let garbage = case.garbage.or(zeros);
            given.k = case.with_garbage(&case.k, whole_pages, garbage.map(Garbage::key));
            given.v = case.with_garbage(&case.v, whole_pages, garbage.map(Garbage::value));
            given.garbage = None;
            if self.folded(case).next().is_none() {
                return;
            }
            given.mask = Some(Tensor::new(shape.mask_dims(), Dtype::F32, residual_mask(case, self).values()));
            given.causal &= native.causal;
            given.window = if native.window { case.window } else { Window::OPEN };
            for sequence in &mut given.sequences {
                sequence.kv_start = if self.kv_start { sequence.kv_start } else { 0 };
                sequence.kv_end = if self.kv_end { sequence.kv_end } else { shape.kv_len };
            }
        })
    }
}

/// Only what the route's own options leave out, so that an ignored option still shows.
pub(super) fn residual_mask(case: &Case, limits: &Limits) -> Array {
    let (shape, native) = (case.shape(), limits.native(case));
    let mut array = Array::contiguous(Encoding::Bool, shape.mask_dims());
    array.bytes = vec![0; array.length];
    let window = if native.window { Window::OPEN } else { case.window };
    for ([b, _, row, _], out) in indices([shape.batch, 1, shape.q_len, 1]).zip(array.bytes.chunks_mut(shape.kv_len)) {
        let mut sequence = case.sequences[b];
        sequence.kv_start = if limits.kv_start { 0 } else { sequence.kv_start };
        sequence.kv_end = if limits.kv_end { shape.kv_len } else { sequence.kv_end };
        let span = sequence.span(row, case.causal && !native.causal, window);
        match case.mask_row(b, 0, row) {
            Some(pattern) => span.for_each(|key| out[key] = u8::from(pattern[key] != 0.0)),
            None => out[span].fill(1),
        }
    }
    array
}
