"""What a transformers model means by one attention call: its scale, and which keys each row sees."""

from __future__ import annotations

import contextlib
import inspect
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from attnfuzz.watching.kernels import both, refuse_dropout, shown_by, split_mask
from attnfuzz.watching.recorder import NotJudged, Problem

# The keywords of an attention function that are read here, or that do not change its answer.
_UNDERSTOOD = (
    "module query key value attention_mask dropout scaling is_causal softcap sliding_window s_aux sinks position_bias "
    "position_ids cache_position cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k"
)
_CROSS = ("key_value_states", "encoder_hidden_states", "cross_attention_states")
_PARTLY = "judged against the mask that reached the kernel, less padding and unused cache slots, since {}"
_BY_ARGUMENTS = "judged against the mask that reached the kernel, since {}"


@dataclass
class Pass:
    """What is known of one pass through a stack of layers."""

    config: Any
    # For each attention module, a new one of its class from the same configuration, or None. All passes share it.
    fresh: dict[Any, Any]
    position_ids: Any = None
    # How many tokens the cache held before it, and which of those and its own are not padding: [batch, tokens].
    past: int = 0
    real: Any = None
    has_cache: bool = False
    # The names of the functions that its masks were built with.
    builders: set[str] = field(default_factory=set)
    has_overlay: bool = False
    has_users_mask: bool = False

    def configured(self, module: Any, name: str, otherwise: Any = None) -> Any:
        """An attribute as the configuration sets it, whatever has been done to the module since."""
        if module not in self.fresh:
            self.fresh[module] = _made_afresh(module)
        return getattr(self.fresh[module], name, otherwise)


@dataclass
class _Call:
    module: Any
    q: Any
    k: Any
    mask: Any
    keywords: dict[str, Any]

    @property
    def implementation(self) -> str:
        return str(getattr(getattr(self.module, "config", None), "_attn_implementation", ""))

    @property
    def is_causal(self) -> bool | None:
        stated = self.keywords.get("is_causal")
        return getattr(self.module, "is_causal", None) if stated is None else bool(stated)


def describe(
    own: Pass, function: Any, given_to_module: dict[str, Any], out: Any, module: Any, *arguments: Any, **keywords: Any
) -> Problem:
    keywords |= dict(zip(("query", "key", "value", "attention_mask"), arguments))
    call = _Call(module, keywords["query"], keywords["key"], keywords.get("attention_mask"), keywords)
    _refuse_the_unknown(call, function)
    given_scale = float(call.q.shape[-1] ** -0.5 if keywords.get("scaling") is None else keywords["scaling"])
    shown, bias = _given_mask(call)
    if (position_bias := keywords.get("position_bias")) is not None:
        bias = position_bias if bias is None else bias + position_bias
    sinks = next((keywords[name] for name in ("s_aux", "sinks") if keywords.get(name) is not None), None)
    common = {"q": call.q, "k": call.k, "v": keywords["value"], "out": out, "bias": bias, "sinks": sinks}
    given_cap = keywords.get("softcap") and float(keywords["softcap"])
    # A model that passes no such keyword caps its scores elsewhere, or not at all.
    common["softcap"] = own.configured(module, "attn_logit_softcapping", given_cap) if "softcap" in keywords else None

    positions, remark = _meant_positions(own, call, given_to_module, shown)
    configured = _meant_scale(own, module, given_scale)
    scale = given_scale if configured is None else configured
    problem = Problem(common | positions | {"scale": scale}, ["--out-layout", "bshd"], remark=remark)
    if remark is None and shown is not None and _differs(shown, positions, call):
        problem.given = common | {"mask": shown, "scale": given_scale, "softcap": given_cap}
    elif not math.isclose(scale, given_scale, rel_tol=1e-4) or common["softcap"] != given_cap:
        problem.given = problem.tensors | {"scale": given_scale, "softcap": given_cap}
    if configured is None and not math.isclose(scale, call.q.shape[-1] ** -0.5):
        problem.remark = remark or "judged at the scale that reached the kernel, since no other is known"
    return problem


