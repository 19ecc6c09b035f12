"""`jax.nn.dot_product_attention`, forced onto XLA or cuDNN."""

from typing import Any

import jax

from attnfuzz import route

# Lengths and masks are traced, so they can change without a compilation.
jitted = jax.jit(
    jax.nn.dot_product_attention,
    static_argnames=["scale", "is_causal", "local_window_size", "implementation", "return_residual"],
)


def native(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool,
    window: tuple[int, int | None] | None,
    kv_end: Any,
    implementation: str,
    jit: bool,
    scale: float | None = None,
) -> Any:
    return (jitted if jit else jax.nn.dot_product_attention)(
        q,
        k,
        v,
        scale=scale,
        is_causal=causal,
        # JAX has no open side. One comes only with a causal case, where it is the same as 0.
        local_window_size=window and (window[0], window[1] or 0),
        key_value_seq_lengths=kv_end,
        implementation=implementation,
    )


def bool_mask(q: Any, k: Any, v: Any, *, mask: Any, implementation: str, scale: float | None = None) -> Any:
    return jitted(q, k, v, mask=mask, scale=scale, implementation=implementation)


def biased(q: Any, k: Any, v: Any, *, causal: bool, bias: Any, implementation: str, scale: float | None = None) -> Any:
    out, lse = jitted(q, k, v, bias, scale=scale, is_causal=causal, implementation=implementation, return_residual=True)
    return out, lse.swapaxes(1, 2)


BIASED: dict[str, Any] = {"align": "top-left", "lse": "natural", "backward": True}
LIMITS: dict[str, Any] = {
    "arrays": "jax",
    "layout": "bshd",
    "gqa": True,
    "same_value_dim": True,
    "precision": "f32-scores",
    "reuse_shape": 64,
    "reuse_options": 32,
}


def xla_route(backward: bool = False, **fixed: Any) -> Any:
    limits = {"align": "top-left", "windows": "closed", "backward": backward, **LIMITS}
    return route(native, {"implementation": "xla", **fixed}, **limits)


xla = {
    "native": xla_route(jit=True, kv_end=None),
    "lengths": xla_route(jit=True),
    "mask": route(bool_mask, {"implementation": "xla"}, **LIMITS),
    # XLA fuses nothing here, so the roundings differ.
    "op-by-op": xla_route(jit=False),
    "backward": xla_route(backward=True, jit=True),
    "op-by-op-backward": xla_route(backward=True, jit=False),
    "bias": route(biased, {"implementation": "xla"}, bias_dtypes="any", **BIASED, **LIMITS),
}


def cudnn_route(function: Any, fixed: dict[str, Any], **limits: Any) -> Any:
    limits = {"device": "cuda", "dtypes": ["f16", "bf16"], "head_dims": "8-256/8", **LIMITS, **limits}
    return route(function, {"implementation": "cudnn", **fixed}, **limits)


# With cuDNN, JAX refuses a window that reaches to the right.
SLIDING: dict[str, Any] = {"align": "top-left", "always_causal": True, "windows": "left"}
# In training it refuses odd lengths.
EVEN = {"length_multiple": 2}
cudnn = {
    "native": cudnn_route(native, {"jit": True, "window": None, "kv_end": None}, align="top-left"),
    "lengths": cudnn_route(native, {"jit": True, "window": None}, align="top-left"),
    "window": cudnn_route(native, {"jit": True, "causal": True, "kv_end": None}, **SLIDING),
    "window-lengths": cudnn_route(native, {"jit": True, "causal": True}, **SLIDING),
    "mask": cudnn_route(bool_mask, {}),
    "backward": cudnn_route(native, {"jit": True, "window": None}, align="top-left", backward=True, **EVEN),
    "window-backward": cudnn_route(
        native, {"jit": True, "causal": True, "kv_end": None}, backward=True, **SLIDING | EVEN
    ),
    # It refuses a bias that repeats along the queries or keys.
    "bias": cudnn_route(biased, {}, bias_broadcast=False, **BIASED | EVEN),
}
