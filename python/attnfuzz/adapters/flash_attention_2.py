"""FlashAttention 2, from the `flash-attn` package."""

from typing import Any

import flash_attn

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED, Window, scoring


def dense(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool,
    window: Window,
    softcap: float | None,
    alibi_slopes: Any,
    scale: float | None = None,
) -> Any:
    options = scoring(scale, causal, window, softcap)
    # Without dropout, this flag adds only the log-sum-exp.
    return flash_attn.flash_attn_func(q, k, v, alibi_slopes=alibi_slopes, return_attn_probs=True, **options)[:2]


def varlen(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Any,
    causal: bool,
    window: Window,
    softcap: float | None,
    alibi_slopes: Any,
    scale: float | None = None,
) -> Any:
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = {"alibi_slopes": alibi_slopes, "return_attn_probs": True, **scoring(scale, causal, window, softcap)}
    return flash_attn.flash_attn_varlen_func(q, k, v, *lengths, block_table=block_table, **options)[:2]


def kv_cache(
    q: Any,
    k: Any,
    v: Any,
    *,
    kv_start: Any,
    kv_end: Any,
    block_table: Any,
    splits: int,
    causal: bool,
    window: Window,
    softcap: float | None,
    alibi_slopes: Any,
    scale: float | None = None,
) -> Any:
    cache = {"cache_seqlens": kv_end.int(), "cache_leftpad": None if kv_start is None else kv_start.int()}
    options = {"alibi_slopes": alibi_slopes, "return_softmax_lse": True, **scoring(scale, causal, window, softcap)}
    return flash_attn.flash_attn_with_kvcache(q, k, v, block_table=block_table, num_splits=splits, **cache, **options)


LIMITS = FUSED | {"align": "bottom-right", "head_dims": "1-256", "empty_rows": "zero", "lse": "natural"}
# It marks a row that sees no key with +inf.
LIMITS |= {"empty_lse": "inf"}
PAGED = LIMITS | {"page_sizes": "256-/256"}

flash = {
    "dense": route(dense, **LIMITS),
    "varlen": route(varlen, {"block_table": None}, **LIMITS),
    "varlen-paged": route(varlen, **PAGED),
    # With 0 splits the library chooses, and seldom splits a short cache.
    "kv-cache": route(kv_cache, {"block_table": None, "splits": 0}, **LIMITS),
    "kv-cache-split": route(kv_cache, {"block_table": None, "splits": 3}, **LIMITS),
    # It refuses left padding in a paged cache.
    "paged": route(kv_cache, {"kv_start": None, "splits": 0}, **PAGED),
    "backward": route(dense, backward=True, **LIMITS),
    "varlen-backward": route(varlen, {"block_table": None}, backward=True, **LIMITS),
    # It documents no alignment. A misaligned address costs the worker, so one route alone risks it.
    "unaligned": route(dense, **LIMITS | {"strides": "any"}),
}
