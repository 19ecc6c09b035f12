"""`attnfuzz run` on a user's functions: verdicts, shrinking, duplicates and workers."""

import csv
import json
import re
import signal
import sys
import time
from xml.etree import ElementTree

import pytest
from conftest import cells, processes_in, sample


def counts(record):
    return [[each[key] for key in ("passed", "failed", "skipped", "inconclusive")] for each in record["backends"]]


@pytest.mark.parametrize("function", ["plain.py:correct", "plain.py:prints", "eager.py:every_style"])
def test_correct_code_raises_no_alarm(cli, function):
    [[passed, failed, skipped, inconclusive]] = counts(cli.json("run", "--backend", function, "--cases", 2000))
    assert (failed, skipped, passed + inconclusive) == (0, 0, 2000)
    assert inconclusive < 0.07 * 2000


def test_a_fault_is_shrunk_named_saved_and_replayed(cli):
    finding = cli.finding("plain.py:narrow_window", "--backend", "plain.py:correct")
    assert (finding["kind"], finding["cause"], cells(finding)) == ("mismatch", "window", 2)
    assert finding["detail"].startswith("The window leaves out its leftmost key")
    assert finding["passes_on"] == ["plain.py:correct"]
    assert cli.json("replay", finding["reproducer"], status=1)["findings"][0]["cause"] == "window"
    assert "leftmost" in cli("explain", finding["reproducer"], status=1).stdout
    for correct in ("plain.py:correct", "flash"):
        assert counts(cli.json("replay", finding["reproducer"], "--backend", correct)) == [[1, 0, 0, 0]]


def test_a_lost_65th_key_ends_as_one_query_and_65_keys(cli):
    finding = cli.finding("plain.py:loses_key_64")
    assert (finding["shape"]["q_len"], finding["shape"]["kv_len"], cells(finding)) == (1, 65, 65)
    assert "key 64, the only one in the last tile" in finding["detail"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("tiles_of_32", "The tile of 32 keys that holds the window's left edge is not masked"),
        ("tiles_of_128", "The tile of 128 keys that holds the window's left edge is not masked"),
        ("tiles_of_96", "That holds for short sequences"),
    ],
)
def test_an_edge_that_is_rounded_to_a_tile_is_not_said_to_be_ignored(cli, function, words):
    assert words in cli.finding(f"plain.py:{function}", "--fail-fast")["detail"]


def test_a_slightly_misread_scale_is_quoted_with_enough_digits(cli):
    given, used = re.findall(r"([\d.]+) behaves as ([\d.]+)\.", cli.finding("plain.py:scale_in_f16")["detail"])[0]
    assert float(used) == pytest.approx(float(given), rel=1e-3) and used != given


def test_one_fault_does_not_hide_another(cli):
    assert sorted(each["cause"] for each in cli.findings("plain.py:two_faults", cases=600)) == ["scale", "window"]


def test_a_failure_that_shows_one_time_in_four_is_shrunk(cli):
    findings = cli.findings("plain.py:flaky", "--fail-fast")
    assert findings[0]["kind"] == "nondeterministic"
    assert cells(findings[0]) <= 6
    cli("replay", findings[0]["reproducer"], status=1)


def test_the_same_seed_gives_the_same_findings_on_any_number_of_cores(cli):
    def outcome(seed, jobs):
        record = cli.json("run", "-b", "plain.py:two_faults", "--cases", 300, "--seed", seed, "-j", jobs, status=1)
        return counts(record), [(each["reproducer"], each["detail"], each["hits"]) for each in record["findings"]]

    assert outcome(5, 1) == outcome(5, 4) != outcome(6, 1)


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        ("segfaults", "crash", "SIGSEGV"),
        ("exits", "crash", "exited with status 0"),
        ("raises", "error", "ValueError"),
        ("overwrites_q", "input-modified", "input q"),
        ("wrong_shape", "bad-output", "wrong shape"),
        ("wrong_dtype", "bad-output", "wrong dtype"),
        ("returns_none", "bad-output", "NoneType"),
        ("gives_nan", "non-finite", "NaN"),
    ],
)
def test_a_misbehaving_call_costs_one_case_and_gives_one_finding(cli, function, kind, words):
    flags = ["--cases", 20, "--dtypes", "f32", "--shrink-time", "10m"]
    record = cli.json("run", "--backend", f"plain.py:{function}", *flags, status=1)
    [finding], [[passed, failed, *_]] = record["findings"], counts(record)
    assert (finding["kind"], cells(finding), record["cases"]) == (kind, 17, 20)
    assert words in finding["detail"]
    assert passed > 0 and failed > 1


