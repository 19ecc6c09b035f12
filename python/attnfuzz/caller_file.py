"""A file that stands for a function of the calling process, so that its reproducers can be replayed and exported.

What can be imported is imported, and so a replay sees a later fix to it. A lambda, a nested function or a function of
the main script cannot be, and is copied, with the values that it refers to.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import inspect
import io
import os
import pickle
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from attnfuzz.declare import Route
from attnfuzz.fingerprint import is_installed

_LARGEST_PICKLE = 4 << 20
_ENTRY = "fuzzed"


class NotCopied(Exception):
    """Says what could not be written to a file."""


@dataclass
class CallerFile:
    path: Path
    function: str
    # None if the file is the user's own.
    text: str | None = None
    has_copies: bool = False


def caller_file(function: Any, routes: Mapping[str, Route], options: Mapping[str, Any], folder: Path) -> CallerFile:
    module = _home(function)
    if module and not options and str(getattr(module, "__file__", "")).endswith(".py") and not module.__package__:
        return CallerFile(Path(str(module.__file__)).resolve(), function.__name__)
    writer = _Writer()
    entries = []
    for name, route in routes.items():
        arguments = {"fixed": route.fixed or None, **route.given_options}
        keywords = "".join(
            f", {key}={writer.expression(value)}" for key, value in arguments.items() if value is not None
        )
        entries.append(f"    {name!r}: attnfuzz.route({writer.expression(route.function)}{keywords}),\n")
    head = '"""Stands for a function that was given to attnfuzz.fuzz. The reproducers beside it name this file."""\n\n'
    search = f"import sys\n\nsys.path[:0] = {sorted(writer.folders)}\n\n" if writer.folders else ""
    body = "\n\n".join(["import attnfuzz", *writer.statements, f"{_ENTRY} = {{\n{''.join(entries)}}}\n"])
    text = head + search + body
    name = re.sub(r"\W", "", getattr(function, "__name__", "function"))[:40]
    path = folder.resolve() / f"fuzzed_{name}_{hashlib.sha256(text.encode()).hexdigest()[:8]}.py"
    return CallerFile(path, _ENTRY, text, writer.has_copies)


def _home(value: Any) -> ModuleType | None:
    """The module from which it can be imported by its own name."""
    raw = _raw(value)
    name, module = getattr(raw, "__name__", None), sys.modules.get(getattr(raw, "__module__", None) or "")
    is_there = isinstance(name, str) and getattr(module, name, None) is value
    return module if module and is_there and module.__name__ != "__main__" else None


def _raw(value: Any) -> Any:
    """The function under its decorators. Triton's keep it in `fn`."""
    while type(value).__module__.startswith("triton.") and hasattr(value, "fn"):
        value = value.fn
    return inspect.unwrap(value, stop=_is_users) if callable(value) else value


def _is_users(value: Any) -> bool:
    """A wrapper that the user has written is a part of what is under test."""
    return isinstance(value, FunctionType) and not is_installed(value.__code__.co_filename)


def _definition(function: FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        raise NotCopied(f"the source of {function.__name__} cannot be read") from None
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, (ast.FunctionDef, ast.Lambda))
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]) == code.co_firstlineno
    ]
    if len(found) > 1 and hasattr(code, "co_positions"):
        # Several lambdas share the line. Ours is the innermost whose body holds all its instructions.
        places = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]
        bodies = [(node, node.body) for node in found if isinstance(node, ast.Lambda)]
        spans = [
            (node, (it.lineno, it.col_offset), (it.end_lineno or 0, it.end_col_offset or 0)) for node, it in bodies
        ]
        found = [*[node for node, start, end in spans if all(start <= place <= end for place in places)][-1:]]
    if len(found) != 1:
        raise NotCopied(f"the source of {function.__name__} cannot be told from its neighbours'")
    return found[0]


