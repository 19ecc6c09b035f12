"""Makes `torch.compile` generate the Triton kernels that it would for a GPU, FlexAttention's among them.

Dynamo and autograd trace the tensors as what they are, on the CPU. Each graph is then moved to a GPU that is not there,
just before Inductor lowers it.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attnfuzz.imports import imported_inside, replaced
from attnfuzz.virtual.hooks import Hooks, hooking
from attnfuzz.virtual.runtime import Runtime
from attnfuzz.virtual.torch_cuda import Disguise

_KNOWN = ("2.11", "2.16")
_CUDA = torch.device("cuda", 0)


def _lower_for_gpu(graph: Any, inputs: list[Any], **options: Any) -> Any:
    from torch._inductor.compile_fx import compile_fx_inner

    mode = torch._guards.detect_fake_mode(inputs)

    def moved(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return _CUDA if isinstance(value, torch.device) and value.type == "cpu" else value
        with mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_CUDA)

    for module in (each for each in graph.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in module.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
            if "val" in node.meta:
                node.meta["val"] = torch.utils._pytree.tree_map(moved, node.meta["val"])
        module.recompile()
    return compile_fx_inner(graph, list(map(moved, inputs)), **options)


def _backend(graph: Any, inputs: list[Any], **_: Any) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, inner_compile=_lower_for_gpu)


def _hook(hooks: Hooks, runtime: Runtime) -> None:
    # What it keeps there holds PTX in place of machine code.
    hooks.set_variables(TORCHINDUCTOR_CACHE_DIR=os.path.join(runtime.cache, "inductor"))
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers, triton_heuristics
    from torch.nn.attention import flex_attention

    choose_options = flex_attention._apply_kernel_options

    def choose_as_for_gpu(q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> Any:
        elsewhere = torch.empty(0, device="meta")
        return choose_options(elsewhere, elsewhere, elsewhere, *rest, **options)

    def allocate(shape: Any, strides: Any, dtype: Any) -> Any:
        return torch._C._VariableFunctions.empty_strided(shape, strides, dtype=dtype)

    hooks.replace(torch._C._dynamo.guards, _empty_strided_cuda=allocate)
    hooks.enter_context(replaced(torch._C, _cuda_getCurrentRawStream=lambda _: 0))
    hooks.replace(torch.cuda, _exchange_device=lambda _: 0, _maybe_exchange_device=lambda _: 0)
    hooks.replace(CudaInterface, is_available=staticmethod(lambda: True))
    hooks.replace(
        CudaInterface, exchange_device=staticmethod(lambda _: 0), maybe_exchange_device=staticmethod(lambda _: 0)
    )
    hooks.replace(triton_helpers, set_driver_to_gpu=lambda: None)
    hooks.replace(flex_attention, _validate_device=lambda *_: None, _apply_kernel_options=choose_as_for_gpu)
    # Nothing is timed, so the first of a kernel's configurations wins.
    hooks.replace(triton_heuristics.CachingAutotuner, bench=lambda *_, **__: 1.0)
    # Other processes would lack these hooks.
    hooks.enter_context(config.patch(use_static_cuda_launcher=False, deterministic=True, compile_threads=1))
    # That cache's key says CPU.
    hooks.enter_context(
        torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True)
    )


@contextlib.contextmanager
def installed(runtime: Runtime, disguise: Disguise) -> Iterator[None]:
    own_compile, hooks = torch.compile, Hooks()

    @functools.cache
    def hook_once() -> None:
        with hooking(runtime, "torch", *_KNOWN):
            _hook(hooks, runtime)

    def compile_for_gpu(model: Any = None, *, backend: Any = "inductor", **options: Any) -> Callable[..., Any]:
        if model is None:
            return functools.partial(compile_for_gpu, backend=backend, **options)
        is_inductor = backend in (None, "inductor")
        with disguise.taken_off():
            compiled = own_compile(model, backend=_backend if is_inductor else backend, **options)

        @functools.wraps(model, updated=())
        def call(*arguments: Any, **keywords: Any) -> Any:
            with disguise.taken_off():
                if is_inductor:
                    hook_once()
                return compiled(*arguments, **keywords)

        return call

    with hooks, replaced(torch, compile=compile_for_gpu), imported_inside("torch._dynamo", disguise.taken_off):
        yield
