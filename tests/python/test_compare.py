"""`compare` tells a less accurate rewrite from one that only rounds otherwise."""

import pytest
import torch
from conftest import RUNS_SLOW_TESTS
from functions import rewrites
from safetensors.torch import save_file
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuzz


def test_truncated_weights_are_flagged_with_their_bias(cli):
    done = cli("compare", "rewrites.py:fused", "rewrites.py:truncated_weights", status=1)
    sentence = done.stdout.splitlines()[0]
    assert "truncated_weights is less accurate than rewrites.py:fused" in sentence and "toward zero" in sentence
    assert "<svg" in next(cli.folder.glob("reports/runs/*/report.html")).read_text()
    assert "is more accurate" in cli("compare", "rewrites.py:truncated_weights", "rewrites.py:fused").stdout


def test_a_larger_error_is_flagged_unless_the_margin_allows_it(cli):
    pair = "rewrites.py:fused", "rewrites.py:rounded_four_times"
    ratios = [group["rms_ratio"] for group in cli.json("compare", *pair, status=1)["groups"]]
    assert len(ratios) == 4 and all(1.3 < it["low"] < it["value"] < it["high"] < 1.9 for it in ratios)
    cli("compare", *pair, "--margin", "90%")


def test_an_equally_accurate_rewrite_is_never_flagged(tmp_path):
    for seed in range(20 if RUNS_SLOW_TESTS else 4):
        record = attnfuzz.compare(rewrites.fused, rewrites.as_accurate, seed=seed, reports=tmp_path)
        assert all(0.2 < group["same_bits"] < 0.9 for group in record["groups"])


def test_a_kernel_gives_its_own_bits_and_its_gradients_are_compared(cli):
    record = cli.json("compare", "flash", "flash", "--dtypes", "f16", "--max-len", 64, "--cases", 6)
    assert "the same bits" in record["sentence"] and record["old"]["ran_on"].startswith("virtual GPU")
    assert {group["tensor"] for group in record["groups"]} == {"out", "dq", "dk", "dv"}


def test_a_rewrite_that_gives_nan_is_flagged(tmp_path):
    with pytest.raises(AssertionError, match=r"nan_when_decoding is wrong where fused is not: out.* is NaN"):
        attnfuzz.compare(rewrites.fused, rewrites.nan_when_decoding, reports=tmp_path)


def test_what_cannot_be_compared_is_an_error(cli):
    assert "no ordinary case in common" in cli.error("compare", "rewrites.py:fused", "flash", "--dtypes", "f32")
    cli.write(
        "short.py", "import rewrites\n@rewrites.halves\ndef f(q, k, v):\n    raise NotImplementedError('too long')"
    )
    assert "4 of 4 dtypes and lengths could not" in cli.error("compare", "rewrites.py:fused", "short.py:f")
    assert "name one" in cli.error("compare", "flash", "mutant-large-*")


def test_check_gives_the_same_figures_for_several_outputs(cli):
    q, k, v = torch.randn(3, 2, 4, 64, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    outputs = {"out": sdpa(q, k, v), "out_eager": (q @ k.mT * 32**-0.5).softmax(-1) @ v}
    save_file({name: x.clone() for name, x in {"q": q, "k": k, "v": v, **outputs}.items()}, cli.folder / "layer")
    fused, eager = cli.json("check", "layer")["accuracy"]
    exact = sdpa(q.double(), k.double(), v.double())
    error = float((outputs["out"] - exact).norm() / exact.norm())
    assert fused["figures"]["rms"]["value"] == pytest.approx(error, rel=0.03)
    assert eager["beside_the_first"]["rms_ratio"]["low"] > 1.5 and "RMS ratio" in cli("check", "layer").stdout
