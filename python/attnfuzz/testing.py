"""attnfuzz in a test suite: one assertion for an output, and one for a function."""

from __future__ import annotations

import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attnfuzz import command
from attnfuzz.caller_file import NotCopied, caller_file
from attnfuzz.capture import save
from attnfuzz.declare import Route, Unavailable, route, routes_of

_CORPUS = "corpus/found"
# Flags that are options of a function too. As options they also widen what its decorator allows.
_SIZES = ("dtypes", "head_dims", "q_lens", "kv_lens")
# The values of the flag --device. Any other is the device of a function's tensors.
_GPU_CHOICES = ("auto", "gpu", "virtual")


def _judged(record: dict[str, Any], heading: str, *footer: str) -> dict[str, Any]:
    """The record of a clean run. Findings fail the test."""
    __tracebackhide__ = True
    if record["findings"]:
        raise AssertionError("\n\n".join([heading, *map(_describe, record["findings"]), *footer]).strip())
    return record


def _describe(finding: dict[str, Any]) -> str:
    lines = [
        finding["detail"],
        f"  kind: {finding['kind']}; cause: {finding['cause'] or 'unknown'}",
        f"  case: {finding['case']}",
    ]
    lines += [f"  {finding['message']}"] if finding["message"] else []
    if realistic := finding["diagnosis"].get("realistic"):
        lines.append(f"  in a model: {realistic['case']}: {realistic['outcome']}")
    lines += [f"  {name}: {finding[name]}" for name in ("source", "configuration") if finding[name]]
    # A function that has no file has no command that works.
    commands = [line for line in finding["commands"] if "FILE.py:FUNCTION" not in line]
    lines += [f"  {verb}: {line}" for verb, line in zip(("replay", "export"), commands[::2])]
    lines += (
        [f"  saved as: {os.path.abspath(finding['reproducer'])}"] if len(commands) < len(finding["commands"]) else []
    )
    return "\n".join(lines)


def assert_attention(
    out: Any,
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    align: str | None = None,
    q_offset: Any = None,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    spans: Any = None,
    causal_per_sequence: Any = None,
    kv_indices: Any = None,
    cu_seqlens_q: Any = None,
    q_end: Any = None,
    cu_seqlens_k: Any = None,
    block_table: Any = None,
    kv_start: Any = None,
    kv_end: Any = None,
    softcap: float | None = None,
    mask: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    lse: Any = None,
    lse_base: str = "natural",
    lse_without_sinks: bool = False,
    d_out: Any = None,
    dq: Any = None,
    dk: Any = None,
    dv: Any = None,
    layout: str = "bhsd",
    out_layout: str | None = None,
    heads: int | None = None,
    dtype: str | None = None,
    precision: str = "default",
    empty_rows: str = "finite",
    empty_lse: str = "usual",
    msg: str = "",
) -> None:
    """Asserts that `out` is the attention of `q`, `k` and `v`, within what rounding can explain.

    The tensors may be PyTorch's, NumPy's or JAX's, on any device. The AssertionError names the cause. What
    cannot be judged raises ValueError. The keywords are those of `attnfuzz check`. `lse`, and
    the gradients that go with `d_out`, are judged too if they are given.
    """
    __tracebackhide__ = True
    tensors = {
        "out": out,
        "q": q,
        "k": k,
        "v": v,
        "q_offset": q_offset,
        "kv_start": kv_start,
        "kv_end": kv_end,
        "mask": mask,
    }
    tensors |= {
        "bias": bias,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "k_descale": k_descale,
        "v_descale": v_descale,
    }
    tensors |= {"spans": spans, "causal_per_sequence": causal_per_sequence, "kv_indices": kv_indices}
    tensors |= {"q_descale": q_descale, "q_end": q_end}
    tensors |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "block_table": block_table}
    tensors |= {"lse": lse, "d_out": d_out, "dq": dq, "dk": dk, "dv": dv}
    flags = command.flags(
        causal=bool(causal),
        lse_without_sinks=bool(lse_without_sinks),
        lse=lse_base,
        scale=None if scale is None else float(scale),
        align=align,
        window=None if window is None else ",".join(map(str, window)),
        chunk=chunk,
        softcap=None if softcap is None else float(softcap),
        layout=layout,
        out_layout=out_layout,
        heads=heads,
        dtype=dtype,
        precision=precision,
        empty_rows=empty_rows,
        empty_lse=empty_lse,
    )
    with tempfile.TemporaryDirectory() as folder:
        save({name: value for name, value in tensors.items() if value is not None}, Path(folder, "tensors"))
        done = command.run("check", "tensors", "--json", *flags, folder=folder)
    _judged(command.answer(done), msg)


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", "function")).strip("<>")


