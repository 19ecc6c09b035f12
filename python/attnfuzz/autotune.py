"""Lets the case choose among a Triton kernel's `@triton.autotune` configurations.

Timing would pick one, and another GPU would pick another. So the fuzzer goes through them all, on any device.
"""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections.abc import Iterator
from typing import Any

from attnfuzz.declare import Unsupported
from attnfuzz.imports import once_imported, replaced


def is_interpreted() -> bool:
    """Whether Triton kernels run in Triton's own interpreter, and are not compiled."""
    return "triton" in sys.modules and os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _describe(tuner: Any, config: Any) -> str:
    settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return f"{tuner.base_fn.__name__}({', '.join(f'{name}={value}' for name, value in settings.items())})"


class Tuning:
    def __init__(self) -> None:
        self.choice = 0
        # The configurations that the current call has used.
        self.used: list[str] = []
        # Those that it was offered, and whether each was tried.
        self.offered: dict[str, bool] = {}

    def begin_call(self, choice: int) -> None:
        self.choice = choice
        self.used = []
        self.offered = {}

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return once_imported("triton", self._choosing)

    @contextlib.contextmanager
    def _choosing(self) -> Iterator[None]:
        from triton.runtime.autotuner import Autotuner

        run = Autotuner.run
        with replaced(Autotuner, run=lambda tuner, *args, **kwargs: self._run(run, tuner, args, kwargs)):
            yield

    def _run(self, run: Any, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from triton.compiler.errors import CompileTimeAssertionFailure
        from triton.runtime.errors import OutOfResources

        if len(tuner.configs) == 1:
            return run(tuner, *args, **kwargs)
        # With one configuration, Triton launches it without timing anything.
        single = copy.copy(tuner)
        single.nargs = dict(zip(tuner.arg_names, args))
        configs = list(single.prune_configs(kwargs))
        for config in configs:
            self.offered.setdefault(_describe(tuner, config), False)
        first = self.choice % len(configs)
        for config in configs[first:] + configs[:first]:
            name = _describe(tuner, config)
            single.configs = [config]
            tuner.best_config = config
            if name not in self.used:
                self.used.append(name)
            try:
                result = run(single, *args, **kwargs)
            except (OutOfResources, CompileTimeAssertionFailure):
                # Triton's own search passes over these too.
                self.used.remove(name)
                continue
            self.offered[name] = True
            return result
        raise Unsupported(f"no autotune configuration of {tuner.base_fn.__name__} fits this case and GPU")
