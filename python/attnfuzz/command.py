"""Runs the attnfuzz command for the Python API, and serves it this process's functions."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sysconfig
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnfuzz.declare import Route
from attnfuzz.server import Server
from attnfuzz.wire import Wire

Finished = subprocess.CompletedProcess[str]


def binary() -> str:
    checkout = Path(__file__).resolve().parents[2] / "target"
    folders = [
        sysconfig.get_path("scripts"),
        str(checkout / "release"),
        os.environ.get("PATH", ""),
        str(checkout / "debug"),
    ]
    found = shutil.which(os.environ.get("ATTNFUZZ_BIN") or "attnfuzz", path=os.pathsep.join(folders))
    if found is None:
        raise FileNotFoundError("the attnfuzz command was not found; install it, or give its path in ATTNFUZZ_BIN")
    return os.path.abspath(found)


def run(*arguments: str, folder: str | None = None) -> Finished:
    return subprocess.run([binary(), *arguments], cwd=folder, capture_output=True, text=True, check=False)


def keywords_of(command: str) -> set[str]:
    """A command's flags, with their aliases, as keywords."""
    described = re.findall(r"^ +(?:-\w, )?--[\w-]+|\[alias(?:es)?: [^]]+", run(command, "--help").stdout, re.MULTILINE)
    return {name.replace("-", "_") for name in re.findall(r"--([\w-]+)", " ".join(described))}


def flags(**values: Any) -> list[str]:
    """True is a switch, and False and None are left out. A keyword of Python's own ends in an underscore."""

    def written(value: Any) -> str:
        if isinstance(value, range):
            return f"{value.start}-{value.stop - 1}/{value.step}"
        return ",".join(map(written, value)) if isinstance(value, (list, tuple, set)) else str(value)

    named = {f"--{name.rstrip('_').replace('_', '-')}": value for name, value in values.items()}
    given = {flag: value for flag, value in named.items() if value is not None and value is not False}
    return [flag if value is True else f"{flag}={written(value)}" for flag, value in given.items()]


def answer(done: Finished) -> dict[str, Any]:
    """What the command printed. If it could not do its work, that is a ValueError."""
    __tracebackhide__ = True
    if done.returncode not in (0, 1) or not done.stdout:
        errors = done.stderr
        problems = errors[errors.find("error: ") :].removeprefix("error: ").strip() if "error: " in errors else errors
        raise ValueError(problems or f"attnfuzz ended with status {done.returncode}")
    record: dict[str, Any] = json.loads(done.stdout)
    return record


def run_serving(routes: Mapping[str, Route], *arguments: str) -> Finished:
    """Runs a command that has this process for the back end `caller:NAME`."""
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen([binary(), *arguments], stdin=theirs.fileno(), stdout=output, stderr=errors) as process:
            theirs.close()
            try:
                _serve_routes(dict(routes), Wire(ours), process)
            finally:
                # The binary must not wait for an answer that will never come.
                ours.shutdown(socket.SHUT_RDWR)
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(arguments, process.returncode, output.read(), errors.read())


def _serve_routes(routes: dict[str, Route], wire: Wire, process: subprocess.Popen[bytes]) -> None:
    """With the virtual GPU standing in meanwhile, if they need a GPU and the binary chooses that one."""
    # If the binary has gone, its own output says why.
    with contextlib.ExitStack() as stand_ins, contextlib.suppress(BrokenPipeError, ConnectionResetError):
        gpu = None
        if any(each.needs_gpu for each in routes.values()):
            from attnfuzz import virtual

            if settings := virtual.ask_for_settings(wire):
                gpu = stand_ins.enter_context(virtual.standing_in(virtual.Runtime(settings, for_extensions=False)))
        _serve(Server(wire, routes, None, gpu), process)


def _serve(server: Server, process: subprocess.Popen[bytes]) -> None:
    """Serves until the binary ends. If it gives up on a call that hangs, that call is interrupted."""
    given_up = threading.Event()
    can_interrupt = threading.current_thread() is threading.main_thread()

    def interrupt_if_stuck() -> None:
        process.wait()
        if server.calling and can_interrupt:
            given_up.set()
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    threading.Thread(target=interrupt_if_stuck, daemon=True).start()
    try:
        server.serve()
    except (BrokenPipeError, ConnectionResetError):
        pass
    except BaseException:
        server.calling = False
        if not given_up.is_set():
            process.kill()
            raise
