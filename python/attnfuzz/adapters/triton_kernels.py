"""What the adapters for Triton kernels share."""

import contextlib
from collections.abc import Iterator
from typing import Any

from triton.runtime.errors import OutOfResources

from attnfuzz import Unsupported

# For f32 operands, `tl.dot` uses TF32.
TF32: dict[str, Any] = {"dtypes": ["f32"], "precision": "tf32"}


@contextlib.contextmanager
def fitting() -> Iterator[None]:
    """Skips the case if its tiles need more than this GPU has."""
    try:
        yield
    except OutOfResources as error:
        raise Unsupported(f"the kernel needs more {error.name} than the GPU has") from error
