"""Makes small changes to vLLM's unified attention, and gives attnfuzz and a fixed grid the same time on each."""

import ast
import copy
import importlib.metadata
import random
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from harness import SCRATCH, Row, run

SECONDS = 40
FILES = ["triton_unified_attention.py", "triton_attention_helpers.py"]
FLIPPED = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}


class Change(NamedTuple):
    file: str
    old: ast.expr
    new: ast.expr


def source(file: str) -> str:
    return Path(str(importlib.metadata.distribution("vllm").locate_file(f"vllm/v1/attention/ops/{file}"))).read_text()


def replacements(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.Compare(left, [operator], [right]) if type(operator) in FLIPPED:
            yield ast.Compare(left, [FLIPPED[type(operator)]()], [right])
        case ast.BinOp(left, ast.Add() | ast.Sub(), ast.Constant(1)):
            yield left
        case ast.BinOp(left, ast.BitAnd(), right):
            yield from (left, right)
        case ast.Call(keywords=keywords) if any(keyword.arg == "mask" for keyword in keywords):
            unmasked = copy.copy(node)
            unmasked.keywords = [keyword for keyword in keywords if keyword.arg not in ("mask", "other")]
            yield unmasked


def changed_folder(change: Change | None) -> str:
    folder = tempfile.mkdtemp(dir=SCRATCH.name)
    for file in FILES:
        lines = source(file).splitlines(keepends=True)
        if change is not None and change.file == file:
            first, last = change.old.lineno - 1, change.old.end_lineno - 1
            before, after = (
                lines[first].encode()[: change.old.col_offset],
                lines[last].encode()[change.old.end_col_offset :],
            )
            lines[first : last + 1] = [f"{before.decode()}({ast.unparse(change.new)}){after.decode()}"]
        Path(folder, file).write_text("".join(lines))
    return folder


def fuzzed(folder: str, seconds: int = SECONDS) -> dict:
    flags = ["--device", "virtual", "--fail-fast", "--time", f"{seconds}s", "--shrink-time", "1ms", "--jobs", 1]
    return run("benches/unified_subjects.py:unified", *flags, CHANGED=folder, OMP_NUM_THREADS=1)[1]


def by_grid(folder: str) -> str:
    verdict, flags = Path(folder, "verdict"), ["--device", "virtual", "--cases", 1, "--timeout", "10m"]
    run("benches/unified_subjects.py:grid", *flags, CHANGED=folder, VERDICT=verdict, SECONDS=SECONDS, OMP_NUM_THREADS=1)
    return verdict.read_text()


def side_by_side(change: Change | None) -> tuple[dict, str]:
    """Each has its own copy of the files, and so compiles for itself."""
    with ThreadPoolExecutor() as pool:
        ours, theirs = pool.submit(fuzzed, changed_folder(change)), pool.submit(by_grid, changed_folder(change))
        return ours.result(), theirs.result()


def kernel_changes(every: int) -> Iterator[Row]:
    yield "line", "change", "attnfuzz", "grid"
    record, alarm = side_by_side(None)
    assert not record["findings"] and not alarm, "the unchanged kernel fails"
    # A change to code that these routes never compile would show to neither side.
    lines = {Path(file).name: set(it["executed"]) for file, it in record["backends"][0]["explored"]["lines"].items()}
    nodes = ((file, node) for file in FILES for node in ast.walk(ast.parse(source(file))))
    changes = [
        Change(file, node, new) for file, node in nodes for new in replacements(node) if node.lineno in lines[file]
    ]
    random.Random(0).shuffle(changes)
    caught = []
    for change in changes[::every]:
        record, theirs = side_by_side(change)
        caught.append([record["search_seconds"] if record["findings"] else None, float(theirs) if theirs else None])
        text = f"`{ast.unparse(change.old)}` to `{ast.unparse(change.new)}`"
        times = ("missed" if seconds is None else f"{seconds:.0f} s" for seconds in caught[-1])
        yield f"{change.file}:{change.old.lineno}", text, *times
    totals = (f"{sum(pair[side] is not None for pair in caught)} caught" for side in (0, 1))
    yield "", f"{len(caught)} of {len(changes)} changes, {SECONDS} s each", *totals
