"""xformers' `memory_efficient_attention`, forced onto one operator at a time."""

from typing import Any

import torch
import xformers.ops.fmha.attn_bias as biases
from xformers.ops import fmha

from attnfuzz import Unsupported, route
from attnfuzz.adapters.gpu import EITHER_INFINITY, FUSED, Window, refusing, sides


def attend(q: Any, k: Any, v: Any, bias: Any, op: str, scale: float | None, lse: bool = False) -> Any:
    shape, group = (*q.shape[:3], v.shape[3]), q.shape[2] // k.shape[2]
    if group > 1:
        # Its form of GQA: an axis for the group, along which K and V repeat without being copied.
        q = q.unflatten(2, (-1, group))
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, group, -1) for x in (k, v))
        bias = bias.unflatten(1, (-1, group)) if isinstance(bias, torch.Tensor) else bias
    forward, backward = getattr(fmha, op).FwOp, getattr(getattr(fmha, op), "BwOp", None)
    operators: list[Any] = [forward, backward] if q.requires_grad else [forward]
    for operator in operators:
        if reasons := operator.not_supported_reasons(fmha.Inputs(q, k, v, bias, scale=scale)):
            # What follows in brackets is this case's strides, and skips are counted by reason.
            raise Unsupported(reasons[0].partition(" (")[0])
    # Triton 3.9 no longer has the block pointers that the split-K kernel of xformers 0.0.35 is written with.
    with refusing("out of resource", "Block pointers have been removed"):
        return run(q, k, v, bias, scale, (forward, backward), shape, lse)


def run(q: Any, k: Any, v: Any, bias: Any, scale: float | None, ops: Any, shape: Any, lse: bool) -> Any:
    if lse:
        out, sums = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, bias, scale=scale, op=ops[0])
        # CUTLASS pads the rows to a multiple of 32.
        return out.reshape(shape), sums.flatten(1, -2)[..., : shape[1]]
    return fmha.memory_efficient_attention(q, k, v, bias, scale=scale, op=ops).reshape(shape)


def top_left(q: Any, k: Any, v: Any, *, causal: bool, op: str, scale: float | None = None) -> Any:
    return attend(q, k, v, biases.LowerTriangularMask() if causal else None, op, scale)


def bottom_right(q: Any, k: Any, v: Any, *, window: Window, op: str, scale: float | None = None) -> Any:
    bias, left = biases.LowerTriangularFromBottomRightMask(), sides(window)[0]
    # A causal window's size counts the diagonal.
    return attend(q, k, v, bias if left < 0 else bias.make_local_attention(left + 1), op, scale)


def local(q: Any, k: Any, v: Any, *, window: Window, op: str, scale: float | None = None) -> Any:
    return attend(q, k, v, window and biases.LocalAttentionFromBottomRightMask(*window), op, scale)


def with_lse(q: Any, k: Any, v: Any, *, causal: bool, op: str, scale: float | None = None) -> Any:
    return attend(q, k, v, biases.LowerTriangularFromBottomRightMask() if causal else None, op, scale, lse=True)


def aligned(bias: Any, q: Any, k: Any) -> Any:
    """Rows of a bias must be aligned, so its documentation has callers slice a wider tensor."""
    (batch, rows, heads, _), keys = q.shape, k.shape[1]
    return q.new_zeros((*bias.shape[:3], keys + -keys % 8))[..., :keys].copy_(bias).expand(batch, heads, rows, keys)


def tensor_bias(q: Any, k: Any, v: Any, *, mask: Any, op: str, scale: float | None = None) -> Any:
    return attend(q, k, v, aligned(torch.where(mask, 0.0, -torch.inf), q, k), op, scale)


def added(q: Any, k: Any, v: Any, *, bias: Any, op: str, scale: float | None = None) -> Any:
    return attend(q, k, v, None if bias is None else aligned(bias, q, k), op, scale)


def packed(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    causal: bool,
    window: Window,
    corner: str,
    op: str,
    scale: float | None = None,
) -> Any:
    bias = biases.BlockDiagonalMask.from_seqlens(cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist())
    size = sides(window)[0] + 1
    if causal and corner == "bottom-right":
        bias = bias.make_local_attention_from_bottomright(size) if size else bias.make_causal_from_bottomright()
    elif causal:
        with refusing("No keys are attended"):
            bias = bias.make_local_attention(size) if size else bias.make_causal()
    return attend(q[None], k[None], v[None], bias, op, scale)[0]


def gappy(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    kv_end: Any,
    causal: bool,
    op: str,
    scale: float | None = None,
) -> Any:
    kind = biases.BlockDiagonalCausalWithOffsetGappyKeysMask if causal else biases.BlockDiagonalGappyKeysMask
    # The last start is the length of K.
    bias = kind.from_seqlens(cu_seqlens_q.diff().tolist(), [*cu_seqlens_k.tolist()[:-1], len(k)], kv_end.tolist())
    # Only keys may be left unused.
    used = int(cu_seqlens_q[-1])
    out = attend(q[None, :used], k[None], v[None], bias, op, scale)[0]
    return torch.nn.functional.pad(out, (0, 0, 0, 0, 0, len(q) - used))


def attend_flat(q: Any, k: Any, v: Any, bias: Any, op: str, scale: float | None) -> Any:
    """Block-diagonal biases take the whole batch, or every page, as one sequence."""
    out = attend(q.flatten(0, 1)[None], k.flatten(0, 1)[None], v.flatten(0, 1)[None], bias, op, scale)
    return out[0].unflatten(0, q.shape[:2])


