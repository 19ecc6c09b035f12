//! The structs of `kernels/attnfuzz.cuh`, field for field.

use bytemuck::{Pod, Zeroable};
use serde::Serialize;

pub const MAX_KERNELS: usize = 8;
pub const VIEWS: [&str; 13] =
    ["q", "k", "v", "out", "bias", "d_out", "dq", "dk", "dv", "lse", "k_descale", "v_descale", "q_descale"];

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable, Serialize)]
pub struct View {
    pub data: u64,
    pub strides: [i64; 4],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub unused: u32,
}

impl From<Launch> for vgpu::Launch {
    fn from(launch: Launch) -> vgpu::Launch {
        vgpu::Launch::new(launch.grid, launch.block, launch.shared_bytes)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Plan {
    pub workspace_floats: i64,
    pub launches: [Launch; MAX_KERNELS],
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable, Serialize)]
pub struct Params {
    /// In the order of [`VIEWS`].
    #[serde(skip)]
    pub views: [View; 13],
    pub plan: u64,
    pub workspace: u64,
    pub q_offset: u64,
    pub kv_start: u64,
    pub kv_end: u64,
    pub cu_seqlens_q: u64,
    pub cu_seqlens_k: u64,
    pub block_table: u64,
    pub mask: u64,
    pub alibi_slopes: u64,
    pub sinks: u64,
    pub spans: u64,
    pub causal_per_sequence: u64,
    pub kv_indices: u64,
    pub q_end: u64,
    pub batch: i32,
    pub q_heads: i32,
    pub kv_heads: i32,
    pub q_len: i32,
    pub kv_len: i32,
    pub head_dim: i32,
    pub value_dim: i32,
    pub causal: i32,
    pub window_left: i32,
    pub window_right: i32,
    pub packed_q: i32,
    pub packed_kv: i32,
    pub page_size: i32,
    pub pages_per_sequence: i32,
    pub scale: f32,
    pub softcap: f32,
    pub bias_is_f32: i32,
    pub chunk: i32,
    pub kv_dtype: i32,
    pub span_count: i32,
    pub index_count: i32,
    pub packed_tokens: i32,
}
