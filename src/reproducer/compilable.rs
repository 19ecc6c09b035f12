//! An interpreter takes any head size, so a case that was shrunk under one may not compile for a GPU.

use crate::case::{COLUMN, Case};
use crate::judge::Subject;
use crate::options::Input;
use anyhow::Result;

/// The least that a tensor core multiplies. Triton's blocks must also be powers of two.
const SMALLEST_HEAD: usize = 16;

/// The case with its heads filled up with zeros, if it then fails as it did. Otherwise the case itself.
pub fn at_sizes_that_compile(subject: &mut Subject, case: &Case) -> Result<Case> {
    let symptom =
        |subject: &mut Subject, case| -> Result<_> { Ok(subject.failure(case)?.map(|it| it.failure.symptom)) };
    let wide = case.with_tensors(|input, tensor| {
        let width = tensor.dims()[COLUMN].next_power_of_two().max(SMALLEST_HEAD);
        [Input::Q, Input::K, Input::V, Input::DOut].contains(&input).then(|| tensor.extended(COLUMN, width, Some(0.0)))
    });
    // The scores must stay as they were: by the old scale or, where there can be none, by a larger Q.
    let gain = (case.effective_scale() / wide.effective_scale()) as f32;
    let candidates =
        [Case { scale: Some(case.effective_scale()), ..wide.clone() }, Case { q: wide.q.map(|x| x * gain), ..wide }];
    let Some(old) = symptom(subject, case)? else { return Ok(case.clone()) };
    for candidate in &candidates {
        if candidate.shape() != case.shape() && symptom(subject, candidate)?.as_ref() == Some(&old) {
            return Ok(candidate.clone());
        }
    }
    Ok(case.clone())
}
