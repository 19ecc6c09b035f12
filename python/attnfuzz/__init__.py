"""A differential fuzzer for attention kernels. This package calls back ends; the binary judges them."""

from typing import TYPE_CHECKING, Any

from attnfuzz.declare import NoHardware, Unavailable, Unsupported, backend, route

if TYPE_CHECKING:
    from attnfuzz.testing import assert_attention, fuzz

__all__ = ["NoHardware", "Unavailable", "Unsupported", "assert_attention", "backend", "fuzz", "route"]


def __getattr__(name: str) -> Any:
    # Every worker imports this package, and none should wait for what only test suites use.
    if name in ("assert_attention", "fuzz"):
        from attnfuzz import testing

        return getattr(testing, name)
    raise AttributeError(f"module 'attnfuzz' has no attribute {name!r}")
