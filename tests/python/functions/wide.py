"""Correct code for each precision model that has to be declared."""

import torch

from attnfuzz import backend


def scores_of(q, k, scale, mask):
    return (q @ k.transpose(2, 3) * scale).masked_fill(~mask, -torch.inf)


def ten_fraction_bits(x):
    return (x.float().contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


def tf32(q, k, v, *, scale, mask):
    weights = scores_of(ten_fraction_bits(q), ten_fraction_bits(k), scale, mask).softmax(-1)
    return (ten_fraction_bits(weights) @ ten_fraction_bits(v)).to(q.dtype)


def rounded_lse(q, k, v, *, scale, mask):
    scores = scores_of(q, k, scale, mask)
    return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v


def bf16_compute(q, k, v, *, scale, mask):
    return (scores_of(q.bfloat16(), k.bfloat16(), scale, mask).softmax(-1) @ v.bfloat16()).to(q.dtype)


def narrow_sums(q, k, v, *, scale, mask):
    weights = scores_of(q.float(), k.float(), scale, mask).softmax(-1)
    narrow = torch.bfloat16 if q.dtype == torch.float32 else q.dtype
    out = torch.zeros(*q.shape[:3], v.shape[3], dtype=narrow)
    for key in range(k.shape[2]):
        out = (out + weights[..., key, None] * v[:, :, key, None].float()).to(narrow)
    return out.to(q.dtype)


def under(function, precision):
    def attention(q, k, v, *, scale, mask):
        return function(q, k, v, scale=scale, mask=mask)

    return backend(precision=precision, empty_rows="any", q_lens="1-64", kv_lens="1-600")(attention)


for each in (tf32, rounded_lse, bf16_compute, narrow_sums):
    globals()[f"{each.__name__}_declared"] = under(each, each.__name__.replace("_", "-"))
    globals()[f"{each.__name__}_undeclared"] = under(each, "f32-scores")
