//! The functions that `python/attnfuzz/virtual/runtime.py` calls through ctypes.

use crate::session::{IS_BUSY, launch, session};
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::Ordering;
use vgpu::{Launch, Module};

/// # Safety
/// `text` must end in a NUL.
pub unsafe fn text_at(text: *const c_char) -> String {
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Says whether there is such an architecture.
#[unsafe(no_mangle)]
extern "C" fn vgpu_set_arch(number: u32) -> bool {
    number.to_string().parse().map(|arch| session().device.arch = arch).is_ok()
}

/// # Safety
/// The bytes must stay valid until `vgpu_free`.
#[unsafe(no_mangle)]
unsafe extern "C" fn vgpu_borrow(name: *const c_char, start: *mut u8, length: usize) -> u64 {
    let memory = &mut session().device.memory;
    // An extension may have made this tensor. It then keeps its address, and now outlives the call.
    let known = memory.address_of(start).filter(|&address| crate::torch::hand_over(address));
    // SAFETY: as the caller promises. Python does not touch a tensor while it waits for a launch.
    known.unwrap_or_else(|| unsafe { memory.borrow(&text_at(name), start, length) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn vgpu_rename(address: u64, name: *const c_char) {
    // SAFETY: ctypes passes bytes with a NUL after them.
    session().device.memory.rename(address, &unsafe { text_at(name) });
}

#[unsafe(no_mangle)]
extern "C" fn vgpu_free(address: u64) {
    session().device.memory.free(address);
}

/// Gives the kernel's number.
#[unsafe(no_mangle)]
unsafe extern "C" fn vgpu_load(ptx: *const c_char, name: *const c_char) -> usize {
    // SAFETY: ctypes passes bytes with a NUL after them.
    let (ptx, name) = unsafe { (text_at(ptx), text_at(name)) };
    let kernel = Module::parse(ptx.into()).and_then(|module| module.kernel(&name));
    session().add(kernel)
}

/// `slots` holds the grid, the block's width and the shared bytes, and then each argument, in 8 bytes apiece.
/// Slots past the kernel's last parameter are ignored. Says whether all is still well.
///
/// # Safety
/// There must be `count` slots.
#[unsafe(no_mangle)]
unsafe extern "C" fn vgpu_launch(kernel: usize, slots: *const [u8; 8], count: usize) -> bool {
    // SAFETY: as the caller promises.
    let Some((sizes, values)) = unsafe { std::slice::from_raw_parts(slots, count) }.split_first_chunk() else {
        return false;
    };
    let [x, y, z, threads, shared] = sizes.map(|slot| u32::try_from(u64::from_le_bytes(slot)).unwrap_or(u32::MAX));
    let value = |index: usize, size: usize| values.get(index).and_then(|slot| slot.get(..size)).unwrap_or_default();
    launch(kernel, Launch::new([x, y, z], [threads, 1, 1], shared), value)
}

#[unsafe(no_mangle)]
extern "C" fn vgpu_is_busy() -> bool {
    IS_BUSY.load(Ordering::Relaxed)
}

#[unsafe(no_mangle)]
extern "C" fn vgpu_begin_call(schedule: u32, budget: u64, traces: bool) {
    session().begin_call(schedule, budget, traces);
}

/// Gives the call's report as JSON, which lasts until this thread next asks. `traced` is an address, or 0.
#[unsafe(no_mangle)]
extern "C" fn vgpu_end_call(traced: u64) -> *const c_char {
    thread_local!(static JSON: RefCell<CString> = RefCell::default());
    let report = session().end_call(Some(traced).filter(|&address| address != 0));
    crate::torch::release_tensors();
    JSON.with_borrow_mut(|json| {
        *json = CString::new(serde_json::to_vec(&report).unwrap_or_default()).unwrap_or_default();
        json.as_ptr()
    })
}
