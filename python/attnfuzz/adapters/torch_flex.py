"""PyTorch's FlexAttention: unfused, compiled to C++, and compiled to Triton."""

from typing import Any

import torch
from torch.nn.attention import flex_attention as library
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from attnfuzz import Unsupported, route
from attnfuzz.adapters.gpu import refusing

# Each shape is a recompilation, and Dynamo gives up after 8 by default.
torch._dynamo.config.cache_size_limit = 1 << 20
torch._dynamo.config.accumulated_cache_size_limit = 1 << 20
# The unfused path goes through Dynamo too. If it generalised from earlier cases, a finding would not replay alone.
torch._dynamo.config.automatic_dynamic_shapes = False

compiled_flex_attention = torch.compile(flex_attention, fullgraph=True, dynamic=False)
# One compilation serves every length.
dynamic_flex_attention = torch.compile(flex_attention, fullgraph=True, dynamic=True)

OPEN = 1 << 30
# The first is for tiles that outgrow shared memory. Before 2.16, decoding had no kernel for over 128 rows of a group.
TOO_LARGE = ("out of resource", "no choices exist for backend", "No choices to select")


def capping(softcap: float | None) -> Any:
    def capped(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return softcap * torch.tanh(score / softcap)

    return None if softcap is None else capped


def for_any_value(softcap: float | None, q: Any, kernel: str) -> Any:
    """As a tensor it can change without a compilation. The route `unmasked` captures the plain number."""
    return torch.tensor(softcap, device=q.device) if softcap and kernel.endswith("dynamic") else softcap


def flex(q: Any, k: Any, v: Any, block_mask: Any, kernel: str, score_mod: Any, scale: Any, **options: Any) -> Any:
    kernel, _, shapes = kernel.partition(", ")
    function = flex_attention if kernel == "eager" else dynamic_flex_attention if shapes else compiled_flex_attention
    if kernel.startswith("TRITON"):
        if "BACKEND" not in getattr(getattr(library, "FlexKernelOptions", None), "__annotations__", ()):
            raise Unsupported("this PyTorch cannot be told which of its kernels to use")
        options["kernel_options"] = {"BACKEND": kernel}
    with refusing(*TOO_LARGE):
        return function(q, k, v, score_mod, block_mask, scale, enable_gqa=q.shape[1] != k.shape[1], **options)


def unmasked(q: Any, k: Any, v: Any, *, softcap: float | None, kernel: str, scale: float | None = None) -> Any:
    return flex(q, k, v, None, kernel, capping(softcap), scale)


def positions(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool,
    window: tuple[int | None, int | None] | None,
    q_offset: Any,
    kv_start: Any,
    kv_end: Any,
    softcap: float | None,
    kernel: str,
    block: int,
    scale: float | None = None,
) -> Any:
    left, right = (OPEN if side is None else side for side in window or (None, None))
    # As tensors, the edges can change without a recompilation.
    first, last = q_offset - left, q_offset + (min(right, 0) if causal else right)

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (j >= kv_start[b]) & (j < kv_end[b]) & (j >= i + first[b]) & (j <= i + last[b])

    block_mask = create_block_mask(visible, q.shape[0], None, q.shape[2], k.shape[2], q.device, BLOCK_SIZE=block)
    return flex(q, k, v, block_mask, kernel, capping(for_any_value(softcap, q, kernel)), scale)


def mask_lookup(
    q: Any, k: Any, v: Any, *, mask: Any, softcap: float | None, kernel: str, scale: float | None = None
) -> Any:
    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        return mask[b, 0, i, j]

    block_mask = create_block_mask(visible, q.shape[0], None, q.shape[2], k.shape[2], q.device)
    return flex(q, k, v, block_mask, kernel, capping(for_any_value(softcap, q, kernel)), scale)


def modified(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool,
    q_offset: Any,
    softcap: float | None,
    bias: Any,
    alibi_slopes: Any,
    kernel: str,
    scale: float | None = None,
) -> Any:
    added = None if bias is None else bias.expand(*q.shape[:3], k.shape[2])
    last, softcap = q_offset + (0 if causal else OPEN), for_any_value(softcap, q, kernel)

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        return j <= i + last[b]

    def score_mod(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if added is not None:
            score = score + added[b, h, i, j]
        return score if alibi_slopes is None else score - alibi_slopes[h] * (i + q_offset[b] - j).abs()

    block_mask = create_block_mask(visible, q.shape[0], None, q.shape[2], k.shape[2], q.device)
    if kernel == "cpp":
        return flex(q, k, v, block_mask, kernel, score_mod, scale)
    if not hasattr(library, "AuxRequest"):
        return flex(q, k, v, block_mask, kernel, score_mod, scale, return_lse=True)
    out, aux = flex(q, k, v, block_mask, kernel, score_mod, scale, return_aux=library.AuxRequest(lse=True))
    return out, aux.lse


LIMITS: dict[str, Any] = {"gqa": True, "precision": "f32-scores", "empty_rows": "zero"}
LSE: dict[str, Any] = {"lse": "natural", "empty_lse": "-inf"}


def every_route(kernel: str, **limits: Any) -> dict[str, Any]:
    # The C++ kernel refuses to return the log-sum-exp.
    lse = {} if kernel == "cpp" else LSE
    return {
        "positions": route(positions, {"kernel": kernel, "block": 128}, **limits),
        "mask": route(mask_lookup, {"kernel": kernel}, **limits),
        "unmasked": route(unmasked, {"kernel": kernel}, **limits),
        "modified": route(modified, {"kernel": kernel}, bias_dtypes="any", **lse, **limits),
    }


def reusing(cases: int) -> dict[str, Any]:
    return LIMITS | {"reuse_shape": cases, "reuse_options": cases}


eager = every_route("eager", **reusing(32))
compiled = every_route("cpp", **reusing(256))
# Most cases fit in one default block. Triton's tiles must divide the block, so it cannot take this one.
compiled["small-blocks"] = route(positions, {"kernel": "cpp", "block": 32}, **reusing(256))

# Larger heads outgrow the shared memory of most cards.
TRITON: dict[str, Any] = {"device": "cuda", "head_dims": "16-256", "value_dims": "16-256"}
ANY_LENGTH = (
    LIMITS | TRITON | {"compiles_for": ["dtype", "head_dim", "heads", "strides", "scale", "softcap", "modifiers"]}
)
ONE_SHAPE = reusing(32) | TRITON
DYNAMIC, STATIC = {"kernel": "TRITON, dynamic"}, {"kernel": "TRITON", "block": 128}
cuda = {
    **every_route(DYNAMIC["kernel"], **ANY_LENGTH),
    "backward": route(positions, DYNAMIC | {"block": 128}, backward=True, **ANY_LENGTH),
    "modified-backward": route(modified, DYNAMIC, backward=True, **LSE, **ANY_LENGTH),
    # Only with fixed shapes does it leave out the checks at the edges of whole tiles.
    "static": route(positions, STATIC, backward=True, **ONE_SHAPE),
    # The decoding kernel refuses longer queries and other group sizes.
    "decode": route(
        positions, STATIC | {"kernel": "TRITON_DECODE"}, q_lens="1-127", groups=[1, 2, 4, 8, 16], **ONE_SHAPE
    ),
}
