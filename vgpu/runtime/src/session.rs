//! The process's one session.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use vgpu::{Arch, Launch, Session};

/// It can be read while a launch holds the session.
pub static IS_BUSY: AtomicBool = AtomicBool::new(false);

pub fn session() -> MutexGuard<'static, Session> {
    static SESSION: LazyLock<Mutex<Session>> = LazyLock::new(|| Mutex::new(Session::new(Arch::default())));
    SESSION.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `argument` gives each parameter's bytes, from its position and size. Says whether all is still well.
pub fn launch<'a>(kernel: usize, launch: Launch, argument: impl Fn(usize, usize) -> &'a [u8]) -> bool {
    let mut session = session();
    let sizes = session.parameter_sizes(kernel).into_iter().enumerate();
    let arguments: Vec<&[u8]> = sizes.map(|(index, size)| argument(index, size)).collect();
    IS_BUSY.store(true, Ordering::Relaxed);
    let is_well = session.launch(kernel, launch, &arguments);
    IS_BUSY.store(false, Ordering::Relaxed);
    is_well
}
