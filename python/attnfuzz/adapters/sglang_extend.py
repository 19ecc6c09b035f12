"""SGLang's Triton kernels for new tokens that follow a cached prefix."""

from typing import Any

import torch

from attnfuzz import route
from attnfuzz.adapters.gpu import Window, sides
from attnfuzz.adapters.sglang_common import BIAS, F32, HALF, by_distance, indptr, skip_engine, slots
from attnfuzz.adapters.triton_kernels import fitting

skip_engine()

from sglang.kernels.ops.attention import extend_attention  # noqa: E402
from sglang.kernels.ops.attention.score_mod import relative_bias_score_mod  # noqa: E402


def flattened(mask: Any, q_lens: Any, kv_end: Any, causal: bool) -> tuple[Any, Any]:
    """Each sequence's `[its queries,its keys]` in turn, and where each starts. A mask replaces the causal one."""
    masks = [mask[b, 0, :rows, :columns] for b, (rows, columns) in enumerate(zip(q_lens.tolist(), kv_end.tolist()))]
    masks = [each.tril(each.shape[1] - each.shape[0]) if causal else each for each in masks]
    return torch.cat([each.flatten() for each in masks]), indptr(q_lens * kv_end)


def two_stages(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    max_seqlen_q: int,
    block_table: Any,
    kv_end: Any,
    causal: bool,
    window: Window,
    softcap: float | None,
    sinks: Any,
    mask: Any,
    bias: Any,
    scale: float | None = None,
) -> Any:
    """The default. It reads the prefix from the cache, and then the new keys from tensors of their own."""
    page_size, k, v = k.shape[1], k.flatten(0, 1), v.flatten(0, 1)
    q_lens, left = cu_seqlens_q.diff(), sides(window)[0]
    prefix = kv_end - q_lens
    # SGLang lists no more of the prefix than the window holds.
    start = (prefix - left).clamp(min=0) if left > 0 else torch.zeros_like(prefix)
    _, new = slots(block_table, page_size, prefix, kv_end)
    custom_mask, mask_indptr = (None, None) if mask is None else flattened(mask, q_lens, kv_end, causal)
    out = torch.empty((*q.shape[:2], v.shape[2]), dtype=q.dtype, device=q.device)
    lse = torch.empty(q.shape[:2], dtype=torch.float32, device=q.device)
    with fitting():
        extend_attention.extend_attention_fwd(
            *(q, k[new], v[new], out, k, v, cu_seqlens_q.long(), *slots(block_table, page_size, start, prefix)),
            *(custom_mask, causal, mask_indptr, max_seqlen_q, 1.0, 1.0, scale),
            logit_cap=softcap or 0.0,
            skip_prefix_custom_mask=mask is None,
            sliding_window_size=left,
            sinks=sinks,
            window_kv_offsets=start,
            lse_extend=lse,
            page_size=page_size,
            score_mod=None if bias is None else relative_bias_score_mod,
            aux_tensors=None if bias is None else [by_distance(bias, q.shape[1], q_lens, kv_end)],
        )
    return out, lse.T


def prefix_only(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    softcap: float | None,
    scale: float | None = None,
) -> Any:
    """The first stage alone, for a part of the prefix whose result is merged with others. The part may be empty."""
    out = torch.empty((*q.shape[:2], v.shape[2]), dtype=q.dtype, device=q.device)
    lse = torch.empty(q.shape[:2], dtype=torch.float32, device=q.device)
    with fitting():
        extend_attention.extend_attention_fwd(
            *(q, k[:0], v[:0], out, k, v, cu_seqlens_q.long(), cu_seqlens_k, torch.arange(len(k), device=k.device)),
            *(None, False, None, max_seqlen_q, 1.0, 1.0, scale),
            logit_cap=softcap or 0.0,
            lse_extend=lse,
            skip_extend=True,
            identity_kv_indices=True,
        )
    return out, lse.T


def unified(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    max_seqlen_q: int,
    block_table: Any,
    kv_end: Any,
    causal: bool,
    window: Window,
    softcap: float | None,
    sinks: Any,
    mask: Any,
    bias: Any,
    scale: float | None = None,
) -> Any:
    """The kernel of `--enable-deterministic-inference`, which reads every key from the cache."""
    page_size, k, v = k.shape[1], k.flatten(0, 1), v.flatten(0, 1)
    q_lens = cu_seqlens_q.diff()
    prefix = kv_end - q_lens
    cached = slots(block_table, page_size, torch.zeros_like(prefix), prefix)
    _, new = slots(block_table, page_size, prefix, kv_end)
    keys = extend_attention.build_unified_kv_indices(*cached, cu_seqlens_q, q_lens, new, len(q_lens))
    custom_mask, mask_indptr = (None, None) if mask is None else flattened(mask, q_lens, kv_end, causal)
    out = torch.empty((*q.shape[:2], v.shape[2]), dtype=q.dtype, device=q.device)
    with fitting():
        extend_attention.extend_attention_fwd_unified(
            *(q, out, k, v, 1.0, 1.0, cu_seqlens_q.long(), *keys, max_seqlen_q, custom_mask, mask_indptr, scale),
            logit_cap=softcap or 0.0,
            is_causal=causal,
            sliding_window_size=sides(window)[0],
            sinks=sinks,
            page_size=page_size,
            score_mod=None if bias is None else relative_bias_score_mod,
            aux_tensors=None if bias is None else [by_distance(bias, q.shape[1], q_lens, kv_end)],
        )
    return out


COMPILES_FOR = ["dtype", "head_dim", "heads", "page_size", "strides", "softcap", "window", "modifiers"]
LIMITS = HALF | {"compiles_for": COMPILES_FOR}
# Each query brings a key.
EXTENDING = LIMITS | {"lengths": "q-at-most-kv", "align": "bottom-right"}
# There is one window size, which without causality holds on both sides.
CAUSAL = EXTENDING | BIAS | {"always_causal": True, "windows": "left"}
BOTH_WAYS = EXTENDING | {"windows": "symmetric"}
# Only the two-stage kernel has a log-sum-exp, and says what an empty row gives.
LSE = {"lse": "natural", "empty_rows": "zero", "empty_lse": "-inf"}
# The unified kernel divides by a row's sum of weights even if that is 0.
UNGUARDED = {"empty_rows": "any"}
# Left padding reaches the kernel in the mask, and a key that the mask hides is still loaded.
MASKED = {"nan_padding": False}

UNMASKED = {"causal": True, "mask": None}
# Speculative decoding verifies a tree of drafts under such a mask.
TREE = {"causal": True, "bias": None}
# The relative bias reaches no later key.
ANY_MASK = {"causal": False, "bias": None}

extend = {
    "causal": route(two_stages, UNMASKED, **CAUSAL | LSE),
    "unified": route(unified, UNMASKED, **CAUSAL | UNGUARDED),
    "bidirectional": route(two_stages, ANY_MASK | {"mask": None}, **BOTH_WAYS | LSE),
    "unified-bidirectional": route(unified, ANY_MASK | {"mask": None}, **BOTH_WAYS | UNGUARDED),
    "tree": route(two_stages, TREE, **CAUSAL | LSE | MASKED),
    "mask": route(two_stages, ANY_MASK, **BOTH_WAYS | LSE | MASKED),
    "unified-mask": route(unified, ANY_MASK, **BOTH_WAYS | MASKED | UNGUARDED),
    "prefix-only": route(prefix_only, **LIMITS | LSE),
    "causal-f32": route(two_stages, UNMASKED, **CAUSAL | LSE | F32),
    "unified-f32": route(unified, UNMASKED, **CAUSAL | F32 | UNGUARDED),
}