def split_keywords(name: str, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that are flags of a command, and the rest, which are options of a function."""
    known = command.keywords_of(name)
    flags = {key: value for key, value in keywords.items() if key.rstrip("_") in known}
    if str(flags.get("device", "auto")) not in _GPU_CHOICES:
        del flags["device"]
    if refused := sorted({"backend", "json", "help"} & flags.keys()):
        raise TypeError(f"`{refused[0]}` is set by this function itself")
    return flags, {key: value for key, value in keywords.items() if key not in flags}


def routes_with(function: Any, options: Mapping[str, Any]) -> dict[str, Route]:
    """The routes of a function, a route or a dict of them, each with further options."""
    if callable(function):
        return routes_of(route(function, **options))
    routes = routes_of(function).items()
    return {name: route(own.function, own.fixed, **{**own.given_options, **options}) for name, own in routes}


def fuzz(
    function: Callable[..., Any],
    *,
    cases: int | None = None,
    time: float | str | None = None,
    seed: int = 0,
    timeout: float | str | None = None,
    corpus: str | os.PathLike[str] | None = None,
    flags: Sequence[str] = (),
    **keywords: Any,
) -> dict[str, Any]:
    """Fuzzes `function` in this process, so closures and lambdas work. Findings raise AssertionError.

    It runs 1,000 cases unless `cases` or `time` is given, and returns the run's record. Each flag of `attnfuzz run` is
    a keyword, as in `fail_fast=True` or `max_len=256`, and so is each option of `attnfuzz.backend`. `flags` go to the
    command as they are. A crash takes this process with it: use the command for code that may crash.
    """
    __tracebackhide__ = True
    name = name_of(function)
    chosen, options = split_keywords("run", keywords)
    for size in _SIZES if callable(function) else ():
        if size in chosen and not (size == "dtypes" and isinstance(chosen[size], str)):
            options[size] = chosen.pop(size)
    chosen |= {"cases": 1000 if cases is None and time is None else cases, "time": time, "seed": seed}
    chosen |= {"timeout": timeout, "corpus": corpus, "backend": f"caller:{name}"}
    # The printed commands must run the function where it ran here.
    chosen |= (
        {} if any(flag.startswith("--python") for flag in flags) else {"python": chosen.get("python", sys.executable)}
    )
    try:
        routes, file, footer = routes_with(function, options), None, ""
        try:
            file = caller_file(function, routes, options, Path(corpus or _CORPUS))
            chosen["caller_file"] = f"{file.path}:{file.function}"
        except NotCopied as reason:
            footer = f"No command can replay this, since {reason}. Run the test again: it draws the same cases."
        with tempfile.TemporaryDirectory() as reports:
            done = command.run_serving(routes, "run", "--json", *command.flags(**{"reports": reports} | chosen), *flags)
    except Unavailable as error:
        raise ValueError(f"cannot fuzz {name}: {error}") from None
    if file and file.text and str(file.path) in done.stdout:
        file.path.parent.mkdir(parents=True, exist_ok=True)
        file.path.write_text(file.text, encoding="utf-8")
        copied = f"These commands run a copy of {name}, in {file.path}. What that imports is read afresh."
        footer = copied if file.has_copies else ""
    record = command.answer(done)
    if file and not _replays(record["findings"][:1]):
        footer = "No command replays this: the fault needs something that was set in this process. Run the test again."
        record["findings"] = [finding | {"commands": []} for finding in record["findings"]]
    return _judged(record, f"attnfuzz found a fault in {name}:", footer)


def _replays(findings: list[dict[str, Any]]) -> bool:
    arguments = (shlex.split(finding["commands"][0])[1:] for finding in findings)
    return all(command.run(*each).returncode == 1 for each in arguments)
