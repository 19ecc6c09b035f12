"""An exported script needs no attnfuzz, fails on the faulty code and passes once that is mended."""

import subprocess
import sys

import pytest


def run_script(cli, *arguments):
    script = cli.write("elsewhere/repro.py", cli("export", *arguments).stdout)
    return subprocess.run([sys.executable, "-I", script], capture_output=True, text=True, cwd=script.parent)


@pytest.mark.parametrize(
    "fault",
    ["narrow_window", "loses_key_64", "segfaults", "raises", "overwrites_q", "wrong_shape", "gives_nan", "flaky"],
)
def test_a_users_function(cli, fault):
    cli.write("mine.py", f"from plain import {fault} as attention\n")
    reproducer = cli.finding("mine.py:attention", "--fail-fast")["reproducer"]
    assert run_script(cli, reproducer).stderr.splitlines()[-1].startswith("AssertionError")
    mended = "def attention(q, k, v, scale, **rest):\n    return attend(q, k, v, scale, visible(q, k, **rest))\n"
    cli.write("mine.py", f"from plain import attend, visible\n{mended}")
    again = subprocess.run([sys.executable, "-I", cli.folder / "elsewhere/repro.py"], capture_output=True, text=True)
    assert again.stdout == "ok\n", again.stderr


@pytest.mark.parametrize("library", ["torch-math", "flex-eager", "jax", "mlx", "onnxruntime-attention"])
def test_a_library_is_called_plainly(cli, library):
    reproducer = cli.finding("mutant-gqa-interleaved", "--fail-fast")["reproducer"]
    done = run_script(cli, reproducer, "--backend", library)
    assert done.stdout == "ok\n", done.stderr
    assert "attnfuzz" not in (cli.folder / "elsewhere/repro.py").read_text()


def test_the_markdown_form_has_the_diagnosis_versions_and_script(cli):
    text = cli("export", cli.finding("plain.py:unscaled", "--fail-fast")["reproducer"], "--markdown").stdout
    assert text.startswith("The scores are not scaled")
    assert "numpy " in text and "```python\n" in text
