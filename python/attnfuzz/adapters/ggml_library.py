"""Calls llama.cpp's tensor library, from the folder that ATTNFUZZ_GGML names."""

import contextlib
import ctypes
import functools
import glob
import os
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from attnfuzz import NoHardware, Unavailable, Unsupported


class Arena(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


# Each function's result and arguments, less the `ggml_` of its name.
SIGNATURES: dict[str, list[Any]] = {
    "version": [c_char_p],
    "init": [c_void_p, Arena],
    "free": [None, c_void_p],
    "new_tensor_4d": [c_void_p, c_void_p, c_int, *[c_int64] * 4],
    "view_4d": [c_void_p, c_void_p, c_void_p, *[c_int64] * 4, *[c_size_t] * 4],
    "permute": [c_void_p, c_void_p, c_void_p, *[c_int] * 4],
    "flash_attn_ext": [c_void_p, *[c_void_p] * 5, *[c_float] * 3],
    "flash_attn_ext_set_prec": [None, c_void_p, c_int],
    "flash_attn_ext_add_sinks": [None, c_void_p, c_void_p],
    "new_graph": [c_void_p, c_void_p],
    "build_forward_expand": [None, c_void_p, c_void_p],
    "backend_load_all_from_path": [None, c_char_p],
    "backend_dev_by_name": [c_void_p, c_char_p],
    "backend_dev_description": [c_char_p, c_void_p],
    "backend_dev_init": [c_void_p, c_void_p, c_char_p],
    "backend_supports_op": [c_bool, c_void_p, c_void_p],
    "backend_alloc_ctx_tensors": [c_void_p, c_void_p, c_void_p],
    "backend_buffer_clear": [None, c_void_p, ctypes.c_uint8],
    "backend_buffer_free": [None, c_void_p],
    "backend_tensor_set": [None, c_void_p, c_void_p, c_size_t, c_size_t],
    "backend_tensor_get": [None, c_void_p, c_void_p, c_size_t, c_size_t],
    "backend_graph_compute": [c_int, c_void_p, c_void_p],
}
Q8_0 = np.dtype([("descale", "f2"), ("codes", "i1", 32)])
TYPES = {np.dtype("f4"): 0, np.dtype("f2"): 1, Q8_0: 8}


@functools.cache
def started(device: str) -> Any:
    """The library's functions, with `backend` and `description` for one device."""
    given = os.path.expanduser(os.environ.get("ATTNFUZZ_GGML", ""))
    folders = [os.path.join(given, part) for part in ("", "lib", "bin", "build/bin") if given]
    folder = next((each for each in folders if os.path.exists(os.path.join(each, "libggml.so"))), None)
    if folder is None:
        raise Unavailable(f"set ATTNFUZZ_GGML to the folder that holds llama.cpp's libggml.so; it is `{given}`")
    # ggml passes over a software driver, such as Mesa's lavapipe, unless it is asked for by number.
    if not glob.glob("/dev/dri/render*") and not glob.glob("/dev/nvidia[0-9]*"):
        os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")
    # A captured graph would replay the launches of another case.
    os.environ["GGML_CUDA_DISABLE_GRAPHS"] = "1"
    library, ggml = ctypes.CDLL(os.path.join(folder, "libggml.so")), SimpleNamespace()
    for name, (result, *arguments) in SIGNATURES.items():
        function = vars(ggml)[name] = getattr(library, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
    if not ggml.backend_dev_by_name(device.encode()):
        ggml.backend_load_all_from_path(os.fsencode(folder))
    if not (handle := ggml.backend_dev_by_name(device.encode())):
        raise NoHardware(f"the llama.cpp in {folder} has no device {device}; name a build that has that back end")
    ggml.backend, ggml.description = ggml.backend_dev_init(handle, None), ggml.backend_dev_description(handle).decode()
    return ggml


class Graph(contextlib.ExitStack):
    """One call's tensors. Each has a buffer of its own, so that a stray access lands in no other."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.ggml = started(device)
        self.context = self._context(1 << 18)

    def _context(self, size: int) -> int:
        context: int = self.ggml.init(Arena(size, None, True))
        self.callback(self.ggml.free, context)
        return context

    def _allocate(self, context: int) -> None:
        buffer = self.ggml.backend_alloc_ctx_tensors(context, self.ggml.backend)
        self.callback(self.ggml.backend_buffer_free, buffer)
        # All ones are NaN, so an element that is never written shows.
        self.ggml.backend_buffer_clear(buffer, 255)

    def tensor(self, array: Any) -> int:
        array, context = np.ascontiguousarray(array), self._context(1 << 12)
        sizes = [*array.shape[::-1], 1, 1, 1][:4]
        sizes[0] *= 32 if array.dtype == Q8_0 else 1
        tensor: int = self.ggml.new_tensor_4d(context, TYPES[array.dtype], *sizes)
        self._allocate(context)
        self.ggml.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
        return tensor

    def compute(self, result: int, shape: tuple[int, ...]) -> Any:
        if not self.ggml.backend_supports_op(self.ggml.backend, result):
            raise Unsupported("ggml_backend_supports_op refuses it")
        graph, values = self.ggml.new_graph(self.context), np.empty(shape, "f4")
        self.ggml.build_forward_expand(graph, result)
        self._allocate(self.context)
        if status := self.ggml.backend_graph_compute(self.ggml.backend, graph):
            raise RuntimeError(f"ggml_backend_graph_compute gave status {status}")
        self.ggml.backend_tensor_get(result, values.ctypes.data, 0, values.nbytes)
        return values
