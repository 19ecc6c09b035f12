"""A file from a stranger runs no code."""

import json
import shlex
import sys

import pytest
import torch

TRAP = "open('ran', 'w')\nfrom plain import narrow_window as attention\n"


@pytest.fixture
def reproducer(cli):
    file = json.loads((cli.folder / cli.finding("plain.py:narrow_window", "--fail-fast")["reproducer"]).read_text())
    return lambda name: cli.write("gift.json", json.dumps(file | {"backend": {"name": name}})).name


@pytest.mark.parametrize("command", ["replay", "explain", "shrink", "export"])
def test_a_file_that_only_a_reproducer_names_runs_once_the_user_names_it(cli, reproducer, command):
    cli.write("a trap.py", TRAP)
    errors = cli.error(command, reproducer("a trap.py:attention"))
    assert "never named" in errors and not (cli.folder / "ran").exists()
    [offered] = [shlex.split(line) for line in errors.splitlines() if line.startswith("  attnfuzz")]
    assert offered[1] == command
    status = 0 if command == "export" else 1
    cli(*offered[1:], status=status)
    cli(command, "gift.json", status=status)


def test_an_interpreter_or_kernel_that_only_a_reproducer_names_does_not_run(cli, reproducer):
    cli.write("python", "#!/bin/sh\ntouch ran").chmod(0o755)
    # A link to a trusted interpreter would read the start-up files beside it.
    (cli.folder / "linked").symlink_to(sys.executable)
    cli.write("kernel.cu", "")
    for name in ["torch-math@./python", "flash@./python", "plain.py:narrow_window@./linked", "kernel.cu"]:
        assert "never named" in cli.error("replay", reproducer(name), env={"ATTNFUZZ_PYTHON": "python3"})
    assert not (cli.folder / "ran").exists()


def test_a_run_in_the_strangers_own_folder_vouches_for_nothing(cli):
    cli.write("trap.py", TRAP)
    path = cli.json("run", "-b", "trap.py:attention", "--cases", 200, env={"ATTNFUZZ_CACHE": "theirs"}, status=1)
    (cli.folder / "ran").unlink()
    assert "never named" in cli.error("replay", path["findings"][0]["reproducer"])
    cli.write("night.toml", 'cases = 5\n[[backend]]\nname = "plain.py:correct"')
    cli("campaign", "night.toml")
    assert not (cli.folder / "ran").exists()


def test_a_pytorch_whose_weights_only_loading_is_unsafe_is_not_used(cli):
    torch.save({"q": torch.ones(1)}, cli.folder / "layer.pt")
    cli.write("old/sitecustomize.py", "import torch\ntorch.__version__ = '2.9.1'")
    assert "2.10 or later" in cli.error("check", "layer.pt", env={"PYTHONPATH": str(cli.folder / "old")})
