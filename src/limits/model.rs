//! Narrows a route to the attention of a real model.

use super::{Favoured, Limits, Route, Search, Sizes};
use serde::Deserialize;

/// One shape of attention that a model's layers have.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Model {
    #[serde(skip)]
    pub name: String,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    /// How many keys a row sees, counting its own position.
    pub window: Option<usize>,
    pub softcap: Option<f32>,
    pub scale: Option<f32>,
}

impl Model {
    fn favoured(&self) -> Favoured {
        Favoured {
            left_window: self.window.filter(|keys| (1..1 << 24).contains(keys)).map(|keys| keys - 1),
            softcap: self.softcap.filter(|cap| (1.0..1e5).contains(cap)).map(f32::to_bits),
            scale: self.scale.filter(|scale| (1e-4..100.0).contains(scale)).map(f32::to_bits),
        }
    }

    /// The model's head sizes and grouping within a route's limits, with its own number of heads or a few groups of them.
    /// The error completes "it cannot take ...".
    pub fn within(&self, route: &Route) -> Result<Route, String> {
        let (limits, group) = (&route.limits, self.q_heads / self.kv_heads);
        let near = Limits {
            q_heads: limits.q_heads.intersect(&Sizes::of([group, self.q_heads.min(2 * group), self.q_heads])),
            groups: limits.groups.intersect(&Sizes::of([group])),
            head_dims: limits.head_dims.intersect(&Sizes::of([self.head_dim])),
            value_dims: limits.value_dims.as_ref().map(|dims| dims.intersect(&Sizes::of([self.value_dim]))),
            ..limits.clone()
        };
        if near.feasible_groups().is_empty() {
            Err(format!("{} query heads for {} KV heads", self.q_heads, self.kv_heads))
        } else if near.head_dims.is_empty() {
            Err(format!("a head size of {}", self.head_dim))
        } else if near.value_dims.as_ref().map_or(self.value_dim != self.head_dim, Sizes::is_empty) {
            Err(format!("a V head size of {} beside Q's {}", self.value_dim, self.head_dim))
        } else {
            let search = Search { favoured: self.favoured(), ..route.search.clone() };
            Ok(Route { limits: near, search, ..route.clone() })
        }
    }
}
