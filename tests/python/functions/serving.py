"""Attention as it is served: correct, and with one fault each."""

import os

import numpy as np
import torch

from attnfuzz import backend

CODES = ["e4m3", "e5m2", "int8"]


def attend(q, k, v, scale, seen=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.float().mT * scale
    scores = scores if seen is None else scores.masked_fill(~seen, -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ v.float()).to(q.dtype)


def dequantised(codes, descale, dtype):
    return (codes.float() * descale.view(*descale.shape, *[1] * (4 - descale.dim()))).to(dtype)


def quantised(descales, v_gain=1.0):
    @backend(kv_dtypes=CODES, descales=descales, gqa=True, precision="f32-scores", empty_rows="zero")
    def attention(q, k, v, *, scale, mask, k_descale, v_descale):
        v = dequantised(v, v_descale, q.dtype).float()
        v[:, -1] *= v_gain
        return attend(q, dequantised(k, k_descale, q.dtype), v, scale, mask)

    return attention


every_descale = {each: quantised(each) for each in ("tensor", "head", "token")}
slightly_off = quantised("head", 1.02)


@backend(kv_dtypes=CODES, descales="head", gqa=True)
def swapped(q, k, v, *, scale, k_descale, v_descale):
    return attend(q, dequantised(k, v_descale, torch.float32), dequantised(v, k_descale, torch.float32), scale)


@backend(arrays="numpy", dtypes=["f32"], kv_dtypes=CODES, descales="token")
def numpy_without_v_descale(q, k, v, *, scale, k_descale, v_descale):
    scores = q.astype("f8") @ (k.astype("f8") * k_descale[..., None]).swapaxes(2, 3) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v.astype("f8") / weights.sum(-1, keepdims=True)).astype(q.dtype)


def in_chunks(q, k, v, scale, chunk, q_offset, origin):
    position = torch.arange(q.shape[2])[:, None] + q_offset.view(-1, 1, 1, 1)
    same = None if chunk is None else (torch.arange(k.shape[2]) - origin) // chunk == (position - origin) // chunk
    return attend(q, k, v, scale, same)


def chunked(q, k, v, *, scale, chunk, q_offset):
    return in_chunks(q, k, v, scale, chunk, q_offset, 0)


def chunked_from_the_first_query(q, k, v, *, scale, chunk, q_offset):
    return in_chunks(q, k, v, scale, chunk, q_offset, q_offset.view(-1, 1, 1, 1))


@backend(parameters={"splits": [1, 2, 3, 4], "mode": ["fast", "true, safe"]})
def wrong_in_four_splits(q, k, v, *, scale, splits, mode):
    if splits == 3:
        raise NotImplementedError
    return attend(q, k, v, scale) * (2 if splits == 4 or os.environ.get("SECOND") else 1)


def row_by_row(q, k, v, scale, kv_end):
    """Each sequence by itself, in float64."""
    out = np.zeros((*q.shape[:3], v.shape[3]))
    for b, end in enumerate(kv_end):
        own_q, own_k, own_v = (x.astype("f8", order="C") for x in (q[b], k[b, :, :end], v[b, :, :end]))
        scores = np.einsum("hid,hjd->hij", own_q, own_k) * scale
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        out[b] = np.einsum("hij,hjd->hid", weights, own_v) / weights.sum(-1, keepdims=True)
    return out.astype("f4")


def promising(is_nudged, **promises):
    @backend(arrays="numpy", dtypes=["f32"], empty_sequences=False, q_lens="1-20", kv_lens="1-99", **promises)
    def attention(q, k, v, *, scale, kv_end):
        out = row_by_row(q, k, v, scale, kv_end)
        return np.nextafter(out, np.float32(np.inf)) if is_nudged(v, kv_end) else out

    return attention


steady = promising(lambda v, kv_end: False, deterministic=True, batch_invariant=True)
unsteady = promising(lambda v, kv_end: os.urandom(1)[0] % 2, deterministic=True)
needs_a_batch = promising(lambda v, kv_end: len(v) > 2, batch_invariant=True)
needs_a_batch_unpromised = promising(lambda v, kv_end: len(v) > 2, deterministic=True)
reads_padding = promising(lambda v, kv_end: len(v) == 1 and v[0, :, kv_end[0] :].any(), batch_invariant=True)


def in_spans(q, k, v, scale, flags, spans):
    position, key = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    first, last = (end[..., None, None] for end in spans.unbind(2))
    inside = ((first <= position) & (position <= last) & (first <= key) & (key <= last)).any(1, keepdim=True)
    return attend(q, k, v, scale, (key <= position) | ~flags.view(-1, 1, 1, 1) | inside)


@backend(align="top-left")
def spanned(q, k, v, *, scale, causal_per_sequence, spans, out):
    out.copy_(in_spans(q, k, v, scale, causal_per_sequence, spans))


@backend(align="top-left")
def span_end_excluded(q, k, v, *, scale, causal_per_sequence, spans):
    return in_spans(q, k, v, scale, causal_per_sequence, spans - torch.tensor([0, 1]))


@backend(align="top-left")
def first_flag(q, k, v, *, scale, causal_per_sequence, spans):
    return in_spans(q, k, v, scale, causal_per_sequence[:1], spans)


def leaves_out_unwritten(q, k, v, *, scale, out):
    return attend(q, k, v, scale)


def writes_past_out(q, k, v, *, scale, out):
    out.copy_(attend(q, k, v, scale))
    out.as_strided([1], [1], out.storage_offset() + out.numel()).zero_()


@backend(align="top-left")
def any_flag(q, k, v, *, scale, causal_per_sequence, spans):
    return in_spans(q, k, v, scale, causal_per_sequence.any(), spans)
