"""SGLang's Triton kernels for new tokens that follow a cached prefix."""

from typing import Any

import torch

from attnfuzz import route
from attnfuzz.adapters.gpu import Window, sides
from attnfuzz.adapters.sglang_common import (
    BIAS,
    F32,
    HALF,
    LATENT,
    PROMISES,
    UNQUANTISED,
    by_distance,
    factor,
    fp8_dots,
    indptr,
    skip_engine,
    slots,
)
from attnfuzz.adapters.triton_kernels import fitting

skip_engine()

from sglang.kernels.ops.attention import extend_attention  # noqa: E402
from sglang.kernels.ops.attention.merge_state import merge_state_triton  # noqa: E402
from sglang.kernels.ops.attention.score_mod import relative_bias_score_mod  # noqa: E402


def flattened(mask: Any, q_lens: Any, kv_end: Any, causal: bool) -> tuple[Any, Any]:
    """Each sequence's `[its queries,its keys]` in turn, and where each starts. A mask replaces the causal one."""
    masks = [mask[b, 0, :rows, :columns] for b, (rows, columns) in enumerate(zip(q_lens.tolist(), kv_end.tolist()))]
    masks = [each.tril(each.shape[1] - each.shape[0]) if causal else each for each in masks]
    return torch.cat([each.flatten() for each in masks]), indptr(q_lens * kv_end)


def window_start(prefix: Any, left: int) -> Any:
    """SGLang lists no more of the prefix than the window holds."""
    return (prefix - left).clamp(min=0) if left > 0 else torch.zeros_like(prefix)


def as_computed(cache: Any, new: Any, descale: Any, dtype: Any) -> Any:
    """The new keys or values as the model made them, before they were quantised."""
    return cache[new] if descale is None else (cache.float()[new] * descale).to(dtype)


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
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    out: Any,
    skip: str | None,
    scale: float | None = None,
) -> Any:
    """The default. It reads the prefix from the cache, and then the new keys from tensors of their own."""
    page_size, k, v = k.shape[1], k.flatten(0, 1), v.flatten(0, 1)
    q_lens, left = cu_seqlens_q.diff(), sides(window)[0]
    prefix = kv_end - q_lens
    start = window_start(prefix, left)
    if q_descale is not None:
        # K's descale reaches only the prefix here, so Q's goes into the scale.
        scale = factor(q_descale) * (q.shape[2] ** -0.5 if scale is None else scale)
    _, new = slots(block_table, page_size, prefix, kv_end)
    custom_mask, mask_indptr = (None, None) if mask is None else flattened(mask, q_lens, kv_end, causal)
    lse = torch.empty(q.shape[:2], dtype=torch.float32, device=q.device)
    with fitting():
        extend_attention.extend_attention_fwd(
            *(q.to(out.dtype), as_computed(k, new, k_descale, out.dtype), as_computed(v, new, v_descale, out.dtype)),
            *(out, k, v, cu_seqlens_q.long(), *slots(block_table, page_size, start, prefix)),
            *(custom_mask, causal, mask_indptr, max_seqlen_q),
            *(factor(k_descale), factor(v_descale), scale),
            logit_cap=softcap or 0.0,
            skip_prefix_custom_mask=mask is None,
            sliding_window_size=left,
            sinks=sinks,
            window_kv_offsets=start,
            lse_extend=lse,
            skip_prefix=skip == "prefix",
            skip_extend=skip == "new",
            page_size=page_size,
            score_mod=None if bias is None else relative_bias_score_mod,
            aux_tensors=None if bias is None else [by_distance(bias, q.shape[1], q_lens, kv_end)],
        )
    return out, lse.T


