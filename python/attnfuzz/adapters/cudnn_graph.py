"""cuDNN's `sdpa` and `sdpa_backward` nodes, through the frontend's graph API."""

import functools
import re
from typing import Any

# isort: off
# PyTorch comes first, because it loads the cuDNN that the frontend then finds.
import torch
import cudnn
# isort: on

from attnfuzz import Unsupported, route
from attnfuzz.adapters.gpu import FUSED, Window

# The name of a node's argument or result, with its tensor's shape, strides and dtype.
Port = tuple[str, tuple[int, ...], tuple[int, ...], Any]
Ports = tuple[Port, ...]


@functools.cache
def handle() -> Any:
    return cudnn.create_handle()


def describe(node: str, inputs: Ports, outputs: Ports, **options: Any) -> tuple[Any, dict[str, Any]]:
    graph = cudnn.pygraph(
        io_data_type=inputs[0][3],
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=handle(),
    )
    edges = {
        name: graph.tensor(name=name, dim=list(shape), stride=list(strides), data_type=dtype)
        for name, shape, strides, dtype in inputs
    }
    for result, (name, shape, strides, dtype) in zip(getattr(graph, node)(**edges, **options), outputs):
        edges[name] = result.set_output(True).set_dim(list(shape)).set_stride(list(strides)).set_data_type(dtype)
    graph.validate()
    return graph, edges


@functools.lru_cache(maxsize=64)
def built(node: str, inputs: Ports, outputs: Ports, **options: Any) -> tuple[Any, dict[str, Any]]:
    try:
        graph, edges = describe(node, inputs, outputs, **options)
        # Newer releases offer Python kernels of their own, and rank them with cuDNN's.
        graph.deselect_engines(["sdpa_fwd_", "sdpa_bwd_"])
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except cudnn.cudnnGraphNotSupportedError as error:
        # Skips are counted by reason, so the case's own sizes stay out of it.
        raise Unsupported(re.sub(r"\b\d+\b", "N", str(error).partition("\n")[0])[:160]) from error
    return graph, edges


def execute(node: str, inputs: dict[str, Any], outputs: dict[str, Any], **options: Any) -> None:
    ports = (
        tuple((name, tuple(x.shape), x.stride(), x.dtype) for name, x in each.items()) for each in (inputs, outputs)
    )
    graph, edges = built(node, *ports, **options)
    workspace = inputs["q"].new_empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8)
    graph.execute({edges[name]: x for name, x in (inputs | outputs).items()}, workspace, handle=handle())


def attend(q: Any, k: Any, v: Any, inputs: dict[str, Any], **options: Any) -> Any:
    out = q.new_empty((*q.shape[:3], v.shape[3]))
    execute("sdpa", {"q": q, "k": k, "v": v, **inputs}, {"o": out}, generate_stats=False, **options)
    return out


def band(causal: bool, window: Window, corner: str) -> dict[str, Any]:
    left, right = window or (None, None)
    return {
        "diagonal_alignment": getattr(cudnn.diagonal_alignment, corner),
        # The left bound counts the diagonal and the right one does not.
        "diagonal_band_left_bound": None if left is None else left + 1,
        "diagonal_band_right_bound": 0 if causal else right,
    }


def lengths(q: Any, kv_end: Any) -> dict[str, Any]:
    keys = kv_end.int().view(-1, 1, 1, 1)
    return {"seq_len_q": torch.full_like(keys, q.shape[2]), "seq_len_kv": keys}


def dense(q: Any, k: Any, v: Any, *, causal: bool, window: Window, corner: str, scale: float | None = None) -> Any:
    return attend(q, k, v, {}, attn_scale=scale, **band(causal, window, corner))


def padded(
    q: Any, k: Any, v: Any, *, kv_end: Any, causal: bool, window: Window, corner: str, scale: float | None = None
) -> Any:
    return attend(q, k, v, lengths(q, kv_end), attn_scale=scale, use_padding_mask=True, **band(causal, window, corner))


def paged(
    q: Any, k: Any, v: Any, *, kv_end: Any, block_table: Any, causal: bool, window: Window, scale: float | None = None
) -> Any:
    table = block_table.view(q.shape[0], 1, -1, 1)
    inputs = {**lengths(q, kv_end), "paged_attention_k_table": table, "paged_attention_v_table": table}
    return attend(
        q,
        k.transpose(1, 2),
        v.transpose(1, 2),
        inputs,
        attn_scale=scale,
        use_padding_mask=True,
        paged_attention_max_seq_len_kv=block_table.shape[1] * k.shape[1],
        **band(causal, window, "BOTTOM_RIGHT"),
    )


def biased(q: Any, k: Any, v: Any, *, mask: Any, scale: float | None = None) -> Any:
    return attend(q, k, v, {"bias": q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)}, attn_scale=scale)


def training(
    q: Any,
    k: Any,
    v: Any,
    *,
    kv_end: Any,
    causal: bool,
    window: Window,
    bias: Any,
    sinks: Any,
    d_out: Any,
    corner: str,
    scale: float | None = None,
) -> Any:
    inputs = {"q": q, "k": k, "v": v, "bias": bias, "sink_token": None if sinks is None else sinks.view(1, -1, 1, 1)}
    inputs = {name: x for name, x in inputs.items() if x is not None} | ({} if kv_end is None else lengths(q, kv_end))
    options = {"attn_scale": scale, "use_padding_mask": kv_end is not None, **band(causal, window, corner)}
    saved = {"o": q.new_empty((*q.shape[:3], v.shape[3])), "stats": q.new_empty((*q.shape[:3], 1), dtype=torch.float32)}
    execute("sdpa", inputs, saved, generate_stats=True, **options)
    if d_out is None:
        return saved["o"], saved["stats"][..., 0]
    gradients = {f"d{name}": q.new_empty(inputs[name].shape) for name in "qkv"}
    execute("sdpa_backward", {**inputs, **saved, "dO": d_out}, gradients, **options)
    return saved["o"], saved["stats"][..., 0], *gradients.values()


LIMITS = FUSED | {
    "layout": "bhsd",
    "head_dims": "8-256/8",
    "value_dims": "8-256/8",
    "reuse_shape": 16,
    "reuse_options": 16,
}
TRAINING = LIMITS | {"lse": "natural", "bias_broadcast": False}

graphs = {
    # Without padding, more queries than keys rule out a left bound and the bottom-right diagonal.
    "top-left": route(dense, {"corner": "TOP_LEFT", "window": None}, align="top-left", **LIMITS),
    "top-left-window": route(dense, {"corner": "TOP_LEFT"}, align="top-left", lengths="q-at-most-kv", **LIMITS),
    "bottom-right": route(dense, {"corner": "BOTTOM_RIGHT"}, align="bottom-right", lengths="q-at-most-kv", **LIMITS),
    "padded-top-left": route(padded, {"corner": "TOP_LEFT"}, align="top-left", **LIMITS),
    "padded-bottom-right": route(padded, {"corner": "BOTTOM_RIGHT"}, align="bottom-right", **LIMITS),
    "paged": route(paged, align="bottom-right", page_sizes=[2**n for n in range(11)], **LIMITS),
    "bias": route(biased, **LIMITS),
    # The bottom-right diagonal rules out a bias.
    "training": route(training, {"corner": "TOP_LEFT", "kv_end": None, "window": None}, align="top-left", **TRAINING),
    "training-padded": route(training, {"corner": "BOTTOM_RIGHT", "bias": None}, align="bottom-right", **TRAINING),
}
