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
    splits: int,
    latent: bool,
) -> Any:
    (batch, _, heads, _), value_dim = q.shape, v.shape[-1]
    if latent:
        # In MLA the values are the first columns of the keys. Zeros in the query keep them out of the scores.
        q, k = torch.nn.functional.pad(q, (value_dim, 0)), torch.cat([v, k], -1)
        v = k[..., :value_dim]
    out, lse = q.new_empty(batch, heads, value_dim), q.new_empty(batch, heads, dtype=torch.float32)
    partial = lse.new_empty(batch, heads, splits, value_dim + 1)
    with fitting():
        decode_attention_fwd(
            *(q[:, 0], k, v, out, lse, block_table, kv_end.int(), partial, splits, scale),
            page_size=k.shape[1],
            logit_cap=softcap or 0.0,
            k_scale=k_descale,
            v_scale=v_descale,
            is_mla=latent,
        )
    return out[:, None], lse[..., None]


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
# The sizes of rotary part and latent that it has tiles for, and their mixtures.
LATENT = GROUPED | {"head_dims": [32, 64], "value_dims": [256, 512], "page_sizes": "16-/16"}

PLAIN = {"latent": False, "k_descale": None, "v_descale": None}
FP8 = {"kv_dtypes": fp8("e4m3", "e5m2"), "parameters": {"splits": [1, 3, 8]}}

decode = {
    "normal": route(paged, PLAIN | {"splits": 4}, **NORMAL | NARROW),
    "normal-f32": route(paged, PLAIN | {"splits": 3}, **NORMAL | {"dtypes": ["f32"]}),
    "grouped": route(paged, PLAIN | {"splits": 8}, **GROUPED),
    "grouped-unsplit": route(paged, PLAIN | {"splits": 1}, **GROUPED),
    "grouped-f32": route(paged, PLAIN | {"splits": 3}, **GROUPED | TF32),
    # What vLLM's own back ends call.
    "mla": route(paged, PLAIN | {"splits": 2, "latent": True}, **LATENT),
    "grouped-fp8": route(paged, {"latent": False}, **GROUPED | FP8),
}
