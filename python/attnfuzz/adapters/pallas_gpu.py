"""JAX's Pallas attention kernels for GPUs, under the Pallas interpreter."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu.attention import BlockSizes, mha
from jax.experimental.pallas.ops.gpu.decode_attention import gqa

from attnfuzz import route


def prefill(q: Any, k: Any, v: Any, *, causal: bool, blocks: tuple[int, int], scale: float | None = None) -> Any:
    # Queries and keys share one array of segment ids, so ids cannot hide a key from every row.
    options = {} if scale is None else {"sm_scale": scale}
    sizes = dataclasses.replace(BlockSizes.get_default(), block_q=blocks[0], block_k=blocks[1])
    return mha(q, k, v, None, causal=causal, block_sizes=sizes, interpret=True, **options)


# Outside `jit`, the backward kernels would be compiled again on every call.
@functools.partial(jax.jit, static_argnames=("causal", "blocks", "scale"))
def pulled_back(q: Any, k: Any, v: Any, d_out: Any, causal: bool, blocks: tuple[int, int], scale: float | None) -> Any:
    out, pull_back = jax.vjp(functools.partial(prefill, causal=causal, blocks=blocks, scale=scale), q, k, v)
    return out, *pull_back(d_out)


def backward(
    q: Any, k: Any, v: Any, *, causal: bool, d_out: Any, blocks: tuple[int, int], scale: float | None = None
) -> Any:
    if d_out is None:
        return prefill(q, k, v, causal=causal, blocks=blocks, scale=scale)
    return pulled_back(q, k, v, d_out, causal, blocks, scale)


def with_lse(q: Any, k: Any, v: Any, *, causal: bool, scale: float | None = None) -> Any:
    options = {} if scale is None else {"sm_scale": scale}
    return mha(q, k, v, None, causal=causal, interpret=True, return_residuals=True, **options)


def decode(q: Any, k: Any, v: Any, *, kv_start: Any, kv_end: Any, splits: int, scale: float | None = None) -> Any:
    out = gqa(q[:, 0], k, v, start_idx=kv_start, kv_seq_len=kv_end, sm_scale=scale, k_splits=splits, interpret=True)
    return out[:, None]


def residuals(q: Any, k: Any, v: Any, *, kv_start: Any, kv_end: Any, splits: int, scale: float | None = None) -> Any:
    """The caller divides, as one does who merges the results of several devices."""
    options = {"sm_scale": scale, "k_splits": splits, "return_residuals": True, "normalize_output": False}
    out, (total, largest) = gqa(q[:, 0], k, v, start_idx=kv_start, kv_seq_len=kv_end, interpret=True, **options)
    return (out / total[..., None]).astype(q.dtype)[:, None], (largest + jnp.log(total))[..., None]


LIMITS: dict[str, Any] = {
    "arrays": "jax",
    "emulated": True,
    "layout": "bshd",
    "same_value_dim": True,
    "reuse_shape": 32,
    "reuse_options": 32,
}
PREFILL = LIMITS | {"align": "top-left", "precision": "f32-scores"}
# Three kernels are compiled for each shape.
BACKWARD: dict[str, Any] = {"function": backward, "reuse_shape": 96, "reuse_options": 96}


def prefill_route(*blocks: int, function: Any = prefill, **more: Any) -> Any:
    q_lens, kv_lens = (f"1-{block},{2 * block}-/{block}" for block in blocks)
    return route(function, {"blocks": blocks}, **PREFILL | {"q_lens": q_lens, "kv_lens": kv_lens} | more)


def decode_route(function: Any, splits: int, **more: Any) -> Any:
    # The splits are equal, and each is one block of 16 to 128 keys or several of 128.
    kv_lens = f"{16 * splits}-{128 * splits}/{splits},{256 * splits}-/{128 * splits}"
    # They are merged in the input dtype, which is more rounding than "f32-scores" allows.
    limits = LIMITS | more | {"gqa": True, "q_lens": [1], "kv_lens": kv_lens}
    # The output of a sequence with no key is 0 / 0.
    return route(function, {"splits": splits}, empty_rows="any", **limits)


kernels = {
    "mha": prefill_route(128, 128),
    "decode": decode_route(decode, 16),
    "mha-tall-blocks": prefill_route(32, 16),
    "mha-wide-blocks": prefill_route(16, 32),
    "decode-two-splits": decode_route(decode, 2),
    "decode-residuals": decode_route(residuals, 4, lse="natural"),
    # It refuses to differentiate a call that returns the log-sum-exp.
    "mha-lse": route(with_lse, lse="base-2", q_lens="1-128,256-/128", kv_lens="1-128,256-/128", **PREFILL),
    # The backward pass refuses lengths that make different numbers of its blocks of 32.
    "mha-backward": prefill_route(128, 128, lengths="equal", **BACKWARD),
    "mha-backward-one-block": prefill_route(128, 128, q_lens="1-32", kv_lens="1-32", **BACKWARD),
}
