"""Names the code under test, so that a run is neither resumed nor merged across a change to it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import site
import sys
import sysconfig
from pathlib import Path

# A larger file is known by its size and date.
_LARGEST_READ = 16 << 20


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = (*sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages())
    return tuple(folder + os.sep for folder in (*folders, os.path.dirname(__file__)))


def is_installed(path: str) -> bool:
    """Whether a file is a library's, Python's or ours, and so not the user's own."""
    return path.startswith(_installed_folders())


def _module_files() -> dict[str, str]:
    """Each module's name, by its file."""
    # `__dict__` does not wake a module that imports its parts on demand.
    paths = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {os.path.abspath(path): name for name, path in paths.items() if isinstance(path, str)}


def _is_imported(path: str, name: str) -> bool:
    """Whether the module was found by its name. A compiler's are loaded from a path instead."""
    stem = os.sep + name.replace(".", os.sep)
    return path.endswith((f"{stem}.py", f"{stem}{os.sep}__init__.py"))


def _native_libraries() -> set[str]:
    mapped = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return {line[line.index("/") :] for line in mapped if "/" in line and ".so" in line}


class Fingerprint:
    """Made once the back end has loaded. What a compiler generates later has other names on every run."""

    def __init__(self) -> None:
        self.loaded = set(_module_files()) | _native_libraries()

    def digests(self) -> dict[str, str]:
        """`own` is of the user's sources, and is the same on every machine. `installed` is of all else."""
        imported_late = {path for path, name in _module_files().items() if _is_imported(path, name)}
        sources, stamps = [], []
        for path in self.loaded | imported_late:
            with contextlib.suppress(OSError):
                status = os.stat(path)
                if path.endswith(".py") and status.st_size <= _LARGEST_READ and not is_installed(path):
                    sources.append(hashlib.sha256(Path(path).read_bytes()).hexdigest())
                elif path in self.loaded:
                    stamps.append(f"{path} {status.st_size} {status.st_mtime_ns}")
        return {"own": _digest(sources), "installed": _digest(stamps)}


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(sorted(parts)))).hexdigest()[:16]
