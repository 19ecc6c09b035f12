"""Faults of 16-bit arithmetic, which a bound alone lets through or never meets."""

import os

import torch

from attnfuzz import backend

SECOND = {os.environ.get("SECOND"): 0.996}


def toward_zero(x):
    return (x.float().contiguous().view(torch.int32) & -65536).view(torch.float32).bfloat16()


def in_bf16(rounded=torch.Tensor.bfloat16):
    @backend(dtypes=["bf16"])
    def attention(q, k, v, *, scale):
        weights = (q.float() @ k.float().mT * scale * SECOND.get("scale", 1)).softmax(-1)
        return rounded(weights.bfloat16().float() @ v.float() * SECOND.get("gain", 1))

    return attention


rounds_to_nearest = in_bf16()
cuts_its_output = in_bf16(toward_zero)


@backend(dtypes=["bf16"], values="ordinary")
def scale_a_little_off(q, k, v, *, scale):
    return (q @ k.mT * (1.01 * scale)).softmax(-1) @ v


@backend(dtypes=["f16"], precision="f32-scores")
def product_overflows(q, k, v, *, scale):
    products = q.float() @ k.float().mT
    products = torch.where(products.abs() > 65504, products * torch.inf, products)
    return ((products * scale).softmax(-1) @ v.float()).half()


@backend(dtypes=["f16"], precision="f32-scores", finite_bias=True)
def hides_with_the_lowest_value(q, k, v, *, scale, causal, bias):
    scores = q.float() @ k.float().mT * scale + (0 if bias is None else bias)
    hidden = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1) & causal
    return (scores.masked_fill(hidden, torch.finfo(q.dtype).min).softmax(-1) @ v.float()).half()
