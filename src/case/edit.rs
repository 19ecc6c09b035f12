//! Cuts parts out of a case, moving lengths and offsets so that what remains
//! sees what it saw before.

use super::{
    BATCH, COLUMN, Case, Dtype, Feature, Garbage, HEAD, KvLayout, ROW, Recipe, Sequence, Storage, Tensor, Window,
};
use itertools::Itertools;
use std::ops::Range;

fn without(length: usize, cut: &Range<usize>) -> Vec<usize> {
    (0..cut.start).chain(cut.end..length).collect()
}

/// Where a boundary between columns lies once `cut` is gone.
fn moved(boundary: i64, cut: &Range<usize>) -> i64 {
    boundary - (boundary.clamp(cut.start as i64, cut.end as i64) - cut.start as i64)
}

impl Case {
    /// Selects along one of the scores' first three axes, in every tensor that follows the queries.
    fn select_queries(&mut self, axis: usize, kept: &[usize]) {
        let size = self.q.dims()[axis];
        let optional = [&mut self.mask, &mut self.bias, &mut self.d_out];
        let per_head = [&mut self.alibi_slopes, &mut self.sinks].into_iter().filter(|_| axis == HEAD);
        for tensor in optional.into_iter().chain(per_head).flatten().chain([&mut self.q]) {
            // An axis that is broadcast stays so.
            if tensor.dims()[axis] == size {
                *tensor = tensor.select(axis, kept);
            }
        }
    }

    pub fn keep_sequences(&self, kept: &[usize]) -> Case {
        self.with(|case| {
            case.select_queries(BATCH, kept);
            (case.k, case.v) = (self.k.select(BATCH, kept), self.v.select(BATCH, kept));
            case.sequences = kept.iter().map(|&b| self.sequences[b]).collect();
        })
    }

    /// Keeps some KV heads and, of the query heads that read each, the listed `members`.
    pub fn keep_heads(&self, kv_heads: &[usize], members: &[usize]) -> Case {
        let q_heads = self.query_heads(kv_heads, members);
        self.with(|case| {
            case.select_queries(HEAD, &q_heads);
            (case.k, case.v) = (self.k.select(HEAD, kv_heads), self.v.select(HEAD, kv_heads));
        })
    }

    /// The query heads that are these members of the groups of these KV heads.
    pub fn query_heads(&self, kv_heads: &[usize], members: &[usize]) -> Vec<usize> {
        let group = self.shape().group();
        kv_heads.iter().cartesian_product(members).map(|(kv, member)| kv * group + member).collect()
    }

    /// Gives query head `h` a KV head of its own, copied from `pairing(h)`.
    pub fn ungrouped(&self, pairing: impl Fn(usize) -> usize) -> Case {
        let sources = (0..self.shape().q_heads).map(pairing).collect_vec();
        self.with(|case| (case.k, case.v) = (self.k.select(HEAD, &sources), self.v.select(HEAD, &sources)))
    }

    pub fn keep_rows(&self, rows: Range<usize>) -> Case {
        let kept = rows.clone().collect_vec();
        self.with(|case| {
            case.select_queries(ROW, &kept);
            for sequence in &mut case.sequences {
                sequence.q_len = sequence.q_len.clamp(rows.start, rows.end) - rows.start;
                sequence.q_offset += rows.start as i64;
            }
        })
    }

    /// Removes a run of keys. The position and window edges of row `anchor`
    /// (a batch entry and a row) stay with the keys that they lay beside.
    pub fn cut_keys(&self, cut: Range<usize>, anchor: (usize, usize)) -> Case {
        let kept = without(self.shape().kv_len, &cut);
        let row = anchor.1 as i64;
        self.with(|case| {
            case.k = self.k.select(ROW, &kept);
            case.v = self.v.select(ROW, &kept);
            for tensor in
                [&mut case.mask, &mut case.bias].into_iter().flatten().filter(|tensor| tensor.dims()[COLUMN] > 1)
            {
                *tensor = tensor.select(COLUMN, &kept);
            }
            for sequence in &mut case.sequences {
                sequence.kv_start = moved(sequence.kv_start as i64, &cut) as usize;
                sequence.kv_end = moved(sequence.kv_end as i64, &cut) as usize;
                sequence.q_offset = moved(row + sequence.q_offset + 1, &cut) - 1 - row;
            }
            let [old, new] = [self, case].map(|case| row + case.sequences[anchor.0].q_offset);
            case.window = Window {
                left: self.window.left.map(|left| (new - moved(old - left, &cut)).max(0)),
                right: self.window.right.map(|right| (moved(old + right + 1, &cut) - 1 - new).max(0)),
            };
        })
    }

