"""The versions of the libraries that a back end uses, for reports and reproducers."""

from __future__ import annotations

import inspect
import sys

from attnfuzz.declare import Route


def _version(name: str) -> str | None:
    # MLX keeps its version one level down.
    for module in (sys.modules.get(f"{name}.core") if name == "mlx" else None, sys.modules.get(name)):
        if isinstance(version := getattr(module, "__version__", None), str):
            return str(version)
    return None


def versions(routes: list[Route]) -> dict[str, str]:
    """Of Python, of each library that the functions' modules import, and of Triton if it compiles for them."""
    names = {route.arrays for route in routes} | {"triton" for route in routes if route.device == "cuda"}
    for route in routes:
        for value in getattr(inspect.unwrap(route.function), "__globals__", {}).values():
            origin = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
            names.add(str(origin).partition(".")[0])
    found = {name: _version(name) for name in sorted(names - set(sys.stdlib_module_names) - {"attnfuzz"})}
    found |= {name: version for route in routes for name, version in route.versions.items()}
    return {"python": sys.version.split()[0]} | {name: version for name, version in found.items() if version}
