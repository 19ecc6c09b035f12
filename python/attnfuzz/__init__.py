"""A differential fuzzer for attention kernels. This package calls back ends; the binary judges them."""

from attnfuzz.declare import Unavailable, Unsupported, backend, route

__all__ = ["Unavailable", "Unsupported", "backend", "route"]
