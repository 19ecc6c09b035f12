"""Makes PyTorch answer as it would with an NVIDIA GPU.

Every tensor claims to be a CUDA tensor, except one that was made without a device or moved with `.cpu()`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._device

from attnfuzz.autotune import is_interpreted
from attnfuzz.declare import Unsupported
from attnfuzz.imports import replaced
from attnfuzz.virtual.runtime import Runtime

_CUDA = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_Native: Any = torch._C.TensorBase

# The functions that take a `device`.
_FACTORIES = (
    *("empty", "zeros", "ones", "full", "rand", "randn", "randint"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "empty_strided", "empty_permuted", "normal"),
    *("arange", "linspace", "logspace", "eye", "randperm", "tril_indices", "triu_indices"),
)
_FACTORY_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "new_empty_strided")


def is_on_host(tensor: Any) -> bool:
    try:
        return hasattr(tensor.untyped_storage(), "attnfuzz_on_host")
    except (RuntimeError, NotImplementedError):
        # It has no storage of its own, as a sparse tensor has not.
        return False


def _is_on_device(tensor: Any) -> bool:
    return _Native.is_cpu.__get__(tensor) and not is_on_host(tensor)


def placed(tensor: Any, on_host: bool, source: Any = None) -> Any:
    """Marks where a new tensor is. If it still shares its source's memory, moving it makes a copy."""
    if not all(torch._C._has_storage(each) for each in (tensor, source) if isinstance(each, torch.Tensor)):
        # It is inside a `vmap`.
        return tensor
    if isinstance(source, torch.Tensor) and tensor.untyped_storage() is source.untyped_storage():
        if is_on_host(source) == on_host:
            return tensor
        tensor = tensor.clone()
    if on_host:
        tensor.untyped_storage().attnfuzz_on_host = True
    return tensor


def _device_type(device: Any) -> str:
    return "cuda" if isinstance(device, int) else str(torch.device(device).type)


def _default_device() -> Any:
    """`torch.set_default_device` and `with torch.device(...)` each push one of these modes."""
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, torch.utils._device.DeviceContext)), _CPU)


