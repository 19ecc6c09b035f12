//! Global memory: the live allocations, and where each one's bytes are.
//!
//! A kernel never sees a host address. Each allocation stands alone in the middle of its own 2^40 addresses, so a
//! stray pointer cannot land in a neighbour, and its distance from the tensor that it came from is exact.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::DerefMut;

const SLOT_BITS: u32 = 40;
/// The slots below this are the null page and the windows onto the other state spaces.
const FIRST_SLOT: usize = 16;
/// A slot is used again only after this many others were freed, so that a stale pointer is seen to be stale.
const QUARANTINE: usize = 1024;

/// The upper halves of the generic addresses of the other state spaces.
pub(crate) const SHARED_WINDOW: u32 = (slot_start(1) >> 32) as u32;
pub(crate) const LOCAL_WINDOW: u32 = (slot_start(2) >> 32) as u32;
pub(crate) const PARAM_WINDOW: u32 = (slot_start(3) >> 32) as u32;

const fn slot_start(slot: usize) -> u64 {
    (slot as u64) << SLOT_BITS | 1 << (SLOT_BITS - 1)
}

fn slot_of(address: u64) -> usize {
    ((address >> SLOT_BITS) as usize).wrapping_sub(FIRST_SLOT)
}

/// Bytes that a kernel may read and write.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    pub start: *mut u8,
    pub length: usize,
}

impl Region {
    pub const EMPTY: Region = Region { start: std::ptr::null_mut(), length: 0 };

    pub fn of(bytes: &mut [u8]) -> Region {
        Region { start: bytes.as_mut_ptr(), length: bytes.len() }
    }
}

struct Allocation {
    name: String,
    /// Empty once it is freed.
    region: Region,
    is_live: bool,
    /// It keeps the region alive, unless the region is borrowed.
    _owner: Option<Box<dyn Send>>,
}

#[derive(Default)]
pub struct Memory {
    slots: Vec<Allocation>,
    freed: VecDeque<usize>,
}

// SAFETY: each region is owned here, or was lent by a caller of `borrow` for use from any thread.
unsafe impl Send for Memory {}

impl Memory {
    /// Takes over a buffer, and gives its address on the device. Faults call it by `name`.
    pub fn allocate(&mut self, name: &str, buffer: impl DerefMut<Target = [u8]> + Send + 'static) -> u64 {
        let mut owner = Box::new(buffer);
        self.insert(name, Region::of(&mut owner), Some(owner))
    }

    /// Like [`Memory::allocate`], for memory that someone else owns.
    ///
    /// # Safety
    /// The bytes must stay valid until [`Memory::free`], and nothing else may use them during a launch.
    pub unsafe fn borrow(&mut self, name: &str, start: *mut u8, length: usize) -> u64 {
        self.insert(name, Region { start, length }, None)
    }

    fn insert(&mut self, name: &str, region: Region, _owner: Option<Box<dyn Send>>) -> u64 {
        let allocation = Allocation { name: name.to_string(), region, is_live: true, _owner };
        let reused = if self.freed.len() > QUARANTINE { self.freed.pop_front() } else { None };
        match reused {
            Some(slot) => self.slots[slot] = allocation,
            None => self.slots.push(allocation),
        }
        slot_start(FIRST_SLOT + reused.unwrap_or(self.slots.len() - 1))
    }

    fn live(&mut self, address: u64) -> Option<&mut Allocation> {
        self.slots.get_mut(slot_of(address)).filter(|allocation| allocation.is_live)
    }

    pub fn free(&mut self, address: u64) {
        if let Some(allocation) = self.live(address) {
            (allocation.region, allocation.is_live, allocation._owner) = (Region::EMPTY, false, None);
            self.freed.push_back(slot_of(address));
        }
    }

    pub fn rename(&mut self, address: u64, name: &str) {
        if let Some(allocation) = self.live(address) {
            name.clone_into(&mut allocation.name);
        }
    }

