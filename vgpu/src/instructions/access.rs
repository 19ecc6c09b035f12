//! Turns the addresses of a warp into checked places in the host's memory. Every access goes through here.
#![allow(unsafe_code)]

use super::lanewise::{compute_by_lane, lanewise};
use crate::compile::{Address, Decoder};
use crate::lanes::{ALL, LANES, Mask, Row, Value, each, first, lanes_where, row};
use crate::memory::{self, LOCAL_WINDOW, PARAM_WINDOW, Region, SHARED_WINDOW};
use crate::ptx::{Space, Type};
use crate::run::{Context, Stop};
use crate::{Error, FaultKind, Result, Simd};

/// What an instruction does with its address operand.
#[derive(Clone, Copy)]
pub(super) struct Access {
    space: Space,
    offset: i64,
    pub size: u32,
    alignment: u32,
    /// "reads" or "writes".
    verb: &'static str,
}

/// Lanes whose addresses lie in one region, and have passed the checks.
pub(super) struct Places<'a> {
    start: *mut u8,
    /// Those of `lanes` are valid for `size` bytes.
    offsets: &'a Row,
    size: usize,
    pub lanes: Mask,
    pub is_global: bool,
    /// Every lane is known to have the same address.
    pub is_uniform: bool,
}

/// What a check finds, beside the offsets.
#[derive(Clone, Copy)]
struct Found {
    start: *mut u8,
    lanes: Mask,
    is_global: bool,
    is_uniform: bool,
}

impl Access {
    /// `size` is a power of two, and is also the alignment.
    pub fn new(address: &Address, size: usize, verb: &'static str) -> Access {
        Access { space: address.space, offset: address.offset, size: size as u32, alignment: size as u32, verb }
    }

    /// Checks the first of `lanes`, and all the others whose addresses are in the same region.
    /// `rows` are the two halves of the address. Most warps need only one call.
    ///
    /// The caller lends `offsets`, since moving a row in and out of a result costs more than the check.
    #[inline(always)]
    pub fn check<'a>(
        &self,
        simd: Simd,
        context: &mut Context,
        rows: &[u16],
        lanes: Mask,
        offsets: &'a mut Row,
    ) -> Result<Places<'a>, Stop> {
        let (base, offset) = (context.row(rows[0]), self.offset as u32);
        *offsets = row!(|lane| base[lane].wrapping_add(offset));
        let Found { start, lanes, is_global, is_uniform } = match self.check_usual(simd, context, rows, lanes) {
            Some(found) => found,
            None => self.check_any(context, rows, lanes, offsets)?,
        };
        Ok(Places { start, offsets, size: self.size as usize, lanes, is_global, is_uniform })
    }

    /// Passes a warp whose addresses are all valid, in the first 2 GiB of one region. No offset carries there.
    #[inline(always)]
    fn check_usual(&self, simd: Simd, context: &Context, rows: &[u16], lanes: Mask) -> Option<Found> {
        const SIGN: u32 = 1 << 31;
        let (base, offset) = (context.row(rows[0]), i32::try_from(self.offset).ok()? as u32);
        let (region, is_global) = match self.space {
            Space::Shared => (context.shared, false),
            Space::Local | Space::Param => return None,
            _ => {
                let highs = context.row(rows[1]);
                let high = highs[first(lanes)];
                if !simd.is_zero(&row!(|lane| highs[lane] ^ high), lanes) {
                    return None;
                }
                let is_shared = self.space == Space::Generic && high == SHARED_WINDOW;
                (if is_shared { context.shared } else { context.memory.window(high) }, !is_shared)
            }
        };
        let last = region.length.checked_sub(self.size as usize)?.min(SIGN as usize - 1) as u32;
        let flaws = |base: u32| {
            let at = base.wrapping_add(offset);
            (base | at | last.wrapping_sub(at)) & SIGN | at & (self.alignment - 1)
        };
        let leading = base[first(lanes)];
        let is_uniform = simd.is_zero(&row!(|lane| base[lane] ^ leading), lanes);
        let is_valid =
            if is_uniform { flaws(leading) == 0 } else { simd.is_zero(&row!(|lane| flaws(base[lane])), lanes) };
        is_valid.then_some(Found { start: region.start, lanes, is_global, is_uniform })
    }

    #[inline(never)]
    fn check_any(&self, context: &mut Context, rows: &[u16], lanes: Mask, offsets: &mut Row) -> Result<Found, Stop> {
        let simd = Simd::PORTABLE;
        let [offset_low, offset_high] = self.offset.words();
        let low = *offsets;
        let (space, high, lanes) = match self.space {
            // These spaces have 32-bit addresses, even in a 64-bit register.
            Space::Shared | Space::Local | Space::Param => (self.space, 0, lanes),
            _ => {
                let base_high = context.row(rows[1]);
                let highs = row!(|lane| base_high[lane].wrapping_add(u32::from(low[lane] < offset_low)));
                let leading = highs[first(lanes)];
                let high = leading.wrapping_add(offset_high);
                let space = if self.space == Space::Generic { space_of(high) } else { Space::Global };
                (space, high, lanes & lanes_where!(simd, |lane| highs[lane] == leading))
            }
        };
        let region = match space {
            Space::Shared => context.shared,
            Space::Local => Region { length: context.local.length / LANES, ..context.local },
            Space::Param => context.parameters,
            _ => context.memory.window(high),
        };
        let wrong = match region.length.checked_sub(self.size as usize) {
            Some(last) => {
                lanes_where!(simd, |lane| (low[lane] > last as u32) | (low[lane] & (self.alignment - 1) != 0))
            }
            None => lanes,
        };
        if wrong & lanes != 0 {
            return Err(self.fail(context, space, [low[first(wrong & lanes)], high], region.length));
        }
        // Each lane has a frame of its own.
        let frame = if space == Space::Local { region.length as u32 } else { 0 };
        *offsets = row!(|lane| low[lane].wrapping_add(lane as u32 * frame));
        Ok(Found { start: region.start, lanes, is_global: space == Space::Global, is_uniform: false })
    }

    #[cold]
    fn fail(&self, context: &mut Context, space: Space, [low, high]: [u32; 2], length: usize) -> Stop {
        let size = self.size as usize;
        let within = |name: &str| memory::describe((low as i32).into(), size, length, name);
        let place = match space {
            Space::Shared => within("shared memory"),
            Space::Local => within("local memory"),
            Space::Param => within("its arguments"),
            _ => context.memory.describe(u64::from_words(low, high), size),
        };
        let unit = if size == 1 { "byte" } else { "bytes" };
        context.fail(Error::fault(FaultKind::OutOfBounds, format!("{} {size} {unit} {place}", self.verb)))
    }
}

