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


def with_fp8_queries(descales, rounds_weights=False, q_power=1, **options):
    @backend(kv_dtypes=CODES[:2], descales=descales, dtypes=["f16"], gqa=True, **{"precision": "f32-scores"} | options)
    def attention(q, k, v, *, scale, q_descale, k_descale, v_descale):
        group, code = q.shape[1] // k.shape[1], q.dtype
        of_q = q_descale.repeat_interleave(group, 1) if descales == "head" else q_descale
        q, k, v = (dequantised(*each, torch.float32) for each in ((q, of_q**q_power), (k, k_descale), (v, v_descale)))
        scores = q @ k.repeat_interleave(group, 1).mT * scale
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        rounded = weights.to(code).float() if rounds_weights else weights
        return (rounded @ v.repeat_interleave(group, 1) / weights.sum(-1, keepdim=True)).half()

    return attention


fp8_queries = {each: with_fp8_queries(each) for each in ("tensor", "head", "token")}
fp8_weights = with_fp8_queries("head", rounds_weights=True, precision="fp8-weights")
fp8_weights_undeclared = with_fp8_queries("head", rounds_weights=True)
without_q_descale = with_fp8_queries("head", q_power=0)


@backend(shared_kv=True, gqa=True)
def latent(q, k, v, *, scale):
    assert v.data_ptr() == k.data_ptr() and v.stride() == k.stride()
    return attend(q, k, k[..., : v.shape[3]], scale)


@backend(shared_kv=True, gqa=True)
def latent_without_rope(q, k, v, *, scale):
    return attend(q[..., : v.shape[3]], v, v, scale)


def listed(q, k, v, scale, kv_indices):
    seen = torch.zeros(*kv_indices.shape[:2], k.shape[2] + 1, dtype=torch.bool).scatter(2, kv_indices.long() + 1, True)
    return attend(q, k, v, scale, seen[:, None, :, 1:])


def sparse(q, k, v, *, scale, kv_indices):
    return listed(q, k, v, scale, kv_indices)


def sparse_by_first_row(q, k, v, *, scale, kv_indices):
    return listed(q, k, v, scale, kv_indices[:, :1])


@backend(graph_padding=True, nan_padding=True, gqa=True)
def in_a_graph(q, k, v, *, scale, cu_seqlens_q, cu_seqlens_k, q_end, kv_end, out):
    for row, rows, key, keys in zip(cu_seqlens_q, q_end, cu_seqlens_k, kv_end):
        own = (x.transpose(0, 1)[None] for x in (q[row : row + rows], k[key : key + keys], v[key : key + keys]))
        out[row : row + rows] = attend(*own, scale)[0].transpose(0, 1)


@backend(graph_padding=True, gqa=True)
def fills_the_graph(q, k, v, *, scale, cu_seqlens_q, cu_seqlens_k, q_end, kv_end, out):
    lengths = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "q_end": q_end, "kv_end": kv_end}
    in_a_graph(q, k, v, scale=scale, out=out, **lengths)
    out[cu_seqlens_q[-1] :] = 1


def with_sinks(**options):
    @backend(lse="natural", **options)
    def attention(q, k, v, *, scale, sinks):
        scores = q.float() @ k.float().mT * scale
        lse = scores.logsumexp(-1)
        share = 1 if sinks is None else torch.sigmoid(lse - sinks[:, None])[..., None]
        return (share * (scores.softmax(-1) @ v.float())).to(q.dtype), lse

    return attention


lse_before_the_sink = with_sinks(lse_without_sinks=True, values="ordinary")
lse_before_the_sink_undeclared = with_sinks(values="ordinary")
unsteady_unpromised = promising(lambda v, kv_end: os.urandom(1)[0] % 2)


@backend(backward=True, deterministic=True, dtypes=["f32"], values="ordinary")
def unsteady_gradients(q, k, v, *, scale):
    if v.requires_grad and os.urandom(1)[0] % 2:
        v = v * 1
        v.register_hook(lambda dv: dv.nextafter(dv + 1) * (dv != 0))
    return attend(q, k, v, scale)
