"""Makes Triton compile for the virtual GPU's architecture, stop at PTX, and launch there."""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from attnfuzz.declare import Unsupported
from attnfuzz.imports import replaced
from attnfuzz.virtual.runtime import Runtime
from attnfuzz.virtual.torch_cuda import is_on_host

_FLOATS = {"fp16": "<e6x", "fp32": "<f4x", "f32": "<f4x", "fp64": "<d"}
_WORD = (1 << 64) - 1


def _float_slot(kind: str, value: float) -> bytes:
    if kind == "bf16":
        return _float_slot("fp32", value)[2:].ljust(8, b"\0")
    try:
        return struct.pack(_FLOATS[kind], value)
    except OverflowError:
        return struct.pack(_FLOATS[kind], value * float("inf"))


class _Launcher:
    def __init__(self, runtime: Runtime, source: Any, metadata: Any) -> None:
        self.runtime = runtime
        self.names = [f"the tensor passed as {name}" for name in source.signature]
        self.kinds = list(source.signature.values())
        self.metadata = metadata

    def __call__(self, x: int, y: int, z: int, _stream: Any, kernel: int, *rest: Any) -> None:
        if x * y * z == 0:
            return
        scratch_bytes = x * y * z * getattr(self.metadata, "global_scratch_size", 0)
        scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device="cuda") if scratch_bytes else None
        slots = [struct.pack("<5q", x, y, z, 32 * self.metadata.num_warps, self.metadata.shared)]
        # Two kinds of metadata and two hooks come before the arguments.
        self._append(slots, self.names, self.kinds, rest[4:])
        # Triton adds these to every kernel.
        self._append(slots, ["its scratch memory"] * 2, ["*i8"] * 2, [scratch, None])
        self.runtime.launch(kernel, b"".join(slots))

    def _append(self, slots: list[bytes], names: Sequence[str], kinds: Sequence[Any], values: Sequence[Any]) -> None:
        for name, kind, value in zip(names, kinds, values):
            if kind == "constexpr":
                continue
            if isinstance(kind, tuple):
                self._append(slots, [name] * len(kind), kind, value)
            elif kind[0] == "*":
                slots.append(self._address(name, value).to_bytes(8, "little"))
            elif kind[0] in "iu":
                slots.append((int(value) & _WORD).to_bytes(8, "little"))
            elif kind in _FLOATS or kind == "bf16":
                slots.append(_float_slot(kind, value))
            elif kind.startswith("tensordesc"):
                self._append_descriptor(slots, name, kind, value)
            else:
                raise Unsupported(f"the virtual GPU lacks Triton arguments of type {kind}")

    def _append_descriptor(self, slots: list[bytes], name: str, kind: str, descriptor: Any) -> None:
        """Before sm_90, Triton passes a tensor descriptor as its parts."""
        from triton.backends.driver import decompose_descriptor, expand_signature

        kinds = expand_signature([kind], None, None)
        self._append(slots, [name] * len(kinds), kinds, decompose_descriptor(descriptor))

    def _address(self, name: str, value: Any) -> int:
        if value is None or isinstance(value, int):
            return (value or 0) & _WORD
        # `triton.reinterpret` wraps a tensor.
        tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
        if tensor is None:
            return int(value.data_ptr())
        if is_on_host(tensor):
            raise ValueError(f"{name} is on the CPU, where Triton cannot reach it")
        return self.runtime.address(tensor, name)


class _Driver:
    """What Triton asks of a driver, and of the driver's `utils`."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.utils = self
        self.number = 10 * runtime.capability[0] + runtime.capability[1]

    def launcher_cls(self, source: Any, metadata: Any) -> _Launcher:
        return _Launcher(self.runtime, source, metadata)

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.number, 32)

    def get_current_device(self) -> int:
        # Triton keeps compiled kernels by device, and these must never reach a real one.
        return 0 if self.runtime.owns_process else -self.number

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_capability(self, _device: Any = None) -> tuple[int, int]:
        return self.runtime.capability

    def get_current_stream(self, _device: Any = None) -> int:
        return 0

    def get_device_properties(self, _device: Any) -> dict[str, int]:
        return {
            "max_shared_mem": self.runtime.shared_per_block,
            "multiprocessor_count": self.runtime.multiprocessors,
            "max_num_regs": 65536,
            "warpSize": 32,
        }

    def load_binary(self, name: str, ptx: bytes, *_: Any) -> tuple[int, int, int, int, int]:
        """A module, a function, its registers, its spills and its most threads. The middle two are made up."""
        return 1, self.runtime.load(ptx, name), 128, 0, 1024

    def unload_module(self, _module: int) -> None:
        pass


@contextlib.contextmanager
def installed(runtime: Runtime) -> Iterator[None]:
    import triton
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.compiler import ASTSource

    own_hash = ASTSource.hash

    def hash_with_file(source: Any) -> str:
        # The PTX names its source file, so a copy of a kernel in another file must not get the first one's.
        return hashlib.sha256(os.fsencode(own_hash(source) + source.fn.fn.__code__.co_filename)).hexdigest()

    driver = _Driver(runtime)
    with (
        triton.knobs.cache.scope(),
        replaced(CUDABackend, make_cubin=lambda _backend, ptx, *_: ptx.encode()),
        replaced(ASTSource, hash=hash_with_file),
        replaced(triton.runtime.driver, _active=driver, _default=driver),
    ):
        # Its "cubins" hold PTX, so they stay apart from the user's.
        triton.knobs.cache.dir = os.path.join(runtime.cache, "triton")
        yield
