"""What the adapters for Triton kernels share."""

import contextlib
from collections.abc import Iterator

from triton.runtime.errors import OutOfResources

from attnfuzz import Unsupported


@contextlib.contextmanager
def fitting() -> Iterator[None]:
    """Skips the case if its tiles need more than this GPU has."""
    try:
        yield
    except OutOfResources as error:
        raise Unsupported(f"the kernel needs more {error.name} than the GPU has") from error
