"""The process that the binary starts for a Python back end. It loads the function and serves it."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import importlib.util
import os
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from attnfuzz import busy, template
from attnfuzz.arrays import import_for
from attnfuzz.autotune import Tuning
from attnfuzz.declare import NoHardware, Route, Unavailable, routes_of
from attnfuzz.server import Server
from attnfuzz.wire import Wire

# What a `Server` needs beside its wire.
Loaded = tuple[dict[str, Route], Any, Any]


def _load_file(path: str, name: str) -> Any:
    file = Path(path).resolve()
    # As `python FILE` would, so that it can import its neighbours.
    sys.path.insert(1, str(file.parent))
    module_name = "attnfuzz_target" if file.stem in sys.modules or "." in file.stem else file.stem
    spec = importlib.util.spec_from_file_location(module_name, file)
    if spec is None or spec.loader is None:
        raise Unavailable(f"{path} is not a Python file")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module_name]
        raise Unavailable(f"{path} has no function `{name}`; it defines {', '.join(own) or 'none'}")
    return getattr(module, name)


def _load_adapter(target: str, install: str) -> Any:
    module, name = target.split(":")
    try:
        return getattr(importlib.import_module(f"attnfuzz.adapters.{module}"), name)
    except Unavailable:
        raise
    except ModuleNotFoundError as error:
        raise Unavailable(f"`{error.name}` is not installed: {install}") from error
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise Unavailable(f"its library does not load ({type(error).__name__}: {reason}): {install}") from error


def _explain(error: BaseException, path: str) -> str:
    if isinstance(error, Unavailable):
        return str(error)
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(Path(path).resolve())
    ]
    place = f" at line {frames[-1].lineno}" if frames else ""
    hint = (
        f"\nInstall it for {sys.executable}, or name another interpreter with --python"
        if isinstance(error, ImportError)
        else ""
    )
    return f"importing {path} failed{place}: {type(error).__name__}: {error}{hint}"


def _load_or_restart(path: str, name: str, wire: Wire, environment: dict[str, str]) -> dict[str, Route]:
    """Only a loaded file can say that it needs a GPU. The virtual one must precede PyTorch, so we start anew."""

    def restart_if_virtual() -> None:
        from attnfuzz.virtual import ask_for_settings

        if ask_for_settings(wire) is not None:
            os.dup2(wire.fileno(), 0)
            os.execve(sys.executable, [*sys.orig_argv[:-3], "gpu-file", path, name], environment)

    folder = os.getcwd()
    try:
        routes = routes_of(_load_file(path, name))
    except (Exception, SystemExit) as error:
        os.chdir(folder)
        # It may have failed for want of a GPU.
        if "torch" in sys.modules and not isinstance(error, (Unavailable, ModuleNotFoundError, SyntaxError)):
            restart_if_virtual()
        raise
    if any(route.needs_gpu for route in routes.values()):
        os.chdir(folder)
        restart_if_virtual()
    return routes


def _load(wire: Wire, kind: str, where: str, detail: str, stand_ins: contextlib.ExitStack) -> Loaded:
    """`kind` is "file" or "adapter", with "gpu-" before it if it is known to need a GPU.

    A "gpu-native-adapter" calls CUDA without PyTorch.
    """
    gpu = None
    if kind.startswith("gpu-"):
        from attnfuzz import virtual

        if settings := virtual.ask_for_settings(wire):
            gpu = virtual.Runtime(settings, for_extensions=True)
            if kind != "gpu-native-adapter":
                stand_ins.enter_context(virtual.standing_in(gpu))
    if kind.endswith("adapter"):
        # An adapter tests the compiled kernel.
        os.environ.pop("TRITON_INTERPRET", None)
        return routes_of(_load_adapter(where, detail)), None, gpu
    # The file may change the current folder.
    origin = os.path.abspath(where), detail
    if kind == "file":
        return _load_or_restart(where, detail, wire, dict(os.environ)), origin, None
    # The file may launch a kernel as it loads.
    with Tuning().installed():
        routes = routes_of(_load_file(where, detail))
    return routes, origin, gpu


def main() -> None:
    wire = Wire(socket.socket(fileno=os.dup(0)))
    # A stray input() must not eat a request.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A finding quotes only the first lines, and other threads would come first.
    faulthandler.enable(all_threads=False)
    # Nothing that we import may report its use.
    os.environ.update(
        DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1"
    )
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    # Idle threads that spin would take the cores that the oracle needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    kind, where, detail = sys.argv[1:]
    del sys.argv[1:]
    # They last as long as the process.
    stand_ins = contextlib.ExitStack()
    connections = template.connections()
    try:
        with busy.reporting_when(lambda _: busy.is_inside(busy.COMPILERS), wire):
            # Loading makes many objects and next to no garbage, and each collection would walk them all.
            gc.disable()
            loaded = _load(wire, kind, where, detail, stand_ins)
            for route in loaded[0].values():
                import_for(route)
        gc.freeze()
        gc.enable()
        wire = template.leave(wire, connections, [route.function for route in loaded[0].values()])
        server = Server(wire, *loaded)
    except BaseException as error:  # noqa: BLE001 - a file may even call sys.exit as it loads
        wire.send({"absent" if isinstance(error, NoHardware) else "failed": _explain(error, where)})
        return
    server.serve()
