//! Checks that a case read from outside is consistent and of a size that can be run.

use super::{Case, Garbage, HEAD, KvLayout, Shape, Storage};
use anyhow::{Result, ensure};

pub(super) const MAX_ELEMENTS: f64 = (1u64 << 28) as f64;
const MAX_MULTIPLY_ADDS: f64 = (1u64 << 41) as f64;
/// Keeps every position, and every sum of two, within a kernel's 32-bit integers.
const MAX_POSITION: i64 = 1 << 29;

fn elements(dims: [usize; 4], storage: Storage) -> f64 {
    (0..4).map(|axis| storage.before[axis] as f64 + dims[axis] as f64 + storage.after[axis] as f64).product()
}

/// Refuses a tensor before any memory is spent on it.
pub fn check_elements(name: &str, dims: [usize; 4]) -> Result<()> {
    ensure!(!dims.contains(&0), "every size must be at least 1, but {name} is {dims:?}");
    let fits = elements(dims, Storage::default()) <= MAX_ELEMENTS;
    ensure!(fits, "the case is too large: {name} is {dims:?}, and the limit is 2^28 elements a tensor");
    Ok(())
}

/// Refuses a shape before any memory is spent on it.
pub fn check_size(shape: Shape, masked: bool) -> Result<()> {
    let Shape { batch, q_heads, kv_heads, q_len, kv_len, head_dim, value_dim } = shape;
    ensure!(
        ![batch, q_heads, kv_heads, q_len, kv_len, head_dim, value_dim].contains(&0),
        "every size must be at least 1, but q is {:?} and v is {:?}",
        shape.q_dims(),
        shape.v_dims()
    );
    ensure!(q_heads.is_multiple_of(kv_heads), "q_heads ({q_heads}) must be a multiple of kv_heads ({kv_heads})");
    let mut tensors =
        vec![("q", shape.q_dims()), ("k", shape.k_dims()), ("v", shape.v_dims()), ("out", shape.out_dims())];
    tensors.extend(masked.then(|| ("mask", shape.mask_dims())));
    tensors.into_iter().try_for_each(|(name, dims)| check_elements(name, dims))?;
    // A score's exp and its share of the sums cost about as much as 16 more columns.
    let work = shape.cells() as f64 * (head_dim + value_dim + 16) as f64;
    ensure!(
        work <= MAX_MULTIPLY_ADDS,
        "the case is too large: q {:?} and k {:?} take {work:.1e} multiply-adds, and the limit is 2^41 ({MAX_MULTIPLY_ADDS:.1e})",
        shape.q_dims(),
        shape.k_dims()
    );
    Ok(())
}

impl Case {
    pub fn validate_shapes(&self) -> Result<()> {
        let shape = self.shape();
        ensure!(
            self.k.dims() == shape.k_dims() && self.v.dims() == shape.v_dims(),
            "shapes disagree: q is {:?}, k is {:?} and v is {:?} (batch, heads, length, head size)",
            self.q.dims(),
            self.k.dims(),
            self.v.dims()
        );
        check_size(shape, self.mask.is_some())
    }

    pub fn validate_positions(&self) -> Result<()> {
        self.validate_options()?;
        self.validate_sequences()
    }

    pub fn validate(&self) -> Result<()> {
        self.validate_shapes()?;
        self.validate_positions()?;
        let (shape, mut margins) = (self.shape(), 0.0);
        for (name, tensor) in ["q", "k", "v"].into_iter().zip(self.inputs()) {
            ensure!(tensor.dtype() == self.dtype(), "{name} is {} but q is {}", tensor.dtype(), self.dtype());
            ensure!(tensor.largest().is_finite(), "{name} holds a value that is not finite in {}", tensor.dtype());
            let mut dims = tensor.dims();
            if let (KvLayout::Paged(paging), false) = (self.layout.kv, name == "q") {
                ensure!((1..=1 << 16).contains(&paging.page_size), "page_size must be from 1 to 65536");
                dims = [dims[0] * dims[2].div_ceil(paging.page_size) + 1, dims[1], paging.page_size, dims[3]];
            }
            let fits = elements(dims, tensor.storage) <= 2.0 * MAX_ELEMENTS;
            ensure!(fits, "the case is too large: the storage of {name} is past the limit of 2^29 elements");
            margins += elements(dims, tensor.storage) - tensor.values().len() as f64;
        }
        if margins > 0.0 {
            shape.check_memory(margins, self.d_out.is_some())?;
        }
        self.validate_extras()?;
        if let Some(mask) = &self.mask {
            let mut expected = shape.mask_dims();
            expected[HEAD] = if mask.dims()[HEAD] == 1 { 1 } else { shape.q_heads };
            ensure!(mask.dims() == expected, "the mask is {:?} but should be {expected:?}", mask.dims());
        }
        Ok(())
    }

