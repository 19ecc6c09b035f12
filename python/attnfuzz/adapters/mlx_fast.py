"""MLX's `fast.scaled_dot_product_attention`, on the CPU."""

from typing import Any

import mlx.core as mx
import numpy as np

from attnfuzz import route
from attnfuzz.adapters.numpy_masks import additive, broadcast

mx.set_default_device(mx.cpu)


def to_mlx(x: Any) -> Any:
    """Copies the memory under `x` and views it with the same strides, which `mx.array` would drop."""
    strides = [stride // x.itemsize for stride in x.strides]
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides))
    memory = np.lib.stride_tricks.as_strided(x.view(f"u{x.itemsize}"), [span], [x.itemsize])
    return mx.as_strided(mx.array(memory).view(getattr(mx, x.dtype.name)), x.shape, strides)


def attend(q: Any, k: Any, v: Any, **options: Any) -> Any:
    out = mx.fast.scaled_dot_product_attention(to_mlx(q), to_mlx(k), to_mlx(v), **options)
    # MLX cannot hand bf16 to NumPy. The trip through f32 is exact.
    return np.array(out.astype(mx.float32)).astype(q.dtype) if out.dtype == mx.bfloat16 else np.array(out)


def native(q: Any, k: Any, v: Any, *, scale: float, causal: bool) -> Any:
    return attend(q, k, v, scale=scale, mask="causal" if causal else None)


def sliding(q: Any, k: Any, v: Any, *, scale: float, window: Any) -> Any:
    # The size counts the query's own position.
    return attend(q, k, v, scale=scale, mask="causal", window_size=window[0] + 1 if window else -1)


def bool_mask(q: Any, k: Any, v: Any, *, scale: float, mask: Any) -> Any:
    return attend(q, k, v, scale=scale, mask=mx.array(broadcast(mask)))


def additive_mask(q: Any, k: Any, v: Any, *, scale: float, mask: Any) -> Any:
    return attend(q, k, v, scale=scale, mask=to_mlx(additive(broadcast(mask), q.dtype)))


# The CPU has no fused kernel: scaled queries, scores and weights are all stored in the input dtype.
LIMITS: dict[str, Any] = {"arrays": "numpy", "gqa": True, "precision": "default"}

sdpa = {
    "native": route(native, align="bottom-right", **LIMITS),
    "window": route(sliding, align="bottom-right", always_causal=True, windows="left", **LIMITS),
    "bool-mask": route(bool_mask, **LIMITS),
    "additive-mask": route(additive_mask, **LIMITS),
}
