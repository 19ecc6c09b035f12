"""PyTorch's `scaled_dot_product_attention`, forced onto one kernel at a time."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuzz import Unsupported, route

HALF = ["f16", "bf16"]


def sdpa(q: Any, k: Any, v: Any, kernel: str, **options: Any) -> Any:
    grouped = q.shape[1] != k.shape[1]
    try:
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=grouped, **options)
    except RuntimeError as error:
        # What a CUDA kernel takes depends on the GPU and on the versions of PyTorch and cuDNN.
        if q.is_cuda and "No available kernel" in str(error):
            raise Unsupported(f"PyTorch declines {kernel} for these inputs") from error
        raise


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

CUDA: dict[str, Any] = {"device": "cuda", "dtypes": HALF, "gqa": True, "strides": "aligned", "precision": "f32-scores"}
# PyTorch asks only for a last stride of 1. A misaligned address costs the worker, so one route alone risks it.
UNALIGNED = {"strides": "rows"}

FLASH = CUDA | {"fixed": {"kernel": "FLASH_ATTENTION"}, "head_dims": "1-256"}
flash = {
    # It refuses masks, and `is_causal` unless the lengths are equal.
    "native": route(native, **FLASH),
    "lower-right": route(lower_right, align="bottom-right", always_causal=True, lengths="q-at-most-kv", **FLASH),
    "unaligned": route(native, **FLASH | UNALIGNED),
}

EFFICIENT = CUDA | {"head_dims": "8-/8", "value_dims": "8-/8"}
# An f32 product is the sum of three TF32 ones, which is a few bits short of what "f32-scores" asks.
EFFICIENT_F32 = CUDA | {"dtypes": ["f32"], "head_dims": "4-/4", "value_dims": "4-/4", "precision": "tf32"}
efficient = {
    **every_route("EFFICIENT_ATTENTION", **EFFICIENT),
    **{f"f32-{name}": each for name, each in every_route("EFFICIENT_ATTENTION", **EFFICIENT_F32).items()},
}

CUDNN = CUDA | {
    "fixed": {"kernel": "CUDNN_ATTENTION"},
    "head_dims": "8-256/8",
    "value_dims": "8-256/8",
    "kv_lens": "2-",
    "reuse_shape": 16,
}
# There is no lower-right route, because PyTorch would turn that bias into a dense mask.
cudnn = {
    "native": route(native, align="top-left", **CUDNN),
    "bool-mask": route(bool_mask, **CUDNN),
    "additive-mask": route(additive_mask, **CUDNN),
    "unaligned": route(native, align="top-left", **CUDNN | UNALIGNED),
}
