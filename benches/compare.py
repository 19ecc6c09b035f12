"""Measures attnfuzz and its peer side by side, and prints the tables of docs/performance.md."""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import subjects
from commands import commands
from harness import BINARY, ROOT, SCRATCH, Row, run, timed
from kernel_changes import kernel_changes


def throughput() -> Iterator[Row]:
    count, log, clock = 8000, Path(SCRATCH.name, "log"), Path(SCRATCH.name, "clock")
    flash = ("benches/subjects.py:flash", "--cases", count, "--max-len", 577)
    run(*flash, LOG=log, cores=1)

    def both(cores: int) -> tuple[float, float, float]:
        ours = run(*flash, CLOCK=clock, cores=cores)[1]["seconds"]
        theirs = float(timed(sys.executable, "benches/peer.py", "flash", log, cores=cores)[1].stdout)
        return ours, theirs, float(np.fromfile(clock)[0]) / ours

    for cores in (1, 2):
        # In turns, and the median of each, since a shared machine's speed drifts.
        ours, theirs, share = map(statistics.median, zip(*(both(cores) for _ in range(3))))
        name = f"Cases a second on PyTorch's CPU flash kernel, {cores} core{'s' * (cores - 1)}"
        figure = f"{count / ours:.0f} ({theirs / ours:.1f} times); the kernel takes {share:.0%} of the time"
        yield name, figure, f"{count / theirs:.0f}"

    settings = Path(SCRATCH.name, "flash.toml")
    entry = f"[[backend]]\nname = {json.dumps(str(ROOT / flash[0]))}\nenv.OMP_NUM_THREADS = '1'"
    settings.write_text(f"cases = {count}\nseed = 0\nlimits.max_len = 577\n{entry}")
    ours = statistics.median(
        json.loads(timed(BINARY, "campaign", settings, "--json")[1].stdout)["seconds"] for _ in range(3)
    )
    name = "The same on 2 cores as a campaign, with a one-thread worker for each"
    yield name, f"{count / ours:.0f} ({theirs / ours:.1f} times)", f"{count / theirs:.0f}"


def pytorch_float64(case: dict[str, Any], threads: int, backward: bool = False) -> float:
    import torch

    torch.set_num_threads(threads)
    shape, [sequence, *_], left = case["shape"], case["sequences"], case["window"]["left"]
    q = torch.randn(shape["batch"], shape["q_heads"], shape["q_len"], shape["head_dim"], dtype=torch.float64)
    k, v = torch.randn(2, shape["batch"], shape["kv_heads"], sequence["kv_end"], shape["head_dim"], dtype=q.dtype)
    behind = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    causal = case["causal"] and q.shape[2] > 1
    options = {"is_causal": causal} if left is None else {"attn_mask": (behind >= 0) & (behind <= left)}
    inputs, times = [tensor.clone().requires_grad_(backward) for tensor in (q, k, v)], []
    for _ in range(5):
        start = time.perf_counter()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
        if backward:
            torch.autograd.grad(out, inputs, q)
        times.append(time.perf_counter() - start)
    return min(times)


def oracle() -> Iterator[Row]:
    files = sorted((ROOT / "corpus" / "field").glob("*.json"))
    command = ["cargo", "bench", "--quiet", "--bench", "oracle", "--", *files]
    # In turns, and the best of each, since a shared machine's speed drifts.
    rounds = [list(map(float, timed(*command, cores=cores)[1].stdout.split())) for cores in (2, 1) * 2]
    two, one = (map(min, zip(*rounds[first::2])) for first in (0, 1))
    for file, alone, both in zip(files, one, two, strict=True):
        theirs, their_both = (pytorch_float64(json.loads(file.read_text())["case"], threads) for threads in (1, 2))
        ours = f"{alone * 1e3:.2f} ms ({alone / theirs:.2f} of the peer); {alone / both:.2f} times as fast on two"
        yield (
            f"Oracle and verdict, one thread: `{file.stem}`",
            ours,
            f"{theirs * 1e3:.2f} ms; {theirs / their_both:.2f} times",
        )


def gradients() -> Iterator[Row]:
    for name in ("eager-bf16", "rounded-577", "static-cache"):
        file = ROOT / "corpus" / "field" / f"{name}.json"
        ours = float(timed("cargo", "bench", "-q", "--bench", "oracle", "--", "--gradients", file, cores=1)[1].stdout)
        theirs = pytorch_float64(json.loads(file.read_text())["case"], 1, backward=True)
        figure = f"{ours * 1e3:.1f} ms ({ours / theirs:.2f} of the peer)"
        yield f"Gradients and their bounds, one thread: `{name}`", figure, f"{theirs * 1e3:.1f} ms"


