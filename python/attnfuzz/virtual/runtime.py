"""The virtual GPU's shared library. `vgpu/runtime/src/python.rs` is the other side."""

from __future__ import annotations

import ctypes
import json
import weakref
from ctypes import c_bool, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from attnfuzz.declare import Unavailable

_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "vgpu_set_arch": (c_bool, [c_uint32]),
    "vgpu_borrow": (c_uint64, [c_char_p, c_void_p, c_size_t]),
    "vgpu_rename": (None, [c_uint64, c_char_p]),
    "vgpu_free": (None, [c_uint64]),
    "vgpu_load": (c_size_t, [c_char_p, c_char_p]),
    "vgpu_offer": (None, [c_char_p]),
    "vgpu_launch": (c_bool, [c_size_t, c_char_p, c_size_t]),
    "vgpu_is_busy": (c_bool, []),
    "vgpu_begin_call": (None, [c_uint32, c_uint64, c_bool]),
    "vgpu_end_call": (c_char_p, [c_uint64]),
}


class LaunchFailed(RuntimeError):
    """Ends a back end's call. The report at its end says why."""


class _Allocation:
    """A storage that the virtual GPU may use. The storage holds this object, so the two end together."""

    def __init__(self, library: Any, storage: Any, name: str | None) -> None:
        self.host = (storage.data_ptr(), storage.nbytes())
        self.is_named = name is not None
        self.address: int = library.vgpu_borrow((name or "a tensor").encode(), *self.host)
        weakref.finalize(self, library.vgpu_free, self.address).atexit = False


class Runtime:
    def __init__(self, settings: dict[str, Any], for_extensions: bool) -> None:
        """`settings` come from the binary: see `src/backend/gpu_choice.rs`.

        With `for_extensions`, compiled extensions will bind to it in place of CUDA. PyTorch must not be loaded yet.
        """
        self.arch: str = settings["arch"]
        self.capability: tuple[int, int] = divmod(settings["capability"], 10)
        self.multiprocessors: int = settings["multiprocessors"]
        self.shared_per_block: int = settings["shared_per_block"]
        self.shared_per_multiprocessor: int = settings["shared_per_multiprocessor"]
        self.cache: str = settings["cache"]
        self.library_path: str = settings["library"]
        self.owns_process = for_extensions
        # Set if a library is of a version that its hooks have not been tried on.
        self.doubt: str | None = None
        if not for_extensions:
            # PyTorch must have looked for the real driver before ours takes its name.
            import torch

            torch.cuda.is_available()
        try:
            self._library = ctypes.CDLL(
                settings["library"], ctypes.RTLD_GLOBAL if for_extensions else ctypes.RTLD_LOCAL
            )
        except OSError as error:
            raise Unavailable(
                f"the virtual GPU does not load ({error}); name another folder in ATTNFUZZ_CACHE"
            ) from error
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments
        self._library.vgpu_set_arch(settings["capability"])

    def address(self, tensor: Any, name: str | None = None) -> int:
        """Where a tensor starts on the device. A fault calls its storage by the first name that it is given."""
        storage = tensor.untyped_storage()
        allocation = getattr(storage, "attnfuzz_allocation", None)
        if allocation is None or allocation.host != (storage.data_ptr(), storage.nbytes()):
            allocation = storage.attnfuzz_allocation = _Allocation(self._library, storage, name)
        elif name is not None and not allocation.is_named:
            allocation.is_named = True
            self._library.vgpu_rename(allocation.address, name.encode())
        return int(allocation.address + tensor.storage_offset() * tensor.element_size())

    def name_tensors(self, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            if getattr(value, "is_cuda", False):
                self.address(value, name)

    def load(self, ptx: bytes, name: str) -> int:
        return int(self._library.vgpu_load(ptx, name.encode()))

    def offer(self, ptx: bytes) -> None:
        """For a host that is about to load the machine code which was made from it."""
        self._library.vgpu_offer(ptx)

    def launch(self, kernel: int, slots: bytes) -> None:
        if not self._library.vgpu_launch(kernel, slots, len(slots) // 8):
            raise LaunchFailed

    def is_busy(self) -> bool:
        return bool(self._library.vgpu_is_busy())

    def begin_call(self, schedule: int, budget: int, traces: bool) -> None:
        self._library.vgpu_begin_call(schedule, budget, traces)

    def end_call(self, traced_address: int = 0) -> dict[str, Any]:
        report: dict[str, Any] = json.loads(self._library.vgpu_end_call(traced_address))
        return report
