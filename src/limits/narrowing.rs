//! A user's limits on the case space, on top of each back end's own.

use super::{Route, Sizes};
use crate::case::Dtype;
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
    /// It keeps only what decides the cases, so that it is equal for back ends that can share theirs.
    pub fn apply(&self, route: &Route) -> Route {
        let (mut narrowed, longest) = (route.clone(), self.max_len.map(Sizes::up_to));
        (narrowed.name, narrowed.promises) = Default::default();
        let limits = &mut narrowed.limits;
        limits.dtypes.retain(|dtype| self.dtypes.as_ref().is_none_or(|wanted| wanted.contains(dtype)));
        narrow(&mut limits.head_dims, [&self.head_dims]);
        limits.value_dims.iter_mut().for_each(|value_dims| narrow(value_dims, [&self.head_dims]));
        narrow(&mut limits.q_lens, [&self.q_lens, &longest]);
        narrow(&mut limits.kv_lens, [&self.kv_lens, &longest]);
        narrowed.search.large_indices = self.large_indices;
        narrowed
    }
}

fn narrow<const N: usize>(sizes: &mut Sizes, wanted: [&Option<Sizes>; N]) {
    wanted.into_iter().flatten().for_each(|wanted| *sizes = sizes.intersect(wanted));
}
