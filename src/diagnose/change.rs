//! What each rule makes of a case.

use super::rule::{Edge, Origin};
use super::{Cause, Rule};
use crate::case::{BATCH, COLUMN, Case, Dtype, Feature, HEAD, KvLayout, ROW, Sequence, Tensor, Window};

impl Rule {
    /// The case as a back end with this fault reads it; `None` if that is no different.
    pub fn apply(&self, case: &Case) -> Option<Case> {
        let changed = match self.cause() {
            Cause::Scale | Cause::Softcap => self.change_scores(case),
            Cause::Window | Cause::Causal | Cause::Offset => self.change_positions(case),
            Cause::Padding => self.change_padding(case),
            Cause::Mask => self.change_mask(case),
            Cause::Heads => self.change_heads(case),
            Cause::Bias => self.change_modifier(case, |case| &mut case.bias),
            Cause::Alibi => match *self {
                Rule::AlibiSigned(origin) => with_signed_alibi(case, origin),
                _ => self.change_modifier(case, |case| &mut case.alibi_slopes),
            },
            Cause::Sinks => self.change_modifier(case, |case| &mut case.sinks),
            _ => None,
        }?;
        let numbers = |case: &Case| (case.effective_scale(), case.softcap, case.causal, case.window, case.shape());
        let same = numbers(&changed) == numbers(case)
            && changed.sequences == case.sequences
            && changed.optional_tensors() == case.optional_tensors();
        (!same).then_some(changed)
    }

    fn change_scores(&self, case: &Case) -> Option<Case> {
        let (scale, cap, shape) = (case.effective_scale(), case.softcap, case.shape());
        let (scale, cap) = match *self {
            Rule::ScaleIs(value) => (value, cap),
            Rule::ScaleDefault => (case.default_scale(), cap),
            Rule::ScaleUnsigned => (scale.abs(), cap),
            Rule::ScaleTwice => (scale * scale, cap),
            Rule::ScaleOnTopOfDefault => (scale * case.default_scale(), cap),
            Rule::ScaleInverted if scale != 0.0 => (1.0 / scale, cap),
            Rule::ScaleOverHeadDim => (1.0 / shape.head_dim as f64, cap),
            Rule::ScaleOfValueDim => (1.0 / (shape.value_dim as f64).sqrt(), cap),
            Rule::ScaleTimes(factor) => (scale * factor, cap),
            Rule::SoftcapIgnored => (scale, None),
            // scale * cap * tanh(qk / cap) is the usual form with a cap of |scale| * cap.
            Rule::SoftcapBeforeScale if scale != 0.0 => (scale, Some(cap? * scale.abs())),
            Rule::SoftcapNotDivided => (scale * cap?, cap),
            Rule::SoftcapNotMultiplied => (scale / cap?, Some(1.0)),
            _ => return None,
        };
        Some(case.with(|case| (case.scale, case.softcap) = (Some(scale), cap)))
    }

