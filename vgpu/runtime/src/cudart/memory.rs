//! Memory that a host allocates and copies for itself.

use super::SUCCESS;
use crate::session::session;
use std::ffi::c_int;
use vgpu::{Error, Fault, FaultKind};

const OUT_OF_MEMORY: c_int = 2;
/// Every byte of it is NaN in each float format.
const POISON: u8 = 0xff;

#[unsafe(no_mangle)]
extern "C" fn cudaMalloc(address: &mut u64, length: usize) -> c_int {
    let mut bytes = Vec::new();
    if bytes.try_reserve_exact(length).is_err() {
        return OUT_OF_MEMORY;
    }
    bytes.resize(length, POISON);
    *address = session().device.memory.allocate(&format!("a buffer of {length} bytes"), bytes);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaFree(address: u64) -> c_int {
    session().device.memory.free(address);
    SUCCESS
}

/// Where the bytes at a device address are on the host. If they are not all there, that is the call's fault.
fn on_host(address: u64, length: usize) -> Option<*mut u8> {
    let mut session = session();
    let start = session.device.memory.bytes_at(address, length).map(<[u8]>::as_mut_ptr);
    let fault = |place| Fault {
        kind: FaultKind::OutOfBounds,
        message: format!("the host copies or sets {length} bytes {place}"),
        source: None,
    };
    start.map_err(|place| session.stop(Error::Fault(fault(place)))).ok()
}

/// # Safety
/// An address that `kind` says is the host's must be valid for `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn cudaMemcpy(to: *mut u8, from: *mut u8, length: usize, kind: c_int) -> c_int {
    // In a `cudaMemcpyKind`, the lower bit is set for a target on the device, and the upper for a source there.
    let place = |address: *mut u8, bit| if kind & bit == 0 { Some(address) } else { on_host(address as u64, length) };
    if !(0..4).contains(&kind) {
        session().stop(Error::Unsupported("copies that do not say which way they go".to_string()));
    } else if let (Some(to), Some(from), 1..) = (place(to, 1), place(from, 2), length) {
        // SAFETY: the device's bytes have been checked, and the host's are as the caller promises.
        unsafe { to.copy_from(from, length) };
    }
    SUCCESS
}

/// # Safety
/// As for `cudaMemcpy`.
#[unsafe(no_mangle)]
unsafe extern "C" fn cudaMemcpyAsync(to: *mut u8, from: *mut u8, length: usize, kind: c_int) -> c_int {
    // SAFETY: as the caller promises.
    unsafe { cudaMemcpy(to, from, length, kind) }
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemset(address: u64, byte: c_int, length: usize) -> c_int {
    if let Some(start) = on_host(address, length) {
        // SAFETY: those bytes have just been checked.
        unsafe { start.write_bytes(byte as u8, length) };
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemsetAsync(address: u64, byte: c_int, length: usize) -> c_int {
    cudaMemset(address, byte, length)
}
