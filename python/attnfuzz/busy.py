"""Tells the binary when time is going to a compiler, so that it is not taken for a hang."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from attnfuzz.wire import Wire

COMPILERS = (
    "torch._dynamo.convert_frame",
    "torch._inductor.compile_fx",
    "torch._inductor.async_compile",
    "torch.utils.cpp_extension",
    "jax._src.compiler",
    "triton.compiler",
    "triton.runtime.build",
    "numba.core.compiler",
    "flashinfer.jit",
    "cutlass.base_dsl.compiler",
)


def is_inside(modules: tuple[str, ...], frame: FrameType | None) -> bool:
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(modules):
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def reporting_when(is_busy: Callable[[FrameType | None], bool], wire: Wire) -> Iterator[None]:
    """Meanwhile, `is_busy` is asked ten times a second about the frame that each thread has reached.

    On a GPU, autograd runs a backward pass, and so compiles it, on a thread of its own.
    """
    done = threading.Event()

    def watch() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(0.1):
                if any(map(is_busy, sys._current_frames().values())):
                    wire.send("busy")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
