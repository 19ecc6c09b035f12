"""vLLM's Triton kernel for packed sequences without a cache, which its encoders use."""

from typing import Any

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED, Window
from attnfuzz.adapters.packages import skip_init
from attnfuzz.adapters.triton_kernels import TF32, fitting

skip_init("vllm")

from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd  # noqa: E402


def packed(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    q_end: Any,
    kv_end: Any,
    max_seqlen_q: int,
    causal: bool,
    window: Window,
    sinks: Any,
    out: Any,
    scale: float | None = None,
) -> Any:
    """Queries and keys share their starts and lengths, which are given apart and so may leave gaps."""
    left, right = window or (None, None)
    with fitting():
        context_attention_fwd(
            *(q, k, v, out, cu_seqlens_q, q_end.int(), max_seqlen_q),
            is_causal=causal,
            softmax_scale=scale,
            sliding_window_q=left,
            sliding_window_k=right,
            sinks=sinks,
        )
    return out


LIMITS = FUSED | {
    "lengths": "equal",
    "align": "top-left",
    "strides": "rows",
    "graph_padding": True,
    # `tl.dot` refuses a head that pads to less than 16.
    "head_dims": "9-",
    "compiles_for": ["dtype", "head_dim", "group", "strides", "causal", "window", "modifiers"],
}

prefill = {"packed": route(packed, **LIMITS), "packed-f32": route(packed, **LIMITS | TF32)}
