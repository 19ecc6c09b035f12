"""SGLang's Triton kernels for keys that are not in its cache."""

from typing import Any

import torch

from attnfuzz import route
from attnfuzz.adapters.sglang_common import F32, HALF, UNQUANTISED, factor, fp8_dots, skip_engine
from attnfuzz.adapters.triton_kernels import fitting

skip_engine()

from sglang.kernels.ops.attention.extend_attention import dense_prefill_attention_fwd  # noqa: E402
from sglang.kernels.ops.attention.prefill_attention import context_attention_fwd  # noqa: E402


def context(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    causal: bool,
    q_end: Any,
    kv_end: Any,
    out: Any,
    scale: float | None = None,
) -> Any:
    """Self-attention, which SGLang's vision encoders call. Queries and keys share their starts and lengths."""
    with fitting():
        context_attention_fwd(q, k, v, out, cu_seqlens_q, q_end.int(), max_seqlen_q, causal, scale)
    return out


def one_shot(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    causal: bool,
    softcap: float | None,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    out: Any,
    scale: float | None = None,
) -> Any:
    """A prefix and the new keys in one tensor, as MLA has them once they are projected out of its cache."""
    lse = torch.empty(q.shape[:2], dtype=torch.float32, device=q.device)
    with fitting():
        dense_prefill_attention_fwd(
            *(q, k, v, out, cu_seqlens_q.long(), cu_seqlens_k, max_seqlen_q, scale),
            *(factor(q_descale, k_descale), factor(v_descale)),
            logit_cap=softcap or 0.0,
            is_causal=causal,
            lse=lse,
        )
    return out, lse.T


COMPILES_FOR = ["dtype", "head_dim", "group", "strides", "causal"]
LIMITS = HALF | {"graph_padding": True}
# It takes one length for each sequence, and one head size.
CONTEXT = LIMITS | {"lengths": "equal", "align": "top-left", "value_dims": None, "compiles_for": COMPILES_FOR}
ONE_SHOT = LIMITS | {
    "lengths": "q-at-most-kv",
    "align": "bottom-right",
    "lse": "natural",
    "compiles_for": [*COMPILES_FOR, "softcap"],
}

prefill = {
    "context": route(context, **CONTEXT),
    "context-f32": route(context, **CONTEXT | F32),
    "one-shot": route(one_shot, UNQUANTISED, **ONE_SHOT),
    "one-shot-f32": route(one_shot, UNQUANTISED, **ONE_SHOT | F32),
    "one-shot-fp8": route(one_shot, **ONE_SHOT | fp8_dots()),
}
