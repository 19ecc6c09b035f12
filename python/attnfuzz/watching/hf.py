"""Follows a transformers model, to learn what it means by each attention call.

The mask that reaches a kernel may have been built wrongly, so it is not trusted. What a pass means comes from the
tokenizer's mask, the number of tokens in the cache, and the configuration.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attnfuzz.imports import replaced
from attnfuzz.watching.hf_meaning import Pass, describe
from attnfuzz.watching.recorder import Problem, Recorder, hooked, is_attention

_BUILDER = re.compile(r"create_(\w+_)?(causal|bidirectional)_(\w+_)?mask$")
# With one of these, a mask builder gives a pattern of the model's own.
_OVERLAYS = ("or_mask_function", "and_mask_function", "block_sequence_ids")


@functools.cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _named(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameters(type(module).forward), arguments)) | keywords


def _cache_among(arguments: dict[str, Any]) -> Any:
    return next((value for value in arguments.values() if hasattr(value, "get_seq_length")), None)


def _tokens_in(cache: Any) -> int:
    """In a hybrid model, only some layers hold keys."""
    layers = [layer for layer in getattr(cache, "layers", ()) if hasattr(layer, "get_seq_length")]
    return max(int(each.get_seq_length()) for each in layers or [cache])


def _is_flat(mask: Any) -> bool:
    return bool(torch.is_tensor(mask) and mask.ndim == 2)


class _Follower:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        # A model's parts are models too, and the innermost has the layers.
        self.passes: list[Pass] = []
        # What each attention module that is running was called with.
        self.given_to: dict[Any, dict[str, Any]] = {}
        # For a static cache, `generate` builds the whole mask itself. This is that, and the one it was built from.
        self.prepared: tuple[Any, Any] | None = None
        self.fresh: dict[Any, Any] = {}
        # Which of each cache's tokens are real.
        self.histories: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def enter_model(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = _named(model, arguments, keywords)
        inputs: list[Any] = [given.get(name) for name in ("input_ids", "inputs_embeds")]
        tokens = next((it for it in inputs if torch.is_tensor(it) and it.ndim > 1), None)
        own = Pass(model.config, self.fresh, given.get("position_ids"))
        self.passes.append(own)
        mask, cache = given.get("attention_mask"), _cache_among(given)
        if self.prepared is not None and mask is self.prepared[0]:
            mask = self.prepared[1]
            own.builders.add("causal, sliding" if getattr(model.config, "sliding_window", None) else "causal")
        # A model that cannot be followed is judged by its kernels' arguments.
        with contextlib.suppress(Exception):
            if tokens is not None:
                own.past = 0 if cache is None else _tokens_in(cache)
                own.real = self._real_tokens(mask, cache, tokens.shape[0], own.past, own.past + tokens.shape[1])
                own.has_users_mask = mask is not None and not _is_flat(mask)

    def _real_tokens(self, mask: Any, cache: Any, batch: int, past: int, total: int) -> Any:
        """Padding that a cache holds stays padding, even if a later step comes without its mask."""
        if _is_flat(mask) and (mask.shape[0] != batch or mask.shape[1] < total):
            return None
        real = mask[:, :total].bool().cpu() if _is_flat(mask) else torch.ones(batch, total, dtype=torch.bool)
        history = None if cache is None else self.histories.get(cache)
        if real.all() and history is not None and history.shape[0] == batch and history.shape[1] >= past:
            return torch.cat([history[:, :past], real[:, past:]], 1)
        return real

    def leave_model(self, _: Any) -> None:
        del self.passes[-1:]

    def enter_attention(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.given_to[module] = _named(module, arguments, keywords)
        cache = _cache_among(self.given_to[module])
        if cache is not None and self.passes and self.passes[-1].real is not None:
            self.histories[cache] = self.passes[-1].real
            self.passes[-1].has_cache = True

    def leave_attention(self, module: Any) -> None:
        self.given_to.pop(module, None)

    def preparing(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(prepare)
        def remembering(*arguments: Any, **keywords: Any) -> Any:
            inputs, mask = prepare(*arguments, **keywords), keywords.get("attention_mask")
            built = inputs.get("attention_mask")
            is_built = built is not None and not _is_flat(built) and (mask is None or _is_flat(mask))
            self.prepared = (built, mask) if is_built else None
            return inputs

        return remembering

    def building(self, name: str, build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def noting(*arguments: Any, **keywords: Any) -> Any:
            for own in self.passes[-1:]:
                own.builders.add(name)
                own.has_overlay |= any(keywords.get(overlay) is not None for overlay in _OVERLAYS)
            return build(*arguments, **keywords)

        return noting

    def attending(self, function: Any) -> Any:
        def described(result: Any, module: Any, *arguments: Any, **keywords: Any) -> Problem:
            own = self.passes[-1] if self.passes and module in self.given_to else Pass(None, self.fresh)
            return describe(own, function, self.given_to.get(module, {}), result[0], module, *arguments, **keywords)

        return function and self.recorder.wrapped(function, described, copied=4)


@contextlib.contextmanager
def watched(recorder: Recorder) -> Iterator[None]:
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not hasattr(library, "AttentionInterface"):
        yield
        return
    follower, interface = _Follower(recorder), library.AttentionInterface
    models = [module for module in recorder.names if isinstance(module, library.PreTrainedModel)]
    with contextlib.ExitStack() as undo:
        for name in filter(functools.partial(hasattr, interface), ("get_interface", "__getitem__")):
            undo.enter_context(replaced(interface, **{name: _looking_up(getattr(interface, name), follower)}))
        for module in filter(is_attention, recorder.names):
            undo.enter_context(hooked(module, follower.enter_attention, follower.leave_attention))
        for model in models:
            undo.enter_context(hooked(model, follower.enter_model, follower.leave_model))
            builds_plainly = not model.config.is_encoder_decoder and not hasattr(model, "create_masks_for_generate")
            if builds_plainly and (prepare := getattr(model, "prepare_inputs_for_generation", None)):
                undo.enter_context(replaced(model, prepare_inputs_for_generation=follower.preparing(prepare)))
        for source in {sys.modules.get(each.__module__) for model in models for each in type(model).__mro__} - {None}:
            for name, value in list(vars(source).items()):
                if _BUILDER.match(name):
                    undo.enter_context(replaced(source, **{name: follower.building(name, value)}))
                elif name == "eager_attention_forward":
                    undo.enter_context(replaced(source, **{name: follower.attending(value)}))
        yield


def _looking_up(look_up: Callable[..., Any], follower: _Follower) -> Callable[..., Any]:
    return lambda *arguments, **keywords: follower.attending(look_up(*arguments, **keywords))
