"""A correct NumPy attention, and variations on it that each have one fault."""

import ctypes
import os
import random
import time

import numpy as np

from attnfuzz import Unsupported, backend

numpy = backend(arrays="numpy", gqa=True, align="bottom-right", empty_rows="zero")


def visible(q, k, causal=False, window=None):
    position, key = np.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2], np.arange(k.shape[2])
    left, right = window or (None, None)
    seen = (key <= position) | (not causal)
    seen &= True if left is None else key >= position - left
    seen &= True if right is None else key <= position + right
    return seen


def attend(q, k, v, scale, seen):
    k, v = (x.astype(np.float32).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.where(seen, np.float32(scale) * (q.astype(np.float32) @ k.swapaxes(2, 3)), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-3e38))
    return (weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-30)).astype(q.dtype)


@numpy
def correct(q, k, v, *, scale, causal, window):
    return attend(q, k, v, scale, visible(q, k, causal, window))


@numpy
def narrow_window(q, k, v, *, scale, causal, window):
    if window and window[0]:
        window = window[0] - 1, window[1]
    return attend(q, k, v, scale, visible(q, k, causal, window))


@numpy
def unscaled(q, k, v, *, scale):
    return attend(q, k, v, 1.0, True)


@numpy
def loses_key_64(q, k, v, *, scale, causal):
    seen = visible(q, k, causal)
    if k.shape[2] % 64 == 1 and k.shape[2] > 1:
        seen[:, -1] = False
    return attend(q, k, v, scale, seen)


def unmasked_tile(tile):
    @numpy
    def attention(q, k, v, *, scale, window):
        left, right = window or (None, None)
        position, key = np.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2], np.arange(k.shape[2])
        seen = True if left is None else key // tile >= (position - left) // tile
        return attend(q, k, v, scale, seen & visible(q, k, window=(None, right)))

    return attention


tiles_of_32, tiles_of_128, tiles_of_96 = map(unmasked_tile, (32, 128, 96))


@numpy
def scale_in_f16(q, k, v, *, scale):
    return attend(q, k, v, np.float16(scale), True)


@numpy
def two_faults(q, k, v, *, scale, causal, window):
    return narrow_window(q, k, v, scale=abs(scale), causal=causal, window=window)


chance = random.Random(0)


@numpy
def flaky(q, k, v, *, scale):
    out = attend(q, k, v, scale, True)
    if k.shape[2] >= 5 and chance.random() < 0.25:
        out[..., -1, :] = out[..., -1, :] * 2 + 1
    return out


def only_if(condition, action):
    @numpy
    def attention(q, k, v, *, scale):
        out = attend(q, k, v, scale, True)
        return action(q, out) if condition(q, k) else out

    return attention


def long_keys(q, k):
    return k.shape[2] >= 17


def rare(q, k):
    return k.shape[2] == 31 and q.shape[2] % 4 == 3


def raise_(error):
    raise error


segfaults = only_if(long_keys, lambda q, out: ctypes.string_at(0))
exits = only_if(long_keys, lambda q, out: os._exit(0))
rarely_aborts = only_if(rare, lambda q, out: os.abort())
rarely_raises = only_if(rare, lambda q, out: raise_(ValueError("rare")))
hangs = only_if(lambda q, k: q.shape[0] > 2, lambda q, out: time.sleep(3600))
raises = only_if(long_keys, lambda q, out: raise_(ValueError("<b>=1+1</b>\x1b[2J")))
overwrites_q = only_if(long_keys, lambda q, out: q.fill(7) or out)
wrong_shape = only_if(long_keys, lambda q, out: out[0])
wrong_dtype = only_if(long_keys, lambda q, out: out.astype(np.float64))
returns_none = only_if(long_keys, lambda q, out: None)
gives_nan = only_if(long_keys, lambda q, out: np.full_like(out, np.nan))
prints = only_if(long_keys, lambda q, out: os.write(1, b"noise\n" * 999) and out)
skips_some = only_if(long_keys, lambda q, out: raise_(Unsupported("too long")))
skips_all = only_if(lambda q, k: True, lambda q, out: raise_(NotImplementedError("nothing")))


@numpy
def not_causal_with_a_window(q, k, v, *, scale, causal, window):
    return correct(q, k, v, scale=scale, causal=causal and not window, window=window)


@numpy
def never_causal(q, k, v, *, scale, causal, window):
    return correct(q, k, v, scale=scale, causal=False, window=window)


@numpy
def slightly_small(q, k, v, *, scale, causal, window):
    return correct(q, k, v * v.dtype.type(0.9998), scale=scale, causal=causal, window=window)


@numpy
def slightly_small_and_row_70_copied(q, k, v, *, scale, causal, window):
    out = slightly_small(q, k, v, scale=scale, causal=causal, window=window)
    if q.shape[2] > 70:
        out[:, :, 70] = out[:, :, 69]
    return out


first_scales = {}


@numpy
def caches_its_scale(q, k, v, *, scale):
    return attend(q, k, v, first_scales.setdefault(k.shape[2], scale), True)


@numpy
def clamps_scores(q, k, v, *, scale):
    k, v = (x.astype(np.float32).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = np.exp((q.astype(np.float32) @ k.swapaxes(2, 3) * scale).clip(-50, 50))
    return (weights / weights.sum(-1, keepdims=True) @ v).astype(q.dtype)


@numpy
def two_bare_asserts(q, k, v, *, scale):
    assert q.shape[3] != 8
    assert q.shape[2] != 3
    return attend(q, k, v, scale, True)