def _factory(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_anywhere(*args: Any, **kwargs: Any) -> Any:
        source = args[0] if args and isinstance(args[0], torch.Tensor) else None
        device = kwargs.get("device")
        if device is None:
            device = source.device if source is not None else _default_device()
        kind = _device_type(device)
        if kind not in ("cpu", "cuda"):
            return make(*args, **kwargs)
        if "out" in kwargs:
            return make(*args, **kwargs | {"device": _CPU})
        kwargs.pop("pin_memory", None)
        return placed(make(*args, **kwargs | {"device": _CPU}), kind == "cpu", source)

    return make_anywhere


def _to(tensor: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        device = args[0].device
    kind = (device or tensor.device).type
    options = {"dtype": dtype, "copy": copy, "memory_format": memory_format or torch.preserve_format}
    if kind not in ("cpu", "cuda"):
        return _Native.to(tensor, device=device, **options)
    return placed(_Native.to(tensor, device=_CPU, **options), kind == "cpu", tensor)


def _tensor_attributes(runtime: Runtime) -> dict[str, Any]:
    def data_ptr(tensor: Any) -> int:
        # Triton's interpreter reads through the pointer itself.
        return runtime.address(tensor) if _is_on_device(tensor) and not is_interpreted() else _Native.data_ptr(tensor)

    return {
        **{name: _factory(getattr(_Native, name)) for name in _FACTORY_METHODS},
        "device": property(lambda tensor: _CUDA if _is_on_device(tensor) else _Native.device.__get__(tensor)),
        "is_cuda": property(_is_on_device),
        "is_cpu": property(is_on_host),
        "get_device": lambda tensor: 0 if _is_on_device(tensor) else -1,
        "data_ptr": data_ptr,
        "to": _to,
        "cuda": lambda tensor, *_, **__: _to(tensor, _CUDA),
        "cpu": lambda tensor, *_, **__: _to(tensor, _CPU),
        "pin_memory": lambda tensor, *_, **__: tensor,
        "is_pinned": is_on_host,
    }


class _Lacking(Unsupported, AttributeError):
    """A skip, unless the caller was only asking whether the attribute is there."""


class _StandIn(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise _Lacking(f"the virtual GPU lacks `{name}` of a stream, an event or the device")


class _Inert(_StandIn, contextlib.ContextDecorator):
    """A stream, an event or a choice of device. Each launch has ended when it returns, so they have nothing to do."""

    cuda_stream = 0
    device = _CUDA

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        pass

    def query(self) -> bool:
        return True

    synchronize = record = wait = wait_stream = wait_event = __init__


def _answer(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _cuda_attributes(runtime: Runtime) -> dict[str, Any]:
    properties = _StandIn(
        name=f"attnfuzz virtual GPU ({runtime.arch})",
        major=runtime.capability[0],
        minor=runtime.capability[1],
        multi_processor_count=runtime.multiprocessors,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=runtime.shared_per_block,
        shared_memory_per_multiprocessor=runtime.shared_per_multiprocessor,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048 if runtime.capability in ((8, 0), (9, 0)) else 1536,
        regs_per_multiprocessor=65536,
        warp_size=32,
        total_memory=40 << 30,
        L2_cache_size=40 << 20,
        gcnArchName="",
    )
    answers = {
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": properties.name,
        "get_device_capability": runtime.capability,
        "get_device_properties": properties,
        "mem_get_info": (properties.total_memory, properties.total_memory),
        **dict.fromkeys(("init", "set_device", "synchronize", "empty_cache")),
    }
    inert = ("device", "device_of", "_DeviceGuard", "stream", "Stream", "Event", "current_stream", "default_stream")
    # Dynamo tells them apart by identity.
    classes = {name: type(name, (_Inert,), {}) for name in inert}
    return {name: _answer(value) for name, value in answers.items()} | classes


def _accelerator_attributes() -> dict[str, Any]:
    answers = {"is_available": True, "device_count": 1, "current_device_index": 0, "synchronize": None}
    answers |= {"current_accelerator": torch.device("cuda"), "set_device_index": None}
    return {name: _answer(value) for name, value in answers.items()} | {"device_index": _Inert}


def _registering_for_cpu(register: Callable[..., Any]) -> Callable[..., Any]:
    """For custom operators that have only a CUDA implementation."""

    def impl(library: Any, name: Any, function: Any, dispatch_key: str = "", **options: Any) -> Any:
        if (dispatch_key or library.dispatch_key) == "CUDA":
            return register(library, name, function, "CPU", **options | {"allow_override": True})
        return register(library, name, function, dispatch_key, **options)

    return impl


@contextlib.contextmanager
def _poisoning() -> Iterator[None]:
    """In its deterministic mode PyTorch fills each new tensor with NaN or the largest integer, for C++ callers too."""
    was_on, only_warned = torch._C._get_deterministic_algorithms(), torch._C._get_deterministic_algorithms_warn_only()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)


class Disguise(contextlib.ExitStack):
    """What makes CPU tensors pass for CUDA ones. PyTorch's compiler cannot trace through it."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        # PyTorch lists its own factories once, and must not list ours.
        torch.utils._device._device_constructors()
        self._changes = [
            (torch, {name: _factory(getattr(torch, name)) for name in _FACTORIES}),
            # A kernel must not take a path of its own because of the poisoning.
            (torch, {"are_deterministic_algorithms_enabled": _answer(torch.are_deterministic_algorithms_enabled())}),
            (torch.Tensor, _tensor_attributes(runtime)),
            (torch.cuda, {"is_available": _answer(True)}),
            (torch.accelerator, _accelerator_attributes()),
        ]
        self._is_on = False

    def put_on(self) -> None:
        self._is_on = True
        for owner, attributes in self._changes:
            self.enter_context(replaced(owner, **attributes))

    @contextlib.contextmanager
    def taken_off(self) -> Iterator[None]:
        was_on, self._is_on = self._is_on, False
        self.close()
        try:
            yield
        finally:
            if was_on:
                self.put_on()


@contextlib.contextmanager
def installed(runtime: Runtime) -> Iterator[Disguise]:
    with (
        Disguise(runtime) as disguise,
        replaced(torch.cuda, **_cuda_attributes(runtime)),
        replaced(torch.library.Library, impl=_registering_for_cpu(torch.library.Library.impl)),
        _poisoning(),
    ):
        disguise.put_on()
        yield disguise
