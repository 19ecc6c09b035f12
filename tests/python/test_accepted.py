"""An accepted fault covers itself, and nothing else."""

import json

import pytest
import tomllib
from conftest import ROOT, sample

MUTANTS = tomllib.loads((ROOT / "kernels/mutants.toml").read_text())
# An accepted fault, and second faults that look like it: the same cause, option, sizes or symptom.
PAIRS = {
    "window-zero-is-off": ["causal-without-diagonal", "causal-dropped-with-mask"],
    "splits-merged-unscaled": ["window-per-split", "sink-in-every-split", "key-index-in-12-bits"],
    "lse-zero-when-empty": ["lse-without-maximum", "empty-split-unwritten"],
    "nan-through-zero-weight": ["static-cache", "no-maximum"],
    "scale-loses-sign": ["scale-exp2-without-log2e", "narrow-accumulator"],
    "value-dim-as-head-dim": ["v-assumed-dense", "nan-through-zero-weight"],
    "last-key-lost": ["window-skips-first-tile", "head-tail-lost", "last-row-unwritten"],
    "no-rescale": ["last-key-lost", "empty-first-tile"],
    "empty-row-nan": ["empty-first-tile", "backward-padding-unwritten"],
    "backward-dq-overwritten": ["backward-dk-unscaled", "backward-softcap-slope"],
}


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


@pytest.mark.parametrize("function", ["odd_lengths", "lone_last_key"])
def test_the_same_symptom_at_lengths_that_used_to_pass_is_new(cli, function):
    accept_first(cli, f"second_faults.py:{function}")
    for seed in range(3):
        cli("campaign", "night.toml", "--seed", seed)
    cli("campaign", "night.toml", "--seed", 0, env={"SECOND": "more"}, status=1)


def test_any_failure_covers_what_its_condition_names_and_needs_one(cli):
    accept_first(cli, "second_faults.py:gives_nan")
    entry = (cli.folder / "known.toml").read_text().replace("[[known]]", "[[known]]\nany_failure = true")
    cli.write("known.toml", entry)
    assert "`any_failure` needs a `when`" in cli.error("campaign", "night.toml")
    cli.write("known.toml", entry.replace("[[known]]", '[[known]]\nwhen = "head_dim == 8"'))
    cli("campaign", "night.toml", "--seed", 0, env={"SECOND": "dtype"})
    cli("campaign", "night.toml", "--seed", 0, env={"SECOND": "size"}, status=1)


def test_a_condition_may_name_the_wrong_tensor_and_the_size_of_its_error(cli):
    accept_first(cli, "second_faults.py:slightly_off")
    entry = (cli.folder / "known.toml").read_text()
    for tensor, second, status in [("out", "", 0), ("out", "gross", 1), ("dv", "", 1)]:
        when = f"any_failure = true\nwhen = \"wrong == '{tensor}' and times_bound < 1000\""
        cli.write("known.toml", entry.replace("[[known]]", f"[[known]]\n{when}"))
        cli("campaign", "night.toml", "--seed", 0, "--corpus", tensor + second, env={"SECOND": second}, status=status)


def plant(cli, *mutants):
    kernel = MUTANTS[mutants[0]]["kernel"]
    source = "".join(path.read_text() for path in sorted(ROOT.glob(f"kernels/{kernel}*.cu")))
    for text, replacement in (edit for mutant in mutants for edit in MUTANTS[mutant]["edits"]):
        assert source.count(text) == 1
        source = source.replace(text, replacement)
    # A long index list gives a fault of the splits a rare second form, which would have to be accepted too.
    cli.write("kernel.cu", source.replace('"kv_indices", ', ""))


@pytest.mark.parametrize("first", sample(PAIRS, len(PAIRS)))
def test_a_kernels_accepted_fault_is_green_alone_and_red_beside_a_second(cli, first):
    cli.write("night.toml", 'cases = 600\njobs = 1\nshrink_time = "5s"\n[[backend]]\nname = "kernel.cu"')
    plant(cli, first)
    findings = cli.json("campaign", "night.toml", "--seed", 0, status=1)["findings"]
    cli("accept", *(each["reproducer"] for each in findings), "--reason", "for now")
    for seed in sample(range(1, 6), 2):
        cli("campaign", "night.toml", "--seed", seed)
    for second in sample(PAIRS[first], 2):
        plant(cli, first, second)
        cli("campaign", "night.toml", "--seed", 1, "--corpus", second, status=1)


def test_an_entry_for_another_device_or_vector_width_neither_covers_nor_is_fixed(cli):
    accept_first(cli, "second_faults.py:gives_nan")
    entry, statuses = (cli.folder / "known.toml").read_text(), []
    for line in ['device = "cpu"', 'device = "H100"', *(f"vector_bits = {bits}" for bits in (128, 256, 512))]:
        cli.write("known.toml", entry.replace("[[known]]", f"[[known]]\n{line}"))
        with cli.start("campaign", "night.toml", "--seed", 0) as process:
            process.communicate()
        statuses.append(process.returncode)
    assert (statuses[:2], sorted(statuses[2:])) == ([0, 1], [0, 1, 1])
    cli.write("known.toml", entry.replace("[[known]]", '[[known]]\ndevice = "H100"'))
    cli.write("second_faults.py", "from plain import correct as gives_nan")
    assert cli.json("campaign", "night.toml", "--corpus", "empty")["fixed"] == []


@pytest.mark.parametrize(
    ("function", "seconds"),
    [("halves.py:cuts_its_output", ["scale", "gain"]), ("shipped.py:keeps_the_last_scale", ["long"])],
)
def test_an_accepted_bias_or_stale_plan_covers_only_itself(cli, function, seconds):
    accept_first(cli, function)
    cli("campaign", "night.toml", "--seed", 1)
    for second in seconds:
        cli("campaign", "night.toml", "--seed", 1, "--corpus", second, env={"SECOND": second}, status=1)
