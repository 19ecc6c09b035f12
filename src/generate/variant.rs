//! Holds fixed what makes a back end compile, while everything else is drawn freely.
//!
//! A run is cut into epochs, each with one variant of the kernel. They start short, so that a short run sees several
//! variants, and grow, so that a long one spends its time on cases and not on compiling.

use super::frame::{self, Frame};
use super::options::{self, Options};
use super::{Dice, extras, stream};
use crate::case::{Feature, KvLayout, Limits, Sizes, Specialty, Storage};

/// Epoch `e` has `2 * (e + HEAD_START) + 1` cases, up to about `2 * LAST_ROOT`.
const HEAD_START: u64 = 4;
const LAST_ROOT: u64 = 128;
/// How many autotune configurations an epoch goes through.
const TUNINGS: u64 = 4;
const TRIES: u64 = 128;

/// Variants are too few to leave the rarer options to chance, so each in turn is redrawn until it has one.
/// Their number is a prime, so that every route meets them all.
const WANTED: [(Feature, Test); 11] = [
    (Feature::Causal, |_, options| options.causal),
    (Feature::LeftWindow, |_, options| options.window.left.is_some()),
    (Feature::Gqa, |frame, _| frame.shape.group() > 1),
    (Feature::Softcap, |_, options| options.softcap.is_some()),
    (Feature::Sinks, |_, options| options.extras.sinks),
    (Feature::Alibi, |_, options| options.extras.alibi),
    (Feature::Strided, |frame, _| !frame.storage[0].is_contiguous()),
    (Feature::ZeroWindow, |_, options| options.window.left == Some(0)),
    (Feature::ValueDim, |frame, _| frame.shape.value_dim != frame.shape.head_dim),
    (Feature::RightWindow, |_, options| options.window.right.is_some()),
    (Feature::Lse, |_, options| options.extras.lse),
];
type Test = fn(&Frame, &Options) -> bool;

/// The epoch of a case, how far into it the case is, and how long it is.
fn place(index: u64) -> (u64, u64, u64) {
    let shifted = index.saturating_add(HEAD_START.pow(2));
    let root = shifted.isqrt().min(LAST_ROOT);
    let (past, length) = (shifted - root * root, 2 * root + 1);
    (root - HEAD_START + past / length, past % length, length)
}

pub(super) fn epoch(index: u64) -> u64 {
    place(index).0
}

/// It slips now and then, so that no route or variant keeps meeting the same configurations.
pub(super) fn tuning(index: u64) -> u32 {
    let (epoch, into, length) = place(index);
    (TUNINGS * epoch + TUNINGS * into / length - epoch.isqrt()) as u32
}

pub(super) struct Variant {
    frame: Frame,
    options: Options,
    /// For what must be drawn again to fit each case's own shape.
    bytes: [u8; super::BYTES],
}

impl Variant {
    pub fn new(limits: &Limits, seed: u64, epoch: u64) -> Variant {
        let draw = |attempt: u64| {
            let number = epoch.wrapping_mul(TRIES).wrapping_add(attempt);
            let first = stream(seed, 7, number);
            let dice = &mut Dice::new(&first);
            let (mut frame, bytes) = (frame::draw(dice, limits), stream(seed, 8, number));
            let mut options = options::draw(dice, limits, &frame);
            redraw(&bytes, limits, &mut frame, &mut options);
            Variant { frame, options, bytes }
        };
        let (wanted, is_in) = WANTED[(epoch % WANTED.len() as u64) as usize];
        let tries = if wanted.is_offered_by(limits) { TRIES } else { 0 };
        (0..tries).map(draw).find(|variant| is_in(&variant.frame, &variant.options)).unwrap_or_else(|| draw(0))
    }

    pub fn frame_and_options(&self, dice: &mut Dice, limits: &Limits) -> (Frame, Options) {
        let mut frame = frame::draw(dice, &self.narrowed(limits));
        let mut options = options::draw(dice, limits, &frame);
        let can_be_positional = limits.mask || options::can_align(limits, &frame);
        for specialty in &limits.compiles_for {
            match specialty {
                Specialty::Scale => options.scale = self.options.scale,
                Specialty::Softcap => options.softcap = self.options.softcap,
                Specialty::Causal if can_be_positional => options.causal = self.options.causal,
                Specialty::Window if can_be_positional => options.window = self.options.window,
                _ => {}
            }
        }
        redraw(&self.bytes, limits, &mut frame, &mut options);
        (frame, options)
    }

    fn narrowed(&self, limits: &Limits) -> Limits {
        let (mut limits, shape) = (limits.clone(), self.frame.shape);
        for specialty in limits.compiles_for.clone() {
            match (specialty, self.frame.layout.kv) {
                (Specialty::Dtype, _) => limits.dtypes = vec![self.frame.dtype],
                (Specialty::HeadDim, _) => {
                    (limits.head_dims, limits.value_dims) =
                        (Sizes::of([shape.head_dim]), Some(Sizes::of([shape.value_dim])))
                }
                (Specialty::Heads, _) => {
                    (limits.q_heads, limits.groups) = (Sizes::of([shape.q_heads]), Sizes::of([shape.group()]))
                }
                (Specialty::Group, _) => limits.groups = Sizes::of([shape.group()]),
                (Specialty::PageSize, KvLayout::Paged(paging)) => {
                    limits.page_sizes = Some(Sizes::of([paging.page_size]))
                }
                _ => {}
            }
        }
        limits
    }
}

/// Strides and modifiers depend on the shape, so they are held by drawing them from the same bytes.
fn redraw(bytes: &[u8], limits: &Limits, frame: &mut Frame, options: &mut Options) {
    let (for_strides, for_modifiers) = bytes.split_at(bytes.len() / 2);
    if limits.compiles_for.contains(&Specialty::Strides) {
        let held = frame::storages(&mut Dice::new(for_strides), limits.strides, frame.shape);
        frame.storage = std::array::from_fn(|input| Storage { far: frame.storage[input].far, ..held[input] });
    }
    if limits.compiles_for.contains(&Specialty::Modifiers) {
        let knows_rows = options.native && options::can_align(limits, frame);
        options.extras = extras::choose(&mut Dice::new(for_modifiers), limits, frame, knows_rows);
    }
}
