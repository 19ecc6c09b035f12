"""ONNX Runtime's three attention operators, each as a one-node model on the CPU provider."""

import os
from typing import Any

import numpy as np
from onnx import helper

from attnfuzz import Unsupported, route
from attnfuzz.adapters.numpy_masks import PLAIN_SOFTMAX, additive, broadcast

# ONNX Runtime reads this once, as it starts.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()


def run(operator: str, opset: int, inputs: list[Any], outputs: int, **attributes: Any) -> Any:
    """The first output of one node. An input or attribute of None is left out."""
    domain, _, name = operator.rpartition(".")
    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    feeds = {n: np.require(x, requirements="C") for n, x in zip(names, inputs) if n}
    # An older release refuses a node with more inputs than it knows, even empty ones.
    while not names[-1]:
        names.pop()
    results = [f"out{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        "attention",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(n) for n in results],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid(domain, opset)])
    options = onnxruntime.SessionOptions()
    # Idle threads that spin would take the cores that the oracle needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    return session.run(None, feeds)[0]


def merged(x: Any) -> Any:
    """[B,H,L,D] as [B,L,H*D]."""
    batch, heads, length, dim = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * dim)


def split(x: Any, heads: int) -> Any:
    """[B,L,H*D] as [B,H,L,D]."""
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def widened(bias: Any, *last: int) -> Any:
    """The bias with its last axes at these full sizes, for an operator that does not broadcast along them."""
    return None if bias is None else np.broadcast_to(bias, (*bias.shape[: -len(last)], *last))


# Tensors have no strides, and the CPU provider refuses bf16.
LIMITS: dict[str, Any] = {"arrays": "numpy", "dtypes": ["f32", "f16"], "contiguous": True}


# Attention, the standard operator


def standard(inputs: list[Any], causal: bool, window: Any, outputs: int = 1, **attributes: Any) -> Any:
    if window:
        left, right = window
        attributes |= {"left_window_size": left, "right_window_size": right}
    # Windows came with opset 25, which ONNX Runtime expands into simpler operators. Its own kernel is for 24.
    return run("Attention", 25 if window else 24, inputs, outputs, is_causal=int(causal), **attributes)


def no_cache(q: Any, k: Any, v: Any, *, causal: bool, window: Any, softcap: Any, scale: Any = None) -> Any:
    return standard([q, k, v], causal, window, softcap=softcap, scale=scale)


def merged_heads(q: Any, k: Any, v: Any, *, causal: bool, window: Any, softcap: Any, scale: Any = None) -> Any:
    heads = {"q_num_heads": q.shape[1], "kv_num_heads": k.shape[1]}
    out = standard([merged(q), merged(k), merged(v)], causal, window, softcap=softcap, scale=scale, **heads)
    return split(out, q.shape[1])


def past(q: Any, k: Any, v: Any, *, causal: bool, q_offset: Any, window: Any, softcap: Any, scale: Any = None) -> Any:
    cut = int(q_offset[0])
    if cut >= k.shape[2]:
        raise Unsupported("it needs a new key after the past")
    inputs = [q, k[:, :, cut:], v[:, :, cut:], None, k[:, :, :cut], v[:, :, :cut]]
    return standard(inputs, causal, window, outputs=3, softcap=softcap, scale=scale)


def nonpad(q: Any, k: Any, v: Any, *, causal: bool, kv_end: Any, window: Any, softcap: Any, scale: Any = None) -> Any:
    return standard([q, k, v, None, None, None, kv_end], causal, window, softcap=softcap, scale=scale)


def bool_mask(q: Any, k: Any, v: Any, *, causal: bool, window: Any, mask: Any, softcap: Any, scale: Any = None) -> Any:
    return standard([q, k, v, broadcast(mask)], causal, window, softcap=softcap, scale=scale)