def test_a_crash_among_calls_that_were_sent_together_costs_only_its_own_case(cli):
    def run(function):
        flags = ["--cases", 1000, "--max-len", 40, "--head-dims", 8, "--shrink-time", "1ms"]
        return cli.json("run", "--backend", f"plain.py:{function}", *flags, status=1)

    crashing = run("rarely_aborts")
    assert counts(crashing) == counts(run("rarely_raises")) and crashing["backends"][0]["failed"] >= 3
    [crash] = crashing["findings"]
    assert (crash["kind"], crash["intermittent"]) == ("crash", False)
    assert "SIGABRT" in crash["detail"] and 'plain.py", line' in crash["message"]


def counting(cli, action):
    """A back end that counts its calls in a file, across workers, and does `action` from the 600th on."""
    cli.write(
        "counting.py",
        "import os, time, plain\n@plain.numpy\ndef attention(q, k, v, *, scale):\n"
        "    with open('calls', 'a') as calls:\n        call = calls.write('.') and calls.tell()\n"
        f"    if call >= 600: {action}\n    return plain.attend(q, k, v, scale, True)\n",
    )
    return "counting.py:attention", "--max-len", 16, "--head-dims", 8


def test_a_back_end_that_breaks_for_good_is_reported_before_more_calls_are_spent_on_it(cli):
    cli.finding(*counting(cli, "os._exit(7)"), "--fail-fast", "--shrink-time", "1ms", cases=5000)
    assert (cli.folder / "calls").stat().st_size < 630


def test_a_back_end_that_turns_slow_does_not_finish_its_batch_before_it_is_stopped(cli):
    backend = counting(cli, "call != 603 or os.kill(os.getppid(), 15); time.sleep(0.04)")
    record = cli.json("run", "--backend", *backend, "--cases", 5000, status=130)
    assert record["cases"] > 500 and (cli.folder / "calls").stat().st_size < 620


def test_a_crash_that_never_comes_back_is_given_no_conditions(cli):
    finding = cli.finding(*counting(cli, "call > 600 or os._exit(7)"), "--shrink-time", "2s", cases=700)
    assert "nothing is known of what it needs" in finding["detail"] and "declare" not in finding["detail"]


def test_a_hang_is_a_finding(cli):
    finding = cli.finding("plain.py:hangs", "--timeout", "0.5s", "--fail-fast", "--shrink-time", "1ms")
    assert finding["kind"] == "hang" and finding["shape"]["batch"] > 2
    assert processes_in(cli.folder) == []