    fn change_positions(&self, case: &Case) -> Option<Case> {
        let (old, shape) = (case.window, case.shape());
        let window = |left, right| Some(case.with(|case| case.window = Window { left, right }));
        let offsets = |offset: &dyn Fn(&Sequence) -> i64| {
            case.is_positional()
                .then(|| case.with(|case| case.sequences.iter_mut().for_each(|s| s.q_offset = offset(s))))
        };
        let diagonal_at = |right: i64| {
            case.with(|case| {
                (case.causal, case.window.right) = (false, Some(old.right.map_or(right, |old| old.min(right))))
            })
        };
        match *self {
            Rule::WindowMoved { left, right } => window(old.left.map(|n| n + left), old.right.map(|n| n + right)),
            Rule::WindowDropped { left, right } => window(old.left.filter(|_| !left), old.right.filter(|_| !right)),
            Rule::WindowSwapped => window(old.right, old.left),
            Rule::WindowWithoutOffset if old != Window::OPEN && Feature::Offset.is_in(case) => {
                let top_left = Sequence::whole(shape.q_len, shape.kv_len);
                masked(&window(None, None)?, |_, row, key| top_left.span(row, false, old).contains(&key))
            }
            Rule::UnmaskedTile(edge, tile @ 1..=4096) => {
                let (opened, reach) = match edge {
                    Edge::WindowLeft => (window(None, old.right)?, -old.left?),
                    Edge::WindowRight => (window(old.left, None)?, old.right?),
                    Edge::Diagonal => (case.with(|case| case.causal = false), case.causal.then_some(0)?),
                };
                masked(&opened, |b, row, key| {
                    let of_edge = (row as i64 + case.sequences[b].q_offset + reach).div_euclid(tile as i64);
                    let of_key = (key / tile) as i64;
                    if edge == Edge::WindowLeft { of_key >= of_edge } else { of_key <= of_edge }
                })
            }
            Rule::CausalIgnored => Some(case.with(|case| case.causal = false)),
            Rule::CausalForced => Some(case.with(|case| case.causal = true)),
            Rule::CausalWithoutDiagonal if case.causal => Some(diagonal_at(-1)),
            Rule::CausalSeesNextKey if case.causal => Some(diagonal_at(1)),
            Rule::OffsetTopLeft => offsets(&|_| 0),
            Rule::OffsetBottomRight => offsets(&|s| s.kv_end as i64 - s.q_len as i64),
            Rule::OffsetFromBufferEnd => offsets(&|_| shape.kv_len as i64 - shape.q_len as i64),
            Rule::OffsetMoved(by) => offsets(&|s| s.q_offset + by),
            Rule::OffsetOfFirst => offsets(&|_| case.sequences[0].q_offset),
            Rule::OffsetClamped => offsets(&|s| s.q_offset.max(0)),
            Rule::OffsetNegated => offsets(&|s| -s.q_offset),
            _ => None,
        }
    }

    fn change_padding(&self, case: &Case) -> Option<Case> {
        let kv_len = case.shape().kv_len;
        let each = |case: &Case, change: &dyn Fn(&mut Sequence)| {
            Some(case.with(|case| case.sequences.iter_mut().for_each(change)))
        };
        let moved = |edge: usize, by: i64| (edge as i64 + by).clamp(0, kv_len as i64) as usize;
        match *self {
            Rule::PaddingIgnored { start, end } => each(case, &|s| {
                (s.kv_start, s.kv_end) = (if start { 0 } else { s.kv_start }, if end { kv_len } else { s.kv_end })
            }),
            Rule::UnusedSlotsSeen => unused_slots_seen(case),
            Rule::PaddingMoved { start, end } => {
                each(case, &|s| (s.kv_start, s.kv_end) = (moved(s.kv_start, start), moved(s.kv_end, end)))
            }
            Rule::PaddingOfFirst => {
                each(case, &|s| (s.kv_start, s.kv_end) = (case.sequences[0].kv_start, case.sequences[0].kv_end))
            }
            Rule::PaddedToTile(tile) => {
                let (tile, paged) = match (tile, case.layout.kv) {
                    (0, KvLayout::Paged(paging)) => (paging.page_size, true),
                    (0, _) => return None,
                    _ => (tile, false),
                };
                let length = kv_len.next_multiple_of(tile);
                // What lies past the end of a paged sequence is its last page's garbage.
                let extended = |tensor: &Tensor, axis: usize, beyond: Option<f32>| {
                    let mut dims = tensor.dims();
                    dims[axis] = length;
                    tensor.rebuilt(dims, |mut index| match beyond {
                        Some(value) if index[axis] >= kv_len => value,
                        _ => {
                            index[axis] = index[axis].min(kv_len - 1);
                            tensor.at(index)
                        }
                    })
                };
                let beyond = (!paged).then_some(0.0);
                let longer = case.with(|longer| {
                    if length > kv_len {
                        (longer.k, longer.v) = (extended(&case.k, ROW, beyond), extended(&case.v, ROW, beyond));
                        longer.mask = case.mask.as_ref().map(|mask| extended(mask, COLUMN, Some(1.0)));
                        longer.bias = case.bias.as_ref().map(|bias| {
                            if bias.dims()[COLUMN] == kv_len { extended(bias, COLUMN, Some(0.0)) } else { bias.clone() }
                        });
                    }
                });
                each(&longer, &|s| s.kv_end = s.kv_end.next_multiple_of(tile))
            }
            _ => None,
        }
    }

