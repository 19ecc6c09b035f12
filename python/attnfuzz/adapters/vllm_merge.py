"""vLLM's Triton kernel that merges two partial results, here those of FlashAttention 2 on a prefix and the rest."""

from typing import Any

import torch

from attnfuzz import route
from attnfuzz.adapters.gpu import EITHER_INFINITY, FUSED
from attnfuzz.adapters.packages import skip_init
from attnfuzz.adapters.vllm_flash import kv_cache

skip_init("vllm")

from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states  # noqa: E402


def part(q: Any, k: Any, v: Any, kv_start: Any, kv_end: Any, causal: bool) -> tuple[Any, Any]:
    """Attention to some of the keys, as `[tokens,heads,D]` and `[heads,tokens]`. An empty row has +inf."""
    unused: dict[str, Any] = dict.fromkeys(["block_table", "window", "softcap", "alibi_slopes", "out"])
    scale = q.shape[-1] ** -0.5
    out, lse = kv_cache(q, k, v, kv_start=kv_start, kv_end=kv_end, splits=1, scale=scale, causal=causal, **unused)
    return out.flatten(0, 1).contiguous(), lse.transpose(0, 1).flatten(1)


def merged(q: Any, k: Any, v: Any, *, kv_end: Any, causal: bool, out: Any, share: float, all_have_prefix: bool) -> Any:
    """The prefix is `share` of the keys that every row of a sequence sees."""
    batch, rows, heads, _ = q.shape
    common = (kv_end - rows + 1).clamp(min=0) if causal else kv_end
    cut = (common * share).long()
    with_prefix = batch if all_have_prefix else batch // 2
    cut[with_prefix:] = 0
    lse = q.new_empty(heads, batch * rows, dtype=torch.float32)
    merge_attn_states(
        out.view(batch * rows, heads, -1),
        *part(q, k, v, None, cut, causal=False),
        *part(q, k, v, cut, kv_end, causal=causal),
        output_lse=lse,
        prefill_tokens_with_context=None if all_have_prefix else with_prefix * rows,
    )
    return out, lse.unflatten(1, (batch, rows)).transpose(0, 1)


LIMITS = FUSED | {
    "align": "bottom-right",
    "head_dims": "1-256",
    "nan_padding": True,
    "empty_rows": "zero",
    "lse": "natural",
    "empty_lse": "-inf",
    # Either part may be empty.
    "parameters": {"share": [0.5, 0.0, 0.1, 0.9, 1.0]},
    "compiles_for": ["dtype", "head_dim"],
}

merge = {
    "all-with-prefix": route(merged, {"all_have_prefix": True}, **LIMITS),
    # Tokens with no prefix are copied, and so keep FlashAttention's +inf.
    "some-without-prefix": route(merged, {"all_have_prefix": False}, **LIMITS | EITHER_INFINITY),
}
