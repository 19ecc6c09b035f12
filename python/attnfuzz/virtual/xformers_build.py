"""Lets xformers run its Triton operator without its extension, which is built for one CUDA and holds no PTX."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from attnfuzz.imports import once_imported
from attnfuzz.virtual.hooks import Hooks, hooking
from attnfuzz.virtual.runtime import Runtime

_KNOWN = ("0.0.35",)
_CHECKS = "xformers.ops.fmha.common"


def installed(runtime: Runtime) -> contextlib.AbstractContextManager[None]:
    @contextlib.contextmanager
    def built_with_cuda() -> Iterator[None]:
        with Hooks() as hooks:
            with hooking(runtime, "xformers", *_KNOWN):
                hooks.replace(sys.modules[_CHECKS], _built_with_cuda=True)
            yield

    return once_imported(_CHECKS, built_with_cuda)
