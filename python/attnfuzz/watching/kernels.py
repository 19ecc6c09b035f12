"""Calls of PyTorch's attention functions and of flash-attn's, each of which means what its arguments say."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import flex_attention as flex

from attnfuzz.imports import once_imported, replaced
from attnfuzz.watching.recorder import NotJudged, Problem, Recorder

# An additive mask hides a key with this or less.
_HIDING = -9000.0
_FLASH_MODULES = [
    "flash_attn.flash_attn_interface",
    "flash_attn_interface",
    "flash_attn.cute.interface",
    "vllm.vllm_flash_attn.flash_attn_interface",
]
_FLASH_FUNCTIONS = [
    f"flash_attn_{kind}"
    for packing in ("", "qkvpacked_", "kvpacked_")
    for kind in (f"{packing}func", f"varlen_{packing}func", "with_kvcache")
]
# Those of their arguments that `check` reads as they are, and those that do not change the answer.
_FLASH_READ = (
    "softmax_scale causal window_size softcap attention_chunk cu_seqlens_q cu_seqlens_k seqused_q seqused_k "
    "block_table page_table alibi_slopes s_aux q_descale k_descale v_descale"
)
_FLASH_IDLE = (
    "max_seqlen_q max_seqlen_k max_seqlen deterministic return_attn_probs return_softmax_lse return_lse num_splits "
    "pack_gqa sm_margin scheduler_metadata rotary_interleaved fa_version out"
)
# These hold the functions for their own use: PyTorch's compiler knows them by identity.
_LEFT_ALONE = ("torch._", "transformers.integrations.", "attnfuzz")


def refuse_dropout(rate: float | None) -> None:
    if rate:
        raise NotJudged("dropout is on; call model.eval() first")


def split_mask(mask: Any) -> tuple[Any, Any]:
    """The keys that a bool or additive mask shows, and what it adds to their scores. Either may be None."""
    if mask is None or not mask.is_floating_point():
        return None if mask is None else mask.bool(), None
    shown = ~(mask <= _HIDING)
    bias = mask.masked_fill(~shown, 0)
    return None if shown.all() else shown, bias if bias.any() else None


def shown_by(block_mask: Any, q: Any, k: Any) -> Any:
    """Its `mask_mod` is what it means. Its blocks only say where that may be skipped, unless they are all it has."""
    if block_mask.mask_mod is not flex.noop_mask:
        return flex.create_mask(block_mask.mask_mod, *q.shape[:3], k.shape[2], q.device)
    rows, keys = (torch.arange(x.shape[2], device=q.device) // size for x, size in zip((q, k), block_mask.BLOCK_SIZE))
    return block_mask.to_dense().bool()[:, :, rows[:, None], keys]


def _sdpa(
    out: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Problem:
    refuse_dropout(dropout_p)
    leading = out.shape[:-3]

    def four_axes(x: Any, may_broadcast: bool = False) -> Any:
        x = x[(None,) * (max(out.ndim, 3) - x.ndim)]
        if may_broadcast and len(leading) == 1:
            return x
        return x.expand(*leading, -1, -1, -1).reshape(-1, *x.shape[-3:])

    tensors = {"q": four_axes(query), "k": four_axes(key), "v": four_axes(value), "out": four_axes(out)}
    tensors["q"] = tensors["q"].expand(*tensors["out"].shape[:3], -1)
    tensors["mask"], tensors["bias"] = split_mask(None if attn_mask is None else four_axes(attn_mask, True))
    return Problem(tensors | {"scale": _number(scale), "causal": is_causal or None}, ["--align", "top-left"])


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _flex(
    result: Any,
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: Any = None,
    *_: Any,
    **__: Any,
) -> Problem:
    key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    tensors = {"q": query, "k": key, "v": value, "out": _output(result), "scale": _number(scale)}
    shown = None if block_mask is None else shown_by(block_mask, query, key)
    if score_mod is not None:
        # Whatever it does to a score can be told as what it adds.
        scores = query.double() @ key.double().repeat_interleave(query.shape[1] // key.shape[1], 1).mT
        scores *= query.shape[-1] ** -0.5 if scale is None else scale
        modified = flex.create_mask(
            lambda b, h, i, j: score_mod(scores[b, h, i, j], b, h, i, j), *scores.shape, query.device
        )
        also_shown, tensors["bias"] = split_mask((modified - scores).float())
        shown = both(shown, also_shown)
    return Problem(tensors | {"mask": shown})


def both(first: Any, second: Any) -> Any:
    """The keys that two masks show, where None shows all."""
    return second if first is None else first if second is None else first & second


def _output(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) else result


def _flash(function: Callable[..., Any], result: Any, *arguments: Any, **keywords: Any) -> Problem:
    signature = inspect.signature(function)
    given = signature.bind(*arguments, **keywords).arguments
    given = {
        name: it for name, it in given.items() if it is not None and not _is_default(it, signature.parameters[name])
    }
    refuse_dropout(given.pop("dropout_p", 0))
    tensors = {"out": _output(result)}
    for names in ("qkv", "kv"):
        if names in given:
            given |= dict(zip(names, given.pop(names).unbind(-3)))
    if "cu_seqlens" in given:
        given["cu_seqlens_q"] = given["cu_seqlens_k"] = given.pop("cu_seqlens")
    if "k_cache" in given:
        given |= _cache(given)
        tensors |= {name: given.pop(name) for name in ("kv_start", "kv_end")}
    if "window_size" in given:
        given["window_size"] = [-1 if side is None else side for side in given["window_size"]]
    for name, value in given.items():
        if name in ("q", "k", "v", *_FLASH_READ.split()):
            tensors[name] = value
        elif name not in _FLASH_IDLE.split():
            raise NotJudged(f"attnfuzz does not know what `{name}` does in {function.__name__}")
    return Problem(tensors, ["--layout", "bshd", "--align", "bottom-right"])


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    return not torch.is_tensor(value) and value == parameter.default


def _cache(given: dict[str, Any]) -> dict[str, Any]:
    """Takes the cache's arguments out. The call has by now put its new keys after the old ones."""
    k, v = given.pop("k_cache"), given.pop("v_cache")
    if (chosen := given.pop("cache_batch_idx", None)) is not None:
        k, v = k[chosen], v[chosen]
    table = given.get("block_table", given.get("page_table"))
    held = given.pop("cache_seqlens", k.shape[1] * (1 if table is None else table.shape[1]))
    batch, new = given["q"].shape[0] if given["q"].ndim == 4 else len(held), given["k"].shape[1] if "k" in given else 0
    ends = (torch.as_tensor(held) + new).expand(batch)
    k, v = (k[:batch], v[:batch]) if table is None else (k, v)
    return {"k": k, "v": v, "kv_end": ends, "kv_start": given.pop("cache_leftpad", None)}


