"""The virtual GPU in a Python process, with a file for each library that must take it for a real one.

Tensors stay in the CPU's memory and claim to be CUDA tensors. PyTorch's own operators work on them on the CPU, and
kernels that come as PTX run on the virtual GPU.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from attnfuzz.declare import Unavailable
from attnfuzz.imports import once_imported
from attnfuzz.virtual.runtime import Runtime
from attnfuzz.wire import Wire

__all__ = ["Runtime", "ask_for_settings", "standing_in"]


def ask_for_settings(wire: Wire) -> dict[str, Any] | None:
    """The virtual GPU's settings, or None if the binary wants a real GPU."""
    wire.send("whichgpu")
    answer = wire.receive()
    if answer is None:
        raise ConnectionResetError("the binary has found no GPU to use, and says why")
    settings: dict[str, Any] | None = answer[0]["gpu"]
    return settings


@contextlib.contextmanager
def standing_in(runtime: Runtime) -> Iterator[Runtime]:
    try:
        from attnfuzz.virtual import (
            cute_dsl,
            flashinfer_jit,
            inductor,
            torch_cuda,
            triton_driver,
            vllm_platform,
            xformers_build,
        )
    except ModuleNotFoundError as error:
        raise Unavailable(f"`{error.name}` is not installed: pip install torch") from error

    with (
        torch_cuda.installed(runtime) as disguise,
        inductor.installed(runtime, disguise),
        once_imported("triton", lambda: triton_driver.installed(runtime)),
        vllm_platform.installed(runtime.capability),
        cute_dsl.installed(runtime),
        flashinfer_jit.installed(runtime),
        xformers_build.installed(runtime),
    ):
        yield runtime
