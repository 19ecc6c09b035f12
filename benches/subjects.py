"""The functions that both harnesses are set on."""

import ctypes
import json
import os
import time
from typing import Any

import numpy as np

from attnfuzz import backend

Window = tuple[int | None, int | None] | None
LOG = os.environ.get("LOG")
# A mapped file, since a worker is killed and cannot write at its end.
CLOCK = memoryview(np.memmap(os.environ["CLOCK"], "f8", "w+", shape=1) if "CLOCK" in os.environ else np.zeros(1))
FAULTS = [
    "window-exclusive",
    "window-zero-is-off",
    "scale-missing",
    "scale-twice",
    "top-left",
    "no-diagonal",
    "last-key-lost",
    "heads-interleaved",
    "head-tail-lost",
    "no-maximum",
    "finite-mask",
    "narrow-sum",
]
LONG_FAULTS = ["second-tile-first-key", "key-index-in-8-bits", "no-rescale-after-384", "split-after-512"]
# Like the peer, attnfuzz is told not to judge a row that sees no key.
like_planted = backend(
    arrays="numpy", dtypes=["f32", "f16"], gqa=True, align="bottom-right", same_value_dim=True, empty_rows="any"
)


@like_planted
def planted(q: Any, k: Any, v: Any, *, scale: float, causal: bool, window: Window) -> Any:
    """Attention with the fault that FAULT names, or with none."""
    fault, dtype, (rows, keys) = os.environ.get("FAULT"), q.dtype, (q.shape[2], k.shape[2])
    heads = np.arange(q.shape[1])
    heads = heads % k.shape[1] if fault == "heads-interleaved" else heads // (q.shape[1] // k.shape[1])
    q, k, v = q.astype(np.float32), k.astype(np.float32)[:, heads], v.astype(np.float32)[:, heads]
    if fault == "head-tail-lost" and q.shape[3] > 16:
        q, k = (x[..., : q.shape[3] // 16 * 16] for x in (q, k))
    scores = q @ k.swapaxes(2, 3) * np.float32({"scale-missing": 1, "scale-twice": scale**2}.get(fault or "", scale))
    ahead = np.arange(keys) - np.arange(rows)[:, None] - (0 if fault == "top-left" else keys - rows)
    left, right = window or (None, None)
    seen = (ahead <= -(fault == "no-diagonal")) | (not causal)
    if left is not None and (left or fault != "window-zero-is-off"):
        seen &= -ahead <= left - (fault == "window-exclusive")
    if right is not None:
        seen &= ahead <= right
    if fault == "last-key-lost" and keys > 1 and keys % 64 == 1:
        seen[:, -1] = False
    if fault == "second-tile-first-key":
        seen[:, 128:129] = False
    if fault == "key-index-in-8-bits":
        v = v[:, :, np.arange(keys) % 256]
    if fault == "no-rescale-after-384" and keys > 384:
        scores[..., :384] += np.maximum(scores[..., 384:].max(-1) - scores[..., :384].max(-1), 0)[..., None]
    if fault == "split-after-512" and keys > 512:
        seen[:, keys // 2] = False
    scores = np.where(seen, scores, np.float32(-1e4 if fault == "finite-mask" else -np.inf))
    with np.errstate(all="ignore"):
        weights = np.exp(scores - (0 if fault == "no-maximum" else scores.max(-1, keepdims=True, initial=-3e38)))
        if fault == "narrow-sum":
            return (weights @ v / weights.astype(dtype).cumsum(-1)[..., -1:]).astype(dtype)
        return (weights @ v / weights.sum(-1, keepdims=True)).astype(dtype)


@backend(arrays="numpy", dtypes=["f32"], same_value_dim=True, q_lens=[1], kv_lens=[1], head_dims=[8], batches=[1])
def free(q: Any, k: Any, v: Any) -> Any:
    """With one key the answer is V, so all the time is the harness's."""
    return v


@backend(gqa=True, same_value_dim=True, align="top-left", contiguous=True, scales="positive", precision="f32-scores")
def flash(q: Any, k: Any, v: Any, *, scale: float, causal: bool) -> Any:
    """PyTorch's CPU flash kernel. With LOG set it records each case, and with CLOCK set it adds up its own time."""
    import torch

    start = time.perf_counter()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
    CLOCK[0] += time.perf_counter() - start
    if LOG:
        with open(LOG, "a") as file:
            print(json.dumps([q.shape, k.shape, str(q.dtype), scale, causal]), file=file)
    return out


@backend(align="top-left", backward=True, dtypes=["f32", "bf16"])
def eager(q: Any, k: Any, v: Any, *, scale: float, causal: bool) -> Any:
    """Attention in PyTorch's operators, with autograd. Under any FAULT, dK is twice what it should be."""
    import torch

    k = 2 * k - k.detach() if os.environ.get("FAULT", "none") != "none" else k
    scores = q.float() @ k.float().mT * scale
    hidden = torch.arange(k.shape[2]) > torch.arange(q.shape[2])[:, None]
    return (scores.masked_fill(hidden & causal, -torch.inf).softmax(-1) @ v.float()).to(q.dtype)


@backend(gqa=True, same_value_dim=True, align="top-left", contiguous=True, scales="positive")
def crashing(q: Any, k: Any, v: Any, *, scale: float, causal: bool) -> Any:
    if causal and k.shape[2] > 70:
        ctypes.string_at(0)
    return flash(q, k, v, scale=scale, causal=causal)


@like_planted
def sleeping(q: Any, k: Any, v: Any, *, scale: float, causal: bool) -> Any:
    time.sleep(0.3)
    return planted(q, k, v, scale=1.2 * scale, causal=causal, window=None)


@backend(arrays="numpy", dtypes=["f32", "f16"], align="top-left")
def looping(q: Any, k: Any, v: Any, *, scale: float, causal: bool) -> Any:
    """Correct, with a step of Python for each product."""
    out = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    for batch, head, row in np.ndindex(q.shape[:3]):
        keys = k[batch, head, : row + 1 if causal else None]
        scores = np.array([scale * sum(float(x) * float(y) for x, y in zip(q[batch, head, row], key)) for key in keys])
        weights = np.exp(scores - scores.max())
        out[batch, head, row] = weights @ v[batch, head, : len(keys)].astype("f8") / weights.sum()
    return out
