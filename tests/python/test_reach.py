"""Faults that need a real caller's sizes, an earlier call or many rows, and what is said about them."""

import pytest
from conftest import exported


def finding(cli, function, cases=3000):
    return cli.finding(
        function if ":" in function else f"shipped.py:{function}", "--fail-fast", "--jobs", 1, cases=cases
    )


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("few_queries", "at most 8 queries"),
        ("whole_tiles", "a multiple of 128 keys"),
        ("half_a_tile", "128n + 64 keys"),
        ("large_group", "33"),
        ("many_sequences", "257 sequences"),
        ("long_cache", "65537 keys"),
        ("zero_stride", "stride of 0"),
    ],
)
def test_a_fault_of_some_sizes_is_reached_and_they_are_named(cli, function, words):
    found = finding(cli, function)
    assert words in found["detail"] and "extreme" not in found["detail"]
    cli("replay", found["reproducer"], status=1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [("bias_is_clamped", "bias"), ("nan_from_a_negative_scale", "scale"), ("halves.py:product_overflows", "precision")],
)
def test_the_one_thing_that_a_failure_needs_is_its_cause(cli, function, cause):
    assert finding(cli, function)["cause"] == cause


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("keeps_the_last_scale", "fails after a call with the same shapes and another scale"),
        ("halves.py:cuts_its_output", "biased toward zero"),
        ("halves.py:scale_a_little_off", "too large"),
        ("zero_stride", "stride of 0"),
    ],
)
def test_the_reproducer_and_its_export_hold_all_that_the_failure_needs(cli, function, words):
    found = finding(cli, function)
    assert words in found["detail"]
    cli("replay", found["reproducer"], status=1)
    assert "AssertionError" in exported(cli, found["reproducer"]).stderr
    correct = "halves.py:rounds_to_nearest" if "bf16" in found["case"] else "shipped.py:correct"
    cli("replay", found["reproducer"], "--backend", correct)
    assert exported(cli, found["reproducer"], "--backend", correct).returncode == 0


def test_a_random_failure_is_given_a_rate_and_no_conditions(cli):
    found = finding(cli, "raises_now_and_then")
    assert "whatever the case" in found["detail"] and "It needs" not in found["detail"]
    cli("replay", found["reproducer"], status=1)


def test_an_epsilon_is_named_and_can_be_declared(cli):
    assert "epsilon=" in finding(cli, "epsilon_undeclared")["detail"]
    cli("run", "--backend", "shipped.py:epsilon_declared", "--cases", 1000)


def test_correct_code_passes_the_bias_test_and_is_told_of_a_tighter_model(cli):
    assert 'precision="f32-scores"' in cli("run", "--backend", "halves.py:rounds_to_nearest", "--cases", 1500).stdout


def test_two_faults_are_two_findings_and_the_one_that_a_model_meets_comes_first(cli):
    first, second = cli.findings("shipped.py:two_faults", cases=1000)
    assert (first["kind"], second["kind"]) == ("mismatch", "non-finite")


def test_long_keys_come_with_few_queries(cli):
    done = cli("run", "--backend", "shipped.py:correct", "--kv-lens", "33000-40000", "--cases", 20, "--time", "10m")
    assert "No findings in 20" in done.stdout


def test_keys_may_be_hidden_with_the_lowest_value(cli):
    cli("run", "--backend", "halves.py:hides_with_the_lowest_value", "--cases", 2000)
