"""Tensors for host code that takes them through TVM's foreign function interface."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from attnfuzz.virtual.runtime import Runtime
from attnfuzz.virtual.torch_cuda import is_on_host

_CUDA = 2
_contents_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Start(ctypes.Structure):
    """Of a `DLTensor`."""

    _fields_ = (("data", ctypes.c_uint64), ("device_type", ctypes.c_int32))


def passed(runtime: Runtime, value: Any, on_host: bool = False) -> Any:
    """A tensor that says where it is, and has its address there. Anything else stays as it is."""
    import tvm_ffi

    if not isinstance(value, torch.Tensor):
        return value
    capsule = torch._C._to_dlpack(value.detach())
    if not (on_host or is_on_host(value)):
        start = _Start.from_address(_contents_of(capsule, b"dltensor"))
        start.data, start.device_type = runtime.address(value), _CUDA
    return tvm_ffi.from_dlpack(capsule)


def taking_tensors(runtime: Runtime, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = torch.utils._pytree.tree_map(lambda value: passed(runtime, value), (arguments, keywords))
        return function(*given[0], **given[1])

    return call
