"""attnfuzz in a test suite: one assertion for an output, and one for a function."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from attnfuzz.capture import save
from attnfuzz.declare import Route, Unavailable, route, routes_of
from attnfuzz.server import Server
from attnfuzz.wire import Wire


def _binary() -> str:
    checkout = Path(__file__).resolve().parents[2] / "target"
    folders = [
        sysconfig.get_path("scripts"),
        str(checkout / "release"),
        os.environ.get("PATH", ""),
        str(checkout / "debug"),
    ]
    found = os.environ.get("ATTNFUZZ_BIN") or shutil.which("attnfuzz", path=os.pathsep.join(folders))
    if found is None:
        raise FileNotFoundError("the attnfuzz command was not found; install it, or give its path in ATTNFUZZ_BIN")
    return found


def _flags(**values: Any) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def _judged(status: int, output: str, errors: str, heading: str) -> dict[str, Any]:
    """The binary's record of a clean run. Findings fail the test; a run that judged too little is an error."""
    __tracebackhide__ = True
    if status not in (0, 1) or not output:
        problems = errors[errors.find("error: ") :].removeprefix("error: ").strip() if "error: " in errors else errors
        raise ValueError(problems or f"attnfuzz ended with status {status}")
    record: dict[str, Any] = json.loads(output)
    if record["findings"]:
        raise AssertionError("\n\n".join([heading, *map(_describe, record["findings"])]).strip())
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
    lines += [f"  replay: {command}" for command in finding["commands"][:1]]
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
    flags = _flags(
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
        switches = ["--causal"] * bool(causal) + ["--lse-without-sinks"] * lse_without_sinks
        command = [_binary(), "check", "tensors", "--json", *flags, *switches]
        done = subprocess.run(
            [os.path.abspath(command[0]), *command[1:]], cwd=folder, capture_output=True, text=True, check=False
        )
    _judged(done.returncode, done.stdout, done.stderr, msg)


def fuzz(
    function: Callable[..., Any],
    *,
    cases: int | None = None,
    time: float | str | None = None,
    seed: int = 0,
    timeout: float | str | None = None,
    corpus: str | os.PathLike[str] | None = None,
    flags: Sequence[str] = (),
    **options: Any,
) -> dict[str, Any]:
    """Fuzzes `function` in this process, so closures and lambdas work. Findings raise AssertionError.

    It runs 1,000 cases unless `cases` or `time` is given, and returns the run's record. `options` are those of
    `attnfuzz.backend`, and `flags` go to `attnfuzz run` as they are. A crash takes this process with it: use the
    command for code that may crash.
    """
    __tracebackhide__ = True
    name = getattr(function, "__name__", "function").strip("<>")
    cases = 1000 if cases is None and time is None else cases
    ours, theirs = socket.socketpair()
    with (
        ours,
        theirs,
        tempfile.TemporaryDirectory() as reports,
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as errors,
    ):
        chosen = _flags(
            backend=f"caller:{name}", cases=cases, time=time, seed=seed, timeout=timeout, corpus=corpus, reports=reports
        )
        with subprocess.Popen(
            [_binary(), "run", "--json", *chosen, *flags], stdin=theirs.fileno(), stdout=output, stderr=errors
        ) as process:
            theirs.close()
            try:
                _serve_routes(
                    routes_of(route(function, **options) if callable(function) else function), Wire(ours), process
                )
            except Unavailable as error:
                raise ValueError(f"cannot fuzz {name}: {error}") from None
            finally:
                # The binary must not wait for an answer that will never come.
                ours.shutdown(socket.SHUT_RDWR)
        output.seek(0)
        errors.seek(0)
        return _judged(process.returncode, output.read(), errors.read(), f"attnfuzz found a fault in {name}:")


def _serve_routes(routes: dict[str, Route], wire: Wire, process: subprocess.Popen[bytes]) -> None:
    """With the virtual GPU standing in meanwhile, if they need a GPU and the binary chooses that one."""
    # If the binary has gone, its own output says why.
    with contextlib.ExitStack() as stand_ins, contextlib.suppress(BrokenPipeError, ConnectionResetError):
        gpu = None
        if any(each.needs_gpu for each in routes.values()):
            from attnfuzz import virtual

            if settings := virtual.ask_for_settings(wire):
                gpu = stand_ins.enter_context(virtual.standing_in(virtual.Runtime(settings, for_extensions=False)))
        _serve(Server(wire, routes, None, gpu), process)


def _serve(server: Server, process: subprocess.Popen[bytes]) -> None:
    """Serves until the binary ends. If it gives up on a call that hangs, that call is interrupted."""
    given_up = threading.Event()
    can_interrupt = threading.current_thread() is threading.main_thread()

    def interrupt_if_stuck() -> None:
        process.wait()
        if server.calling and can_interrupt:
            given_up.set()
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    threading.Thread(target=interrupt_if_stuck, daemon=True).start()
    try:
        server.serve()
    except (BrokenPipeError, ConnectionResetError):
        pass
    except BaseException:
        server.calling = False
        if not given_up.is_set():
            process.kill()
            raise
