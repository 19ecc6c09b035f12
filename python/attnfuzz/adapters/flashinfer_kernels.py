"""FlashInfer's prefill, decode, latent and sparse kernels, for one request and for a batch."""

import functools
import os
from typing import Any

import flashinfer
import torch

from attnfuzz import route
from attnfuzz.adapters.gpu import FUSED, Window, refusing, sides

WORKSPACE_BYTES = 128 << 20
TOO_LARGE = ("Increase the workspace buffer size", "this configuration is not supported on")


def variant(scale: float | None, window: Window, softcap: float | None) -> dict[str, Any]:
    return {"sm_scale": scale, "window_left": sides(window)[0], "logits_soft_cap": softcap}


@functools.cache
def workspace(device: Any) -> Any:
    """One for every call, as an engine keeps it."""
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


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


def merged(q: Any, k: Any, v: Any, *, softcap: float | None, share: float, scale: float | None = None) -> Any:
    """Attends to that share of the keys and to the rest apart, as its cascades do for a common prefix."""
    cut, states = max(1, int(share * k.shape[1])), []
    for keys in (slice(cut), slice(cut, None)):
        out, lse = prefill(
            q, k[:, keys], v[:, keys], mask=None, causal=False, window=None, softcap=softcap, kernel="fa2", scale=scale
        )
        states += [out[0], lse[0].T]
    out, lse = flashinfer.merge_state(*states)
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


def descaling(q_descale: Any, k_descale: Any, v_descale: Any) -> dict[str, Any]:
    """One descale for the whole cache and one for each token are different arguments."""
    if k_descale is not None and k_descale.dim() > 1:
        return {"kv_cache_sf": (k_descale, v_descale)}
    named = {"q_scale": q_descale, "k_scale": k_descale, "v_scale": v_descale}
    return {name: descale.item() for name, descale in named.items() if descale is not None}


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
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    out: Any,
    split_pages: int | None,
    kernel: str,
    scale: float | None = None,
) -> Any:
    _, page_size, kv_heads, head_dim = k.shape
    if sinks is None:
        wrapper, extra = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(q.device), backend=kernel), []
    else:
        # Sinks have a kernel variant of their own, which takes its scale as it runs and has no softcap.
        types = {"q_data_type": q.dtype, "kv_data_type": q.dtype, "head_dim_qk": head_dim, "head_dim_vo": head_dim}
        wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(
            workspace(q.device), backend=kernel, window_left=sides(window)[0], **types
        )
        extra = [sinks, head_dim**-0.5 if scale is None else scale]
    lists, sizes = page_lists(block_table, kv_end, page_size), (q.shape[1], kv_heads, head_dim, page_size)
    descales = descaling(q_descale, k_descale, v_descale)
    options = {"q_data_type": q.dtype, "kv_data_type": k.dtype, "o_data_type": out.dtype}
    options |= {"causal": causal, "fixed_split_size": split_pages, **variant(scale, window, softcap)}
    # Older releases have no such keyword, and can still run the other routes.
    if "kv_cache_sf" in descales:
        options["use_token_head_sf"] = True
    with refusing(*TOO_LARGE):
        wrapper.plan(cu_seqlens_q, *lists, *sizes, **options)
        _, lse = wrapper.run(q, (k, v), *extra, out=out, return_lse=True, **descales)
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
    k_descale: Any,
    v_descale: Any,
    out: Any,
    split_pages: int | None,
    tensor_cores: bool,
    scale: float | None = None,
) -> Any:
    _, page_size, kv_heads, head_dim = k.shape
    # "auto" may hand the work to cuDNN.
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace(q.device), use_tensor_cores=tensor_cores, backend="fa2"
    )
    lists, sizes = page_lists(block_table, kv_end, page_size), (q.shape[2], kv_heads, head_dim, page_size)
    options = {"q_data_type": q.dtype, "kv_data_type": k.dtype, "fixed_split_size": split_pages}
    with refusing("Unsupported group_size", *TOO_LARGE):
        wrapper.plan(*lists, *sizes, **options, **variant(scale, window, softcap))
        _, lse = wrapper.run(q[:, 0], (k, v), out=out[:, 0], return_lse=True, **descaling(None, k_descale, v_descale))
    return out, lse[..., None]


def latent(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    kv_end: Any,
    block_table: Any,
    scale: float,
    causal: bool,
    k_descale: Any,
    v_descale: Any,
    kernel: str,
) -> Any:
    _, page_size, kv_heads, head_dim = k.shape
    starts, pages, _ = page_lists(block_table, kv_end, page_size)
    descales = {} if k_descale is None else {"ckv_scale": v_descale.item(), "kpe_scale": k_descale.item()}
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(workspace(q.device), backend=kernel)
    with refusing("causal tile boundary is unsupported", "native capacity is", "shared-memory bytes", *TOO_LARGE):
        wrapper.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(cu_seqlens_q, starts, pages, kv_end.int()),
            num_heads=q.shape[1] // kv_heads,
            head_dim_ckv=v.shape[3],
            head_dim_kpe=head_dim - v.shape[3],
            page_size=page_size,
            causal=causal,
            sm_scale=scale,
            q_data_type=q.dtype,
            kv_data_type=k.dtype,
            lse_mode="base2",
            scale_mode="kv-per-tensor" if descales else "default",
        )
    # Its cache has no axis for heads, so each KV head is a call.
    calls = zip(q.chunk(kv_heads, 1), k.unbind(2))
    outs, sums = zip(*(wrapper.run(query=group, kv_cache=cache, return_lse=True, **descales) for group, cache in calls))
    return torch.cat(outs, 1), torch.cat(sums, 1).T


