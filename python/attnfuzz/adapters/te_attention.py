"""TransformerEngine's `DotProductAttention`, forced onto one of its back ends at a time."""

import os
from typing import Any

import torch
import transformer_engine.pytorch

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED, Window, refusing, sides


def at_start_of_storage(x: Any) -> Any:
    """It reads the layout from storage offsets and refuses all but its own, and ours follow a canary."""
    if 0 in x.stride():
        return x.clone(memory_format=torch.contiguous_format)
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def masking(causal: bool, window: Window, corner: str, padding: bool) -> dict[str, Any]:
    left, right = sides(window)
    words = ["padding"] * padding + ["causal"] * causal + ["bottom_right"] * (causal and corner == "bottom-right")
    return {
        "attn_mask_type": "_".join(words) or "no_mask",
        "window_size": (left, 0 if causal else right),
        "bottom_right_diagonal": corner == "bottom-right",
    }


def attend(
    q: Any, k: Any, v: Any, kernel: str, scale: float | None, softcap: float | None, sinks: Any = None, **options: Any
) -> Any:
    # With the other two switched off it cannot fall back.
    for name in ("FLASH", "FUSED", "UNFUSED"):
        os.environ[f"NVTE_{name}_ATTN"] = "1" if name == kernel else "0"
    layer = transformer_engine.pytorch.DotProductAttention(
        num_attention_heads=q.shape[-2],
        kv_channels=(k.shape[-1], v.shape[-1]),
        num_gqa_groups=k.shape[-2],
        qkv_format="thd" if q.ndim == 3 else "bshd",
        # Self-attention would assume that queries and keys are padded alike.
        attention_type="cross",
        softmax_scale=scale,
        **({} if sinks is None else {"softmax_type": "learnable"}),
    )
    if sinks is not None:
        layer.softmax_offset.requires_grad_(False).copy_(sinks)
    # In training mode it refuses shapes that have no backward kernel.
    layer.train(q.requires_grad)
    # Older releases have no such keyword, and can still run the other cases.
    if softcap:
        options["softcap"] = softcap
    with refusing(
        "No dot product attention backend is available",
        "qkv memory layout is not supported",
        "unexpected keyword argument 'softcap'",
    ):
        out = layer(at_start_of_storage(q), at_start_of_storage(k), at_start_of_storage(v), **options)
    return out.unflatten(-1, (q.shape[-2], v.shape[-1]))


def dense(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool,
    window: Window,
    softcap: float | None,
    kernel: str,
    corner: str,
    scale: float | None = None,
) -> Any:
    return attend(q, k, v, kernel, scale, softcap, **masking(causal, window, corner, padding=False))


def padded(
    q: Any,
    k: Any,
    v: Any,
    *,
    kv_end: Any,
    causal: bool,
    window: Window,
    softcap: float | None,
    kernel: str,
    corner: str,
    scale: float | None = None,
) -> Any:
    # Its masks are true where hidden.
    hidden_keys = torch.arange(k.shape[1], device=k.device) >= kv_end.view(-1, 1, 1, 1)
    hidden = hidden_keys.new_zeros((q.shape[0], 1, 1, q.shape[1])), hidden_keys
    return attend(
        q, k, v, kernel, scale, softcap, attention_mask=hidden, **masking(causal, window, corner, padding=True)
    )


def running_total(lengths: Any) -> Any:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def packed(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    q_end: Any,
    kv_end: Any,
    causal: bool,
    window: Window,
    softcap: float | None,
    kernel: str,
    corner: str,
    scale: float | None = None,
) -> Any:
    starts = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_kv": cu_seqlens_k}
    if q_end is not None:
        # The offsets go by another name, and the usual ones count only the tokens in use.
        starts = {f"{name}_padded": offsets for name, offsets in starts.items()}
        starts |= {"cu_seqlens_q": running_total(q_end), "cu_seqlens_kv": running_total(kv_end)}
    longest = {"max_seqlen_q": max_seqlen_q, "max_seqlen_kv": max_seqlen_k}
    return attend(q, k, v, kernel, scale, softcap, **starts, **longest, **masking(causal, window, corner, padding=True))


def arbitrary(q: Any, k: Any, v: Any, *, mask: Any, softcap: float | None, scale: float | None = None) -> Any:
    return attend(
        q, k, v, "UNFUSED", scale, softcap, attn_mask_type="arbitrary", window_size=(-1, -1), attention_mask=~mask
    )


