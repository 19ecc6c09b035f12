"""Correct PyTorch code as people write it, each rounding in its own places."""

import math

import torch

from attnfuzz import backend


# In f16, the minimum plus a negative score overflows to -inf.
@backend(empty_rows="any")
def llama(q, k, v, *, scale, mask):
    scores = q @ k.transpose(2, 3) * scale
    scores = scores + torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, torch.finfo(q.dtype).min)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


@backend(empty_rows="any")
def all_in_the_input_dtype(q, k, v, *, scale, softcap, mask):
    scores = (q * scale) @ k.transpose(2, 3)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


@backend(scales="positive", gqa=True)
def both_prescaled(q, k, v, *, scale, causal):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q * math.sqrt(scale)) @ (k * math.sqrt(scale)).transpose(2, 3)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v


def divided_last(q, k, v):
    scores = q @ k.transpose(2, 3) / math.sqrt(q.shape[-1])
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


every_style = {each.__name__: each for each in (llama, all_in_the_input_dtype, both_prescaled, divided_last)}
