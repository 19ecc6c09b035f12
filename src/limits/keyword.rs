//! The arguments that a back end may take, and their values in one call.

use crate::case::Window;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use strum::{Display, EnumCount};

/// An argument that a back end takes beside Q, K and V.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display, EnumCount)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Keyword {
    Scale,
    Causal,
    QOffset,
    Window,
    KvStart,
    KvEnd,
    Softcap,
    Mask,
    CuSeqlensQ,
    CuSeqlensK,
    MaxSeqlenQ,
    MaxSeqlenK,
    BlockTable,
    Bias,
    AlibiSlopes,
    Sinks,
    DOut,
    Chunk,
    KDescale,
    VDescale,
    Spans,
    CausalPerSequence,
    Out,
    QDescale,
    KvIndices,
    QEnd,
}

impl Keyword {
    /// Those, beside the causal flag and the window, whose effect depends on where a row stands.
    pub const POSITIONAL: [Keyword; 2] = [Keyword::AlibiSlopes, Keyword::Chunk];
}

/// The value of each keyword that is not a tensor, under the keyword's own name. What a route has no keyword for holds
/// its neutral value here, and is in the mask instead.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    /// `None` only when the back end's own default is being measured.
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub causal: bool,
    pub window: Window,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chunk: Option<usize>,
    /// These four are empty for a route that does not take them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spans: Vec<Vec<[i32; 2]>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub causal_per_sequence: Vec<bool>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kv_indices: Vec<Vec<Vec<i32>>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub q_end: Vec<i32>,
    pub q_offset: Vec<i32>,
    pub kv_start: Vec<i32>,
    pub kv_end: Vec<i32>,
    pub cu_seqlens_q: Vec<i32>,
    pub cu_seqlens_k: Vec<i32>,
    pub max_seqlen_q: usize,
    pub max_seqlen_k: usize,
    /// Empty unless the cache is paged.
    pub block_table: Vec<Vec<i32>>,
    /// The function's own keywords.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, serde_json::Value>,
}
