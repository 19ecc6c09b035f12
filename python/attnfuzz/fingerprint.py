"""Names the code under test, so that a run is neither resumed nor merged across a change to it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import site
import sys
import sysconfig
from pathlib import Path

# A larger file is known by its size and date.
_LARGEST_READ = 16 << 20


def _module_files() -> set[str]:
    # `vars` does not wake a module that imports its parts on demand.
    paths = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {os.path.abspath(path) for path in paths if isinstance(path, str)}


def _native_libraries() -> set[str]:
    mapped = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return {line[line.index("/") :] for line in mapped if "/" in line and ".so" in line}


class Fingerprint:
    """Made once the back end has loaded. What a compiler generates later has other names on every run."""

    def __init__(self, file: str | None) -> None:
        self.loaded = _module_files() | _native_libraries()
        self.folder = file and os.path.dirname(os.path.realpath(file)) + os.sep

    def digests(self) -> dict[str, str]:
        """`own` is of the user's sources, and is the same on every machine. `installed` is of all else."""
        imported_late = {path for path in _module_files() if self.folder and path.startswith(self.folder)}
        installed = (*sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages())
        installed = tuple(folder + os.sep for folder in (*installed, os.path.dirname(__file__)))
        sources, stamps = [], []
        for path in self.loaded | imported_late:
            with contextlib.suppress(OSError):
                status = os.stat(path)
                if path.endswith(".py") and status.st_size <= _LARGEST_READ and not path.startswith(installed):
                    sources.append(hashlib.sha256(Path(path).read_bytes()).hexdigest())
                elif path in self.loaded:
                    stamps.append(f"{path} {status.st_size} {status.st_mtime_ns}")
        return {"own": _digest(sources), "installed": _digest(stamps)}


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(sorted(parts)))).hexdigest()[:16]
