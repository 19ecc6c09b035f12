"""Keeps a copy of a worker that has loaded its back end but not called it. Later workers are forked from that copy.

A crash then costs milliseconds, and not the import of PyTorch. `src/backend/process.rs` is the other end.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import sys
import time
import warnings
from collections.abc import Callable, Iterable

from attnfuzz.wire import Wire

_NUMBER = struct.Struct("<i")
_HARMLESS_DEVICES = ("/dev/null", "/dev/urandom", "/dev/shm/")


def connections() -> set[str]:
    """The open sockets, pipes and devices. A fork would share them, so it would not be a fresh process."""
    names = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            names.add(os.readlink(f"/proc/self/fd/{number}"))
    return {it for it in names if it.startswith(("socket:", "pipe:", "/dev/")) and not it.startswith(_HARMLESS_DEVICES)}


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _has_other_threads() -> bool:
    """A thread that has just been joined stays listed for a moment."""
    for _ in range(10):
        if len(os.listdir("/proc/self/task")) == 1:
            return False
        time.sleep(0.001)
    return True


def _fork() -> int:
    # Libraries warn of their threads, which are counted here.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def _keeps_a_random_generator(function: Callable[..., object]) -> bool:
    """Every fork would draw the same numbers from it, so a failure that comes at random would look steady."""
    kinds = (type(value) for value in getattr(function, "__globals__", {}).values())
    return any(kind.__name__ in ("Generator", "RandomState", "Random") for kind in kinds)


def _reseed() -> None:
    """As Python does for its own `random` in a fork."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def leave(wire: Wire, connections_at_start: set[str], functions: Iterable[Callable[..., object]]) -> Wire:
    """Leaves a template if that is safe. It returns in this process and in each later worker, with that one's wire."""
    if connections() - connections_at_start or _has_children() or any(map(_keeps_a_random_generator, functions)):
        return wire
    wire.send("cancopy")
    control = wire.receive_socket()
    sys.stdout.flush()
    template = _fork()
    if template == 0:
        wire.close()
        return _make_workers(control)
    control.close()
    # A fork has none of our threads, such as CUDA's or OpenMP's. Count them only now, as OpenBLAS ends its own.
    if _has_other_threads():
        os.kill(template, signal.SIGKILL)
        os.waitpid(template, 0)
    else:
        # The first worker's group is killed with it.
        os.setpgid(template, template)
    return wire


def _make_workers(control: socket.socket) -> Wire:
    """Returns only in a new worker. The template itself ends when the binary hangs up."""
    with contextlib.suppress(Exception):
        while True:
            message, (connection, log), _, _ = socket.recv_fds(control, _NUMBER.size, 2)
            [group] = _NUMBER.unpack(message)
            worker = _fork()
            # Both do it, so that the worker is never outside the group that ends with the run.
            os.setpgid(worker, group)
            if worker == 0:
                control.close()
                os.dup2(log, 1)
                os.dup2(log, 2)
                os.close(log)
                os.set_inheritable(connection, False)
                _reseed()
                return Wire(socket.socket(fileno=connection))
            os.close(connection)
            os.close(log)
            control.sendall(_NUMBER.pack(worker))
            control.sendall(_NUMBER.pack(os.waitpid(worker, 0)[1]))
    os._exit(0)
