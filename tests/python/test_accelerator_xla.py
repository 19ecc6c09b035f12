"""torch_xla. It loads only with the PyTorch that it was built for, so its signature comes from the source.

It passes its arguments on to JAX's TPU kernel, whose reference stands in for it.
"""

import functools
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

    @functools.partial(jax.jit, static_argnames=["causal", "sm_scale"])
    def reference(inputs, d_out, ab, ids, **options):
        out, pull_back = jax.vjp(lambda *inputs: mha_reference_no_custom_vjp(*inputs, ab, ids, **options), *inputs)
        return out, *pull_back(d_out)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, q, k, v, call):
            context.call = call
            return call(torch.zeros_like(q))[0]

        @staticmethod
        def backward(context, d_out):
            return *context.call(d_out)[1:], None

    def flash_attention(**options):
        given = {
            name: x.detach().float().numpy() if torch.is_tensor(x) else x
            for name, x in bind(signature, **options).items()
        }
        ids = None if given["q_segment_ids"] is None else SegmentIds(given["q_segment_ids"], given["kv_segment_ids"])

        def call(d_out):
            inputs, scoring = [given[name] for name in "qkv"], {name: given[name] for name in ("causal", "sm_scale")}
            results = reference(inputs, d_out.float().numpy(), given["ab"], ids, **scoring)
            return [torch.from_numpy(x.__array__().copy()).to(d_out.dtype) for x in results]

        return Kernel.apply(options["q"], options["k"], options["v"], call)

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
    check({name: routes[name] for name in ("native", "bias", "backward", "added")}, count=3)


def test_without_a_tpu_it_is_unavailable_and_has_turned_telemetry_off(monkeypatch):
    with pytest.raises(Unavailable, match="no TPU"):
        adapter(monkeypatch, device_type="CPU")
    assert os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] == "0"
