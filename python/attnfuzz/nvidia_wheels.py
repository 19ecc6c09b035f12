"""Prints the folders that hold NVIDIA's wheels, where the binary looks for NVRTC."""

from importlib.util import find_spec


def main() -> None:
    spec = find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or ():
        print(folder)
