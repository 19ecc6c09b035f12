"""One small Triton kernel, written as for a GPU, with a fault for each value of FAULT."""

import torch
import triton
import triton.language as tl

import attnfuzz

CAPABILITY = torch.cuda.get_device_capability()


@triton.autotune([triton.Config({"BLOCK": size}, num_warps=1) for size in (8, 16, 32)], key=["keys"])
@triton.jit(do_not_specialize=["rows", "keys"])
def one_row(Q, K, V, Out, rows, keys, scale, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, 16)
    q = tl.load(Q + (head * rows + row) * 16 + columns)
    top, total, result = float("-inf"), 0.0, tl.zeros([16], tl.float32)
    for first in range(0, keys, BLOCK):
        key = first + tl.arange(0, BLOCK)
        at, there = (head * keys + key[:, None]) * 16 + columns[None, :], key[:, None] < keys
        k = tl.load(K + at, mask=there | (FAULT == "over-read"), other=0.0)  # reads K
        scores = tl.where(key < keys, tl.sum(q[None, :] * k, 1) * scale, float("-inf"))
        new_top = 0.0 if FAULT == "overflow" else tl.maximum(top, tl.max(scores))
        weights = tl.exp(scores - new_top)  # makes the weights
        rescale = 1.0 if FAULT == "one-configuration" and BLOCK == 16 else tl.exp(top - new_top)
        total = total * rescale + tl.sum(weights)
        result = result * rescale + tl.sum(weights[:, None] * tl.load(V + at, mask=there, other=0.0), 0)
        top = new_top
    if keys > 100000:
        tl.store(Out + columns, result)  # is never executed
    tl.store(Out + (head * rows + row) * 16 + columns, result / total)


def with_fault(fault):
    @attnfuzz.backend(device="cuda", dtypes=["f32"], head_dims=[16], contiguous=True, q_lens="1-8", kv_lens="1-100")
    def attention(q, k, v, *, scale):
        assert q.is_cuda and CAPABILITY >= (8, 0)
        out = torch.empty(q.shape, device="cuda")
        one_row[(q.shape[2], q.shape[0] * q.shape[1])](q, k, v, out, q.shape[2], k.shape[2], scale, fault)
        return out

    return attention


correct = with_fault("none")
over_read = with_fault("over-read")
overflow = with_fault("overflow")
one_configuration = with_fault("one-configuration")


@attnfuzz.backend(device="cuda")
def no_kernel(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
