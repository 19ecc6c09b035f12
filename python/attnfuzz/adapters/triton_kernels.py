"""What the adapters for Triton kernels share."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from attnfuzz import Unsupported

# For f32 operands, `tl.dot` uses TF32.
TF32: dict[str, Any] = {"dtypes": ["f32"], "precision": "tf32"}


def fp8(*dtypes: str) -> list[str]:
    """Those that Triton has on this GPU: e4m3 needs sm_89."""
    return [dtype for dtype in dtypes if dtype != "e4m3" or torch.cuda.get_device_capability() >= (8, 9)]


@contextlib.contextmanager
def fitting() -> Iterator[None]:
    """Skips the case if its tiles need more than this GPU has."""
    try:
        yield
    except OutOfResources as error:
        raise Unsupported(f"the kernel needs more {error.name} than the GPU has") from error
