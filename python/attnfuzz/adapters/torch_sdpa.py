"""PyTorch's `scaled_dot_product_attention`, forced onto one kernel at a time."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuzz import Unsupported, route
from attnfuzz.adapters.gpu import EITHER_INFINITY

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


def biased(q: Any, k: Any, v: Any, *, bias: Any, kernel: str, scale: float | None = None) -> Any:
    return sdpa(q, k, v, kernel, attn_mask=bias, scale=scale)


def with_lse(q: Any, k: Any, v: Any, *, causal: bool, op: str, scale: float | None = None) -> Any:
    """Only the operators behind the function return the log-sum-exp. Context parallelism calls them for it."""
    options = {} if "flash" in op else {"attn_bias": None, "compute_log_sumexp": True}
    out, lse, *_ = getattr(torch.ops.aten, f"_scaled_dot_product_{op}")(
        q, k, v, is_causal=causal, scale=scale, **options
    )
    # cuDNN's has a fourth axis, and the efficient kernel's is padded.
    return out, lse.flatten(2)[..., : q.shape[2]]


def lse_route(op: str, limits: dict[str, Any]) -> Any:
    return route(with_lse, lse="natural", **limits | {"fixed": {"op": op}})


def every_route(kernel: str, **limits: Any) -> dict[str, Any]:
    limits = {"fixed": {"kernel": kernel}, "empty_rows": "zero", **limits}
    return {
        "native": route(native, align="top-left", **limits),
        "bool-mask": route(bool_mask, **limits),
        "additive-mask": route(additive_mask, **limits),
        # PyTorch warns that this bias gives NaN where there are more queries than keys.
        "lower-right": route(lower_right, align="bottom-right", always_causal=True, lengths="q-at-most-kv", **limits),
        "backward": route(native, align="top-left", backward=True, **limits),
        "mask-backward": route(bool_mask, backward=True, **limits),
        # The CUDA kernels refuse a bias whose dtype is not Q's.
        "bias": route(biased, backward=True, bias_dtypes="input" if "device" in limits else "any", **limits),
    }


math = every_route("MATH", gqa=True, precision="f32-throughout")

CPU_FLASH: dict[str, Any] = {"gqa": True, "same_value_dim": True, "strides": "rows", "precision": "f32-scores"}
cpu_flash = {
    **every_route("FLASH_ATTENTION", **CPU_FLASH),
    "lse": lse_route("flash_attention_for_cpu", CPU_FLASH | {"align": "top-left"}),
}

CUDA: dict[str, Any] = {"device": "cuda", "dtypes": HALF, "gqa": True, "strides": "aligned", "precision": "f32-scores"}
# PyTorch asks only for a last stride of 1. A misaligned address costs the worker, so one route alone risks it.
UNALIGNED = {"strides": "rows"}

FLASH = CUDA | {"fixed": {"kernel": "FLASH_ATTENTION"}, "head_dims": "1-256"}
flash = {
    # It refuses masks, and `is_causal` unless the lengths are equal.
    "native": route(native, **FLASH),
    "lower-right": route(lower_right, align="bottom-right", always_causal=True, lengths="q-at-most-kv", **FLASH),
    "unaligned": route(native, **FLASH | UNALIGNED),
    "backward": route(native, backward=True, **FLASH),
    # It is the function that pads the head size, and the operator's diagonal is the bottom-right one.
    "lse": lse_route("flash_attention", FLASH | EITHER_INFINITY | {"head_dims": "8-256/8", "align": "bottom-right"}),
}

EFFICIENT = CUDA | {"head_dims": "8-/8", "value_dims": "8-/8"}
# An f32 product is the sum of three TF32 ones, which is a few bits short of what "f32-scores" asks.
EFFICIENT_F32 = CUDA | {"dtypes": ["f32"], "head_dims": "4-/4", "value_dims": "4-/4", "precision": "tf32"}
efficient = {
    **every_route("EFFICIENT_ATTENTION", **EFFICIENT),
    **{f"f32-{name}": each for name, each in every_route("EFFICIENT_ATTENTION", **EFFICIENT_F32).items()},
    "lse": lse_route("efficient_attention", EFFICIENT | {"align": "top-left", "gqa": False}),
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
    "backward": route(native, align="top-left", backward=True, **CUDNN),
    "bias": route(biased, backward=True, **CUDNN),
    # The function takes larger heads only on some GPUs, and the operator does not check.
    "lse": lse_route("cudnn_attention", CUDNN | {"align": "top-left", "head_dims": "8-128/8", "value_dims": "8-128/8"}),
}
