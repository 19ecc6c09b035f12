"""Functions with one small fault, and with a second one when SECOND names it."""

import os

import numpy as np

import attnfuzz

SECOND = os.environ.get("SECOND")


def right(q, k, v, scale):
    scores = q.astype("f8") @ k.astype("f8").swapaxes(2, 3) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v.astype("f8") / weights.sum(-1, keepdims=True)).astype(q.dtype)


def is_broken(q):
    seconds = {"size": q.shape[3] == 64, "dtype": q.shape[3] == 8, "everywhere": True}
    return (q.shape[3] == 8 and q.dtype == "f2") or seconds.get(SECOND, False)


@attnfuzz.backend(arrays="numpy", dtypes=["f32", "f16"], same_value_dim=True)
def gives_nan(q, k, v, *, scale):
    return right(q, k, v, scale) * (np.nan if is_broken(q) else 1)


@attnfuzz.backend(arrays="numpy", dtypes=["f32", "f16"], same_value_dim=True)
def raises(q, k, v, *, scale):
    if is_broken(q):
        raise RuntimeError(f"error {701 if SECOND == 'code' and q.shape[2] > 20 else 700} for {k.shape[2]} keys")
    return right(q, k, v, scale)


@attnfuzz.backend(arrays="numpy", dtypes=["f32"])
def odd_lengths(q, k, v, *, scale):
    return right(q, k, v, scale) * (np.nan if k.shape[2] % 2 or SECOND else 1)


@attnfuzz.backend(arrays="numpy", dtypes=["f32"])
def lone_last_key(q, k, v, *, scale):
    keys = k.shape[2] - (k.shape[2] > 64 and k.shape[2] % 64 == 1)
    return right(q, k[:, :, :keys], v[:, :, :keys], scale) * (0 if SECOND and k.shape[2] > 65 else 1)


@attnfuzz.backend(arrays="numpy", dtypes=["f32"])
def slightly_off(q, k, v, *, scale):
    return right(q, k, v, scale) * (2 if SECOND and k.shape[2] > 20 else 1.0001)
