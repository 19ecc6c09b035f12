//! Stands in for the part of PyTorch's stable C interface that concerns the GPU.
//!
//! An extension then takes CPU tensors for CUDA ones, and gets their addresses on the virtual GPU.

use crate::session::session;
use libloading::os::unix::Library;
use std::ffi::{CStr, c_char, c_void};
use std::sync::{LazyLock, Mutex, PoisonError};

type Status = i32;
const SUCCESS: Status = 0;
const FAILURE: Status = 1;
/// An `AtenTensorHandle`.
type Tensor = usize;

/// The tensors that the extension has made for itself in this call, each with its address on the device
/// unless Python now sees to freeing that. Holding them keeps their memory alive.
static BORROWED: Mutex<Vec<(Tensor, Option<u64>)>> = Mutex::new(Vec::new());

/// One of PyTorch's own functions.
///
/// # Safety
/// `F` must be its type.
unsafe fn real<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: PyTorch has loaded this library already, so nothing new runs.
    static TORCH: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new("libtorch_cpu.so") }.ok());
    // SAFETY: as the caller promises.
    unsafe { TORCH.as_ref()?.get::<F>(name) }.ok().map(|symbol| *symbol)
}

/// # Safety
/// `tensor` must be a live handle, and the function must take one and write a `T`.
unsafe fn property<T: Default>(name: &CStr, tensor: Tensor) -> Option<T> {
    let mut value = T::default();
    // SAFETY: as the caller promises.
    let status = unsafe { real::<unsafe extern "C" fn(Tensor, &mut T) -> Status>(name)?(tensor, &mut value) };
    (status == SUCCESS).then_some(value)
}

/// # Safety
/// `tensor` must be a live handle.
unsafe fn device_address(tensor: Tensor) -> Option<u64> {
    // SAFETY: these are the types in PyTorch's `shim.h`. A storage lives as long as the new handle to its tensor does.
    unsafe {
        let data: *mut u8 = property(c"aoti_torch_get_data_ptr", tensor)?;
        if data.is_null() {
            return Some(0);
        }
        let element_size = real::<unsafe extern "C" fn(i32) -> usize>(c"aoti_torch_dtype_element_size")?;
        let element = element_size(property(c"aoti_torch_get_dtype", tensor)?);
        let offset = element * property::<i64>(c"aoti_torch_get_storage_offset", tensor)? as usize;
        let storage = data.wrapping_sub(offset);
        let known = session().device.memory.address_of(storage);
        if let Some(address) = known {
            return Some(address + offset as u64);
        }
        let length = property::<i64>(c"aoti_torch_get_storage_size", tensor)? as usize;
        let handle = property(c"aoti_torch_new_tensor_handle", tensor)?;
        let address = session().device.memory.borrow(&describe(tensor)?, storage, length);
        BORROWED.lock().unwrap_or_else(PoisonError::into_inner).push((handle, Some(address)));
        Some(address + offset as u64)
    }
}

/// # Safety
/// `tensor` must be a live handle.
unsafe fn describe(tensor: Tensor) -> Option<String> {
    // SAFETY: these are the types in PyTorch's `shim.h`, and there is a size for each axis.
    let shape = unsafe {
        let sizes: *const i64 = property(c"aoti_torch_get_sizes", tensor)?;
        (0..property::<i64>(c"aoti_torch_get_dim", tensor)? as usize)
            .map(|axis| sizes.add(axis).read())
            .collect::<Vec<_>>()
    };
    Some(format!("a tensor of shape {shape:?}"))
}

/// Leaves an allocation for Python to free. Says whether it was one of the extension's.
pub fn hand_over(address: u64) -> bool {
    let mut borrowed = BORROWED.lock().unwrap_or_else(PoisonError::into_inner);
    borrowed.iter_mut().any(|(_, own)| own.take_if(|own| *own == address).is_some())
}

/// It must not be called with the session held: dropping a tensor may run Python code that frees an allocation.
pub fn release_tensors() {
    let borrowed = std::mem::take(&mut *BORROWED.lock().unwrap_or_else(PoisonError::into_inner));
    for (handle, address) in borrowed {
        address.into_iter().for_each(|address| session().device.memory.free(address));
        // SAFETY: this is its type in PyTorch's `shim.h`, and the handle is ours.
        unsafe {
            real::<unsafe extern "C" fn(Tensor) -> Status>(c"aoti_torch_delete_tensor_object")
                .map(|delete| delete(handle))
        };
    }
}

macro_rules! data_pointers {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(tensor: Tensor, address: &mut u64) -> Status {
            // SAFETY: the extension passes a live handle.
            unsafe { device_address(tensor) }.map(|found| *address = found).map_or(FAILURE, |()| SUCCESS)
        }
    )*};
}
data_pointers!(aoti_torch_get_data_ptr torch_get_const_data_ptr torch_get_mutable_data_ptr);

/// The extension's CUDA operators are registered for CPU tensors.
#[unsafe(no_mangle)]
unsafe extern "C" fn aoti_torch_library_init_impl(
    namespace: *const c_char,
    key: *const c_char,
    file: *const c_char,
    line: u32,
    library: *mut c_void,
) -> Status {
    type Init = unsafe extern "C" fn(*const c_char, *const c_char, *const c_char, u32, *mut c_void) -> Status;
    // SAFETY: this is its type in PyTorch's `shim.h`, and the arguments are the extension's own.
    unsafe {
        let key = if CStr::from_ptr(key) == c"CUDA" { c"CPU".as_ptr() } else { key };
        real::<Init>(c"aoti_torch_library_init_impl").map_or(FAILURE, |init| init(namespace, key, file, line, library))
    }
}

/// The number of the CPU's device type.
#[unsafe(no_mangle)]
extern "C" fn aoti_torch_device_type_cuda() -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn aoti_torch_create_device_guard(_index: i32, guard: &mut usize) -> Status {
    *guard = 0;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn aoti_torch_delete_device_guard() -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn aoti_torch_get_current_cuda_stream(_index: i32, stream: &mut usize) -> Status {
    *stream = 0;
    SUCCESS
}

/// The real one would start CUDA to look for a failed assertion. A null message means no error.
#[unsafe(no_mangle)]
extern "C" fn torch_c10_cuda_check_msg(
    error: i32,
    _file: usize,
    _function: usize,
    _line: u32,
    _: bool,
    message: &mut usize,
) -> Status {
    *message = 0;
    if error == 0 { SUCCESS } else { FAILURE }
}