    /// Keeps some columns of Q and K, and some of V.
    pub fn keep_columns(&self, of_keys: &[usize], of_values: &[usize]) -> Case {
        self.with(|case| {
            case.q = self.q.select(COLUMN, of_keys);
            case.k = self.k.select(COLUMN, of_keys);
            case.v = self.v.select(COLUMN, of_values);
            case.d_out = self.d_out.as_ref().map(|d_out| d_out.select(COLUMN, of_values));
        })
    }

    pub fn cast(&self, dtype: Dtype) -> Case {
        self.with(|case| {
            let bias = case.bias.as_mut().filter(|bias| bias.dtype() == self.dtype());
            for tensor in [&mut case.q, &mut case.k, &mut case.v].into_iter().chain(&mut case.d_out).chain(bias) {
                *tensor = tensor.cast(dtype);
            }
            case.sinks = self.sinks.as_ref().map(|sinks| sinks.in_precision_of(dtype));
        })
    }

    /// Every key that a row sees gets the same weight, and so does its sink.
    pub fn with_equal_scores(&self) -> Case {
        self.with(|case| {
            case.q = self.q.refilled(self.q.dims(), Recipe::constant(0.0));
            for added in [&mut case.bias, &mut case.alibi_slopes, &mut case.sinks].into_iter().flatten() {
                *added = added.map(|x| if x.is_finite() { 0.0 } else { x });
            }
        })
    }

    fn empty_rows(&self) -> impl Iterator<Item = [usize; 3]> {
        let rows = self.rows().cartesian_product(0..self.shape().q_heads);
        rows.map(|((b, row), head)| [b, head, row]).filter(|&row| self.is_empty_row(row))
    }

    /// Whether it has rows that see no key, and a dO that is zero in all of them.
    pub fn has_silent_empty_rows(&self) -> bool {
        self.d_out.as_ref().is_some_and(|d_out| {
            self.empty_rows().next().is_some()
                && self.empty_rows().all(|[b, head, row]| d_out.row(b, head, row).iter().all(|&x| x == 0.0))
        })
    }

    /// With a dO of zero in the rows that see no key, as a loss that ignores padding gives.
    pub fn with_silent_empty_rows(mut self) -> Case {
        if let Some(d_out) = self.d_out.as_ref().filter(|_| self.empty_rows().next().is_some()) {
            let ([_, heads, rows, width], mut values) = (d_out.dims(), d_out.values().to_vec());
            for [b, head, row] in self.empty_rows() {
                values[((b * heads + head) * rows + row) * width..][..width].fill(0.0);
            }
            self.d_out = Some(Tensor::exact(d_out.dims(), d_out.dtype(), values));
        }
        self
    }

    /// Padding that shows if it is read, for where NaN will not do.
    pub fn finite_garbage(&self) -> Garbage {
        Garbage::Finite { key: 0.0, value: if self.d_out.is_some() { 8.0 } else { 1000.0 } }
    }

