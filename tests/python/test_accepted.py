"""An accepted fault covers itself, and nothing else."""

import json

import pytest


def accept_first(cli, backend):
    cli("accept", cli.finding(backend, "--fail-fast")["reproducer"], "--reason", "for now")
    cli.write("night.toml", f'cases = 400\ncorpus = "night"\n[[backend]]\nname = {json.dumps(backend)}')


@pytest.mark.parametrize("function", ["gives_nan", "raises"])
def test_the_same_symptom_elsewhere_is_new(cli, function):
    accept_first(cli, f"second_faults.py:{function}")
    for seed in range(2):
        [known] = cli.json("campaign", "night.toml", "--seed", seed)["findings"]
        assert known["hits"] > 3
    for second in ["size", "dtype", "everywhere", *["code"] * (function == "raises")]:
        cli("campaign", "night.toml", "--seed", 0, "--corpus", second, env={"SECOND": second}, status=1)


def test_any_failure_covers_what_its_condition_names_and_needs_one(cli):
    accept_first(cli, "second_faults.py:gives_nan")
    entry = (cli.folder / "known.toml").read_text().replace("[[known]]", "[[known]]\nany_failure = true")
    cli.write("known.toml", entry)
    assert "`any_failure` needs a `when`" in cli.error("campaign", "night.toml")
    cli.write("known.toml", entry.replace("[[known]]", '[[known]]\nwhen = "head_dim == 8"'))
    cli("campaign", "night.toml", "--seed", 0, env={"SECOND": "dtype"})
    cli("campaign", "night.toml", "--seed", 0, env={"SECOND": "size"}, status=1)
