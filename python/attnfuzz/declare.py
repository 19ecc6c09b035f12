"""How a function says which cases it takes. `docs/functions.md` lists the options."""

from __future__ import annotations

import difflib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

Function = TypeVar("Function", bound=Callable[..., Any])

# For each keyword, as the binary lists them: its name, how it is passed, and what libraries call it.
Keywords = Sequence[tuple[str, str, Sequence[str]]]


class Unsupported(Exception):
    """Raised by a back end to skip one case. Skips are counted by reason."""


class Unavailable(Exception):
    """Raised while a back end loads, to say why it cannot run on this machine."""


class NoHardware(Unavailable):
    """Its library works, but has no device of the kind that it needs. Under a glob, that does not fail the run."""


@overload
def backend(function: Function, /) -> Function: ...
@overload
def backend(**options: Any) -> Callable[[Function], Function]: ...
def backend(function: Any = None, /, **options: Any) -> Any:
    """Declares a function's array library and limits. The function itself is unchanged."""

    def declare(target: Any) -> Any:
        target.attnfuzz_options = options
        return target

    return declare if function is None else declare(function)


class Route:
    """One way of calling a back end: a function, the arguments fixed for it, and its options."""

    def __init__(self, function: Callable[..., Any], fixed: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        if not callable(function):
            raise Unavailable(f"it is a {type(function).__name__}, not a function")
        self.function = function
        # Whether it is an entry of a dict of routes.
        self.is_listed = False
        self.fixed = dict(fixed)
        self.given_options = {**getattr(function, "attnfuzz_options", {}), **options}
        self.options = dict(self.given_options)
        self.arrays: str = self.options.pop("arrays", "torch")
        self.device: str = self.options.pop("device", "cpu")
        self.emulated: bool = self.options.pop("emulated", False)
        self.hardware: str | None = self.options.pop("hardware", None)
        # Of libraries that are no Python modules.
        self.versions: dict[str, str] = self.options.pop("versions", {})
        self.parameters = self._further_parameters()
        self.drawn = self._drawn_parameters()
        self.parameters = {name: optional for name, optional in self.parameters.items() if name not in self.drawn}
        if "out" in self.parameters and self.arrays == "jax":
            raise Unavailable("JAX arrays cannot be written to: remove the keyword `out`, and return the output")
        if self.options.get("backward") and self.arrays == "numpy" and "d_out" not in self.parameters:
            raise Unavailable("NumPy has no autograd: take the keyword `d_out`, and return (out, dq, dk, dv)")

    def _further_parameters(self) -> dict[str, bool]:
        """Those after q, k and v that are not fixed, each with whether it may be left out."""
        # A torch.nn.Module hides its parameters behind *args.
        try:
            parameters = list(inspect.signature(getattr(self.function, "forward", self.function)).parameters.values())
        except ValueError as error:
            raise Unavailable("its signature cannot be read; wrap it in a plain function") from error
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:3]
        if len(positional) < 3:
            raise Unavailable("it must take q, k and v as its first three parameters")
        further = [p for p in parameters[3:] if p.name not in self.fixed and p.kind is not p.VAR_POSITIONAL]
        rest = {f"**{p.name}": True for p in further if p.kind is p.VAR_KEYWORD}
        return {p.name: p.default is not p.empty for p in further if p.kind is not p.VAR_KEYWORD} | rest

    def _drawn_parameters(self) -> dict[str, list[Any]]:
        """Its own keywords that get a value from a list in each case."""
        declared = self.options.pop("parameters", {})
        if not isinstance(declared, Mapping) or not all(
            isinstance(it, (list, tuple, range)) for it in declared.values()
        ):
            raise Unavailable('`parameters` must give a list for each name, as in {"splits": [1, 2, 4]}')
        for name, values in declared.items():
            if name not in self.parameters:
                raise Unavailable(f"`parameters` names `{name}`, which is no keyword of the function, or is fixed")
            if not all(map(_can_be_saved, values)):
                raise Unavailable(
                    f"`{name}` may take only finite numbers, strings, truth values and None, which a file can hold"
                )
        return {name: list(values) for name, values in declared.items()}

    def forms(self, keywords: Keywords) -> dict[str, str]:
        """How each keyword that it takes is passed. A misspelt one would go untested in silence, so it is refused."""
        forms = {name: form for name, form, _ in keywords}
        meant = {other: name for name, _, others in keywords for other in others}
        if taken := sorted(self.drawn.keys() & forms.keys()):
            raise Unavailable(f"`{taken[0]}` changes the right answer, so it cannot be among its `parameters`")
        for name, has_default in self.parameters.items():
            near = meant.get(name) or next(iter(difflib.get_close_matches(name, forms, 1, 0.8)), None)
            if name not in forms and (near or not has_default):
                hint = f"did you mean `{near}`?" if near else "give it a default or remove it."
                raise Unavailable(f"unknown keyword `{name}`: {hint} The keywords are {', '.join(forms)}")
        return {name: forms[name] for name in self.parameters if name in forms}

    @property
    def needs_gpu(self) -> bool:
        """Whether it needs one that the virtual GPU can stand in for."""
        return self.device == "cuda" and self.arrays == "torch"

    @property
    def is_adapter(self) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith("attnfuzz.adapters.")

    def declaration(self) -> dict[str, Any]:
        """The options as the binary reads them."""
        options = {name: _plain(value) for name, value in self.options.items()}
        # JAX arrays have no strides.
        return {
            "contiguous": self.arrays == "jax",
            "accelerator": self.device != "cpu" or self.hardware is not None,
            "parameters": self.drawn,
            **options,
        }


def route(function: Callable[..., Any], /, fixed: Any = None, **options: Any) -> Route:
    """One entry of a dict of routes. `fixed` is a dict of arguments that are passed as given and not fuzzed."""
    return Route(function, fixed or {}, options)


def routes_of(target: Any) -> dict[str, Route]:
    """The routes of a function, a route, or a dict of either."""
    named = target if isinstance(target, Mapping) else {"main": target}
    routes = {str(name): each if isinstance(each, Route) else route(each) for name, each in named.items()}
    for each in routes.values():
        each.is_listed = named is target
    return routes


def _can_be_saved(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else value is None or isinstance(value, (int, str))


def _plain(value: Any) -> Any:
    if isinstance(value, range):
        return f"{value.start}-{value.stop - 1}/{value.step}"
    if isinstance(value, (list, tuple, set)):
        return [_plain(each) for each in (sorted(value) if isinstance(value, set) else value)]
    return value if value is None or isinstance(value, (bool, int, float, str)) else repr(value)
