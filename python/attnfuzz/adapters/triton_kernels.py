"""What the adapters for Triton kernels share."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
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


def widened(block_table: Any) -> Any:
    """Pads each row to a multiple of 16 pages, since Triton compiles again for a stride that is not one.

    vLLM's kernels read the table in whole tiles, and count on `get_block_table_width` to pad it to 128 tokens.
    """
    return torch.nn.functional.pad(block_table, (0, -block_table.shape[1] % 16))
