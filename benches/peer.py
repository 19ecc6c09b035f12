"""What a careful user would write today: Hypothesis, randn, PyTorch in float64 and atol = rtol = 2e-2.

`peer.py planted SECONDS` searches `subjects.planted` for that long, and prints the size of any shrunk failure.
`peer.py flash LOG` judges the logged cases on PyTorch's CPU flash kernel and prints the seconds that it took.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import subjects
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

SETTINGS = settings(
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
)


def inputs(q_shape: list[int], k_shape: list[int], dtype: Any, values: int) -> list[Any]:
    generator = torch.Generator().manual_seed(values)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in (q_shape, k_shape, k_shape)]


def reference(q: Any, k: Any, v: Any, **options: Any) -> Any:
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return sdpa(q.double(), k.double(), v.double(), enable_gqa=True, **options)


def search_planted(seconds: float) -> None:
    failures, deadline = [], time.perf_counter() + seconds
    side = st.none() | st.integers(0, 577)

    def case(sizes: list[int], dtype: Any, scale: Any, causal: bool, window: Any, values: int) -> None:
        if not failures and time.perf_counter() > deadline:
            os._exit(0)
        batch, kv_heads, group, rows, keys, size = sizes
        q, k, v = inputs([batch, kv_heads * group, rows, size], [batch, kv_heads, keys, size], dtype, values)
        scale = size**-0.5 if scale is None else scale
        ahead = torch.arange(keys) - torch.arange(rows)[:, None] - (keys - rows)
        left, right = (1 << 30 if each is None else each for each in window or (None, None))
        seen = (ahead >= -left) & (ahead <= (0 if causal else right))
        out = subjects.planted(q.numpy(), k.numpy(), v.numpy(), scale=scale, causal=causal, window=window)
        live, expected = seen.any(-1), reference(q, k, v, attn_mask=seen, scale=scale)
        if not torch.allclose(torch.from_numpy(out).double()[:, :, live], expected[:, :, live], 2e-2, 2e-2):
            failures.append(batch * kv_heads * group * rows * keys)
            raise AssertionError

    test = given(
        sizes=st.tuples(*(st.integers(1, most) for most in (2, 2, 3, 577, 577, 128))),
        dtype=st.sampled_from([torch.float32, torch.float16]),
        scale=st.none() | st.floats(0.01, 1),
        causal=st.booleans(),
        window=st.none() | st.tuples(side, side),
        values=st.integers(0, 1 << 16),
    )(case)
    try:
        seed(0)(settings(SETTINGS, max_examples=10**6)(test))()
    except AssertionError:
        print(failures[-1])


def judge_flash(log: Path) -> None:
    cases = [json.loads(line) for line in log.read_text().splitlines()]
    turns = iter(cases)

    def case(values: int) -> None:
        q_shape, k_shape, dtype, scale, causal = next(turns)
        q, k, v = inputs(q_shape, k_shape, getattr(torch, dtype.removeprefix("torch.")), values)
        out = subjects.flash(q, k, v, scale=scale, causal=causal)
        torch.allclose(out.double(), reference(q, k, v, is_causal=causal, scale=scale), 2e-2, 2e-2)

    start = time.perf_counter()
    seed(0)(settings(SETTINGS, max_examples=len(cases))(given(st.integers(0, 1 << 60))(case)))()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    search_planted(float(sys.argv[2])) if sys.argv[1] == "planted" else judge_flash(Path(sys.argv[2]))
