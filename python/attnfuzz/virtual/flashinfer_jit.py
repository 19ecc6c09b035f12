"""Makes FlashInfer compile its modules to PTX, and call them with the virtual GPU's addresses."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from attnfuzz.declare import Unavailable, Unsupported
from attnfuzz.imports import imported_inside
from attnfuzz.virtual.dlpack import passed, taking_tensors
from attnfuzz.virtual.hooks import Hooks, hooking
from attnfuzz.virtual.runtime import Runtime

_KNOWN = ("0.7",)
_COMPILER = "pip install ninja 'cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.2.*'"


def _toolkit() -> Path:
    wheels = importlib.util.find_spec("nvidia")
    homes = [Path(folder, "cu13") for folder in (wheels and wheels.submodule_search_locations) or ()]
    homes += [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    homes += [Path(nvcc).parents[1] for nvcc in [shutil.which("nvcc")] if nvcc]
    home = next((home for home in homes if (home / "bin/nvcc").exists()), None)
    if home is None:
        raise Unavailable(f"FlashInfer compiles its kernels with nvcc, which is not installed: {_COMPILER}")
    return home


class _Module:
    def __init__(self, runtime: Runtime, module: Any) -> None:
        self._runtime, self._module = runtime, module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._module, name)
        if "plan" not in name and "workspace_size" not in name:
            return taking_tensors(self._runtime, function)

        def plan(*arguments: Any) -> Any:
            # Its workspaces come first. The rest is computed on the host, and an operator's result passes for CUDA's.
            workspaces = 2 if "plan" in name else 1
            return function(*(passed(self._runtime, it, at >= workspaces) for at, it in enumerate(arguments)))

        return plan


def _for_ptx(write_build_file: Callable[..., str]) -> Callable[..., str]:
    """PTX in place of machine code, and CUDA's functions left to whoever has them when the module is loaded."""

    def written(*arguments: Any, **keywords: Any) -> str:
        text = write_build_file(*arguments, **keywords).replace(",code=sm_", ",code=compute_")
        return text.replace("-lcudart", "").replace("-lcuda", "")

    return written


def _skipping_failures(build: Callable[..., None]) -> Callable[..., None]:
    """A module that does not compile says more about this machine's compilers than about a kernel."""

    def built(*arguments: Any, **keywords: Any) -> None:
        try:
            build(*arguments, **keywords)
        except RuntimeError as error:
            first = next((line for line in str(error).splitlines() if "error" in line or "fatal" in line), error)
            raise Unsupported(f"a module of FlashInfer's does not compile: {first}") from error

    return built


@contextlib.contextmanager
def installed(runtime: Runtime) -> Iterator[None]:
    @contextlib.contextmanager
    def importing() -> Iterator[None]:
        path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
        if not shutil.which("ninja", path=path):
            raise Unavailable(f"FlashInfer builds its kernels with ninja, which is not installed: {_COMPILER}")
        hooks.set_variables(
            CUDA_HOME=str(_toolkit()),
            PATH=path,
            FLASHINFER_CUDA_ARCH_LIST="{}.{}".format(*runtime.capability),
            # The modules hold PTX, so they stay apart from the user's.
            FLASHINFER_WORKSPACE_BASE=os.path.join(runtime.cache, "flashinfer"),
            FLASHINFER_NO_DOWNLOAD="1",
        )
        yield
        with hooking(runtime, "flashinfer-python", *_KNOWN):
            import tvm_ffi
            from flashinfer.jit import core

            load = tvm_ffi.load_module
            hooks.replace(core, generate_ninja_build_for_op=_for_ptx(core.generate_ninja_build_for_op))
            hooks.replace(core, run_ninja=_skipping_failures(core.run_ninja))
            hooks.replace(tvm_ffi, load_module=lambda *a, **k: _Module(runtime, load(*a, **k)))
            # Modules that were built ahead of time hold only machine code.
            hooks.replace(core.JitSpecNvcc, is_aot=False, aot_artifacts=())

    with Hooks() as hooks, imported_inside("flashinfer", importing):
        yield
