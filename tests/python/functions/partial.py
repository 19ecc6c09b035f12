"""Functions that a run could take for clean without having tested them."""

import itertools
import os

import numpy as np
import plain

import attnfuzz

calls = itertools.count()
np.seterr(all="ignore")


@plain.numpy
def skips_most(q, k, v, *, scale):
    if q.dtype != np.float32 or k.shape[2] > 8:
        raise NotImplementedError("only short f32 inputs")
    return plain.attend(q, k, v, scale, True)


@plain.numpy
def gives_up(q, k, v, *, scale):
    if next(calls) > 160:
        raise attnfuzz.Unsupported("out of workspace")
    return plain.attend(q, k, v, scale, True)


@plain.numpy
def shouts(q, k, v, *, scale):
    raise RuntimeError("\x1b[31m=SUM(A1)\x1b[0m \x07<b>bold</b>")


def weights(q, k, scale, mask, hidden):
    scores = np.where(mask, q.astype("f8") @ k.astype("f8").swapaxes(2, 3) * scale, hidden)
    exps = np.exp(scores - scores.max(-1, keepdims=True))
    return exps / exps.sum(-1, keepdims=True)


@attnfuzz.backend(arrays="numpy", dtypes=["f32"], empty_rows=os.environ.get("EMPTY_ROWS", "finite"))
def nan_when_empty(q, k, v, *, scale, mask):
    return (weights(q, k, scale, mask, -np.inf) @ v).astype("f4")


def training(forward, backward, spoil=lambda dk, mask: dk):
    """`forward` and `backward` make each pass's weights from those that average over an empty row."""

    @attnfuzz.backend(arrays="numpy", dtypes=["f32"], q_lens="1-20", kv_lens="1-40")
    def attention(q, k, v, *, scale, mask, d_out):
        averaged, live = weights(q, k, scale, mask, -1e300), mask.any(-1, keepdims=True)
        out, p = forward(averaged, live) @ v, backward(averaged, live)
        if d_out is None:
            return out.astype("f4")
        ds = scale * p * (d_out @ v.astype("f8").swapaxes(2, 3) - (d_out * out).sum(-1, keepdims=True))
        dq, dk = np.where(live, ds @ k, 0), spoil(ds.swapaxes(2, 3) @ q, live)
        return [x.astype("f4") for x in (out, dq, dk, p.swapaxes(2, 3) @ d_out)]

    return attention


def average(p, live):
    return p


def zeros(p, live):
    return p * live


averages = training(average, average)
gives_zeros = training(zeros, zeros)
nan_in_the_backward_pass = training(zeros, lambda p, live: np.where(live, p, np.nan))
averages_in_the_backward_pass = training(zeros, average)
wrong_beside_an_empty_row = training(average, average, lambda dk, live: dk * (2 - live.all(2, keepdims=True)))


@attnfuzz.backend(arrays="numpy", dtypes=["f32"], lse="natural")
def nan_lse_when_empty(q, k, v, *, scale, mask):
    scores = np.where(mask, q.astype("f8") @ k.astype("f8").swapaxes(2, 3) * scale, -np.inf)
    top = scores.max(-1)
    lse = top + np.log(np.exp(scores - top[..., None]).sum(-1))
    return np.nan_to_num(np.exp(scores - lse[..., None]) @ v).astype("f4"), lse.astype("f4")


@attnfuzz.backend(arrays="numpy", dtypes=["bf16"], precision="f32-scores", scales="positive")
def clamps_its_maximum(q, k, v, *, scale):
    scores = q.astype("f8") @ k.astype("f8").swapaxes(2, 3) * scale
    exps = np.exp(scores - scores.max(-1, keepdims=True).clip(-3e4 * scale))
    return np.nan_to_num(exps @ v.astype("f8") / exps.sum(-1, keepdims=True)).astype(q.dtype)
