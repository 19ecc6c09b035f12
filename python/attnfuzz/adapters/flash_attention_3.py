"""FlashAttention 3, from the `hopper` folder of the flash-attention repository."""

from typing import Any

import flash_attn_interface

from attnfuzz import route
from attnfuzz.adapters.gpu import EITHER_INFINITY, FUSED, Window, require_hopper, scoring

require_hopper()


def int32(lengths: Any) -> Any:
    return None if lengths is None else lengths.int()


def dense(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool,
    window: Window,
    softcap: float | None,
    chunk: int | None,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    ordered: bool,
    scale: float | None = None,
) -> Any:
    return flash_attn_interface.flash_attn_func(
        q,
        k,
        v,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=chunk or 0,
        deterministic=ordered,
        **scoring(scale, causal, window, softcap),
    )


def varlen(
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
    splits: int,
    causal: bool,
    window: Window,
    softcap: float | None,
    chunk: int | None,
    ordered: bool,
    scale: float | None = None,
) -> Any:
    return flash_attn_interface.flash_attn_varlen_func(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        seqused_q=int32(q_end),
        seqused_k=int32(kv_end),
        attention_chunk=chunk or 0,
        num_splits=splits,
        deterministic=ordered,
        **scoring(scale, causal, window, softcap),
    )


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
    chunk: int | None,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    latent: bool,
    scale: float | None = None,
) -> Any:
    qv = None
    if latent:
        # Its Q and K are only the rotary columns. The rest of a score is `qv` times V.
        width = v.shape[-1]
        qv, q, k = q[..., :width], q[..., width:], k[..., width:]
    # This is the one function that returns the log-sum-exp in the same way in every release.
    return flash_attn_interface.flash_attn_with_kvcache(
        q,
        k,
        v,
        qv=qv,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        cache_seqlens=kv_end.int(),
        cache_leftpad=int32(kv_start),
        page_table=block_table,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=chunk or 0,
        num_splits=splits,
        return_softmax_lse=True,
        **scoring(scale, causal, window, softcap),
    )[:2]


LIMITS = FUSED | {"align": "bottom-right", "head_dims": "8-256/8", "empty_rows": "zero"}
# "The forward pass is always deterministic." The backward pass is so only when asked to sum in order.
FORWARD = LIMITS | {"deterministic": True}
BACKWARD = LIMITS | {"backward": True}
# It refuses that for its largest head size.
REPEATABLE = BACKWARD | {"deterministic": True, "head_dims": "8-192/8"}
CACHE = FORWARD | EITHER_INFINITY | {"lse": "natural"}
# With 0 splits the library chooses, and seldom splits a short cache. It takes at most 256.
SPLITS = {"parameters": {"splits": [0, 1, 3, 16]}}
MANY_SPLITS = {"parameters": {"splits": [2, 3, 5, 16, 256]}}
SERVED = CACHE | SPLITS | {"graph_padding": True}
# Q is quantised too, and the output is bf16.
FP8 = {
    "dtypes": ["bf16"],
    "kv_dtypes": ["e4m3"],
    "descales": "head",
    "head_dims": "16-256/16",
    "precision": "fp8-weights",
}

UNQUANTISED: dict[str, Any] = dict.fromkeys(["q_descale", "k_descale", "v_descale"])
UNORDERED, ORDERED = {"ordered": False}, {"ordered": True}
DENSE = UNQUANTISED | UNORDERED
PACKED: dict[str, Any] = {"q_end": None, "kv_end": None, "splits": 1}
# Its backward pass has no chunks.
NO_CHUNK: dict[str, Any] = {"chunk": None}
# It counts chunks from the end of the left padding, and a case counts them from column 0.
LEFT_PADDED = UNQUANTISED | NO_CHUNK | {"cu_seqlens_q": None, "max_seqlen_q": None, "latent": False}
# Pages are loaded with TMA only when there is no left padding.
PAGED: dict[str, Any] = {"kv_start": None, "latent": False}

flash = {
    "dense": route(dense, DENSE, **FORWARD),
    # The two families of shapes in which V's head size may differ from Q's.
    "narrow-values": route(dense, DENSE, **FORWARD | {"head_dims": "136-192/8", "value_dims": "104-128/8"}),
    "wide-values": route(dense, DENSE, **FORWARD | {"head_dims": "8-64/8", "value_dims": "8-512/8"}),
    "varlen": route(varlen, PACKED | UNORDERED, graph_padding=True, **FORWARD),
    "varlen-gaps": route(varlen, UNORDERED, graph_padding=True, **FORWARD | SPLITS),
    "kv-cache": route(kv_cache, LEFT_PADDED | {"block_table": None, "splits": 0}, **CACHE),
    "kv-cache-split": route(kv_cache, LEFT_PADDED | {"block_table": None}, **CACHE | MANY_SPLITS),
    "paged": route(kv_cache, LEFT_PADDED, **CACHE | SPLITS),
    "varlen-paged": route(kv_cache, PAGED | UNQUANTISED, **SERVED),
    "latent": route(
        kv_cache,
        PAGED | UNQUANTISED | {"latent": True},
        **SERVED | {"shared_kv": True, "head_dims": [576], "value_dims": [512]},
    ),
    "fp8": route(dense, UNORDERED, **FORWARD | FP8),
    "fp8-paged": route(kv_cache, PAGED, **SERVED | FP8),
    "backward": route(dense, DENSE | NO_CHUNK, **BACKWARD),
    "varlen-backward": route(varlen, PACKED | NO_CHUNK | UNORDERED, **BACKWARD),
    "deterministic-backward": route(dense, DENSE | NO_CHUNK | ORDERED, **REPEATABLE),
    "varlen-deterministic-backward": route(varlen, PACKED | NO_CHUNK | ORDERED, **REPEATABLE),
    # It documents no alignment. A misaligned address costs the worker, so one route alone risks it.
    "unaligned": route(dense, DENSE, **FORWARD | {"strides": "any"}),
}