    /// The nearest case that lacks a feature, where there is an obvious one.
    pub fn without(&self, feature: Feature) -> Option<Case> {
        let shape = self.shape();
        let each = |change: &dyn Fn(&mut Sequence)| self.with(|case| case.sequences.iter_mut().for_each(change));
        let stored = |change: fn(Storage) -> Storage| {
            self.with(|case| case.inputs_mut().into_iter().for_each(|tensor| tensor.storage = change(tensor.storage)))
        };
        let case = match feature {
            Feature::Gqa => self.ungrouped(|head| head / shape.group()),
            Feature::OneQuery => self.with(|case| {
                case.select_queries(ROW, &[0, 0]);
                case.sequences.iter_mut().for_each(|s| (s.q_len, s.q_offset) = (2 * s.q_len, s.q_offset - 1));
            }),
            // The narrower side is widened, since the failure may need the width of the other.
            Feature::ValueDim if shape.value_dim > shape.head_dim => self.with(|case| {
                let gain =
                    if self.scale.is_none() { (shape.value_dim as f32 / shape.head_dim as f32).sqrt() } else { 1.0 };
                let widened = |tensor: &Tensor, gain: f32| {
                    let [batch, heads, rows, _] = tensor.dims();
                    tensor.rebuilt([batch, heads, rows, shape.value_dim], |index| {
                        if index[COLUMN] < shape.head_dim { gain * tensor.at(index) } else { 0.0 }
                    })
                };
                (case.q, case.k) = (widened(&self.q, gain), widened(&self.k, 1.0));
            }),
            Feature::Window => self.with(|case| case.window = Window::OPEN),
            Feature::ZeroWindow => self.with(|case| {
                case.window =
                    Window { left: self.window.left.map(|n| n.max(1)), right: self.window.right.map(|n| n.max(1)) }
            }),
            Feature::ValueDim => {
                let columns = || 0..shape.head_dim;
                self.keep_columns(&columns().collect_vec(), &columns().map(|c| c % shape.value_dim).collect_vec())
            }
            Feature::Scale => self.with(|case| case.scale = None),
            Feature::NonPositiveScale if self.scale == Some(0.0) => self.with(|case| case.scale = Some(0.5)),
            Feature::NonPositiveScale => {
                self.with(|case| (case.scale, case.q) = (self.scale.map(f64::abs), self.q.map(|x| -x)))
            }
            Feature::Softcap => self.with(|case| case.softcap = None),
            Feature::Causal => self.with(|case| case.causal = false),
            Feature::LeftWindow => self.with(|case| case.window.left = None),
            Feature::RightWindow => self.with(|case| case.window.right = None),
            Feature::Offset => each(&|s| s.q_offset = 0),
            Feature::NegativeOffset => each(&|s| s.q_offset = s.q_offset.abs()),
            Feature::LeftPadding => each(&|s| s.kv_start = 0),
            Feature::RightPadding => each(&|s| s.kv_end = shape.kv_len),
            Feature::NanPadding => self.with(|case| case.garbage = Some(self.finite_garbage())),
            Feature::RaggedQueries => each(&|s| s.q_len = shape.q_len),
            Feature::NoQueries => each(&|s| s.q_len = s.q_len.max(1)),
            Feature::Mask => self.with(|case| case.mask = None),
            Feature::Strided => stored(|storage| Storage { far: storage.far, ..Storage::default() }),
            Feature::FarOffsets => stored(|storage| Storage { far: None, ..storage }),
            Feature::Bias => self.with(|case| case.bias = None),
            Feature::HidingBias => self.with(|case| {
                case.bias = self.bias.as_ref().map(|bias| bias.map(|x| if x.is_finite() { x } else { 0.0 }))
            }),
            Feature::Alibi => self.with(|case| case.alibi_slopes = None),
            Feature::Sinks => self.with(|case| case.sinks = None),
            Feature::Lse => self.with(|case| case.lse = false),
            Feature::Gradients => self.with(|case| case.d_out = None),
            _ => return None,
        };
        Some(case.tidied())
    }

    /// Clears what has no effect, so that equal problems compare equal.
    pub fn tidied(mut self) -> Case {
        if !self.is_positional() {
            self.sequences.iter_mut().for_each(|sequence| sequence.q_offset = 0);
        }
        let padded = Feature::LeftPadding.is_in(&self) || Feature::RightPadding.is_in(&self);
        if self.layout.kv == KvLayout::Packed || (self.layout.kv == KvLayout::Dense && !padded) {
            self.garbage = None;
        }
        self
    }
}