def additive_mask(
    q: Any, k: Any, v: Any, *, causal: bool, window: Any, mask: Any, softcap: Any, scale: Any = None
) -> Any:
    # The query axis stays, so that both forms of a mask that repeats along it are tested.
    return standard([q, k, v, additive(broadcast(mask, (0,)), q.dtype)], causal, window, softcap=softcap, scale=scale)


def added(q: Any, k: Any, v: Any, *, causal: bool, window: Any, bias: Any, softcap: Any, scale: Any = None) -> Any:
    # The standard pads a short last axis with -inf.
    return standard([q, k, v, widened(bias, k.shape[2])], causal, window, softcap=softcap, scale=scale)


# The standard defines the scale through its square root, and promises zero for an empty row.
STANDARD = {**LIMITS, "gqa": True, "scales": "positive", "empty_rows": "zero", "precision": "default"}

attention = {
    "no-cache": route(no_cache, align="top-left", **STANDARD),
    "merged-heads": route(merged_heads, align="top-left", **STANDARD),
    "past": route(past, align="shared", **STANDARD),
    "nonpad": route(nonpad, align="bottom-right", **STANDARD),
    "bool-mask": route(bool_mask, align="top-left", **STANDARD),
    "additive-mask": route(additive_mask, align="top-left", **STANDARD),
    "added": route(added, align="top-left", **STANDARD),
}


# GroupQueryAttention


def requantisable(codes: Any, descale: Any, dtype: Any) -> Any:
    """New keys or values, which come as floats for the operator to quantise back into these codes."""
    descale = descale.reshape(1, -1, 1, 1)
    values = (codes * descale).astype(dtype)
    if (abs(values / descale - codes) > 0.25).any():
        raise Unsupported("a new key or value is too small for the dtype to keep its code")
    return values