def merged(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    max_seqlen_q: int,
    block_table: Any,
    kv_end: Any,
    window: Window,
    softcap: float | None,
    out: Any,
    scale: float | None = None,
) -> Any:
    """One call for the prefix, which may be empty, one for the new keys, and the kernel that merges their results."""
    given = {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q, "block_table": block_table, "kv_end": kv_end}
    given |= {"window": window, "softcap": softcap, "scale": scale, "causal": True}
    given |= UNQUANTISED | dict.fromkeys(["sinks", "mask", "bias"])
    old, old_lse = two_stages(q, k, v, out=out.new_empty(out.shape), skip="new", **given)
    new, new_lse = two_stages(q, k, v, out=out.new_empty(out.shape), skip="prefix", **given)
    # It has no offsets, and merges every token that it is given.
    lse, used = torch.empty_like(old_lse.T), int(cu_seqlens_q[-1])
    merge_state_triton(old, old_lse.T, new, new_lse.T, out[:used], lse)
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
    out: Any,
    scale: float | None = None,
) -> Any:
    """The first stage alone, for a part of the prefix whose result is merged with others. The part may be empty."""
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
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    out: Any,
    scale: float | None = None,
) -> Any:
    """The kernel of `--enable-deterministic-inference`, which reads every key from the cache."""
    page_size, k, v = k.shape[1], k.flatten(0, 1), v.flatten(0, 1)
    q_lens, left = cu_seqlens_q.diff(), sides(window)[0]
    prefix = kv_end - q_lens
    # This kernel's mask has a column for each listed key, so under a mask all are listed.
    start = window_start(prefix, left if mask is None else -1)
    cached = slots(block_table, page_size, start, prefix)
    if left > 0:
        cached = extend_attention.align_window_kv_to_tiles(*cached, start, len(q_lens))
    _, new = slots(block_table, page_size, prefix, kv_end)
    keys = extend_attention.build_unified_kv_indices(*cached, cu_seqlens_q, q_lens, new, len(q_lens))
    custom_mask, mask_indptr = (None, None) if mask is None else flattened(mask, q_lens, kv_end, causal)
    with fitting():
        extend_attention.extend_attention_fwd_unified(
            *(q.to(out.dtype), out, k, v, factor(q_descale, k_descale), factor(v_descale), cu_seqlens_q.long(), *keys),
            *(max_seqlen_q, custom_mask, mask_indptr, scale),
            logit_cap=softcap or 0.0,
            is_causal=causal,
            sliding_window_size=left,
            sinks=sinks,
            window_start_pos=prefix - cached[0].diff(),
            page_size=page_size,
            score_mod=None if bias is None else relative_bias_score_mod,
            aux_tensors=None if bias is None else [by_distance(bias, q.shape[1], q_lens, kv_end)],
        )
    return out


COMPILES_FOR = ["dtype", "head_dim", "heads", "page_size", "strides", "softcap", "window", "modifiers"]
LIMITS = HALF | {"compiles_for": COMPILES_FOR, "graph_padding": True}
# Each query brings a key.
EXTENDING = LIMITS | {"lengths": "q-at-most-kv", "align": "bottom-right"}
# There is one window size, which without causality holds on both sides.
CAUSAL = EXTENDING | BIAS | {"always_causal": True, "windows": "left"}
BOTH_WAYS = EXTENDING | {"windows": "symmetric"}
# Only the two-stage kernel has a log-sum-exp, and says what an empty row gives.
LSE = {"lse": "natural", "empty_rows": "zero", "empty_lse": "-inf"}
# The unified kernel divides by a row's sum of weights even if that is 0.
UNIFIED = PROMISES | {"empty_rows": "any"}
# Left padding reaches the kernel in the mask, and a key that the mask hides is still loaded.
MASKED = {"nan_padding": False}

CAUSAL_ONLY: dict[str, Any] = {"causal": True, "mask": None}
BOTH_STAGES = {"skip": None}
UNMASKED = CAUSAL_ONLY | UNQUANTISED
# Speculative decoding verifies a tree of drafts under such a mask.
TREE = UNQUANTISED | {"causal": True, "bias": None}
# The relative bias reaches no later key.
ANY_MASK = TREE | {"causal": False}
MLA = UNMASKED | dict.fromkeys(["window", "sinks", "bias"])

extend = {
    "causal": route(two_stages, BOTH_STAGES | UNMASKED, **CAUSAL | LSE),
    "unified": route(unified, UNMASKED, **CAUSAL | UNIFIED),
    "bidirectional": route(two_stages, BOTH_STAGES | ANY_MASK | {"mask": None}, **BOTH_WAYS | LSE),
    "unified-bidirectional": route(unified, ANY_MASK | {"mask": None}, **BOTH_WAYS | UNIFIED),
    "tree": route(two_stages, BOTH_STAGES | TREE, **CAUSAL | LSE | MASKED),
    "mask": route(two_stages, BOTH_STAGES | ANY_MASK, **BOTH_WAYS | LSE | MASKED),
    "unified-mask": route(unified, ANY_MASK, **BOTH_WAYS | MASKED | UNIFIED),
    "prefix-only": route(prefix_only, **LIMITS | LSE),
    "causal-f32": route(two_stages, BOTH_STAGES | UNMASKED, **CAUSAL | LSE | F32),
    "unified-f32": route(unified, UNMASKED, **CAUSAL | F32 | UNIFIED),
    "causal-fp8": route(two_stages, BOTH_STAGES | CAUSAL_ONLY, **CAUSAL | LSE | fp8_dots()),
    "unified-fp8": route(unified, CAUSAL_ONLY, **CAUSAL | UNIFIED | fp8_dots()),
    "mla": route(two_stages, BOTH_STAGES | MLA, **CAUSAL | LSE | LATENT),
    "merged": route(merged, **CAUSAL | LSE),
}
