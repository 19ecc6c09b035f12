"""torch_xla. It loads only with the PyTorch that it was built for, so its signature comes from the source.

It passes its arguments on to JAX's TPU kernel, whose reference stands in for it.
"""

import os
import sys
import types

import pytest
import torch
from accelerator_support import bind, check, definitions, libraries, load

from attnfuzz import Unavailable


def adapter(patch, device_type="TPU"):
    source = libraries(patch) / "torch_xla"
    (signature,) = definitions(source / "experimental/custom_kernel.py", "flash_attention")
    (kind,) = definitions(source / "core/xla_model.py", "xla_device_kind")
    patch.setenv("JAX_PLATFORMS", "cpu")
    patch.setenv("ENABLE_RUNTIME_UPTIME_TELEMETRY", "1")
    import jax
    from jax.experimental.pallas.ops.tpu.flash_attention import SegmentIds, mha_reference_no_custom_vjp

    reference = jax.jit(mha_reference_no_custom_vjp, static_argnames="causal")

    def flash_attention(**options):
        given = {name: x.float().numpy() if torch.is_tensor(x) else x for name, x in bind(signature, **options).items()}
        ids = None if given["q_segment_ids"] is None else SegmentIds(given["q_segment_ids"], given["kv_segment_ids"])
        tensors = (given[name] for name in ("q", "k", "v", "ab"))
        out = reference(*tensors, ids, causal=given["causal"], sm_scale=given["sm_scale"])
        return torch.from_numpy(out.__array__().copy()).to(options["q"].dtype)

    modules = {
        "": {"device": lambda: "cpu", "runtime": types.SimpleNamespace(device_type=lambda: device_type)},
        ".core.xla_model": {"xla_device_kind": lambda: bind(kind) and "TPU v5"},
        ".experimental.custom_kernel": {"flash_attention": flash_attention},
    }
    for name, contents in modules.items():
        patch.setitem(sys.modules, f"torch_xla{name}", types.SimpleNamespace(**contents))
    return load(patch, "xla_flash")


def test_routes_fit_the_signature_and_match_the_kernels_reference(monkeypatch):
    routes = adapter(monkeypatch).flash
    check({name: routes[name] for name in ("native", "segments", "bias")}, count=6)


def test_without_a_tpu_it_is_unavailable_and_has_turned_telemetry_off(monkeypatch):
    with pytest.raises(Unavailable, match="no TPU"):
        adapter(monkeypatch, device_type="CPU")
    assert os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] == "0"
