"""Runs and times a command on a given number of cores."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BINARY = ROOT / "target" / "release" / "attnfuzz"
SCRATCH = tempfile.TemporaryDirectory()
CORES = sorted(os.sched_getaffinity(0))[:2]
Row = tuple[str, ...]


def timed(*command: Any, cores: int = 2, **env: Any) -> tuple[float, subprocess.CompletedProcess[str]]:
    env = {"PYTHONPATH": ROOT / "python", "ATTNFUZZ_PYTHON": sys.executable, "OMP_NUM_THREADS": cores, **env}
    pinned = ["taskset", "--cpu-list", ",".join(map(str, CORES[:cores])), *map(str, command)]
    start = time.perf_counter()
    environment = os.environ | {name: str(value) for name, value in env.items()}
    done = subprocess.run(pinned, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    return time.perf_counter() - start, done


def run(backend: str, *flags: Any, **options: Any) -> tuple[float, Any]:
    folders = ["--corpus", f"{SCRATCH.name}/corpus", "--reports", f"{SCRATCH.name}/reports"]
    seconds, done = timed(BINARY, "run", "--json", "--backend", backend, *folders, *flags, **options)
    return seconds, json.loads(done.stdout)
