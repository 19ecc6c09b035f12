"""Attention with score modifiers, a log-sum-exp and gradients: correct, and with one fault each."""

import math

import torch

from attnfuzz import backend


@backend(backward=True, gqa=True, lse="natural", empty_lse="-inf", empty_rows="any")
def eager(q, k, v, *, scale, softcap, mask, q_offset, bias, alibi_slopes, sinks):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if alibi_slopes is not None:
        behind = q_offset.view(-1, 1, 1, 1) + torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
        scores = scores - (alibi_slopes.view(-1, 1, 1) * behind.abs()).to(q.dtype)
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[2]] @ v, scores.logsumexp(-1)


@backend(backward=True, empty_rows="any")
def softmax_by_hand(q, k, v, *, scale, mask):
    scores = ((q * scale) @ k.mT).masked_fill(~mask, -torch.inf)
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def scores_of(q, k, scale):
    return q.float() @ k.float().mT * scale


@backend(backward=True)
def correct(q, k, v, *, scale):
    return (scores_of(q, k, scale).softmax(-1) @ v.float()).to(q.dtype)


@backend(backward=True)
def detached_keys(q, k, v, *, scale):
    return correct(q, k.detach(), v, scale=scale)


def gradient_times(x, factor):
    x = x.float().view_as(x)
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * factor)
    return x


@backend(backward=True)
def dq_too_large(q, k, v, *, scale):
    return correct(gradient_times(q, 1.01), k, v, scale=scale).to(q.dtype)


@backend(backward=True)
def dk_scaled_twice(q, k, v, *, scale):
    return correct(q, gradient_times(k, scale), v, scale=scale)


@backend(backward=True, gqa=True)
def heads_averaged(q, k, v, *, scale):
    group = q.shape[1] // k.shape[1]
    k, v = (gradient_times(x, 1 / group).repeat_interleave(group, 1) for x in (k, v))
    return correct(q, k, v, scale=scale)


@backend(lse="natural")
def lse_in_base_2(q, k, v, *, scale):
    return correct(q, k, v, scale=scale), scores_of(q, k, scale).logsumexp(-1) * math.log2(math.e)


@backend(bias_dtypes="any", finite_bias=True)
def bias_before_scale(q, k, v, *, scale, bias):
    scores = scores_of(q, k, scale) + (0 if bias is None else bias.float() * scale)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


@backend(gqa=True)
def offsets_in_32_bits(q, k, v, *, scale):
    if k.stride(0) * (k.shape[0] - 1) >= 2**31:
        k = k[:1].expand(k.shape)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return correct(q, k, v, scale=scale)


@backend(backward=True, dtypes=["f32"])
def own_gradients_without_d_out(q, k, v, *, scale):
    out = (q @ k.mT * scale).softmax(-1) @ v
    return (out, q, k, v) if q.requires_grad else out
