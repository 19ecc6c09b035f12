//! Where a case's values lie in memory, and how its kernel is run. None of this changes the right answer.

use super::{BATCH, COLUMN, Dims, HEAD, ROW};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum AxisOrder {
    #[default]
    Bhsd,
    Bshd,
    Sbhd,
    /// Transposed, as some KV caches keep their keys.
    Bhds,
}

impl AxisOrder {
    /// The axes, outermost first.
    pub fn axes(self) -> [usize; 4] {
        match self {
            AxisOrder::Bhsd => [BATCH, HEAD, ROW, COLUMN],
            AxisOrder::Bshd => [BATCH, ROW, HEAD, COLUMN],
            AxisOrder::Sbhd => [ROW, BATCH, HEAD, COLUMN],
            AxisOrder::Bhds => [BATCH, HEAD, COLUMN, ROW],
        }
    }

    /// Where batch, head, row and column each stand among those.
    pub fn places(self) -> [usize; 4] {
        [BATCH, HEAD, ROW, COLUMN].map(|axis| self.axes().iter().position(|&named| named == axis).unwrap_or(axis))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Axis {
    Batch,
    Head,
    Row,
}

/// A tensor as a slice of a buffer, such as one part of a fused QKV projection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    /// `None` is the order in which the back end names its axes.
    pub order: Option<AxisOrder>,
    /// How much of the buffer lies before the tensor, along batch, head, row and column.
    pub before: Dims,
    pub after: Dims,
    /// This axis is outermost, with a stride that puts its last position 2^31 elements from its first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub far: Option<Axis>,
    /// These axes have a stride of 0, as `expand` gives, so the values are the same all along them.
    #[serde(skip_serializing_if = "super::is_default")]
    pub expanded: [bool; 4],
}

impl Storage {
    pub fn is_contiguous(&self) -> bool {
        *self == Storage::default()
    }

    pub fn is_strided(&self) -> bool {
        !Storage { far: None, ..*self }.is_contiguous()
    }

    /// The strides, the offset of the first element and the buffer's length, in elements. The gaps of a far axis
    /// are left out.
    pub fn place(&self, dims: Dims, native: AxisOrder) -> (Dims, usize, usize) {
        let (mut strides, mut offset, mut length) = ([0; 4], 0, 1);
        let mut axes = self.order.unwrap_or(native).axes();
        axes.sort_by_key(|&axis| self.far.is_none_or(|far| far as usize != axis));
        for axis in axes.into_iter().rev() {
            let (stride, size) = if self.expanded[axis] { (0, 1) } else { (length, dims[axis]) };
            strides[axis] = stride;
            offset += self.before[axis] * length;
            length *= (self.before[axis] + size + self.after[axis]).max(1);
        }
        (strides, offset, length)
    }
}

/// What padding and unused cache slots hold.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Garbage {
    Finite { key: f32, value: f32 },
    Nan,
}

impl Garbage {
    /// A value that shows in any output, and one that a backward pass can multiply without overflow.
    pub const LOUD: f32 = 1000.0;
    pub const MILD: f32 = 8.0;
    /// Goes with ordinary values.
    pub const ORDINARY: Garbage = Garbage::Finite { key: 0.125, value: Garbage::MILD };

    pub fn key(self) -> f32 {
        if let Garbage::Finite { key, .. } = self { key } else { f32::NAN }
    }

    pub fn value(self) -> f32 {
        if let Garbage::Finite { value, .. } = self { value } else { f32::NAN }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Layout {
    /// The query rows of all sequences lie end to end.
    pub packed_q: bool,
    pub kv: KvLayout,
    #[serde(skip_serializing_if = "super::is_default")]
    pub slack: Slack,
}

/// Tokens of a packed tensor that belong to no sequence, as when it is padded to the size of a captured CUDA graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slack {
    /// After each sequence, in the tensors whose lengths the back end is told apart from their offsets.
    pub between: usize,
    /// Past the last offset.
    pub after: usize,
}

impl Layout {
    pub fn paging(self) -> Option<Paging> {
        if let KvLayout::Paged(paging) = self.kv { Some(paging) } else { None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KvLayout {
    #[default]
    Dense,
    Packed,
    Paged(Paging),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Paging {
    pub page_size: usize,
    /// Seeds the order of the pages; `None` lays them out in sequence.
    #[serde(default)]
    pub shuffle: Option<u32>,
    /// Full pages that hold the same keys and values in two sequences are stored once.
    #[serde(default)]
    pub share: bool,
    /// Pages that hold no key are NaN, whatever the rest of a used page holds.
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub nan_pages: bool,
}

impl Paging {
    pub fn in_order(page_size: usize) -> Paging {
        Paging { page_size, shuffle: None, share: false, nan_pages: false }
    }
}

/// The choices that a GPU and its libraries would make by themselves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Execution {
    /// The order of warps, blocks and copies on the virtual GPU: see [`vgpu::Schedule`].
    pub schedule: u32,
    /// Picks one of each Triton kernel's autotune configurations, counting round and round.
    pub tuning: u32,
}
