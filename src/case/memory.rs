//! Refuses work that this machine has no memory for, before any is spent on it.

use super::Shape;
use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use rustix::process::{Resource, getrlimit};
use std::sync::LazyLock;
use sysinfo::{MemoryRefreshKind, RefreshKind};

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

/// The free memory when it was first asked for, within the limits of our container and our process.
fn room() -> f64 {
    static ROOM: LazyLock<u64> = LazyLock::new(|| {
        let system =
            sysinfo::System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
        let of_machine = system.iter().flat_map(|system| {
            [Some(system.available_memory()), system.cgroup_limits().map(|limits| limits.total_memory)]
        });
        let of_process = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
        of_machine.chain(of_process).flatten().min().unwrap_or(u64::MAX)
    });
    *ROOM as f64
}

impl Shape {
    /// The memory that it takes to run and judge a case with `other_inputs` elements beside Q, K and V.
    pub fn bytes_needed(&self, other_inputs: f64, has_gradients: bool) -> f64 {
        let count = |sizes: &[usize]| sizes.iter().map(|&size| size as f64).product::<f64>();
        let inputs = count(&self.q_dims()) + count(&self.k_dims()) + count(&self.v_dims());
        PER_INPUT * (inputs + other_inputs)
            + PER_OUTPUT * count(&self.out_dims())
            + PER_GRADIENT * if has_gradients { inputs } else { 0.0 }
            + PER_ROW * count(&[self.batch, self.q_heads, self.q_len])
            + PER_KEY * self.kv_len as f64
            + PER_SEQUENCE * self.batch as f64
    }

    pub fn check_memory(&self, other_inputs: f64, has_gradients: bool) -> Result<()> {
        let what = format!("a case with q {:?} and k {:?}", self.q_dims(), self.k_dims());
        check_room(&what, self.bytes_needed(other_inputs, has_gradients))
    }
}

pub fn check_room(what: &str, bytes: f64) -> Result<()> {
    ensure!(
        bytes <= ALWAYS_ROOM || bytes <= room(),
        "{what} is too large for this machine: it needs about {} of memory, and there is room for {}",
        HumanBytes(bytes as u64),
        HumanBytes(room() as u64)
    );
    Ok(())
}

/// How many pieces of work of this size may run at once.
pub fn times_in_room(bytes: f64) -> usize {
    if bytes <= ALWAYS_ROOM { usize::MAX } else { ((room() / bytes) as usize).max(1) }
}
