"""Each library whose own host code launches its kernels on the virtual GPU, with one real case or a short campaign."""

import json
import os
import subprocess
import sysconfig

import numpy as np
import pytest
from accelerator_support import LIBRARIES
from conftest import ENVIRONMENT, ROOT, RUNS_SLOW_TESTS

SITE, CUDA = LIBRARIES / "site", LIBRARIES / "site/nvidia/cu13"
GGML = {
    "ATTNFUZZ_GGML": str(LIBRARIES / "llama-cuda"),
    "LD_LIBRARY_PATH": f"{sysconfig.get_path('purelib')}/nvidia/cu13/lib",
}
ENVIRONMENTS = {
    "flex-cuda": {},
    "flash-attn-4": {"PYTHONPATH": f"{SITE}:{LIBRARIES}/cute"},
    "flashinfer": {"PYTHONPATH": str(SITE), "PATH": f"{SITE}/bin:{os.environ['PATH']}"},
    "xformers-splitk": {"PYTHONPATH": f"{SITE}:{LIBRARIES}/older-triton"},
    "ggml-cpu": {"ATTNFUZZ_GGML": str(LIBRARIES / "llama-vulkan")},
    "ggml-cuda": GGML,
    "ggml-vulkan": {"ATTNFUZZ_GGML": str(LIBRARIES / "llama-vulkan")},
}


def environment(name):
    folder = ENVIRONMENTS[name].get("ATTNFUZZ_GGML")
    if folder and not os.path.exists(folder):
        pytest.skip("scripts/install-accelerator-libraries fetches llama.cpp only where there is micromamba")
    return ENVIRONMENTS[name]


def ordinary(cli, name, q_len, backward=False):
    """A saved case with random values and grouped heads, whose keys fill more than one tile."""
    shape = {"batch": 1, "q_heads": 2, "kv_heads": 1, "q_len": q_len, "kv_len": 150, "head_dim": 64, "value_dim": 64}
    rows, random = (
        {"q": 2 * q_len, "k": 150, "v": 150} | ({"d_out": 2 * q_len} if backward else {}),
        np.random.default_rng(0),
    )
    case = {"shape": shape, "sequences": [{"q_len": q_len, "q_offset": 0, "kv_start": 0, "kv_end": 150}]}
    for tensor, count in rows.items():
        case[tensor] = {"dtype": "f16", "rows": random.normal(size=(count, 64)).astype("f2").tolist()}
    return cli.write("ordinary.json", json.dumps({"version": 1, "backend": {"name": name}, "case": case}))


@pytest.mark.parametrize(
    ("name", "arch", "q_len", "backward"),
    [
        ("flex-cuda", "sm_90", 70, True),
        ("flash-attn-4", "sm_120", 70, True),
        ("flashinfer", "sm_80", 1, False),
        ("xformers-splitk", "sm_80", 3, False),
        ("ggml-cuda", "sm_80", 70, False),
    ],
)
def test_a_real_kernel_runs_and_is_right(cli, name, arch, q_len, backward):
    record = cli.json("replay", ordinary(cli, name, q_len, backward), "--arch", arch, env=environment(name))
    [backend] = record["backends"]
    assert backend["passed"] == 1 and backend["device"] == {"virtual": arch}


@pytest.mark.skipif(not RUNS_SLOW_TESTS, reason="each compiles for minutes: set ATTNFUZZ_SLOW=1")
@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_a_campaign_shows_only_known_faults(cli, name):
    settings = (
        f"cases = 150\nseed = 0\njobs = 1\nknown = {json.dumps(str(ROOT / 'known.toml'))}\nlimits.max_len = 200\n"
    )
    file = cli.write("one.toml", f'{settings}[[backend]]\nname = "{name}"')
    [backend] = cli.json("campaign", file, env=environment(name))["backends"]
    assert backend["passed"] + backend["failed"] >= (0.8 if name.startswith("ggml") else 0.9) * 150


def test_flex_attention_compiled_for_the_cpu_is_right(cli):
    assert cli.json("replay", ordinary(cli, "flex-compiled", 70))["backends"][0]["passed"] == 1


def test_a_missing_library_is_one_line_that_says_what_to_install(cli):
    for name, words in ("flash-attn-4", "pip install"), ("flashinfer", "pip install"), ("ggml-cpu", "ATTNFUZZ_GGML"):
        [row] = cli.json("backends", "-b", name, env={"ATTNFUZZ_GGML": ""})["backends"]
        assert not row["available"] and words in row["here"]


def test_a_hook_that_no_longer_fits_is_neither_a_finding_nor_a_pass(cli):
    cli.write("newer/xformers-9.0.dist-info/METADATA", "Name: xformers\nVersion: 9.0\n")
    checks = cli.write("newer/xformers/ops/fmha/common.py", "_built_with_cuda = False")
    function = "import attnfuzz, xformers.ops.fmha.common\nf = attnfuzz.route(lambda q, k, v: 1 / 0, device='cuda')"
    cli.write("newer/mine.py", function)
    for _ in "fails in a call", "fails as it is put in place":
        errors = cli.error("run", "-b", "newer/mine.py:f", "--cases", 3)
        assert "hooks do not fit xformers 9.0; install xformers 0.0.35" in errors
        checks.write_text("")


def test_a_kernel_files_finding_exports_as_a_cuda_program(cli):
    def output(*arguments):
        source = cli.write("repro.cu", cli("export", *arguments).stdout)
        # The virtual GPU's library comes first, so that it stands in for CUDA's.
        libraries = f"{cli.folder}/libcuda.so.1,{CUDA}/lib/libcudart.so.13"
        flags = ["-std=c++17", "-arch=compute_80", "-code=compute_80", "-cudart=none", "-cudadevrt=none"]
        subprocess.run(
            [CUDA / "bin/nvcc", *flags, source, "-o", cli.folder / "repro", "-Xlinker", libraries], check=True
        )
        env = ENVIRONMENT | {"LD_LIBRARY_PATH": f"{cli.folder}:{CUDA}/lib"}
        return subprocess.run(cli.folder / "repro", env=env, capture_output=True, text=True).stdout

    cache = {"ATTNFUZZ_CACHE": str(cli.folder / "cache")}
    cli("backends", "-b", "ggml-cuda", env=cache | {"ATTNFUZZ_GGML": "nowhere"})
    next(cli.folder.glob("cache/virtual-gpu-*.so")).rename(cli.folder / "libcuda.so.1")
    reproducer = cli.finding("mutant-backward-dk-unscaled", "--fail-fast", "--dtypes", "bf16")["reproducer"]
    assert output(reproducer).startswith("FAILED: dk[")
    assert output(reproducer, "--backend", "flash") == "ok\n"


def test_the_flash_kernel_is_right_on_cards_before_ampere(cli):
    parts = "".join((ROOT / "kernels" / name).read_text() for name in ("flash.cu", "flash_backward.cu"))
    header = (ROOT / "kernels/attnfuzz.cuh").read_text().replace("#pragma once", "").replace("__CUDA_ARCH__", "750")
    # Its own copies of the three functions that depend on the card.
    older = (
        header[header.index("// Copies a float") : header.index("// Over each")]
        + header[header.index("#ifndef ATTNFUZZ_F32\n// Two") :]
    )
    names = "".join(f"#define {name} older_{name}\n" for name in ("start_copy", "wait_for_copies", "pack", "mma"))
    cli.write("older.cu", names + older + parts)
    assert cli.json("run", "-b", "older.cu", "--cases", 40, "--max-len", 70)["backends"][0]["passed"] > 35
