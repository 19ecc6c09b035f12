"""The virtual GPU as a user meets it: Triton functions, CUDA files, and the choice of device."""

import json
import subprocess
import sys

import pytest
from conftest import ENVIRONMENT, ROOT, cells

EXAMPLE = (ROOT / "examples/one_thread_a_row.cu").read_text()
Q_ROW = "(p.q, at.b, at.head, row)"


def line_of(cli, name, words):
    [number] = [n for n, line in enumerate((cli.folder / name).read_text().splitlines(), 1) if words in line]
    return number


def test_a_triton_function_runs_with_every_configuration_and_reports_its_dead_line(cli):
    record = cli.json("run", "-b", "triton_kernels.py:correct", "--cases", 60, "--arch", "sm_89")
    [backend] = record["backends"]
    assert backend["passed"] > 50 and backend["device"] == {"virtual": "sm_89"} and "triton" in backend["versions"]
    assert list(backend["explored"]["configurations"].values()) == [True] * 3
    [lines], dead = backend["explored"]["lines"].values(), line_of(cli, "triton_kernels.py", "never executed")
    assert lines["never_executed"] == [dead]
    [page] = cli.folder.glob("reports/runs/*/report.html")
    assert f"lines {dead} were never executed" in page.read_text()


def test_a_masked_over_read_names_its_kernel_tensor_and_line_and_replays_on_its_architecture(cli):
    finding = cli.finding("triton_kernels.py:over_read", "--fail-fast", "--arch", "sm_89")
    assert finding["kind"] == "out-of-bounds" and "`one_row` reads" in finding["message"]
    assert "bytes past the end of k" in finding["message"] and cells(finding) == 1
    assert finding["source"].endswith(f"triton_kernels.py:{line_of(cli, 'triton_kernels.py', 'reads K')}")
    replayed = cli.json("replay", finding["reproducer"], status=1)
    assert replayed["backends"][0]["device"] == {"virtual": "sm_89"}
    assert replayed["findings"][0]["source"] == finding["source"]


def test_an_infinity_is_traced_to_where_it_was_made(cli):
    case = {
        "shape": {"batch": 1, "q_heads": 1, "kv_heads": 1, "q_len": 1, "kv_len": 1, "head_dim": 16, "value_dim": 16},
        "sequences": [{"q_len": 1, "q_offset": 0, "kv_start": 0, "kv_end": 1}],
        **{name: {"dtype": "f32", "rows": [[6.0] * 16]} for name in "qkv"},
    }
    saved = {"version": 1, "backend": {"name": "triton_kernels.py:overflow"}, "case": case}
    path = cli.write("large.json", json.dumps(saved))
    [finding] = cli.json("replay", path, "--backend", saved["backend"]["name"], status=1)["findings"]
    # The infinities come from exp, but the NaN that reaches the output is their quotient.
    assert finding["kind"] == "non-finite"
    assert finding["source"].endswith(f":{line_of(cli, 'triton_kernels.py', 'result / total')}")


def test_a_fault_in_one_autotune_configuration_names_it(cli):
    finding = cli.finding("triton_kernels.py:one_configuration", "--fail-fast")
    assert "BLOCK=16" in finding["configuration"] and cells(finding) == 17
    assert "BLOCK=16" in cli("replay", finding["reproducer"], status=1).stdout


def test_pytorch_alone_is_not_passed_off_as_the_virtual_gpu(cli):
    assert "launched no kernel" in cli("run", "-b", "triton_kernels.py:no_kernel", "--cases", 5, status=2).stdout


def test_fuzz_uses_the_virtual_gpu_and_leaves_pytorch_as_it_was(cli):
    program = f"""
import sys, torch, attnfuzz
sys.path.insert(0, {str(ROOT / "examples")!r})
from triton_attention import attention
[backend] = attnfuzz.fuzz(attention, cases=8, flags=["--max-len=40"])["backends"]
print(backend["device"], backend["passed"] > 0, torch.cuda.is_available(), torch.ones(1).is_cuda)"""
    env = ENVIRONMENT | {"PYTHONPATH": str(ROOT / "python")}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=cli.folder, env=env, text=True)
    assert printed.strip() == "{'virtual': 'sm_80'} True False False"


