"""`attnfuzz.compare`: two back ends on the same cases, or two watched runs of a model."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from attnfuzz import command
from attnfuzz.declare import Unavailable
from attnfuzz.testing import name_of, routes_with, split_keywords
from attnfuzz.watching.calls import Calls


def compare(old: Any, new: Any, **keywords: Any) -> dict[str, Any]:
    """Asserts that `new` is as accurate as `old`, and returns the figures. Its `text` is what the command prints.

    Each is a function, which runs in this process, or the name of a back end. The keywords are the flags of
    `attnfuzz compare`, and the options of `attnfuzz.backend`, which apply to both functions.

    Given what two `attnfuzz.watch` blocks have seen, it asserts that those runs agree within rounding. The
    AssertionError names the first layer where they part.
    """
    __tracebackhide__ = True
    if isinstance(old, Calls) and isinstance(new, Calls):
        done = command.run("compare-runs", *command.flags(**keywords), "--", old.folder, new.folder)
    elif isinstance(old, Calls) or isinstance(new, Calls):
        raise TypeError("a watched run can be compared only with another one")
    else:
        done = _compare_backends({"old": old, "new": new}, keywords)
    record = command.answer(done)
    if done.returncode:
        raise AssertionError(record["text"])
    if record.get("stopped"):
        warnings.warn(record["text"], stacklevel=2)
    return record


def _compare_backends(sides: dict[str, Any], keywords: dict[str, Any]) -> command.Finished:
    functions = {label: side for label, side in sides.items() if not isinstance(side, str)}
    flags, options = split_keywords("compare", keywords)
    if options and not functions:
        raise TypeError(f"`{next(iter(options))}` is no flag of `attnfuzz compare`")
    are_namesakes = len({name_of(function) for function in functions.values()}) < len(functions)
    names = sides | {label: f"caller:{label if are_namesakes else name_of(it)}" for label, it in functions.items()}
    arguments = ["compare", "--json", *command.flags(**{"python": sys.executable} | flags), "--", *names.values()]
    if not functions:
        return command.run(*arguments)
    try:
        routes = {label: routes_with(function, options) for label, function in functions.items()}
        labelled = {f"{label} {name}": route for label, own in routes.items() for name, route in own.items()}
        return command.run_serving(labelled, *arguments)
    except Unavailable as error:
        raise ValueError(f"cannot compare them: {error}") from None
