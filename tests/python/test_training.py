"""Gradients, the log-sum-exp, score modifiers and large indices, through a user's function."""

import pytest
import torch
from conftest import exported

import attnfuzz


def test_eager_autograd_raises_no_alarm(cli):
    record = cli.json("run", "-b", "training.py:eager", "-b", "training.py:softmax_by_hand", "--cases", 1000)
    assert all(each["passed"] > 0.85 * 1000 for each in record["backends"])
    assert all(record["backends"][0]["exercised"][each] > 50 for each in ("gradients", "lse", "bias", "alibi", "sinks"))


@pytest.mark.parametrize(
    ("fault", "flags", "tensor", "cause"),
    [
        ("detached_keys", [], "dk", None),
        ("lse_in_base_2", [], "lse", "lse"),
        ("bias_before_scale", [], "out", "bias"),
        ("offsets_in_32_bits", ["--large-indices"], "out", "index"),
    ],
)
def test_a_fault_names_its_tensor_and_exports_as_a_script(cli, fault, flags, tensor, cause):
    finding = cli.finding(f"training.py:{fault}", *flags, cases=150)
    assert (finding["tensor"], finding["cause"]) == (tensor, cause)
    assert f"AssertionError: {tensor} is" in exported(cli, finding["reproducer"]).stderr
    mended = exported(cli, finding["reproducer"], "--backend", "training.py:eager")
    assert mended.stdout == "ok\n", mended.stderr


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("dq_too_large", "gain", "In dQ: Every value is 1.01 times what it should be."),
        ("dk_scaled_twice", "scale", "In dK: The gradient is multiplied by the scale twice."),
        ("heads_averaged", "heads", "are averaged, where they should be summed."),
    ],
)
def test_a_gradient_that_is_a_multiple_of_the_right_one_is_not_put_down_to_precision(cli, fault, cause, words):
    finding = cli.finding(f"training.py:{fault}", "--fail-fast")
    assert finding["cause"] == cause and words in finding["detail"]


def test_probe_measures_the_base_of_the_log_sum_exp(cli):
    eager, base_2 = cli.json("probe", "-b", "training.py:eager", "-b", "training.py:lse_in_base_2")["backends"]
    assert (eager["lse_base"], eager["empty_lse"]) == ("natural", "-inf")
    assert 'lse="base-2"' in base_2["decorator"]


def test_captured_gradients_and_log_sum_exp_are_judged():
    torch.manual_seed(0)
    q, k, v, d_out = (torch.randn(2, 4, 40, 16).half().requires_grad_() for _ in range(4))
    bias = torch.randn(4, 40, 40).half()
    scores = q.float() @ k.float().mT / 4 + bias
    out, lse = (scores.softmax(-1) @ v.float()).half(), scores.logsumexp(-1)
    right = dict(zip(["dq", "dk", "dv"], torch.autograd.grad(out, (q, k, v), d_out))) | {"lse": lse, "bias": bias}
    attnfuzz.assert_attention(out, q, k, v, d_out=d_out, **right)
    for wrong, words in [
        ({"dk": right["dk"] * 4}, "In dK: The gradient is not multiplied by the scale"),
        ({"lse": lse * 1.442695}, "base 2"),
        ({"bias": -bias}, "The bias has the wrong sign"),
    ]:
        with pytest.raises(AssertionError, match=words):
            attnfuzz.assert_attention(out, q, k, v, d_out=d_out, **right | wrong)


def test_gradients_of_its_own_are_never_passed_over_for_autograds(cli):
    finding = cli.finding("training.py:own_gradients_without_d_out", "--fail-fast")
    assert finding["kind"] == "bad-output" and "`d_out`" in finding["message"]
