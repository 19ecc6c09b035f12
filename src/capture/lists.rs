//! A capture's lists of the keys that each row sees.

use super::raw::Raw;
use crate::case::{Case, Dtype, Listing, Tensor, check_size};
use anyhow::{Result, ensure};
use itertools::Itertools;

/// From `[batch, queries, entries]`, as packed ones are by now. A head axis of 1 may be there too.
pub(super) fn apply(case: &mut Case, raw: &Raw) -> Result<()> {
    let (shape, width) = (case.shape(), raw.width().max(1));
    let sizes = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect_vec();
    let is_dense = sizes(&raw.shape) == sizes(&[shape.batch, shape.q_len, width]);
    let (own, batch, rows) = (&raw.shape, shape.batch, shape.q_len);
    ensure!(
        is_dense,
        "its shape is {own:?}, but it must be [{batch}, {rows}, entries], or [tokens, entries] beside packed queries"
    );
    check_size(shape, true)?;
    let (entries, mut shown, mut longest) =
        (raw.integers(raw.values.len())?, vec![0.0; batch * rows * shape.kv_len], 0);
    for (b, row) in case.rows() {
        let list = &entries[(b * rows + row) * width..][..width];
        let keys = list.iter().filter(|&&key| key != i64::from(Listing::NO_KEY)).collect_vec();
        for &&key in &keys {
            let place = format_args!("row {row} of sequence {b} names key {key}");
            ensure!(
                (0..shape.kv_len as i64).contains(&key),
                "{place}, but an entry must be -1 or below {}",
                shape.kv_len
            );
            let cell = &mut shown[(b * rows + row) * shape.kv_len + key as usize];
            ensure!(*cell == 0.0, "{place} twice, and libraries differ on whether it then counts twice");
            *cell = 1.0;
        }
        longest = keys.len().max(longest);
    }
    case.mask = Some(Tensor::exact(shape.mask_dims(), Dtype::F32, shown));
    case.kv_indices = Some(Listing { spare: width - longest, ..Listing::default() });
    Ok(())
}
