"""FlashAttention 3, from the `hopper` folder of the flash-attention repository."""

from typing import Any

import flash_attn_interface

from attnfuzz import route
from attnfuzz.adapters.gpu import EITHER_INFINITY, FUSED, Window, require_hopper, scoring

require_hopper()


def dense(
    q: Any, k: Any, v: Any, *, causal: bool, window: Window, softcap: float | None, scale: float | None = None
) -> Any:
    return flash_attn_interface.flash_attn_func(q, k, v, **scoring(scale, causal, window, softcap))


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
    softcap: float | None,
    scale: float | None = None,
) -> Any:
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_interface.flash_attn_varlen_func(q, k, v, *lengths, **scoring(scale, causal, window, softcap))


def kv_cache(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    max_seqlen_q: int | None,
    kv_start: Any,
    kv_end: Any,
    block_table: Any,
    splits: int,
    causal: bool,
    window: Window,
    softcap: float | None,
    scale: float | None = None,
) -> Any:
    # This is the one function that returns the log-sum-exp in the same way in every release.
    return flash_attn_interface.flash_attn_with_kvcache(
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        cache_seqlens=kv_end.int(),
        cache_leftpad=None if kv_start is None else kv_start.int(),
        page_table=block_table,
        num_splits=splits,
        return_softmax_lse=True,
        **scoring(scale, causal, window, softcap),
    )[:2]


LIMITS = FUSED | {"align": "bottom-right", "head_dims": "8-256/8", "empty_rows": "zero"}
CACHE = LIMITS | EITHER_INFINITY | {"lse": "natural"}
DENSE_QUERIES = {"cu_seqlens_q": None, "max_seqlen_q": None}

flash = {
    "dense": route(dense, **LIMITS),
    # The two families of shapes in which V's head size may differ from Q's.
    "narrow-values": route(dense, **LIMITS | {"head_dims": "136-192/8", "value_dims": "104-128/8"}),
    "wide-values": route(dense, **LIMITS | {"head_dims": "8-64/8", "value_dims": "8-512/8"}),
    "varlen": route(varlen, **LIMITS),
    # With 0 splits the library chooses, and seldom splits a short cache.
    "kv-cache": route(kv_cache, {**DENSE_QUERIES, "block_table": None, "splits": 0}, **CACHE),
    "kv-cache-split": route(kv_cache, {**DENSE_QUERIES, "block_table": None, "splits": 3}, **CACHE),
    "paged": route(kv_cache, {**DENSE_QUERIES, "splits": 0}, **CACHE),
    # Pages are loaded with TMA only when there is no left padding.
    "varlen-paged": route(kv_cache, {"kv_start": None, "splits": 0}, **CACHE),
    "backward": route(dense, backward=True, **LIMITS),
    "varlen-backward": route(varlen, backward=True, **LIMITS),
    # It documents no alignment. A misaligned address costs the worker, so one route alone risks it.
    "unaligned": route(dense, **LIMITS | {"strides": "any"}),
}