def _uncompiled(value: Any) -> Any:
    while type(value) is type(_uncompiled) and "_torchdynamo_orig_callable" in vars(value):
        value = vars(value)["_torchdynamo_orig_callable"]
    return value


@contextlib.contextmanager
def _rebound(recorder: Recorder, describers: dict[Any, Callable[..., Problem]]) -> Iterator[None]:
    """Code may hold a function under any name, or compiled. So each module and each part of the model is searched."""
    by_identity = {id(function): describe for function, describe in describers.items()}
    modules = [module for name, module in list(sys.modules.items()) if not name.startswith(_LEFT_ALONE)]
    with contextlib.ExitStack() as undo:
        for owner in [*modules, *recorder.names]:
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if describe := by_identity.get(id(_uncompiled(value))):
                    undo.enter_context(replaced(owner, **{name: recorder.wrapped(value, describe)}))
        yield


def _flash_rebound(recorder: Recorder, module: str) -> contextlib.AbstractContextManager[None]:
    functions = filter(None, (getattr(sys.modules[module], name, None) for name in _FLASH_FUNCTIONS))
    return _rebound(recorder, {function: functools.partial(_flash, function) for function in functions})


@contextlib.contextmanager
def watched(recorder: Recorder) -> Iterator[None]:
    describers: dict[Any, Callable[..., Problem]]
    describers = {torch.nn.functional.scaled_dot_product_attention: _sdpa, flex.flex_attention: _flex}
    with contextlib.ExitStack() as undo:
        undo.enter_context(_rebound(recorder, describers))
        for module in _FLASH_MODULES:
            undo.enter_context(once_imported(module, functools.partial(_flash_rebound, recorder, module)))
        yield
