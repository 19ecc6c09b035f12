"""SGLang's Triton kernels for DeepSeek's sparse attention, in which each row lists the latent keys that it sees."""

from typing import Any

import torch
import triton

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED
from attnfuzz.adapters.packages import skip_init
from attnfuzz.adapters.sglang_common import LATENT, skip_engine
from attnfuzz.adapters.triton_kernels import fitting

skip_engine()
skip_init("sglang.kernels.ops.attention.dsa")

from sglang.kernels.ops.attention.dsa.triton_sparse_mla_prefill import sparse_mla_prefill  # noqa: E402


def listed(q: Any, k: Any, v: Any, *, kv_indices: Any, scale: float, union: int) -> Any:
    """The kernels have one pool of keys and no KV heads, so each head of each sequence takes its own part of it."""
    (batch, kv_heads, kv_len, _), value_dim = k.shape, v.shape[3]
    if union:
        # It takes the other kernel unless the length of a list is a power of two, and compiles for each length.
        width = max(64, triton.next_power_of_2(kv_indices.shape[2]))
        kv_indices = torch.nn.functional.pad(kv_indices, (0, width - kv_indices.shape[2]), value=-1)
    starts = kv_len * torch.arange(batch * kv_heads, dtype=torch.int32, device=k.device).view(batch, kv_heads, 1, 1)
    slots = torch.where(kv_indices[:, None] < 0, -1, kv_indices[:, None] + starts)
    tokens = q.unflatten(1, (kv_heads, -1)).transpose(2, 3)
    with fitting():
        out = sparse_mla_prefill(
            tokens.flatten(0, 2), k.flatten(0, 2), slots.flatten(0, 2), scale, value_dim, union=union
        )
    return out.unflatten(0, tokens.shape[:3]).transpose(2, 3).flatten(1, 2)


LIMITS = FUSED | LATENT | {"dtypes": ["bf16"], "layout": "bhsd", "empty_rows": "zero", "compiles_for": ["group"]}

sparse = {
    "per-token": route(listed, {"union": 0}, **LIMITS),
    # Two or four tokens share their keys, and must have 16 or 32 heads between them.
    "union": route(listed, **LIMITS, groups=[8], parameters={"union": [2, 4]}),
}
