"""The block that watches a model, and what it has seen."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnfuzz import command
from attnfuzz.wire import Wire

_NONE_SEEN = (
    "no attention call was seen. attnfuzz watches transformers' attention functions, scaled_dot_product_attention, "
    "flex_attention and flash-attn. Run the model inside the `with` block; if it computes attention in another way, "
    "call attnfuzz.assert_attention there"
)


@dataclass(frozen=True)
class Call:
    """One attention call. A step is one pass through the model, so in generation the prompt is step 0."""

    step: int
    layer: int
    name: str
    # "right", "wrong", "inconclusive" or "not-judged"
    outcome: str
    # The rest is there for a wrong call that was diagnosed. `file` holds the first call that had its cause.
    cause: str | None = None
    detail: str | None = None
    file: Path | None = None
    command: str | None = None


class Calls:
    """What `attnfuzz.watch` has seen, once its block has ended. Printing it gives the table by layer and step."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="attnfuzz-watch-")
        self.folder = self._scratch.name
        self._record: dict[str, Any] | None = None

    @property
    def record(self) -> dict[str, Any]:
        if self._record is None:
            raise ValueError("the calls are judged once the `with` block has ended")
        return self._record

    def __len__(self) -> int:
        return len(self.record["watched"]["calls"])

    def __getitem__(self, number: int) -> Call:
        watched = self.record["watched"]
        call = watched["calls"][number]
        site = watched["sites"][call["site"]]
        place = (call["step"], site["layer"], site["name"], call["outcome"])
        if call["finding"] is None:
            return Call(*place)
        found = watched["findings"][call["finding"]]
        return Call(*place, found["cause"], found["detail"], Path(found["reproducer"]), found["commands"][0])

    def __iter__(self) -> Iterator[Call]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"{self._record['headline']}\n{self._record['table']}" if self._record else "<calls being watched>"

    @property
    def wrong(self) -> list[Call]:
        return [call for call in self if call.outcome == "wrong"]

    @property
    def first_wrong(self) -> Call | None:
        return next((call for call in self if call.outcome == "wrong"), None)

    @property
    def report(self) -> Path:
        return Path(self.record["watched"]["report"])

    def assert_right(self) -> None:
        """For a test. A wrong call raises AssertionError, and calls that could not be judged raise ValueError."""
        __tracebackhide__ = True
        if self.first_wrong:
            raise AssertionError(self.record["text"])
        if self.record["is_incomplete"]:
            raise ValueError(self.record["text"])


@contextlib.contextmanager
def _judging(calls: Calls, flags: list[str]) -> Iterator[Wire]:
    """The binary judges beside the model. When it falls behind, sending waits, so no calls pile up."""
    ours, theirs = socket.socketpair()
    arguments = [command.binary(), "watch", *flags, "--", calls.folder]
    # In a session of its own, so that after Ctrl-C it still reports on what it has seen.
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with ours, theirs, subprocess.Popen(arguments, stdin=theirs.fileno(), **options) as process:
        theirs.close()
        assert process.stdout is not None
        if not process.stdout.readline():
            refused = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
            command.answer(refused)
        try:
            yield Wire(ours)
        finally:
            ours.shutdown(socket.SHUT_RDWR)
            output, why = process.stdout.read(), "the attnfuzz command has stopped; its error is printed above"
            calls._record = command.answer(subprocess.CompletedProcess(arguments, process.wait(), output, why))


@contextlib.contextmanager
def watch(
    model: Any = None,
    *,
    steps: Container[int] | None = None,
    layers: Container[int] | None = None,
    precision: str = "default",
    empty_rows: str = "finite",
    keep: int = 1 << 30,
    reports: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Iterator[Calls]:
    """Judges every attention call that is made in the block, and prints the first wrong one with its cause.

    `model` is a PyTorch module. `steps` and `layers` choose some of the calls. `precision` and `empty_rows` are as for
    `attnfuzz check`. The first calls stay in temporary files for `attnfuzz.compare`, up to `keep` bytes. A wrong call
    raises nothing until `assert_right` is called; a block in which no call was judged raises ValueError.
    """
    from attnfuzz.watching import hf, kernels
    from attnfuzz.watching.recorder import Recorder

    calls = Calls()
    flags = command.flags(precision=precision, empty_rows=empty_rows, keep=int(keep), reports=reports)
    recorder = Recorder(model, steps, layers)
    try:
        with _judging(calls, flags) as wire, recorder.sending(wire), kernels.watched(recorder), hf.watched(recorder):
            yield calls
    finally:
        # Also if the model has raised: a wrong call may be why.
        if calls._record and recorder.seen and not quiet:
            print(f"attnfuzz: {calls.record['text']}", file=sys.stderr)
    if not recorder.seen:
        raise ValueError(_NONE_SEEN)
    if not any(call.outcome in ("right", "wrong") for call in calls):
        reasons = "; ".join(calls.record["watched"]["remarks"]) or "`steps` and `layers` chose none of them"
        raise ValueError(f"no attention call was judged: {reasons}")