    pub fn validate_extras(&self) -> Result<()> {
        let scores = self.shape().score_dims();
        if let Some(bias) = &self.bias {
            let fits = bias.dims().iter().zip(scores).all(|(&size, full)| size == 1 || size == full);
            ensure!(fits, "the bias is {:?}, which does not broadcast to the scores' {scores:?}", bias.dims());
            ensure!(bias.values().iter().all(|&x| x < f32::INFINITY), "the bias holds NaN or +inf");
        }
        for (name, tensor, dims) in [
            ("alibi_slopes", &self.alibi_slopes, self.per_head_dims()),
            ("sinks", &self.sinks, self.per_head_dims()),
            ("d_out", &self.d_out, self.shape().out_dims()),
        ] {
            let Some(tensor) = tensor else { continue };
            let dtype = if name == "d_out" { self.dtype() } else { super::Dtype::F32 };
            ensure!(tensor.dims() == dims, "{name} is {:?} but should be {dims:?}", tensor.dims());
            ensure!(tensor.dtype() == dtype, "{name} is {} but should be {dtype}", tensor.dtype());
            ensure!(tensor.largest().is_finite(), "{name} holds a value that is not finite");
        }
        let has_storage = self.optional_tensors().into_iter().flatten().any(|tensor| !tensor.storage.is_contiguous());
        ensure!(!has_storage, "only q, k and v can have a `storage`");
        ensure!(
            self.inputs().iter().filter(|tensor| tensor.storage.far.is_some()).count() <= 1,
            "only one tensor can have a `far` axis"
        );
        Ok(())
    }

    fn validate_options(&self) -> Result<()> {
        let scale = self.effective_scale();
        ensure!((scale as f32).is_finite(), "scale must be a finite f32, not {scale}");
        if let Some(softcap) = self.softcap {
            ensure!(softcap > 0.0 && (softcap as f32).is_normal(), "softcap must be a positive f32, not {softcap}");
        }
        for side in [self.window.left, self.window.right].into_iter().flatten() {
            ensure!(
                (0..=MAX_POSITION).contains(&side),
                "a window side must be from 0 to 2^29 or left open, not {side}"
            );
        }
        if let Some(Garbage::Finite { key, value }) = self.garbage {
            let finite = [key, value].iter().all(|&x| self.dtype().round(x).is_finite());
            ensure!(finite, "the garbage is not finite in {}", self.dtype());
        }
        Ok(())
    }

    fn validate_sequences(&self) -> Result<()> {
        let Shape { batch, q_len, kv_len, .. } = self.shape();
        ensure!(self.sequences.len() == batch, "there are {} sequences for a batch of {batch}", self.sequences.len());
        for (b, sequence) in self.sequences.iter().enumerate() {
            let (start, end) = (sequence.kv_start, sequence.kv_end);
            ensure!(
                start <= end && end <= kv_len,
                "sequence {b} needs kv_start <= kv_end <= kv_len, but they are {start}, {end} and {kv_len}"
            );
            ensure!(sequence.q_len <= q_len, "sequence {b} has q_len {}, but q has {q_len} rows", sequence.q_len);
            let offset = sequence.q_offset;
            ensure!((-MAX_POSITION..=MAX_POSITION).contains(&offset), "sequence {b} has q_offset {offset}, past 2^29");
        }
        ensure!(self.rows().next().is_some(), "every sequence has q_len 0, so there is nothing to judge");
        Ok(())
    }
}
