"""Raw buffers as each array library's tensors, and back."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import math
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any, Protocol

from attnfuzz.declare import NoHardware, Route, Unavailable, Unsupported
from attnfuzz.results import GRADIENTS, Results

# The binary's description of a strided view: see `Array` in src/call/array.rs.
Layout = dict[str, Any]

CANARY = b"\xff" * 256
SIZES = {"f32": 4, "f16": 2, "bf16": 2, "bool": 1, "e4m3": 1, "e5m2": 1, "int8": 1}
_LIBRARY_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "bool": "bool", "int8": "int8"}
_LIBRARY_NAMES |= {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_OUR_NAMES = {theirs: ours for ours, theirs in _LIBRARY_NAMES.items()}


class Arrays(Protocol):
    device_name: str | None

    def load(self, memory: bytearray, layout: Layout) -> tuple[Any, Any]:
        """A view of `memory`, which has a canary at each end, and a handle for `contents`."""

    def spread(self, view: Any, layout: Layout) -> Any:
        """A copy of `view` whose far axis has its real stride."""

    def differentiate(self, function: Callable[..., Results], inputs: list[Any], d_out: Any) -> Results:
        """The function's results, with the gradient of its output for each input."""

    def contents(self, handle: Any) -> bytes | bytearray:
        """That memory as it is now."""

    def integers(self, values: list[Any], wide: bool) -> Any: ...

    def poison(self, layout: Layout) -> None:
        """Fills the blocks that the allocator will hand out next, so that an unwritten output shows."""

    def is_spoiled(self) -> bool:
        """Whether the last error has left the device unusable."""


def _view(layout: Layout) -> tuple[list[int], list[int]]:
    axes, dims, strides = layout["axes"], layout["dims"], layout["strides"]
    if axes == [0, 1, 2, 3]:
        return dims, strides
    return [dims[axis] for axis in axes], [strides[axis] for axis in axes]


# An offset that wraps to a negative one lands in this many zeros before the data.
_LEAD = 1 << 31
_NO_ROOM = "there is no room for offsets past 2^31 elements"


def _far_view(layout: Layout) -> tuple[list[int], list[int], int]:
    """The shape, the real strides, and how many elements they span."""
    strides = list(layout["strides"])
    strides[layout["far"]["axis"]] = layout["far"]["stride"]
    shape, strides = _view({**layout, "strides": strides})
    return shape, strides, 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def _untouched_memory(size: int) -> mmap.mmap:
    """Zeros that cost nothing until they are written."""
    no_reserve = 0x4000 if sys.platform == "linux" else 0
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    except OSError as error:
        raise Unsupported(_NO_ROOM) from error
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


class NumpyArrays:
    device_name: str | None = None

    def __init__(self, route: Route) -> None:
        import numpy

        self.numpy = numpy
        self.dtypes: dict[str, Any] = {it: numpy.dtype(_LIBRARY_NAMES[it]) for it in ("f32", "f16", "bool", "int8")}
        wanted = [*(route.options.get("dtypes") or ["bf16"]), *(route.options.get("kv_dtypes") or [])]
        for name in (name for name in ("bf16", "e4m3", "e5m2") if name in wanted):
            try:
                import ml_dtypes
            except ImportError as error:
                other = ', or declare dtypes=["f32", "f16"]' if name == "bf16" else ""
                raise Unavailable(f"NumPy needs ml_dtypes for {name}: pip install ml_dtypes{other}") from error
            self.dtypes[name] = numpy.dtype(getattr(ml_dtypes, _LIBRARY_NAMES[name]))

    def load(self, memory: bytearray, layout: Layout) -> tuple[Any, Any]:
        dtype, (shape, strides) = self.dtypes[layout["element"]], _view(layout)
        size = dtype.itemsize
        view = self.numpy.ndarray(
            shape, dtype, memory, len(CANARY) + layout["offset"] * size, [s * size for s in strides]
        )
        return view, memory

    def spread(self, view: Any, layout: Layout) -> Any:
        (shape, strides, span), size = _far_view(layout), view.itemsize
        memory = _untouched_memory((_LEAD + span) * size)
        far = self.numpy.ndarray(shape, view.dtype, memory, _LEAD * size, [s * size for s in strides])
        far[...] = view
        return far

    def differentiate(self, function: Callable[..., Results], inputs: list[Any], d_out: Any) -> Results:
        raise Unsupported("NumPy has no autograd")

    def contents(self, handle: bytearray) -> bytearray:
        return handle

    def integers(self, values: list[Any], wide: bool) -> Any:
        return self.numpy.array(values, "int64" if wide else "int32")

    def poison(self, layout: Layout) -> None:
        # Larger blocks come from malloc, which the binary has told to poison them.
        sizes = [size for size in (2 * layout["length"], 4 * layout["length"]) if size <= 1040]
        for block in [self.numpy.empty(size, "uint8") for size in sizes * 2]:
            block.fill(255)

    def is_spoiled(self) -> bool:
        return False


