//! A user's limits on the case space, on top of each back end's own.

use crate::case::{Dtype, Limits, Sizes};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[command(next_help_heading = "Narrowing the cases (SIZES is a list such as 1,64-128,256-1024/128)")]
pub struct Narrowing {
    /// Only these dtypes
    #[arg(long, visible_alias = "dtype", value_delimiter = ',')]
    pub dtypes: Option<Vec<Dtype>>,
    /// Only these head sizes, for Q, K and V
    #[arg(long, visible_alias = "head-dim", value_name = "SIZES")]
    pub head_dims: Option<Sizes>,
    /// Only these query lengths
    #[arg(long, visible_alias = "q-len", value_name = "SIZES")]
    pub q_lens: Option<Sizes>,
    /// Only these key lengths
    #[arg(long, visible_alias = "kv-len", value_name = "SIZES")]
    pub kv_lens: Option<Sizes>,
    /// No query or key length above this
    #[arg(long, value_name = "N")]
    pub max_len: Option<usize>,
    /// Put each case at offsets past 2^31 elements, or give it over 65,535 sequences or heads. Takes up to 24 GiB of address space and, on a GPU, 8 GiB of memory
    #[arg(long)]
    pub large_indices: bool,
}

impl Narrowing {
    pub fn apply(&self, limits: &Limits) -> Limits {
        let longest = self.max_len.map(Sizes::up_to);
        let within = |own: &Sizes, others: &[&Option<Sizes>]| {
            others.iter().flat_map(|sizes| *sizes).fold(own.clone(), |own, sizes| own.intersect(sizes))
        };
        Limits {
            dtypes: limits
                .dtypes
                .iter()
                .copied()
                .filter(|dtype| self.dtypes.as_ref().is_none_or(|wanted| wanted.contains(dtype)))
                .collect(),
            head_dims: within(&limits.head_dims, &[&self.head_dims]),
            value_dims: limits.value_dims.as_ref().map(|own| within(own, &[&self.head_dims])),
            q_lens: within(&limits.q_lens, &[&self.q_lens, &longest]),
            kv_lens: within(&limits.kv_lens, &[&self.kv_lens, &longest]),
            large_indices: self.large_indices,
            ..limits.clone()
        }
    }
}