def planted_faults() -> Iterator[Row]:
    """Each side has the same time to meet a failure, and then shrinks it."""
    results: dict[str, list[tuple[float, int | None]]] = {}
    for fault in ["none", *subjects.FAULTS, *subjects.LONG_FAULTS]:
        seconds, record = run("benches/subjects.py:planted", "--fail-fast", "--time", "5s", FAULT=fault)
        shapes = [finding["shape"] for finding in record["findings"]]
        cells = [shape["batch"] * shape["q_heads"] * shape["q_len"] * shape["kv_len"] for shape in shapes]
        peer_seconds, done = timed(sys.executable, "benches/peer.py", "planted", 5, FAULT=fault)
        done.check_returncode()
        results[fault] = [(seconds, min(cells, default=None)), (peer_seconds, int(done.stdout or 0) or None)]
    alarms = results.pop("none")

    for kind, faults in [("a few keys", subjects.FAULTS), ("129 to 513 keys", subjects.LONG_FAULTS)]:
        common = [results[fault] for fault in faults if all(cells for _, cells in results[fault])]
        ours, theirs = (statistics.median(pair[side][0] for pair in common) for side in (0, 1))
        name = f"Process start to a shrunk failure, faults that need {kind}: median of the {len(common)} that both find"
        yield name, f"{ours:.2f} s ({theirs / ours:.1f} times)", f"{theirs:.2f} s"
        yield "Their final sizes, in scores", *(", ".join(str(pair[side][1]) for pair in common) for side in (0, 1))
    found = (str(sum(bool(pair[side][1]) for pair in results.values())) for side in (0, 1))
    yield f"Planted faults found in 5 s each, of {len(results)}", *found
    yield "False alarms on the function with no fault", *(str(int(bool(cells))) for _, cells in alarms)


def budgets() -> Iterator[Row]:
    seconds = run("benches/subjects.py:crashing", "--fail-fast")[0]
    yield "A crash in a function that imports PyTorch, from process start to its cause", f"{seconds:.1f} s", ""
    seconds, record = run("benches/subjects.py:sleeping", "--time", "20s", "--shrink-time", "10s")
    name = "`--time 20s --shrink-time 10s` on a faulty function that takes 0.3 s a call"
    yield name, f"{seconds:.1f} s, {len(record['findings'])} finding", ""
    seconds, record = run("benches/subjects.py:looping", "--time", "20s")
    [backend] = record["backends"]
    counts = f"{record['cases']} cases, {backend.get('replaced', 0)} made smaller, {len(record['findings'])} findings"
    yield "`--time 20s` on correct loops in plain Python", f"{seconds:.1f} s; {counts}", ""


def compiling() -> Iterator[Row]:
    def seconds(cache: str, cores: int) -> tuple[float, float]:
        flags = ["--cases", 300, "--device", "virtual"]
        record = run("examples/triton_attention.py:attention", *flags, cores=cores, ATTNFUZZ_CACHE=cache)[1]
        return record["seconds"], record["backends"][0]["explored"].get("compile_seconds", 0)

    caches = [tempfile.mkdtemp(dir=SCRATCH.name) for _ in range(2)]
    for name, cache, cores in [("first run, one core", 0, 1), ("first run, two cores", 1, 2), ("second run", 1, 2)]:
        whole, waiting = seconds(caches[cache], cores)
        figure = f"{whole:.1f} s; {waiting / whole:.0%} of it waits for the compiler"
        yield f"300 cases of the Triton example, {name}", figure, ""


def tiny_case() -> Iterator[Row]:
    record = run("benches/subjects.py:free", "--cases", 40_000, cores=1)[1]
    yield "A tiny case through a Python worker, one core", f"{record['seconds'] / record['cases'] * 1e6:.0f} µs", ""


def memory() -> Iterator[Row]:
    for keys in (13_107, 131_072):
        q, k, v = (np.random.default_rng(n).normal(size=(1, 1, n, 128)).astype("f2") for n in (256, keys, keys))
        weights = np.exp(q.astype("f4") @ k.astype("f4").swapaxes(2, 3) / np.float32(128**0.5))
        out = (weights @ v.astype("f4") / weights.sum(-1, keepdims=True)).astype("f2")
        np.savez(path := Path(SCRATCH.name, "long.npz"), q=q, k=k, v=v, out=out)
        seconds, done = timed("/usr/bin/time", "--format", "%M", BINARY, "check", path)
        done.check_returncode()
        yield f"`check`, 256 queries and {keys:,} keys of 128", f"{seconds:.2f} s, {int(done.stderr) >> 10} MiB", ""


def watching() -> Iterator[Row]:
    for model in ("HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"):
        plain, watched = map(float, timed(sys.executable, "benches/watching.py", model)[1].stdout.split())
        name = f"`watch` on {model.partition('/')[2]}, 20 tokens for two prompts in bf16"
        yield name, f"{watched:.2f} s ({watched / plain:.1f} times)", f"{plain:.2f} s unwatched"