class JaxArrays(NumpyArrays):
    def __init__(self, route: Route) -> None:
        if route.device == "cpu":
            os.environ.setdefault("JAX_PLATFORMS", "cpu")
        # Other workers share the GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        super().__init__(route)
        self.jax = jax
        try:
            self.device = jax.devices(route.device)[0]
        except RuntimeError as error:
            raise NoHardware(f"JAX sees no {route.device} device") from error
        self.device_name = None if route.device == "cpu" else self.device.device_kind

    def load(self, memory: bytearray, layout: Layout) -> tuple[Any, Any]:
        view = super().load(memory, layout)[0]
        array = self.jax.device_put(view, self.device)
        return array, (memory, view, array)

    def contents(self, handle: Any) -> bytearray:
        memory: bytearray = handle[0]
        if self.device_name is not None:
            # The kernel was given the device's copy.
            handle[1][...] = handle[2]
        return memory

    def poison(self, layout: Layout) -> None:
        if self.device_name is None:
            return super().poison(layout)
        ones = self.numpy.full(layout["length"] * SIZES[layout["element"]], 255, "uint8")
        self.jax.block_until_ready([self.jax.device_put(ones, self.device) for _ in range(4)])

    def is_spoiled(self) -> bool:
        try:
            self.numpy.asarray(self.jax.device_put(self.numpy.zeros(1, "float32"), self.device) + 1)
        except RuntimeError:
            return True
        return False

    def integers(self, values: list[Any], wide: bool) -> Any:
        return self.jax.device_put(super().integers(values, wide=False), self.device)

    def differentiate(self, function: Callable[..., Results], inputs: list[Any], d_out: Any) -> Results:
        def split(*inputs: Any) -> tuple[Any, Results]:
            results = function(*inputs)
            return results.pop("out"), results

        out, pull_back, others = self.jax.vjp(split, *inputs, has_aux=True)
        gradients = pull_back(d_out) if _is_like(out, d_out) else ()
        return {"out": out, **others, **dict(zip(GRADIENTS, gradients))}


