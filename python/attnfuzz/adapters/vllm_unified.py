"""vLLM's unified Triton attention, which serves prefill and decoding from one paged cache."""

from typing import Any

import torch

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED, Window, sides, widened
from attnfuzz.adapters.packages import skip_init
from attnfuzz.adapters.triton_kernels import TF32, fitting, fp8

skip_init("vllm")

from vllm.v1.attention.ops.triton_unified_attention import unified_attention  # noqa: E402
from vllm.v1.kv_cache_interface import KVQuantMode  # noqa: E402


def scratch(q: Any, segments: int) -> dict[str, Any]:
    """The arguments that choose the 3D kernel, whatever the size of the batch."""
    tokens, heads, head_dim = q.shape
    shape, padded = (tokens, heads, segments), 1 << (head_dim - 1).bit_length()
    return {
        "seq_threshold_3D": 2**31,
        "num_par_softmax_segments": segments,
        "softmax_segm_output": q.new_empty((*shape, padded), dtype=torch.float32),
        "softmax_segm_max": q.new_empty(shape, dtype=torch.float32),
        "softmax_segm_expsum": q.new_empty(shape, dtype=torch.float32),
    }


def descaling(k: Any, k_descale: Any, v_descale: Any) -> dict[str, Any]:
    """One descale for the whole cache and one for each token are different arguments."""
    if k_descale is None or k_descale.dim() == 1:
        mode = KVQuantMode.NONE if k_descale is None else KVQuantMode.FP8_PER_TENSOR
        return {"kv_quant_mode": mode, "k_descale": k_descale, "v_descale": v_descale}
    mode = KVQuantMode.INT8_PER_TOKEN_HEAD if k.dtype == torch.int8 else KVQuantMode.FP8_PER_TOKEN_HEAD
    caches = {"k_scale_cache": k_descale, "v_scale_cache": v_descale}
    return {"kv_quant_mode": mode, "k_descale": None, "v_descale": None, **caches}


def paged(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    kv_end: Any,
    max_seqlen_k: int,
    block_table: Any,
    scale: float,
    causal: bool,
    window: Window,
    softcap: float | None,
    alibi_slopes: Any,
    sinks: Any,
    chunk: int | None,
    spans: Any,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    segments: int,
    flag_per_sequence: bool,
    out: Any = None,
) -> Any:
    out, lengths = q.new_empty(q.shape) if out is None else out, kv_end.int()
    with fitting():
        unified_attention(
            *(q, k, v, out, cu_seqlens_q, int(cu_seqlens_q.diff().max()), lengths, max_seqlen_k),
            softmax_scale=scale,
            causal=torch.full_like(lengths, causal) if flag_per_sequence else causal,
            # A chunk is given as the window that holds it.
            window_size=sides(window) if chunk is None else (chunk - 1, 0),
            chunk_lookback=-1 if chunk is None else 0,
            block_table=widened(block_table),
            softcap=softcap or 0.0,
            q_descale=q_descale,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            mm_prefix_range=spans,
            **descaling(k, k_descale, v_descale),
            **(scratch(q, segments) if segments else {}),
        )
    return out


def mixed(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    kv_end: Any,
    max_seqlen_k: int,
    block_table: Any,
    scale: float,
    causal_per_sequence: Any,
    out: Any,
) -> Any:
    """Causal and other sequences in one batch, as a diffusion model has them."""
    given = {"cu_seqlens_q": cu_seqlens_q, "kv_end": kv_end, "max_seqlen_k": max_seqlen_k, "block_table": block_table}
    unused: dict[str, Any] = dict.fromkeys(["window", "softcap", "alibi_slopes", "sinks"])
    return paged(q, k, v, scale=scale, causal=causal_per_sequence, out=out, **given | unused | WHOLE)


def but(fixed: dict[str, Any], *drawn: str) -> dict[str, Any]:
    return {name: value for name, value in fixed.items() if name not in drawn}


LIMITS = FUSED | {
    "align": "bottom-right",
    "strides": "rows",
    "nan_padding": True,
    "graph_padding": True,
    # It divides by a row's sum of weights even if that is 0.
    "empty_rows": "any",
    # It takes one width, for the left side and, without causality, the right.
    "windows": "symmetric",
    # What `TritonAttentionBackend` accepts.
    "head_dims": "32-",
    "page_sizes": "16-/16",
    "compiles_for": ["dtype", "head_dim", "heads", "page_size", "strides", "softcap", "causal", "window", "modifiers"],
}
WHOLE: dict[str, Any] = {"segments": 0, "flag_per_sequence": False}
WHOLE |= dict.fromkeys(["chunk", "spans", "q_descale", "k_descale", "v_descale"])
# ALiBi has faults of its own beside sinks and later keys, which the first routes show.
SERVED = WHOLE | {"causal": True, "alibi_slopes": None}
QUANTISED = but(SERVED, "k_descale", "v_descale")
# Chunks take the window's place, and hide no later key by themselves.
CHUNKED = but(SERVED, "chunk") | {"window": None}
SPLIT = WHOLE | {"segments": 16}
# The 3D kernel is chosen for one query, or for up to 8 causal ones.
ONE_QUERY = LIMITS | {"q_lens": [1]}
CAUSAL = LIMITS | {"always_causal": True}
FEW_QUERIES = CAUSAL | {"q_lens": "1-8"}
BY_TENSOR = {"kv_dtypes": fp8("e4m3", "e5m2")}
BY_TOKEN = {"kv_dtypes": [*fp8("e4m3"), "int8"], "descales": "token"}
# vLLM quantises queries only to e4m3. The kernel then rounds its weights to that too.
FP8_QUERIES = {"kv_dtypes": fp8("e4m3"), "precision": "fp8-weights"}
# The joining kernel needs a power of two.
SEGMENTS = {"parameters": {"segments": [2, 16, 64]}}
# Under VLLM_BATCH_INVARIANT, vLLM always takes the 2D kernel.
INVARIANT = {"deterministic": True, "batch_invariant": True}

unified = {
    "2d": route(paged, WHOLE, **LIMITS | INVARIANT),
    "2d-flag-per-sequence": route(paged, WHOLE | {"flag_per_sequence": True}, **LIMITS),
    "2d-f32": route(paged, WHOLE, **LIMITS | TF32),
    "3d": route(paged, SPLIT, **ONE_QUERY),
    "3d-speculative": route(paged, SPLIT | {"causal": True}, **FEW_QUERIES),
    "3d-f32": route(paged, SPLIT | {"causal": True}, **FEW_QUERIES | TF32),
    "2d-chunked": route(paged, CHUNKED, **CAUSAL | INVARIANT),
    "2d-spans": route(paged, but(SERVED, "spans"), **CAUSAL),
    "2d-mixed": route(mixed, **LIMITS),
    "2d-fp8": route(paged, QUANTISED, **CAUSAL | BY_TENSOR | INVARIANT),
    "2d-by-token": route(paged, QUANTISED, **CAUSAL | BY_TOKEN | INVARIANT),
    "3d-fp8": route(paged, but(QUANTISED, "segments"), **FEW_QUERIES | BY_TENSOR | SEGMENTS),
    "3d-by-token": route(paged, but(QUANTISED, "segments"), **FEW_QUERIES | BY_TOKEN | SEGMENTS),
}
if FP8_QUERIES["kv_dtypes"]:
    # With segments it is 3D for up to 8 queries, and otherwise 2D.
    unified["fp8-queries"] = route(
        paged, but(QUANTISED, "q_descale", "segments"), **CAUSAL | FP8_QUERIES, parameters={"segments": [0, 16]}
    )
