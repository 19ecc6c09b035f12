"""Makes the CuTe DSL, in which FlashAttention 4 is written, launch on the virtual GPU.

`vgpu/runtime/src/cute.rs` takes the place of its runtime library.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from attnfuzz.declare import Unsupported
from attnfuzz.imports import imported_inside
from attnfuzz.virtual.dlpack import passed, taking_tensors
from attnfuzz.virtual.hooks import Hooks, hooking
from attnfuzz.virtual.runtime import Runtime

_KNOWN = ("4.9",)


def _offering_ptx(runtime: Runtime, compile_: Callable[..., Any]) -> Callable[..., Any]:
    def compiled(*arguments: Any, **options: Any) -> Callable[..., Any]:
        if runtime.capability == (9, 0):
            raise Unsupported("the virtual GPU lacks the tensor maps of CuTe's sm_90 kernels; use sm_80 or sm_120")
        function = compile_(*arguments, **options)
        kept, call = function.__ptx__, taking_tensors(runtime, function)
        unloaded = [(kept if "\n" in kept else Path(kept).read_text()).encode()]

        def load_and_call(*arguments: Any, **keywords: Any) -> Any:
            if unloaded:
                runtime.offer(unloaded[0])
            result = call(*arguments, **keywords)
            unloaded.clear()
            return result

        return load_and_call

    return compiled


@contextlib.contextmanager
def installed(runtime: Runtime) -> Iterator[None]:
    @contextlib.contextmanager
    def importing() -> Iterator[None]:
        hooks.set_variables(
            CUTE_DSL_ARCH=runtime.arch + "a" * (runtime.capability >= (9, 0)),
            CUTE_DSL_LIBS=runtime.library_path,
            CUTE_DSL_KEEP="ptx",
            CUTE_DSL_DUMP_DIR=hooks.enter_context(tempfile.TemporaryDirectory(prefix="attnfuzz-cute-")),
            # What these caches hold has no PTX.
            CUTE_DSL_DISABLE_FILE_CACHING="1",
            FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
        )
        yield
        with hooking(runtime, "nvidia-cutlass-dsl", *_KNOWN):
            from cutlass import cute

            convert = cute.runtime.from_dlpack
            hooks.replace(cute, compile=_offering_ptx(runtime, cute.compile))
            # A CPU tensor would be compiled for as generic memory.
            hooks.replace(cute.runtime, from_dlpack=lambda x, *a, **k: convert(passed(runtime, x), *a, **k))

    with Hooks() as hooks, imported_inside("cutlass", importing):
        yield
