//! What a host may ask about the card.

use super::{INVALID_VALUE, NO_DEVICE, SUCCESS};
use crate::session::session;
use libloading::os::unix::Library;
use std::ffi::c_int;

/// The numbers are those of `cudaDeviceAttr`.
fn attribute(number: c_int) -> Option<u32> {
    let arch = session().device.arch;
    Some(match number {
        1 => 1024,
        8 => 48 << 10,
        10 => 32,
        12 | 82 => 64 << 10,
        16 => arch.multiprocessors(),
        75 => arch.number() / 10,
        76 => arch.number() % 10,
        81 => arch.shared_per_multiprocessor(),
        // Cooperative launches.
        95 => 1,
        97 => arch.shared_per_block(),
        // Virtual memory management.
        102 => 0,
        111 => arch.shared_per_multiprocessor() - arch.shared_per_block(),
        _ => return None,
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaDeviceGetAttribute(value: &mut u32, number: c_int) -> c_int {
    let Some(known) = attribute(number) else {
        session().stop(vgpu::Error::Unsupported(format!("the device attribute number {number}")));
        return INVALID_VALUE;
    };
    *value = known;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut u32, number: c_int) -> c_int {
    cudaDeviceGetAttribute(value, number)
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaGetDevice(device: &mut c_int) -> c_int {
    *device = 0;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut c_int) -> c_int {
    cudaGetDevice(device)
}

/// PyTorch must find none, or its own operators would try to use it.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceCount(count: &mut c_int) -> c_int {
    // SAFETY: with this flag nothing is loaded, so nothing runs.
    let has_torch = unsafe { Library::open(Some("libc10.so"), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok();
    *count = c_int::from(!has_torch);
    if has_torch { NO_DEVICE } else { SUCCESS }
}

/// Fills a `cudaDeviceProp`. `moved` are the offsets of the fields that CUDA 13 has elsewhere than CUDA 12: the
/// multiprocessors, their shared memory, and a block's most.
fn describe(properties: &mut [u8], moved: [usize; 3]) -> c_int {
    const NAME: &[u8] = b"attnfuzz virtual GPU";
    properties.fill(0);
    properties[..NAME.len()].copy_from_slice(NAME);
    properties[288..296].copy_from_slice(&(40u64 << 30).to_le_bytes());
    let fields = [(296, 8), (304, 12), (308, 10), (320, 1), (360, 75), (364, 76)];
    for (offset, number) in fields.into_iter().chain(moved.into_iter().zip([16, 81, 97])) {
        properties[offset..][..4].copy_from_slice(&attribute(number).unwrap_or(0).to_le_bytes());
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties_v2(properties: &mut [u8; 1032]) -> c_int {
    describe(properties, [388, 640, 696])
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties(properties: &mut [u8; 1008]) -> c_int {
    describe(properties, [384, 624, 672])
}

/// Registers are not counted, since PTX does not say how many a kernel needs. Two blocks is what attention kernels reach.
#[unsafe(no_mangle)]
pub extern "C" fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    blocks: &mut c_int,
    _kernel: usize,
    _threads: c_int,
    shared: usize,
) -> c_int {
    let room = session().device.arch.shared_per_multiprocessor() as usize;
    *blocks = (room / shared.saturating_add(1024)).min(2) as c_int;
    SUCCESS
}
