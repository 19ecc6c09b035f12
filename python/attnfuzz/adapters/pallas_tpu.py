"""JAX's Pallas flash attention for TPUs, which torch_xla also calls, under the TPU interpreter."""

import os
from typing import Any

# With FMA, the CPU compiler keeps `s * scale - max` unrounded. For a score of -1e30 that is 1e22 where the kernel's own
# steps give 0, and the NaN that follows would be the interpreter's fault. AVX is the last instruction set without FMA.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_max_isa=AVX"

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.tpu.flash_attention import BlockSizes, SegmentIds, flash_attention

from attnfuzz import route


def interpreted(q: Any, k: Any, v: Any, scale: float | None, d_out: Any = None, **options: Any) -> Any:
    if scale is not None:
        options["sm_scale"] = scale
    # A kernel that raised leaves its simulated memory behind, which would fail the next case too.
    tpu.reset_tpu_interpret_mode_state()
    with tpu.force_tpu_interpret_mode():
        if d_out is None:
            return flash_attention(q, k, v, **options).block_until_ready()
        # The backward kernels must be traced in this mode too.
        out, pull_back = jax.vjp(lambda *inputs: flash_attention(*inputs, **options), q, k, v)
        return jax.block_until_ready((out, *pull_back(d_out)))


def native(q: Any, k: Any, v: Any, *, causal: bool, scale: float | None = None) -> Any:
    return interpreted(q, k, v, scale, causal=causal)


def segments(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool,
    kv_start: Any,
    kv_end: Any,
    d_out: Any,
    block: int,
    scale: float | None = None,
) -> Any:
    columns = jnp.arange(k.shape[2])
    valid = (columns >= kv_start[:, None]) & (columns < kv_end[:, None])
    ids = SegmentIds(q=jnp.ones((q.shape[0], q.shape[2]), jnp.int32), kv=valid.astype(jnp.int32))
    blocks = BlockSizes(
        block_q=128,
        block_k_major=block,
        block_k=128,
        block_b=1,
        block_q_major_dkv=128,
        block_k_major_dkv=block,
        block_k_dkv=128,
        block_q_dkv=128,
        block_k_major_dq=block,
        block_k_dq=128,
        block_q_dq=128,
    )
    return interpreted(q, k, v, scale, d_out, causal=causal, segment_ids=ids, block_sizes=blocks)


def bias(q: Any, k: Any, v: Any, *, causal: bool, mask: Any, scale: float | None = None) -> Any:
    # Finite even once scaled, like the kernel's own mask value: it has no guard for a block that is all -inf.
    ab = jnp.broadcast_to(jnp.where(mask, 0.0, -1e30), (*q.shape[:3], k.shape[2]))
    return interpreted(q, k, v, scale, causal=causal, ab=ab)


def added(q: Any, k: Any, v: Any, *, causal: bool, bias: Any, d_out: Any, scale: float | None = None) -> Any:
    ab = None if bias is None else before_scaling(bias, scale or 1.0)
    return interpreted(q, k, v, scale, d_out, causal=causal, ab=ab)


def before_scaling(bias: Any, scale: float) -> Any:
    """The kernel scales the bias too. Undoing that must not turn the lowest finite value into -inf."""
    floor = jnp.finfo(bias.dtype).min / 2 * min(scale, 1.0)
    return jnp.where(jnp.isfinite(bias), jnp.maximum(bias, floor), bias) / scale


LIMITS: dict[str, Any] = {
    "arrays": "jax",
    "emulated": True,
    "align": "top-left",
    "q_lens": "128-",
    "kv_lens": "128-/128",
    "head_dims": "1-128,256-/128",
    "precision": "f32-scores",
    "reuse_shape": 16,
    "reuse_options": 16,
}

flash = {
    "native": route(native, **LIMITS),
    "segments": route(segments, {"block": 128, "d_out": None}, **LIMITS),
    # The bias is added before the scale is applied, so only a positive scale leaves it hiding keys.
    "bias": route(bias, scales="positive", **LIMITS),
    # Two steps of the inner loop for each block that is fetched.
    "wide-blocks": route(segments, {"block": 256, "d_out": None}, **LIMITS | {"kv_lens": "256-/256"}),
    # A single block of keys has its own kernel, which takes any head size.
    "one-block": route(native, **LIMITS | {"kv_lens": [128], "head_dims": "1-"}),
    # The backward kernels refuse a last block of queries that is not full.
    "backward": route(segments, {"block": 128}, **LIMITS | {"q_lens": "128-/128"}),
    "added": route(
        added, scales="positive", bias_dtypes="f32", bias_broadcast=False, **LIMITS | {"q_lens": "128-/128"}
    ),
}
