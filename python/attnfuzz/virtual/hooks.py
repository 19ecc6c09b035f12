"""Hooks reach into a library's private parts, which another version may have changed."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from attnfuzz.declare import Unavailable
from attnfuzz.virtual.runtime import Runtime


class Hooks(contextlib.ExitStack):
    def replace(self, owner: Any, **attributes: Any) -> None:
        """Each must be there already."""
        self.enter_context(mock.patch.multiple(owner, **attributes))

    def set_variables(self, **variables: str) -> None:
        self.enter_context(mock.patch.dict(os.environ, variables))


@contextlib.contextmanager
def hooking(runtime: Runtime, package: str, *known: str) -> Iterator[None]:
    """Around the code that puts hooks in place. `known` are the starts of the versions that they have worked for."""
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        version = "(of no known version)"
    advice = f"install {package} {known[-1]}, or use a real GPU"
    misfit = f"the virtual GPU's hooks do not fit {package} {version}; {advice}"
    if not f"{version}.".startswith(tuple(f"{each}." for each in known)):
        runtime.doubt = misfit
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise Unavailable(f"{misfit} ({error})") from error
