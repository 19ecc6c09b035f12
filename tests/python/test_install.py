"""Both ways to install, tried outside the checkout."""

import os
import shutil
import subprocess
import sys

from conftest import ROOT


def check_command(cli, binary):
    env = {"PATH": os.environ["PATH"], "ATTNFUZZ_CACHE": str(cli.folder / "cache")}
    flags = ["--backend", "decode", "--backend", "plain.py:correct", "--python", sys.executable, "--cases", "50"]
    assert b"No findings in 100 cases" in subprocess.check_output([binary, "run", *flags], cwd=cli.folder, env=env)
    shutil.copy(ROOT / "examples/triton_attention.py", cli.folder)
    flags = ["--backend", "triton_attention.py:attention", "--python", sys.executable, "--device", "virtual"]
    flags += ["--cases", "2", "--max-len", "16", "--dtypes", "f16", "--head-dims", "16"]
    assert b"virtual GPU (sm_80)" in subprocess.check_output([binary, "run", *flags], cwd=cli.folder, env=env)


def test_the_wheel_has_the_command_and_the_package(cli):
    build = [sys.executable, "-m", "maturin", "build", "--release", "--locked", "--out", cli.folder]
    subprocess.run(build, cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", cli.folder / "env"], check=True)
    python = cli.folder / "env/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-index", *cli.folder.glob("*.whl")]
    subprocess.run(install, check=True)
    check_command(cli, cli.folder / "env/bin/attnfuzz")
    use = "from attnfuzz.command import binary; assert '/env/bin/' in binary(), binary()"
    subprocess.run([python, "-I", "-c", use], cwd=cli.folder, env={}, check=True)


def test_cargo_install_from_git(cli):
    source = ["--git", ROOT.as_uri(), "attnfuzz", "--target-dir", ROOT / "target/installed"]
    # Unoptimised, since what is being tested is that the repository holds all that the binary embeds.
    subprocess.run(
        ["cargo", "install", "--locked", "--debug", *source, "--root", cli.folder], cwd=cli.folder, check=True
    )
    check_command(cli, cli.folder / "bin/attnfuzz")
