//! Whether this machine has an NVIDIA GPU that can be used.
#![allow(unsafe_code)]

use libloading::Library;
use std::ffi::c_int;
use std::sync::LazyLock;

const SUCCESS: c_int = 0;
/// The toolkit's stand-in for the driver, which build machines have.
const STUB_LIBRARY: c_int = 34;
const NO_DEVICE: c_int = 100;

#[derive(Debug, PartialEq, Eq)]
pub enum Presence {
    Absent,
    Usable,
    /// Completes "there is a GPU, but ...".
    Unusable(String),
}

pub fn presence() -> &'static Presence {
    static PRESENCE: LazyLock<Presence> = LazyLock::new(|| {
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        if visible.as_ref().is_some_and(|visible| ["", "-1"].contains(&visible.trim())) {
            return Presence::Absent;
        }
        match start_driver() {
            Some(SUCCESS) => Presence::Usable,
            None | Some(STUB_LIBRARY | NO_DEVICE) if !has_device_file() => Presence::Absent,
            None | Some(STUB_LIBRARY) => Presence::Unusable("its driver's library, libcuda.so.1, is missing".into()),
            Some(NO_DEVICE) => Presence::Unusable(match visible {
                Some(visible) => format!("CUDA finds none with CUDA_VISIBLE_DEVICES={visible}"),
                None => "CUDA finds none".to_string(),
            }),
            Some(error) => Presence::Unusable(format!("its driver does not start (CUDA error {error})")),
        }
    });
    &PRESENCE
}

/// How many GPUs CUDA lets us use.
pub fn gpu_count() -> usize {
    let count = || cudarc::driver::CudaContext::device_count().map_or(0, |count| count as usize);
    if *presence() == Presence::Usable { count() } else { 0 }
}

/// What `cuInit` says; `None` if there is no driver. cudarc would panic on that.
fn start_driver() -> Option<c_int> {
    // SAFETY: this is NVIDIA's driver, and that is the function's type. It stays loaded, since it has started threads.
    unsafe {
        let driver = Box::leak(Box::new(Library::new("libcuda.so.1").ok()?));
        Some(driver.get::<unsafe extern "C" fn(u32) -> c_int>("cuInit").ok()?(0))
    }
}

/// The system makes `/dev/nvidiaN` for each card that we may use.
fn has_device_file() -> bool {
    let mut names = std::fs::read_dir("/dev").into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.any(|name| name.to_string_lossy().strip_prefix("nvidia").is_some_and(|n| n.parse::<u32>().is_ok()))
}