class TorchArrays:
    def __init__(self, route: Route) -> None:
        import torch

        self.torch = torch
        self.on_gpu = route.device == "cuda"
        if self.on_gpu and not torch.cuda.is_available():
            raise (Unavailable if torch.version.cuda else NoHardware)("PyTorch sees no NVIDIA GPU")
        self.device_name: str | None = torch.cuda.get_device_name() if self.on_gpu else None
        self.device = route.device
        self.dtypes = {ours: getattr(torch, theirs) for ours, theirs in _LIBRARY_NAMES.items()}

    def load(self, memory: bytearray, layout: Layout) -> tuple[Any, Any]:
        element = layout["element"]
        whole = self.torch.frombuffer(memory, dtype=self.dtypes[element])
        if self.on_gpu:
            whole = whole.view(self.torch.uint8).cuda().view(whole.dtype)
        view = whole.as_strided(*_view(layout), len(CANARY) // SIZES[element] + layout["offset"])
        return view, whole if self.on_gpu else memory

    def spread(self, view: Any, layout: Layout) -> Any:
        shape, strides, span = _far_view(layout)
        if not self.on_gpu:
            whole = self.torch.frombuffer(_untouched_memory((_LEAD + span) * view.element_size()), dtype=view.dtype)
            return whole.as_strided(shape, strides, _LEAD).copy_(view)
        try:
            return view.new_empty(span).as_strided(shape, strides).copy_(view)
        except self.torch.cuda.OutOfMemoryError as error:
            raise Unsupported(_NO_ROOM) from error

    def differentiate(self, function: Callable[..., Results], inputs: list[Any], d_out: Any) -> Results:
        with self.torch.enable_grad():
            inputs = [each.detach().requires_grad_() for each in inputs]
            results = function(*inputs)
            if not _is_like(results["out"], d_out):
                return results
            gradients = self.torch.autograd.grad(results["out"], inputs, d_out, materialize_grads=True)
            return results | dict(zip(GRADIENTS, gradients))

    def contents(self, handle: Any) -> bytes | bytearray:
        return _torch_bytes(handle.view(self.torch.uint8)) if self.on_gpu else handle

    def integers(self, values: list[Any], wide: bool) -> Any:
        return self.torch.tensor(values, dtype=self.torch.int64 if wide else self.torch.int32, device=self.device)

    def poison(self, layout: Layout) -> None:
        if self.on_gpu:
            size = layout["length"] * SIZES[layout["element"]]
            blocks = [self.torch.empty(size, dtype=self.torch.uint8, device="cuda") for _ in range(4)]
            for block in blocks:
                block.fill_(255)

    def is_spoiled(self) -> bool:
        try:
            if self.on_gpu:
                self.torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False


class VirtualArrays(TorchArrays):
    """The virtual GPU checks every access, so a tensor's storage holds its own elements and no more."""

    def __init__(self, route: Route) -> None:
        from attnfuzz.virtual.torch_cuda import placed

        super().__init__(route)
        self.placed = placed

    def load(self, memory: bytearray, layout: Layout) -> tuple[Any, Any]:
        dtype, count = self.dtypes[layout["element"]], (len(memory) - 2 * len(CANARY)) // SIZES[layout["element"]]
        if count:
            whole = self.torch.frombuffer(memory, dtype=dtype, count=count, offset=len(CANARY))
        else:
            whole = self.torch.empty(0, dtype=dtype, device="cuda")
        return self.placed(whole, not self.on_gpu).as_strided(*_view(layout), layout["offset"]), memory

    def spread(self, view: Any, layout: Layout) -> Any:
        shape, strides, span = _far_view(layout)
        whole = self.torch.frombuffer(_untouched_memory(span * view.element_size()), dtype=view.dtype)
        return self.placed(whole, not self.on_gpu).as_strided(shape, strides).copy_(view)

    def contents(self, handle: bytearray) -> bytearray:
        return handle

    def poison(self, layout: Layout) -> None:
        """Every new tensor is poisoned already."""


def import_for(route: Route) -> None:
    """Imports what its arrays will need, and starts no device. `arrays_for` reports what is missing."""
    with contextlib.suppress(ImportError, Unavailable):
        if route.arrays == "torch":
            importlib.import_module("torch")
        elif route.arrays == "numpy":
            NumpyArrays(route)


def arrays_for(route: Route, is_virtual: bool) -> Arrays:
    devices = {"torch": ("cpu", "cuda"), "numpy": ("cpu",), "jax": ("cpu", "cuda", "tpu")}
    if route.arrays not in devices:
        raise Unavailable(f'`arrays` must be "torch", "numpy" or "jax", not {route.arrays!r}')
    if route.device not in devices[route.arrays]:
        raise Unavailable(
            f"with {route.arrays} arrays, `device` must be one of {devices[route.arrays]}, not {route.device!r}"
        )
    try:
        kinds: dict[str, Callable[[Route], Arrays]] = {
            "torch": VirtualArrays if is_virtual else TorchArrays,
            "jax": JaxArrays,
            "numpy": NumpyArrays,
        }
        return kinds[route.arrays](route)
    except ModuleNotFoundError as error:
        other = ', or declare another library with @attnfuzz.backend(arrays="numpy")' if route.arrays == "torch" else ""
        raise Unavailable(f"{sys.executable} has no `{error.name}`: pip install {route.arrays}{other}") from error


def _is_like(out: Any, d_out: Any) -> bool:
    """Otherwise the output itself is the finding, which an error from autograd would only obscure."""
    return bool(getattr(out, "shape", None) == d_out.shape and out.dtype == d_out.dtype)


def _torch_bytes(tensor: Any) -> bytes | bytearray:
    torch = sys.modules["torch"]
    # The virtual GPU replaces these two on `torch.Tensor`.
    is_cpu, data_ptr = torch._C.TensorBase.is_cpu.__get__, torch._C.TensorBase.data_ptr
    if type(tensor) is torch.Tensor and is_cpu(tensor) and tensor.is_contiguous() and not tensor.is_neg():
        return ctypes.string_at(data_ptr(tensor), tensor.nbytes)
    memory = bytearray(math.prod(tensor.shape) * tensor.element_size())
    if memory:
        torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return memory


def unload(array: Any) -> tuple[str, list[int], bytes | bytearray] | None:
    """The dtype, shape and row-major bytes of any library's array; None for anything else."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        name, data = str(array.dtype).removeprefix("torch."), _torch_bytes(array)
    elif hasattr(array, "__array__") and hasattr(array, "shape"):
        array = array.__array__()
        # `dtype.name` is computed in Python each time, and costs more than the rest together.
        name, data = array.dtype.type.__name__, array.tobytes()
    else:
        return None
    return _OUR_NAMES.get(name, name), list(array.shape), data
