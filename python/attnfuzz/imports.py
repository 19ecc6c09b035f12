"""Runs code when a library is imported, so that a worker pays for no library that its function does not use."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    """A finder that finds what the others would, and calls back once the module has run."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self.name = name
        self.callback = callback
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

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                self.callback()

            spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec


@contextlib.contextmanager
def once_imported(name: str, change: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Enters `change()` as soon as the module has been imported, which may be now, and leaves it at the end."""
    with contextlib.ExitStack() as undo:
        if name in sys.modules:
            undo.enter_context(change())
        else:
            watcher: Any = _Watcher(name, lambda: undo.enter_context(change()))
            sys.meta_path.insert(0, watcher)
            undo.callback(sys.meta_path.remove, watcher)
        yield


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes of a module or class for a while."""
    from unittest import mock

    with mock.patch.multiple(owner, create=True, **attributes):
        yield