    fn change_mask(&self, case: &Case) -> Option<Case> {
        let mask = case.mask.as_ref()?;
        let dims = mask.dims();
        let changed = match self {
            Rule::MaskIgnored => None,
            Rule::MaskInverted => Some(mask.map(|shown| f32::from(shown == 0.0))),
            Rule::MaskOfFirstSequence => Some(mask.select(BATCH, &vec![0; dims[BATCH]])),
            Rule::MaskOfFirstRow => Some(mask.select(ROW, &vec![0; dims[ROW]])),
            Rule::MaskTransposed if dims[ROW] == dims[COLUMN] => {
                Some(mask.rebuilt(dims, |[b, h, row, key]| mask.at([b, h, key, row])))
            }
            _ => return None,
        };
        Some(case.with(|case| case.mask = changed))
    }

    fn change_modifier(&self, case: &Case, field: fn(&mut Case) -> &mut Option<Tensor>) -> Option<Case> {
        let mut changed = case.clone();
        let old = field(&mut changed).take()?;
        // In f32, so that the product is not rounded. A hidden key stays hidden.
        let times = |factor: f64| {
            Tensor::from_fn(old.dims(), Dtype::F32, |index| {
                Some(old.at(index)).filter(|x| x.is_finite()).map_or(f32::NEG_INFINITY, |x| x * factor as f32)
            })
        };
        let of_first = |axis: usize| (old.dims()[axis] > 1).then(|| old.select(axis, &vec![0; old.dims()[axis]]));
        *field(&mut changed) = match self {
            Rule::Negated(_) => Some(times(-1.0)),
            Rule::Scaled(_) => Some(times(case.effective_scale())),
            Rule::WithoutLog2E(_) => Some(times(std::f64::consts::LN_2)),
            Rule::OfFirstHead(_) => Some(of_first(HEAD)?),
            Rule::BiasOfFirstSequence => Some(of_first(BATCH)?),
            _ => None,
        };
        Some(changed)
    }

    fn change_heads(&self, case: &Case) -> Option<Case> {
        let kv_heads = case.k.dims()[HEAD];
        match self {
            _ if kv_heads == 1 || !Feature::Gqa.is_in(case) => None,
            Rule::HeadsInterleaved => Some(case.ungrouped(|head| head % kv_heads)),
            Rule::HeadsAllFirst => Some(case.ungrouped(|_| 0)),
            _ => None,
        }
    }
}

/// With only the keys that `shown(batch, row, key)` leaves as well. `None` if such a mask would be too large.
fn masked(case: &Case, shown: impl Fn(usize, usize, usize) -> bool) -> Option<Case> {
    let dims = case.mask.as_ref().map_or(case.shape().mask_dims(), Tensor::dims);
    (dims.iter().product::<usize>() < 1 << 24).then(|| {
        let mask = Tensor::from_fn(dims, Dtype::F32, |[b, h, row, key]| {
            f32::from(shown(b, row, key) && case.mask_row(b, h, row).is_none_or(|mask| mask[key] != 0.0))
        });
        case.with(|case| case.mask = Some(mask))
    })
}

fn unused_slots_seen(case: &Case) -> Option<Case> {
    let shape = case.shape();
    (Feature::RightPadding.is_in(case) && shape.batch * shape.q_len * shape.kv_len < 1 << 24).then(|| {
        let shown = |[b, _, row, key]: [usize; 4]| key >= case.sequences[b].kv_end || case.sees(b, 0, row, key);
        let mask = Tensor::from_fn(shape.mask_dims(), Dtype::F32, |index| f32::from(shown(index)));
        case.with(|case| {
            (case.causal, case.window, case.mask) = (false, Window::OPEN, Some(mask));
            case.sequences.iter_mut().for_each(|s| (s.kv_start, s.kv_end) = (0, shape.kv_len));
        })
    })
}

fn with_signed_alibi(case: &Case, origin: Origin) -> Option<Case> {
    let slopes = case.alibi_slopes.as_ref()?;
    let bias = Tensor::from_fn(case.shape().score_dims(), Dtype::F32, |index @ [b, head, row, key]| {
        let sequence = case.sequences[b];
        let start = match origin {
            Origin::OwnRow => sequence.q_offset + row as i64,
            Origin::FirstRow => sequence.q_offset,
            Origin::FirstKey => sequence.kv_start as i64,
        };
        case.bias.as_ref().map_or(0.0, |bias| bias.broadcast_at(index))
            + slopes.values()[head] * (key as i64 - start) as f32
    });
    Some(case.with(|case| (case.bias, case.alibi_slopes) = (Some(bias), None)))
}
