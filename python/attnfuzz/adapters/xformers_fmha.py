"""xformers' `memory_efficient_attention`, forced onto one operator at a time."""

from typing import Any

import torch
import xformers.ops.fmha.attn_bias as biases
from xformers.ops import fmha

from attnfuzz import Unsupported, route
from attnfuzz.adapters.gpu import FUSED, Window, refusing, sides


def attend(q: Any, k: Any, v: Any, bias: Any, op: str, scale: float | None) -> Any:
    shape, group = (*q.shape[:3], v.shape[3]), q.shape[2] // k.shape[2]
    if group > 1:
        # Its form of GQA: an axis for the group, along which K and V repeat without being copied.
        q = q.unflatten(2, (-1, group))
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, group, -1) for x in (k, v))
        bias = bias.unflatten(1, (-1, group)) if isinstance(bias, torch.Tensor) else bias
    forward, backward = getattr(fmha, op).FwOp, getattr(getattr(fmha, op), "BwOp", None)
    if reasons := forward.not_supported_reasons(fmha.Inputs(q, k, v, bias, scale=scale)):
        # What follows in brackets is this case's strides, and skips are counted by reason.
        raise Unsupported(reasons[0].partition(" (")[0])
    return fmha.memory_efficient_attention(q, k, v, bias, scale=scale, op=(forward, backward)).reshape(shape)


def top_left(q: Any, k: Any, v: Any, *, causal: bool, op: str, scale: float | None = None) -> Any:
    return attend(q, k, v, biases.LowerTriangularMask() if causal else None, op, scale)


def bottom_right(q: Any, k: Any, v: Any, *, window: Window, op: str, scale: float | None = None) -> Any:
    bias, left = biases.LowerTriangularFromBottomRightMask(), sides(window)[0]
    # A causal window's size counts the diagonal.
    return attend(q, k, v, bias if left < 0 else bias.make_local_attention(left + 1), op, scale)


def local(q: Any, k: Any, v: Any, *, window: Window, op: str, scale: float | None = None) -> Any:
    return attend(q, k, v, window and biases.LocalAttentionFromBottomRightMask(*window), op, scale)


def tensor_bias(q: Any, k: Any, v: Any, *, mask: Any, op: str, scale: float | None = None) -> Any:
    # Rows of a bias must be aligned, so its documentation has callers slice a wider tensor.
    keys = k.shape[1]
    bias = q.new_zeros((*mask.shape[:3], keys + -keys % 8))[..., :keys].masked_fill_(~mask, -torch.inf)
    return attend(q, k, v, bias.expand(-1, q.shape[2], -1, -1), op, scale)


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
    "f32": route(top_left, {"op": "cutlass"}, align="top-left", **CUTLASS_F32),
    "f32-bottom-right": route(bottom_right, {"op": "cutlass"}, **FROM_END, **CAUSAL, **CUTLASS_F32),
    "f32-bias": route(tensor_bias, {"op": "cutlass"}, **CUTLASS_F32),
}

FLASH = FUSED | {"head_dims": "8-256/8"}
flash = {
    # It takes a top-left bias only where the lengths are equal.
    **common_routes("flash", {}, FLASH),
    "local": route(local, {"op": "flash"}, windows="closed", **FROM_END, **FLASH),
    "padded": route(padded, {"op": "flash", "window": None}, **FROM_END, **FLASH),
    "padded-window": route(padded, {"op": "flash", "causal": True}, **FROM_END, **CAUSAL, **FLASH),
}

SPLIT_K = FUSED | {"head_dims": [16, 32, 64, 128, 256, 512], "reuse_shape": 32}
DECODING = SPLIT_K | FROM_END | {"q_lens": "1-16"}
split_k = {
    "dense": route(top_left, {"op": "triton_splitk", "causal": False}, **SPLIT_K),
    "padded": route(padded, {"op": "triton_splitk", "window": None}, **DECODING),
    "padded-window": route(padded, {"op": "triton_splitk", "causal": True}, **CAUSAL, **DECODING),
    "paged": route(paged, {"op": "triton_splitk"}, page_sizes="64-/64", **DECODING),
}
