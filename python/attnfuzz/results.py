"""Gives a function's results their names, once, as they come back."""

from __future__ import annotations

from typing import Any

Results = dict[str, Any]
GRADIENTS = ("dq", "dk", "dv")
_SEQUENCES = [("out",), ("out", "lse"), ("out", *GRADIENTS), ("out", "lse", *GRADIENTS)]


class UnclearResults(Exception):
    """What a function returned is none of the forms that `docs/functions.md` lists."""


def named(returned: Any) -> Results:
    if not isinstance(returned, (tuple, list)):
        return {"out": returned}
    for names in _SEQUENCES:
        if len(names) == len(returned):
            return dict(zip(names, returned))
    raise UnclearResults(f"it returned a sequence of {len(returned)}, not an array")
