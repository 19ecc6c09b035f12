"""torch_xla's `flash_attention`. The worker hands over CPU tensors, and they are moved to the TPU here."""

import os
from typing import Any

# torch_xla turns this on unless it is set already.
os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] = "0"

import torch
import torch_xla
from torch_xla import runtime
from torch_xla.core.xla_model import xla_device_kind
from torch_xla.experimental.custom_kernel import flash_attention

from attnfuzz import NoHardware, route

if runtime.device_type() != "TPU":
    raise NoHardware("torch_xla sees no TPU")


def on_tpu(q: Any, k: Any, v: Any, causal: bool, scale: float | None, **tensors: Any) -> Any:
    moved = {name: x.to(torch_xla.device()) for name, x in {"q": q, "k": k, "v": v, **tensors}.items()}
    options = {} if scale is None else {"sm_scale": scale}
    return flash_attention(causal=causal, **moved, **options).cpu()


def native(q: Any, k: Any, v: Any, *, causal: bool, scale: float | None = None) -> Any:
    return on_tpu(q, k, v, causal, scale)


def segments(q: Any, k: Any, v: Any, *, causal: bool, kv_start: Any, kv_end: Any, scale: float | None = None) -> Any:
    columns = torch.arange(k.shape[2])
    valid = (columns >= kv_start[:, None]) & (columns < kv_end[:, None])
    rows = torch.ones((q.shape[0], q.shape[2]), dtype=torch.int32)
    return on_tpu(q, k, v, causal, scale, q_segment_ids=rows, kv_segment_ids=valid.int())


def bias(q: Any, k: Any, v: Any, *, causal: bool, mask: Any, scale: float | None = None) -> Any:
    # Finite even once scaled, like the kernel's own mask value: it has no guard for a block that is all -inf.
    ab = torch.where(mask, 0.0, -1e30).expand(-1, q.shape[1], -1, -1)
    return on_tpu(q, k, v, causal, scale, ab=ab)


def added(q: Any, k: Any, v: Any, *, causal: bool, bias: Any, scale: float | None = None) -> Any:
    return on_tpu(q, k, v, causal, scale, **({} if bias is None else {"ab": before_scaling(bias, scale or 1.0)}))


def before_scaling(bias: Any, scale: float) -> Any:
    """The kernel scales the bias too. Undoing that must not turn the lowest finite value into -inf."""
    floor = torch.finfo(bias.dtype).min / 2 * min(scale, 1.0)
    return torch.where(bias.isfinite(), bias.clamp(min=floor), bias) / scale


BF16: dict[str, Any] = {
    "hardware": xla_device_kind(),
    "dtypes": ["bf16"],
    "head_dims": "1-128,256-/128",
    "align": "top-left",
    # Moving a tensor drops its strides.
    "contiguous": True,
    "precision": "f32-scores",
    "reuse_shape": 32,
    "reuse_options": 32,
}
# The backward kernels refuse lengths that their blocks do not divide.
BACKWARD = BF16 | {"backward": True, "q_lens": "1-512,1024-/1024", "kv_lens": "128,256,512-/512"}

flash = {
    "native": route(native, **BF16),
    # A TPU multiplies f32 operands in bf16 unless it is told otherwise.
    "f32": route(native, **BF16 | {"dtypes": ["f32"], "precision": "bf16-compute"}),
    # Up to 512 keys make one block, whose kernel takes any head size.
    "one-block": route(native, **BF16 | {"kv_lens": "1-512", "head_dims": "1-"}),
    "segments": route(segments, kv_lens="128-/128", **BF16),
    # The bias is added before the scale is applied, so only a positive scale leaves it hiding keys.
    "bias": route(bias, scales="positive", **BF16),
    "backward": route(segments, **BACKWARD),
    "added": route(added, scales="positive", bias_dtypes="f32", bias_broadcast=False, **BACKWARD),
}