def grouped(
    q: Any, new: Any, cache: Any, ends: Any, total: int, window: Any, descales: Any = (None, None), **attributes: Any
) -> Any:
    """`new`, `cache` and `descales` are pairs, for keys and values."""
    if descales[0] is not None:
        new = [requantisable(codes, descale, q.dtype) for codes, descale in zip(new, descales)]
        mode = "PER_TENSOR" if descales[0].ndim == 1 else "PER_CHANNEL"
        attributes |= {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": 8}
        if mode == "PER_CHANNEL":
            descales = [descale[..., None, None].repeat(q.shape[3], 3) for descale in descales]
    inputs = [merged(q), *map(merged, new), *cache, np.array(ends, "int32") - 1, np.array(total, "int32")]
    # The inputs that are left out are for rotary embedding and norms.
    inputs += [*[None] * 3, attributes.pop("attention_bias", None), attributes.pop("head_sink", None)]
    inputs += [*descales, None, None, attributes.pop("query_seqlens", None)]
    # The size counts the query's own position.
    attributes["local_window_size"] = window[0] + 1 if window else None
    attributes |= {"num_heads": q.shape[1], "kv_num_heads": new[0].shape[1]}
    return split(run("com.microsoft.GroupQueryAttention", 1, inputs, 3, **attributes), q.shape[1])


def uncached(x: Any, ends: Any, counts: Any) -> tuple[Any, Any]:
    """Moves each sequence's last `count` rows out of a cache, for the operator to append."""
    cache = x.copy()
    new = np.zeros((*x.shape[:2], max(counts), x.shape[3]), x.dtype)
    for b, (end, count) in enumerate(zip(ends, counts)):
        new[b, :, :count] = x[b, :, end - count : end]
        cache[b, :, end - count : end] = 0
    return new, cache


def prompt(q: Any, k: Any, v: Any, *, window: Any, softcap: Any, scale: Any = None) -> Any:
    length = k.shape[2]
    return grouped(q, (k, v), (None, None), [length] * len(q), length, window, softcap=softcap, scale=scale)


def cached(q: Any, k: Any, v: Any, *, kv_end: Any, window: Any, softcap: Any, scale: Any = None) -> Any:
    new, cache = zip(*(uncached(x, kv_end, [q.shape[2]] * len(q)) for x in (k, v)))
    return grouped(q, new, cache, kv_end, kv_end.max(), window, softcap=softcap, scale=scale)


def bidirectional(q: Any, k: Any, v: Any, *, kv_end: Any, softcap: Any, scale: Any = None) -> Any:
    new, cache = zip(*(uncached(x, kv_end, [q.shape[2]] * len(q)) for x in (k, v)))
    return grouped(q, new, cache, kv_end, kv_end.max(), None, causal=0, softcap=softcap, scale=scale)


def chunks(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    kv_end: Any,
    window: Any,
    softcap: Any,
    k_descale: Any,
    v_descale: Any,
    scale: Any = None,
) -> Any:
    """Queries of differing lengths, which the operator takes padded on the right."""
    counts = np.diff(cu_seqlens_q)
    valid = np.arange(counts.max()) < counts[:, None]
    padded = np.zeros((*valid.shape, *q.shape[1:]), q.dtype)
    padded[valid] = q
    new, cache = zip(*(uncached(x, kv_end, counts) for x in (k, v)))
    # The cache must have room for the padding too.
    total = (kv_end - counts).max() + counts.max()
    options = {"query_seqlens": counts, "descales": (k_descale, v_descale), "softcap": softcap, "scale": scale}
    return grouped(padded.swapaxes(1, 2), new, cache, kv_end, total, window, **options).swapaxes(1, 2)[valid]


def biased_prompt(q: Any, k: Any, v: Any, *, causal: bool, mask: Any, softcap: Any, scale: Any = None) -> Any:
    length, bias = k.shape[2], additive(broadcast(mask, (0,)), q.dtype)
    options = {"attention_bias": bias, "causal": int(causal), "softcap": softcap, "scale": scale}
    return grouped(q, (k, v), (None, None), [length] * len(q), length, None, **options)


def modified(
    q: Any,
    k: Any,
    v: Any,
    *,
    kv_end: Any,
    window: Any,
    bias: Any,
    sinks: Any,
    softcap: Any,
    k_descale: Any,
    v_descale: Any,
    scale: Any = None,
) -> Any:
    new, cache = zip(*(uncached(x, kv_end, [q.shape[2]] * len(q)) for x in (k, v)))
    total = kv_end.max()
    options = {
        "attention_bias": None if bias is None else widened(bias, q.shape[2], k.shape[2])[..., :total],
        "head_sink": None if sinks is None else sinks.astype(q.dtype),
        "descales": (k_descale, v_descale),
    }
    return grouped(q, new, cache, kv_end, total, window, softcap=softcap, scale=scale, **options)


GROUPED = {
    **LIMITS,
    "gqa": True,
    "head_dims": "8-/8",
    "align": "bottom-right",
    "empty_sequences": False,
    "precision": "f32-throughout",
}
# A window is refused without causality.
CAUSAL: dict[str, Any] = {"always_causal": True, "windows": "left"}
# After a past, a batch of several sequences must have one query each or give `query_seqlens`.
ONE_QUERY: dict[str, Any] = {"q_lens": [1]}
ONE_SEQUENCE: dict[str, Any] = {"batches": [1], "lengths": "q-at-most-kv"}
UNQUANTISED = {"k_descale": None, "v_descale": None}
MODIFIED = CAUSAL | GROUPED | PLAIN_SOFTMAX
# On the CPU it has no fp8.
INT8: dict[str, Any] = {"kv_dtypes": ["int8"]}

gqa = {
    "prompt": route(prompt, lengths="equal", **CAUSAL, **GROUPED),
    "decode": route(cached, **ONE_QUERY, **CAUSAL, **GROUPED),
    "continuation": route(cached, **ONE_SEQUENCE, **CAUSAL, **GROUPED),
    "chunks": route(chunks, UNQUANTISED, lengths="q-at-most-kv", **CAUSAL, **GROUPED),
    "bidirectional": route(bidirectional, **ONE_SEQUENCE, **GROUPED),
    "bias": route(biased_prompt, lengths="equal", **GROUPED | PLAIN_SOFTMAX),
    "modified-decode": route(modified, UNQUANTISED, **ONE_QUERY, **MODIFIED),
    "modified-continuation": route(modified, UNQUANTISED, **ONE_SEQUENCE, **MODIFIED),
    "int8-decode": route(modified, **INT8, **ONE_QUERY, **MODIFIED),
    "int8-chunks": route(chunks, lengths="q-at-most-kv", **INT8, **CAUSAL, **GROUPED),
    # Its descales by channel are the same for the whole batch.
    "int8-by-head": route(modified, descales="head", **INT8, **ONE_SEQUENCE, **MODIFIED),
}


# MultiHeadAttention


def multi_head(q: Any, k: Any, v: Any, causal: bool, scale: Any, rest: Any = (), outputs: int = 1) -> Any:
    """`rest` is the inputs from `key_padding_mask` on."""
    inputs, heads = [merged(q), merged(k), merged(v), None, *rest], q.shape[1]
    attributes = {"num_heads": heads, "unidirectional": int(causal), "scale": scale}
    return split(run("com.microsoft.MultiHeadAttention", 1, inputs, outputs, **attributes), heads)


def unmasked(q: Any, k: Any, v: Any, *, causal: bool, scale: Any = None) -> Any:
    return multi_head(q, k, v, causal, scale)


def after_past(q: Any, k: Any, v: Any, *, causal: bool, scale: Any = None) -> Any:
    cut = k.shape[2] - q.shape[2]
    rest = [None, None, k[:, :, :cut], v[:, :, :cut]]
    return multi_head(q, k[:, :, cut:], v[:, :, cut:], causal, scale, rest, outputs=3)


def key_lengths(q: Any, k: Any, v: Any, *, causal: bool, kv_end: Any, scale: Any = None) -> Any:
    return multi_head(q, k, v, causal, scale, [kv_end.astype("int32")])


def key_mask(q: Any, k: Any, v: Any, *, causal: bool, mask: Any, scale: Any = None) -> Any:
    mask = broadcast(mask, (2,))[:, 0].astype("int32")
    return multi_head(q, k, v, causal, scale, [mask[:, 0] if mask.shape[1] == 1 else mask])


def biased(q: Any, k: Any, v: Any, *, causal: bool, mask: Any, scale: Any = None) -> Any:
    return multi_head(q, k, v, causal, scale, [None, additive(broadcast(mask, (0,)), q.dtype)])


def multi_head_added(q: Any, k: Any, v: Any, *, causal: bool, bias: Any, scale: Any = None) -> Any:
    return multi_head(q, k, v, causal, scale, [None, widened(bias, q.shape[2], k.shape[2])])


# There is only an f32 kernel, which ONNX Runtime puts between casts for f16.
MULTI_HEAD = {**LIMITS, "precision": "f32-throughout"}

mha = {
    "native": route(unmasked, align="top-left", **MULTI_HEAD),
    # A past is refused unless V's head size is Q's.
    "past": route(after_past, align="bottom-right", lengths="q-at-most-kv", same_value_dim=True, **MULTI_HEAD),
    # These two hide a key with `mask_filter_value`, documented as -10000, which only small scores stay clear of.
    "key-lengths": route(key_lengths, align="top-left", values="ordinary", **MULTI_HEAD),
    "key-mask": route(key_mask, align="top-left", values="ordinary", **MULTI_HEAD),
    "bias": route(biased, align="top-left", **MULTI_HEAD | PLAIN_SOFTMAX),
    "added": route(multi_head_added, align="top-left", **MULTI_HEAD | PLAIN_SOFTMAX),
}