def test_the_interpreter_is_named_and_gets_no_bf16(cli):
    flags = ["-b", f"{ROOT}/examples/triton_attention.py:attention", "--cases", 15, "--max-len", 40]
    [backend] = cli.json("run", *flags, env={"TRITON_INTERPRET": "1"})["backends"]
    assert backend["passed"] > 10 and backend["device"] == "emulated" and "bf16" not in backend["exercised"]


def test_a_cuda_file_may_include_the_toolkits_headers_and_its_own(cli):
    header = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n__device__ int one() { return __half2float(__half(%s)); }"
    source = '#include "parts/one.h"\n' + EXAMPLE.replace(Q_ROW, "(p.q, at.b, at.head, row * one())")
    cli.write("mine.cu", source)
    cli.write("parts/one.h", header % "1.0f")
    cli("run", "-b", "mine.cu", "--cases", 30)
    # The cache must not hide a change to the header.
    cli.write("parts/one.h", header % "0.0f")
    assert cli.finding("mine.cu", "--fail-fast")["kind"] == "mismatch"


@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [
        ("while (*(volatile const int*)p.kv_end > 4) {}", "hang", "budget of instructions"),
        ("if (p.kv_len > 4) p.workspace[-3] = 1;", "out-of-bounds", "12 bytes before the start of the workspace"),
    ],
)
def test_a_cuda_files_fault_has_its_line(cli, statement, kind, words):
    lines = [f"{statement}\n{line}" if Q_ROW in line else line for line in EXAMPLE.splitlines()]
    cli.write("mine.cu", "\n".join(lines))
    flags = ["--max-len", 8, "--head-dims", 4, "--timeout", "1ms", "--shrink-time", "3s"]
    finding = cli.finding("mine.cu", "--fail-fast", *flags)
    assert (finding["kind"], finding["source"]) == (kind, f"mine.cu:{line_of(cli, 'mine.cu', statement)}")
    assert words in finding["message"]


def test_an_instruction_that_it_lacks_is_a_named_skip(cli):
    lines = [f'asm volatile("pmevent 1;");\n{line}' if Q_ROW in line else line for line in EXAMPLE.splitlines()]
    cli.write("mine.cu", "\n".join(lines))
    [backend] = cli.json("run", "-b", "mine.cu", "--cases", 10, status=2)["backends"]
    assert backend["failed"] == 0 and "pmevent" in next(iter(backend["skip_reasons"]))


def test_the_built_in_kernels_need_neither_cuda_nor_python(cli):
    bare = {"PATH": "", "ATTNFUZZ_PYTHON": "python3", "ATTNFUZZ_CACHE": str(cli.folder / "cache"), "CONDA_PREFIX": ""}
    assert len(cli.json("run", "--cases", 20, env=bare)["backends"]) == 3


def test_a_gpu_that_is_absent_or_broken_is_never_replaced_in_silence(cli):
    assert "there is no NVIDIA GPU" in cli.error("run", "-b", "decode", "--device", "gpu")
    assert "there is no NVIDIA GPU" in cli.error("run", "-b", "triton_kernels.py:correct", "--device", "gpu")
    assert "sm_80, sm_89, sm_90" in cli.error("run", "-b", "decode", "--arch", "sm_75")
    driver = cli.write("driver.c", "int cuInit(unsigned flags) { return 803; }")
    subprocess.run(["cc", "-shared", "-fPIC", driver, "-o", cli.folder / "libcuda.so.1"], check=True)
    broken = {"LD_LIBRARY_PATH": str(cli.folder), "CUDA_VISIBLE_DEVICES": "0"}
    assert "CUDA error 803" in cli.error("run", "-b", "decode", env=broken)
    cli("run", "-b", "decode", "--cases", 5, "--device", "virtual", env=broken)
