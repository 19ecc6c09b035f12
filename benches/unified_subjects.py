"""vLLM's unified attention, with the files in CHANGED in place of its own, for attnfuzz and for a grid of tests."""

import importlib
import itertools
import os
import random
import time
from pathlib import Path
from typing import Any

import torch

import attnfuzz

if not torch.cuda.is_available():
    raise RuntimeError("this file needs a GPU, or the virtual one")
importlib.import_module("attnfuzz.adapters.packages").skip_init("vllm")
importlib.import_module("vllm.v1.attention.ops").__path__.insert(0, os.environ["CHANGED"])
adapter = importlib.import_module("attnfuzz.adapters.vllm_unified")

# Routes that have none of the kernel's known faults, so that any finding is the change's.
unified = {
    "2d": attnfuzz.route(adapter.paged, adapter.SERVED, **adapter.CAUSAL),
    "3d": attnfuzz.route(adapter.paged, adapter.SERVED | {"segments": 16}, **adapter.FEW_QUERIES),
}

# The values of vLLM's `test_triton_unified_attn` in bf16: lengths, heads, head size, window, softcap and segments.
GRID = [
    [[(1, 1328), (5, 18), (129, 463)], [(1, 523), (1, 37), (1, 2011)]],
    [(4, 4), (8, 2), (5, 1)],
    [128, 256],
    [None, 64, 128, 256],
    [None, 50.0],
    [0, 16],
]
TOLERANCE = {"atol": 1.5e-2, "rtol": 1e-2}
PAGES, PAGE = 256, 16


def is_close(lengths: Any, heads: tuple[int, int], size: int, width: Any, softcap: Any, segments: int) -> bool:
    rows, keys = zip(*lengths)
    q = torch.randn(sum(rows), heads[0], size, dtype=torch.bfloat16, device="cuda")
    k, v = (torch.randn(PAGES, PAGE, heads[1], size, dtype=q.dtype, device="cuda") for _ in range(2))
    table = torch.randint(PAGES, (len(rows), -(-max(keys) // PAGE)), dtype=torch.int32, device="cuda")
    starts, ends = (
        torch.tensor(it, dtype=torch.int32, device="cuda") for it in ([0, *itertools.accumulate(rows)], keys)
    )
    options = {"cu_seqlens_q": starts, "kv_end": ends, "max_seqlen_k": max(keys), "block_table": table, "sinks": None}
    options |= {"scale": size**-0.5, "softcap": softcap, "window": width and (width - 1, 0), "segments": segments}
    outs = adapter.paged(q, k, v, **adapter.SERVED | options).split(rows)
    for out, queries, pages, count in zip(outs, q.split(rows), table, keys):
        own_k, own_v = (
            it[pages].flatten(0, 1)[:count].float().repeat_interleave(heads[0] // heads[1], 1) for it in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", queries.float(), own_k) * size**-0.5
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        positions = torch.arange(count, device="cuda")
        behind = positions[count - len(out) :, None] - positions
        weights = scores.masked_fill((behind < 0) | (behind >= (width or count)), -torch.inf).softmax(-1)
        if not torch.allclose(out.float(), torch.einsum("hqk,khd->qhd", weights, own_v), **TOLERANCE):
            return False
    return True


@attnfuzz.backend(device="cuda", dtypes=["f16"])
def grid(q: Any, k: Any, v: Any) -> Any:
    """On its first call, it goes through the shuffled grid for SECONDS, and writes to VERDICT when a test failed."""
    if not (verdict := Path(os.environ["VERDICT"])).exists():
        tests, start = list(itertools.product(*GRID)), time.perf_counter()
        random.Random(0).shuffle(tests)
        torch.manual_seed(0)
        verdict.touch()
        for test in itertools.takewhile(lambda _: time.perf_counter() - start < float(os.environ["SECONDS"]), tests):
            try:
                passes = is_close(*test)
            except RuntimeError:
                # A stray access counts for the grid too, though a real GPU would seldom show it.
                passes = False
            if not passes:
                verdict.write_text(str(time.perf_counter() - start))
                break
    raise attnfuzz.Unsupported("it only runs the grid")
