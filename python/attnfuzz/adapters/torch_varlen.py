"""The FlashAttention inside PyTorch, through the entry points that take windows, packed sequences and pages."""

import inspect
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import varlen as library

from attnfuzz import Unsupported, route
from attnfuzz.adapters.gpu import EITHER_INFINITY, FUSED, Window, sides


def dense(q: Any, k: Any, v: Any, *, causal: bool, window: Window, scale: float | None = None) -> Any:
    left, right = sides(window)
    return torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        None,
        None,
        q.shape[1],
        k.shape[1],
        dropout_p=0.0,
        is_causal=causal,
        return_debug_mask=False,
        scale=scale,
        window_size_left=left,
        window_size_right=right,
    )[:2]


def forced(
    q: Any, k: Any, v: Any, lengths: tuple[Any, ...], causal: bool, window: Window, out: Any = None, **options: Any
) -> Any:
    left, right = sides(window)
    options |= {"enable_gqa": q.shape[-2] != k.shape[-2] or None, "window_size": (left, 0 if causal else right)}
    options = {name: value for name, value in options.items() if value is not None}
    function: Any = getattr(library, name := "varlen_attn" if out is None else "varlen_attn_out", None)
    if lacking := sorted(options.keys() - inspect.signature(function).parameters.keys()) if function else [name]:
        raise Unsupported(f"this PyTorch has no `{lacking[0]}`")
    tensors = (q, k, v) if out is None else (out, q, k, v)
    # Left to itself, it prefers cuDNN.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return function(*tensors, *lengths, return_aux=library.AuxRequest(lse=True), **options)


def varlen(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    causal: bool,
    window: Window,
    splits: int | None,
    scale: float | None = None,
) -> Any:
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return forced(q, k, v, lengths, causal, window, scale=scale, num_splits=splits)


def kv_cache(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    max_seqlen_q: int,
    kv_end: Any,
    causal: bool,
    window: Window,
    scale: float | None = None,
) -> Any:
    batch, slots = k.shape[:2]
    starts = slots * torch.arange(batch + 1, dtype=torch.int32, device=k.device)
    lengths = (cu_seqlens_q, starts, max_seqlen_q, slots)
    return forced(q, k.flatten(0, 1), v.flatten(0, 1), lengths, causal, window, scale=scale, seqused_k=kv_end.int())


def paged(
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
    out: Any,
    splits: int | None,
    causal: bool,
    window: Window,
    scale: float | None = None,
) -> Any:
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    cache = {"seqused_k": kv_end.int(), "block_table": block_table}
    return forced(q, k, v, lengths, causal, window, out, scale=scale, num_splits=splits, **cache)


LIMITS = FUSED | EITHER_INFINITY | {"align": "bottom-right", "head_dims": "8-256/8", "lse": "natural"}
VARLEN = LIMITS | {"scales": "positive"}
PAGED = VARLEN | {"page_sizes": "256-/256"}
# With one split, "bitwise identical outputs are guaranteed for a given sequence".
INVARIANT = {"deterministic": True, "batch_invariant": True}

flash = {
    "dense": route(dense, **LIMITS),
    "varlen": route(varlen, {"splits": None}, **VARLEN),
    "varlen-unsplit": route(varlen, {"splits": 1}, **VARLEN | INVARIANT),
    "kv-cache": route(kv_cache, **VARLEN),
    "paged": route(paged, {"out": None, "splits": None}, **PAGED),
    "paged-unsplit": route(paged, {"splits": 1}, **PAGED | INVARIANT),
    "backward": route(dense, backward=True, **LIMITS),
    "varlen-backward": route(varlen, {"splits": None}, backward=True, **VARLEN),
}
