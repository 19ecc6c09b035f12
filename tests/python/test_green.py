"""Exit status 0 means tested and right."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from conftest import Command

MINE = "import plain\n@plain.numpy\ndef attention(q, k, v, *, scale, causal, window):\n    import helper\n"
MINE += "    return getattr(plain, helper.NAME)(q, k, v, scale=scale, causal=causal, window=window)\n"


def campaign(cli, *backends, head="cases = 200"):
    cli.write("night.toml", head + "\n" + "".join(f'[[backend]]\nname = "{name}"\n' for name in backends))
    return "campaign", "night.toml"


def mine(cli, name):
    cli.write("mine.py", MINE)
    cli.write("helper.py", f"NAME = {name!r}")
    return "mine.py:attention"


def test_a_back_end_that_skips_most_cases_is_not_clean_whatever_another_found(cli):
    run = ["run", "-b", "partial.py:skips_most", "--cases", 200]
    assert "only short f32 inputs" in cli.error(*run)
    assert "only short f32 inputs" in cli.error(*run, "-b", "plain.py:narrow_window")


def test_a_back_end_that_stops_judging_is_not_clean_though_it_judged_most(cli):
    errors = cli.error("run", "-b", "partial.py:gives_up", "--cases", 200)
    assert "stopped judging" in errors and "out of workspace" in errors


def test_a_library_that_no_longer_imports_fails_the_run_under_a_glob_until_it_is_left_out(cli):
    cli.write("broken/mlx/__init__.py", "raise OSError('libmlx.so is damaged')")
    run, env = ["run", "-b", "ml*", "-b", "decode", "--cases", 20], {"PYTHONPATH": str(cli.folder / "broken")}
    done = cli(*run, "--json", env=env, status=2)
    assert "libmlx.so is damaged" in done.stderr and "pip install" in done.stderr
    assert [each["passed"] > 10 for each in json.loads(done.stdout)["backends"]] == [False, True]
    cli(*run, "--except", "mlx", env=env)


def test_a_library_that_an_earlier_night_tested_may_not_go_missing(cli):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", cli.folder / "bare"], check=True)
    night, bare = campaign(cli, "ml*", "decode", head="cases = 20"), ["--python", "bare/bin/python"]
    assert "mlx: not run" in cli(*night, *bare).stdout
    cli(*night)
    for _ in range(2):
        assert "an earlier run tested it" in cli.error(*night, *bare)
    cli(*campaign(cli, 'ml*"\nexcept = ["mlx"]\n#', "decode", head="cases = 20"), *bare)


@pytest.mark.parametrize(("head", "entry"), [("gpus = [0]", "flash"), ("", 'flash"\ndevice = "cuda')])
def test_a_campaign_that_asks_for_a_gpu_does_not_get_the_virtual_one(cli, head, entry):
    night = campaign(cli, entry, head=f"cases = 5\n{head}")
    assert "no NVIDIA GPU" in cli.error(*night)
    cli(*night, "--device", "virtual")


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_checkout_that_has_moved_still_replays_its_corpus(tmp_path, move):
    old = Command(tmp_path / "old")
    campaign(old, mine(old, "narrow_window"))
    [finding] = old.json("campaign", old.folder / "night.toml", status=1)["findings"]
    move(old.folder, tmp_path / "new")
    new = Command(tmp_path / "new")
    # No case that is drawn here can show the fault.
    campaign(new, "mine.py:attention", head="cases = 1")
    [again] = new.json("campaign", new.folder / "night.toml", status=1)["findings"]
    assert (again["hits"], again["reproducer"]) == (0, finding["reproducer"].replace("/old/", "/new/"))


def test_no_saved_case_is_dropped_without_a_word(cli):
    path = cli.finding(mine(cli, "narrow_window"))["reproducer"]
    assert "not replayed: 1 saved case of mine.py:attention" in cli(*campaign(cli, "plain.py:correct")).stdout
    cli.write("mine.py", MINE.replace(", window):", "):").replace("window=window", "window=None"))
    assert f"{path} could not be replayed (skipped" in cli.error(*campaign(cli, "mine.py:attention"))
    passing = cli.finding("mutant-scale-twice", "--fail-fast", "--corpus", "other")["reproducer"]
    assert "could not be replayed" in cli.error("replay", path, passing, "-b", "mine.py:attention")
    (cli.folder / "mine.py").unlink()
    assert "`mine.py:attention` is not there" in cli.error(*campaign(cli, "plain.py:correct"))


def shards(cli, night, *arguments, which=(0, 1)):
    for shard in which:
        cli(*night, "--shard", f"{shard}/2", "--reports", f"shards/{shard}", *arguments)


def test_merge_takes_each_shards_latest_run_and_no_stale_one(cli):
    night = campaign(cli, "plain.py:correct", head="cases = 20")
    for seed in (41, 42, 42):
        shards(cli, night, "--seed", seed)
        merged = cli.json("merge", "shards")
        assert (merged["seed"], merged["cases"]) == (seed, 20)
    shards(cli, night, "--seed", 42, which=[0])
    assert "went into an earlier merge" in cli.error("merge", "shards")
    shards(cli, night, "--seed", 43, which=[0])
    assert "different seeds" in cli.error("merge", "shards")


def test_one_shard_that_tested_too_little_is_not_made_up_for_by_the_others(cli):
    cli.write("node.py", "import os, partial, plain\nf = partial.skips_most if os.getenv('OLD') else plain.correct")
    night = campaign(cli, "node.py:f", head="cases = 90\nseed = 1")
    for shard, (old, status) in enumerate([("", 0), ("", 0), ("1", 2)]):
        cli(*night, "--shard", f"{shard}/3", "--reports", "shards", env={"OLD": old}, status=status)
    assert "in shard 2/3: only" in cli.error("merge", "shards")


def test_shards_of_different_campaigns_or_code_do_not_merge(cli):
    shards(cli, campaign(cli, mine(cli, "correct"), head="cases = 20\nseed = 1"))
    shards(cli, campaign(cli, "mine.py:attention", head='cases = 20\nseed = 1\nlimits.dtypes = ["f32"]'), which=[1])
    assert "different campaigns" in cli.error("merge", "shards")
    cli.write("helper.py", "NAME = 'correct'  # mended")
    shards(cli, ("campaign", "night.toml"), which=[0])
    assert "different code" in cli.error("merge", "shards")


def killed(cli, *arguments):
    """The path of its record, once that has some cases."""
    earlier = set(cli.folder.glob("reports/runs/*"))
    with cli.start(*arguments) as process:
        while not (started := [path for path in cli.folder.glob("reports/runs/*/run.json") if is_new(path, earlier)]):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    return started[0]


def is_new(path, earlier):
    return path.parent not in earlier and json.loads(path.read_text())["cases"] > 0


def test_the_report_of_a_killed_run_is_not_clean(cli):
    cli("run", "-b", "plain.py:correct", "--cases", 5)
    killed(cli, "run", "-b", "plain.py:correct", "--time", "1m")
    assert "did not finish" in cli.error("report")


def a_day_earlier(cli, path):
    started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 86400))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"started": started}))


@pytest.mark.parametrize(
    ("change", "resumes"),
    [
        (lambda cli, path: os.utime(cli.folder / "mine.py"), True),
        (lambda cli, path: cli.write("helper.py", "NAME = 'correct'  # edited"), False),
        (a_day_earlier, False),
    ],
)
def test_a_campaign_resumes_only_the_same_code_on_the_same_night(cli, change, resumes):
    night = campaign(cli, mine(cli, "correct"), head='time = "4s"\nseed = 1\njobs = 1')
    change(cli, killed(cli, *night))
    assert ("resuming" in cli(*night).stderr) == resumes
    assert len(list(cli.folder.glob("reports/runs/*"))) == 2 - resumes


def test_the_summary_says_what_the_declaration_left_untested(cli):
    function = "import plain, attnfuzz\nf = attnfuzz.route(plain.correct, gqa=False, lengths='equal')"
    cli.write("narrow.py", function)
    cli.write("model.json", '{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16}')
    summary = cli(*campaign(cli, "narrow.py:f", head='cases = 5\nmodels = ["model.json"]')).stdout
    assert "grouped heads (gqa=True)" in summary and "unequal lengths" in summary
    assert "model.json is left untested: it cannot take 8 query heads for 2 KV heads" in summary
    assert "unequal lengths" in next(cli.folder.glob("reports/runs/*/summary.md")).read_text()


def test_nan_in_an_empty_row_is_a_finding_until_it_is_declared(cli):
    finding = cli.finding("partial.py:nan_when_empty")
    assert (finding["kind"], finding["cause"]) == ("non-finite", "empty-row")
    assert finding["diagnosis"]["hints"] == ['empty_rows="any"']
    script = cli.write("repro.py", cli("export", finding["reproducer"]).stdout)
    assert (
        "AssertionError: out is [nan" in subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    )
    cli("run", "-b", "partial.py:nan_when_empty", "--cases", 300, env={"EMPTY_ROWS": "any"})


@pytest.mark.parametrize("function", ["averages", "gives_zeros"])
def test_an_empty_row_may_have_any_finite_meaning(cli, function):
    cli("run", "-b", f"partial.py:{function}", "--cases", 2000)


@pytest.mark.parametrize(
    ("function", "tensors"),
    [
        ("nan_in_the_backward_pass", {"dv"}),
        ("averages_in_the_backward_pass", {"dv", "dk"}),
        ("wrong_beside_an_empty_row", {"dk"}),
        ("nan_lse_when_empty", {"lse"}),
    ],
)
def test_an_empty_row_leaves_no_other_result_unjudged(cli, function, tensors):
    finding = cli.finding(f"partial.py:{function}", "--fail-fast", cases=1000)
    assert finding["tensor"] in tensors and finding["cause"] in ("empty-row", None)
    cli("replay", finding["reproducer"], status=1)


def test_a_fault_of_large_scores_is_not_put_down_to_precision(cli):
    for finding in cli.findings("partial.py:clamps_its_maximum", cases=1000):
        assert finding["cause"] is None and "precision" not in finding["detail"]


def test_a_hang_during_import_is_reported_and_holds_up_no_other_back_end(cli):
    cli.write("stuck.py", "import time\ntime.sleep(1000)")
    run = ["run", "-b", "stuck.py:f", "-b", "plain.py:narrow_window", "--cases", 200, "--start-timeout", "35s"]
    start = time.monotonic()
    with cli.start(*run) as process:
        assert any(line.startswith("found") for line in process.stderr) and time.monotonic() - start < 35
        assert "`stuck.py:f`: it hangs while loading" in process.stderr.read()
    assert process.returncode == 2


def test_escape_characters_stay_out_of_every_report(cli):
    cli.finding("partial.py:shouts", cases=5)
    cli.write("loud.py", "raise OSError('\\x1b[1mno\\x1b[0m \\x00driver')")
    cli.error("run", "-b", "loud.py:f")
    for path in cli.folder.glob("reports/runs/*/*.*[!nk]"):
        text = path.read_text()
        assert not {"\x1b", "\x07", "\x00"} & set(text) and "[31m" not in text and "[1m" not in text, path
        assert "<b>bold" not in text or path.suffix == ".csv"
    assert "=SUM(A1)" in min(cli.folder.glob("reports/runs/*/report.html")).read_text()


WITHIN_4_GIB = ["sh", "-c", 'ulimit -v 4194304; exec "$@"', "sh"]


@pytest.mark.parametrize("size", ["kv_len", "batch", "q_len"])
def test_a_reproducer_that_there_is_no_memory_for_is_refused(cli, size):
    shape = dict.fromkeys(["batch", "q_heads", "kv_heads", "q_len", "kv_len", "head_dim", "value_dim"], 1)
    tensor = {"dtype": "f32", "recipe": {"fill": {"name": "constant", "value": 1}, "seed": 0}}
    sequences = [{"q_len": 1, "q_offset": 0, "kv_start": 0, "kv_end": 1}]
    case = {"shape": shape | {size: 2**28}, "sequences": sequences, "q": tensor, "k": tensor, "v": tensor}
    path = cli.write("huge.json", json.dumps({"version": 1, "backend": {"name": "flash"}, "case": case}))
    errors = cli.error("replay", path, prefix=WITHIN_4_GIB)
    assert "268435456" in errors and "GiB of memory, and there is room for 4.00 GiB" in errors


@pytest.mark.parametrize("flag", ["--q-lens", "--kv-lens", "--head-dims"])
def test_a_run_that_there_is_no_memory_for_is_refused(cli, flag):
    errors = cli.error("run", "-b", "unfused", flag, 100_000_000, prefix=WITHIN_4_GIB)
    assert "100000000" in errors and "of memory" in errors
