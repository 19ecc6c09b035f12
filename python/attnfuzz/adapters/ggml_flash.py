"""llama.cpp's `ggml_flash_attn_ext`, on its CPU, Vulkan and CUDA back ends."""

import math
from typing import Any

import numpy as np

from attnfuzz import Unsupported, busy, route
from attnfuzz.adapters.ggml_library import Q8_0, Graph, started

PRECISION_F32 = 10


def attend(
    q: Any, k: Any, v: Any, mask: Any, device: str, scale: float, softcap: float | None, sinks: Any, multiples: Any
) -> Any:
    """As llama.cpp calls it: Q and the output in f32, and each token's heads side by side."""
    if mask is not None:
        rows, keys = (-size % multiple for size, multiple in zip(mask.shape[2:], multiples))
        k, v = (np.concatenate([x, np.zeros((len(x), keys, *x.shape[2:]), x.dtype)], 1) for x in (k, v))
        mask = np.pad(mask, [(0, 0), (0, 0), (0, rows), (0, keys)], constant_values=-np.inf)
    with Graph(device) as graph:
        ggml, context = graph.ggml, graph.context
        tensors = [graph.tensor(q.astype("f4")), graph.tensor(k)]
        if v.shape[3] < k.shape[3]:
            # In latent attention V is the start of K, and the CUDA kernel counts on that.
            strides = [k.itemsize * math.prod(k.shape[axis:]) for axis in (3, 2, 1)]
            tensors.append(ggml.view_4d(context, tensors[1], *v.shape[::-1], *strides, 0))
        else:
            tensors.append(graph.tensor(v))
        inputs = [ggml.permute(context, tensor, 0, 2, 1, 3) for tensor in tensors]
        added = None if mask is None else graph.tensor(mask.astype("f2"))
        out = ggml.flash_attn_ext(context, *inputs, added, scale, 0.0, softcap or 0.0)
        ggml.flash_attn_ext_set_prec(out, PRECISION_F32)
        ggml.flash_attn_ext_add_sinks(out, None if sinks is None else graph.tensor(sinks))
        return graph.compute(out, (*q.shape[:3], v.shape[3] * (32 if v.dtype == Q8_0 else 1))).astype(q.dtype)


def unmasked(q: Any, k: Any, v: Any, *, scale: float, softcap: float | None, sinks: Any, device: str) -> Any:
    return attend(q, k, v, None, device, scale, softcap, sinks, None)


def masked(
    q: Any, k: Any, v: Any, *, scale: float, mask: Any, softcap: float | None, sinks: Any, multiples: Any, device: str
) -> Any:
    return attend(q, k, v, np.where(mask, 0, -np.inf), device, scale, softcap, sinks, multiples)


def biased(q: Any, k: Any, v: Any, *, scale: float, bias: Any, device: str) -> Any:
    # A mask may repeat over sequences and heads, but not over rows or keys.
    mask = None if bias is None else np.broadcast_to(bias, (*bias.shape[:2], q.shape[1], k.shape[1]))
    return attend(q, k, v, mask, device, scale, None, None, (1, 1))


def blocks(codes: Any, descales: Any) -> Any:
    """Every block of 32 codes gets its token's descale, in f16."""
    if not ((descales >= 2**-14) & (descales < 2**9)).all():
        raise Unsupported("a descale is outside the range of q8_0")
    result = np.empty((*codes.shape[:3], codes.shape[3] // 32), Q8_0)
    result["descale"], result["codes"] = descales[..., None], codes.reshape(*result.shape, 32)
    return result


def quantised(
    q: Any, k: Any, v: Any, *, scale: float, mask: Any, k_descale: Any, v_descale: Any, multiples: Any, device: str
) -> Any:
    cache = blocks(k, k_descale), blocks(v, v_descale)
    return attend(q, *cache, np.where(mask, 0, -np.inf), device, scale, None, None, multiples)


def routes(device: str, head_dims: Any, **limits: Any) -> dict[str, Any]:
    limits |= {"arrays": "numpy", "layout": "bshd", "contiguous": True, "dtypes": ["f16"], "gqa": True}
    # Each back end may keep its sums of an f16 V in f16, whatever precision is asked for.
    limits |= {"precision": "narrow-sums", "empty_rows": "any", "head_dims": head_dims}
    limits |= {"versions": {"ggml": started(device).version().decode()}}
    # llama.cpp pads its cache to a multiple of 256 tokens, and the fastest kernels take no other. A mask may
    # have spare rows too.
    exact, cache, padded = ({"device": device, "multiples": each} for each in [(1, 1), (1, 256), (64, 256)])
    latent = {"shared_kv": True, "groups": [16, 20, 32], "head_dims": [576], "value_dims": [512]}
    int8 = {"kv_dtypes": ["int8"], "descales": "token", "precision": "int8-queries", "head_dims": [64, 128, 256]}
    return {
        "cache": route(masked, cache, **limits),
        "spare-rows": route(masked, padded, **limits),
        "unpadded": route(masked, exact, **limits),
        "unmasked": route(unmasked, {"device": device}, **limits),
        "bias": route(biased, {"device": device}, **limits),
        "q8_0": route(quantised, padded, **limits | int8),
        "latent": route(masked, padded, **limits | latent),
    }


def __getattr__(name: str) -> dict[str, Any]:
    """Each back end's routes, so that only its own device is started."""
    if name == "cpu":
        return routes("CPU", "1-256")
    if name == "cuda":
        # FATTN_KQ_MAX_OFFSET, in fattn-common.cuh, keeps the weights 8 times below 1 so that f16 sums do not overflow.
        head_dims = [40, 64, 72, 80, 96, 112, 128, 256]
        return routes("CUDA0", head_dims, headroom=8, hardware=started("CUDA0").description)
    if name == "vulkan":
        card = started("Vulkan0").description
        place = {"emulated": True} if "llvmpipe" in card else {"hardware": card}
        if "llvmpipe" in card:
            # It compiles a shader inside the first call that uses it, which takes over a minute for a latent head.
            busy.COMPILERS.append(Graph.__module__)
        return routes("Vulkan0", "8-256/8", compiles_for=["head_dim", "softcap", "modifiers"], **place)
    raise AttributeError(name)
