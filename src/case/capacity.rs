//! Refuses work that is past our limits, or that this machine has no memory for, before any is spent on it.

use super::{Dims, Shape};
use anyhow::{Result, bail, ensure};
use indicatif::HumanBytes;
use rustix::process::{Resource, getrlimit};
use std::sync::LazyLock;
use sysinfo::{MemoryRefreshKind, RefreshKind};

pub const MAX_ELEMENTS: f64 = (1u64 << 28) as f64;
const MAX_MULTIPLY_ADDS: f64 = (1u64 << 41) as f64;

/// The bytes that judging takes for each of these, over this process and the worker.
/// An input is held as a case, as a call and on both ends of the wire; a row has the oracle's terms beside its result.
const PER_INPUT: f64 = 24.0;
const PER_OUTPUT: f64 = 28.0;
const PER_GRADIENT: f64 = 48.0;
const PER_ROW: f64 = 128.0;
const PER_KEY: f64 = 64.0;
const PER_SEQUENCE: f64 = 200.0;

/// Less than this is never refused, which spares small cases the look at the system.
const ALWAYS_ROOM: f64 = (256 << 20) as f64;

/// As a float, since sizes from a file may overflow an integer.
pub fn count_elements(dims: Dims) -> f64 {
    dims.iter().map(|&size| size as f64).product()
}

/// Refuses a tensor before any memory is spent on it.
pub fn check_elements(name: &str, dims: [usize; 4]) -> Result<()> {
    ensure!(!dims.contains(&0), "every size must be at least 1, but {name} is {dims:?}");
    let fits = count_elements(dims) <= MAX_ELEMENTS;
    ensure!(fits, "the case is too large: {name} is {dims:?}, and the limit is 2^28 elements a tensor");
    Ok(())
}

/// Refuses a shape before any memory is spent on it.
pub fn check_size(shape: Shape, masked: bool) -> Result<()> {
    let Shape { q_heads, kv_heads, head_dim, value_dim, .. } = shape;
    let (q, k, v) = (shape.q_dims(), shape.k_dims(), shape.v_dims());
    ensure!(!q.contains(&0) && !v.contains(&0), "every size must be at least 1, but q is {q:?} and v is {v:?}");
    ensure!(q_heads.is_multiple_of(kv_heads), "q_heads ({q_heads}) must be a multiple of kv_heads ({kv_heads})");
    let mut tensors = vec![("q", q), ("k", k), ("v", v), ("out", shape.out_dims())];
    tensors.extend(masked.then(|| ("mask", shape.mask_dims())));
    tensors.into_iter().try_for_each(|(name, dims)| check_elements(name, dims))?;
    // A score's exp and its share of the sums cost about as much as 16 more columns.
    let work = shape.cells() as f64 * (head_dim + value_dim + 16) as f64;
    let needs = format!("q {q:?} and k {k:?} take {work:.1e} multiply-adds");
    ensure!(
        work <= MAX_MULTIPLY_ADDS,
        "the case is too large: {needs}, and the limit is 2^41 ({MAX_MULTIPLY_ADDS:.1e})"
    );
    Ok(())
}

/// The free memory when it was first asked for, within the limits of our container and our process.
fn room() -> f64 {
    static ROOM: LazyLock<u64> = LazyLock::new(|| {
        let system =
            sysinfo::System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
        let in_container = system.iter().map(|system| system.cgroup_limits().map(|limits| limits.total_memory));
        let of_machine = in_container.chain(system.iter().map(|system| Some(system.available_memory())));
        let of_process = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
        of_machine.chain(of_process).flatten().min().unwrap_or(u64::MAX)
    });
    *ROOM as f64
}

impl Shape {
    /// The memory that it takes to run and judge a case with `other_inputs` elements beside Q, K and V.
    pub fn bytes_needed(&self, other_inputs: f64, has_gradients: bool) -> f64 {
        let inputs = count_elements(self.q_dims()) + count_elements(self.k_dims()) + count_elements(self.v_dims());
        PER_INPUT * (inputs + other_inputs)
            + PER_OUTPUT * count_elements(self.out_dims())
            + PER_GRADIENT * if has_gradients { inputs } else { 0.0 }
            + PER_ROW * count_elements([self.batch, self.q_heads, self.q_len, 1])
            + PER_KEY * self.kv_len as f64
            + PER_SEQUENCE * self.batch as f64
    }

    pub fn check_memory(&self, other_inputs: f64, has_gradients: bool) -> Result<()> {
        let what = format!("a case with q {:?} and k {:?}", self.q_dims(), self.k_dims());
        check_room(&what, self.bytes_needed(other_inputs, has_gradients))
    }
}

pub fn check_room(what: &str, bytes: f64) -> Result<()> {
    if bytes > ALWAYS_ROOM && bytes > room() {
        let [needed, free] = [bytes, room()].map(|bytes| HumanBytes(bytes as u64));
        bail!("{what} is too large for this machine: it needs about {needed} of memory, and there is room for {free}");
    }
    Ok(())
}

/// How many pieces of work of this size may run at once.
pub fn times_in_room(bytes: f64) -> usize {
    if bytes <= ALWAYS_ROOM { usize::MAX } else { ((room() / bytes) as usize).max(1) }
}
