"""FlashAttention 2, as vLLM builds and ships it."""

from typing import Any

import torch

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED, Window, scoring, sides, widened
from attnfuzz.adapters.packages import skip_init

skip_init("vllm")

from vllm.vllm_flash_attn import flash_attn_varlen_func  # noqa: E402


def varlen(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    kv_end: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Any,
    splits: int,
    causal: bool,
    window: Window,
    softcap: float | None,
    alibi_slopes: Any,
    scale: float | None = None,
    out: Any = None,
) -> Any:
    """The function that vLLM itself calls."""
    keys = {"cu_seqlens_k": cu_seqlens_k} if block_table is None else {"seqused_k": kv_end.int()}
    return flash_attn_varlen_func(
        *(q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k),
        **keys,
        **scoring(scale, causal, window, softcap),
        block_table=None if block_table is None else widened(block_table),
        alibi_slopes=alibi_slopes,
        out=out,
        num_splits=splits,
        return_softmax_lse=True,
        fa_version=2,
    )


def kv_cache(
    q: Any,
    k: Any,
    v: Any,
    *,
    kv_start: Any,
    kv_end: Any,
    block_table: Any,
    splits: int,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    alibi_slopes: Any,
    out: Any,
) -> Any:
    """The operator behind `flash_attn_with_kvcache`, which vLLM ships without that wrapper."""
    new_keys = new_values = cosines = sines = cache_rows = None
    return torch.ops._vllm_fa2_C.fwd_kvcache(
        *(q, k, v, new_keys, new_values, kv_end.int(), cosines, sines, cache_rows),
        *(None if kv_start is None else kv_start.int(), block_table, alibi_slopes, out),
        *(scale, causal, *sides(window), softcap or 0.0, False, splits),
    )


LIMITS = FUSED | {"align": "bottom-right", "empty_rows": "zero", "lse": "natural", "nan_padding": True}
# FlashAttention 2 marks a row that sees no key with +inf.
LIMITS |= {"empty_lse": "inf"}
# Only the cache's operator pads other head sizes. The function's docstring calls its forward pass deterministic.
VARLEN = LIMITS | {"head_dims": "8-256/8", "graph_padding": True, "deterministic": True}
# With 0 splits the library chooses. Under VLLM_BATCH_INVARIANT, vLLM passes 1.
UNSPLIT = VARLEN | {"batch_invariant": True}
CACHE = LIMITS | {"head_dims": "1-256"}
PAGES = {"page_sizes": "16-/16"}

flash = {
    "packed": route(varlen, {"kv_end": None, "block_table": None, "splits": 0}, **VARLEN),
    "packed-unsplit": route(varlen, {"kv_end": None, "block_table": None, "splits": 1}, **UNSPLIT),
    "paged": route(varlen, {"cu_seqlens_k": None, "splits": 0}, **VARLEN | PAGES),
    "paged-unsplit": route(varlen, {"cu_seqlens_k": None, "splits": 1}, **UNSPLIT | PAGES),
    "kv-cache": route(kv_cache, {"block_table": None, "splits": 1}, **CACHE),
    "kv-cache-split": route(kv_cache, {"block_table": None, "splits": 3}, **CACHE),
    # It refuses left padding in a paged cache.
    "kv-cache-paged": route(kv_cache, {"kv_start": None, "splits": 1}, **CACHE | PAGES),
    "kv-cache-paged-split": route(kv_cache, {"kv_start": None, "splits": 0}, **CACHE | PAGES),
}
