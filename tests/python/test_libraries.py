"""Every library that runs without a GPU, through its adapter."""

import json

import pytest
import torch
from conftest import ROOT

# Enough for each route to have a turn. Those that compile for each shape get through few shapes.
CASES = {
    "torch-math": 1500,
    "torch-cpu-flash": 1500,
    "transformers-eager": 800,
    "transformers-sdpa": 800,
    "onnxruntime-attention": 800,
    "onnxruntime-gqa": 800,
    "onnxruntime-mha": 800,
    "mlx": 800,
    "flex-eager": 160,
    "flex-compiled": 50,
    "jax": 400,
    "pallas-gpu": 200,
    "pallas-tpu": 100,
    "vllm-flash-attn": 300,
    "vllm-triton-unified": 60,
    "vllm-triton-decode": 60,
    "vllm-triton-prefill": 20,
    "vllm-triton-prefix": 30,
    "vllm-triton-sparse": 10,
    "vllm-triton-merge": 100,
    "sglang-sparse": 30,
    "sglang-extend": 30,
    "sglang-decode": 60,
    "sglang-prefill": 30,
}


@pytest.mark.parametrize("library", CASES)
def test_a_library_is_judged_and_shows_only_its_known_faults(cli, library):
    known = json.dumps(str(ROOT / "known.toml"))
    settings = f'cases = {CASES[library]}\nseed = 0\njobs = 1\ntimeout = "2m"\nknown = {known}\nlimits.max_len = 600\n'
    record = cli.json("campaign", cli.write("one.toml", f'{settings}[[backend]]\nname = "{library}"'))
    [backend] = record["backends"]
    assert backend["passed"] + backend["failed"] >= 0.9 * CASES[library]
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    assert [each for each in record["fixed"] if is_avx2 or "-avx2-" not in each["reproducer"]] == []


def test_lanes_that_sum_a_score_apart_raise_no_alarm(cli):
    assert sum(each["passed"] for each in cli.json("replay", ROOT / "corpus/rounding")["backends"]) == 4


def test_backends_says_what_runs_here_and_what_to_install_for_the_rest(cli):
    rows = cli.json("backends", "-b", "flash", "-b", "mlx", "-b", "flash-attn-2")["backends"]
    assert [each["available"] for each in rows] == [True, True, False]
    assert "pip install" in rows[2]["here"]


def test_probe_tells_two_conventions_apart(cli):
    mlx, pallas = cli.json("probe", "--backend", "mlx", "--backend", "pallas-gpu")["backends"]
    assert mlx["causal_alignment"] == "bottom-right" and pallas["causal_alignment"].startswith("top-left")
    assert pallas["default_scale"].startswith("1") and pallas["ran_on"] == "emulated on the CPU"
