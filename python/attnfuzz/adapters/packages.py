"""Reaches the kernels inside a serving engine's package without starting the engine."""

import importlib.metadata
import importlib.util
import sys


def skip_init(*names: str) -> None:
    """Makes each package importable without running its `__init__.py`, which takes seconds and many dependencies."""
    for name in (name for name in names if name not in sys.modules):
        spec = importlib.util.find_spec(name)
        if spec is None:
            raise ModuleNotFoundError(name=name)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
        else:
            vars(module)["__version__"] = importlib.metadata.version(name)