def _refuse_the_unknown(call: _Call, function: Any) -> None:
    refuse_dropout(call.keywords.get("dropout"))
    if any("Paged" in type(value).__name__ for value in call.keywords.values()):
        raise NotJudged("continuous batching fills its cache inside the attention function")
    taken = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_varnames", ())
    for name, value in call.keywords.items():
        if torch.is_tensor(value) and name not in _UNDERSTOOD.split() and (name in taken or "indices" in name):
            raise NotJudged(f"attnfuzz does not know what `{name}` does in {type(call.module).__name__}")


def _meant_scale(own: Pass, module: Any, given: float) -> float | None:
    """None if the configuration does not say."""
    scale = own.configured(module, "scaling")
    # Some models scale Q themselves, and pass 1.
    return given if given == 1 and getattr(module, "scaling", 1) != 1 else None if scale is None else float(scale)


def _made_afresh(module: Any) -> Any:
    kind = next((each for each in type(module).__mro__ if each.__module__.startswith("transformers.")), type(module))
    # A decorator may have hidden its signature.
    for names in list(inspect.signature(kind).parameters), ["config", "layer_idx"], ["config"]:
        with contextlib.suppress(Exception), torch.device("meta"):
            return kind(**{name: getattr(module, name) for name in names if hasattr(module, name)})
    return None


def _given_mask(call: _Call) -> tuple[Any, Any]:
    """The keys that a whole mask shows, and what it adds to their scores."""
    if hasattr(call.mask, "mask_mod"):
        return shown_by(call.mask, call.q, call.k).cpu(), None
    if call.mask is None or call.mask.ndim < 4:
        return None, None
    shown, bias = split_mask(call.mask[..., : call.k.shape[2]].cpu())
    return torch.ones(1, 1, 1, call.k.shape[2], dtype=torch.bool) if shown is None else shown, bias


def _implied_positions(call: _Call) -> dict[str, Any]:
    """What a kernel makes of a mask that is None, or that only marks the padding."""
    q_len, kv_len = call.q.shape[2], call.k.shape[2]
    if call.implementation in ("eager", "flex_attention"):
        return {}
    if call.implementation == "sdpa":
        return {"causal": True, "q_offset": 0} if q_len > 1 and call.is_causal is not False else {}
    positions: dict[str, Any] = {"causal": bool(call.is_causal), "q_offset": kv_len - q_len}
    if window := call.keywords.get("sliding_window"):
        positions["window"] = [window - 1, window - 1]
    if call.mask is not None:
        unused = kv_len - call.mask.shape[1]
        positions["mask"] = torch.nn.functional.pad(call.mask.bool().cpu(), (0, unused))[:, None, None]
        positions["q_offset"] -= unused
    return positions


def _documents(own: Pass, call: _Call) -> Any:
    """Where several documents are packed in a row, the mask that keeps them apart."""
    q_len, is_flash = call.q.shape[2], "flash" in call.implementation
    starts, positions = call.keywords.get("cu_seq_lens_q"), own.position_ids
    if q_len != call.k.shape[2]:
        return None
    if starts is not None and is_flash:
        numbers = torch.bucketize(torch.arange(q_len), starts.cpu(), right=True)[None]
    elif torch.is_tensor(positions) and positions.ndim == 2 and is_flash and call.mask is None:
        numbers = (positions.cpu() == positions.min().item()).cumsum(1)
    else:
        return None
    return numbers[:, None, :, None] == numbers[:, None, None, :] if numbers.unique().numel() > 1 else None


def _is_packed(own: Pass) -> bool:
    positions = own.position_ids
    is_flat = torch.is_tensor(positions) and positions.ndim == 2
    return bool(is_flat and not own.has_cache and own.real.all() and (positions.diff() != 1).any())


