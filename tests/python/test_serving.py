"""Quantised caches, chunks, a function's own parameters and bitwise promises."""

import subprocess
import sys

import pytest
import torch

import attnfuzz


def exported(cli, reproducer, *flags):
    script = cli.write("repro.py", cli("export", reproducer, *flags).stdout)
    return subprocess.run([sys.executable, "-I", script], capture_output=True, text=True, cwd=cli.folder)


@pytest.mark.parametrize(
    ("function", "features"),
    [("every_descale", ["e4m3", "e5m2", "int8", "descale"]), ("chunked", ["chunk"]), ("steady", ["right-padding"])],
)
def test_correct_code_raises_no_alarm(cli, function, features):
    [backend] = cli.json("run", "-b", f"serving.py:{function}", "--cases", 1500)["backends"]
    assert backend["passed"] > 0.9 * 1500 and all(backend["exercised"][each] > 100 for each in features)


@pytest.mark.parametrize(
    ("function", "cause", "words", "correct"),
    [
        ("swapped", "descale", "are swapped", "every_descale"),
        ("numpy_without_v_descale", "descale", "V's descale is ignored", "every_descale"),
        ("chunked_from_the_first_query", "chunk", "counted from the first query", "chunked"),
        ("wrong_in_four_splits", "gain", "It needs splits = 4, and passes with 1 and 2.", "chunked"),
    ],
)
def test_a_fault_is_named_replayed_and_exported(cli, function, cause, words, correct):
    finding = cli.finding(f"serving.py:{function}", "--fail-fast")
    assert finding["cause"] == cause and words in finding["detail"], finding["detail"]
    cli("replay", finding["reproducer"], status=1)
    cli("replay", finding["reproducer"], "--backend", f"serving.py:{correct}")
    assert "AssertionError: out is" in exported(cli, finding["reproducer"]).stderr
    assert exported(cli, finding["reproducer"], "--backend", f"serving.py:{correct}").stdout == "ok\n"


def test_a_descale_that_is_two_percent_off_on_one_head_is_caught(cli):
    assert cli.finding("serving.py:slightly_off", "--fail-fast", "--dtypes", "f16", cases=20)["kind"] == "mismatch"


def test_an_accepted_fault_does_not_cover_a_value_of_a_parameter_that_used_to_pass(cli):
    cli("accept", cli.finding("serving.py:wrong_in_four_splits", "--fail-fast")["reproducer"], "--reason", "for now")
    cli.write("night.toml", 'cases = 100\ncorpus = "night"\n[[backend]]\nname = "serving.py:wrong_in_four_splits"')
    cli("campaign", "night.toml", "--seed", 0)
    cli("campaign", "night.toml", "--seed", 0, env={"SECOND": "1"}, status=1)


@pytest.mark.parametrize(
    ("function", "kind", "words", "batch"),
    [
        ("alternates", "nondeterministic", "made again", 1),
        ("needs_a_batch", "batch-dependent", "run alone", 3),
        ("reads_padding", "batch-dependent", "", 1),
    ],
)
def test_one_bit_breaks_a_promise(cli, function, kind, words, batch):
    finding = cli.finding(f"serving.py:{function}", "--fail-fast")
    assert (finding["kind"], finding["shape"]["batch"]) == (kind, batch) and words in finding["detail"]
    cli("replay", finding["reproducer"], status=1)
    cli("replay", finding["reproducer"], "--backend", "serving.py:steady")
    assert "two calls" in cli.error("export", finding["reproducer"])


def test_only_what_is_promised_is_held_to(cli):
    cli("run", "-b", "serving.py:needs_a_batch_unpromised", "--cases", 200)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
@pytest.mark.parametrize("shape", [(1,), (2, 3), (2, 3, 40)])
def test_a_quantised_capture(dtype, shape):
    torch.manual_seed(0)
    q = torch.randn(2, 3, 40, 32, dtype=torch.float16)
    k, v = (torch.randn(2, 3, 40, 32).mul(30).clamp(-127, 127).to(dtype) for _ in "kv")
    descales = {name: 0.02 + 0.03 * torch.rand(shape) for name in ("k_descale", "v_descale")}

    def output(of_k, of_v):
        wide = (x.float() * by.view(*shape, *[1] * (4 - len(shape))) for x, by in ((k, of_k), (v, of_v)))
        return torch.nn.functional.scaled_dot_product_attention(q.float(), *wide, is_causal=True).half()

    attnfuzz.assert_attention(output(*descales.values()), q, k, v, causal=True, **descales)
    with pytest.raises(AssertionError, match="are swapped"):
        attnfuzz.assert_attention(output(*reversed(descales.values())), q, k, v, causal=True, **descales)
    with pytest.raises(ValueError, match="store `k_descale` and `v_descale`"):
        attnfuzz.assert_attention(output(*descales.values()), q, k, v, causal=True)


def test_a_chunked_capture():
    torch.manual_seed(0)
    (q, k, v), at = torch.randn(3, 1, 2, 50, 16), torch.arange(50)
    seen = (at[:, None] >= at) & (at[:, None] // 16 == at // 16)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen)
    attnfuzz.assert_attention(out, q, k, v, causal=True, chunk=16)
    with pytest.raises(AssertionError, match="20 behaves as 16"):
        attnfuzz.assert_attention(out, q, k, v, causal=True, chunk=20)
