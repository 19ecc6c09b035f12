"""What the adapters for GPU libraries share."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from attnfuzz import NoHardware, Unsupported

Window = tuple[int | None, int | None] | None

# Fused kernels load 16 bytes at a time, and keep their scores in f32.
# FlashAttention gives a row that sees no key a log-sum-exp of +inf, and its successors and copies differ on the sign.
EITHER_INFINITY: dict[str, Any] = {"empty_lse": "any"}
FUSED: dict[str, Any] = {
    "device": "cuda",
    "dtypes": ["f16", "bf16"],
    "gqa": True,
    "layout": "bshd",
    "strides": "aligned",
    "precision": "f32-scores",
}


def sides(window: Window) -> tuple[int, int]:
    """The window in FlashAttention's spelling, where -1 is an open side."""
    left, right = window or (None, None)
    return -1 if left is None else left, -1 if right is None else right


def scoring(scale: float | None, causal: bool, window: Window, softcap: float | None) -> dict[str, Any]:
    """The keywords that every function of FlashAttention 2 and 3 takes."""
    return {"softmax_scale": scale, "causal": causal, "window_size": sides(window), "softcap": softcap or 0.0}


def widened(block_table: Any) -> Any:
    """Pads each row to a multiple of 16 pages. vLLM pads it too, and its kernels read it in whole tiles.

    Triton would also compile again for a width that is not such a multiple.
    """
    return torch.nn.functional.pad(block_table, (0, -block_table.shape[1] % 16))


@contextlib.contextmanager
def refusing(*messages: str) -> Iterator[None]:
    """Skips the case if the library raises one of these messages. Any other error stays a finding."""
    try:
        yield
    except Exception as error:
        for message in messages:
            if message in str(error):
                raise Unsupported(message) from error
        raise


def require_hopper() -> None:
    # With no GPU at all, the worker says so itself.
    if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9:
        raise NoHardware(f"it needs a Hopper GPU, not {torch.cuda.get_device_name()}")
