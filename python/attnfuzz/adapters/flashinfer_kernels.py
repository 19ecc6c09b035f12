"""FlashInfer's prefill and decode kernels, for one request and for a batch over a paged cache."""

from typing import Any

import flashinfer
import torch

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED, Window, refusing, sides

WORKSPACE_BYTES = 256 << 20
TOO_LARGE = ("Increase the workspace buffer size", "this configuration is not supported on")


def variant(scale: float | None, window: Window, softcap: float | None) -> dict[str, Any]:
    return {"sm_scale": scale, "window_left": sides(window)[0], "logits_soft_cap": softcap}


def prefill(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any,
    causal: bool,
    window: Window,
    softcap: float | None,
    kernel: str,
    scale: float | None = None,
) -> Any:
    options = {"custom_mask": None if mask is None else mask[0, 0], **variant(scale, window, softcap)}
    with refusing(*TOO_LARGE):
        out, lse = flashinfer.single_prefill_with_kv_cache(
            q[0], k[0], v[0], causal=causal, backend=kernel, return_lse=True, **options
        )
    return out[None], lse.T[None]


def decode(q: Any, k: Any, v: Any, *, window: Window, softcap: float | None, scale: float | None = None) -> Any:
    with refusing("Unsupported group_size"):
        out, lse = flashinfer.single_decode_with_kv_cache(
            q[0, 0], k[0], v[0], return_lse=True, **variant(scale, window, softcap)
        )
    return out[None, None], lse[None, :, None]


def page_lists(block_table: Any, kv_end: Any, page_size: int) -> tuple[Any, Any, Any]:
    """Where each sequence's pages start in one list, that list, and how full each last page is."""
    counts = (kv_end + page_size - 1) // page_size
    used = torch.arange(block_table.shape[1], device=counts.device) < counts[:, None]
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    return starts.int(), block_table[used], (kv_end - (counts - 1).clamp(min=0) * page_size).int()


def paged_prefill(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    kv_end: Any,
    block_table: Any,
    causal: bool,
    window: Window,
    softcap: float | None,
    sinks: Any,
    kernel: str,
    scale: float | None = None,
) -> Any:
    _, page_size, kv_heads, head_dim = k.shape
    workspace = q.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    if sinks is None:
        wrapper, extra = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=kernel), []
    else:
        # Sinks have a kernel variant of their own, which takes its scale as it runs and has no softcap.
        types = {"q_data_type": q.dtype, "kv_data_type": q.dtype, "head_dim_qk": head_dim, "head_dim_vo": head_dim}
        wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(
            workspace, backend=kernel, window_left=sides(window)[0], **types
        )
        extra = [sinks, head_dim**-0.5 if scale is None else scale]
    lists, sizes = page_lists(block_table, kv_end, page_size), (q.shape[1], kv_heads, head_dim, page_size)
    with refusing(*TOO_LARGE):
        wrapper.plan(
            cu_seqlens_q, *lists, *sizes, causal=causal, q_data_type=q.dtype, **variant(scale, window, softcap)
        )
        out, lse = wrapper.run(q, (k, v), *extra, return_lse=True)
    return out, lse.T


def paged_decode(
    q: Any,
    k: Any,
    v: Any,
    *,
    kv_end: Any,
    block_table: Any,
    window: Window,
    softcap: float | None,
    tensor_cores: bool,
    scale: float | None = None,
) -> Any:
    _, page_size, kv_heads, head_dim = k.shape
    workspace = q.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    # "auto" may hand the work to cuDNN.
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=tensor_cores, backend="fa2")
    lists, sizes = page_lists(block_table, kv_end, page_size), (q.shape[2], kv_heads, head_dim, page_size)
    with refusing("Unsupported group_size", *TOO_LARGE):
        wrapper.plan(*lists, *sizes, q_data_type=q.dtype, **variant(scale, window, softcap))
        out, lse = wrapper.run(q[:, 0], (k, v), return_lse=True)
    return out[:, None], lse[..., None]


# It compiles a module for each dtype and head size, with and without a window and a softcap.
LIMITS = FUSED | {"align": "bottom-right", "windows": "left", "lse": "base-2", "reuse_shape": 16, "reuse_options": 16}
FA2 = LIMITS | {"head_dims": "64-256/64,512"}
# These want contiguous inputs or, with pages, equal strides for K and V.
CUDA_CORES = LIMITS | {
    "head_dims": [64, 128, 256, 512],
    "groups": [1, 2, 3, 4, 6, 8, 16],
    "q_lens": [1],
    "contiguous": True,
}

kernels = {
    "prefill": route(prefill, {"kernel": "fa2", "mask": None, "causal": False}, batches=[1], **FA2),
    # It refuses causality with more queries than keys.
    "prefill-causal": route(
        prefill,
        {"kernel": "fa2", "mask": None, "causal": True},
        always_causal=True,
        lengths="q-at-most-kv",
        batches=[1],
        **FA2,
    ),
    # A mask replaces the causal flag.
    "prefill-mask": route(prefill, {"kernel": "fa2", "causal": False}, batches=[1], **FA2),
    "decode": route(decode, batches=[1], **CUDA_CORES),
    "paged-prefill": route(paged_prefill, {"kernel": "fa2", "sinks": None}, **FA2),
    "paged-sinks": route(paged_prefill, {"kernel": "fa2", "softcap": None}, **FA2),
    "paged-decode": route(paged_decode, {"tensor_cores": False}, **CUDA_CORES),
    "paged-decode-tensor-cores": route(paged_decode, {"tensor_cores": True}, q_lens=[1], **FA2),
}
