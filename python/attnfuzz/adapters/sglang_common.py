"""What the adapters for SGLang's Triton kernels share."""

import math
import sys
from typing import Any

import torch

from attnfuzz.adapters.gpu import FUSED
from attnfuzz.adapters.packages import skip_init
from attnfuzz.adapters.triton_kernels import fp8

# The kernels take every stride but the last, and load no key that is not listed. They round a head size up to a power
# of two, and Triton asserts that a `tl.dot` sums at least 16 terms.
HALF: dict[str, Any] = FUSED | {"strides": "rows", "nan_padding": True, "head_dims": "9-", "value_dims": "1-"}
# In f32 it takes 8 terms, and cuts them to tf32.
F32: dict[str, Any] = {"dtypes": ["f32"], "precision": "tf32", "head_dims": "5-"}
# The relative bias is a model's learned one, which never hides a key.
BIAS: dict[str, Any] = {"finite_bias": True, "bias_dtypes": "any"}
# DeepSeek's sizes.
LATENT: dict[str, Any] = {"shared_kv": True, "head_dims": [576], "value_dims": [512]}
# What `--enable-deterministic-inference` promises.
PROMISES: dict[str, Any] = {"deterministic": True, "batch_invariant": True}
UNQUANTISED: dict[str, Any] = dict.fromkeys(["q_descale", "k_descale", "v_descale"])


def fp8_dots() -> dict[str, Any]:
    """The limits of a kernel that casts Q and its weights to the cache's fp8, where a `tl.dot` sums 32 terms or more.

    Q is drawn as codes, so that its cast loses nothing.
    """
    return {"kv_dtypes": fp8("e4m3", "e5m2"), "precision": "fp8-weights", "head_dims": "17-"}


def skip_engine() -> None:
    """The kernels import five questions about the GPU from a module that needs most of the server's dependencies."""
    skip_init("sglang", "sglang.kernels", "sglang.kernels.ops", "sglang.kernels.ops.attention")
    skip_init("sglang.srt", "sglang.srt.utils")

    def is_amd(arch: str = "") -> bool:
        return torch.version.hip is not None and arch in torch.cuda.get_device_properties(0).gcnArchName

    answers: dict[str, Any] = {
        "is_cuda": lambda: torch.cuda.is_available() and not is_amd(),
        "is_hip": is_amd,
        "is_gfx95_supported": lambda: is_amd("gfx95"),
        "is_gfx1250_supported": lambda: is_amd("gfx1250"),
        "get_device_core_count": lambda device=0: torch.cuda.get_device_properties(device).multi_processor_count,
    }
    for name, answer in answers.items():
        vars(sys.modules["sglang.srt.utils"]).setdefault(name, answer)


def factor(*descales: Any) -> float:
    """The kernels take descales as numbers. They have none for Q, so its descale goes into that of K."""
    return math.prod((float(each) for each in descales if each is not None), start=1.0)


def indptr(lengths: Any) -> Any:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def slots(block_table: Any, page_size: int, start: Any, end: Any) -> tuple[Any, Any]:
    """`kv_indptr` and `kv_indices`, which list the pool's slot for each key in `start..end` of each sequence."""
    columns = torch.arange(block_table.shape[1] * page_size, device=block_table.device)
    every = block_table.long()[:, columns // page_size] * page_size + columns % page_size
    return indptr(end - start).int(), every[(start[:, None] <= columns) & (columns < end[:, None])]


def by_distance(bias: Any, heads: int, q_lens: Any, kv_end: Any) -> Any:
    """A causal bias as `relative_bias_score_mod` reads it: `[total,Hq,how far back the key is]`."""
    rows, back = (torch.arange(max(int(each.max()), 1), device=bias.device) for each in (q_lens, kv_end))
    sequence, row = (rows < q_lens[:, None]).nonzero(as_tuple=True)
    columns = ((row + (kv_end - q_lens)[sequence])[:, None] - back).clamp(min=0)
    bias = bias[:, :, : len(rows), : len(back)].expand(len(q_lens), heads, len(rows), len(back))
    return bias[sequence, :, row].gather(2, columns[:, None].expand(-1, heads, -1))
