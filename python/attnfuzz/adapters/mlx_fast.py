"""MLX's `fast.scaled_dot_product_attention`, on the CPU."""

from typing import Any

import mlx.core as mx
import numpy as np

from attnfuzz import route
from attnfuzz.adapters.numpy_masks import PLAIN_SOFTMAX, additive, broadcast

mx.set_default_device(mx.cpu)


def to_mlx(x: Any) -> Any:
    """Copies the memory under `x` and views it with the same strides, which `mx.array` would drop."""
    strides = [stride // x.itemsize for stride in x.strides]
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides))
    memory = np.lib.stride_tricks.as_strided(x.view(f"u{x.itemsize}"), [span], [x.itemsize])
    return mx.as_strided(mx.array(memory).view(getattr(mx, x.dtype.name)), x.shape, strides)


def attend(q: Any, k: Any, v: Any, d_out: Any = None, **options: Any) -> Any:
    def forward(*inputs: Any) -> Any:
        return mx.fast.scaled_dot_product_attention(*inputs, **options)

    inputs = [to_mlx(q), to_mlx(k), to_mlx(v)]
    outs, gradients = ([forward(*inputs)], []) if d_out is None else mx.vjp(forward, inputs, [to_mlx(d_out)])
    # MLX cannot hand bf16 to NumPy. The trip through f32 is exact.
    results = [
        np.array(x.astype(mx.float32)).astype(q.dtype) if x.dtype == mx.bfloat16 else np.array(x)
        for x in outs + gradients
    ]
    return results if gradients else results[0]


def native(q: Any, k: Any, v: Any, *, scale: float, causal: bool) -> Any:
    return attend(q, k, v, scale=scale, mask="causal" if causal else None)


def sliding(q: Any, k: Any, v: Any, *, scale: float, window: Any) -> Any:
    # The size counts the query's own position.
    return attend(q, k, v, scale=scale, mask="causal", window_size=window[0] + 1 if window else -1)


def bool_mask(q: Any, k: Any, v: Any, *, scale: float, mask: Any) -> Any:
    return attend(q, k, v, scale=scale, mask=mx.array(broadcast(mask)))


def additive_mask(q: Any, k: Any, v: Any, *, scale: float, mask: Any) -> Any:
    return attend(q, k, v, scale=scale, mask=to_mlx(additive(broadcast(mask), q.dtype)))


def with_sinks(q: Any, k: Any, v: Any, *, scale: float, causal: bool, sinks: Any, d_out: Any) -> Any:
    # It refuses sinks of a wider dtype than the output's.
    sinks = None if sinks is None else to_mlx(sinks.astype(q.dtype))
    return attend(q, k, v, d_out, scale=scale, mask="causal" if causal else None, sinks=sinks)


def biased(q: Any, k: Any, v: Any, *, scale: float, bias: Any, sinks: Any, d_out: Any) -> Any:
    sinks = None if sinks is None else to_mlx(sinks.astype(q.dtype))
    return attend(q, k, v, d_out, scale=scale, mask=None if bias is None else to_mlx(bias), sinks=sinks)


# The CPU has no fused kernel: scaled queries, scores and weights are all stored in the input dtype.
LIMITS: dict[str, Any] = {"arrays": "numpy", "gqa": True, "precision": "default"}

sdpa = {
    "native": route(native, align="bottom-right", **LIMITS),
    "window": route(sliding, align="bottom-right", always_causal=True, windows="left", **LIMITS),
    "bool-mask": route(bool_mask, **LIMITS),
    "additive-mask": route(additive_mask, **LIMITS | PLAIN_SOFTMAX),
    "sinks": route(with_sinks, align="bottom-right", **LIMITS),
    "bias": route(biased, **LIMITS | PLAIN_SOFTMAX),
}
