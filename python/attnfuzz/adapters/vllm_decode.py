"""vLLM's Triton decoding kernels: one query for each sequence, with the keys split among blocks."""

from typing import Any

import torch

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED
from attnfuzz.adapters.packages import skip_init
from attnfuzz.adapters.triton_kernels import TF32, fitting, fp8

skip_init("vllm")

from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd  # noqa: E402


def paged(
    q: Any,
    k: Any,
    v: Any,
    *,
    kv_end: Any,
    block_table: Any,
    scale: float,
    softcap: float | None,
    k_descale: Any,
    v_descale: Any,
    out: Any,
    splits: int,
    latent: bool,
) -> Any:
    (batch, _, heads, _), value_dim = q.shape, v.shape[-1]
    lse = q.new_empty(batch, heads, dtype=torch.float32)
    partial = lse.new_empty(batch, heads, splits, value_dim + 1)
    with fitting():
        decode_attention_fwd(
            *(q[:, 0], k, v, out[:, 0], lse, block_table, kv_end.int(), partial, splits, scale),
            page_size=k.shape[1],
            logit_cap=softcap or 0.0,
            k_scale=k_descale,
            v_scale=v_descale,
            is_mla=latent,
        )
    return out, lse[..., None]


LIMITS = FUSED | {
    "q_lens": [1],
    "strides": "rows",
    "lse": "natural",
    # The output of a sequence with no key is 0 / 0.
    "empty_rows": "any",
    "nan_padding": True,
    "compiles_for": ["dtype", "head_dim", "heads", "page_size", "strides", "softcap"],
}
NORMAL = LIMITS | {"gqa": False}
# `tl.sum(q * k)` multiplies and adds in the input dtype.
NARROW = {"precision": "narrow-sums"}
# `tl.dot` refuses a head that pads to less than 16.
GROUPED = LIMITS | {"groups": "2-", "head_dims": "9-", "value_dims": "1-"}
# The two latents that it has tiles for, each with a rotary part of 0, 32 or 64.
LATENT = GROUPED | {"shared_kv": True, "page_sizes": "16-/16", "head_dims": [512, 544, 576], "value_dims": [512]}
SMALL_LATENT = LATENT | {"head_dims": [256, 288, 320], "value_dims": [256]}

PLAIN = {"latent": False, "k_descale": None, "v_descale": None}
MLA = PLAIN | {"latent": True}
SPLITS = {"parameters": {"splits": [1, 3, 8]}}
FP8 = SPLITS | {"kv_dtypes": fp8("e4m3", "e5m2")}

decode = {
    "normal": route(paged, PLAIN | {"splits": 4}, **NORMAL | NARROW),
    "normal-f32": route(paged, PLAIN | {"splits": 3}, **NORMAL | {"dtypes": ["f32"]}),
    "grouped": route(paged, PLAIN | {"splits": 8}, **GROUPED),
    "grouped-unsplit": route(paged, PLAIN | {"splits": 1}, **GROUPED),
    "grouped-f32": route(paged, PLAIN | {"splits": 3}, **GROUPED | TF32),
    # What vLLM's own back ends call.
    "mla": route(paged, MLA, **LATENT | SPLITS),
    "mla-fp8": route(paged, {"latent": True}, **LATENT | FP8),
    # Under VLLM_BATCH_INVARIANT, they ask for one split.
    "mla-unsplit": route(paged, MLA | {"splits": 1}, **SMALL_LATENT, deterministic=True, batch_invariant=True),
    "normal-fp8": route(paged, {"latent": False}, **NORMAL | NARROW | FP8),
    "grouped-fp8": route(paged, {"latent": False}, **GROUPED | FP8),
}
