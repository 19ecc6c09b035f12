"""Runs code when a library is imported, so that a worker pays for no library that its function does not use."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Change = Callable[[], contextlib.AbstractContextManager[Any]]


class _Watcher:
    """A finder that finds what the others would, and runs the module inside a context."""

    def __init__(self, name: str, context: Change) -> None:
        self.name = name
        self.context = context
        self.is_finding = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self.name or self.is_finding:
            return None
        self.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_inside(module: ModuleType) -> None:
                with self.context():
                    execute(module)

            spec.loader.exec_module = execute_inside  # type: ignore[method-assign]
        return spec


@contextlib.contextmanager
def imported_inside(name: str, context: Change) -> Iterator[None]:
    """If the module is imported meanwhile, that happens inside `context()`."""
    watcher: Any = _Watcher(name, context)
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)


@contextlib.contextmanager
def once_imported(name: str, change: Change) -> Iterator[None]:
    """Enters `change()` as soon as the module has been imported, which may be now, and leaves it at the end."""
    with contextlib.ExitStack() as undo:

        @contextlib.contextmanager
        def afterwards() -> Iterator[None]:
            yield
            undo.enter_context(change())

        undo.enter_context(change() if name in sys.modules else imported_inside(name, afterwards))
        yield


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes of a module or class for a while."""
    from unittest import mock

    with mock.patch.multiple(owner, create=True, **attributes):
        yield