/// Integers and arrays of them, for which any bits are a value.
pub(super) trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl<T: Plain, const COUNT: usize> Plain for [T; COUNT] {}

/// A `Places` is used within the step that made it, while the context that it came from is borrowed.
impl Places<'_> {
    #[inline(always)]
    fn at<T>(&self, lane: usize) -> *mut T {
        assert!(size_of::<T>() <= self.size && self.lanes >> lane & 1 == 1);
        self.start.wrapping_add(self.offsets[lane] as usize).cast()
    }

    #[inline(always)]
    pub fn read<T: Plain>(&self, lane: usize) -> T {
        // SAFETY: `check` found these bytes to be inside a live region.
        unsafe { self.at::<T>(lane).read_unaligned() }
    }

    #[inline(always)]
    pub fn write<T: Plain>(&self, lane: usize, value: T) {
        // SAFETY: `check` found these bytes to be inside a live region, which nothing else uses during a launch.
        unsafe { self.at::<T>(lane).write_unaligned(value) }
    }

    /// All the bytes that were checked for a lane.
    pub fn bytes(&mut self, lane: usize) -> &mut [u8] {
        // SAFETY: as for `write`. The slice borrows `self`, so there is only one at a time.
        unsafe { std::slice::from_raw_parts_mut(self.at::<()>(lane).cast(), self.size) }
    }

    /// Whether the lanes' values follow one another in memory, with nothing between.
    #[inline(always)]
    fn is_consecutive<T>(&self, simd: Simd) -> bool {
        let (leading, size) = (self.offsets[first(self.lanes)], size_of::<T>() as u32);
        self.lanes == ALL
            && self.offsets[LANES - 1].checked_sub(leading) == Some(31 * size)
            && simd.is_zero(&row!(|lane| self.offsets[lane] ^ leading.wrapping_add(lane as u32 * size)), ALL)
    }

    /// Gives `take` every lane's value, if they can be read in one piece, and says whether they could.
    #[inline(always)]
    pub fn read_consecutive<T: Plain>(&self, simd: Simd, take: impl FnOnce(&[T; LANES])) -> bool {
        let is_consecutive = self.is_consecutive::<T>(simd);
        if is_consecutive {
            // SAFETY: these are the bytes of all the lanes, each of which was checked.
            take(&unsafe { self.at::<T>(0).cast::<[T; LANES]>().read_unaligned() });
        }
        is_consecutive
    }

    /// Calls `visit` with each lane and its value.
    #[inline(always)]
    pub fn read_each<T: Plain>(&self, mut visit: impl FnMut(usize, T)) {
        if self.lanes == ALL {
            for lane in 0..LANES {
                visit(lane, self.read(lane));
            }
        } else {
            for lane in each(self.lanes) {
                visit(lane, self.read(lane));
            }
        }
    }

    /// Where two lanes have one address, the later one's value stays.
    #[inline(always)]
    pub fn write_all<T: Plain>(&self, simd: Simd, values: &[T; LANES]) {
        if self.is_consecutive::<T>(simd) {
            // SAFETY: these are the bytes of all the lanes, each of which was checked.
            unsafe { self.at::<T>(0).cast::<[T; LANES]>().write_unaligned(*values) }
        } else if self.lanes == ALL {
            for (lane, value) in values.iter().enumerate() {
                self.write(lane, *value);
            }
        } else {
            for lane in each(self.lanes) {
                self.write(lane, values[lane]);
            }
        }
    }
}

