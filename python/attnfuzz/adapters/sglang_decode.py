"""SGLang's Triton decoding: one kernel for plain heads, one for grouped heads, and one that joins their splits."""

from typing import Any

import torch
import triton

from attnfuzz import route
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
    skip_engine,
    slots,
)
from attnfuzz.adapters.triton_kernels import fitting, fp8

skip_engine()

from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd  # noqa: E402
from sglang.kernels.ops.attention.metadata import get_num_kv_splits_triton  # noqa: E402
from sglang.kernels.ops.attention.score_mod import relative_bias_score_mod  # noqa: E402

# The model's longest sequence, which bounds the number of splits under deterministic inference.
CONTEXT = 2048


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
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    out: Any,
    splits: int,
    is_static: bool,
    tile: int | None,
    with_lse: bool,
    has_mla: bool,
) -> Any:
    """The kernels have no window: SGLang lists only the keys inside it, as `kv_start` does here."""
    (batch, _, heads, _), (_, page_size, kv_heads, value_dim) = q.shape, v.shape
    kv_indptr, kv_indices = slots(block_table, page_size, kv_start, kv_end)
    lengths = kv_indptr.diff()
    if tile is not None:
        # Under deterministic inference a sequence's splits follow from its own length alone.
        splits, each = triton.cdiv(CONTEXT, tile), (lengths + tile - 1) // tile
    else:
        each = torch.full_like(lengths, splits) if is_static else scheduled(lengths, heads, kv_heads, splits)
    parts = torch.empty((batch, heads, splits, value_dim), dtype=torch.float32, device=q.device)
    lses = torch.empty((batch, heads, splits), dtype=torch.float32, device=q.device)
    if with_lse:
        # This and the sum below are how SGLang gets a log-sum-exp when it spreads the keys over GPUs.
        lses.fill_(-torch.inf)
    with fitting():
        decode_attention_fwd(
            *(q[:, 0].to(out.dtype), k.flatten(0, 1), v.flatten(0, 1), out[:, 0], kv_indptr, kv_indices, parts, lses),
            *(each, splits, scale, factor(q_descale, k_descale), factor(v_descale)),
            logit_cap=softcap or 0.0,
            sinks=sinks,
            has_mla=has_mla,
            page_size=page_size,
            score_mod=None if bias is None else relative_bias_score_mod,
            aux_tensors=None if bias is None else [by_distance(bias, heads, torch.ones_like(kv_end), kv_end)],
        )
    return (out, lses.logsumexp(2, keepdim=True)) if with_lse else out


LIMITS = HALF | BIAS | {"q_lens": [1]}
LIMITS |= {"compiles_for": ["dtype", "head_dim", "heads", "page_size", "strides", "softcap", "modifiers"]}
# This kernel rounds each product `q * k` to the input dtype, and has no `tl.dot`.
PLAIN = LIMITS | {"gqa": False, "dtypes": ["f32", "f16", "bf16"], "head_dims": "1-", "precision": "default"}
GROUPED = LIMITS | {"groups": "2-"}
# The scheduler divides by the shortest length, which SGLang keeps above 0.
SCHEDULED = {"empty_sequences": False}
# Without the scheduler a sequence may have no key, and its output is then 0 / 0.
# That log-sum-exp is taken before the sink is added.
STATIC: dict[str, Any] = {"lse": "natural", "empty_lse": "-inf", "empty_rows": "any", "lse_without_sinks": True}
STATIC |= {"parameters": {"splits": [3, 1, 8, 16]}}
# 256 is the default of SGLANG_TRITON_DECODE_SPLIT_TILE_SIZE.
TILED = SCHEDULED | PROMISES | {"kv_lens": f"1-{CONTEXT}", "parameters": {"tile": [256, 100]}}

MODE: dict[str, Any] = {"is_static": False, "with_lse": False, "has_mla": False}
# 8 splits at most is SGLang's default.
SCHEDULER = MODE | {"splits": 8, "tile": None}
EVEN_SPLITS = MODE | {"is_static": True, "with_lse": True, "tile": None}
BY_DEFAULT = SCHEDULER | UNQUANTISED
DETERMINISTIC = MODE | UNQUANTISED | {"splits": 0}
MLA = {"has_mla": True, "sinks": None, "bias": None}

decode = {
    "plain": route(paged, BY_DEFAULT, **PLAIN | SCHEDULED),
    "plain-static": route(paged, EVEN_SPLITS | UNQUANTISED, **PLAIN | STATIC),
    "grouped": route(paged, BY_DEFAULT, **GROUPED | SCHEDULED),
    "grouped-static": route(paged, EVEN_SPLITS | UNQUANTISED, **GROUPED | STATIC),
    # A block takes 16 heads, and larger groups are seldom drawn.
    "grouped-wide": route(paged, BY_DEFAULT, **GROUPED | SCHEDULED | {"groups": [20, 24, 32, 48]}),
    "grouped-f32": route(paged, BY_DEFAULT, **GROUPED | SCHEDULED | F32),
    "mla": route(paged, BY_DEFAULT | MLA, **GROUPED | SCHEDULED | LATENT),
    "plain-deterministic": route(paged, DETERMINISTIC, **PLAIN | TILED),
    "grouped-deterministic": route(paged, DETERMINISTIC, **GROUPED | TILED),
    # This kernel casts neither Q nor its weights to fp8.
    "plain-fp8": route(paged, EVEN_SPLITS | {"q_descale": None}, **PLAIN | STATIC, kv_dtypes=fp8("e4m3", "e5m2")),
    "grouped-fp8": route(paged, EVEN_SPLITS, **GROUPED | STATIC | fp8_dots()),
    "mla-fp8": route(paged, SCHEDULER | MLA, **GROUPED | SCHEDULED | fp8_dots() | LATENT),
}
