"""Flash attention in Triton, as an example of fuzzing a kernel of your own.

    attnfuzz run --backend examples/triton_attention.py:attention

It is written as for a GPU. Without one, Triton still compiles it, and it runs on the virtual GPU.
"""

import torch
import triton
import triton.language as tl

import attnfuzz


@triton.jit
def tile(tensor, strides, batch, head, rows, columns):
    """Pointers to these rows and columns of one head of a [B,H,L,D] tensor."""
    return tensor + batch * strides[0] + head * strides[1] + rows[:, None] * strides[2] + columns[None, :] * strides[3]


@triton.autotune(
    [triton.Config({"BLOCK_Q": 64, "BLOCK_K": 32}), triton.Config({"BLOCK_Q": 16, "BLOCK_K": 64}, num_warps=2)],
    key=["head_dim"],
)
@triton.jit
def flash_kernel(
    Q,
    K,
    V,
    Out,
    KvEnd,
    q_strides,
    k_strides,
    v_strides,
    out_strides,
    q_len,
    head_dim,
    group,
    scale,
    CAUSAL: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Each program takes one block of one head's queries, and walks over the keys."""
    first_row, head, batch = tl.program_id(0) * BLOCK_Q, tl.program_id(1), tl.program_id(2)
    rows = first_row + tl.arange(0, BLOCK_Q)
    dims = tl.arange(0, BLOCK_D)
    in_q = (rows[:, None] < q_len) & (dims[None, :] < head_dim)
    q = tl.load(tile(Q, q_strides, batch, head, rows, dims), mask=in_q, other=0.0)

    # The last query lines up with the last valid key.
    kv_end = tl.load(KvEnd + batch).to(tl.int32)
    offset = kv_end - q_len
    stop = tl.minimum(kv_end, first_row + BLOCK_Q + offset) if CAUSAL else kv_end

    row_max = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_Q], tl.float32)
    total = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    steps = tl.arange(0, BLOCK_K)
    k_tile = tile(K, k_strides, batch, head // group, steps, dims)
    v_tile = tile(V, v_strides, batch, head // group, steps, dims)
    for first_key in range(0, stop, BLOCK_K):
        keys = first_key + steps
        in_kv = (keys[:, None] < kv_end) & (dims[None, :] < head_dim)
        k = tl.load(k_tile + first_key * k_strides[2], mask=in_kv, other=0.0)
        v = tl.load(v_tile + first_key * v_strides[2], mask=in_kv, other=0.0)

        visible = keys[None, :] < kv_end
        if CAUSAL:
            visible = visible & (keys[None, :] <= rows[:, None] + offset)
        # Without "ieee", a GPU cuts f32 operands to TF32.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        # Scale first: a scale of 0 or less would turn -inf into NaN or +inf.
        scores = tl.where(visible, scores * scale, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        # Until a row sees a key its maximum is -inf, and -inf minus -inf is NaN.
        shift = tl.where(new_max == float("-inf"), 0.0, new_max)
        weights = tl.exp(scores - shift[:, None])
        rescale = tl.exp(row_max - shift)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        total = total * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        row_max = new_max

    out = total / tl.where(row_sum == 0.0, 1.0, row_sum)[:, None]
    tl.store(tile(Out, out_strides, batch, head, rows, dims), out.to(q.dtype), mask=in_q)


@attnfuzz.backend(
    device="cuda",
    gqa=True,
    head_dims="1-128",
    align="bottom-right",
    precision="f32-scores",
    empty_rows="zero",
    nan_padding=True,
)
def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, scale: float, causal: bool, kv_end: torch.Tensor
) -> torch.Tensor:
    batch, heads, q_len, head_dim = q.shape
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    strides = [tensor.stride() for tensor in (q, k, v, out)]
    sizes = (q_len, head_dim, heads // k.shape[1])
    # tl.dot takes no side shorter than 16.
    block_d = max(16, triton.next_power_of_2(head_dim))

    def grid(settings: dict[str, int]) -> tuple[int, int, int]:
        return triton.cdiv(q_len, settings["BLOCK_Q"]), heads, batch

    flash_kernel[grid](q, k, v, out, kv_end, *strides, *sizes, scale, causal, BLOCK_D=block_d)
    return out
