"""Prints which of the modules named as arguments are installed, without importing any."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec


def is_there(name: str) -> bool:
    if name.startswith("$"):
        return bool(os.environ.get(name[1:]))
    # Several libraries may share a package's name, and asking for a submodule in the usual way imports that package.
    top, _, submodule = name.partition(".")
    spec = find_spec(top)
    if spec is not None and submodule:
        spec = PathFinder.find_spec(submodule, list(spec.submodule_search_locations or ()))
    return spec is not None


def main() -> None:
    print(*filter(is_there, sys.argv[1:]), sep="\n")