def sparse(
    q: Any, k: Any, v: Any, *, kv_indices: Any, softcap: float | None, out: Any, kernel: str, scale: float | None = None
) -> Any:
    """The batch as one sparse matrix, whose blocks are one row by one key."""
    (batch, rows, heads, head_dim), (_, keys, kv_heads, _) = q.shape, k.shape
    listed = kv_indices >= 0
    starts = torch.nn.functional.pad(listed.sum(2).flatten().cumsum(0), (1, 0))
    columns = kv_indices + keys * torch.arange(batch, device=q.device).view(-1, 1, 1)
    wrapper = flashinfer.BlockSparseAttentionWrapper(workspace(q.device), backend=kernel)
    with refusing(*TOO_LARGE):
        wrapper.plan(
            *(starts.int(), columns[listed].int(), batch * rows, batch * keys, 1, 1, heads, kv_heads, head_dim),
            sm_scale=scale,
            logits_soft_cap=softcap,
            q_data_type=q.dtype,
            o_data_type=q.dtype,
        )
        _, lse = wrapper.run(*(x.flatten(0, 1) for x in (q, k, v)), out=out.flatten(0, 1), return_lse=True)
    return out, lse.view(batch, rows, heads).mT


LIMITS = FUSED | {"align": "bottom-right", "windows": "left", "lse": "base-2"}
# It compiles a module for each dtype and head size, with and without a window and a softcap.
LIMITS |= {"compiles_for": ["dtype", "head_dim", "window", "softcap"]}
FA2 = LIMITS | {"head_dims": "64-256/64,512"}
# These want contiguous inputs or, with pages, equal strides for K and V.
CUDA_CORES = LIMITS | {
    "head_dims": [64, 128, 256, 512],
    "groups": [1, 2, 3, 4, 6, 8, 16],
    "q_lens": [1],
    "contiguous": True,
}
COMMON_SIZES = {"head_dims": [64, 128, 256]}
FP8 = COMMON_SIZES | {"kv_dtypes": ["e4m3", "e5m2"]}
# It promises "batch-size invariant outputs" for a fixed number of pages in a split.
INVARIANT = FA2 | {"deterministic": True, "batch_invariant": True, "parameters": {"split_pages": [1, 4, 64]}}
LATENT = LIMITS | {"shared_kv": True, "head_dims": [512, 576], "value_dims": [512]}
SPARSE = LIMITS | COMMON_SIZES | {"contiguous": True}

UNQUANTISED: dict[str, Any] = {"k_descale": None, "v_descale": None}
ANY_SPLIT: dict[str, Any] = {"split_pages": None}
PLAIN = UNQUANTISED | ANY_SPLIT
PREFILL = {"kernel": "fa2", "q_descale": None, "sinks": None}

every_route = {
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
    "merged": route(merged, batches=[1], kv_lens="2-", parameters={"share": [0.1, 0.5, 0.9]}, **LIMITS | COMMON_SIZES),
    "paged-prefill": route(paged_prefill, PREFILL | PLAIN, **FA2),
    "paged-sinks": route(paged_prefill, PLAIN | {"kernel": "fa2", "q_descale": None, "softcap": None}, **FA2),
    "paged-decode": route(paged_decode, PLAIN | {"tensor_cores": False}, **CUDA_CORES),
    "paged-decode-tensor-cores": route(paged_decode, PLAIN | {"tensor_cores": True}, q_lens=[1], **FA2),
    "paged-prefill-fp8": route(paged_prefill, PREFILL | ANY_SPLIT, **LIMITS | FP8),
    "paged-prefill-by-token": route(paged_prefill, PREFILL | ANY_SPLIT, descales="token", **LIMITS | FP8),
    "paged-decode-fp8": route(paged_decode, ANY_SPLIT | {"tensor_cores": False}, **CUDA_CORES | FP8),
    "paged-prefill-invariant": route(paged_prefill, PREFILL | UNQUANTISED, **INVARIANT),
    "paged-decode-invariant": route(paged_decode, UNQUANTISED | {"tensor_cores": True}, q_lens=[1], **INVARIANT),
    "latent": route(latent, UNQUANTISED | {"kernel": "fa2"}, **LATENT),
    "sparse": route(sparse, {"kernel": "fa2"}, **SPARSE),
}


def few_modules(whole: Any, *fixed: str, **limits: Any) -> Any:
    """A route with one dtype and head size, and without the `fixed` options."""
    options = whole.given_options | {"dtypes": ["f16"], "head_dims": [64], "compiles_for": ["window"]} | limits
    return route(whole.function, whole.fixed | dict.fromkeys(fixed), **options)


# A module takes minutes to compile. These routes need ten, where all of them need hundreds.
TAKES_ALL = os.environ.get("ATTNFUZZ_FLASHINFER") == "all"
few_routes = {
    "decode": few_modules(every_route["decode"], "softcap", "window"),
    **{
        name: few_modules(every_route[name], "softcap")
        for name in ("paged-decode", "paged-prefill", "paged-decode-tensor-cores", "paged-prefill-invariant", "sparse")
    },
    **{
        name: few_modules(every_route[name], "softcap", "window")
        for name in ("prefill", "prefill-causal", "prefill-mask")
    },
    "merged": few_modules(every_route["merged"], "softcap"),
    "paged-decode-fp8": few_modules(every_route["paged-decode-fp8"], "softcap", "window", kv_dtypes=["e4m3"]),
    "latent": few_modules(every_route["latent"], head_dims=[576]),
}
kernels = every_route if TAKES_ALL else few_routes
