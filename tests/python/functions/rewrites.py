"""One fused attention in NumPy, and rewrites of it that are all within the bound."""

import ml_dtypes
import numpy as np

from attnfuzz import backend

halves = backend(arrays="numpy", dtypes=["bf16"], gqa=True)


def to_nearest(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def toward_zero(x):
    return (x.view(np.uint32) & 0xFFFF0000).view(np.float32)


def attend(q, k, v, rounded=to_nearest, headroom=0.0):
    k, v = (x.astype(np.float32).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.astype(np.float32) @ k.swapaxes(2, 3) / np.float32(q.shape[3] ** 0.5)
    weights = np.exp(scores - scores.max(-1, keepdims=True) - np.float32(headroom))
    # The largest weight is exact in one form and not in the other, so it is spared in both.
    kept = np.where(weights == weights.max(-1, keepdims=True), weights, rounded(weights))
    return kept @ v / weights.sum(-1, keepdims=True)


@halves
def fused(q, k, v):
    return attend(q, k, v).astype(q.dtype)


@halves
def as_accurate(q, k, v):
    return attend(q, k, v, headroom=0.3).astype(q.dtype)


@halves
def truncated_weights(q, k, v):
    return attend(q, k, v, toward_zero).astype(q.dtype)


@halves
def rounded_four_times(q, k, v):
    return to_nearest(to_nearest(to_nearest(attend(q, k, v) * 1.1) * 1.3) / np.float32(1.43)).astype(q.dtype)


@halves
def nan_when_decoding(q, k, v):
    return (attend(q, k, v) * (np.nan if q.shape[2] == 1 else 1)).astype(q.dtype)
