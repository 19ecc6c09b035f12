"""Tells the binary when time is going to a compiler, so that it is not taken for a hang."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from attnfuzz.wire import Wire

# Modules. An adapter adds its own if a native library compiles inside its calls.
COMPILERS = [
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
]


def is_inside(modules: list[str]) -> bool:
    """Whether any thread is. On a GPU, autograd runs a backward pass, and so compiles it, on a thread of its own."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if str(frame.f_globals.get("__name__")).startswith(tuple(modules)):
                return True
            frame = frame.f_back
    return False


@contextlib.contextmanager
def reporting_when(is_busy: Callable[[float], bool], wire: Wire) -> Iterator[None]:
    """Meanwhile, `is_busy` is asked ten times a second, and told the seconds since it was last asked."""
    done = threading.Event()

    def watch() -> None:
        asked = time.monotonic()
        with contextlib.suppress(OSError):
            while not done.wait(0.1):
                before, asked = asked, time.monotonic()
                if is_busy(asked - before):
                    wire.send("busy")

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
