//! Vector instructions, chosen at run time so that one binary runs everywhere.

/// Evaluates `work` compiled for the widest vectors that this CPU has. That reaches only code
/// that is inlined into it, so mark what it calls `#[inline(always)]`.
macro_rules! vectorised {
    ($work:expr) => {
        pulp::Arch::new().dispatch($crate::simd::called_once(
            #[inline(always)]
            || $work,
        ))
    };
}
pub(crate) use vectorised;

/// A closure that could be called twice is reached through a shim, which is not inlined and gets no wider vectors.
#[inline(always)]
pub(crate) fn called_once<T, F: FnOnce() -> T>(work: F) -> F {
    work
}

/// The width of this CPU's widest vectors: 512 with AVX-512, 256 with AVX2, and otherwise 128.
pub(crate) fn vector_bits() -> u32 {
    match pulp::Arch::new() {
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V4(_) => 512,
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V3(_) => 256,
        _ => 128,
    }
}
