"""The tests drive the built command, as a user does."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

ROOT = Path(__file__).parents[2]
BINARY = os.environ.setdefault("ATTNFUZZ_BIN", str(ROOT / "target" / "release" / "attnfuzz"))
ENVIRONMENT = {**os.environ, "ATTNFUZZ_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
RUNS_SLOW_TESTS = bool(os.environ.get("ATTNFUZZ_SLOW"))


def sample(items, every):
    """CI has time for only some of a long list of like cases. ATTNFUZZ_SLOW=1 runs them all."""
    return list(items)[:: 1 if RUNS_SLOW_TESTS else every]


# Parts of the names of tests that run only under ATTNFUZZ_SLOW=1. Each takes half a minute or more.
SLOW = ["-hang-budget of instructions]", "[offsets_in_32_bits-flags"]
SLOW += ["its_known_faults[flex-compiled]"]
# Of these tests' cases, CI runs every second.
HALVED = ["test_a_fault_is_named_replayed_and_exported", "test_a_fault_names_its_tensor_and_exports_as_a_script"]


def pytest_collection_modifyitems(items):
    if RUNS_SLOW_TESTS:
        return
    left_out = {item for item in items if any(part in item.name for part in SLOW)}
    for name in HALVED:
        cases = [item for item in items if item.originalname == name]
        left_out |= set(cases) - set(sample(cases, 2))
    for item in left_out:
        item.add_marker(pytest.mark.skip(reason="slow: set ATTNFUZZ_SLOW=1"))


class Command:
    """attnfuzz in a scratch folder that holds the files of `functions/`."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(Path(__file__).parent / "functions", folder, dirs_exist_ok=True)

    def start(self, *arguments, env=None, prefix=(), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*prefix, BINARY, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=ENVIRONMENT | (env or {}), **pipes | options)

    def __call__(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as process:
            out, err = process.communicate()
        assert process.returncode == status, f"{out[-3000:]}\n{err[-3000:]}"
        return subprocess.CompletedProcess(arguments, status, out, err)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def error(self, *arguments, **options):
        return self(*arguments, status=2, **options).stderr

    def findings(self, backend, *arguments, cases=300):
        return self.json("run", "--backend", backend, "--cases", cases, *arguments, status=1)["findings"]

    def finding(self, backend, *arguments, **options):
        (only,) = self.findings(backend, *arguments, **options)
        return only

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path


@pytest.fixture
def cli(tmp_path):
    return Command(tmp_path)


def exported(cli, reproducer, *flags):
    script = cli.write("repro.py", cli("export", reproducer, *flags).stdout)
    return subprocess.run([sys.executable, "-I", script], capture_output=True, text=True, cwd=cli.folder)


def cells(finding):
    shape = finding["shape"]
    return shape["batch"] * shape["q_heads"] * shape["q_len"] * shape["kv_len"]


def processes_in(folder):
    """The live processes whose working folder this is."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            found += [int(link.parent.name)] if link.resolve(strict=True) == folder.resolve() else []
        except OSError:
            continue
    return found
