"""FlashAttention 2, from the `flash-attn` package."""

from typing import Any

import flash_attn

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED, Window, refusing, scoring


def dense(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool,
    window: Window,
    softcap: float | None,
    alibi_slopes: Any,
    with_lse: bool,
    ordered: bool,
    scale: float | None = None,
) -> Any:
    options = {"deterministic": ordered, **scoring(scale, causal, window, softcap)}
    # Without dropout, this flag adds only the log-sum-exp.
    results = flash_attn.flash_attn_func(q, k, v, alibi_slopes=alibi_slopes, return_attn_probs=True, **options)
    return results[:2] if with_lse else results[0]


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
    with_lse: bool,
    ordered: bool,
    scale: float | None = None,
) -> Any:
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = {"alibi_slopes": alibi_slopes, "return_attn_probs": True, **scoring(scale, causal, window, softcap)}
    options |= {"block_table": block_table, "deterministic": ordered}
    # When it decodes with grouped heads, it reshapes Q to one token a sequence, which leaves no room for padding.
    refusals = ["is invalid for input of size"] if max_seqlen_q == 1 and len(q) > cu_seqlens_q[-1] else []
    with refusing(*refusals):
        results = flash_attn.flash_attn_varlen_func(q, k, v, *lengths, **options)
    return results[:2] if with_lse else results[0]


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
    with_lse: bool,
    scale: float | None = None,
) -> Any:
    cache = {"cache_seqlens": kv_end.int(), "cache_leftpad": None if kv_start is None else kv_start.int()}
    options = {"alibi_slopes": alibi_slopes, "return_softmax_lse": with_lse, **scoring(scale, causal, window, softcap)}
    return flash_attn.flash_attn_with_kvcache(q, k, v, block_table=block_table, num_splits=splits, **cache, **options)


LIMITS = FUSED | {"align": "bottom-right", "head_dims": "1-256", "empty_rows": "zero", "lse": "natural"}
# It marks a row that sees no key with +inf.
LIMITS |= {"empty_lse": "inf"}
# "The forward pass is always deterministic." The backward pass is so only when asked to sum dQ in order.
FORWARD = LIMITS | {"deterministic": True}
PAGED = FORWARD | {"page_sizes": "256-/256"}
UNORDERED, ORDERED = {"ordered": False}, {"ordered": True}
PACKED: dict[str, Any] = {"block_table": None}

with_alibi = {
    "dense": route(dense, UNORDERED, **FORWARD),
    "varlen": route(varlen, UNORDERED | PACKED, graph_padding=True, **FORWARD),
    "varlen-paged": route(varlen, UNORDERED, graph_padding=True, **PAGED),
    # With 0 splits the library chooses, and seldom splits a short cache. It takes at most 128.
    "kv-cache": route(kv_cache, {"block_table": None, "splits": 0}, **FORWARD),
    "kv-cache-split": route(kv_cache, {"block_table": None}, parameters={"splits": [2, 3, 5, 16, 128]}, **FORWARD),
    # It refuses left padding in a paged cache.
    "paged": route(kv_cache, {"kv_start": None}, parameters={"splits": [0, 1, 3, 16]}, **PAGED),
    "backward": route(dense, UNORDERED, backward=True, **LIMITS),
    "varlen-backward": route(varlen, UNORDERED | PACKED, backward=True, **LIMITS),
    "deterministic-backward": route(dense, ORDERED, backward=True, deterministic=True, **LIMITS),
    "varlen-deterministic-backward": route(varlen, ORDERED | PACKED, backward=True, deterministic=True, **LIMITS),
    # It documents no alignment. A misaligned address costs the worker, so one route alone risks it.
    "unaligned": route(dense, UNORDERED, **FORWARD | {"strides": "any"}),
}


def without_lse(own: Any) -> Any:
    options = {name: value for name, value in own.given_options.items() if name not in ("lse", "empty_lse")}
    return route(own.function, own.fixed | {"with_lse": False}, **options)


# Under causality it adds slope * j for -slope * (i - j). That cancels in the output, and shifts the log-sum-exp.
flash = {
    name: route(own.function, own.fixed | {"alibi_slopes": None, "with_lse": True}, **own.given_options)
    for name, own in with_alibi.items()
}
flash |= {f"{name}-alibi": without_lse(with_alibi[name]) for name in ("dense", "varlen", "paged", "backward")}
