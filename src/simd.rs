//! Vector instructions, chosen at run time so that one binary runs everywhere.

/// Runs `work` compiled for the widest vectors that this CPU has. That reaches only code
/// that is inlined into it, so mark the closure and what it calls `#[inline(always)]`.
#[inline(always)]
pub(crate) fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}
