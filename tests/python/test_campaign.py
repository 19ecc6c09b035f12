"""Campaigns: green when nothing is new, red when something is, and nothing lost."""

import json
import random
import signal
import time

import pytest
from conftest import processes_in

MINE = """
import plain
@plain.numpy
def attention(q, k, v, *, scale, causal, window):
    return plain.{}(q, k, v, scale=scale, causal=causal, window=window)
"""


def campaign(cli, *backends, budget="cases = 300"):
    entries = "".join(f'[[backend]]\nname = "{name}"\n' for name in backends)
    cli.write("nightly.toml", f"{budget}\nseed = 3\n{entries}")
    return "campaign", "nightly.toml"


def outcome(record):
    counts = [[each[key] for key in ("name", "passed", "failed", "inconclusive")] for each in record["backends"]]
    return counts, sorted((each["backend"], each["kind"], str(each["cause"])) for each in record["findings"])


def statuses(record):
    return {each["cause"]: "new" if each["status"] == "new" else "known" for each in record["findings"]}


def test_an_accepted_fault_is_green_hides_no_other_and_is_reported_once_fixed(cli):
    nightly = campaign(cli, "mine.py:attention")
    cli.write("mine.py", MINE.format("narrow_window"))
    [finding] = cli.json(*nightly, status=1)["findings"]
    cli("accept", finding["reproducer"], "--reason", 'reported as "#12"')
    assert statuses(cli.json(*nightly)) == {"window": "known"}

    cli.write("mine.py", MINE.format("two_faults") + "\n")
    assert statuses(cli.json(*nightly, status=1)) == {"window": "known", "scale": "new"}

    cli.write("mine.py", MINE.format("correct"))
    record = cli.json(*nightly)
    assert record["findings"] == []
    assert [fixed["reproducer"] for fixed in record["fixed"] if fixed["was_known"]] == [finding["reproducer"]]
    assert statuses(cli.json(*campaign(cli, "mine.py:attention", "mutant-scale-twice"), status=1)) == {"scale": "new"}


@pytest.mark.parametrize("narrower", ["when = \"dtype == 'f32'\"\n", 'versions = { numpy = "<1" }\n'])
def test_an_entry_covers_only_its_own_cases_and_versions(cli, narrower):
    nightly = campaign(cli, "plain.py:narrow_window")
    [finding] = cli.json(*nightly, status=1)["findings"]
    entry = f'backend = "plain.py:*"\ncause = "window"\nreason = "known"\nreproducer = "{finding["reproducer"]}"\n'
    cli.write("known.toml", f"[[known]]\n{entry}")
    cli(*nightly)
    cli.write("known.toml", f"[[known]]\n{entry}{narrower}")
    cli(*nightly, status=1)


def test_a_changed_version_is_reported(cli):
    nightly = campaign(cli, "mine.py:attention", budget="cases = 10")
    cli.write("mine.py", "import kernels" + MINE.format("correct"))
    cli.write("kernels.py", "__version__ = '1.0'")
    cli(*nightly)
    cli.write("kernels.py", "__version__ = '1.10'")
    assert cli.json(*nightly)["version_changes"] == ["mine.py:attention: kernels 1.0 is now 1.10"]


def test_three_shards_merge_to_one_run_and_a_missing_one_is_named(cli):
    nightly = campaign(cli, "plain.py:two_faults", "decode", budget="cases = 400")
    whole = cli.json(*nightly, "--corpus", "whole", status=1)
    for shard in range(3):
        cli(*nightly, "--shard", f"{shard}/3", "--reports", f"shards/{shard}", "--corpus", f"found/{shard}", status=1)
    assert outcome(cli.json("merge", "shards", status=1)) == outcome(whole)
    assert "missing shard 1/3" in cli.error("merge", "shards/0", "shards/2")
    assert "twice" in cli.error("merge", "shards", "shards/0")