def test_a_slow_import_and_first_call_are_not_a_hang(cli):
    cli.write(
        "slow.py",
        "import functools, time, plain\ntime.sleep(3)\ncompiled = functools.cache(lambda dtype: time.sleep(3))\n"
        "@plain.numpy\ndef attention(q, k, v, *, scale):\n"
        "    compiled(q.dtype)\n    return plain.attend(q, k, v, scale, True)\n",
    )
    cli("run", "--backend", "slow.py:attention", "--timeout", "2s", "--cases", 30, "--max-len", 64)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_run(cli, sent):
    with cli.start("run", "--backend", "plain.py:hangs", "--backend", "flash", "--time", "1h") as process:
        assert any("fuzzing" in line for line in process.stderr)
        assert len(processes_in(cli.folder)) >= 3
        process.send_signal(sent)
        process.communicate()
    deadline = time.monotonic() + 30
    while processes_in(cli.folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert processes_in(cli.folder) == []
    assert process.returncode == (-9 if sent == signal.SIGKILL else 130)


def test_skips_are_counted_by_reason_and_never_pass_for_a_clean_run(cli):
    [backend] = cli.json("run", "--backend", "plain.py:skips_some", "--cases", 50, status=2)["backends"]
    assert backend["skip_reasons"] == {"too long": backend["skipped"]}
    assert "no case was judged" in cli.error("run", "--backend", "plain.py:skips_all", "--cases", 50)


def test_flags_narrow_the_cases(cli):
    cli.write(
        "narrow.py",
        "import plain\n@plain.numpy\ndef attention(q, k, v, *, scale):\n"
        "    assert (q.dtype, q.shape[3]) == ('float16', 24) and q.shape[2] <= 9 and 100 <= k.shape[2] <= 110\n"
        "    return plain.attend(q, k, v, scale, True)\n",
    )
    flags = ["--dtypes", "f16", "--head-dims", 24, "--q-lens", "1-9", "--kv-lens", "100-110"]
    cli("run", "--backend", "narrow.py:attention", "--cases", 200, *flags)


def test_a_back_ends_text_stays_text_in_every_report(cli):
    assert "\x1b" not in cli("run", "--backend", "plain.py:raises", "--cases", 20, status=1).stdout
    [folder] = (cli.folder / "reports" / "runs").iterdir()
    made = {name: (folder / name).read_text() for name in ("report.html", "summary.md", "findings.csv", "junit.xml")}
    assert "<b>=1" not in made["report.html"] and "&lt;b&gt;=1+1" in made["report.html"]
    assert "<b>" not in made["summary.md"]
    assert "<b>=1+1</b>" in next(csv.DictReader(made["findings.csv"].splitlines()))["detail"]
    assert "<b>=1+1</b>" in ElementTree.fromstring(made["junit.xml"]).find(".//failure").get("message")
    for name in made:
        (folder / name).unlink()
    cli("report", status=1)
    assert made == {name: (folder / name).read_text() for name in made}


@pytest.mark.parametrize("name", ["tf32", "rounded_lse", "bf16_compute", "narrow_sums"])
def test_wide_arithmetic_is_right_under_its_own_model_alone(cli, name):
    [backend] = cli.json("run", "--backend", f"wide.py:{name}_declared", "--cases", 1000)["backends"]
    assert backend["passed"] > 600
    assert cli.finding(f"wide.py:{name}_undeclared", "--fail-fast", cases=1000)["cause"] == "precision"


def test_shrink_goes_on_from_a_saved_case_and_keeps_the_old_file(cli):
    first = cli.finding("plain.py:loses_key_64", "--fail-fast", "--shrink-time", "1us")
    old = cli.folder / first["reproducer"]
    before = old.read_bytes()
    done = cli("shrink", old, "--json", "--verbose", status=1)
    [second] = json.loads(done.stdout)["findings"]
    assert cells(second) == 65 < cells(first) and old.read_bytes() == before
    assert f"shrunk to {second['case']}" in done.stderr
    cli("replay", second["reproducer"], status=1)


def test_verbose_says_why_a_failure_is_a_duplicate(cli):
    assert "a duplicate of" in cli("run", "--backend", "plain.py:unscaled", "--cases", 50, "-v", status=1).stderr


def test_a_back_end_may_have_an_interpreter_of_its_own(cli):
    own = cli.write("own/python", f'#!/bin/sh\ntouch used\nexec "{sys.executable}" "$@"\n')
    own.chmod(0o755)
    finding = cli.finding(f"plain.py:unscaled@{own}", "--fail-fast", "--python", "/no/python")
    (cli.folder / "used").unlink()
    cli("replay", finding["reproducer"], env={"ATTNFUZZ_PYTHON": "python3"}, status=1)
    assert (cli.folder / "used").exists()


def test_probe_prints_a_decorator_under_which_the_function_is_clean(cli):
    source = (
        "import attnfuzz, plain\n{}\ndef attention(q, k, v, *, scale, causal, window):\n"
        "    return plain.correct(q, k, v, scale=scale, causal=causal, window=window)\n"
    )
    cli.write("mine.py", source.format("@attnfuzz.backend(arrays='numpy')"))
    [probed] = cli.json("probe", "--backend", "mine.py:attention")["backends"]
    assert probed["causal_alignment"] == "bottom-right"
    assert (probed["left_window_edge"], probed["gqa_pairing"], probed["empty_row"]) == (
        "included",
        "h / group",
        "zeros",
    )
    cli.write("mine.py", source.format(probed["decorator"]))
    cli("run", "--backend", "mine.py:attention", "--cases", 500)
    [narrow] = cli.json("probe", "--backend", "plain.py:narrow_window")["backends"]
    assert (narrow["left_window_edge"], narrow["right_window_edge"]) == ("excluded", "included")


@pytest.mark.parametrize("seed", sample(range(4), 4))
def test_a_failure_that_needs_earlier_calls_is_said_to(cli, seed):
    finding = cli.finding("plain.py:caches_its_scale", "--seed", seed, cases=100)
    assert finding["kind"] == "nondeterministic" and "depends on earlier calls" in finding["detail"]


def test_clamped_scores_are_not_put_down_to_precision(cli):
    assert {each["cause"] for each in cli.findings("plain.py:clamps_scores")} == {None}


def test_two_asserts_with_no_message_are_two_findings(cli):
    assert len(cli.findings("plain.py:two_bare_asserts")) == 2
