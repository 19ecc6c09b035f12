"""SGLang's Triton decoding: one kernel for plain heads, one for grouped heads, and one that joins their splits."""

from typing import Any

import torch
import triton

from attnfuzz import route
from attnfuzz.adapters.sglang_common import BIAS, F32, HALF, by_distance, skip_engine, slots
from attnfuzz.adapters.triton_kernels import fitting

skip_engine()

from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd  # noqa: E402
from sglang.kernels.ops.attention.metadata import get_num_kv_splits_triton  # noqa: E402
from sglang.kernels.ops.attention.score_mod import relative_bias_score_mod  # noqa: E402


def scheduled(lengths: Any, q_heads: int, kv_heads: int, most: int) -> Any:
    """The number of splits that SGLang picks for each sequence."""
    splits, batch = torch.empty_like(lengths), len(lengths)
    cores = torch.cuda.get_device_properties(lengths.device).multi_processor_count
    get_num_kv_splits_triton[(1,)](
        *(splits, lengths, batch, 1, q_heads, kv_heads, most, cores), max(256, triton.next_power_of_2(batch))
    )
    return splits


def paged(
    q: Any,
    k: Any,
    v: Any,
    *,
    block_table: Any,
    kv_start: Any,
    kv_end: Any,
    scale: float,
    softcap: float | None,
    sinks: Any,
    bias: Any,
    splits: int,
    is_static: bool,
    with_lse: bool,
    has_mla: bool,
) -> Any:
    """The kernels have no window: SGLang lists only the keys inside it, as `kv_start` does here."""
    (batch, _, heads, _), (_, page_size, kv_heads, value_dim) = q.shape, v.shape
    kv_indptr, kv_indices = slots(block_table, page_size, kv_start, kv_end)
    lengths = kv_indptr.diff()
    out = torch.empty((batch, heads, value_dim), dtype=q.dtype, device=q.device)
    parts = torch.empty((batch, heads, splits, value_dim), dtype=torch.float32, device=q.device)
    lses = torch.empty((batch, heads, splits), dtype=torch.float32, device=q.device)
    if with_lse:
        # This and the sum below are how SGLang gets a log-sum-exp when it spreads the keys over GPUs.
        lses.fill_(-torch.inf)
    with fitting():
        decode_attention_fwd(
            *(q[:, 0], k.flatten(0, 1), v.flatten(0, 1), out, kv_indptr, kv_indices, parts, lses),
            torch.full_like(lengths, splits) if is_static else scheduled(lengths, heads, kv_heads, splits),
            *(splits, scale, 1.0, 1.0),
            logit_cap=softcap or 0.0,
            sinks=sinks,
            has_mla=has_mla,
            page_size=page_size,
            score_mod=None if bias is None else relative_bias_score_mod,
            aux_tensors=None if bias is None else [by_distance(bias, heads, torch.ones_like(kv_end), kv_end)],
        )
    return (out[:, None], lses.logsumexp(2, keepdim=True)) if with_lse else out[:, None]


def latent(
    q: Any, k: Any, v: Any, *, block_table: Any, kv_start: Any, kv_end: Any, scale: float, softcap: float | None
) -> Any:
    """MLA's values are the first columns of its keys. So V goes before K, and as many zeros go before Q."""
    width, cache = v.shape[3], torch.cat([v, k], 3)
    q, k, v = torch.nn.functional.pad(q, (width, 0)), cache, cache[..., :width]
    given = {"block_table": block_table, "kv_start": kv_start, "kv_end": kv_end, "scale": scale, "softcap": softcap}
    return paged(q, k, v, sinks=None, bias=None, **given, **BY_DEFAULT | {"has_mla": True})


LIMITS = HALF | BIAS | {"q_lens": [1]}
LIMITS |= {"compiles_for": ["dtype", "head_dim", "heads", "page_size", "strides", "softcap", "modifiers"]}
# This kernel rounds each product `q * k` to the input dtype, and has no `tl.dot`.
PLAIN = LIMITS | {"gqa": False, "dtypes": ["f32", "f16", "bf16"], "head_dims": "1-", "precision": "default"}
GROUPED = LIMITS | {"groups": "2-"}
# The scheduler divides by the shortest length, which SGLang keeps above 0.
SCHEDULED = {"empty_sequences": False}
# Without the scheduler a sequence may have no key, and its output is then 0 / 0.
LSE = {"lse": "natural", "empty_lse": "-inf", "empty_rows": "any"}

# 8 splits at most is SGLang's default.
BY_DEFAULT: dict[str, Any] = {"splits": 8, "is_static": False, "with_lse": False, "has_mla": False}
# That log-sum-exp is taken before the sink is added.
STATIC = BY_DEFAULT | {"splits": 3, "is_static": True, "with_lse": True, "sinks": None, "bias": None}

decode = {
    "plain": route(paged, BY_DEFAULT, **PLAIN | SCHEDULED),
    "plain-static": route(paged, STATIC, **PLAIN | LSE),
    "grouped": route(paged, BY_DEFAULT, **GROUPED | SCHEDULED),
    "grouped-static": route(paged, STATIC, **GROUPED | LSE),
    # A block takes 16 heads, and larger groups are seldom drawn.
    "grouped-wide": route(paged, BY_DEFAULT, **GROUPED | SCHEDULED | {"groups": [20, 24, 32, 48]}),
    "grouped-f32": route(paged, BY_DEFAULT, **GROUPED | SCHEDULED | F32),
    "mla": route(latent, **GROUPED | SCHEDULED | {"head_dims": [64], "value_dims": [512]}),
}