#[inline(always)]
fn space_of(high: u32) -> Space {
    match high {
        SHARED_WINDOW => Space::Shared,
        LOCAL_WINDOW => Space::Local,
        PARAM_WINDOW => Space::Param,
        _ => Space::Global,
    }
}

/// `cvta` and `isspacep`. A generic address is one in a state space, plus the start of that space's window.
pub(super) fn convert_address(d: &mut Decoder) -> Result<()> {
    let (space, is_inverse) = (d.space(), d.has("to"));
    let window = match space {
        Space::Shared => SHARED_WINDOW,
        Space::Local => LOCAL_WINDOW,
        Space::Param => PARAM_WINDOW,
        Space::Global | Space::Const => 0,
        Space::Generic | Space::Register => return Err(d.lacking()),
    };
    if d.opcode == "isspacep" {
        d.require(space != Space::Const)?;
        return compute_by_lane(d, Type::Pred, &[Type::B64], move |[a, ..]| {
            (space_of((a >> 32) as u32) == space).into()
        });
    }
    let ty = d.ty()?;
    d.require(ty == Type::Unsigned(64))?;
    if window != 0 {
        let change = if is_inverse { window.wrapping_neg() } else { window };
        return d.compute(
            ty,
            &[ty],
            lanewise!(d.simd(), |a: [u32; 2]| -> [u32; 2] { [a[0], a[1].wrapping_add(change)] }),
        );
    }
    let [result, source] = d.exactly()?;
    let inputs = d.input(source, ty)?;
    d.output(result, ty)?.into_iter().zip(inputs).for_each(|(to, from)| d.copy(to, from));
    Ok(())
}

/// Takes the suffixes about caches, which change no result. Says whether a cache policy follows the operands.
pub(super) fn take_cache_hints(d: &mut Decoder) -> bool {
    d.one_of(&["ca", "cg", "cs", "lu", "cv", "wb", "wt"]);
    d.has("nc");
    d.one_of(&["L2::64B", "L2::128B", "L2::256B"]);
    while d.take(|suffix| (suffix.contains("::evict_") || suffix == "L1::no_allocate").then_some(())).is_some() {}
    d.has("L2::cache_hint")
}

/// Takes the suffixes about when other threads see an access: here, at once. Says whether there were any.
pub(super) fn take_ordering(d: &mut Decoder) -> bool {
    d.has("weak");
    d.one_of(&["cta", "gpu", "sys", "gl"]);
    d.one_of(&["volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]).is_some()
}

/// Instructions that only guide the caches, or order accesses.
pub(super) fn hint(d: &mut Decoder) -> Result<()> {
    let opcode = d.opcode;
    match opcode {
        "fence" if d.has("proxy") => {
            let is_async = d.has("async");
            d.space();
            d.require(is_async)?;
        }
        "membar" | "fence" => drop(take_ordering(d)),
        "prefetch" => {
            take_cache_hints(d);
            d.space();
            d.one_of(&["L1", "L2"]);
        }
        _ => {
            take_cache_hints(d);
            d.has("fractional");
            let (ty, zero) = (d.ty()?, d.literal(0));
            let policy = d.operands.first().ok_or_else(|| d.lacking())?;
            d.output(policy, ty)?.into_iter().for_each(|to| d.copy(to, zero));
        }
    }
    Ok(())
}
