"""Gives each attention call its layer and step, and sends it on."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from attnfuzz.capture import serialised
from attnfuzz.wire import Wire

_DTYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
# Linear attention has no softmax.
_ATTENTION = re.compile(r"(?!.*Linear).*(Attention|Attn)\d*$")


class NotJudged(Exception):
    """Says why a call cannot be described."""


@dataclass
class Problem:
    """One call, under the names that `attnfuzz check` reads."""

    tensors: dict[str, Any]
    flags: list[str] = field(default_factory=list)
    # The same call as the kernel was given it, where that is not what the model means.
    given: dict[str, Any] | None = None
    remark: str | None = None


def is_attention(module: Any) -> bool:
    return bool(_ATTENTION.match(type(module).__name__))


@contextlib.contextmanager
def hooked(module: Any, before: Callable[..., None], after: Callable[[Any], None]) -> Iterator[None]:
    """`before` gets the module, and the arguments and keywords of its call. `after` is called even after an error."""
    before, after = torch.compiler.disable(before), torch.compiler.disable(after)
    with (
        module.register_forward_pre_hook(before, with_kwargs=True),
        module.register_forward_hook(lambda module, *_: after(module), always_call=True),
    ):
        yield


class Recorder:
    def __init__(self, model: Any, steps: Container[int] | None, layers: Container[int] | None) -> None:
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"watch takes a torch.nn.Module, not a {type(model).__name__}; for a pipeline, pass its .model"
            )
        self.names: dict[Any, str] = {}
        if model is not None:
            self.names = {module: name or type(module).__name__ for name, module in model.named_modules()}
        self.seen = 0
        self._model, self._steps, self._layers = model, steps, layers
        self._wire: Wire | None = None
        # An attention function may call another. Only the outermost is judged.
        self._is_in_a_call = False
        self._passes = self._placed = 0
        self._step = -1
        self._tokens: str | None = None
        self._is_new_step = True
        self._sites: Counter[str] = Counter()
        self._placed_before: dict[Any, int] = {}

    @contextlib.contextmanager
    def sending(self, wire: Wire) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self.names:
                if is_attention(module):
                    hooks.enter_context(hooked(module, self._enter_attention, self._leave_attention))
                # Generation runs a transformers model's encoder by itself.
                if module is self._model or hasattr(type(module), "from_pretrained"):
                    hooks.enter_context(hooked(module, self._enter_pass, self._leave_pass))
            self._wire = wire
            try:
                yield
            finally:
                # Whoever has kept one of our wrappers gets the plain function from now on.
                self._wire = None

    def _enter_pass(self, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not self._passes:
            inputs: list[Any] = [keywords.get("decoder_input_ids"), keywords.get("input_ids"), *arguments[:1]]
            tokens = next((it for it in inputs if torch.is_tensor(it) and not it.is_floating_point()), None)
            self._tokens = None if tokens is None else hashlib.sha256(str(tokens.tolist()).encode()).hexdigest()[:16]
            self._is_new_step = True
        self._passes += 1

    def _leave_pass(self, _: Any) -> None:
        self._passes = max(self._passes - 1, 0)

    def _enter_attention(self, module: Any, *_: Any) -> None:
        self._placed_before[module] = self._placed

    def _leave_attention(self, module: Any) -> None:
        if self._placed_before.pop(module, None) == self._placed and not self._is_in_a_call:
            why = f"not judged: {type(module).__name__} calls none of the attention functions that can be watched"
            if place := self._place(module):
                self._send(place | {"flags": [], "remark": why}, [])

    def wrapped(self, function: Callable[..., Any], describe: Callable[..., Problem], copied: int = 0) -> Any:
        """`describe` is given the call's result, arguments and keywords.

        It gets copies of the tensors among the first `copied` arguments, from before the call could change them.
        """
        record = torch.compiler.disable(self._record)

        @functools.wraps(function)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            if self._wire is None or self._is_in_a_call:
                return function(*arguments, **keywords)
            before = [it.detach().clone() if torch.is_tensor(it) else it for it in arguments[:copied]]
            self._is_in_a_call = True
            try:
                result = function(*arguments, **keywords)
            finally:
                self._is_in_a_call = False
            record(describe, result, (*before, *arguments[copied:]), keywords)
            return result

        # torch.compile would otherwise see through a compiled function's wrapper, to what that has compiled.
        vars(watched).clear()
        watched.__wrapped__ = function
        return watched

    def _record(self, describe: Callable[..., Problem], result: Any, arguments: Any, keywords: Any) -> None:
        self.seen += 1
        first = arguments[0] if arguments else None
        place = self._place(first if isinstance(first, torch.nn.Module) else self._caller())
        if place is None:
            return
        self._is_in_a_call = True
        try:
            with torch.no_grad():
                problem = describe(result, *arguments, **keywords)
                files = [serialised(_present(it)) for it in (problem.tensors, problem.given) if it]
            out = problem.tensors["out"]
            # Autocast rounds the inputs inside the call.
            dtype = ["--dtype", _DTYPES[out.dtype]] if torch.is_autocast_enabled(out.device.type) else []
            message = {"flags": problem.flags + dtype, "remark": problem.remark}
        except Exception as error:  # noqa: BLE001 - watching must not break the model
            reason = str(error) if isinstance(error, NotJudged) else f"{type(error).__name__}: {error}"
            message, files = {"flags": [], "remark": f"not judged: {reason.splitlines()[0][:300]}"}, []
        finally:
            self._is_in_a_call = False
        self._send(place | message, files)

    def _send(self, message: dict[str, Any], files: list[bytes]) -> None:
        # If the binary has gone, the end of the block says why.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            if self._wire is not None:
                self._wire.send(message, files)

    def _caller(self) -> Any:
        """The innermost of the model's modules that is running, or else the line that has made the call."""
        frame: Any = sys._getframe()
        line, ours = None, (os.path.dirname(__file__), os.path.dirname(torch.__file__))
        while frame is not None:
            code = frame.f_code
            owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
            if isinstance(owner, torch.nn.Module) and owner in self.names:
                return owner
            if line is None and not code.co_filename.startswith(ours):
                line = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
            frame = frame.f_back
        return line

    def _place(self, caller: Any) -> dict[str, Any] | None:
        """None if the user has not chosen this layer and step."""
        layer = getattr(caller, "layer_idx", None)
        name = self.names.get(caller) or (caller if isinstance(caller, str) else f"{type(caller).__name__}.{layer}")
        # Where no pass through the model is seen to start, one ends when a call comes round again.
        if self._is_new_step or (not self._passes and self._sites[name]):
            self._step, self._is_new_step = self._step + 1, False
            self._sites.clear()
        if not isinstance(layer, int):
            numbers = [int(part) for part in name.split(".") if part.isdecimal()]
            layer = numbers[-1] if numbers and not self._sites[name] else self._sites.total()
        self._sites[name] += 1
        self._placed += 1
        if not all(chosen is None or it in chosen for it, chosen in [(self._step, self._steps), (layer, self._layers)]):
            return None
        numbered = name if self._sites[name] == 1 else f"{name}, call {self._sites[name]}"
        return {"step": self._step, "layer": layer, "name": numbered, "tokens": self._tokens}


def _present(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in tensors.items() if value is not None}
