"""FlashAttention 4, which the CuTe DSL compiles for each set of options."""

import importlib.metadata
from typing import Any

import torch
from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED, Window, refusing


def options(scale: float | None, causal: bool, window: Window, softcap: float | None, sinks: Any) -> dict[str, Any]:
    scoring = {"softmax_scale": scale, "softcap": softcap or 0.0, "learnable_sink": sinks}
    return scoring | {"causal": causal, "window_size": window or (None, None), "return_lse": True}


def dense(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool,
    window: Window,
    softcap: float | None,
    sinks: Any,
    scale: float | None = None,
) -> Any:
    with refusing("bytes of shared memory"):
        return flash_attn_func(q, k, v, **options(scale, causal, window, softcap, sinks))[:2]


def varlen(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    kv_end: Any,
    block_table: Any,
    causal: bool,
    window: Window,
    softcap: float | None,
    sinks: Any,
    scale: float | None = None,
) -> Any:
    lengths = {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    keys = {"cu_seqlens_k": cu_seqlens_k, "seqused_k": None if kv_end is None else kv_end.int()}
    with refusing("bytes of shared memory"):
        return flash_attn_varlen_func(
            q, k, v, page_table=block_table, **lengths, **keys, **options(scale, causal, window, softcap, sinks)
        )[:2]


LIMITS = FUSED | {"align": "bottom-right", "lse": "natural", "empty_lse": "-inf", "empty_rows": "zero"}
LIMITS |= {"head_dims": "8-256/8", "versions": {"flash-attn-4": importlib.metadata.version("flash-attn-4")}}
LIMITS |= {
    "compiles_for": ["dtype", "head_dim", "group", "page_size", "strides", "softcap", "causal", "window", "modifiers"]
}
PACKED: dict[str, Any] = {"kv_end": None, "block_table": None}

flash = {
    "dense": route(dense, **LIMITS),
    "packed": route(varlen, PACKED, **LIMITS),
    "cache": route(varlen, {"cu_seqlens_k": None, "block_table": None}, **LIMITS),
    "paged": route(varlen, {"cu_seqlens_k": None}, **LIMITS),
    "narrow-values": route(dense, **LIMITS | {"head_dims": [192], "value_dims": [128]}),
}
# It has no backward pass for sm_8x. That for sm_12x takes neither sinks nor a softcap.
if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0):
    PLAIN: dict[str, Any] = {"sinks": None, "softcap": None}
    BACKWARD = LIMITS | {"backward": True, "head_dims": "8-128/8"}
    flash["backward"] = route(dense, PLAIN, **BACKWARD)
    flash["packed-backward"] = route(varlen, PLAIN | PACKED, **BACKWARD)
