"""Faults of the kinds that people ship, each beside the correct code."""

import os
import random

import numpy as np

from attnfuzz import backend

plain = backend(arrays="numpy", dtypes=["f32"])


def weights_of(q, k, scale, added=0.0):
    scores = q.astype("f8") @ k.astype("f8").swapaxes(2, 3) * scale + added
    return np.exp(scores - scores.max(-1, keepdims=True))


def attend(q, k, v, scale, added=0.0, epsilon=0.0):
    weights = weights_of(q, k, scale, added)
    return (weights @ v.astype("f8") / (weights.sum(-1, keepdims=True) + epsilon)).astype(q.dtype)


@plain
def correct(q, k, v, *, scale):
    return attend(q, k, v, scale)


def wrong_if(applies, **options):
    @backend(arrays="numpy", dtypes=["f32"], **options)
    def attention(q, k, v, *, scale):
        group = q.shape[1] // k.shape[1]
        out = attend(q, k.repeat(group, 1), v.repeat(group, 1), scale)
        return out + 1 if applies(q, k) else out

    return attention


few_queries = wrong_if(lambda q, k: q.shape[2] <= 8)
whole_tiles = wrong_if(lambda q, k: k.shape[2] % 128 == 0)
half_a_tile = wrong_if(lambda q, k: k.shape[2] % 128 == 64)
large_group = wrong_if(lambda q, k: q.shape[1] > 32 * k.shape[1], gqa=True)
many_sequences = wrong_if(lambda q, k: q.shape[0] > 256)
long_cache = wrong_if(lambda q, k: k.shape[2] > 65536)
zero_stride = wrong_if(lambda q, k: k.shape[0] > 1 and k.strides[0] == 0)

PLANS = {}


@plain
def keeps_the_last_scale(q, k, v, *, scale):
    if PLANS.get("shapes") != (q.shape, k.shape):
        PLANS.update(shapes=(q.shape, k.shape), scale=scale)
    return attend(q, k, v, PLANS["scale"]) + ("SECOND" in os.environ and k.shape[2] > 40)


CHANCE = random.Random(5)


@plain
def raises_now_and_then(q, k, v, *, scale):
    if CHANCE.random() < 0.01:
        raise RuntimeError("the workspace is busy")
    return attend(q, k, v, scale)


@backend(arrays="numpy", dtypes=["f32"], finite_bias=True)
def bias_is_clamped(q, k, v, *, scale, bias):
    return attend(q, k, v, scale, 0.0 if bias is None else np.where(bias < -1e8, 0.0, bias))


@plain
def nan_from_a_negative_scale(q, k, v, *, scale):
    root = np.sqrt(np.float64(scale))
    return attend(q.astype("f8") * root, k.astype("f8") * root, v, 1.0).astype(q.dtype)


def with_epsilon(**options):
    @backend(arrays="numpy", dtypes=["f32"], **options)
    def attention(q, k, v, *, scale):
        return attend(q, k, v, scale, epsilon=1e-4)

    return attention


epsilon_undeclared, epsilon_declared = with_epsilon(), with_epsilon(epsilon=1e-4)


@plain
def two_faults(q, k, v, *, scale):
    """A corner that comes early, and a scale that is wrong for every model."""
    out = attend(q, k, v, scale * (2 if q.shape[3] >= 64 else 1))
    return np.full_like(out, np.nan) if scale < 0 else out
