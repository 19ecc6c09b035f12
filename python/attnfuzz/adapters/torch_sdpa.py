"""PyTorch's `scaled_dot_product_attention`, forced onto one kernel at a time."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuzz import route

HALF = ["f16", "bf16"]


def sdpa(q: Any, k: Any, v: Any, kernel: str, **options: Any) -> Any:
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def broadcast(mask: Any) -> Any:
    """Drops each axis along which the mask repeats, as callers do."""
    for axis in (0, 2):
        if bool((mask == mask.narrow(axis, 0, 1)).all()):
            mask = mask.narrow(axis, 0, 1)
    return mask


def native(q: Any, k: Any, v: Any, *, causal: bool, kernel: str, scale: float | None = None) -> Any:
    return sdpa(q, k, v, kernel, is_causal=causal, scale=scale)


def lower_right(q: Any, k: Any, v: Any, *, kernel: str, scale: float | None = None) -> Any:
    # This import takes seconds, which the other routes need not wait for.
    from torch.nn.attention.bias import causal_lower_right

    return sdpa(q, k, v, kernel, attn_mask=causal_lower_right(q.shape[2], k.shape[2]), scale=scale)


def bool_mask(q: Any, k: Any, v: Any, *, mask: Any, kernel: str, scale: float | None = None) -> Any:
    return sdpa(q, k, v, kernel, attn_mask=broadcast(mask), scale=scale)


def additive_mask(q: Any, k: Any, v: Any, *, mask: Any, kernel: str, scale: float | None = None) -> Any:
    mask = broadcast(mask)
    bias = torch.zeros(mask.shape, dtype=q.dtype, device=q.device).masked_fill(~mask, -torch.inf)
    return sdpa(q, k, v, kernel, attn_mask=bias, scale=scale)


def every_route(kernel: str, **limits: Any) -> dict[str, Any]:
    limits = {"fixed": {"kernel": kernel}, "empty_rows": "zero", **limits}
    return {
        "native": route(native, align="top-left", **limits),
        "bool-mask": route(bool_mask, **limits),
        "additive-mask": route(additive_mask, **limits),
        # PyTorch warns that this bias gives NaN where there are more queries than keys.
        "lower-right": route(lower_right, align="bottom-right", always_causal=True, lengths="q-at-most-kv", **limits),
    }


math = every_route("MATH", gqa=True, precision="f32-throughout")
cpu_flash = every_route("FLASH_ATTENTION", gqa=True, same_value_dim=True, strides="rows", precision="f32-scores")