def virtual_gpu() -> Iterator[Row]:
    def kernel(name: str, **env: Any) -> tuple[float, Any]:
        clock = Path(tempfile.mkdtemp(dir=SCRATCH.name), "clock")
        flags = ["--cases", 1, "--device", "virtual", "--timeout", "10m"]
        record = run(f"benches/gpu_subjects.py:{name}", *flags, CLOCK=clock, cores=1, **env)[1]
        return float(clock.read_text()), record["backends"][0].get("explored")

    def figure(seconds: float, explored: Any) -> str:
        return (
            f"{seconds * 1e3:.1f} ms; {explored['seconds'] / explored['instructions'] * 1e9:.0f} ns a warp instruction"
        )

    yield "FlashAttention 2 on the virtual GPU, 577 x 577", figure(*kernel("flash_attention_2")), ""
    ours, theirs = kernel("unified"), kernel("unified", TRITON_INTERPRET=1)[0]
    ratio = f" ({theirs / ours[0]:.0f} times)"
    yield "vLLM's unified attention, 100 x 304", figure(*ours) + ratio, f"{theirs:.1f} s in Triton's interpreter"
    # A campaign, so that the library's known faults are not shrunk again.
    settings, known = Path(SCRATCH.name, "vllm.toml"), json.dumps(str(ROOT / "known.toml"))
    for heads, sizes in [("head size 64", "64"), ("every head size", "1-256")]:
        limits = f'limits = {{ max_len = 577, head_dims = "{sizes}" }}'
        settings.write_text(f'cases = 3000\nseed = 0\nknown = {known}\n{limits}\n[[backend]]\nname = "vllm-flash-attn"')
        record = json.loads(timed(BINARY, "campaign", settings, "--device", "virtual", "--json", cores=1)[1].stdout)
        rate = record["cases"] / record["search_seconds"]
        yield f"Cases a second on `vllm-flash-attn`, {heads}, one core", f"{rate:.0f}", ""
    for name in ("unfused", "flash", "decode"):
        records = [run(name, "--cases", 1500, "--device", "virtual", cores=cores)[1] for cores in (1, 2)]
        one, two = (record["cases"] / record["search_seconds"] for record in records)
        yield f"Cases a second on `{name}`, one core and two", f"{one:.0f} and {two:.0f}", ""


def libfuzzer(*flags: str, **env: Any) -> str:
    corpus = tempfile.mkdtemp(dir=SCRATCH.name)
    flags = ("-seed=1", "-print_final_stats=1", f"-artifact_prefix={corpus}/", *flags)
    return timed("cargo", "fuzz", "run", "differential", corpus, "--", *flags, ATTNFUZZ_CORPUS=corpus, **env)[1].stderr


def fuzz_target() -> Iterator[Row]:
    libfuzzer("-runs=1")
    [rate] = re.findall(r"average_exec_per_sec: +(\d+)", libfuzzer("-max_total_time=30"))
    yield "`cargo fuzz run differential` on the three kernels, first 30 s", f"{rate} runs a second", ""


def mutants(every: int) -> Iterator[Row]:
    yield "mutant", "seeded generator", "libFuzzer"
    for entry in json.loads(timed(BINARY, "backends", "--mutants", "--unstarted", "--json")[1].stdout)["backends"][
        ::every
    ]:
        if "-large-" not in (name := entry["name"]):
            record = run(name, "--fail-fast", "--time", "30s", "--shrink-time", "1ms", cores=1)[1]
            seeded = f"{record['search_seconds']:.2f} s" if record["findings"] else "not in 30 s"
            guided = re.findall(r"found after ([\d.]+ s)", libfuzzer("-max_total_time=30", ATTNFUZZ_BACKEND=name))
            yield f"`{name}`", seeded, guided[0] if guided else "not in 30 s"


def print_table(header: Row, rows: Iterator[Row]) -> None:
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    every = [throughput, oracle, gradients, planted_faults, budgets, compiling, tiny_case, memory, watching]
    measures = {each.__name__: each for each in [*every, virtual_gpu, fuzz_target]}
    parser = argparse.ArgumentParser(description=__doc__)
    others = "or one of the tables commands, kernel_changes and mutants"
    parser.add_argument("measure", nargs="*", help=f"any of {', '.join(measures)} [default: all], {others}")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth mutant or change")
    options = parser.parse_args()
    # Each of these has columns of its own, and gives their names first.
    tables = {
        "commands": commands(),
        "kernel_changes": kernel_changes(options.every),
        "mutants": mutants(options.every),
    }
    chosen = options.measure or list(measures)
    if unknown := set(chosen) - {*measures, *tables}:
        parser.error(f"there is no measure {', '.join(unknown)}")
    if rows := [measures[name]() for name in chosen if name in measures]:
        print_table(("measure", "attnfuzz", "peer"), (row for some in rows for row in some))
    for table in (tables[name] for name in chosen if name in tables):
        print_table(next(table), table)


if __name__ == "__main__":
    main()
