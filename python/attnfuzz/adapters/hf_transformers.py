"""Hugging Face transformers' attention functions, fed by its own caches and mask builders as a model feeds them."""

import os
from types import SimpleNamespace
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from transformers import DynamicCache, Gemma2Config, StaticCache, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.t5 import modeling_t5

from attnfuzz import route


def one_layer(kernel: str, sliding_window: int | None) -> Any:
    kind = "full_attention" if sliding_window is None else "sliding_attention"
    return Gemma2Config(
        num_hidden_layers=1, layer_types=[kind], sliding_window=sliding_window, attn_implementation=kernel
    )


def attend(q: Any, k: Any, v: Any, mask: Any, kernel: str, causal: bool, sinks: Any = None, **options: Any) -> Any:
    layer = SimpleNamespace(
        num_key_value_groups=q.shape[1] // k.shape[1], head_dim=q.shape[3], is_causal=causal, training=False
    )
    # Each model has its own eager function: the usual one plus Gemma 2's softcap, T5's bias or GPT-OSS's sinks.
    model = modeling_gemma2 if options.get("position_bias") is None else modeling_t5
    if sinks is not None:
        model, layer.sinks = modeling_gpt_oss, sinks.to(q.dtype)
        options["scaling"] = layer.head_dim**-0.5 if options["scaling"] is None else options["scaling"]
    forward = model.eager_attention_forward if kernel == "eager" else sdpa_attention_forward
    return forward(layer, q, k, v, mask, **options)[0].transpose(1, 2)


def decoder(
    q: Any,
    k: Any,
    v: Any,
    *,
    window: tuple[int, None] | None,
    kv_start: Any,
    kv_end: Any,
    softcap: float | None,
    bias: Any,
    sinks: Any,
    kernel: str,
    stage: str,
    scale: float | None = None,
) -> Any:
    """One causal step: the earlier keys are in the cache, and the queries come with the last ones."""
    # `sliding_window` counts the query's own position.
    config = one_layer(kernel, None if window is None else window[0] + 1)
    cache = DynamicCache(config=config) if stage == "dynamic" else StaticCache(config, max_cache_len=k.shape[2])
    end = q.shape[2] if stage == "static-prefill" else k.shape[2] if kv_end is None else int(kv_end[0])
    past = end - q.shape[2]
    if past:
        cache.update(k[:, :, :past], v[:, :, :past], 0)
    padding = None if kv_start is None else torch.arange(end) >= kv_start[:, None]
    build = masking_utils.create_causal_mask if window is None else masking_utils.create_sliding_window_causal_mask
    # The builders read only the batch size, length and dtype of the embeddings.
    mask = build(config, q[:, 0], padding, cache)
    k, v = cache.update(k[:, :, past:end], v[:, :, past:end], 0)
    return attend(q, k, v, mask, kernel, causal=True, scaling=scale, softcap=softcap, position_bias=bias, sinks=sinks)


def encoder(
    q: Any,
    k: Any,
    v: Any,
    *,
    window: tuple[int, int] | None,
    kv_start: Any,
    kv_end: Any,
    softcap: float | None,
    bias: Any,
    sinks: Any,
    kernel: str,
    scale: float | None = None,
) -> Any:
    columns = torch.arange(k.shape[2])
    padding = (columns >= kv_start[:, None]) & (columns < kv_end[:, None])
    if window is None:
        mask = masking_utils.create_bidirectional_mask(one_layer(kernel, None), q[:, 0], padding, k[:, 0])
    else:
        left, right = window
        # The library's window is symmetric. It takes an overlay to make one side shorter.
        overlay = None if left == right else lambda b, h, i, j: (j >= i - left) & (j <= i + right)
        mask = masking_utils.create_bidirectional_sliding_window_mask(
            one_layer(kernel, max(window)), q[:, 0], padding, k[:, 0], and_mask_function=overlay
        )
    return attend(q, k, v, mask, kernel, causal=False, scaling=scale, softcap=softcap, position_bias=bias, sinks=sinks)


def prepared_mask(
    q: Any, k: Any, v: Any, *, mask: Any, softcap: float | None, kernel: str, scale: float | None = None
) -> Any:
    """Any pattern, which the builder turns into the form that the kernel takes."""
    mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[kernel](
        batch_size=q.shape[0],
        q_length=q.shape[2],
        kv_length=k.shape[2],
        mask_function=lambda b, h, i, j: mask[b, h, i, j],
        allow_is_causal_skip=False,
        dtype=q.dtype,
    )
    return attend(q, k, v, mask, kernel, causal=False, scaling=scale, softcap=softcap)


def every_route(fixed: dict[str, Any], **limits: Any) -> dict[str, Any]:
    limits = {"gqa": True, **limits}
    causal = {"always_causal": True, "windows": "left", "lengths": "q-at-most-kv", **limits}
    plain = {**fixed, "bias": None, "sinks": None}
    routes: dict[str, Any] = {}
    # Without a padding mask the builders take other shortcuts.
    for suffix, padding in {"": {}, "-unpadded": {"kv_start": None}}.items():
        given = {**plain, **padding}
        routes |= {
            f"dynamic-cache{suffix}": route(
                decoder, {**given, "stage": "dynamic", "kv_end": None}, align="bottom-right", **causal
            ),
            f"static-prefill{suffix}": route(
                decoder, {**given, "stage": "static-prefill", "kv_end": None}, align="top-left", **causal
            ),
            # A static cache has one write position, and `kv_end` may differ from sequence to sequence.
            f"static-cache{suffix}": route(
                decoder, {**given, "stage": "static"}, align="bottom-right", batches=[1], **causal
            ),
        }
    return {
        **routes,
        "encoder": route(encoder, plain, align="top-left", windows="closed", **limits),
        "mask": route(prepared_mask, fixed, **limits),
    }


def training_routes(name: str, fixed: dict[str, Any], **limits: Any) -> dict[str, Any]:
    """With gradients, and with whichever of the softcap, bias and sinks `fixed` leaves open."""
    limits = {"gqa": True, "backward": True, **limits}
    causal = {"align": "bottom-right", "always_causal": True, "windows": "left", "lengths": "q-at-most-kv", **limits}
    # A sliding cache drops keys, and the bias would have to drop their columns.
    step = {**fixed, "stage": "dynamic", "kv_end": None} | ({} if "bias" in fixed else {"window": None})
    return {
        f"{name}-decoder": route(decoder, step, **causal),
        f"{name}-decoder-unpadded": route(decoder, {**step, "kv_start": None}, **causal),
        f"{name}-encoder": route(encoder, fixed, align="top-left", windows="closed", **limits),
    }


eager = {
    **every_route({"kernel": "eager"}),
    **training_routes("softcap", {"kernel": "eager", "bias": None, "sinks": None}),
    # Its own masks are finite, but a bias may be -inf for a whole row, and the softmax of that is NaN.
    **training_routes("bias", {"kernel": "eager", "softcap": None, "sinks": None}, gqa=False, empty_rows="any"),
    **training_routes("sinks", {"kernel": "eager", "softcap": None, "bias": None}),
}
# This one refuses a softcap, and models with sinks refuse it.
sdpa = {
    **every_route({"kernel": "sdpa", "softcap": None}, precision="f32-scores"),
    **training_routes("bias", {"kernel": "sdpa", "softcap": None, "sinks": None}, precision="f32-scores"),
}