def _meant_positions(
    own: Pass, call: _Call, given_to_module: dict[str, Any], shown: Any
) -> tuple[dict[str, Any], str | None]:
    """Who sees whom, as `check` reads it, and a remark unless all of that is known apart from the kernel's mask."""
    (batch, _, q_len, _), kv_len = call.q.shape, call.k.shape[2]
    documents = _documents(own, call)
    given = {"mask": shown} if shown is not None else _implied_positions(call)
    given["mask"] = both(given.get("mask"), documents)
    if getattr(call.module, "is_cross_attention", False) or any(
        given_to_module.get(name) is not None for name in _CROSS
    ):
        return given, _BY_ARGUMENTS.format("they are cross-attention")
    total = own.past + q_len
    if own.real is None or own.real.shape != (batch, total) or (kv_len > total and not own.has_cache):
        return given, _BY_ARGUMENTS.format("the model's inputs do not say which tokens their keys are")

    # A sliding cache holds the last tokens, and a static one has room after them.
    used = min(total, kv_len)
    real = torch.nn.functional.pad(own.real[:, total - used :], (0, kv_len - used))
    pattern = _pattern(own, call)
    if pattern is None or own.has_overlay or not own.builders:
        why = "this model has a pattern of its own"
    elif own.has_users_mask:
        why = "the model was given a whole mask"
    elif call.mask is not None and given_to_module.get("attention_mask") is not call.mask:
        why = "the attention module changes its mask"
    elif _is_packed(own) or documents is not None:
        why = "documents are packed"
    else:
        return pattern | _padding(real) | {"q_offset": used - q_len}, None
    if not own.builders or pattern is None:
        # Its keys may be no tokens at all, as when it compresses them.
        return given, _BY_ARGUMENTS.format(why)
    return given | {"mask": both(given["mask"], real[:, None, None])}, _PARTLY.format(why)


def _pattern(own: Pass, call: _Call) -> dict[str, Any] | None:
    """Causality and the window, by the configuration. None for a kind of layer that is not known here."""
    config, builders = own.config, " ".join(own.builders)
    is_causal = "causal" in builders and getattr(config, "is_causal", True)
    layer, kinds = getattr(call.module, "layer_idx", None), getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None)
    stated = call.keywords.get("is_causal")
    if is_causal and (own.configured(call.module, "is_causal", call.is_causal) if stated is None else stated) is False:
        return None
    # Some models list the kinds of their layers for another purpose, and build one mask for all.
    builds_only_a_window = own.builders == {"create_sliding_window_causal_mask"}
    if kinds and ("sliding_attention" in kinds or not builds_only_a_window):
        kind = kinds[layer] if isinstance(layer, int) and layer < len(kinds) else None
    else:
        is_sliding = window and ("sliding" in builders or call.keywords.get("sliding_window"))
        kind = "sliding_attention" if is_sliding else None if "chunked" in builders else "full_attention"
    if kind == "sliding_attention" and window:
        return {"causal": True, "window": [window - 1, -1]} if is_causal else {"window": [window, window]}
    return {"causal": is_causal or None} if kind in ("full_attention", "attention", "hybrid") else None


def _padding(real: Any) -> dict[str, Any]:
    starts, counts = real.int().argmax(1), real.sum(1)
    ends = real.shape[1] - real.flip(1).int().argmax(1)
    is_plain = bool(((ends - starts == counts) & (ends == ends[0])).all())
    # A tokenizer's mask also says which queries are padding, whose outputs a kernel may leave at zero.
    return {"kv_start": starts, "kv_end": ends} if is_plain else {"attention_mask": real.long()}


def _differs(shown: Any, positions: dict[str, Any], call: _Call) -> bool:
    """Whether the kernel's mask shows other keys than are meant, to a row that is meant to see some."""
    key = torch.arange(call.k.shape[2])
    ahead = key - (torch.arange(call.q.shape[2])[:, None] + positions["q_offset"])
    if "attention_mask" in positions:
        meant = positions["attention_mask"].bool()[:, None, None]
    else:
        meant = ((positions["kv_start"][:, None] <= key) & (key < positions["kv_end"][:, None]))[:, None, None]
    left, right = positions.get("window", (-1, -1))
    right = 0 if positions.get("causal") else right
    meant = meant & ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    return bool(((meant != shown) & meant.any(-1, keepdim=True)).any())