def modified(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool,
    window: Window,
    softcap: float | None,
    bias: Any,
    alibi_slopes: Any,
    sinks: Any,
    kernel: str,
    corner: str,
    scale: float | None = None,
) -> Any:
    """It takes a bias or ALiBi, not both."""
    kind = "post_scale_bias" if bias is not None else "alibi" if alibi_slopes is not None else "no_bias"
    options = {"core_attention_bias_type": kind, "core_attention_bias": bias, "alibi_slopes": alibi_slopes}
    return attend(q, k, v, kernel, scale, softcap, sinks, **options, **masking(causal, window, corner, padding=False))


def modifier_route(name: str, fixed: dict[str, Any], corner: str, **limits: Any) -> Any:
    others = {other: None for other in ("bias", "alibi_slopes", "sinks") if other != name}
    limits |= {"align": corner, "windows": "closed", "bias_broadcast": False, "backward": True}
    return route(modified, {**fixed, **others, "corner": corner}, **limits)


def every_route(
    fixed: dict[str, Any], top_left: dict[str, Any], bottom_right: dict[str, Any], **limits: Any
) -> dict[str, Any]:
    # Without causality, it takes a window with both sides or neither.
    limits |= {"windows": "closed"}
    corners = {"top-left": limits | top_left, "bottom-right": limits | {"align": "bottom-right", **bottom_right}}
    given = {dense: fixed, padded: fixed, packed: fixed | {"q_end": None, "kv_end": None}}
    routes = {
        f"{function.__name__}-{corner}": route(function, given[function] | {"corner": corner}, **corners[corner])
        for function in (dense, padded, packed)
        for corner in corners
    }
    for function, corner in ((dense, "bottom-right"), (padded, "top-left"), (packed, "bottom-right")):
        arguments = given[function] | {"corner": corner}
        routes[f"{function.__name__}-backward"] = route(function, arguments, backward=True, **corners[corner])
    return routes


SIZES = {"head_dims": "8-256/8", "value_dims": "8-256/8"}

# It has FlashAttention align to the top left only where the lengths are equal.
flash = {
    **every_route({"kernel": "FLASH"}, {}, {}, **FUSED | SIZES),
    # Only FlashAttention 2 has ALiBi, and it needs one head size.
    "alibi": modifier_route("alibi_slopes", {"kernel": "FLASH"}, "bottom-right", head_dims="8-256/8", **FUSED),
}

# cuDNN has no softcap, and no bottom-right diagonal where there are more queries than keys.
ON_CUDNN = {"kernel": "FUSED", "softcap": None}
CUDNN = FUSED | SIZES | {"reuse_shape": 16, "reuse_options": 16}
fused = {
    **every_route(ON_CUDNN, {"align": "top-left"}, {"lengths": "q-at-most-kv"}, **CUDNN),
    "gaps": route(
        packed, ON_CUDNN | {"corner": "top-left"}, align="top-left", windows="closed", graph_padding=True, **CUDNN
    ),
    "bias": modifier_route("bias", ON_CUDNN | {"window": None}, "top-left", **CUDNN),
    # It hands ALiBi to cuDNN as a bias in the input dtype, which is more rounding than "f32-scores" allows.
    "alibi": modifier_route(
        "alibi_slopes", ON_CUDNN | {"window": None}, "top-left", **CUDNN | {"precision": "default"}
    ),
    "sinks": modifier_route("sinks", ON_CUDNN, "bottom-right", lengths="q-at-most-kv", **CUDNN),
}

EAGER = FUSED | {"dtypes": ["f32", "f16", "bf16"], "strides": "rows", "precision": "default"}
unfused = {
    **every_route({"kernel": "UNFUSED"}, {"align": "top-left"}, {}, **EAGER),
    "arbitrary": route(arbitrary, **EAGER),
    "bias": modifier_route("bias", {"kernel": "UNFUSED"}, "top-left", empty_rows="any", **EAGER),
    "alibi": modifier_route("alibi_slopes", {"kernel": "UNFUSED"}, "bottom-right", **EAGER),
    "sinks": modifier_route("sinks", {"kernel": "UNFUSED"}, "bottom-right", **EAGER),
}
