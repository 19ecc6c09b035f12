"""vLLM's Triton kernels for new tokens after a cached prefix, and the decoding kernel that goes with them."""

import sys
from typing import Any

import torch

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED, Window, sides, widened
from attnfuzz.adapters.packages import skip_init
from attnfuzz.adapters.triton_kernels import TF32, fitting, fp8

skip_init("vllm")

from vllm.v1.attention.ops.prefix_prefill import context_attention_fwd  # noqa: E402

# These two serve only a HIP kernel, which must not be chosen in place of Triton's.
skip_init("vllm._custom_ops", "vllm.platforms.rocm")
vars(sys.modules["vllm.platforms.rocm"])["use_rocm_custom_paged_attention"] = lambda *_: False

from vllm.v1.attention.ops.chunked_prefill_paged_decode import chunked_prefill_paged_decode, logger  # noqa: E402

# Its warning about that would import the whole engine, to ask for this process's rank.
logger.warning_once = lambda *_: None


def caches(k: Any, v: Any, interleaved: bool) -> tuple[Any, Any]:
    """K as `[pages,heads,D/x,page size,x]` and V as `[pages,heads,D,page size]`, where x elements are 16 bytes."""
    x = 16 // k.element_size()
    keys, values = k.unflatten(3, (-1, x)).permute(0, 2, 3, 1, 4), v.permute(0, 2, 3, 1)
    if interleaved:
        values = values.unflatten(3, (-1, x)).transpose(2, 3).reshape(values.shape)
    return keys.contiguous(), values.contiguous()


def newest(q: Any, cache: Any, descale: Any, cu_seqlens_q: Any, kv_end: Any, block_table: Any) -> Any:
    """The keys or values of the queries' own tokens, not quantised, and packed and padded as the queries are."""
    sequence = torch.repeat_interleave(cu_seqlens_q.diff().long())
    position = torch.arange(len(sequence), device=cache.device) + (kv_end - cu_seqlens_q[1:])[sequence]
    codes = cache[block_table[sequence, position // cache.shape[1]].long(), position % cache.shape[1]]
    new = q.new_full((len(q), *cache.shape[2:]), torch.nan)
    new[: len(codes)] = codes.float() * descale
    return new


def paged(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    kv_end: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Any,
    causal: bool,
    window: Window,
    alibi_slopes: Any,
    sinks: Any,
    k_descale: Any,
    v_descale: Any,
    out: Any,
    chunked: bool,
    only_cache: bool,
    interleaved: bool,
    scale: float | None = None,
) -> Any:
    if k_descale is None:
        k_descale = v_descale = q.new_ones(1, dtype=torch.float32)
    new = [
        None if only_cache else newest(q, cache, descale, cu_seqlens_q, kv_end, block_table)
        for cache, descale in ((k, k_descale), (v, v_descale))
    ]
    cache_dtype = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}.get(k.dtype, "auto")
    if cache_dtype != "auto":
        # vLLM keeps an fp8 cache as bytes.
        k, v = k.view(torch.uint8), v.view(torch.uint8)
    tensors = (q, *new, out, cache_dtype, *caches(k, v, interleaved), widened(block_table))
    arguments = (*tensors, cu_seqlens_q, kv_end.int(), max_seqlen_k, max_seqlen_q, k_descale, v_descale)
    options = {"sm_scale": scale, "causal": causal, "alibi_slopes": alibi_slopes, "sinks": sinks}
    options["sliding_window"] = 1 + sides(window)[0]
    with fitting():
        if chunked:
            chunked_prefill_paged_decode(*arguments, **options, use_interleaved_v_cache=interleaved)
        else:
            context_attention_fwd(*arguments, **options, interleaved_v_pack_factor=interleaved * 16 // v.element_size())
    return out


LIMITS = FUSED | {
    "align": "bottom-right",
    # The keys end with the queries' own.
    "lengths": "q-at-most-kv",
    "windows": "left",
    "strides": "rows",
    "nan_padding": True,
    "graph_padding": True,
    # What `RocmAttentionBackend`, their only caller, accepts.
    "head_dims": [32, 64, 80, 96, 128, 160, 192, 224, 256],
    "page_sizes": "16-/16",
    "compiles_for": ["dtype", "head_dim", "heads", "page_size", "strides", "causal", "window", "modifiers"],
}
PLAIN = {"chunked": False, "only_cache": False, "interleaved": False, "k_descale": None, "v_descale": None}
PREFILL = PLAIN | {"alibi_slopes": None}
CHUNKED = PREFILL | {"chunked": True}
# With ALiBi, the prefill kernel asserts causality, no sinks, and new keys of its own.
ALIBI = {"chunked": True, "only_cache": False, "interleaved": False, "causal": True, "sinks": None}
FP8 = LIMITS | {"kv_dtypes": fp8("e4m3", "e5m2")}
EITHER_WAY = {"parameters": {"only_cache": [False, True], "interleaved": [False, True]}}

prefix = {
    "prefill": route(paged, PREFILL, **LIMITS),
    "chunked-from-cache": route(paged, CHUNKED | {"only_cache": True}, **LIMITS),
    "chunked-interleaved": route(paged, CHUNKED | {"interleaved": True}, **LIMITS),
    "chunked-alibi": route(paged, PLAIN | ALIBI, **LIMITS, always_causal=True),
    "chunked-f32": route(paged, CHUNKED, **LIMITS | TF32),
    "decode": route(paged, PLAIN | {"chunked": True, "max_seqlen_q": 1}, **LIMITS, q_lens=[1]),
    "chunked-fp8": route(paged, {"chunked": True, "alibi_slopes": None}, **FP8 | EITHER_WAY),
    "chunked-alibi-fp8": route(paged, ALIBI, **FP8, always_causal=True),
}
