"""`assert_attention` and `fuzz`, and the first on a real model's activations."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuzz


def test_fuzz_takes_lambdas_and_closures(tmp_path):
    def scaled_by(factor):
        return lambda q, k, v, scale: sdpa(q, k, v, scale=scale * factor)

    assert attnfuzz.fuzz(scaled_by(1), cases=200, corpus=tmp_path)["backends"][0]["passed"] > 180
    with pytest.raises(AssertionError, match="The scale is 2 times what it should be"):
        attnfuzz.fuzz(scaled_by(2), cases=200, corpus=tmp_path)
    with pytest.raises(ValueError, match="unknown field `gqaa`"):
        attnfuzz.fuzz(scaled_by(1), gqaa=True)


def test_fuzz_takes_the_flags_of_run_as_keywords(tmp_path):
    flags = {"max_len": 9, "dtypes": "f16", "head_dim": [8], "shard": "0/2", "jobs": 1, "fail_fast": True}
    record = attnfuzz.fuzz({"a": lambda q, k, v: sdpa(q, k, v)}, cases=60, reports=tmp_path, device="virtual", **flags)
    reached = record["backends"][0]["reached"]
    assert record["cases"] == 30 and max(map(max, reached.values())) > 1 and list(tmp_path.glob("*/report.html"))
    assert reached["head-dim"] == [8, 8] and reached["kv-len"][1] <= 9


FACTOR = 1


def by_scale(q, k, v, scale):
    return sdpa(q, k, v, scale=FACTOR * scale)


def wrapped_to_double(function):
    @functools.wraps(function)
    def wrapper(*inputs, scale):
        return function(*inputs, scale=2 * scale)

    return wrapper


def in_a_closure():
    factors, settings = (torch.tensor(1.0), 2), {"attend": functools.partial(sdpa, dropout_p=0.0)}
    return [lambda q, k, v: v, lambda q, k, v, scale: settings["attend"](q, k, v, scale=scale * factors[1])][1]


def printed(function, **keywords):
    with pytest.raises(AssertionError) as failure:
        attnfuzz.fuzz(function, fail_fast=True, **keywords)
    return dict(line.strip().partition(": ")[::2] for line in str(failure.value).splitlines())


@pytest.mark.parametrize("function", [wrapped_to_double(by_scale), in_a_closure()])
def test_the_commands_of_a_failure_work_as_printed(tmp_path, monkeypatch, function):
    monkeypatch.chdir(tmp_path)
    shell = functools.partial(subprocess.run, shell=True, cwd="/", capture_output=True, text=True)
    replayed = shell(printed(function)["replay"])
    assert replayed.returncode == 1 and "FINDING" in replayed.stdout, replayed.stderr
    [file] = tmp_path.glob("corpus/found/*.json")
    exported = shell(f"$ATTNFUZZ_BIN export {file} --python {sys.executable} > {tmp_path}/repro.py")
    assert "AssertionError: out is" in shell(f"{sys.executable} -I {tmp_path}/repro.py").stderr, exported.stderr


def test_a_function_that_no_file_can_hold_gets_no_command_that_would_fail(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "FACTOR", 2)
    assert "replay" not in printed(by_scale, corpus=tmp_path)
    unsaved = (each for each in [2])
    lines = printed(lambda q, k, v, scale: sdpa(q, k, v, scale=2 * scale * bool(unsaved)), corpus=tmp_path)
    assert "replay" not in lines and any("refers to a generator" in line for line in lines)


def test_assert_attention_takes_numpy_arrays():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 2, 9, 8)).astype(np.float32)
    out = sdpa(*map(torch.from_numpy, (q, k, v)), is_causal=True).numpy()
    attnfuzz.assert_attention(out, q, k, v, causal=True)
    with pytest.raises(AssertionError, match="Causal masking is applied though it was not asked for"):
        attnfuzz.assert_attention(out, q, k, v)
    with pytest.raises(ValueError, match="shapes disagree"):
        attnfuzz.assert_attention(out, q, k[:, :, :3], v)


@pytest.fixture(scope="module")
def layers():
    """Q, K, V and the output of some layers of GPT-2 in bf16, on 256 tokens of Python's own documentation."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    captured = []

    def capture(module, q, k, v, mask, **options):
        captured.append((q, k, v, sdpa(q, k, v, is_causal=True)))
        return captured[-1][3].transpose(1, 2), None

    AttentionInterface.register("capture", capture)
    name = "distilbert/distilgpt2"
    model = AutoModel.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="capture")
    from pydoc_data.topics import topics

    with torch.no_grad():
        model(AutoTokenizer.from_pretrained(name)(topics["execmodel"][:4000], return_tensors="pt").input_ids[:, :256])
    return captured[::2]


def eager(q, k, v, seen, factor=1.0):
    return (q @ k.mT * (factor / 8)).masked_fill(~seen, -torch.inf).softmax(-1) @ v


def fused(q, k, v, seen, factor=1.0):
    return sdpa(q, k, v, attn_mask=seen, scale=factor / 8)


def band(left):
    distance = torch.arange(256)[:, None] - torch.arange(256)
    return (distance >= 0) & (distance <= left)


@pytest.mark.parametrize("attend", [eager, fused])
def test_real_activations_pass_when_right_and_small_faults_are_named(layers, attend):
    for q, k, v, out in layers:
        attnfuzz.assert_attention(out, q, k, v, causal=True)
        attnfuzz.assert_attention(attend(q, k, v, band(256)), q, k, v, causal=True)
        attnfuzz.assert_attention(attend(q, k, v, band(128)), q, k, v, window=(128, 0))
        with pytest.raises(AssertionError, match="cause: window"):
            attnfuzz.assert_attention(attend(q, k, v, band(127)), q, k, v, window=(128, 0))
        with pytest.raises(AssertionError, match="cause: scale"):
            attnfuzz.assert_attention(attend(q, k, v, band(256), 1.1), q, k, v, causal=True)


@pytest.mark.parametrize("attend", [eager, fused])
def test_a_broken_cache_mask_on_real_activations_is_named(layers, attend):
    for q, k, v, _ in layers:
        last, used = q[:, :, -1:], torch.arange(320)[None] < 256
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 64)) for x in (k, v))
        attnfuzz.assert_attention(attend(last, k, v, used), last, k, v, kv_end=256)
        with pytest.raises(AssertionError, match="cause: padding"):
            attnfuzz.assert_attention(attend(last, k, v, used | True), last, k, v, kv_end=256)