def padded(
    q: Any, k: Any, v: Any, *, kv_end: Any, causal: bool, window: Window, op: str, scale: float | None = None
) -> Any:
    lengths, size = ([q.shape[1]] * q.shape[0], k.shape[1], kv_end.tolist()), sides(window)[0] + 1
    if size:
        bias = biases.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(*lengths, size)
    elif causal:
        bias = biases.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(*lengths)
    else:
        bias = biases.BlockDiagonalPaddedKeysMask.from_seqlens(*lengths)
    return attend_flat(q, k, v, bias, op, scale)


def paged(
    q: Any, k: Any, v: Any, *, kv_end: Any, block_table: Any, causal: bool, op: str, scale: float | None = None
) -> Any:
    kind = (
        biases.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask if causal else biases.PagedBlockDiagonalPaddedKeysMask
    )
    bias = kind.from_seqlens([q.shape[1]] * q.shape[0], kv_end.tolist(), block_table, k.shape[1])
    return attend_flat(q, k, v, bias, op, scale)


# Most of its windows exist only as variants of a causal bias.
CAUSAL: dict[str, Any] = {"always_causal": True, "windows": "left"}
FROM_END: dict[str, Any] = {"align": "bottom-right"}
# Its backward operators refuse the axis for a group.
BACKWARD: dict[str, Any] = {"backward": True, "gqa": False}


def common_routes(op: str, start: dict[str, str], limits: dict[str, Any]) -> dict[str, Any]:
    """`start` is how the operator aligns the biases that count from the top left."""
    first, last = {"op": op, "corner": "top-left"}, {"op": op, "corner": "bottom-right"}
    return {
        "top-left": route(top_left, {"op": op}, **start, **limits),
        "bottom-right": route(bottom_right, {"op": op}, **FROM_END, **CAUSAL, **limits),
        "packed": route(packed, first | {"window": None}, **start, **limits),
        "packed-window": route(packed, first | {"causal": True}, **start, **CAUSAL, **limits),
        "packed-bottom-right": route(
            packed, last | {"causal": True}, lengths="q-at-most-kv", **FROM_END, **CAUSAL, **limits
        ),
        "lse": route(with_lse, {"op": op}, lse="natural", **FROM_END, **limits),
        "backward": route(top_left, {"op": op}, **start, **limits | BACKWARD),
        "packed-backward": route(packed, first | {"window": None}, **start, **limits | BACKWARD),
        "packed-window-backward": route(packed, first | {"causal": True}, **start, **CAUSAL, **limits | BACKWARD),
    }


CUTLASS = FUSED | {"head_dims": "8-/8", "value_dims": "8-/8"}
# An f32 product is the sum of three TF32 ones, which is a few bits short of what "f32-scores" asks.
CUTLASS_F32 = FUSED | {"dtypes": ["f32"], "head_dims": "4-/4", "value_dims": "4-/4", "precision": "tf32"}
cutlass = {
    **common_routes("cutlass", {"align": "top-left"}, CUTLASS),
    "padded": route(
        padded, {"op": "cutlass", "causal": True, "window": None}, always_causal=True, **FROM_END, **CUTLASS
    ),
    "bias": route(tensor_bias, {"op": "cutlass"}, **CUTLASS),
    "added": route(added, {"op": "cutlass"}, **CUTLASS),
    "added-backward": route(added, {"op": "cutlass"}, **CUTLASS | BACKWARD),
    "f32": route(top_left, {"op": "cutlass"}, align="top-left", **CUTLASS_F32),
    "f32-bottom-right": route(bottom_right, {"op": "cutlass"}, **FROM_END, **CAUSAL, **CUTLASS_F32),
    "f32-bias": route(tensor_bias, {"op": "cutlass"}, **CUTLASS_F32),
    "f32-backward": route(top_left, {"op": "cutlass"}, align="top-left", **CUTLASS_F32 | BACKWARD),
}

FLASH = FUSED | EITHER_INFINITY | {"head_dims": "8-256/8"}
flash = {
    # It takes a top-left bias only where the lengths are equal.
    **common_routes("flash", {}, FLASH),
    "local": route(local, {"op": "flash"}, windows="closed", **FROM_END, **FLASH),
    "local-backward": route(local, {"op": "flash"}, windows="closed", **FROM_END, **FLASH | BACKWARD),
    "padded": route(padded, {"op": "flash", "window": None}, **FROM_END, **FLASH),
    "padded-window": route(padded, {"op": "flash", "causal": True}, **FROM_END, **CAUSAL, **FLASH),
    "gappy": route(gappy, {"op": "flash"}, graph_padding=True, **FROM_END, **FLASH),
}

SPLIT_K = FUSED | {
    "head_dims": [16, 32, 64, 128, 256, 512],
    "compiles_for": ["dtype", "head_dim", "group", "page_size", "strides", "causal", "window"],
}
DECODING = SPLIT_K | FROM_END | {"q_lens": "1-16"}
split_k = {
    "dense": route(top_left, {"op": "triton_splitk", "causal": False}, **SPLIT_K),
    "lse": route(with_lse, {"op": "triton_splitk", "causal": False}, lse="natural", **SPLIT_K),
    "added": route(added, {"op": "triton_splitk"}, **SPLIT_K),
    "padded": route(padded, {"op": "triton_splitk", "window": None}, **DECODING),
    "padded-window": route(padded, {"op": "triton_splitk", "causal": True}, **CAUSAL, **DECODING),
    "paged": route(paged, {"op": "triton_splitk"}, page_sizes="64-/64", **DECODING),
}
