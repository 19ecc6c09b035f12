"""Shipped kernels at one fixed size. Each function times its kernel on the first call, and writes the best to CLOCK."""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import attnfuzz

PLAIN = {"window": None, "softcap": None, "alibi_slopes": None, "scale": 0.125}


def tokens(*shape: int) -> Any:
    return torch.randn(*shape, 4, 64, dtype=torch.float16, device="cuda")


def integers(values: Any) -> Any:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def timed_once(prepare: Callable[[], Callable[[], Any]]) -> Any:
    @attnfuzz.backend(device="cuda", dtypes=["f16"])
    def attention(q: Any, k: Any, v: Any) -> Any:
        if not (clock := Path(os.environ["CLOCK"])).exists():
            call, times = prepare(), []
            while len(times) < 2 or (len(times) < 20 and sum(times[1:]) < 3):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            clock.write_text(str(min(times)))
        raise attnfuzz.Unsupported("it only measures")

    return attention


@timed_once
def flash_attention_2() -> Callable[[], Any]:
    from attnfuzz.adapters.vllm_flash import varlen

    ends = integers([0, 577])
    lengths = {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "max_seqlen_q": 577, "max_seqlen_k": 577, "kv_end": None}
    options = PLAIN | lengths | {"block_table": None, "splits": 0, "causal": False}
    return functools.partial(varlen, tokens(577), tokens(577), tokens(577), **options)


@timed_once
def unified() -> Callable[[], Any]:
    from attnfuzz.adapters.vllm_unified import WHOLE, paged

    lengths = {"cu_seqlens_q": integers([0, 100]), "kv_end": integers([304]), "max_seqlen_k": 304}
    options = PLAIN | WHOLE | lengths | {"block_table": integers([list(range(19))]), "causal": True, "sinks": None}
    return functools.partial(paged, tokens(100), tokens(19, 16), tokens(19, 16), **options)
