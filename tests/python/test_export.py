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
    cli.write("mine.py", "from plain import correct as attention\n")
    again = run_script(cli, reproducer)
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


HELPERS = """
import torch
from . import settings

def unused():
    import a_library_that_is_not_installed

def attend(q, k, v, scale):
    # The call that a maintainer wants to see.
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale * settings.FACTOR)
"""
# Its names are those that the rest of an exported script has too.
MAIN = """
from __future__ import annotations
import attnfuzz
from mine.helpers import attend as compare, unused

scale, KERNELS, SETTINGS = 1, {}, {}
for overrides in [{"kernel": "fast"}]:
    SETTINGS.update(overrides)

def kernel(function):
    return KERNELS.setdefault(function.__name__[:4], function)

@kernel
def fastest(*arguments):
    return compare(*arguments)

@attnfuzz.backend(dtypes=["f32"])
def check(q: Tensor, k, v, *, scale):
    return KERNELS[SETTINGS["kernel"]](q, k, v, scale * globals()["scale"])

routes = {"main": check}

if __name__ == "__main__":
    raise SystemExit("the main block has run")
"""


def test_a_users_files_go_into_the_script(cli):
    files = {"mine/__init__.py": "", "mine/settings.py": "FACTOR = 2", "mine/helpers.py": HELPERS, "main.py": MAIN}
    written = [cli.write(name, text) for name, text in files.items()]
    script = cli("export", cli.finding("main.py:routes", "--fail-fast")["reproducer"]).stdout
    for file in written:
        file.unlink()
    assert "# The call that a maintainer wants to see." in script
    assert str(cli.folder) not in script and "not_installed" not in script
    for factor, words in (2, "AssertionError: out is"), (1, "ok"):
        path = cli.write("elsewhere/repro.py", script.replace("FACTOR = 2", f"FACTOR = {factor}"))
        done = subprocess.run([sys.executable, "-I", path], capture_output=True, text=True, cwd=path.parent)
        assert (done.stdout + done.stderr).splitlines()[-1].startswith(words), done.stderr


def test_a_case_from_an_interpreter_gets_a_head_size_that_compiles(cli):
    cli.write("mine.py", "import attnfuzz, plain\nf = attnfuzz.route(plain.narrow_window, emulated=True)")
    finding = cli.finding("mine.py:f", "--fail-fast")
    done = run_script(cli, finding["reproducer"])
    assert finding["shape"]["head_dim"] == 1 and "AssertionError: out is" in done.stderr
    assert ", 16], k [" in (cli.folder / "elsewhere/repro.py").read_text()


def test_the_printed_commands_work_from_any_folder(cli, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    finding = cli.finding("plain.py:unscaled", "--fail-fast", "--corpus", f"../{elsewhere.name}/a corpus")
    run = [subprocess.run(line, shell=True, cwd="/", capture_output=True, text=True) for line in finding["commands"]]
    assert [done.returncode for done in run] == [1, 1, 0] and all("not scaled" in done.stdout for done in run)