def test_twenty_kills_lose_nothing_and_the_campaign_ends_as_an_unbroken_one(cli):
    nightly = campaign(cli, "plain.py:two_faults", "mutant-pages-in-order", budget="cases = 1200")
    unbroken = cli.json(*nightly, "--corpus", "unbroken", "--reports", "unbroken-reports", status=1)
    moments, saved = random.Random(0), {}
    for _ in range(20):
        with cli.start(*nightly) as process:
            time.sleep(moments.uniform(0.02, 1) * unbroken["seconds"] / 6)
            process.send_signal(moments.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            process.communicate()
        files = {path: json.loads(path.read_text()) for path in cli.folder.rglob("*.json")}
        assert saved.items() <= files.items()
        saved = {path: contents for path, contents in files.items() if path.name != "run.json"}
    assert outcome(cli.json(*nightly, status=1)) == outcome(unbroken)
    assert processes_in(cli.folder) == []


def stopped_at_a_finding(cli, nightly):
    with cli.start(*nightly, "--json") as process:
        assert any(line.startswith("found") for line in process.stderr)
        process.terminate()
        return json.loads(process.communicate()[0])


def test_a_stopped_campaign_resumes_where_it_was(cli):
    nightly = campaign(cli, "plain.py:narrow_window", budget="cases = 4000")
    stopped = stopped_at_a_finding(cli, nightly)
    assert not stopped["finished"] and 0 < stopped["cases"] < 4000
    done = cli(*nightly, "--json", status=1)
    assert f"after {stopped['cases']} case" in done.stderr
    assert json.loads(done.stdout)["cases"] == 4000


def test_a_finding_that_is_accepted_through_a_copy_is_known_when_the_run_resumes(cli):
    nightly = campaign(cli, "plain.py:narrow_window", budget="cases = 4000")
    [finding] = stopped_at_a_finding(cli, nightly)["findings"]
    cli("accept", cli.write("kept.json", (cli.folder / finding["reproducer"]).read_text()), "--reason", "reported")
    assert [each["status"] for each in cli.json(*nightly)["findings"]] == [{"known": "reported"}]


def test_a_full_disk_is_never_green_and_leaves_no_broken_file(cli):
    no_room = ["sh", "-c", 'trap "" XFSZ; ulimit -f 2; exec "$@"', "sh"]
    cli("run", "--backend", "plain.py:correct", "--cases", 1)
    nightly = campaign(cli, "plain.py:narrow_window")
    assert "cannot write" in cli.error(*nightly, prefix=no_room)
    assert all(json.loads(path.read_text()) for path in cli.folder.rglob("*.json"))
    assert cli.json(*nightly, status=1)["cases"] == 300


def test_two_runs_can_share_a_corpus(cli):
    nightly = campaign(cli, "plain.py:two_faults")
    runs = [cli.start(*nightly) for _ in range(2)]
    assert [(run.communicate(), run.returncode)[1] for run in runs] == [1, 1]
    assert len(cli.json("replay", "corpus", status=1)["findings"]) == 2


def test_a_worker_that_is_killed_for_memory_is_replaced(cli):
    cli.write(
        "mine.py", MINE.format("correct").replace("return", "next(calls) < 40 or os.kill(os.getpid(), 9); return")
    )
    cli.write("mine.py", "import itertools, os\ncalls = itertools.count()" + (cli.folder / "mine.py").read_text())
    assert cli.json(*campaign(cli, "mine.py:attention", budget="cases = 200"))["backends"][0]["failed"] == 0


def test_cases_stay_near_a_model_and_each_back_end_has_its_own_environment(cli):
    config = {"num_attention_heads": 14, "num_key_value_heads": 2, "hidden_size": 14 * 88, "sliding_window": 38}
    cli.write("model/config.json", json.dumps(config))
    logged = "print(q.shape[1] // k.shape[1], q.shape[3], window, file=open(os.environ['LOG'], 'a')); return"
    cli.write("mine.py", "import os" + MINE.format("correct").replace("return", logged))
    cli(*campaign(cli, 'mine.py:attention"\nenv.LOG = "log', budget='cases = 200\nmodels = ["model"]'))
    lines = (cli.folder / "log").read_text().splitlines()
    assert 0.6 <= sum(line.startswith("7 88 ") for line in lines) / len(lines) < 0.9
    assert "7 88 (37, None)" in lines


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('cases = 5\n\ntiemout = "3s"', "line 3: unknown key `tiemout`; did you mean `timeout`?"),
        ('cases = 5\n[[backend]]\nname = "flash"\npyhton = "x"', "line 4: unknown key `pyhton`; did you mean `python`"),
        ('[[backend]]\nname = "flash"', "no budget"),
        ("cases = 5", "no back end"),
        ('time = "1 fortnight"', "line 1"),
        ('cases = 5\nknown = "absent.toml"\n[[backend]]\nname = "flash"', "cannot read absent.toml"),
    ],
)
def test_a_bad_campaign_file(cli, text, words):
    assert words in cli.error("campaign", cli.write("bad.toml", text).name)


@pytest.mark.parametrize(
    ("accepted", "worse"),
    [("not_causal_with_a_window", "never_causal"), ("slightly_small", "slightly_small_and_row_70_copied")],
)
def test_an_accepted_fault_does_not_cover_a_wider_or_a_larger_one(cli, accepted, worse):
    nightly = campaign(cli, "mine.py:attention")
    cli.write("mine.py", MINE.format(accepted))
    cli("accept", *(each["reproducer"] for each in cli.json(*nightly, status=1)["findings"]), "--reason", "harmless")
    cli(*nightly)
    cli.write("mine.py", MINE.format(worse))
    cli(*nightly, status=1)


def test_a_worker_that_leaks_is_replaced(cli):
    leak = "kept.append(b'x' * (8 << 20)); print(os.getpid(), file=open('pids', 'a')); return"
    cli.write("mine.py", "import os\nkept = []" + MINE.format("correct").replace("return", leak))
    cli(*campaign(cli, "mine.py:attention", budget="cases = 400\njobs = 1"))
    assert len(set((cli.folder / "pids").read_text().split())) > 1


def test_failures_that_look_like_one_finding_and_are_another_are_not_all_shrunk(cli):
    cli.write(
        "two.py",
        "import plain\n@plain.numpy\ndef attention(q, k, v, *, scale):\n"
        "    with open('calls', 'a') as calls:\n        calls.write('.')\n"
        "    is_broken = q.shape[2] >= 17 or k.shape[2] >= 33\n"
        "    return plain.attend(q, k, v, float('nan') if is_broken else scale, True)\n",
    )
    cli.finding("two.py:attention", "--kv-lens", "1-4", "--q-lens", "1-20", "--fail-fast")
    calls = cli.folder / "calls"
    one_investigation = calls.stat().st_size
    # Every case has what the first finding needs, and shrinks to the second.
    limits = 'cases = 200\nlimits = { q_lens = "17-20", kv_lens = "33-40" }'
    record = cli.json(*campaign(cli, "two.py:attention", budget=limits), status=1)
    assert [each["shape"]["kv_len"] for each in record["findings"]] == [1, 33]
    assert calls.stat().st_size < 40 * one_investigation
