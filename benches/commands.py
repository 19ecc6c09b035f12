"""Times every command, from process start to exit, on each kind of back end."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import BINARY, ROOT, SCRATCH, Row, timed

SMALL = ["--cases", 40, "--max-len", 64, "--head-dims", 64]
LARGE = ["--cases", 8, "--q-lens", "500-700", "--kv-lens", "1500-2000", "--head-dims", 64]
FOLDERS = ["--corpus", f"{SCRATCH.name}/corpus", "--reports", f"{SCRATCH.name}/reports"]
# Each prints the seconds of its last line, so that the imports are left out.
IN_PYTHON = """
import time, attnfuzz, subjects, torch
q, k, v = torch.randn(3, 1, 8, {length}, 64).bfloat16()
out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""


def faulty_triton() -> str:
    source = (ROOT / "examples" / "triton_attention.py").read_text()
    (copy := Path(SCRATCH.name, "faulty.py")).write_text(source.replace("] <= rows", "] < rows"))
    return f"{copy}:attention"


def of_back_end(right: str, wrong: str) -> dict[str, str]:
    """Triton's cache is filled first, since `compiling` measures the compiler."""
    column, printed = {}, {}

    def measure(name: str, *arguments: Any, fault: str = "none") -> None:
        for _ in range(2 if "triton" in right else 1):
            seconds, done = timed(BINARY, *arguments, FAULT=fault, ATTNFUZZ_DEVICE="virtual")
        assert done.returncode in (0, 1), done.stderr
        column[name], printed[name] = f"{seconds:.2f} s", done.stdout

    measure("`run`, 40 small cases", "run", "-b", right, *SMALL, *FOLDERS)
    measure("`run`, 8 cases of about 600 x 1,750", "run", "-b", right, *LARGE, *FOLDERS)
    name = json.dumps(str(ROOT / right) if ":" in right else right)
    limits = 'limits = { max_len = 64, head_dims = "64" }'
    (file := Path(SCRATCH.name, "short.toml")).write_text(
        f"cases = 40\nseed = 0\ncorpus = 'none'\n{limits}\n[[backend]]\nname = {name}"
    )
    measure("`campaign`, 40 small cases", "campaign", file)
    flags = ["-b", wrong, "--fail-fast", "--json", "--head-dims", 64, *FOLDERS]
    measure(found := "`run`, to a shrunk finding with its cause", "run", *flags, fault="window-exclusive")
    reproducer = json.loads(printed[found])["findings"][0]["reproducer"]
    for command in ("replay", "explain", "shrink", "export"):
        measure(f"`{command}` of that finding", command, reproducer, "-b", wrong, fault="window-exclusive")
    measure("`probe`", "probe", "-b", right)
    measure("`compare` with itself", "compare", right, right, "--head-dims", 64, "--reports", FOLDERS[-1])
    return column


def of_tensors() -> Iterator[Row]:
    for length, backward in [(64, False), (2048, False), (64, True), (2048, True)]:
        q, k, v, d_out = np.random.default_rng(0).normal(size=(4, 1, 8, length, 64)).astype("f4")
        weights = np.exp(q @ k.swapaxes(2, 3) / 8)
        weights /= weights.sum(-1, keepdims=True)
        gradient = {"d_out": d_out, "dv": weights.swapaxes(2, 3) @ d_out} if backward else {}
        np.savez(file := Path(SCRATCH.name, "capture.npz"), q=q, k=k, v=v, out=weights @ v, **gradient)
        seconds, done = timed(BINARY, "check", file)
        done.check_returncode()
        yield f"`check`, 8 heads of {length} tokens{', with a gradient' * backward}", f"{seconds:.2f} s"
    calls = [
        ("`assert_attention`, 8 heads of 64 tokens", 64, "attnfuzz.assert_attention(out, q, k, v, causal=True)"),
        ("`assert_attention`, 8 heads of 2048 tokens", 2048, "attnfuzz.assert_attention(out, q, k, v, causal=True)"),
        ("`attnfuzz.fuzz`, 1,000 cases", 1, f"attnfuzz.fuzz(subjects.flash, cases=1000, reports={FOLDERS[-1]!r})"),
    ]
    for name, length, call in calls:
        program = IN_PYTHON.format(length=length, call=call)
        done = timed(sys.executable, "-c", program, ATTNFUZZ_BIN=BINARY, PYTHONPATH="python:benches")[1]
        yield name, f"{float(done.stdout.split()[-1]):.2f} s"
    yield "`backends --unstarted`", f"{timed(BINARY, 'backends', '--unstarted')[0]:.2f} s"
    yield "`backends`, which starts each installed library", f"{timed(BINARY, 'backends')[0]:.1f} s"


def commands() -> Iterator[Row]:
    back_ends = {
        "NumPy": ["benches/subjects.py:planted"] * 2,
        "PyTorch, with gradients": ["benches/subjects.py:eager"] * 2,
        "Triton": ["examples/triton_attention.py:attention", faulty_triton()],
        "CUDA file, with gradients": ["flash", "mutant-window-exclusive"],
    }
    yield "command", *back_ends
    columns = [of_back_end(*pair) for pair in back_ends.values()]
    for name in columns[0]:
        yield name, *(column[name] for column in columns)
    for row in of_tensors():
        yield *row, *[""] * (len(back_ends) - 1)
