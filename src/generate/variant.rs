//! Holds fixed what makes a back end compile, while everything else is drawn freely.
//!
//! A run is cut into epochs, each with one variant of the kernel. They start short, so that a short run sees several
//! variants, and grow, so that a long one spends its time on cases and not on compiling.

use super::frame;
use super::outline::Outline;
use crate::case::{Case, Storage, Tensor};
use crate::dice::{Bytes, Dice, Stream};
use crate::limits::{Limits, Route, Sizes, Specialty};
use crate::options::{Feature, Role, Stage};
use itertools::Itertools;
use std::hash::{DefaultHasher, Hash, Hasher};

/// Epoch `e` has `2 * (e + HEAD_START) + 1` cases, up to about `2 * LAST_ROOT`.
const HEAD_START: u64 = 4;
const LAST_ROOT: u64 = 128;
/// How many autotune configurations an epoch goes through.
const TUNINGS: u64 = 4;
const TRIES: u64 = 128;

/// The epoch of a case, how far into it the case is, and how long it is.
fn place(index: u64) -> (u64, u64, u64) {
    let shifted = index.saturating_add(HEAD_START.pow(2));
    let root = shifted.isqrt().min(LAST_ROOT);
    let (past, length) = (shifted - root * root, 2 * root + 1);
    (root - HEAD_START + past / length, past % length, length)
}

/// The cases of one epoch share a variant of the kernel.
pub fn epoch(index: u64) -> u64 {
    place(index).0
}

/// It slips now and then, so that no route or variant keeps meeting the same configurations.
pub(super) fn tuning(index: u64) -> u32 {
    let (epoch, into, length) = place(index);
    (TUNINGS * epoch + TUNINGS * into / length - epoch.isqrt()) as u32
}

/// The feature whose turn it is. Their number must be a prime, so that every route meets them all.
fn wanted_in(epoch: u64) -> Feature {
    let turn =
        |feature: Feature| feature.roles().find_map(|role| if let Role::Turn(turn) = role { Some(turn) } else { None });
    let in_turn = Feature::all().filter(|&feature| turn(feature).is_some()).sorted_by_key(|&feature| turn(feature));
    in_turn.as_slice()[epoch as usize % in_turn.len()]
}

fn has_wanted(case: &Case, wanted: Feature) -> bool {
    match wanted {
        // Kernels have a path of their own for these forms most often.
        Feature::Strided => !case.q.storage.is_contiguous(),
        Feature::ZeroWindow => case.window.left == Some(0),
        _ => wanted.is_in(case),
    }
}

pub(super) struct Variant {
    held: Case,
    /// For what must be drawn again to fit each case's own shape.
    bytes: Bytes,
}

impl Variant {
    /// It is drawn again and again until it has the feature whose turn it is.
    pub fn new(route: &Route, seed: u64, epoch: u64) -> Variant {
        let draw = |attempt: u64| {
            let number = epoch.wrapping_mul(TRIES).wrapping_add(attempt);
            let (first, bytes) = (Stream::Variant.bytes(seed, number), Stream::HeldByVariant.bytes(seed, number));
            let dice = &mut Dice::new(&first);
            let frame = frame::draw(dice, &route.limits, &route.search);
            Variant { held: redrawn(&bytes, route, Outline::new(dice, route, frame)).case, bytes }
        };
        let wanted = wanted_in(epoch);
        let tries = if wanted.is_offered_by(&route.limits) { TRIES } else { 0 };
        (0..tries).map(draw).find(|variant| has_wanted(&variant.held, wanted)).unwrap_or_else(|| draw(0))
    }

    pub fn outline(&self, dice: &mut Dice, route: &Route) -> Outline {
        let frame = frame::draw(dice, &self.narrowed(route), &route.search);
        let mut outline = Outline::new(dice, route, frame);
        let (case, held) = (&mut outline.case, &self.held);
        let can_be_positional = route.limits.mask || route.limits.can_align(case.shape());
        for specialty in &route.search.compiles_for {
            match specialty {
                Specialty::Scale => case.scale = held.scale,
                Specialty::Softcap => case.softcap = held.softcap,
                Specialty::Causal if can_be_positional => case.causal = held.causal,
                Specialty::Window if can_be_positional => case.hold_locality(held),
                _ => {}
            }
        }
        redrawn(&self.bytes, route, outline)
    }

    fn narrowed(&self, route: &Route) -> Limits {
        let (mut limits, shape, only) = (route.limits.clone(), self.held.shape(), |size| Sizes::of([size]));
        for specialty in &route.search.compiles_for {
            match specialty {
                Specialty::Dtype => {
                    limits.dtypes = vec![self.held.out_dtype()];
                    limits.kv_dtypes = Vec::from_iter(self.held.quantised.map(|cache| cache.dtype));
                }
                Specialty::HeadDim => {
                    (limits.head_dims, limits.value_dims) = (only(shape.head_dim), Some(only(shape.value_dim)))
                }
                Specialty::Heads => (limits.q_heads, limits.groups) = (only(shape.q_heads), only(shape.group())),
                Specialty::Group => limits.groups = only(shape.group()),
                Specialty::PageSize => limits.page_sizes = self.held.layout.paging().map(|it| only(it.page_size)),
                _ => {}
            }
        }
        limits
    }
}

/// Strides and modifiers depend on the shape, so they are held by drawing them from the same bytes.
fn redrawn(bytes: &Bytes, route: &Route, mut outline: Outline) -> Outline {
    let (for_strides, for_modifiers) = bytes.split_at(bytes.len() / 2);
    if route.search.compiles_for.contains(&Specialty::Strides) {
        let held = frame::storages(&mut Dice::new(for_strides), route.limits.strides, outline.case.shape());
        for (tensor, held) in outline.case.inputs_mut().into_iter().zip(held) {
            tensor.storage = Storage { far: tensor.storage.far, ..held };
        }
    }
    if route.search.compiles_for.contains(&Specialty::Modifiers) {
        outline.choose(&mut Dice::new(for_modifiers), route, &[Stage::Modifiers]);
    }
    outline
}

impl Case {
    /// Equal for two cases if a back end with these specialties needs to compile only once for both.
    pub fn variant(&self, specialties: &[Specialty]) -> u64 {
        let (shape, state) = (self.shape(), &mut DefaultHasher::new());
        for specialty in specialties {
            match specialty {
                Specialty::Dtype => (self.inputs().map(Tensor::dtype), self.quantised).hash(state),
                Specialty::HeadDim => (shape.head_dim, shape.value_dim).hash(state),
                Specialty::Heads => (shape.q_heads, shape.kv_heads).hash(state),
                Specialty::Group => shape.group().hash(state),
                Specialty::PageSize => self.layout.paging().map(|paging| paging.page_size).hash(state),
                Specialty::Strides => self.inputs().map(|tensor| tensor.storage).hash(state),
                Specialty::Scale => self.scale.map(f64::to_bits).hash(state),
                Specialty::Softcap => self.softcap.map(f64::to_bits).hash(state),
                Specialty::Causal => self.causal.hash(state),
                Specialty::Window => self.locality().hash(state),
                Specialty::Modifiers => (self.tensors().map(|(input, _)| input).collect_vec(), self.lse).hash(state),
            }
        }
        state.finish()
    }
}

#[test]
fn every_route_of_a_few_meets_every_features_turn() {
    let met = |routes| (0..1000).step_by(routes).map(wanted_in).unique().count();
    assert!((1..=10).map(met).all_equal());
}
