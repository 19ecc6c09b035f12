//! How a GPU kernel comes to be compiled and run, apart from what it computes.

use super::{Case, KvLayout};
use serde::{Deserialize, Serialize};
use std::hash::{DefaultHasher, Hash, Hasher};

/// The choices that a GPU and its libraries would make by themselves. No right answer depends on them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Execution {
    /// The order of warps, blocks and copies on the virtual GPU: see [`vgpu::Schedule`].
    pub schedule: u32,
    /// Picks one of each Triton kernel's autotune configurations, counting round and round.
    pub tuning: u32,
}

impl Execution {
    pub fn is_plain(&self) -> bool {
        *self == Execution::default()
    }
}

/// Something for each value of which a back end compiles another kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Specialty {
    Dtype,
    /// V's head size too.
    HeadDim,
    Heads,
    /// The number of query heads for each KV head.
    Group,
    PageSize,
    Strides,
    Scale,
    Softcap,
    Causal,
    Window,
    /// Whether there is a bias, ALiBi, sinks, a log-sum-exp and a backward pass.
    Modifiers,
}

impl Case {
    /// Equal for two cases if a back end with these specialties needs to compile only once for both.
    pub fn variant(&self, specialties: &[Specialty]) -> u64 {
        let (shape, state) = (self.shape(), &mut DefaultHasher::new());
        for specialty in specialties {
            match specialty {
                Specialty::Dtype => self.dtype().hash(state),
                Specialty::HeadDim => (shape.head_dim, shape.value_dim).hash(state),
                Specialty::Heads => (shape.q_heads, shape.kv_heads).hash(state),
                Specialty::Group => shape.group().hash(state),
                Specialty::PageSize => {
                    if let KvLayout::Paged(paging) = self.layout.kv {
                        paging.page_size.hash(state);
                    }
                }
                Specialty::Strides => self.inputs().map(|tensor| tensor.storage).hash(state),
                Specialty::Scale => self.scale.map(f64::to_bits).hash(state),
                Specialty::Softcap => self.softcap.map(f64::to_bits).hash(state),
                Specialty::Causal => self.causal.hash(state),
                Specialty::Window => self.window.hash(state),
                Specialty::Modifiers => (self.optional_tensors().map(|tensor| tensor.is_some()), self.lse).hash(state),
            }
        }
        state.finish()
    }
}
