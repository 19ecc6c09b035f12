"""cuDNN's `sdpa` node, through the frontend's graph API. The graphs are forward only."""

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

# The name of an argument of `sdpa`, or "out", with its tensor's shape, strides and dtype.
Port = tuple[str, tuple[int, ...], tuple[int, ...], Any]


@functools.cache
def handle() -> Any:
    return cudnn.create_handle()


def describe(ports: tuple[Port, ...], **options: Any) -> tuple[Any, dict[str, Any]]:
    *inputs, (_, out_shape, out_strides, dtype) = ports
    graph = cudnn.pygraph(
        io_data_type=dtype,
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=handle(),
    )
    nodes = {
        name: graph.tensor(name=name, dim=list(shape), stride=list(strides), data_type=element)
        for name, shape, strides, element in inputs
    }
    out, _ = graph.sdpa(generate_stats=False, **nodes, **options)
    out.set_output(True).set_dim(list(out_shape)).set_stride(list(out_strides))
    graph.validate()
    return graph, {**nodes, "out": out}


@functools.lru_cache(maxsize=64)
def built(ports: tuple[Port, ...], **options: Any) -> tuple[Any, dict[str, Any]]:
    try:
        graph, nodes = describe(ports, **options)
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except cudnn.cudnnGraphNotSupportedError as error:
        # Skips are counted by reason, so the case's own sizes stay out of it.
        raise Unsupported(re.sub(r"\b\d+\b", "N", str(error).partition("\n")[0])[:160]) from error
    return graph, nodes


def attend(q: Any, k: Any, v: Any, inputs: dict[str, Any], **options: Any) -> Any:
    out = q.new_empty((*q.shape[:3], v.shape[3]))
    tensors = {"q": q, "k": k, "v": v, **inputs, "out": out}
    ports = tuple((name, tuple(x.shape), x.stride(), x.dtype) for name, x in tensors.items())
    graph, nodes = built(ports, **options)
    workspace = q.new_empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8)
    graph.execute({nodes[name]: x for name, x in tensors.items()}, workspace, handle=handle())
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


LIMITS = FUSED | {
    "layout": "bhsd",
    "head_dims": "8-256/8",
    "value_dims": "8-256/8",
    "reuse_shape": 16,
    "reuse_options": 16,
}

graphs = {
    # Without padding, more queries than keys rule out a left bound and the bottom-right diagonal.
    "top-left": route(dense, {"corner": "TOP_LEFT", "window": None}, align="top-left", **LIMITS),
    "top-left-window": route(dense, {"corner": "TOP_LEFT"}, align="top-left", lengths="q-at-most-kv", **LIMITS),
    "bottom-right": route(dense, {"corner": "BOTTOM_RIGHT"}, align="bottom-right", lengths="q-at-most-kv", **LIMITS),
    "padded-top-left": route(padded, {"corner": "TOP_LEFT"}, align="top-left", **LIMITS),
    "padded-bottom-right": route(padded, {"corner": "BOTTOM_RIGHT"}, align="bottom-right", **LIMITS),
    "paged": route(paged, align="bottom-right", page_sizes=[2**n for n in range(11)], **LIMITS),
    "bias": route(biased, **LIMITS),
}
