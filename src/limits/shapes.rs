//! Which shapes lie within some limits.

use super::{Align, Causal, Extent, Lengths, Limits, Sizes};
use crate::case::{Case, Dtype, MAX_ELEMENTS, Shape};

impl Limits {
    /// Whether it takes only as many queries as keys.
    pub fn is_square(&self) -> bool {
        self.lengths == Lengths::Equal || (self.causal == Causal::Always && self.align == Align::Square)
    }

    pub fn takes_more_queries_than_keys(&self) -> bool {
        self.lengths == Lengths::Any && !self.is_square() && self.q_lens.largest() > self.kv_lens.smallest()
    }

    /// Whether a sequence may have fewer keys than its queries need.
    pub fn may_end_early(&self) -> bool {
        self.kv_end && self.lengths != Lengths::QAtMostKv && !(self.is_square() && self.packed_q)
    }

    /// [`Limits::fitted`] moves each length by itself, which may leave a pair that does not go together.
    pub fn takes_lengths(&self, Shape { q_len, kv_len, .. }: Shape) -> bool {
        self.q_lens.contains(q_len) && (self.lengths != Lengths::QAtMostKv || q_len <= kv_len)
    }

    /// A shape with enough rows and keys for a bias to stand out from chance. `None` where the limits leave none, or
    /// where a correct back end may round systematically.
    pub fn pooled_shape(&self) -> Option<Shape> {
        const ROWS: usize = 128;
        const MOST_WORK: usize = 1 << 26;
        let wish = Shape { batch: 1, q_heads: 1, kv_heads: 1, q_len: 64, kv_len: 192, head_dim: 32, value_dim: 32 };
        let mut shape = self.fitted(wish, self.is_square());
        for extent in [Extent::KvHeads, Extent::Batch] {
            let lacking = ROWS.div_ceil(shape.batch * shape.q_heads * shape.q_len).min(if extent == Extent::Batch {
                ROWS
            } else {
                8
            });
            shape = self.fitted(extent.set(shape, extent.of(shape) * lacking), self.is_square());
        }
        let is_telling =
            shape.batch * shape.q_heads * shape.q_len >= ROWS && shape.kv_len >= 16 && shape.work() <= MOST_WORK;
        let has_half = self.dtypes.iter().any(|&dtype| dtype != Dtype::F32);
        (is_telling && has_half && self.rounds_to_nearest && self.kv_dtypes.is_empty() && self.takes_lengths(shape))
            .then_some(shape)
    }

    /// Whether it may be given an entry for each pair of a query and a key.
    pub fn has_cells(&self) -> bool {
        self.mask || self.takes(super::Keyword::KvIndices)
    }

    /// The numbers of query heads that go with one size of group.
    pub fn q_heads_for(&self, group: usize) -> Sizes {
        self.q_heads.intersect(&Sizes::multiples_of(group))
    }

    /// The head sizes of V that go with one of Q and K.
    pub fn value_dims_beside(&self, head_dim: usize) -> Sizes {
        match &self.value_dims {
            Some(dims) if self.shared_kv => dims.intersect(&Sizes::up_to(head_dim)),
            Some(dims) => dims.clone(),
            None => Sizes::of([head_dim]),
        }
    }

    /// The allowed shape that is nearest to `wish`.
    pub fn fitted(&self, wish: Shape, square: bool) -> Shape {
        let group = self.feasible_groups().nearest(wish.group());
        let q_heads = self.q_heads_for(group).nearest(wish.kv_heads * group);
        let head_dim = self.head_dims.nearest(wish.head_dim);
        let kv_len = self.kv_lens.nearest(wish.kv_len);
        let q_len = match self.lengths {
            _ if square => kv_len,
            Lengths::Equal => kv_len,
            Lengths::QAtMostKv => self.q_lens.nearest(wish.q_len.min(kv_len)),
            Lengths::Any => self.q_lens.nearest(wish.q_len),
        };
        let value_dim = self.value_dims_beside(head_dim).nearest(wish.value_dim);
        let batch = self.batches.nearest(wish.batch);
        Shape { batch, q_heads, kv_heads: q_heads / group, q_len, kv_len, head_dim, value_dim }
    }

    pub fn check_shape(&self, case: &Case) -> Result<(), String> {
        let shape = case.shape();
        if !self.dtypes.contains(&case.out_dtype()) {
            return Err(format!("does not take {}", case.out_dtype()));
        }
        for (name, size, allowed) in [
            ("batch", shape.batch, &self.batches),
            ("q_heads", shape.q_heads, &self.q_heads),
            ("q_heads / kv_heads", shape.group(), &self.groups),
            ("q_len", shape.q_len, &self.q_lens),
            ("kv_len", shape.kv_len, &self.kv_lens),
            ("head_dim", shape.head_dim, &self.head_dims),
            ("value_dim", shape.value_dim, &self.value_dims_beside(shape.head_dim)),
        ] {
            if !allowed.contains(size) {
                return Err(format!("{name} is {size}, and it takes {allowed}"));
            }
        }
        let spreads_bias = case.bias.is_some() && self.bias.is_some_and(|bias| !bias.broadcast);
        let dense = if spreads_bias { shape.cells() } else { shape.mask_dims().iter().product() };
        if (self.has_cells() || spreads_bias) && dense as f64 > MAX_ELEMENTS {
            return Err(format!("needs a dense mask or bias of {dense} elements, and the limit is 2^28"));
        }
        if !self.empty_sequences && case.sequences.iter().any(|s| s.keys().is_empty() || s.q_len == 0) {
            return Err("does not take empty sequences".to_string());
        }
        let mut lengths = case.sequences.iter().map(|sequence| self.known_lengths(case, sequence));
        match self.lengths {
            Lengths::Equal if shape.q_len != shape.kv_len || (self.packed_q && lengths.any(|(q, kv)| q != kv)) => {
                Err("needs q_len = kv_len".to_string())
            }
            Lengths::QAtMostKv if lengths.any(|(q, kv)| q > kv) => Err("needs q_len <= kv_len".to_string()),
            _ => Ok(()),
        }
    }

    /// The query lengths for which some key length is allowed too.
    pub fn feasible_q_lens(&self) -> Sizes {
        match self.lengths {
            _ if self.is_square() => self.q_lens.intersect(&self.kv_lens),
            Lengths::QAtMostKv => self.q_lens.intersect(&Sizes::up_to(self.kv_lens.largest())),
            _ => self.q_lens.clone(),
        }
    }

    /// The group sizes that divide some allowed number of query heads.
    pub fn feasible_groups(&self) -> Sizes {
        let divides = |&group: &usize| !self.q_heads_for(group).is_empty();
        if self.q_heads == Sizes::any() {
            self.groups.clone()
        } else {
            Sizes::of(self.groups.ascending().take(256).filter(divides))
        }
    }

    /// Names a limit that leaves no case at all.
    pub fn emptied(&self) -> Option<&'static str> {
        [
            ("dtype", self.dtypes.is_empty()),
            ("batch size", self.batches.is_empty()),
            ("number of heads", self.feasible_groups().is_empty()),
            ("head size", self.head_dims.is_empty() || self.value_dims_beside(self.head_dims.smallest()).is_empty()),
            ("length", self.kv_lens.is_empty() || self.feasible_q_lens().is_empty()),
        ]
        .into_iter()
        .find_map(|(name, empty)| empty.then_some(name))
    }
}
