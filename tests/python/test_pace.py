"""Restarts, budgets, slow back ends and compiling ahead."""

import itertools
import re
import time

import pytest
from conftest import ROOT, processes_in

CRASHING = """
import ctypes, os, threading, time
import attnfuzz
with open("loads", "a") as log:
    print(os.getpid(), file=log)
{at_import}
@attnfuzz.backend(arrays="numpy", dtypes=["f32"], kv_lens=[1], same_value_dim=True)
def attention(q, k, v):
    if q.shape[2] > 5:
        ctypes.string_at(0)
    return v.repeat(q.shape[2], 2)
"""
SLOW = """
import time
import attnfuzz
import numpy as np
@attnfuzz.backend(arrays="numpy", dtypes=["f32"], same_value_dim=True)
def attention(q, k, v):
    scores = q @ k.swapaxes(2, 3) * np.float32({factor} * q.shape[3] ** -0.5)
    time.sleep({seconds})
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)
"""


@pytest.mark.parametrize(
    ("at_import", "is_forked"),
    [
        ("", True),
        ("threading.Thread(target=time.sleep, args=[99], daemon=True).start()", False),
        ("os.pipe()", False),
        ("import numpy; generator = numpy.random.default_rng()", False),
    ],
    ids=["plain", "thread", "pipe", "generator"],
)
def test_a_crash_costs_no_second_import_where_a_fork_is_safe(cli, at_import, is_forked):
    cli.write("crashing.py", CRASHING.format(at_import=at_import))
    finding = cli.finding("crashing.py:attention", "--fail-fast")
    assert (finding["kind"], finding["shape"]["q_len"]) == ("crash", 6)
    assert "SIGSEGV" in finding["message"] and "crashing.py" in finding["message"]
    assert (len((cli.folder / "loads").read_text().split()) == 1) == is_forked
    for _ in itertools.takewhile(lambda _: processes_in(cli.folder), range(100)):
        time.sleep(0.05)
    assert not processes_in(cli.folder)


def test_a_slow_back_end_keeps_to_its_budgets_and_shows_progress(cli):
    cli.write("slow.py", SLOW.format(factor=2, seconds="open('calls', 'a').write('.') * 0.25"))
    done = cli("run", "-b", "slow.py:attention", "--time", "4s", "--shrink-time", "5s", status=1)
    # Counted in calls, which a busy machine can only make fewer: 9 s, a tenth more, the warm-up and one case.
    assert len((cli.folder / "calls").read_text()) <= 9.9 / 0.25 + 3
    assert "1 finding in" in done.stdout
    assert re.search(r"^\d s: .*(shrinking|looking for the cause)", done.stderr, re.MULTILINE)


def test_a_back_end_that_is_only_slow_gets_smaller_cases_and_no_hang(cli):
    cli.write("slow.py", SLOW.format(factor=1, seconds="2e-5 * scores.size"))
    [backend] = cli.json("run", "-b", "slow.py:attention", "--cases", 120, "--timeout", "500ms")["backends"]
    assert backend["failed"] == 0 and backend["replaced"] > 10 and backend["passed"] > 100


def test_a_hang_is_not_put_down_to_slowness_in_a_back_end_that_compiles_for_each_shape(cli):
    pause = "1e6 if min(scores.shape[2:]) > 64 else 0.12 * (seen.setdefault(scores.shape, scores) is scores)"
    cli.write("hanging.py", "seen = {}" + SLOW.format(factor=1, seconds=pause))
    flags = ["--timeout", "1s", "--shrink-time", "1s", "--cases", 80, "--fail-fast"]
    record = cli.json("run", "-b", "hanging.py:attention", *flags, status=1)
    assert record["findings"][0]["kind"] == "hang" and record["backends"][0]["skipped"] == 0


def test_a_reproducer_holds_its_earlier_calls_however_little_time_there_is(cli):
    stale = SLOW.format(factor="plan.setdefault(q.shape[3], scale) * q.shape[3] ** 0.5", seconds=0.02)
    cli.write("stale.py", "plan = {}" + stale.replace("(q, k, v)", "(q, k, v, scale)"))
    finding = cli.finding("stale.py:attention", "--fail-fast", "--shrink-time", "1s")
    cli("replay", finding["reproducer"], status=1)


def test_a_second_run_waits_for_no_compiler_and_has_the_same_cases(cli):
    flags = ["-b", f"{ROOT}/examples/triton_attention.py:attention", "--cases", 12, "--max-len", 20, "--jobs", 2]
    flags += ["--dtypes", "f16", "--head-dims", 16]
    env = {"ATTNFUZZ_CACHE": str(cli.folder / "cache")}
    first, second = (cli.json("run", *flags, env=env)["backends"][0] for _ in range(2))
    assert second["explored"].get("compile_seconds", 0) < first["explored"]["compile_seconds"] / 4
    assert (first["exercised"], first["nearness"]) == (second["exercised"], second["nearness"])