    /// The whole of the allocation that an address belongs to.
    pub fn contents(&self, address: u64) -> Option<&[u8]> {
        let Region { start, length } = self.slots.get(slot_of(address)).filter(|slot| slot.is_live)?.region;
        // SAFETY: a live region is valid, and a launch needs `&mut self`, so nothing writes while this is held.
        Some(if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } })
    }

    /// `length` bytes from an address on, for the host to copy. The error says where they lie if they are not all there.
    pub fn bytes_at(&mut self, address: u64, length: usize) -> Result<&mut [u8], String> {
        let offset = address.wrapping_sub(slot_start((address >> SLOT_BITS) as usize)) as usize;
        let region = self.live(address).map(|allocation| allocation.region);
        match region.filter(|region| offset.checked_add(length).is_some_and(|end| end <= region.length)) {
            _ if length == 0 => Ok(&mut []),
            // SAFETY: these bytes are inside a live region, and nothing else uses it while `self` is borrowed.
            Some(region) => Ok(unsafe { std::slice::from_raw_parts_mut(region.start.add(offset), length) }),
            None => Err(self.describe(address, length)),
        }
    }

    pub(crate) fn allocations(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.slots.len()).filter_map(|slot| self.contents(slot_start(FIRST_SLOT + slot)))
    }

    /// The byte at a device address.
    pub(crate) fn byte(&self, address: u64) -> Option<u8> {
        let offset = address.checked_sub(slot_start((address >> SLOT_BITS) as usize))?;
        self.contents(address)?.get(offset as usize).copied()
    }

    /// The device address of a byte on the host, if it lies in a live allocation.
    pub fn address_of(&self, host: *const u8) -> Option<u64> {
        self.slots.iter().enumerate().find_map(|(slot, Allocation { region, .. })| {
            let offset = host.addr().wrapping_sub(region.start.addr());
            (offset < region.length).then(|| slot_start(FIRST_SLOT + slot) + offset as u64)
        })
    }

    /// The valid bytes among the 2^32 addresses that have this upper half. They start at the first of them.
    #[inline(always)]
    pub(crate) fn window(&self, high: u32) -> Region {
        let address = u64::from(high) << 32;
        let Some(Allocation { region, .. }) = self.slots.get(slot_of(address)) else { return Region::EMPTY };
        let offset = address.wrapping_sub(slot_start((address >> SLOT_BITS) as usize)) as usize;
        if offset >= region.length {
            return Region::EMPTY;
        }
        Region { start: region.start.wrapping_add(offset), length: (region.length - offset).min(1 << 32) }
    }

    /// Says where an access of `size` bytes lies, relative to the nearest allocation.
    pub(crate) fn describe(&self, address: u64, size: usize) -> String {
        if let Some(own) = self.slots.get(slot_of(address)) {
            let offset = address.wrapping_sub(slot_start((address >> SLOT_BITS) as usize)) as i64;
            let freed = || format!("in {}, which has been freed", own.name);
            return if own.is_live { describe(offset, size, own.region.length, &own.name) } else { freed() };
        }
        let distance = |slot: usize| address.wrapping_sub(slot_start(FIRST_SLOT + slot)) as i64;
        let live = self.slots.iter().enumerate().filter(|(_, allocation)| allocation.is_live);
        let below_window = i64::from(address as u32) - (1 << 32);
        match live.min_by_key(|(slot, _)| distance(*slot).unsigned_abs()) {
            // A generic address that has fallen out of the bottom of its window.
            _ if (address >> 32) as u32 == SHARED_WINDOW - 1 => describe(below_window, size, 0, "shared memory"),
            _ if (address >> 32) as u32 == LOCAL_WINDOW - 1 => describe(below_window, size, 0, "local memory"),
            _ if (address as i64).unsigned_abs() < 1 << 32 => {
                format!("at offset {} from a null pointer", address as i64)
            }
            Some((slot, nearest)) => describe(distance(slot), size, nearest.region.length, &nearest.name),
            None => "while nothing is allocated".to_string(),
        }
    }

    /// Makes `self` a table of the same addresses as `other`, with zeroed bytes of its own for those that are new.
    pub(crate) fn mirror(&mut self, other: &Memory) -> std::io::Result<()> {
        for (slot, theirs) in other.slots.iter().enumerate() {
            if self.slots.get(slot).is_none_or(|ours| theirs.is_live && ours.region.length != theirs.region.length) {
                // Untouched pages cost nothing, which matters for a tensor whose strides span gigabytes.
                let mut map = memmap2::MmapOptions::new().len(theirs.region.length).no_reserve_swap().map_anon()?;
                let region = Region::of(&mut map);
                let ours = Allocation { name: String::new(), region, is_live: true, _owner: Some(Box::new(map)) };
                match self.slots.get_mut(slot) {
                    Some(stale) => *stale = ours,
                    None => self.slots.push(ours),
                }
            }
        }
        Ok(())
    }
}

/// Says where `size` bytes at `offset` lie, relative to something of `length` bytes.
pub(crate) fn describe(offset: i64, size: usize, length: usize, name: &str) -> String {
    let past = i128::from(offset) + size as i128 - length as i128;
    if offset < 0 {
        format!("starting {} bytes before the start of {name}", offset.unsigned_abs())
    } else if past > 0 {
        format!("reaching {past} bytes past the end of {name}")
    } else {
        format!("at a misaligned address, byte {offset} of {name}")
    }
}