class _Capped(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_PICKLE:
            raise OverflowError
        return super().write(data)


class _Writer:
    """Collects statements after which expressions give the values that were asked for."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.folders: set[str] = set()
        self.has_copies = False
        self._values: dict[str, Any] = {}

    def expression(self, value: Any) -> str:
        if type(value) in (list, tuple):
            items = "".join(f"{self.expression(each)}, " for each in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if type(value) is dict:
            return "{" + ", ".join(f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items()) + "}"
        if value is None or type(value) in (bool, int, str, bytes, range):
            return repr(value)
        if type(value) is float:
            return repr(value) if value - value == 0 else f"float('{value}')"
        if isinstance(value, functools.partial):
            arguments = f"{self.expression(value.func)}, *{self.expression(value.args)}"
            return f"{self.expression(functools)}.partial({arguments}, **{self.expression(value.keywords)})"
        known = next((name for name, other in self._values.items() if other is value), None)
        wanted = re.sub(r"\W", "", str(getattr(_raw(value), "__name__", "value"))).replace("lambda", "function")
        return known or self._define(self._free(wanted), value)

    def _free(self, name: str) -> str:
        return self._free(f"{name}_") if name in self._values or name == _ENTRY else name

    def _define(self, name: str, value: Any) -> str:
        if name in self._values:
            if self._values[name] is not value:
                raise NotCopied(f"`{name}` stands for two things in it")
            return name
        self._values[name] = value
        if isinstance(value, ModuleType):
            self._imports(value)
            statement = f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else "")
        elif module := _home(value):
            self._imports(module)
            own = _raw(value).__name__
            statement = f"from {module.__name__} import {own}" + (f" as {name}" if name != own else "")
        elif isinstance(_raw(value), FunctionType) and not inspect.ismethod(value):
            statement = self._copy(name, value)
        elif value is None or type(value) in (
            bool,
            int,
            float,
            str,
            bytes,
            range,
            list,
            tuple,
            dict,
            functools.partial,
        ):
            statement = f"{name} = {self.expression(value)}"
        else:
            statement = f"{name} = {self.expression(pickle)}.loads({self._pickled(value)!r})"
        self.statements.append(statement)
        return name

    def _imports(self, module: ModuleType) -> None:
        file = getattr(module, "__file__", None)
        if file and not is_installed(file):
            depth = module.__name__.count(".") + (os.path.basename(file) == "__init__.py")
            self.folders.add(str(Path(file).resolve().parents[depth]))

    def _copy(self, name: str, value: Any) -> str:
        self.has_copies = True
        function: FunctionType = _raw(value)
        node = _definition(function)
        # What these named may be gone with the function that defined it.
        defaults = function.__kwdefaults__ or {}
        node.args.defaults = [self._node(each) for each in function.__defaults__ or ()]
        node.args.kw_defaults = [
            self._node(defaults[it.arg]) if it.arg in defaults else None for it in node.args.kwonlyargs
        ]
        if isinstance(node, ast.FunctionDef):
            node.name = name
            node.decorator_list = [] if function is value else node.decorator_list
        scope = dict(function.__globals__)
        for free, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):
                scope[free] = cell.cell_contents
        own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        for used in dict.fromkeys(each.id for each in ast.walk(node) if isinstance(each, ast.Name)):
            if used in scope and used not in own:
                self._define(used, scope[used])
        for each in ast.walk(node):
            # The variables that it shared with the function around it are now the file's.
            if isinstance(each, ast.Nonlocal) and set(each.names) <= set(function.__code__.co_freevars):
                each.__class__ = ast.Global  # type: ignore[assignment]
        text = ast.unparse(node) if isinstance(node, ast.FunctionDef) else f"{name} = {ast.unparse(node)}"
        # That is where a wrapper's signature comes from.
        wrapped = getattr(function, "__wrapped__", None)
        return text if wrapped is None else f"{text}\n\n{name}.__wrapped__ = {self.expression(wrapped)}"

    def _node(self, value: Any) -> ast.expr:
        return ast.parse(self.expression(value), mode="eval").body

    def _pickled(self, value: Any) -> bytes:
        what, file = f"it refers to a {type(value).__name__}", _Capped()
        try:
            pickle.dump(value, file)
        except Exception as error:  # noqa: BLE001 - an object may raise anything as it is pickled
            raise NotCopied(
                f"{what} that {'is too large' if isinstance(error, OverflowError) else 'cannot be saved'}"
            ) from None
        if b"__main__" in file.getvalue():
            raise NotCopied(f"{what} whose class the main script defines")
        owner = value.__self__ if inspect.ismethod(value) else value
        self._imports(sys.modules[type(owner).__module__])
        return file.getvalue()
