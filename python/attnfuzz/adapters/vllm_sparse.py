"""vLLM's Triton kernel for latent attention to the top-k keys. It is written for Intel's GPUs, in portable Triton."""

from typing import Any

import torch

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED
from attnfuzz.adapters.packages import skip_init
from attnfuzz.adapters.triton_kernels import fitting

skip_init("vllm")

from vllm.v1.attention.ops.xpu_mla_sparse import triton_bf16_mla_sparse_interface  # noqa: E402


def slots(kv_indices: Any, keys: int) -> Any:
    """The lists as `[tokens,1,n]`, counted through the whole cache. It compiles for each n, a multiple of 16."""
    batch, _, listed = kv_indices.shape
    starts = keys * torch.arange(batch, dtype=torch.int32, device=kv_indices.device)
    indices = torch.where(kv_indices < 0, -1, kv_indices + starts[:, None, None])
    width = max(16, 1 << (listed - 1).bit_length())
    return torch.nn.functional.pad(indices, (0, width - listed), value=-1).flatten(0, 1)[:, None]


def listed(q: Any, k: Any, v: Any, *, kv_indices: Any, scale: float) -> Any:
    (batch, keys, kv_heads, head_dim), value_dim = k.shape, v.shape[-1]
    indices = slots(kv_indices, keys)
    # It takes one KV head at a time.
    groups = zip(q.flatten(0, 1).chunk(kv_heads, 1), k.flatten(0, 1).chunk(kv_heads, 1), strict=True)
    with fitting():
        results = [
            triton_bf16_mla_sparse_interface(queries, cache, indices, scale, value_dim, head_dim - value_dim)
            for queries, cache in groups
        ]
    out, _, lse = (torch.cat(parts, 1).unflatten(0, (batch, -1)) for parts in zip(*results, strict=True))
    return out, lse.transpose(1, 2)


LIMITS = FUSED | {
    "dtypes": ["bf16"],
    "shared_kv": True,
    # With and without the rotary part.
    "head_dims": [512, 576],
    "value_dims": [512],
    "strides": "rows",
    "empty_rows": "zero",
    "lse": "natural",
    "compiles_for": ["head_dim", "heads", "strides"],
}

sparse = {"listed": route(listed, **LIMITS)}
