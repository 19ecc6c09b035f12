"""A differential fuzzer for attention kernels. This package calls back ends; the binary judges them."""

import importlib
from typing import TYPE_CHECKING, Any

from attnfuzz.declare import NoHardware, Unavailable, Unsupported, backend, route

if TYPE_CHECKING:
    from attnfuzz.comparing import compare
    from attnfuzz.testing import assert_attention, fuzz
    from attnfuzz.watching.calls import watch

__all__ = [
    "NoHardware",
    "Unavailable",
    "Unsupported",
    "assert_attention",
    "backend",
    "compare",
    "fuzz",
    "route",
    "watch",
]

# Every worker imports this package, and none should wait for what only a user's own process needs.
_LAZY = {"assert_attention": "testing", "fuzz": "testing", "compare": "comparing", "watch": "watching.calls"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(f"attnfuzz.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'attnfuzz' has no attribute {name!r}")
